// Package enforcer decides whether a request fits its caller's limits.
//
// On one node it is exact. A request is admitted only if every limit that
// applies has room, it is then charged to all of them at once, and a refused
// or shed request is charged to none. Time is an argument: the package reads no clock,
// opens no file and logs nothing. A request reserves the most that it may use of a limit on
// a meter or on money, and settles when it ends, so only one that uses more can pass such a limit.
//
// In a fleet it spends the grants of [Options.Leases] instead, and is then as exact as package allocator.
package enforcer

import (
	"cmp"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	defaultMaxKeys = 1 << 20
	shardBits      = 5
	maxShards      = 1 << shardBits // with the overflow shard, a set of them fits a uint64
	minShardKeys   = 1024
)

// Options bound an [Enforcer].
type Options struct {
	// MaxKeys is the most counters that anonymous callers may hold, 1,048,576 if
	// 0. Past it new ones share one counter per limit. Configured tenants always
	// get their own, of which the configuration bounds the number.
	MaxKeys int
	// Leases shares the limits with a fleet. If it is nil the enforcer counts alone.
	Leases *allocator.Node
	// NoBalances treats a prepaid plan like any other. A replay needs that, since a log has no top-ups.
	NoBalances bool
}

// Enforcer holds one node's counters. It is safe for concurrent use.
type Enforcer struct {
	inForce  atomic.Pointer[ruleset]
	changing sync.Mutex // held to replace inForce
	// A tenant's counters share a shard, so most requests take one lock. The last
	// shard holds only the counters that anonymous callers overflow into.
	shards     []shard
	mask       uint64
	principals principals
	maxKeys    int
	leases     *allocator.Node // nil if it counts alone
	noBalances bool
	recent     sync.Map // of each routeMeter, to its *recentUse

	// These are used only during a restart, before the first decision.

	savedUS  int64              // the latest time in the checkpoint
	restored map[counter]uint64 // the most that one restored request cost each ceiling
}

// ruleset is a snapshot together with what the enforcer keeps for it.
type ruleset struct {
	serial   uint64 // counts the calls of SetSnapshot, since a snapshot's own number may repeat
	snapshot *rules.Snapshot
	cache    *callerCache
	services map[string]*service
	routes   sync.Map // of *rules.Endpoint, to its *routeState
}

// New returns an enforcer whose counters are all full.
func New(snapshot *rules.Snapshot, opts Options) *Enforcer {
	maxKeys := cmp.Or(max(opts.MaxKeys, 0), defaultMaxKeys)
	n := 1 << (bits.Len(uint(min(max(maxKeys/minShardKeys, 1), maxShards))) - 1)
	e := &Enforcer{shards: make([]shard, n+1), mask: uint64(n - 1), maxKeys: maxKeys, leases: opts.Leases, noBalances: opts.NoBalances}
	for i := range e.shards {
		e.shards[i].init(maxKeys/n, rand.Uint64())
	}
	e.principals.init(maxKeys)
	e.inForce.Store(new(ruleset))
	e.SetSnapshot(snapshot)
	return e
}

// SetSnapshot changes the rules for later decisions. Counters keep what they have spent.
func (e *Enforcer) SetSnapshot(snapshot *rules.Snapshot) {
	e.changing.Lock()
	defer e.changing.Unlock()
	last := e.inForce.Load()
	e.inForce.Store(&ruleset{
		serial: last.serial + 1, snapshot: snapshot,
		cache: last.cache.sizedFor(callersOf(snapshot), e.maxKeys), services: e.servicesOf(snapshot, last.services),
	})
	if e.leases != nil {
		e.leases.SetSnapshot(snapshot.Number(), ceilingSizes(snapshot))
	}
}

// Snapshot returns the rules in force.
func (e *Enforcer) Snapshot() *rules.Snapshot { return e.inForce.Load().snapshot }

// Decide admits or refuses a request at the time now, and overwrites d with the
// answer. With a reused d and a caller seen before under these rules, it does not allocate.
// When the request has ended, call [Decision.Finish].
//
// In a fleet there may be no answer yet: see [Decision.Pending].
func (e *Enforcer) Decide(req *Request, now time.Time, d *Decision) {
	inForce, nowUS := e.inForce.Load(), now.UnixMicro()
	d.begin(inForce.snapshot, req.Route(inForce.snapshot))
	var lookup cacheLookup
	cacheable := req.Key != "" && inForce.snapshot.Keys() > 0 && !namedByProxy(inForce.snapshot, req) && !d.Exempt
	if cacheable {
		inForce.cache.find(req.Key, d.endpoint, &lookup)
	} else if req.Token != nil && nowUS < req.Token.expiresUS && inForce.cache != nil && !d.Exempt {
		cacheable, lookup.key = true, req.Token.id
		inForce.cache.probe(d.endpoint, &lookup)
	}
	locked, cached := e.acquireCached(inForce, &lookup, nowUS, d)
	if !cached {
		if e.identify(req, nowUS, d); d.Verdict != schemas.Allow || d.Exempt {
			return
		}
		d.counters = e.countersOf(d)
		if locked = e.acquire(d, nowUS, true); cacheable {
			e.remember(inForce, &lookup, d)
		}
	}
	if d.enforcer, d.decidedUS = e, nowUS; d.reserves() {
		locked = e.reserve(inForce, req, d, locked)
	}
	if e.leases != nil {
		e.decideLeased(inForce, d, locked)
		return
	}
	if d.judge(nowUS); d.endpoint.Capacity != nil && d.Verdict == schemas.Allow {
		inForce.services[d.Service].admit(d)
	}
	d.commit(nowUS)
	e.unlock(locked)
}

// countersOf overwrites the decision's counters with those of its caller and route.
func (e *Enforcer) countersOf(d *Decision) []rules.Counter {
	counters := d.snapshot.AppendCounters(d.counters[:0], d.principal, &d.standing, d.endpoint)
	if e.noBalances {
		return slices.DeleteFunc(counters, func(c rules.Counter) bool { return c.Quota.Scope == schemas.ScopeBalance })
	}
	return counters
}

// Rewind brings back the counters that a wrong clock took into the future. Call it when
// the clock has been set back to now. Nothing is refilled: a bucket keeps its level and
// refills from now on, and a ceiling takes what it has spent back into the present period.
func (e *Enforcer) Rewind(now time.Time) {
	for i := range e.shards {
		e.shards[i].rewind(now.UnixMicro())
	}
}
