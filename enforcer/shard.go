package enforcer

import (
	"math"
	"sync"
	"unsafe"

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
	mu      sync.Mutex
	_       [56]byte // keeps the lock's cache line apart from what is only read
	index   []entry  // open addressing, at most half full
	seed    uint64   // odd and secret, so that callers cannot aim at one run of the index
	pages   []*page
	tallies []tally
	leases  []leased // by slot, in a fleet

	slots int32 // ever used
	free  []int32
	hand  int32 // the next slot to examine for eviction

	anonymous, maxAnonymous int
	// evictedUS is the latest time at which a counter was evicted as full. New
	// counters start no earlier, or a clock that stepped back would refill twice.
	evictedUS int64
}

// page keeps counters apart from their annexes, so that twice as many fit the processor's cache.
type page struct {
	counters [pageSize]counter
	annexes  [pageSize]annex
}

// This compiles only if the two are of one size, which puts every annex equally far from its counter.
var _ [unsafe.Sizeof(counter{})]byte = [unsafe.Sizeof(annex{})]byte{}

// annex relies on every counter being in a page.
func (c *counter) annex() *annex {
	return (*annex)(unsafe.Add(unsafe.Pointer(c), unsafe.Offsetof(page{}.annexes)))
}

type entry struct {
	hash uint32
	slot int32 // from 1; 0 is empty
}

func (s *shard) init(maxAnonymous int, seed uint64) {
	s.index, s.seed, s.maxAnonymous, s.evictedUS = make([]entry, 16), seed|1, maxAnonymous, math.MinInt64
}

func (s *shard) hash(id rules.ID) uint32 { return uint32(id.Lo * s.seed >> 32) }

func (s *shard) at(slot int32) *counter {
	i := uint32(slot - 1)
	return &s.pages[i/pageSize].counters[i%pageSize]
}

// guess returns the counter that is most likely id's, without reading it.
func (s *shard) guess(id rules.ID) *counter {
	hash, mask := s.hash(id), uint32(len(s.index)-1)
	e := s.index[hash&mask]
	if next := s.index[(hash+1)&mask]; e.hash != hash {
		e = next
	}
	if e.slot == 0 {
		return nil
	}
	return s.at(e.slot)
}

func (s *shard) find(id rules.ID) *counter {
	hash, mask := s.hash(id), uint32(len(s.index)-1)
	for i := hash & mask; s.index[i].slot != 0; i = (i + 1) & mask {
		if s.index[i].hash == hash {
			if c := s.at(s.index[i].slot); c.annex().id == id {
				return c
			}
		}
	}
	return nil
}

// insert adds a counter that the shard does not have.
func (s *shard) insert(d draft) *counter {
	var slot int32
	if n := len(s.free); n > 0 {
		slot, s.free = s.free[n-1], s.free[:n-1]
	} else {
		s.grow()
		slot = s.slots
	}
	if d.annex.anonymous {
		s.anonymous++
	}
	s.link(entry{s.hash(d.annex.id), slot})
	c := s.at(slot)
	d.counter.life, d.annex.slot = c.life, slot
	*c, *c.annex() = counter(d.counter), d.annex
	return c
}

func (s *shard) grow() {
	if s.slots%pageSize == 0 {
		s.pages = append(s.pages, new(page))
	}
	if s.slots++; int(s.slots)*2 <= len(s.index) {
		return
	}
	old := s.index
	s.index = make([]entry, 2*len(old))
	for _, e := range old {
		if e.slot != 0 {
			s.link(e)
		}
	}
}

func (s *shard) link(e entry) {
	mask := uint32(len(s.index) - 1)
	i := e.hash & mask
	for s.index[i].slot != 0 {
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
	for range min(examine, s.slots) {
		s.hand = s.hand%s.slots + 1
		if c := s.at(s.hand); c.size != 0 && c.annex().holders == 0 && c.annex().tallies == [2]int32{} && c.full(nowUS) && !s.isLeased(c) {
			s.evict(s.hand)
			s.evictedUS = max(s.evictedUS, nowUS)
		}
	}
}

func (s *shard) evict(slot int32) {
	c := s.at(slot)
	mask := uint32(len(s.index) - 1)
	i := s.hash(c.annex().id) & mask
	for s.index[i].slot != slot {
		i = (i + 1) & mask
	}
	// Whatever had probed past the removed entry is placed again.
	s.index[i] = entry{}
	for i = (i + 1) & mask; s.index[i].slot != 0; i = (i + 1) & mask {
		e := s.index[i]
		s.index[i] = entry{}
		s.link(e)
	}
	if c.annex().anonymous {
		s.anonymous--
	}
	if int(slot) < len(s.leases) {
		s.leases[slot] = leased{}
	}
	*c, *c.annex() = counter{life: c.life + 1}, annex{}
	s.free = append(s.free, slot)
}
