package allocator

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// The breaker opens once a shard has left this many calls unanswered for this long.
	// A global shard may be an ocean away.
	breakerCalls    = 3
	breakerUS       = 300 * millisecondUS
	globalBreakerUS = secondUS
	// probeUS is how often a shard that has not answered is tried again.
	probeUS = 100 * millisecondUS
	// batchTurns is how many times a second some of a node's shards have their batches.
	batchTurns = 4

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
	kicks    loop.Signal
	snapshot atomic.Uint64
	sizes    atomic.Pointer[Sizes]
	waiters  atomic.Int32
	leaving  atomic.Bool
	call     Call // reused by Step, to avoid allocating

	decisions, waits, timeouts, degraded atomic.Uint64
}

// link is a node's leases with one shard, and the state of its calls to it.
type link struct {
	mu     sync.Mutex
	id     ShardID
	leases map[Key]*Lease
	all    []*Lease // in an order that is the same in every run
	queue  []*Lease // the urgent ones
	gauges []*Gauge
	// standby is nil unless the shard is global and the node keeps one.
	standby *standby
	watching

	fence     uint64 // the highest ever; it never goes back, or two owners could credit one return
	connected bool
	nodes     int64
	seq       uint64

	unanswered int
	silentUS   int64 // when the first unanswered call was sent
	sentUS     int64
	heardUS    int64
	answered   chan struct{} // closed at the next reply, if a request is waiting

	phaseUS, batchedUS int64
	sendAll            bool  // the next batch is at once, and has every lease
	rollCall           bool  // the next batch is at once, leaves out no debt, and is sent even if it is empty
	latestUS           int64 // see [Call]
	nextUS             atomic.Int64
}

// NewNode returns a node with no leases and no owners. Its name must be new to
// the fleet. A request waits for a shard for at most budget, or 250 ms for a ceiling.
func NewNode(name string, budget time.Duration) *Node {
	n := &Node{name: name, budgetUS: budget.Microseconds(), kicks: loop.NewSignal()}
	offsetUS := int64(xxh3.HashString(name) % batchUS)
	for i := range n.links {
		k := &n.links[i]
		// The batches are spread over the second, so that none is a long stall. Those that go together share a write.
		k.id, k.phaseUS = ShardID(i), (offsetUS+int64(i)*batchUS/batchTurns)%batchUS
		k.random.Seed(xxh3.HashString(name), uint64(i))
		k.nextUS.Store(Never)
	}
	return n
}

// Kicks gets a value when [Node.Step] is due earlier than it last said.
func (n *Node) Kicks() <-chan struct{} { return n.kicks }

// SetSnapshot gives the number of the rules that the limits of later claims come from, and the sizes of their ceilings.
func (n *Node) SetSnapshot(number uint64, sizes Sizes) {
	n.sizes.Store(&sizes)
	n.snapshot.Store(number)
	for i := RegionShards; i < Shards; i++ {
		k := &n.links[i]
		k.mu.Lock()
		if b := k.standby; b != nil && !b.owesNothing() {
			b.checkAgain = true
			n.wake(k, 0)
		}
		k.mu.Unlock()
	}
}

// wake makes sure that Step looks at k by the given time. The caller holds k's lock.
func (n *Node) wake(k *link, byUS int64) {
	if byUS < k.nextUS.Load() {
		k.nextUS.Store(byUS)
		n.kicks.Raise()
	}
}

// sendSoon queues a lease to be sent before the next batch. Requests that arrive while a call is under way
// share the next call.
func (n *Node) sendSoon(k *link, l *Lease, nowUS int64) {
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
		if live.subject.Policy == "" { // a debt from before a restart
			live.subject = l.subject
		}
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
		secondUS: nowUS, wantedUS: nowUS - idleUS, heardUS: nowUS,
	}
	if k.standby != nil {
		k.standby.unshelve(l, nowUS)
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
	openAfterUS := int64(breakerUS)
	if k.id.Global() {
		openAfterUS = globalBreakerUS
	}
	return k.fence == 0 || k.unanswered >= breakerCalls && since(k.silentUS, nowUS) >= openAfterUS
}

