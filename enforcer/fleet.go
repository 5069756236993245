package enforcer

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// outageWait is the advice to a caller that is shed in an outage. Nobody knows when that will end, and most last a moment.
const outageWait = time.Second

const (
	// allowanceRetryUS is how long a node takes an allowance to stay used up.
	allowanceRetryUS = 50_000
	// maxLowered is how often a request asks for what is left of an allowance, before it does without.
	maxLowered = 3
)

// leased is the lease that a counter stands for. In a fleet a counter is never spent. It only keeps the counts
// for the report, and bounds the number of leases.
type leased struct {
	lease        *allocator.Lease
	fromUS, toUS int64 // a ceiling's period
	spentUntilUS int64 // an allowance was found used up, and is not tried again until then
}

func (s *shard) isLeased(c counter) bool {
	return int(c.place) < len(s.leases) && s.leases[c.place].lease != nil && s.leases[c.place].lease.Live()
}

// Pending reports whether the decision is waiting for an allocator, and has no
// verdict yet. Wait as [Decision.Awaited] says, then call [Enforcer.Resume].
// An enforcer that counts alone never leaves a decision pending.
func (d *Decision) Pending() bool { return d.ticket.Pending() }

// Awaited says when a pending decision can go on: once the channel is closed, or at the deadline.
func (d *Decision) Awaited() (woken <-chan struct{}, deadline time.Time) {
	return d.ticket.Woken, time.UnixMicro(d.ticket.DeadlineUS)
}

// Resume goes on with a pending decision at the time now. It may leave it pending still.
func (e *Enforcer) Resume(now time.Time, d *Decision) {
	var locked uint64
	for i := range e.shards {
		if slices.ContainsFunc(d.claims, func(cl claim) bool { return cl.shard == &e.shards[i] }) {
			locked |= 1 << i
		}
	}
	e.lock(locked)
	for i := range d.claims {
		d.claims[i].counter.holders--
	}
	d.decidedUS, d.Verdict = now.UnixMicro(), schemas.Allow
	e.decideLeased(e.inForce.Load(), d, locked)
}

// abandon gives up a pending decision.
func (d *Decision) abandon() {
	d.leases.Abandon(&d.ticket)
	for _, cl := range d.claims {
		cl.shard.mu.Lock()
		cl.counter.holders--
		cl.shard.mu.Unlock()
	}
}

// decideLeased finishes Decide for a node in a fleet. It unlocks the shards.
func (e *Enforcer) decideLeased(inForce *ruleset, d *Decision, locked uint64) {
	t, nowUS, resumed := &d.ticket, d.decidedUS, d.Pending()
	if d.leases = e.leases; !resumed {
		t.Claims, d.lowered, d.allowanceUnknown = t.Claims[:0], 0, false
		for i := range d.claims {
			t.Claims = append(t.Claims, d.leaseClaim(&d.claims[i]))
		}
		d.priceTicket()
	} else if d.periodEnded() {
		e.leases.Abandon(t)
		e.decideLeased(inForce, d, locked)
		return
	}
	for e.leases.Judge(t, nowUS); d.costing != nil && !t.Pending() && d.lowerAllowances(); {
		e.leases.Judge(t, nowUS)
	}
	for i := range d.claims {
		cl, c := &d.claims[i], &t.Claims[i]
		if !resumed {
			cl.shard.leases[cl.counter.place].lease = c.Lease
		}
		cl.refused, cl.held = c.Refused && !t.Pending(), false
		enforced := cl.refused && c.Mode == allocator.Enforced
		if cl.unknown = enforced && (c.Unknown || d.allowanceUnknown && cl.quota.IsBalance()); enforced && !cl.unknown {
			d.Verdict = schemas.Deny
		}
	}
	if t.Pending() {
		d.Verdict = ""
		for i := range d.claims {
			d.claims[i].counter.holders++
		}
		e.unlock(locked)
		return
	}
	if d.Verdict == schemas.Allow {
		d.shedIfUnknown()
	}
	if s := inForce.services[d.Service]; s != nil && d.Verdict == schemas.Allow {
		s.admit(d)
	}
	for i := range d.claims {
		cl, c := &d.claims[i], &t.Claims[i]
		c.Take = !cl.refused && (d.Verdict == schemas.Allow || d.spendsInShadow(cl.quota))
		// A recount must know which requests on a ceiling have no record yet.
		c.Hold = c.Take && (cl.quota.Counts >= rules.Slots || c.Limit.Kind == allocator.Ceiling && d.Verdict == schemas.Allow)
		d.holds = d.holds || c.Hold
	}
	e.leases.Commit(t, nowUS)
	for i := range d.claims {
		// Other nodes can take what is left of an allowance, so a request that has reserved money in its place must pay.
		if cl := &d.claims[i]; d.lowered == 0 && cl.need > 0 {
			cl.spare = uint64(t.Claims[i].Left)
		} else {
			cl.spare = 0
		}
	}
	d.Degraded = t.Degraded
	d.commit(nowUS)
	e.unlock(locked)
}

