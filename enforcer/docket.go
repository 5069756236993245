package enforcer

import (
	"math/bits"
	"sync"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	docketCounters = 8 // a request that meets more is looked up every time
	docketProbes   = 3
	docketsPerKey  = 8
	minDockets     = 1 << 8
	maxDockets     = 1 << 15 // 11 MB
)

// A docket remembers what one snapshot says of one key on one route, and where
// its counters are. Looking that up takes five reads of memory, each waiting for
// the one before (key, credential, tenant, index, counter), and among thousands
// of keys each misses the processor's cache. With a docket it takes two.
//
// Dockets hold no count, so losing one costs only time. Nobody waits for one
// either: a request that finds it locked takes the long way.
type docket struct {
	mu        sync.Mutex
	era       uint64
	key       rules.ID
	endpoint  *rules.Endpoint
	principal *rules.Principal
	names     [3]string // the principal's, which would be one more read
	standing  rules.Standing
	count     int
	counters  [docketCounters]struct {
		quota   *rules.Quota
		counter *counter
		life    uint32
		home    uint32
	}
}

// dockets is a hash table of fixed size, a power of two. A new era empties it.
type dockets []docket

// sizedFor returns ds, or a larger table if that many keys need one.
// An enforcer that is to hold few counters gets few dockets too.
func (ds dockets) sizedFor(keys, maxKeys int) dockets {
	most := min(maxKeys/(defaultMaxKeys/maxDockets), maxDockets)
	if n := 1 << bits.Len(uint(max(min(keys*docketsPerKey, most), minDockets)-1)); keys > 0 && n > len(ds) {
		return make(dockets, n)
	}
	return ds
}

// open returns, locked, the docket of the key and the endpoint if found, or else
// the one to overwrite. It returns nil if another request has it.
func (ds dockets) open(era uint64, key rules.ID, endpoint *rules.Endpoint) (dk *docket, found bool) {
	for i := uint64(0); ; i++ {
		if dk = &ds[(key.Lo+endpoint.ID.Lo+i)&uint64(len(ds)-1)]; !dk.mu.TryLock() {
			return nil, false
		}
		found = dk.era == era && dk.key == key && dk.endpoint == endpoint
		if found || dk.era != era || i == docketProbes-1 {
			return dk, found
		}
		dk.mu.Unlock()
	}
}

// recall does from a docket what identify and acquire would, and reports whether it could.
func (e *Enforcer) recall(era *era, key rules.ID, nowUS int64, d *Decision) (locked uint64, ok bool) {
	if d.Exempt {
		return 0, false
	}
	dk, found := era.dockets.open(era.number, key, d.endpoint)
	if dk == nil {
		return 0, false
	}
	if !found || !dk.standing.Holds(nowUS) {
		dk.mu.Unlock()
		return 0, false
	}
	d.principal, d.standing = dk.principal, dk.standing
	d.Tenant, d.Application, d.Credential = dk.names[0], dk.names[1], dk.names[2]
	d.Plan, d.Tier = d.standing.Terms.Plan, d.standing.Terms.Tier
	claims := d.makeClaims(dk.count)
	for i := range claims {
		at, cl := &dk.counters[i], &claims[i]
		cl.quota, cl.shard, cl.counter, cl.life, cl.shared = at.quota, &e.shards[at.home], at.counter, at.life, false
		locked |= 1 << at.home
	}
	dk.mu.Unlock()

	e.lock(locked)
	for i := range claims {
		if claims[i].counter.life != claims[i].life {
			e.unlock(locked)
			return 0, false
		}
	}
	return locked, true
}

// remember files the claims that acquire has just made.
func (e *Enforcer) remember(era *era, key rules.ID, d *Decision) {
	if len(d.claims) > docketCounters {
		return
	}
	dk, _ := era.dockets.open(era.number, key, d.endpoint)
	if dk == nil {
		return
	}
	dk.era, dk.key, dk.endpoint, dk.principal, dk.standing, dk.count = era.number, key, d.endpoint, d.principal, d.standing, len(d.claims)
	dk.names = [...]string{d.Tenant, d.Application, d.Credential}
	for i := range d.claims {
		at, cl := &dk.counters[i], &d.claims[i]
		at.quota, at.counter, at.life, at.home = cl.quota, cl.counter, cl.counter.life, uint32(e.home(cl.counter.id))
	}
	dk.mu.Unlock()
}
