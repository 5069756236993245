package enforcer

// A request reserves the most that it may use of each limit on a meter or on money, and settles when it ends.

import (
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// reservation is a decision's part in that.
type reservation struct {
	route   *routeState // nil unless the request reserves, or its route has meters to learn from
	costing *costing    // nil unless it reserves money
	// The request's own maxima.
	maxInput, maxOutput uint64
	// quantities has the most that the request may use of each of costing's rates, and paid the part that no allowance covers.
	quantities, paid []uint64
	settled          bool
	gateMeters       map[string]schemas.Quantity // lent to a record that has no meters of its own
}

// Reserving reports whether an enforced limit on a meter, and one on money, applies to a request
// that [Enforcer.Resolve] has found. If neither does, its own maxima are not needed.
func (d *Decision) Reserving() (meters, money bool) {
	if d.Exempt || refusalOf(&d.standing) != "" || d.snapshot.EnforceOff() {
		return false, false
	}
	d.counters = d.snapshot.AppendCounters(d.counters[:0], d.principal, &d.standing, d.endpoint)
	for _, c := range d.counters {
		if q := c.Quota; !q.Shadow {
			meters, money = meters || q.Counts == rules.Metered && q.Meter != schemas.MeterBytes, money || q.Counts == rules.Money
		}
	}
	return meters, money
}

// AwaitsFirstReport reports whether the request was refused only because its tenant has another in flight, on a
// route that has yet to show how much a request uses. It has spent nothing, and can be decided again shortly.
func (d *Decision) AwaitsFirstReport() bool {
	lacksMore := func(l LimitState) bool { return l.Refused && l.Name != rules.FirstReportPolicy }
	return d.Verdict == schemas.Deny && d.Policy == rules.FirstReportPolicy && !slices.ContainsFunc(d.Limits, lacksMore)
}

// reserves reports whether any claim is for a quantity that is not yet known.
func (d *Decision) reserves() bool {
	for i := range d.claims {
		if d.claims[i].quota.Counts >= rules.Metered {
			return true
		}
	}
	return false
}

// reserve sets the need of each claim on a meter, on money and on an allowance. If nothing says how much one of them
// may come to, it adds the claim that lets the tenant have one such request at a time. It returns the shards that are then locked.
func (e *Enforcer) reserve(inForce *ruleset, req *Request, d *Decision, locked uint64) uint64 {
	d.route, d.maxInput, d.maxOutput = e.routeState(inForce, d.endpoint), req.MaxInput, req.MaxOutput
	if d.bound() {
		return locked
	}
	e.unlock(locked)
	d.counters = append(e.countersOf(d), d.endpoint.FirstReport(d.principal, &d.standing))
	locked = e.acquire(d, d.decidedUS, true)
	d.bound() // the route may have reported meanwhile
	return locked
}

// bound sets the needs, with all of each allowance's quantity taken as free. It reports whether every enforced limit's is known.
func (d *Decision) bound() (known bool) {
	known = true
	money, enforced := false, false
	for i := range d.claims {
		switch cl, q := &d.claims[i], d.claims[i].quota; q.Counts {
		case rules.Metered:
			most, own := d.mostOf(d.route.index(q.Meter))
			if most > q.Size && q.PerUS == 0 && !own {
				most = 0 // other callers' figure would shut this one out for good
			}
			if cl.need, known = max(most, 1), known && (most > 0 || q.Shadow); q.PerUS != 0 {
				cl.need = min(cl.need, q.Size) // a rate repays the rest
			}
		case rules.Money:
			money, enforced = true, enforced || !q.Shadow
		}
	}
	if !money {
		return known
	}
	d.costing, d.quantities = d.route.costing(d.standing.Tariff, d.endpoint), d.quantities[:0]
	for i := range d.costing.rates {
		most := uint64(1)
		if r := &d.costing.rates[i]; r.meter >= 0 {
			most, _ = d.mostOf(r.meter)
			most, known = max(most, 1), known && (most > 0 || !enforced)
		} else if r.Of == "" && r.Counts() == schemas.MeterUnits {
			most = d.Units
		}
		if d.quantities = append(d.quantities, most); d.standing.Tariff.Allowances != nil {
			if cl := d.allowance(d.costing.rates[i].charge); cl != nil {
				cl.need, cl.spare = most, 0
			}
		}
	}
	return known
}

// mostOf returns the most that the request may use of one of the route's meters, or 0 if nothing says.
// own is false for a figure that was learned.
func (d *Decision) mostOf(meter int) (most uint64, own bool) {
	m := &d.route.meters[meter]
	switch {
	case m.ByUsage && m.Name == rules.MeterOutputTokens && d.maxOutput > 0:
		return min(d.maxOutput, schemas.MaxQuantity), true
	case m.ByUsage && m.Name != rules.MeterOutputTokens && d.maxInput > 0:
		return min(d.maxInput, schemas.MaxQuantity), true
	case m.Reserve > 0:
		return m.Reserve, true
	}
	return d.route.recent[meter].bound(d.decidedUS), false
}

// allowance returns the claim on the free units of one of the tariff's charges, or nil.
func (d *Decision) allowance(charge int) *claim {
	for i := range d.claims {
		if q := d.claims[i].quota; q.Counts == rules.Included && q.Charge == charge {
			return &d.claims[i]
		}
	}
	return nil
}

// priceClaims sets the need of each claim on money, once those on allowances have what they can get.
func (d *Decision) priceClaims() {
	if d.costing == nil {
		return
	}
	whole := d.costing.most(d.quantities, d.maxInput > 0)
	for i := range d.claims {
		cl := &d.claims[i]
		if cl.quota.Counts != rules.Money {
			continue
		}
		if cl.need = whole; !cl.quota.IsBalance() || d.standing.Tariff.Allowances == nil {
			continue
		}
		d.paid = append(d.paid[:0], d.quantities...)
		for j := range d.paid {
			if free := d.allowance(d.costing.rates[j].charge); free != nil {
				d.paid[j] -= free.need
			}
		}
		cl.need = d.costing.most(d.paid, d.maxInput > 0)
	}
}

// judgeReservations is [Decision.judge] for the claims that reserve, on a node that counts alone.
func (d *Decision) judgeReservations(nowUS int64) {
	for i := range d.claims {
		if cl := &d.claims[i]; cl.quota.Counts == rules.Included {
			room := cl.room(nowUS)
			cl.need = min(cl.need, room)
			cl.spare = room - cl.need
		}
	}
	d.priceClaims()
	for i := range d.claims {
		if cl := &d.claims[i]; cl.quota.Counts >= rules.Metered && cl.room(nowUS) < cl.need {
			d.refuse(cl)
		}
	}
}

// room is what a limit that reserves has left, on a node that counts alone.
func (cl *claim) room(nowUS int64) uint64 {
	if cl.counter.isBucket() {
		return cl.counter.whole
	}
	return uint64(max(cl.unspent(nowUS)-cl.counter.Reserved, 0))
}

// unspent is what such a ceiling would have left, were nothing reserved.
func (cl *claim) unspent(nowUS int64) int64 {
	c, q := cl.counter, cl.quota
	size := int64(q.Size)
	if q.IsBalance() {
		size = 0
	}
	if q.Counts >= rules.Money {
		size += cl.shard.extra(c, nowUS)
	}
	if c.inGrace(nowUS) {
		return size - int64(c.before)
	}
	return size - int64(c.whole)
}

// Settle writes what the request costs into its record, as the gate meters of package schemas. Call it when the
// record has its status, bytes, meters and dimensions, and before it is stored. Only the first call counts.
//
// A record with no meters gets a map that the decision's next use overwrites.
func (d *Decision) Settle(r *schemas.Record) {
	if d.costing == nil || !d.holds || d.settled || r.AwaitsOutcome {
		return
	}
	if d.settled = true; r.Status >= failedStatus || r.Unbilled {
		return
	}
	var whole, paid uint64
	for i := range d.costing.rates {
		rate := &d.costing.rates[i]
		used := rate.quantity(r)
		if used.IsZero() {
			continue
		}
		whole = min(whole+rate.Cost(used), schemas.MaxQuantity)
		if cl := d.allowance(rate.charge); cl != nil {
			free := schemas.Whole(min(used.Ceil(), cl.need+cl.spare))
			used = used.Minus(free)
			d.setGateMeter(r, cl.quota.Meter, free)
			d.setGateMeter(r, cl.quota.PaidMeter, used)
		}
		paid = min(paid+rate.Cost(used), schemas.MaxQuantity)
	}
	for i := range d.claims {
		switch cl := &d.claims[i]; {
		case cl.quota.IsBalance():
			d.setGateMeter(r, cl.quota.Meter, price.OfTicks(paid))
			d.setGateMeter(r, d.standing.Tariff.OverrunMeter, price.OfTicks(paid-min(paid, cl.need)))
		case cl.quota.Counts == rules.Money:
			d.setGateMeter(r, cl.quota.Meter, price.OfTicks(whole))
		}
	}
}

func (d *Decision) setGateMeter(r *schemas.Record, name string, quantity schemas.Quantity) {
	if quantity.IsZero() {
		return
	}
	if r.Meters == nil {
		if clear(d.gateMeters); d.gateMeters == nil {
			d.gateMeters = map[string]schemas.Quantity{}
		}
		r.Meters = d.gateMeters
	}
	r.Meters[name] = quantity
}
