// Package enforcer decides whether a request fits its caller's limits.
//
// On one node it is exact. A request is admitted only if every limit that
// applies has room, it is then charged to all of them at once, and a refused
// request is charged to none. Time is an argument: the package reads no clock,
// opens no file and logs nothing. It does not share counters between nodes, and
// does not count requests in flight or response meters.
package enforcer

import (
	"cmp"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	defaultMaxKeys = 1 << 20
	maxShards      = 32 // with the overflow shard, a set of them fits a uint64
	minShardKeys   = 1024
)

// Options bound an [Enforcer].
type Options struct {
	// MaxKeys is the most counters that anonymous callers may hold, 1,048,576 if
	// 0. Past it new ones share one counter per limit. Configured tenants always
	// get their own, of which the configuration bounds the number.
	MaxKeys int
}

// Enforcer holds one node's counters. It is safe for concurrent use.
type Enforcer struct {
	snapshot atomic.Pointer[rules.Snapshot]
	// A tenant's counters share a shard, so most requests take one lock. The last
	// shard holds only the counters that anonymous callers overflow into.
	shards  []shard
	mask    uint64
	callers callers
}

// New returns an enforcer whose counters are all full.
func New(snapshot *rules.Snapshot, opts Options) *Enforcer {
	maxKeys := cmp.Or(max(opts.MaxKeys, 0), defaultMaxKeys)
	n := 1 << (bits.Len(uint(min(max(maxKeys/minShardKeys, 1), maxShards))) - 1)
	e := &Enforcer{shards: make([]shard, n+1), mask: uint64(n - 1)}
	for i := range e.shards {
		e.shards[i].init(maxKeys/n, rand.Uint64())
	}
	e.callers.init(maxKeys)
	e.snapshot.Store(snapshot)
	return e
}

// SetSnapshot changes the rules for later decisions. Counters keep what they have spent.
func (e *Enforcer) SetSnapshot(snapshot *rules.Snapshot) { e.snapshot.Store(snapshot) }

// Snapshot returns the rules in force.
func (e *Enforcer) Snapshot() *rules.Snapshot { return e.snapshot.Load() }

// Decide admits or refuses a request at the time now, and overwrites d with the
// answer. With a reused d and a caller seen before, it does not allocate.
func (e *Enforcer) Decide(req *Request, now time.Time, d *Decision) {
	nowUS := now.UnixMicro()
	snapshot := e.resolve(req, nowUS, d)
	if d.Verdict != schemas.Allow || d.Exempt {
		return
	}
	d.counters = snapshot.AppendCounters(d.counters[:0], d.principal, &d.standing, d.endpoint)
	if len(d.counters) == 0 {
		return
	}
	locked := e.acquire(d, nowUS, true)
	d.judge(nowUS)
	d.settle(nowUS)
	e.unlock(locked)
	d.describe(nowUS)
}

// Resolve finds the principal, route and cost as Decide does, and touches no
// counter. The verdict is deny only for scope auth.
func (e *Enforcer) Resolve(req *Request, now time.Time, d *Decision) {
	e.resolve(req, now.UnixMicro(), d)
}

func (e *Enforcer) resolve(req *Request, nowUS int64, d *Decision) *rules.Snapshot {
	snapshot := e.snapshot.Load()
	p, anonymous := snapshot.Identify(req.Key, req.Addr)
	if anonymous {
		p = e.callers.principal(req.Addr, req.Client)
	}
	route := snapshot.Route(req.Host, req.Method, req.Path)

	d.Verdict, d.Scope, d.Policy, d.RetryAfter, d.Oversize = schemas.Allow, "", "", 0, false
	d.Service, d.API, d.Units, d.Exempt = route.Service, route.API, route.Cost, route.Exempt
	d.Snapshot, d.Shadow, d.Limits = snapshot.Number(), d.Shadow[:0], d.Limits[:0]
	d.snapshot, d.principal, d.endpoint = snapshot, p, route
	if p != nil {
		d.standing = snapshot.Standing(p, nowUS)
		d.Tenant, d.Application, d.Credential = p.Tenant, p.Application, p.Credential
		d.Plan, d.Tier = d.standing.Terms.Plan, d.standing.Terms.Tier
	} else {
		d.standing = rules.Standing{}
		d.Tenant, d.Application, d.Credential, d.Plan, d.Tier = "", "", "", "", ""
	}
	if d.standing.Active || d.Exempt {
		return snapshot
	}
	d.Verdict, d.Scope = schemas.Deny, schemas.ScopeAuth
	switch {
	case p != nil:
		d.Policy = PolicyInactiveTenant
	case req.Key != "":
		d.Policy = PolicyUnknownKey
	default:
		d.Policy = PolicyNoCredential
	}
	return snapshot
}

func (e *Enforcer) home(id rules.ID) uint64 { return id.Hi >> 48 & e.mask }

func (e *Enforcer) overflow() uint64 { return e.mask + 1 }

// acquire locks the shards of d's counters, and gives d a claim on each counter.
// All locks are held until the request is settled, so no other request ever sees
// units that are taken and then given back.
func (e *Enforcer) acquire(d *Decision, nowUS int64, evict bool) (locked uint64) {
	for i := range d.counters {
		locked |= 1 << e.home(d.counters[i].ID)
	}
	for set := locked; set != 0; set &= set - 1 { // in rising order, so never in a cycle
		e.shards[bits.TrailingZeros64(set)].mu.Lock()
	}
	// Two short passes let the cache misses of all the counters overlap.
	claims := slices.Grow(d.claims[:0], len(d.counters))[:len(d.counters)]
	d.claims = claims
	for i := range claims {
		want, cl := &d.counters[i], &claims[i]
		cl.quota, cl.shard, cl.shared = want.Quota, &e.shards[e.home(want.ID)], false
		cl.counter = cl.shard.guess(want.ID)
	}
	for i := range claims {
		if id, cl := d.counters[i].ID, &claims[i]; cl.counter == nil || cl.counter.id != id {
			if cl.counter = cl.shard.find(id); cl.counter == nil {
				return e.create(d, nowUS, evict, locked)
			}
		}
	}
	return locked
}

// create is acquire for a request that lacks some counter. It evicts first, so
// that no counter goes after it is claimed.
func (e *Enforcer) create(d *Decision, nowUS int64, evict bool, locked uint64) uint64 {
	for _, want := range d.counters {
		if s := &e.shards[e.home(want.ID)]; evict && s.find(want.ID) == nil {
			s.makeRoom(want.Anonymous, nowUS)
		}
	}
	d.claims = d.claims[:0]
	for _, want := range d.counters {
		s, shared := &e.shards[e.home(want.ID)], false
		c := s.find(want.ID)
		if c == nil && want.Anonymous && s.anonymous >= s.maxAnonymous {
			if s = &e.shards[e.overflow()]; locked>>e.overflow() == 0 {
				s.mu.Lock()
				locked |= 1 << e.overflow()
			}
			want.ID, _ = want.Quota.Overflow()
			c, want.Anonymous, shared = s.find(want.ID), false, true
		}
		if c == nil {
			c = s.insert(newCounter(want, d.standing.Zone, max(nowUS, s.evictedUS)))
		}
		d.claims = append(d.claims, claim{quota: want.Quota, shard: s, counter: c, shared: shared})
	}
	return locked
}

func (e *Enforcer) unlock(locked uint64) {
	for ; locked != 0; locked &= locked - 1 {
		e.shards[bits.TrailingZeros64(locked)].mu.Unlock()
	}
}
