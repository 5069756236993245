package enforcer

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// claim is a request's hold on one counter.
type claim struct {
	quota   *rules.Quota
	shard   *shard
	counter counter // to be read only while the shard is locked
	need    uint64  // the room that the request must find
	spare   uint64  // of an allowance, what was left beyond need
	mark    int64   // of its reservation: see [allocator.Refunds]
	shared  bool    // the overflow counter stands in for the caller's own
	refused bool
	unknown bool // in a fleet: refused because the node cannot know whether the ceiling has room
	held    bool // the request is one of the counter's holders

	fromUS, toUS int64 // in a fleet, a ceiling's period
}

// acquire locks the shards of d's counters, and gives d a claim on each counter. The locks are held until the
// claims are committed, so no other request ever sees some of them spent and others not.
func (e *Enforcer) acquire(d *Decision, nowUS int64, evict bool) (locked uint64) {
	for i := range d.counters {
		locked |= 1 << e.shardOf(d.counters[i].ID)
	}
	e.lock(locked)
	d.claims = d.claims[:0]
	for _, want := range d.counters {
		s := &e.shards[e.shardOf(want.ID)]
		c, found := s.find(want.ID)
		if !found {
			return e.create(d, nowUS, evict, locked)
		}
		d.claims = append(d.claims, claim{quota: want.Quota, shard: s, counter: c})
	}
	return locked
}

// create finishes acquire for a request that needs a new counter. It evicts before it claims anything, so that
// a claimed counter is never evicted.
func (e *Enforcer) create(d *Decision, nowUS int64, evict bool, locked uint64) uint64 {
	for _, want := range d.counters {
		s := &e.shards[e.shardOf(want.ID)]
		if _, found := s.find(want.ID); evict && !found {
			s.makeRoom(want.Anonymous, nowUS)
		}
	}
	d.claims = d.claims[:0]
	for _, want := range d.counters {
		s, shared := &e.shards[e.shardOf(want.ID)], false
		c, found := s.find(want.ID)
		if !found && want.Anonymous && s.anonymous >= s.maxAnonymous {
			if s = &e.shards[e.overflow()]; locked>>e.overflow() == 0 {
				s.mu.Lock()
				locked |= 1 << e.overflow()
			}
			want.ID, _ = want.Quota.Overflow()
			want.Anonymous, shared = false, true
			c, found = s.find(want.ID)
		}
		if !found {
			c = s.insert(newCounter(want, d.standing.Calendar, max(nowUS, s.evictedUS)))
		}
		d.claims = append(d.claims, claim{quota: want.Quota, shard: s, counter: c, shared: shared})
	}
	return locked
}

// need is the room that the request must find in a limit that does not reserve.
func (d *Decision) need(q *rules.Quota) uint64 {
	if q.Counts == rules.Units {
		return d.Units
	}
	return 1
}

// judge brings every counter up to now, and denies the request if one lacks room.
func (d *Decision) judge(nowUS int64) {
	claims := d.claims
	for i := range claims {
		cl := &claims[i]
		c, q := cl.counter, cl.quota
		if c.isBucketOf(q) { // as advance would, with one call fewer
			c.refill(nowUS)
		} else {
			c.advance(q, d.standing.Calendar, nowUS)
		}
		if cl.refused, cl.held = false, false; q.Counts < rules.Metered {
			if cl.need = d.need(q); c.available(nowUS) < cl.need {
				d.refuse(cl)
			}
		}
	}
	if d.route != nil {
		d.judgeReservations(nowUS)
	}
}

// refuse takes a claim that lacks room.
func (d *Decision) refuse(cl *claim) {
	if cl.refused = cl.quota.Shadow || !d.snapshot.EnforceOff(); cl.refused && !cl.quota.Shadow {
		d.Verdict = schemas.Deny
	}
}

// commit spends the judged claims, counts them for the report, and describes them in the decision's
// public fields. A claim on slots, on a meter or on money is held instead, until the request ends. In a
// fleet the tokens have already been taken from the leases.
func (d *Decision) commit(nowUS int64) {
	admitted, quarterUS := d.Verdict == schemas.Allow, schemas.QuarterOf(nowUS)
	d.Limits, d.open = slices.Grow(d.Limits, len(d.claims)), admitted
	for i := range d.claims {
		cl := &d.claims[i]
		c, q := cl.counter, cl.quota
		switch {
		case cl.unknown:
			continue // the limit has refused nothing, and there is nothing true to tell of it
		case cl.refused && cl.reported():
			cl.shard.countOf(c, q, d, quarterUS).refused++
		case cl.refused || !admitted:
		case q.Counts >= rules.Slots:
			d.hold(cl, nowUS)
		case cl.reported() && !c.addPending(q, cl.need, quarterUS):
			cl.shard.countAdmitted(c, q, d, cl.need, quarterUS)
		}
		if d.leases == nil && !cl.held && !cl.refused && (admitted || d.spendsInShadow(q)) {
			c.take(cl.need, nowUS)
		}
		if q.Shadow {
			if cl.refused {
				d.Shadow = append(d.Shadow, q.Name)
			}
			continue
		}
		if q.Counts >= rules.Slots && (q.Counts == rules.Included || q.Name == rules.FirstReportPolicy && !cl.refused) {
			continue
		}
		d.Limits = d.Limits[:len(d.Limits)+1] // every field is set below
		l := &d.Limits[len(d.Limits)-1]
		l.Name, l.Scope, l.Meter, l.Needed, l.Currency = q.Name, q.Scope, q.Meter, 0, ""
		if l.Counts, l.Refused = q.Counts, cl.refused; cl.shared {
			_, l.Name = q.Overflow()
		}
		switch {
		case d.leases != nil:
			d.describeLease(l, i)
		case c.isBucket():
			l.setRate(q, c.whole, cl.need, c.owed(), c.part, c.atUS-nowUS)
		default:
			l.setCeiling(q, c.available(nowUS), c.toUS()-c.spanUS, c.resetUS(cl.need, nowUS)-nowUS)
		}
		if q.Counts >= rules.Metered {
			d.describeReservation(l, cl, nowUS)
		}
		if cl.refused {
			d.noteRefusal(l, cl.need > q.Size)
		}
	}
}

