package enforcer

import (
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Peek returns the room that a request would now find in a counter, on a node that counts alone. It changes nothing.
func (e *Enforcer) Peek(want rules.Counter, st *rules.Standing, now time.Time) uint64 {
	nowUS, s := now.UnixMicro(), &e.shards[e.shardOf(want.ID)]
	s.mu.Lock()
	defer s.mu.Unlock()
	state, detail := newCounter(want, st.Calendar, max(nowUS, s.evictedUS))
	if c, found := s.find(want.ID); found {
		state, detail = c.level, *c.counterDetail
	}
	// The copy has a shard of its own, since reading an adjustment may note something in the shard.
	cl := claim{quota: want.Quota, counter: counter{&counterHead{level: state}, &detail}, shard: &shard{adjustments: s.adjustments}}
	if cl.counter.advance(want.Quota, st.Calendar, nowUS); want.Quota.Counts >= rules.Metered {
		return cl.room(nowUS)
	}
	return cl.counter.available(nowUS)
}

// FleetCount returns what allocators know a counter by at a time.
func FleetCount(c rules.Counter, st *rules.Standing, now time.Time) allocator.Count {
	q := c.Quota
	count := allocator.Count{Key: allocator.Key{ID: c.ID}, Limit: allocator.Limit{Size: int64(q.Size), Rate: int64(q.Rate), PerUS: q.PerUS}}
	switch {
	case q.Counts == rules.Slots:
		count.Limit.Kind = allocator.Slots
	case q.PerUS == 0:
		fromUS, toUS := periodBounds(q, st.Calendar, now.UnixMicro())
		count.Key.Period, count.Limit = periodName(q, st.Calendar, fromUS), ceilingLimit(q, st.Funds, fromUS, toUS)
	}
	return count
}
