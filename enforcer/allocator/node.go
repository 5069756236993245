package allocator

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
)

const (
	// The breaker opens once a shard has left this many calls unanswered for this long.
	// A global shard may be an ocean away.
	tripCalls    = 3
	tripUS       = 300 * millisecondUS
	tripGlobalUS = secondUS
	// probeUS is how often a shard that has not answered is tried again.
	probeUS = 100 * millisecondUS

	// DefaultWaitBudget is how long a request waits for a shard, unless its node is told otherwise.
	DefaultWaitBudget = 5 * time.Millisecond

	// Never is the time of a step that is not due at all.
	Never = math.MaxInt64
)

// Node is one node's leases. It is safe for concurrent use, except that one
// goroutine at a time may call [Node.Step].
type Node struct {
	name     string
	budgetUS int64
	links    [Shards]link
	kicks    chan struct{}
	snapshot atomic.Uint64
	waiters  atomic.Int32
	leaving  atomic.Bool
	call     Call // Step's, for its memory

	decisions, waits, timeouts, degraded atomic.Uint64
}

// link is a node's dealings with one shard.
type link struct {
	mu     sync.Mutex
	id     ShardID
	leases map[Key]*Lease
	all    []*Lease // in an order that is the same in every run
	queue  []*Lease // the urgent ones
	gauges []*Gauge

	fence     uint64 // the highest ever; it never goes back, or two owners could credit one return
	connected bool
	nodes     int64
	seq       uint64

	unanswered int
	silentUS   int64 // since when
	sentUS     int64
	heardUS    int64
	answered   chan struct{} // closed at the next news, if anyone waits

	phaseUS, batchedUS int64
	everything         bool // the next batch is at once, and has every lease
	nextUS             atomic.Int64
}

// NewNode returns a node with no leases and no owners. Its name must be new to
// the fleet. A request waits for a shard for at most budget, or 250 ms for a ceiling.
func NewNode(name string, budget time.Duration) *Node {
	n := &Node{name: name, budgetUS: budget.Microseconds(), kicks: make(chan struct{}, 1)}
	offsetUS := int64(xxh3.HashString(name) % batchUS)
	for i := range n.links {
		k := &n.links[i]
		// The batches are spread over the second, so that none is a long stall.
		k.id, k.phaseUS = ShardID(i), (offsetUS+int64(i)*batchUS/RegionShards)%batchUS
		k.nextUS.Store(Never)
	}
	return n
}

// Kicks gets a value when [Node.Step] is due earlier than it last said.
func (n *Node) Kicks() <-chan struct{} { return n.kicks }

// SetSnapshot gives the number of the rules that the limits of later claims come from.
func (n *Node) SetSnapshot(number uint64) { n.snapshot.Store(number) }

// wake has Step look at k by a time. k is locked.
func (n *Node) wake(k *link, byUS int64) {
	if byUS < k.nextUS.Load() {
		k.nextUS.Store(byUS)
		n.kick()
	}
}

func (n *Node) kick() {
	select {
	case n.kicks <- struct{}{}:
	default:
	}
}

// hurry has a lease sent without waiting for the batch. Requests that come while
// a call is out share the next one.
func (n *Node) hurry(k *link, l *Lease, nowUS int64) {
	l.urgent = true
	if !l.queued {
		l.queued, k.queue = true, append(k.queue, l)
	}
	if k.connected {
		n.wake(k, l.dueUS(nowUS))
	}
}

// adopt returns the live lease of l's key, which is l if there was none.
func (n *Node) adopt(k *link, l *Lease, limit *Limit, nowUS int64) *Lease {
	if live := k.leases[l.key]; live != nil {
		return live
	}
	if k.leases == nil {
		k.leases = map[Key]*Lease{}
	}
	if k.nextUS.Load() == Never {
		k.batchedUS = nowUS
	}
	l.leaseState = leaseState{
		limit: *limit, others: bucket{level: limit.Size, atUS: nowUS},
		bornUS: nowUS, secondUS: nowUS, wantedUS: nowUS - idleUS, heardUS: nowUS,
	}
	l.live.Store(true)
	k.leases[l.key], k.all = l, append(k.all, l)
	n.wake(k, k.nextBatchUS())
	return l
}

func (k *link) nextBatchUS() int64 {
	return k.batchedUS + batchUS - ((k.batchedUS-k.phaseUS)%batchUS+batchUS)%batchUS
}

