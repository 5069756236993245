package enforcer

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"unique"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	maxCachedCounters = 9 // a request that meets more limits is not cached
	cacheProbes       = 4
	minCacheEntries   = 1 << 8
	maxCacheEntries   = 1 << 17 // 17 MB
	entryMask         = maxCacheEntries - 1
	// Up to roomyCacheEntries the cache has routesPerKey entries for each key, and beyond that one.
	roomyCacheEntries = 1 << 15
	routesPerKey      = 8
	shardMask         = maxShards - 1
)

// callerCache remembers, for an API key or a [Token] on a route, who the caller is and where its counters
// are. Finding that out takes a SHA-256 and a chain of five table look-ups, which among
// thousands of keys costs more than the rest of a decision.
//
// The cache decides nothing and holds no count, so losing an entry costs only time. Nobody
// waits for it either: a request that finds its entry locked does the look-ups.
type callerCache struct {
	// entries are filled in turn, so that those in use share few pages of memory.
	entries []cacheEntry
	next    atomic.Uint32
	// index is a hash table. The low bits of a cell are a place in entries, and the rest, which
	// are never all 0, come from the hash. It only says where to look: the entry has the last word.
	index []atomic.Uint32
	// neighbours has, for each entry, its first counter and the next few in that page, which
	// are usually its others. See warm.
	neighbours []atomic.Pointer[neighbourhood]
	seeds      [len(fingerprint{})]maphash.Seed
}

// cacheEntry fills two lines of the processor's cache. mu guards it, but one field in each line is atomic, for warm to read.
type cacheEntry struct {
	mu        sync.Mutex
	key       fingerprint
	limits    unique.Handle[cachedLimits]
	principal atomic.Pointer[rules.Principal]
	names     [3]string // a copy of the principal's, which saves reading it
	// evictions is the sum of that field of the counters. Each only rises, so the sum changes if any was evicted.
	evictions atomic.Uint32
	counters  [maxCachedCounters]uint32 // a place in a shard, and in the low shardBits that shard
}

// cachedLimits is the part of an entry that most keys on a plan have in common, and so share.
type cachedLimits struct {
	serial   uint64 // of the ruleset; an entry from an earlier one is stale
	endpoint *rules.Endpoint
	standing rules.Standing
	count    int
	quotas   [maxCachedCounters]*rules.Quota
}

// A fingerprint recognises a key that has already been checked by its SHA-256. It is two fast hashes,
// under seeds that never leave the process. They need not resist a search for collisions: to
// collide with a key on purpose one must have it, and anyone else has to guess 128 bits.
type fingerprint [2]uint64

// callersOf returns how many callers to cache. The configuration does not say how many have tokens.
func callersOf(snapshot *rules.Snapshot) int {
	if len(snapshot.Issuers()) > 0 {
		return snapshot.Keys() + roomyCacheEntries
	}
	return snapshot.Keys()
}

// sizedFor returns c, which may be nil, or a larger cache if that many keys need one.
// An enforcer that is to hold few counters gets a small cache too.
func (c *callerCache) sizedFor(keys, maxKeys int) *callerCache {
	want := min(max(min(keys*routesPerKey, roomyCacheEntries), keys), maxKeys/(defaultMaxKeys/maxCacheEntries), maxCacheEntries)
	if n := 1 << bits.Len(uint(max(want, minCacheEntries)-1)); keys > 0 && (c == nil || n > len(c.entries)) {
		return &callerCache{
			entries: make([]cacheEntry, n), index: make([]atomic.Uint32, 2*n), neighbours: make([]atomic.Pointer[neighbourhood], n),
			seeds: [...]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		}
	}
	return c
}

// cacheLookup is the result of find.
type cacheLookup struct {
	key   fingerprint
	tag   uint32         // the bits of the hash that go in a cell
	cell  *atomic.Uint32 // the cell that led to entry, or else the one to overwrite
	entry *cacheEntry    // probably the right one, or nil
}

func (c *callerCache) find(key string, endpoint *rules.Endpoint, l *cacheLookup) {
	l.key[0] = maphash.String(c.seeds[0], key)
	c.probe(endpoint, l)
	l.key[1] = maphash.String(c.seeds[1], key)
}

