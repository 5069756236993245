package enforcer

import (
	"hash/maphash"
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tollbook/tollbook/enforcer/internal/prefetch"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	docketCounters = 8 // a request that meets more is looked up every time
	docketProbes   = 4
	docketsPerKey  = 8
	minDockets     = 1 << 8
	maxDockets     = 1 << 15 // 11 MB
	cacheLine      = 64
)

// A docket remembers what one snapshot says of one key on one route, and where
// its counters are. Looking that up takes five reads of memory, each waiting for
// the one before (key, credential, tenant, index, counter), and among thousands
// of keys each misses the processor's cache. With a docket there is one such wait.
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

// dockets are filled in turn, so that those in use share few pages of memory. A new era empties them.
type dockets struct {
	all []docket
	// counters is where each docket's first counter was. A caller's others usually follow it.
	counters []atomic.Uintptr
	// index is a hash table of hints: 16 bits of the hash, and 1 + a place in all.
	index []atomic.Uint32
	seed  maphash.Seed
	next  atomic.Uint32
}

// sizedFor returns ds, or more of them if that many keys need more.
// An enforcer that is to hold few counters gets few dockets too.
func (ds *dockets) sizedFor(keys, maxKeys int) *dockets {
	most := min(maxKeys/(defaultMaxKeys/maxDockets), maxDockets)
	if n := 1 << bits.Len(uint(max(min(keys*docketsPerKey, most), minDockets)-1)); keys > 0 && (ds == nil || n > len(ds.all)) {
		return &dockets{all: make([]docket, n), counters: make([]atomic.Uintptr, n), index: make([]atomic.Uint32, 2*n), seed: maphash.MakeSeed()}
	}
	return ds
}

// hint is where a docket probably is. Only the key's SHA-256 in the docket says whose it is.
type hint struct {
	entry  *atomic.Uint32
	tag    uint32
	docket *docket // nil if there is none, and entry is then the one to overwrite
}

// find also sends for the docket and its counters, which then arrive together, while the key is being hashed.
func (ds *dockets) find(key string, endpoint *rules.Endpoint) hint {
	hash, mask := maphash.String(ds.seed, key)+endpoint.ID.Lo, uint64(len(ds.index)-1)
	tag := uint32(hash>>48) << 16
	for i := range uint64(docketProbes) {
		entry := &ds.index[(hash+i)&mask]
		if held := entry.Load(); held == 0 {
			return hint{entry, tag, nil}
		} else if held>>16 == tag>>16 {
			place := uint16(held) - 1
			dk := &ds.all[place]
			prefetch.Lines(uintptr(unsafe.Pointer(dk)), 5, cacheLine)
			prefetch.Lines(ds.counters[place].Load(), 4, int(unsafe.Sizeof(counter{})))
			return hint{entry, tag, dk}
		}
	}
	return hint{&ds.index[(hash+hash>>32%docketProbes)&mask], tag, nil}
}

// blank returns, locked, the docket to fill for the key and d's endpoint, or nil.
func (ds *dockets) blank(h hint, key rules.ID, d *Decision) *docket {
	if dk := h.docket; dk != nil {
		if !dk.mu.TryLock() {
			return nil
		}
		if dk.key == key && dk.endpoint.ID == d.endpoint.ID {
			return dk
		}
		dk.mu.Unlock()
	}
	place := ds.next.Add(1) % uint32(len(ds.all))
	if !ds.all[place].mu.TryLock() {
		return nil
	}
	if h.entry.Store(h.tag | (place + 1)); len(d.claims) > 0 {
		ds.counters[place].Store(uintptr(unsafe.Pointer(d.claims[0].counter)))
	}
	return &ds.all[place]
}

// recall does from a docket what identify and acquire would, and reports whether it could.
func (e *Enforcer) recall(era *era, dk *docket, key rules.ID, nowUS int64, d *Decision) (locked uint64, ok bool) {
	if dk == nil || !dk.mu.TryLock() {
		return 0, false
	}
	if dk.era != era.number || dk.key != key || dk.endpoint != d.endpoint || !dk.standing.Holds(nowUS) {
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
func (e *Enforcer) remember(era *era, h hint, key rules.ID, d *Decision) {
	if len(d.claims) > docketCounters {
		return
	}
	dk := era.dockets.blank(h, key, d)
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