// down reports whether the breaker is open. Until it is, a missing owner is
// taken for a slow one, which covers the moment in which a shard changes hands.
func (k *link) down(nowUS int64) bool {
	trip := int64(tripUS)
	if k.id.Global() {
		trip = tripGlobalUS
	}
	return k.fence == 0 || k.unanswered >= tripCalls && since(k.silentUS, nowUS) >= trip
}

func (k *link) tell() {
	if k.answered != nil {
		close(k.answered)
		k.answered = nil
	}
}

// SetOwner says that the owner of a shard with this fence is within reach, and
// how many nodes the region has, if that is not 0. It reports false if a later owner is known.
func (n *Node) SetOwner(shard ShardID, fence uint64, nodes, nowUS int64) bool {
	k := &n.links[shard]
	k.mu.Lock()
	defer k.mu.Unlock()
	if fence < k.fence {
		return false
	}
	k.nodes = cmp.Or(nodes, k.nodes)
	if fence > k.fence || !k.connected {
		k.fence, k.connected, k.unanswered, k.everything = fence, true, 0, true
		n.wake(k, nowUS)
	}
	return true
}

// LoseOwner says that the owner with this fence is out of reach, or has let go.
func (n *Node) LoseOwner(shard ShardID, fence uint64, nowUS int64) {
	k := &n.links[shard]
	k.mu.Lock()
	defer k.mu.Unlock()
	if fence == k.fence && k.connected {
		if k.unanswered == 0 {
			k.silentUS = nowUS
		}
		k.connected, k.unanswered = false, tripCalls
	}
}

// Hear takes a shard's reply.
func (n *Node) Hear(r *Reply, nowUS int64) {
	k := &n.links[r.Shard]
	k.mu.Lock()
	defer k.mu.Unlock()
	if r.Fence != k.fence || !k.connected {
		return
	}
	k.unanswered, k.heardUS = 0, nowUS
	for i := range r.Grants {
		if l := k.leases[r.Grants[i].Key]; l != nil {
			l.hear(&r.Grants[i], r.Seq, r.Fence, nowUS)
			// Requests that came during the call may be waiting on another shard, and would ask too late.
			short := l.waiting > l.balance() && l.backoffUS == 0 && l.left() > l.balance() && !l.full
			l.trim()
			if short || l.returned != l.toldReturned {
				n.hurry(k, l, nowUS)
			}
		}
	}
	for _, level := range r.Levels {
		if g := k.gauge(level.Service); g != nil {
			g.hear(level.Level, nowUS)
		}
	}
	k.tell()
}

// Step sends the calls that are due, and returns when it is next due, or [Never].
// send is called under a lock, and must neither block nor keep the call.
func (n *Node) Step(nowUS int64, send func(*Call)) (nextUS int64) {
	nextUS = Never
	for i := range n.links {
		k := &n.links[i]
		// A time that is further off than any timer was set before the clock stepped back.
		if dueUS := k.nextUS.Load(); dueUS <= nowUS || dueUS != Never && dueUS > nowUS+2*batchUS {
			s := step{Node: n, link: k, nowUS: nowUS, send: send}
			s.run()
		}
		nextUS = min(nextUS, k.nextUS.Load())
	}
	return nextUS
}

// step is one turn of one link.
type step struct {
	*Node
	*link
	nowUS int64
	send  func(*Call)
}

func (s *step) run() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.call = Call{Shard: s.id, Fence: s.fence, Snapshot: s.snapshot.Load(), Asks: s.call.Asks[:0], Loads: s.call.Loads[:0]}
	down := s.down(s.nowUS)
	if s.everything || s.nowUS >= s.nextBatchUS() || since(s.batchedUS, s.nowUS) == math.MaxInt64 {
		s.batch(down)
	}
	nextUS := int64(Never)
	if !down && s.connected {
		nextUS = s.sendUrgent()
	}
	if len(s.call.Asks)+len(s.call.Loads) > 0 || s.connected && s.unanswered > 0 && since(s.sentUS, s.nowUS) >= probeUS {
		s.flush()
	}
	if len(s.all) > 0 || slices.ContainsFunc(s.gauges, (*Gauge).isBusy) {
		nextUS = min(nextUS, s.nextBatchUS())
		if s.connected && s.unanswered > 0 {
			nextUS = min(nextUS, s.sentUS+probeUS)
		}
	}
	s.nextUS.Store(nextUS)
}

