package enforcer

import (
	"math"
	"math/bits"
	"sync"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	pageSize = 256
	// How many counters one insert examines for eviction: a few to keep the table
	// near its working set, more before it turns a caller away.
	sweepToGrow = 4
	sweepAtCap  = 32
)

// shard is a table of counters under one lock. Counters sit in pages in order
// of arrival, so they never move and a caller's counters are neighbours.
type shard struct {
	mu     sync.Mutex
	_      [56]byte // keeps the lock's cache line apart from what is only read
	index  []entry  // open addressing, at most half full
	seed   uint64   // odd and secret, so that callers cannot choose IDs that collide in the index
	pages  []page
	counts []quarterCount
	leases []leased // by the counter's place, in a fleet

	// On a node that counts alone: what the books say of ceilings on money, and each balance's count when the process began.
	adjustments map[rules.ID][]allocator.Adjustment
	startedWith map[rules.ID]uint64

	places  int32 // how many places have ever been used
	free    []int32
	sweepAt int32 // the place that was last examined for eviction

	anonymous, maxAnonymous int
	// evictedUS is the latest time at which a counter was evicted as full. New
	// counters start no earlier, or a clock that stepped back would refill twice.
	evictedUS int64
}

// page has pageSize counters. They hold no pointers, so the garbage collector does not read them.
type page struct {
	heads   []counterHead
	details []counterDetail
}

type entry struct {
	hash  uint32
	place int32 // from 1; 0 is empty
}

func (s *shard) init(maxAnonymous int, seed uint64) {
	s.index, s.seed, s.maxAnonymous, s.evictedUS = make([]entry, 16), seed|1, maxAnonymous, math.MinInt64
}

func (s *shard) hash(id rules.ID) uint32 { return uint32(id.Lo * s.seed >> 32) }

func (s *shard) at(place int32) counter {
	i := uint32(place - 1)
	p := &s.pages[i/pageSize]
	return counter{&p.heads[i%pageSize], &p.details[i%pageSize]}
}

// neighbourhood is a counter's head and those that follow it. A page ends in unused heads, so that its last counter has one too.
type neighbourhood [4]counterHead

func (s *shard) neighbours(c counter) *neighbourhood {
	i := c.place - 1
	return (*neighbourhood)(s.pages[i/pageSize].heads[i%pageSize:])
}

func (s *shard) find(id rules.ID) (_ counter, found bool) {
	hash, mask := s.hash(id), uint32(len(s.index)-1)
	for i := hash & mask; s.index[i].place != 0; i = (i + 1) & mask {
		if s.index[i].hash == hash {
			if c := s.at(s.index[i].place); c.id == id {
				return c, true
			}
		}
	}
	return counter{}, false
}

// insert adds a counter that the shard does not have.
func (s *shard) insert(state level, detail counterDetail) counter {
	var place int32
	if n := len(s.free); n > 0 {
		place, s.free = s.free[n-1], s.free[:n-1]
	} else {
		s.grow()
		place = s.places
	}
	if detail.anonymous {
		s.anonymous++
	}
	s.link(entry{s.hash(detail.id), place})
	c := s.at(place)
	detail.place = place
	c.level, *c.counterDetail = state, detail
	return c
}

func (s *shard) grow() {
	if s.places%pageSize == 0 {
		s.pages = append(s.pages, page{make([]counterHead, pageSize+len(neighbourhood{})-1), make([]counterDetail, pageSize)})
	}
	if s.places++; int(s.places)*2 <= len(s.index) {
		return
	}
	old := s.index
	s.index = make([]entry, 2*len(old))
	for _, e := range old {
		if e.place != 0 {
			s.link(e)
		}
	}
}

func (s *shard) link(e entry) {
	mask := uint32(len(s.index) - 1)
	i := e.hash & mask
	for s.index[i].place != 0 {
		i = (i + 1) & mask
	}
	s.index[i] = e
}

// makeRoom evicts counters that are full and reported, so that forgetting them loses nothing.
func (s *shard) makeRoom(anonymous bool, nowUS int64) {
	examine := int32(sweepToGrow)
	if anonymous && s.anonymous >= s.maxAnonymous {
		examine = sweepAtCap
	} else if len(s.free) > 0 {
		return
	}
	for range min(examine, s.places) {
		s.sweepAt = s.sweepAt%s.places + 1
		if c := s.at(s.sweepAt); c.size != 0 && c.holders == 0 && c.counts == [2]int32{} && c.full(nowUS) && !s.isLeased(c) {
			s.evict(s.sweepAt)
			s.evictedUS = max(s.evictedUS, nowUS)
		}
	}
}

func (s *shard) evict(place int32) {
	c := s.at(place)
	mask := uint32(len(s.index) - 1)
	i := s.hash(c.id) & mask
	for s.index[i].place != place {
		i = (i + 1) & mask
	}
	// The entries after the removed one are inserted again, since a search would now stop short of them.
	s.index[i] = entry{}
	for i = (i + 1) & mask; s.index[i].place != 0; i = (i + 1) & mask {
		e := s.index[i]
		s.index[i] = entry{}
		s.link(e)
	}
	if c.anonymous {
		s.anonymous--
	}
	if int(place) < len(s.leases) {
		s.leases[place] = leased{}
	}
	c.level, *c.counterDetail = level{}, counterDetail{}
	c.evictions.Add(1)
	s.free = append(s.free, place)
}

// lock locks the shards whose bits are set. It goes in rising order, which rules out a deadlock.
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

// shardOf goes by the bits of an ID that all of a tenant's counters have in common.
func (e *Enforcer) shardOf(id rules.ID) uint64 { return id.Hi >> 48 & e.mask }

// overflow is the number of the last shard.
func (e *Enforcer) overflow() uint64 { return e.mask + 1 }

func (s *shard) rewind(nowUS int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.evictedUS = min(s.evictedUS, nowUS)
	for place := int32(1); place <= s.places; place++ {
		if c := s.at(place); c.size != 0 {
			c.atUS = min(c.atUS, nowUS)
			c.savedUS = min(c.savedUS, nowUS)
		}
	}
}
