package enforcer

import (
	"math/bits"

	"github.com/tollbook/tollbook/enforcer/rules"
)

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
		if id, cl := d.counters[i].ID, &claims[i]; cl.counter == nil || cl.counter.annex().id != id {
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