// batch accounts for every lease that the shard should hear of, and forgets those that are done.
func (s *step) batch(down bool) {
	kept := s.all[:0]
	for _, l := range s.all {
		l.advance(&l.limit, s.nowUS)
		spare := s.spare(l)
		l.giveBack(l.waiting + min(l.target, spare))
		busy := l.balance() != 0 || l.open > 0 || l.waiting > 0 || l.owes()
		if s.done(l, busy, down) {
			l.live.Store(false)
			delete(s.leases, l.key)
			continue
		}
		kept = append(kept, l)
		if s.connected && !down && (busy || l.warm && l.demand+l.lastDemand > 0 || s.everything) {
			s.add(l, spare)
		}
	}
	clear(s.all[len(kept):])
	s.all, s.batchedUS, s.everything = kept, s.nowUS, s.everything && down && s.connected
	for _, g := range s.gauges {
		if !g.isBusy() {
			continue
		}
		if load := g.report(s.nowUS); s.connected && !down {
			s.call.Loads = append(s.call.Loads, load)
		}
	}
}

func (s *step) spare(l *Lease) int64 {
	if s.leaving.Load() {
		return 0
	}
	return l.spareWanted(s.nowUS)
}

// done reports whether forgetting a lease loses nothing.
func (s *step) done(l *Lease, busy, down bool) bool {
	switch {
	case since(l.wantedUS, s.nowUS) < idleUS || l.open > 0 || l.waiting > 0:
		return false
	case l.limit.Kind == Ceiling:
		return !busy || down && l.granted == 0 || s.nowUS > l.limit.ExpiresUS
	case down && l.rationed:
		// A new lease would start with a new allowance.
		return since(l.wantedUS, s.nowUS) > (&bucket{}).untilUS(&l.limit, l.limit.Size*s.nodes)
	case l.static && l.limit.Kind == Rate && l.left() < l.limit.Size/2 && since(l.wantedUS, s.nowUS) < rememberUS:
		return false
	}
	return !busy || down
}

// sendUrgent returns when the first of the leases that stay urgent is due again.
func (s *step) sendUrgent() (nextUS int64) {
	nextUS = Never
	kept := s.queue[:0]
	for _, l := range s.queue {
		l.urgent = l.urgent && l.Live()
		if l.urgent && l.dueUS(s.nowUS) <= s.nowUS {
			s.add(l, s.spare(l))
		}
		l.queued = l.urgent
		if l.queued {
			kept, nextUS = append(kept, l), min(nextUS, l.dueUS(s.nowUS))
		}
	}
	clear(s.queue[len(kept):])
	s.queue = kept
	return nextUS
}

func (s *step) add(l *Lease, spare int64) {
	s.call.Asks = append(s.call.Asks, l.ask(s.seq+1, s.fence, spare, s.nowUS))
	l.urgent = l.waiting > 0 // only a waiting request cannot leave a lost call to the next batch
	if len(s.call.Asks) == MaxAsks {
		s.flush()
	}
}

func (s *step) flush() {
	s.unanswered++
	if s.unanswered == 1 {
		s.silentUS = s.nowUS
	}
	s.seq++
	s.call.Seq, s.sentUS = s.seq, s.nowUS
	s.send(&s.call)
	s.call.Asks, s.call.Loads = s.call.Asks[:0], s.call.Loads[:0]
}

// Leave has the next step return all that the node holds.
func (n *Node) Leave(nowUS int64) {
	n.leaving.Store(true)
	for i := range n.links {
		k := &n.links[i]
		k.mu.Lock()
		k.everything = true
		n.wake(k, nowUS)
		k.mu.Unlock()
	}
}

// Status is a node's standing, and its counts since it began.
type Status struct {
	Leases int
	// Owing leases hold tokens, or have something to tell a shard that is within reach.
	Owing int
	// ShardsDown are those whose breaker is open.
	ShardsDown int

	Decisions uint64
	Waits     uint64 // decisions that waited for a shard
	Timeouts  uint64 // those that waited in vain
	Degraded  uint64
}

// Status looks at every lease.
func (n *Node) Status(nowUS int64) Status {
	s := Status{Decisions: n.decisions.Load(), Waits: n.waits.Load(), Timeouts: n.timeouts.Load(), Degraded: n.degraded.Load()}
	for i := range n.links {
		k := &n.links[i]
		k.mu.Lock()
		s.Leases += len(k.all)
		if k.down(nowUS) {
			s.ShardsDown++
		} else if k.connected {
			for _, l := range k.all {
				if l.balance() != 0 || l.owes() {
					s.Owing++
				}
			}
		}
		k.mu.Unlock()
	}
	return s
}