// hold takes a slot or a reservation until the request ends.
func (d *Decision) hold(cl *claim, nowUS int64) {
	c := cl.counter
	c.holders++
	if cl.held, d.holds = true, true; cl.quota.Counts == rules.Slots {
		return
	}
	if d.leases == nil && c.isBucket() {
		cl.need = min(cl.need, c.whole) // it is less only if enforcement is off
		c.limitRefunds()
		c.take(cl.need, nowUS)
	}
	cl.mark = c.Reserve(int64(cl.need))
}

// describeReservation completes the description of a limit on a meter or on money.
func (d *Decision) describeReservation(l *LimitState, cl *claim, nowUS int64) {
	if l.Needed = cl.need; cl.counter.isBucket() {
		return
	}
	unspent := int64(l.Remaining) + cl.counter.Reserved
	if d.leases == nil {
		l.Remaining, unspent = cl.room(nowUS), cl.unspent(nowUS)
	}
	if cl.refused && unspent >= int64(cl.need) { // requests in flight may yet give back enough
		l.Reset = min(l.Reset, slotWait)
	}
	if l.Counts == rules.Money {
		l.Currency = d.standing.Tariff.Currency
	}
	if cl.quota.IsBalance() {
		l.Quota, l.Window, l.Reset = 0, 0, 0
	}
}

// reported reports whether the claim's counter is in the reports.
func (cl *claim) reported() bool {
	return !cl.quota.Shadow && !cl.shared && cl.quota.Counts != rules.Slots && cl.quota.Counts < rules.Money
}

// spendsInShadow reports whether a refused request is charged to a limit all the same. It is if the limit is a
// shadow rule that, once promoted, would displace every rule that refused the request.
func (d *Decision) spendsInShadow(shadow *rules.Quota) bool {
	if !shadow.Shadow || shadow.Counts >= rules.Slots || d.Verdict != schemas.Deny {
		return false
	}
	for i := range d.claims {
		q := d.claims[i].quota
		if d.claims[i].refused && !q.Shadow && (q.Rivals != shadow.Rivals || q.Priority >= shadow.Priority) {
			return false
		}
	}
	return true
}

// setRate describes a bucket that has left tokens and the fraction part, and refills from aheadUS on.
func (l *LimitState) setRate(q *rules.Quota, left, need, debt, part uint64, aheadUS int64) {
	if !l.Refused {
		need = left + 1
	}
	if l.Quota, l.Window, l.Remaining, l.Reset = q.Rate, micros(q.PerUS), left, 0; need <= q.Size {
		l.Reset = micros(aheadUS + refillUS(need-left+debt, part, q.Rate, q.PerUS))
	}
}

// setCeiling describes a ceiling, or slots, which have no period.
func (l *LimitState) setCeiling(q *rules.Quota, left uint64, periodUS, resetUS int64) {
	l.Quota, l.Window, l.Remaining, l.Reset = q.Size, 0, left, 0
	if q.Counts != rules.Slots {
		l.Window, l.Reset = micros(periodUS), micros(resetUS)
	} else if l.Refused {
		l.Reset = slotWait
	}
}

// noteRefusal makes l the decision's cause of refusal if it is the worst so far: the balance, which no
// wait refills, then one that the request can never fit, or else the one with the longest wait.
func (d *Decision) noteRefusal(l *LimitState, oversize bool) {
	switch {
	case d.Scope == schemas.ScopeBalance:
		return
	case l.Scope == schemas.ScopeBalance:
		d.Scope, d.Policy, d.RetryAfter, d.Oversize = l.Scope, l.Name, 0, false
		return
	case oversize:
		l.Reset = l.Window
	}
	if (oversize && !d.Oversize) || (oversize == d.Oversize && l.Reset > d.RetryAfter) {
		d.Scope, d.Policy, d.RetryAfter, d.Oversize = l.Scope, l.Name, l.Reset, oversize
	}
}

func micros(us int64) time.Duration { return time.Duration(min(us, centuryUS)) * time.Microsecond }
