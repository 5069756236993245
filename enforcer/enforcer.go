// Package enforcer decides whether a request fits its caller's limits.
//
// On one node it is exact. A request is admitted only if every limit that
// applies has room, it is then charged to all of them at once, and a refused
// or shed request is charged to none. Time is an argument: the package reads no clock,
// opens no file and logs nothing. A limit on a response meter is charged when the
// request ends, so what was in flight can pass it.
//
// In a fleet it spends the grants of [Options.Leases] instead, and is then as exact as package allocator.
package enforcer

import (
	"cmp"
	"math/bits"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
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
	// Leases shares the limits with a fleet. If it is nil the enforcer counts alone.
	Leases *allocator.Node
}

// Enforcer holds one node's counters. It is safe for concurrent use.
type Enforcer struct {
	era      atomic.Pointer[era]
	changing sync.Mutex // held to replace era
	// A tenant's counters share a shard, so most requests take one lock. The last
	// shard holds only the counters that anonymous callers overflow into.
	shards  []shard
	mask    uint64
	callers callers
	maxKeys int
	leases  *allocator.Node // nil if it counts alone
}

// era is the time for which one snapshot is in force.
type era struct {
	number   uint64 // from 1; a snapshot's own number may repeat
	snapshot *rules.Snapshot
	dockets  *dockets
	services map[string]*service
}

// New returns an enforcer whose counters are all full.
func New(snapshot *rules.Snapshot, opts Options) *Enforcer {
	maxKeys := cmp.Or(max(opts.MaxKeys, 0), defaultMaxKeys)
	n := 1 << (bits.Len(uint(min(max(maxKeys/minShardKeys, 1), maxShards))) - 1)
	e := &Enforcer{shards: make([]shard, n+1), mask: uint64(n - 1), maxKeys: maxKeys, leases: opts.Leases}
	for i := range e.shards {
		e.shards[i].init(maxKeys/n, rand.Uint64())
	}
	e.callers.init(maxKeys)
	e.era.Store(new(era))
	e.SetSnapshot(snapshot)
	return e
}

// SetSnapshot changes the rules for later decisions. Counters keep what they have spent.
func (e *Enforcer) SetSnapshot(snapshot *rules.Snapshot) {
	e.changing.Lock()
	defer e.changing.Unlock()
	last := e.era.Load()
	e.era.Store(&era{
		number: last.number + 1, snapshot: snapshot,
		dockets: last.dockets.sizedFor(snapshot.Keys(), e.maxKeys), services: e.servicesOf(snapshot, last.services),
	})
	if e.leases != nil {
		e.leases.SetSnapshot(snapshot.Number())
	}
}

// Snapshot returns the rules in force.
func (e *Enforcer) Snapshot() *rules.Snapshot { return e.era.Load().snapshot }

// Decide admits or refuses a request at the time now, and overwrites d with the
// answer. With a reused d and a caller seen before, it does not allocate.
// When the request has ended, call [Decision.Finish].
//
// In a fleet there may be no answer yet: see [Decision.Pending].
func (e *Enforcer) Decide(req *Request, now time.Time, d *Decision) {
	era, nowUS := e.era.Load(), now.UnixMicro()
	d.begin(era.snapshot, era.snapshot.Route(req.Host, req.Method, req.Path))
	var s search
	keyed := req.Key != "" && era.snapshot.Keys() > 0 && !vouched(era.snapshot, req) && !d.Exempt
	if keyed {
		era.dockets.find(req.Key, d.endpoint, &s)
	}
	locked, recalled := e.recall(era, &s, nowUS, d)
	if !recalled {
		if e.identify(req, nowUS, d); d.Verdict != schemas.Allow || d.Exempt {
			return
		}
		d.counters = era.snapshot.AppendCounters(d.counters[:0], d.principal, &d.standing, d.endpoint)
		if locked = e.acquire(d, nowUS, true); keyed {
			e.remember(era, &s, d)
		}
	}
	d.decidedUS = nowUS
	if e.leases != nil {
		e.decideLeased(era, d, locked)
		return
	}
	if d.judge(nowUS); d.endpoint.Capacity != nil && d.Verdict == schemas.Allow {
		era.services[d.Service].admit(d)
	}
	d.settle(nowUS)
	e.unlock(locked)
	d.describe(nowUS)
}

// Resolve finds the principal, route and cost as Decide does, and touches no
// counter. The verdict is deny only for scope auth.
func (e *Enforcer) Resolve(req *Request, now time.Time, d *Decision) {
	snapshot := e.Snapshot()
	d.begin(snapshot, snapshot.Route(req.Host, req.Method, req.Path))
	e.identify(req, now.UnixMicro(), d)
}

func vouched(snapshot *rules.Snapshot, req *Request) bool {
	return req.Tenant != "" && snapshot.Settings().Identity != nil
}

// identify finds the caller and its standing, and refuses one that has none.
func (e *Enforcer) identify(req *Request, nowUS int64, d *Decision) {
	var p *rules.Principal
	var anonymous bool
	policy := PolicyUnknownKey
	if vouched(d.snapshot, req) {
		p, policy = e.callers.vouchedFor(req.Tenant), PolicyUnknownTenant
	} else if p, anonymous = d.snapshot.Identify(req.Key, req.Addr); anonymous {
		p = e.callers.anonymous(req.Addr, req.Client)
	} else if req.Key == "" {
		policy = PolicyNoCredential
	}
	if d.principal, d.standing = p, (rules.Standing{}); p != nil {
		d.standing = d.snapshot.Standing(p, nowUS)
	}
	if d.standing.Terms != nil {
		d.Tenant, d.Application, d.Credential = p.Tenant, p.Application, p.Credential
		d.Plan, d.Tier = d.standing.Terms.Plan, d.standing.Terms.Tier
		policy = PolicyInactiveTenant
	} else {
		d.Tenant, d.Application, d.Credential, d.Plan, d.Tier = "", "", "", "", ""
	}
	if !d.standing.Active && !d.Exempt {
		d.Verdict, d.Scope, d.Policy = schemas.Deny, schemas.ScopeAuth, policy
	}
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
	e.lock(locked)
	// Two short passes let the cache misses of all the counters overlap.
	claims := d.makeClaims(len(d.counters))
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

// lock takes a set of shards in rising order, so never in a cycle.
func (e *Enforcer) lock(set uint64) {
	for ; set != 0; set &= set - 1 {
		e.shards[bits.TrailingZeros64(set)].mu.Lock()
	}
}

func (e *Enforcer) unlock(locked uint64) {
	for ; locked != 0; locked &= locked - 1 {
		e.shards[bits.TrailingZeros64(locked)].mu.Unlock()
	}
}
