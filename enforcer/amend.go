package enforcer

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// AwaitOutcome says that an allowed request has been recorded as r, and will be finished with an
// amendment. It returns the statuses that the caller's plan bills.
func (d *Decision) AwaitOutcome(r *schemas.Record) rules.BillableStatuses {
	// An amendment dates its request by r's time. The counters must do so too, to agree with the records.
	d.decidedUS = r.TimeUS
	return d.standing.Billable()
}

// Release gives back a request's slots, its reservations and its place in the service's load, and charges no meter.
// If its outcome comes after all, call [Enforcer.SettleLate] and [Enforcer.ChargeLate].
func (d *Decision) Release() { d.release(nil) }

// lateDecision stands for the decision of an amendment's request, under the rules that are now in force.
func (e *Enforcer) lateDecision(r *schemas.Record, decidedUS int64) *Decision {
	d := &Decision{
		snapshot: e.Snapshot(), principal: rules.NamedPrincipal(r.Tenant, r.Application, r.Credential), endpoint: rules.RecordedEndpoint(r),
		Units: r.Units, decidedUS: decidedUS, leases: e.leases, holds: true,
	}
	d.standing = d.snapshot.Standing(d.principal, decidedUS)
	return d
}

// SettleLate is [Decision.Settle] for an amendment whose decision is gone, and was made at decided. With no
// reservation left, all of its cost is an overrun, and none is taken as included: the books put that right.
func (e *Enforcer) SettleLate(r *schemas.Record, decided time.Time) {
	d := e.lateDecision(r, decided.UnixMicro())
	if d.standing.Tariff == nil {
		return
	}
	d.endpoint = rules.ReportingEndpoint(r)
	for _, c := range e.countersOf(d) {
		if c.Quota.Counts >= rules.Money {
			d.claims = append(d.claims, claim{quota: c.Quota})
		}
	}
	d.costing = newRouteState(d.endpoint).costing(d.standing.Tariff, d.endpoint)
	d.Settle(r)
}

// ChargeLate charges an amendment whose decision is gone, because it was released or an earlier process
// made it. It charges the limits on meters and money that are now in force, whether or not they have room.
func (e *Enforcer) ChargeLate(r *schemas.Record) {
	decidedUS := r.TimeUS - int64(r.DurationUS)
	d := e.lateDecision(r, decidedUS)
	if d.standing.Terms == nil {
		return
	}
	if r.Status >= failedStatus && e.leases == nil { // in a fleet a recount does this
		e.giveBack(d, r)
	}
	if d.counters = reservingOnly(e.countersOf(d)); len(d.counters) == 0 {
		return
	}
	d.decidedUS = r.TimeUS
	locked := e.acquire(d, r.TimeUS, true)
	for i := range d.claims {
		cl := &d.claims[i]
		cl.counter.holders++
		if cl.held = true; d.leases == nil {
			cl.counter.advance(cl.quota, d.standing.Calendar, r.TimeUS)
			continue
		}
		c := d.leaseClaim(cl)
		c.Mode, c.Take, c.Hold = allocator.Counted, true, true
		d.ticket.Claims = append(d.ticket.Claims, c)
	}
	if d.leases != nil {
		d.leases.Judge(&d.ticket, r.TimeUS) // counted claims never wait
		d.leases.Commit(&d.ticket, r.TimeUS)
	}
	e.unlock(locked)
	d.decidedUS = decidedUS
	d.release(r)
}

func reservingOnly(counters []rules.Counter) []rules.Counter {
	return slices.DeleteFunc(counters, func(c rules.Counter) bool { return c.Quota.Counts < rules.Metered })
}
