package enforcer

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// AdjustmentOf returns an adjustment that changes nothing, for a ceiling of a tenant's own scope in the period that holds nowUS.
func AdjustmentOf(q *rules.Quota, tenant string, calendar rules.Calendar, nowUS int64) allocator.Adjustment {
	fromUS, toUS := periodBounds(q, calendar, nowUS)
	return allocator.Adjustment{
		Key:     allocator.Key{ID: q.TenantCounter(tenant).ID, Period: periodName(q, calendar, fromUS)},
		Limit:   ceilingLimit(q, nil, fromUS, toUS),
		Subject: allocator.Subject{Selector: schemas.Selector{Tenant: tenant}, Policy: q.Name, Meter: q.Meter},
	}
}

// Adjust replaces what the books say of one ceiling, on a node that counts alone. In a fleet the allocators take that.
func (e *Enforcer) Adjust(a allocator.Adjustment) {
	s := &e.shards[e.shardOf(a.ID)]
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.adjustments == nil {
		s.adjustments = map[rules.ID][]allocator.Adjustment{}
	}
	// The periods before and after are kept, since the next one's may come early. So may one that a change of billing day has done away with.
	const twoPeriodsUS = int64(62 * 24 * time.Hour / time.Microsecond)
	s.adjustments[a.ID] = append(slices.DeleteFunc(s.adjustments[a.ID], func(old allocator.Adjustment) bool {
		return old.Period == a.Period || old.Limit.ExpiresUS < a.Limit.ExpiresUS-twoPeriodsUS
	}), a)
}

// extra returns the [allocator.Adjustment.Extra] of a counter's present period. Extra rests on what the records
// have counted, so a count that was lost with its checkpoint is first raised to that. The caller holds the lock.
func (s *shard) extra(c counter, nowUS int64) int64 {
	var a *allocator.Adjustment
	adjustments := s.adjustments[c.id]
	for i := range adjustments {
		// After a change of billing day two may cover the time. The one that starts with the counter's period holds.
		if b := &adjustments[i]; b.Limit.Covers(nowUS) && (a == nil || b.Limit.DistanceUS(c.spanUS) < a.Limit.DistanceUS(c.spanUS)) {
			a = b
		}
	}
	if a == nil {
		return 0
	}
	if counted := uint64(a.Counted); counted > c.whole && !c.inGrace(nowUS) {
		if a.Limit.IsBalance() {
			s.noteStart(c.id, s.startedWith[c.id]+counted-c.whole)
		}
		c.whole = counted
	}
	return a.ExtraAt(nowUS)
}

// RecountBalance says how many ticks the records from before this process's start took of a balance. That replaces what the
// checkpoint and the spool gave, which after a power cut or a restore is only an estimate. It may be called again.
func (e *Enforcer) RecountBalance(tenant, currency string, ticks int64) {
	want := rules.BalanceQuota(currency).TenantCounter(tenant)
	s := &e.shards[e.shardOf(want.ID)]
	s.mu.Lock()
	defer s.mu.Unlock()
	c, found := s.find(want.ID)
	if !found {
		c = s.insert(newCounter(want, rules.UTC, 1))
	}
	c.whole = c.whole - min(s.startedWith[want.ID], c.whole) + uint64(ticks)
	s.noteStart(c.id, uint64(ticks))
}

func (s *shard) noteStart(balance rules.ID, ticks uint64) {
	if s.startedWith == nil {
		s.startedWith = map[rules.ID]uint64{}
	}
	s.startedWith[balance] = ticks
}

// noteBalances keeps each balance's count at the end of a restart.
func (s *shard) noteBalances() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for place := int32(1); place <= s.places; place++ {
		if c := s.at(place); c.size != 0 && !c.isBucket() && c.toUS() == schemas.MaxTimeUS {
			s.noteStart(c.id, c.whole)
		}
	}
}