// priceTicket brings the needs of the ticket's claims up to date with what the request asks of allowances.
func (d *Decision) priceTicket() {
	if d.costing == nil {
		return
	}
	d.priceClaims()
	for i := range d.claims {
		d.ticket.Claims[i].Need = int64(d.claims[i].need)
	}
}

// lowerAllowances reports whether a judged ticket asked too much of an allowance. If so it ends that
// judgement with nothing taken, and makes the ticket ask for what is left, and for the rest in money.
func (d *Decision) lowerAllowances() bool {
	t, lacks := &d.ticket, false
	for i := range d.claims {
		lacks = lacks || d.claims[i].quota.Counts == rules.Included && t.Claims[i].Refused
	}
	if !lacks {
		return false
	}
	d.leases.Commit(t, d.decidedUS)
	d.lowered++
	for i := range d.claims {
		cl, c := &d.claims[i], &t.Claims[i]
		if cl.quota.Counts != rules.Included || !c.Refused {
			continue
		}
		if cl.need = uint64(c.Left); c.Unknown || d.lowered >= maxLowered {
			cl.need, d.allowanceUnknown = 0, d.allowanceUnknown || c.Unknown
		} else if c.Left == 0 {
			cl.shard.leases[cl.counter.place].spentUntilUS = d.decidedUS + allowanceRetryUS
		}
	}
	d.priceTicket()
	return true
}

// shedIfUnknown sheds a request that no limit denies, if the node cannot know whether one of its ceilings has room.
func (d *Decision) shedIfUnknown() {
	for i := range d.claims {
		if cl := &d.claims[i]; cl.unknown {
			d.Verdict, d.Scope, d.Policy, d.RetryAfter = schemas.Shed, schemas.ScopeOutage, cl.quota.Name, outageWait
			return
		}
	}
}

// leaseClaim says what the request needs of a counter's lease, and notes a ceiling's period in cl.
func (d *Decision) leaseClaim(cl *claim) allocator.Claim {
	q, s, place := cl.quota, cl.shard, int(cl.counter.place)
	if place >= len(s.leases) {
		s.leases = append(s.leases, make([]leased, place+1-len(s.leases))...)
	}
	at := &s.leases[place]
	if q.Counts < rules.Metered {
		cl.need = d.need(q)
	} else if untilUS := at.spentUntilUS - d.decidedUS; untilUS > 0 && untilUS <= allowanceRetryUS {
		cl.need = 0
	}
	c := allocator.Claim{
		Limit: allocator.Limit{Size: int64(q.Size), Rate: int64(q.Rate), PerUS: q.PerUS},
		Need:  int64(cl.need), Static: q.Static,
	}
	switch {
	case q.Shadow:
		c.Mode = allocator.Shadow
	case d.snapshot.EnforceOff():
		c.Mode = allocator.Counted
	}
	key := allocator.Key{ID: cl.counter.id}
	switch {
	case q.Counts == rules.Slots:
		c.Limit.Kind = allocator.Slots
	case q.PerUS == 0:
		if at.lease != nil && q.Per == rules.Month && d.standing.MovesAfter(at.fromUS) {
			_, at.toUS = periodBounds(q, d.standing.Calendar, at.fromUS+lateInFirstDayUS) // the billing day has changed
		}
		if at.lease == nil || d.decidedUS < at.fromUS || d.decidedUS >= at.toUS {
			at.fromUS, at.toUS = periodBounds(q, d.standing.Calendar, d.decidedUS)
			at.lease, key.Period = nil, periodName(q, d.standing.Calendar, at.fromUS)
		}
		cl.fromUS, cl.toUS = at.fromUS, at.toUS
		c.Limit = ceilingLimit(q, d.standing.Funds, at.fromUS, at.toUS)
	}
	if at.lease == nil {
		subject := allocator.Subject{Policy: q.Name, Meter: q.Meter, Unlisted: cl.counter.anonymous}
		if !cl.shared {
			subject.Selector = q.Selector(d.principal, d.standing.Terms, d.endpoint)
		}
		at.lease = allocator.NewLease(key, subject)
	}
	c.Lease = at.lease
	return c
}

