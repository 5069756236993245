package enforcer

import (
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// failedStatus is the lowest of a request that the service failed. That gives back its ceilings, and still counts toward rates.
const failedStatus = 500

// Finish ends the request: it releases its slots and its place in the service's load, and settles
// its reservations. r is its record, of which the time, status, bytes and meters are read, so
// that a restart charges just the same.
//
// Call it for every decision, however the request ends. A second call does nothing.
// Deciding again with d releases what it still holds, and charges no meter.
func (d *Decision) Finish(r *schemas.Record) {
	if d.AwaitsAnswer() {
		d.served.answered(d, r.TimeUS, false)
	}
	d.Settle(r)
	if d.open && r.Status >= failedStatus && d.leases == nil {
		d.enforcer.giveBack(d, r)
	}
	if d.open && d.route == nil && len(d.endpoint.Meters) > 0 {
		d.route = d.enforcer.routeState(d.enforcer.inForce.Load(), d.endpoint)
	}
	d.release(r)
}

// ReleaseSlots gives back a request's slots and its place in the service's load. Its reservations stay until it is finished or released.
func (d *Decision) ReleaseSlots() {
	if d.served != nil {
		d.served.end(d, nil)
	}
	for i := range d.claims {
		if d.holds && d.claims[i].quota.Counts == rules.Slots {
			d.releaseClaim(i, nil)
		}
	}
}

// release gives back what d holds. It uses the counters that were claimed, not the rules in force, so a change
// of rules cannot leak a slot. r may be nil.
func (d *Decision) release(r *schemas.Record) {
	if d.served != nil {
		d.served.end(d, r)
	}
	if d.Pending() {
		d.abandon()
	}
	// The route learns only after the meters are charged, and before the next request gets its turn.
	// Otherwise that request could reserve what this one has used.
	turn := len(d.claims)
	if d.holds {
		if d.claims[turn-1].quota.Name == rules.FirstReportPolicy {
			turn--
		}
		for i := range turn {
			d.releaseClaim(i, r)
		}
	}
	if d.open && d.route != nil && r != nil {
		d.route.learn(r)
	}
	if turn < len(d.claims) {
		d.releaseClaim(turn, r)
	}
	d.holds, d.open = false, false
}

// releaseClaim ends the request's hold on its i'th counter, if it has one.
func (d *Decision) releaseClaim(i int, r *schemas.Record) {
	cl := &d.claims[i]
	spent := cl.need
	if cl.held {
		spent = d.settleClaim(cl, r)
	} else if r != nil && r.Status >= failedStatus {
		spent = 0 // only a ceiling's lease is waiting to hear this
	}
	if d.leases != nil && d.ticket.Claims[i].Hold {
		d.leases.Finish(&d.ticket.Claims[i], int64(spent), d.endUS(r))
		d.ticket.Claims[i].Hold = false
	}
}

// settleClaim frees a held claim's slot or reservation, and returns how much of its meter was spent.
func (d *Decision) settleClaim(cl *claim, r *schemas.Record) (spent uint64) {
	c, q := cl.counter, cl.quota
	cl.shard.mu.Lock()
	defer cl.shard.mu.Unlock()
	if c.holders, cl.held = c.holders-1, false; q.Counts == rules.Slots {
		return 0
	}
	if r != nil {
		spent = meterQuantity(r, q.Meter)
		if cl.reported() {
			cl.shard.countAdmitted(c, q, d, spent, schemas.QuarterOf(d.decidedUS))
		}
		if r.Status >= failedStatus && !c.isBucket() {
			spent = 0
		}
	}
	switch {
	case d.leases != nil:
		c.Settle(int64(cl.need), cl.mark, 0)
	case c.isBucket(): // its reservation was taken out at the decision
		c.refill(d.endUS(r))
		c.limitRefunds()
		charged := uint64(c.Settle(int64(cl.need), cl.mark, int64(spent)))
		c.charge(charged-min(charged, cl.need), d.decidedUS, d.endUS(r))
		c.giveBack(cl.need-min(charged, cl.need), d.decidedUS, d.endUS(r))
	default:
		c.Settle(int64(cl.need), cl.mark, 0)
		c.charge(spent, d.decidedUS, d.endUS(r))
	}
	return spent
}

// giveBack returns what a failed request took of ceilings at its decision, on a node that counts alone.
// It finds the counters anew, since the request did not keep them from being evicted.
func (e *Enforcer) giveBack(d *Decision, r *schemas.Record) {
	d.counters = d.snapshot.AppendCounters(d.counters[:0], d.principal, &d.standing, d.endpoint)
	for _, want := range d.counters {
		q := want.Quota
		if q.Per == "" || q.Counts >= rules.Slots || slices.Contains(d.Shadow, q.Name) {
			continue
		}
		s := &e.shards[e.shardOf(want.ID)]
		if slices.ContainsFunc(d.claims, func(cl claim) bool { return cl.quota == q && cl.shared }) {
			s = &e.shards[e.overflow()]
			want.ID, _ = q.Overflow()
		}
		s.mu.Lock()
		if c, found := s.find(want.ID); found {
			c.giveBack(d.need(q), d.decidedUS, r.TimeUS)
		}
		s.mu.Unlock()
	}
}

// endUS is when the request ended. r is its record, or nil.
func (d *Decision) endUS(r *schemas.Record) int64 {
	if r == nil {
		return d.decidedUS
	}
	return r.TimeUS
}

// meterQuantity is what a record spends of a limit on a meter. Limits count whole numbers or ticks, so it is rounded up.
func meterQuantity(r *schemas.Record, meter string) uint64 {
	switch {
	case meter == schemas.MeterBytes:
		return min(r.Bytes, schemas.MaxQuantity)
	case schemas.IsMoneyMeter(meter):
		return min(price.Ticks(r.Meters[meter]), schemas.MaxQuantity)
	}
	return min(r.Meters[meter].Ceil(), schemas.MaxQuantity)
}
