// Package simulate runs a fleet in virtual time: real enforcers, leases and
// shards, on a network, a store and clocks that are made up.
//
// The same seed gives the same run. Deciding takes no time, and messages have no
// size, so it shows what the algorithm does and not what it costs.
package simulate

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// MaxNodes is the largest fleet.
const MaxNodes = 2000

const (
	// fleetKeys is how many counters of anonymous callers the nodes hold together.
	fleetKeys   = 1 << 20
	minNodeKeys = 1 << 12

	// Of round trips, this part takes five to ten times the usual.
	slowRoundTrips = 0.005
)

// Network is what lies between the nodes and the allocator.
type Network struct {
	RoundTrip  time.Duration // the usual one
	WaitBudget time.Duration
	Loss       float64 // of each message
	// Repeats is the part of messages that arrive a second time, up to five seconds late.
	Repeats float64
}

// DefaultNetwork is a data centre's, with a node's default budget.
func DefaultNetwork() Network {
	return Network{RoundTrip: time.Millisecond, WaitBudget: allocator.DefaultWaitBudget}
}

// Fleet is nodes and their allocator.
type Fleet struct {
	clock
	snapshot *rules.Snapshot
	network  Network
	random   *rand.Rand

	noBalances bool

	nodes   []*node
	started int // nodes, those that have died included
	owner   *owner
	store   store
	pending int
	spare   []*request
	warehouse

	// Calls and Asks count what nodes have sent, CeilingAsks being some of those. Watched counts the keys
	// in the watchlists that they were sent.
	Calls, Asks, CeilingAsks, Watched uint64
}

type node struct {
	name     string
	enforcer *enforcer.Enforcer
	leases   *allocator.Node
	journal  *journal // nil if it keeps no standby
	owner    *owner   // the one that it talks to
	skewUS   int64
	stepUS   int64 // when its next step is scheduled
	waiting  []*request
	*stream

	dead       bool
	cutUntilUS int64
}

// Outcome is a decided request. It is good only during the call that it is given to.
type Outcome struct {
	*enforcer.Decision
	// TimeUS is the fleet's time of the decision, and NodeUS the time that the node's record would have.
	TimeUS, NodeUS int64
	WaitedUS       int64
}

type request struct {
	decision   enforcer.Decision
	arrivedUS  int64
	deadlineUS int64 // of the timer that is set
	node       *node
	done       func(Outcome)
	held       bool
}

// NewFleet returns nodes that have reached their allocator, at a Unix time in microseconds.
func NewFleet(snapshot *rules.Snapshot, nodes int, network Network, seed uint64, nowUS int64) *Fleet {
	return newFleet(snapshot, nodes, network, seed, nowUS, false)
}

// NewReplayFleet is [NewFleet] for a log, which has no top-ups: see [enforcer.Options.NoBalances].
func NewReplayFleet(snapshot *rules.Snapshot, nodes int, nowUS int64) *Fleet {
	return newFleet(snapshot, nodes, DefaultNetwork(), 1, nowUS, true)
}

func newFleet(snapshot *rules.Snapshot, nodes int, network Network, seed uint64, nowUS int64, noBalances bool) *Fleet {
	f := &Fleet{
		clock: clock{nowUS: nowUS}, snapshot: snapshot, network: network, random: rand.New(rand.NewPCG(seed, 1)),
		nodes: make([]*node, nodes), noBalances: noBalances,
	}
	f.owner = f.newOwner()
	for i := range f.nodes {
		f.startNode(i, &node{})
	}
	return f
}

// keepStandby replaces the nodes, which must be new, with ones that have rights to the standby of ceilings.
// Those call their shards even when idle, which a replay of many days has no time for.
func (f *Fleet) keepStandby() {
	f.owner.dead, f.owner = true, f.newOwner() // which has never heard of the nodes that are replaced
	f.streams = nil
	for i, n := range f.nodes {
		n.dead = true
		f.startNode(i, &node{journal: newJournal()})
	}
}

// startNode starts a node in the directory of an earlier one, with its clock and its network.
func (f *Fleet) startNode(i int, earlier *node) {
	f.started++
	n := &node{name: fmt.Sprint("node-", f.started), stepUS: allocator.Never, journal: earlier.journal, skewUS: earlier.skewUS, cutUntilUS: earlier.cutUntilUS}
	n.leases = allocator.NewNode(n.name, f.network.WaitBudget)
	n.stream = &stream{Stream: allocator.Stream{ID: n.name, ThroughUS: f.timeOf(n)}, inFlight: map[*request]schemas.Record{}}
	if f.streams = append(f.streams, n.stream); earlier.stream != nil {
		earlier.Heir = n.name
	}
	if n.journal != nil {
		n.leases.KeepStandby(n.journal, n.journal.contents(), f.timeOf(n))
	}
	n.enforcer = enforcer.New(f.snapshot, enforcer.Options{MaxKeys: max(fleetKeys/len(f.nodes), minNodeKeys), Leases: n.leases, NoBalances: f.noBalances})
	f.nodes[i] = n
	if !f.owner.dead {
		f.connect(n, f.owner)
	}
}

func (f *Fleet) timeOf(n *node) int64 { return f.nowUS + n.skewUS }