func (k *link) wakeWaiters() {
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
	if fence > k.fence {
		k.earlierNodes = k.nodes
	}
	k.nodes = cmp.Or(nodes, k.nodes)
	if fence > k.fence || !k.connected {
		// A new owner needs to hear of no shelved debt. The same one may be waiting for the answer to a roll call.
		if k.rollCall = fence > k.fence && shard.Global(); fence == k.fence && shard.Global() {
			n.callRoll(k, nowUS)
		}
		k.fence, k.connected, k.unanswered, k.sendAll = fence, true, 0, true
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
		k.connected, k.unanswered = false, breakerCalls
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
			g, b := &r.Grants[i], k.standby
			if b != nil && !b.withdraw(Withdrawal{Key: g.Key, UpTo: g.UpTo, ExpiresUS: l.limit.ExpiresUS}) {
				continue
			}
			// The shard may be waiting to hear that the node has nothing to return.
			recalled := l.limit.Kind == Ceiling && l.target > 0 && g.Target == 0 && (r.Seq == l.heard || l.used != l.sentUsed)
			if l.hear(g, r.Seq, r.Fence, nowUS); r.Seq == l.sent {
				l.restartIfWorn()
			}
			b.updateDebt(l, nowUS)
			// Requests that arrived during the call may need more. They may be waiting on another shard, so
			// the node asks for them now.
			short := l.waiting > l.balance() && l.backoffUS == 0 && l.left() > l.balance() && !l.full && (l.waiting > 0 || !l.pending)
			l.trim()
			if short || recalled || l.returned != l.sentReturned {
				n.sendSoon(k, l, nowUS)
			}
		}
	}
	for _, level := range r.Levels {
		if g := k.gauge(level.Service); g != nil {
			g.hear(level.Level, nowUS)
		}
	}
	if n.hearStandby(k, r, nowUS); r.RollCall {
		n.callRoll(k, nowUS)
	}
	if k.hearWatchlist(&r.Watchlist); k.mustCall() && k.nextUS.Load() == Never {
		k.batchedUS = nowUS
		n.wake(k, k.nextBatchUS())
	}
	k.wakeWaiters()
}

// Leave has the next step return all that the node holds. It keeps a right that it could not get again.
func (n *Node) Leave(nowUS int64) {
	n.leaving.Store(true)
	for i := range n.links {
		k := &n.links[i]
		k.mu.Lock()
		k.sendAll = true
		n.wake(k, nowUS)
		k.mu.Unlock()
	}
}

// Status is the state of a node's leases, and its counts since it began.
type Status struct {
	Leases int
	// Owing counts the leases that hold tokens, and the leases and debts that a shard within reach has yet to hear of.
	Owing int
	// ShardsDown are those whose breaker is open.
	ShardsDown int
	// Standby is the least part of a ceiling that the node could serve in an outage, from 0 to 1.
	Standby float64

	Decisions uint64
	Waits     uint64 // decisions that waited for a shard
	Timeouts  uint64 // those that waited in vain
	Degraded  uint64
}

// Status looks at every lease.
func (n *Node) Status(nowUS int64) Status {
	s := Status{Decisions: n.decisions.Load(), Waits: n.waits.Load(), Timeouts: n.timeouts.Load(), Degraded: n.degraded.Load()}
	fraction := int64(WholeShare)
	for i := range n.links {
		k := &n.links[i]
		k.mu.Lock()
		s.Leases += len(k.all)
		if k.id.Global() {
			fraction = min(fraction, k.standby.fraction(nowUS))
		}
		if k.down(nowUS) {
			s.ShardsDown++
		} else if k.connected {
			if b := k.standby; b != nil && b.ID != 0 && b.returnedUS == 0 && n.leaving.Load() {
				s.Owing++
			}
			if k.standby != nil {
				s.Owing += len(k.standby.shelved)
			}
			for _, l := range k.all {
				if l.balance() != 0 || l.hasNews() {
					s.Owing++
				}
			}
		}
		k.mu.Unlock()
	}
	s.Standby = float64(standbyOf(fraction)) / WholeShare
	return s
}
