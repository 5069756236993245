package enforcer

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"unique"
	"unsafe"

	"github.com/tollbook/tollbook/enforcer/internal/prefetch"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	docketCounters = 9 // a request that meets more is looked up every time
	docketProbes   = 4
	minDockets     = 1 << 8
	maxDockets     = 1 << 17 // 17 MB
	placeBits      = maxDockets - 1
	// Up to roomyDockets there are routesPerKey for each key, and from there on one.
	roomyDockets = 1 << 15
	routesPerKey = 8
	cacheLine    = 64
	shardMask    = maxShards - 1
)

// A docket remembers what one snapshot says of one key on one route, and where
// its counters are. Looking that up takes a SHA-256 and five reads of memory, each waiting
// for the one before (key, credential, tenant, index, counter), and among thousands
// of keys each misses the processor's cache. With a docket there are two such waits.
//
// Dockets hold no count, so losing one costs only time. Nobody waits for one
// either: a request that finds it locked takes the long way.
//
// It fills two cache lines.
type docket struct {
	mu        sync.Mutex
	mark      mark
	sheet     unique.Handle[sheet]
	principal *rules.Principal
	names     [3]string // the principal's, which would be one more read
	// lives is the sum of the counters' lives. They only rise, so it changes if any counter is evicted.
	lives    uint32
	counters [docketCounters]uint32 // a slot, and in the low shardBits its shard
}

// A sheet is the part of a docket that is the same for most keys on a plan.
type sheet struct {
	era      uint64
	endpoint *rules.Endpoint
	standing rules.Standing
	count    int
	quotas   [docketCounters]*rules.Quota
}

// A mark recognises a key that has passed by its SHA-256: two hashes of it, under seeds that
// never leave the process. They need not resist a search for collisions. To
// collide with a key, one must have it; anyone else is left to guess 128 bits.
type mark [2]uint64

// dockets are filled in turn, so that those in use share few pages of memory. A new era empties them.
type dockets struct {
	all []docket
	// The next two only say where to look, and are kept small so that they stay in the cache.

	// index is a hash table of places in all. The bits above a place are those of its hash, and never all 0.
	index []atomic.Uint32
	// counters is where each docket's first counter was. A caller's others usually follow it.
	counters []atomic.Uintptr

	seeds [len(mark{})]maphash.Seed
	next  atomic.Uint32
}

// sizedFor returns ds, or more of them if that many keys need more.
// An enforcer that is to hold few counters gets few dockets too.
func (ds *dockets) sizedFor(keys, maxKeys int) *dockets {
	want := min(max(min(keys*routesPerKey, roomyDockets), keys), maxKeys/(defaultMaxKeys/maxDockets), maxDockets)
	if n := 1 << bits.Len(uint(max(want, minDockets)-1)); keys > 0 && (ds == nil || n > len(ds.all)) {
		return &dockets{
			all: make([]docket, n), index: make([]atomic.Uint32, 2*n), counters: make([]atomic.Uintptr, n),
			seeds: [...]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		}
	}
	return ds
}

// search is what find made of a key and a route.
type search struct {
	mark   mark
	tag    uint32
	entry  *atomic.Uint32
	docket *docket // a likely one. If it is nil, entry is the one to overwrite
}

// find also sends for the docket and its counters, so that they arrive together.
func (ds *dockets) find(key string, endpoint *rules.Endpoint, s *search) {
	s.mark[0] = maphash.String(ds.seeds[0], key)
	hash, mask := s.mark[0]+endpoint.ID.Lo, uint64(len(ds.index)-1)
	s.tag, s.entry = uint32(hash>>32)&^placeBits|maxDockets, &ds.index[(hash+hash>>32%docketProbes)&mask]
	for i := range uint64(docketProbes) {
		entry := &ds.index[(hash+i)&mask]
		if held := entry.Load(); held == 0 {
			s.entry = entry
			break
		} else if held&^placeBits == s.tag {
			s.entry, s.docket = entry, &ds.all[held&placeBits]
			prefetch.Lines(uintptr(unsafe.Pointer(s.docket)), 2, cacheLine)
			prefetch.Lines(ds.counters[held&placeBits].Load(), 4, int(unsafe.Sizeof(counter{})))
			break
		}
	}
	s.mark[1] = maphash.String(ds.seeds[1], key)
}

// blank returns, locked, the docket to fill for the key and the endpoint, or nil.
func (ds *dockets) blank(s *search, endpoint *rules.Endpoint) *docket {
	if dk := s.docket; dk != nil {
		if !dk.mu.TryLock() {
			return nil
		}
		if dk.mark == s.mark && dk.sheet.Value().endpoint.ID == endpoint.ID {
			return dk
		}
		dk.mu.Unlock()
	}
	place := ds.next.Add(1) % uint32(len(ds.all))
	if !ds.all[place].mu.TryLock() {
		return nil
	}
	s.entry.Store(s.tag | place)
	return &ds.all[place]
}

// recall does from a docket what identify and acquire would, and reports whether it could.
func (e *Enforcer) recall(era *era, s *search, nowUS int64, d *Decision) (locked uint64, ok bool) {
	dk := s.docket
	if dk == nil || !dk.mu.TryLock() {
		return 0, false
	}
	sh := dk.sheet.Value()
	if dk.mark != s.mark || sh.era != era.number || sh.endpoint != d.endpoint || !sh.standing.Holds(nowUS) {
		dk.mu.Unlock()
		return 0, false
	}
	d.principal, d.standing = dk.principal, sh.standing
	d.Tenant, d.Application, d.Credential = dk.names[0], dk.names[1], dk.names[2]
	d.Plan, d.Tier = sh.standing.Terms.Plan, sh.standing.Terms.Tier
	lives, counters := dk.lives, dk.counters
	dk.mu.Unlock()

	for _, at := range counters[:sh.count] {
		locked |= 1 << (at & shardMask)
	}
	e.lock(locked)
	claims := d.makeClaims(sh.count)
	for i := range claims {
		cl := &claims[i]
		cl.quota, cl.shard, cl.shared = sh.quotas[i], &e.shards[counters[i]&shardMask], false
		cl.counter = cl.shard.at(int32(counters[i] >> shardBits))
		lives -= cl.counter.life
	}
	if lives != 0 {
		e.unlock(locked)
		return 0, false
	}
	return locked, true
}

// remember files the claims that acquire has just made.
func (e *Enforcer) remember(era *era, s *search, d *Decision) {
	if len(d.claims) > docketCounters {
		return
	}
	sh := sheet{era: era.number, endpoint: d.endpoint, standing: d.standing, count: len(d.claims)}
	var lives uint32
	var counters [docketCounters]uint32
	var first *counter
	for i, cl := range slices.Backward(d.claims) {
		a := cl.counter.annex()
		if cl.shared || a.slot >= 1<<(32-shardBits) {
			return
		}
		sh.quotas[i], counters[i] = cl.quota, uint32(a.slot)<<shardBits|uint32(e.home(a.id))
		lives, first = lives+cl.counter.life, cl.counter
	}
	if dk := era.dockets.blank(s, d.endpoint); dk != nil {
		dk.mark, dk.sheet, dk.principal, dk.lives, dk.counters = s.mark, unique.Make(sh), d.principal, lives, counters
		dk.names = [...]string{d.Tenant, d.Application, d.Credential}
		era.dockets.counters[s.entry.Load()&placeBits].Store(uintptr(unsafe.Pointer(first)))
		dk.mu.Unlock()
	}
}