// CeilingsOf returns the ceilings that a snapshot has for a record's caller, route, meters and time, each with no amount.
func CeilingsOf(snapshot *rules.Snapshot, r *schemas.Record) (ceilings []allocator.Charge) {
	p, route := rules.NamedPrincipal(r.Tenant, r.Application, r.Credential), rules.RecordedEndpoint(r)
	standing := snapshot.Standing(p, r.TimeUS)
	if standing.Terms == nil {
		return nil
	}
	for _, c := range snapshot.AppendCounters(nil, p, &standing, route) {
		if q := c.Quota; q.PerUS == 0 && q.Counts != rules.Slots {
			fromUS, toUS := periodBounds(q, standing.Calendar, r.TimeUS)
			ceilings = append(ceilings, allocator.Charge{
				Spend: allocator.Spend{
					Key: allocator.Key{ID: c.ID, Period: periodName(q, standing.Calendar, fromUS)}, Limit: ceilingLimit(q, standing.Funds, fromUS, toUS),
				},
				Subject: allocator.Subject{Selector: q.Selector(p, standing.Terms, route), Policy: q.Name, Meter: q.Meter},
			})
		}
	}
	return ceilings
}

// ceilingLimit returns a ceiling's limit in one period. funds may be nil.
func ceilingLimit(q *rules.Quota, funds *rules.Funds, fromUS, toUS int64) allocator.Limit {
	switch {
	case !q.IsBalance():
		return allocator.CeilingLimit(int64(q.Size), fromUS, toUS)
	case funds == nil:
		return allocator.BalanceLimit(0, 0)
	}
	return allocator.BalanceLimit(funds.Granted, funds.Reached)
}

// periodName identifies a calendar period. A day or a month has the same name in every zone, so that a
// tenant's change of zone resets no ceiling.
func periodName(q *rules.Quota, calendar rules.Calendar, fromUS int64) int64 {
	if q.Per == rules.Hour || q.IsBalance() {
		return fromUS
	}
	y, m, day := time.UnixMicro(fromUS).In(q.Calendar(calendar).Zone).Date()
	return int64(y*10_000 + int(m)*100 + day)
}

// periodEnded reports whether the period of one of the ceilings ended while the request was waiting.
func (d *Decision) periodEnded() bool {
	for i := range d.claims {
		if cl := &d.claims[i]; d.ticket.Claims[i].Limit.Kind == allocator.Ceiling && (d.decidedUS >= cl.toUS || d.decidedUS < cl.fromUS) {
			return true
		}
	}
	return false
}

// describeLease describes the i'th claim by what the node knows of the fleet's count.
func (d *Decision) describeLease(l *LimitState, i int) {
	cl, c := &d.claims[i], &d.ticket.Claims[i]
	if cl.quota.PerUS != 0 {
		l.setRate(cl.quota, uint64(c.Left), cl.need, 0, 0, 0)
	} else {
		l.setCeiling(cl.quota, uint64(c.Left), cl.toUS-cl.fromUS, cl.toUS-d.decidedUS)
	}
	l.Unknown = c.LeftUnknown
	if l.Estimated = d.Degraded && c.Limit.Kind != allocator.Ceiling; c.WaitUS > 0 {
		l.Reset = micros(c.WaitUS)
	}
}
