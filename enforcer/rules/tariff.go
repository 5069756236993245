package rules

import (
	"slices"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Tariff is one of a plan's prices, as a gateway charges it to balances and spend limits.
// A tenant with a contract has its own, with its percent discounts taken off.
type Tariff struct {
	Currency string
	Rates    []price.Rate
	// Balance is nil unless the plan is prepaid. So is Allowances, which has an entry for each rate that has free units.
	Balance    *Quota
	Allowances []*Quota
	// OverrunMeter is that of package schemas, for the currency.
	OverrunMeter string

	from civil.Date
}

func (pl *Plan) tariffs() []Tariff {
	tariffs := make([]Tariff, len(pl.Price))
	for i := range pl.Price {
		tariffs[i] = newTariff(&pl.Price[i], pl.Prepaid)
	}
	return tariffs
}

func newTariff(pr *price.Price, prepaid bool) Tariff {
	t := Tariff{Currency: pr.Currency, Rates: price.Rates(pr), OverrunMeter: schemas.OverrunMeter(pr.Currency), from: pr.From}
	if !prepaid {
		return t
	}
	t.Balance = BalanceQuota(pr.Currency)
	for j, r := range t.Rates {
		if r.Free > 0 {
			q := newQuota(Limit{Ceiling: int64(min(r.Free, maxAmount)), Per: Month, Meter: schemas.IncludedMeter(r.Allowance)}, schemas.ScopeBalance, BalancePolicy, byTenant)
			q.Counts, q.Charge, q.PaidMeter = Included, j, schemas.PaidMeter(r.Allowance)
			t.Allowances = append(t.Allowances, q)
		}
	}
	return t
}

// BalanceQuota returns the limit that a prepaid balance is. Its Size means nothing, since the books give its room.
func BalanceQuota(currency string) *Quota {
	q := newQuota(Limit{Ceiling: 1, Per: Always, Meter: schemas.BalanceMeter(currency)}, schemas.ScopeBalance, BalancePolicy, byTenant)
	q.Counts = Money
	return q
}

// IsBalance reports whether the quota is a prepaid balance.
func (q *Quota) IsBalance() bool { return q.Per == Always }

// Prices reports whether a rate can put a cost on a request to the route.
func (e *Endpoint) Prices(r *price.Rate) bool {
	if !r.Covers(e.API, "") || r.PerUnit.IsZero() {
		return false
	}
	if r.Of != "" {
		return slices.ContainsFunc(e.Dimensions, func(d RouteField) bool { return d.Name == r.Of })
	}
	return schemas.IsBuiltIn(r.Counts()) || e.hasMeter(r.Counts())
}

// applies reports whether a limit of the standing applies to a route. A limit on a meter needs that
// meter, and one on money needs some charge, so that a free route is served whatever is left.
func (st *Standing) applies(q *Quota, e *Endpoint) bool {
	switch {
	case q.Counts < Metered:
		return true
	case q.Counts == Metered || e.recorded:
		return q.Meter == schemas.MeterBytes || e.hasMeter(q.Meter)
	case st.Tariff == nil:
		return false
	case q.Counts == Included:
		return e.Prices(&st.Tariff.Rates[q.Charge])
	}
	return slices.ContainsFunc(st.Tariff.Rates, func(r price.Rate) bool { return e.Prices(&r) })
}

// appendPrepaid appends the counters of a prepaid plan: its allowances, and then its balance.
func (st *Standing) appendPrepaid(dst []Counter, p *Principal, e *Endpoint) []Counter {
	for _, q := range st.Tariff.Allowances {
		if st.applies(q, e) {
			dst = append(dst, q.counter(p.ids[0], p, st))
		}
	}
	if q := st.Tariff.Balance; st.applies(q, e) {
		dst = append(dst, q.counter(p.ids[0], p, st))
	}
	return dst
}

// TenantCounter returns the counter that a limit of the tenant's scope has for a tenant.
func (q *Quota) TenantCounter(tenant string) Counter {
	p := NamedPrincipal(tenant, "", "")
	return q.counter(p.ids[0], p, &Standing{})
}

// checkPrepaid makes sure that a record has room for its route's meters and for the gateway's own.
func (s *Snapshot) checkPrepaid(p place, t *Tariff) {
	const always, forEachAllowance = 3, 2
	for _, svc := range s.services {
		for _, r := range svc.source.Routes {
			if n := len(compileFields(r.Meters, r.Usage, usageMeters)); n+always+forEachAllowance*len(t.Allowances) > schemas.MaxListed {
				p.failf("a prepaid request's record cannot hold the %d meters of route %q beside %d charges with included units; use fewer of either", n, r.API, len(t.Allowances))
				return
			}
		}
	}
}