// Decide gives a request to a node now. done gets the outcome, at once or when
// time has passed, and must call [enforcer.Decision.Finish] unless it keeps the request
// in flight with [Fleet.Hold]. If the node dies first, done is not called.
func (f *Fleet) Decide(nodeNumber int, req *enforcer.Request, done func(Outcome)) {
	n, r := f.nodes[nodeNumber], new(request)
	if last := len(f.spare) - 1; last >= 0 {
		r, f.spare = f.spare[last], f.spare[:last]
	}
	r.arrivedUS, r.deadlineUS, r.done = f.nowUS, 0, done
	n.enforcer.Decide(req, time.UnixMicro(f.timeOf(n)), &r.decision)
	f.pending++
	if !f.conclude(n, r) {
		n.waiting = append(n.waiting, r)
	}
	f.stepIfKicked(n)
}

// Hold keeps the request in flight for a while, and then finishes it. Call it from done.
func (f *Fleet) Hold(d time.Duration) {
	f.holdAndAnswer(d, func(*enforcer.Decision, *schemas.Record) {})
}

// holdAndAnswer is Hold for a request whose record gets its status and its meters from answer.
func (f *Fleet) holdAndAnswer(d time.Duration, answer func(*enforcer.Decision, *schemas.Record)) {
	r := f.spare[len(f.spare)-1]
	f.spare = f.spare[:len(f.spare)-1]
	n := r.node
	r.held = true
	f.after(d.Microseconds(), func() {
		if n.dead { // its journal may be its heir's by now
			return
		}
		record, recorded := n.inFlight[r]
		record.TimeUS = max(f.timeOf(n), n.watermarkUS)
		answer(&r.decision, &record)
		if r.decision.Finish(&record); recorded {
			n.inFlight[r] = record
		}
		f.endRecord(n, r)
		f.spare = append(f.spare, r)
		f.stepIfKicked(n)
	})
}

// conclude reports whether the request has its verdict, and otherwise sets its timer.
func (f *Fleet) conclude(n *node, r *request) bool {
	d := &r.decision
	if d.Pending() {
		if _, deadline := d.Awaited(); deadline.UnixMicro() != r.deadlineUS {
			r.deadlineUS = deadline.UnixMicro()
			f.after(r.deadlineUS-f.timeOf(n), func() { f.resume(n) })
		}
		return false
	}
	f.beginRecord(n, r)
	f.pending--
	r.node, r.held, f.spare = n, false, append(f.spare, r)
	r.done(Outcome{d, f.nowUS, max(f.timeOf(n), n.watermarkUS), f.nowUS - r.arrivedUS})
	if !r.held {
		f.endRecord(n, r)
	}
	return true
}

// resume goes on with the requests that have been woken, or have waited long enough.
func (f *Fleet) resume(n *node) {
	if n.dead {
		return
	}
	n.waiting = slices.DeleteFunc(n.waiting, func(r *request) bool {
		woken, deadline := r.decision.Awaited()
		select {
		case <-woken:
		default:
			if left := deadline.UnixMicro() - f.timeOf(n); left > 0 && left <= secondUS {
				return false
			}
		}
		n.enforcer.Resume(time.UnixMicro(f.timeOf(n)), &r.decision)
		return f.conclude(n, r)
	})
	f.stepIfKicked(n)
}

// Drain runs until every request has its verdict.
func (f *Fleet) Drain() {
	for f.pending > 0 {
		f.RunUntil(f.events[0].atUS)
	}
}

// Report returns the counts of all the nodes, as [enforcer.Enforcer.Report] does.
func (f *Fleet) Report(now time.Time) (counts []schemas.Count) {
	for _, n := range f.nodes {
		counts = append(counts, n.enforcer.Report(now)...)
	}
	return counts
}

func (f *Fleet) stepIfKicked(n *node) {
	select {
	case <-n.leases.Kicks():
		f.step(n)
	default:
	}
}

func (f *Fleet) step(n *node) {
	if n.dead {
		return
	}
	nextUS := n.leases.Step(f.timeOf(n), func(c *allocator.Call) {
		f.Calls, f.Asks = f.Calls+1, f.Asks+uint64(len(c.Asks))
		if c.Shard.Global() {
			f.CeilingAsks += uint64(len(c.Asks))
		}
		call, to := *c, n.owner
		call.Asks, call.Loads = slices.Clone(c.Asks), slices.Clone(c.Loads)
		f.transmit(n, func() { to.serve(n, &call) })
	})
	if nextUS == allocator.Never {
		return
	}
	nextUS -= n.skewUS
	if nextUS < n.stepUS {
		n.stepUS = nextUS
		f.after(nextUS-f.nowUS, func() {
			if n.stepUS == nextUS {
				n.stepUS = allocator.Never
				f.step(n)
			}
		})
	}
}

// transmit has a message to or from a node arrive, or not.
func (f *Fleet) transmit(n *node, arrive func()) {
	if f.nowUS < n.cutUntilUS || f.random.Float64() < f.network.Loss {
		return
	}
	roundTrips := 0.4 + 0.1*f.random.ExpFloat64()
	if f.random.Float64() < slowRoundTrips/2 {
		roundTrips = 4.5 + 5*f.random.Float64()
	}
	f.after(int64(roundTrips*float64(f.network.RoundTrip.Microseconds())), arrive)
	if f.network.Repeats > 0 && f.random.Float64() < f.network.Repeats {
		f.after(f.random.Int64N(5*secondUS), arrive)
	}
}

func (f *Fleet) connect(n *node, o *owner) {
	n.owner, o.nodes[n.name] = o, n
	for shard := range allocator.ShardID(allocator.Shards) {
		n.leases.SetOwner(shard, o.fence, int64(len(f.nodes)), f.timeOf(n))
	}
	f.stepIfKicked(n)
}