// probe fills in a look-up from the first half of its key.
func (c *callerCache) probe(endpoint *rules.Endpoint, l *cacheLookup) {
	hash, mask := l.key[0]+endpoint.ID.Lo, uint64(len(c.index)-1)
	l.tag, l.cell = uint32(hash>>32)&^entryMask|maxCacheEntries, &c.index[(hash+hash>>32%cacheProbes)&mask]
	for i := range uint64(cacheProbes) {
		cell := &c.index[(hash+i)&mask]
		if held := cell.Load(); held == 0 {
			l.cell = cell
			break
		} else if held&^entryMask == l.tag {
			l.cell, l.entry = cell, &c.entries[held&entryMask]
			c.warm(held & entryMask)
			break
		}
	}
}

// warm reads an entry and its counters, only so that the processor fetches them from memory
// together. It would otherwise wait for the entry before it could know which counters to fetch.
func (c *callerCache) warm(place uint32) {
	c.entries[place].principal.Load()
	c.entries[place].evictions.Load()
	if heads := c.neighbours[place].Load(); heads != nil {
		for i := range heads {
			heads[i].evictions.Load()
		}
	}
}

// lockToFill locks and returns the entry to fill for a look-up. It returns nil if that entry is busy.
func (c *callerCache) lockToFill(l *cacheLookup, endpoint *rules.Endpoint) *cacheEntry {
	if entry := l.entry; entry != nil {
		if !entry.mu.TryLock() {
			return nil
		}
		if entry.key == l.key && entry.limits.Value().endpoint.ID == endpoint.ID {
			return entry
		}
		entry.mu.Unlock()
	}
	place := c.next.Add(1) % uint32(len(c.entries))
	if !c.entries[place].mu.TryLock() {
		return nil
	}
	l.cell.Store(l.tag | place)
	return &c.entries[place]
}

// acquireCached does the work of identify and acquire from the cache, and reports whether it could.
func (e *Enforcer) acquireCached(inForce *ruleset, l *cacheLookup, nowUS int64, d *Decision) (locked uint64, ok bool) {
	entry := l.entry
	if entry == nil || !entry.mu.TryLock() {
		return 0, false
	}
	limits := entry.limits.Value()
	if entry.key != l.key || limits.serial != inForce.serial || limits.endpoint != d.endpoint || !limits.standing.Holds(nowUS) {
		entry.mu.Unlock()
		return 0, false
	}
	d.principal, d.standing = entry.principal.Load(), limits.standing
	d.Tenant, d.Application, d.Credential = entry.names[0], entry.names[1], entry.names[2]
	d.Plan, d.Tier = limits.standing.Terms.Plan, limits.standing.Terms.Tier
	evictions, counters := entry.evictions.Load(), entry.counters
	entry.mu.Unlock()

	for _, at := range counters[:limits.count] {
		locked |= 1 << (at & shardMask)
	}
	e.lock(locked)
	claims := slices.Grow(d.claims[:0], limits.count)[:limits.count] // judge sets the other fields
	for i, at := range counters[:len(claims)] {
		s, cl := &e.shards[at&shardMask], &claims[i]
		c := s.at(int32(at >> shardBits))
		cl.quota, cl.shard, cl.counter, cl.shared = limits.quotas[i], s, c, false
		evictions -= c.evictions.Load()
	}
	d.claims = claims
	if evictions != 0 {
		e.unlock(locked)
		return 0, false
	}
	return locked, true
}

// remember caches the caller and the claims that identify and acquire have just found.
func (e *Enforcer) remember(inForce *ruleset, l *cacheLookup, d *Decision) {
	if len(d.claims) > maxCachedCounters {
		return
	}
	limits := cachedLimits{serial: inForce.serial, endpoint: d.endpoint, standing: d.standing, count: len(d.claims)}
	var evictions uint32
	var counters [maxCachedCounters]uint32
	for i, cl := range d.claims {
		c := cl.counter
		if cl.shared || c.place >= 1<<(32-shardBits) {
			return
		}
		limits.quotas[i], counters[i] = cl.quota, uint32(c.place)<<shardBits|uint32(e.shardOf(c.id))
		evictions += c.evictions.Load()
	}
	if entry := inForce.cache.lockToFill(l, d.endpoint); entry != nil {
		entry.key, entry.limits, entry.counters = l.key, unique.Make(limits), counters
		entry.principal.Store(d.principal)
		entry.evictions.Store(evictions)
		if len(d.claims) > 0 {
			inForce.cache.neighbours[l.cell.Load()&entryMask].Store(d.claims[0].shard.neighbours(d.claims[0].counter))
		}
		entry.names = [...]string{d.Tenant, d.Application, d.Credential}
		entry.mu.Unlock()
	}
}
