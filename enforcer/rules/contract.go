package rules

import (
	"cmp"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// contract is a tenant's contracts, merged with the prices of its plans.
type contract struct {
	tenant string
	source *Tenant
	// stages are in order. The first has no date.
	stages []stage
	// byteCharges are the routes whose bytes have a price only by the contract. "" stands for all.
	byteCharges []string
}

// stage is a run of days on which a tenant's plan, price, contract and discounts stay the same.
type stage struct {
	from   civil.Date
	fromUS int64
	served bool
	plan   *Terms
	listed *price.Price // the plan's, or nil
	entry  int          // the index of the contract, or -1
	tariff *Tariff      // nil where the plan's holds, or there is none
}

// inForce returns the index of the last of a dated list's entries that has begun by a day, or -1.
func inForce[E any](entries []E, from func(*E) civil.Date, day civil.Date) int {
	for i := range slices.Backward(entries) {
		if !day.Before(from(&entries[i])) {
			return i
		}
	}
	return -1
}

// PlanOn returns the name of the plan that the tenant is served on, on a day.
func (t *Tenant) PlanOn(day civil.Date) string {
	return t.Plan[max(inForce(t.Plan, func(p *DatedPlan) civil.Date { return p.From }, day), 0)].Plan
}

// ContractOn returns the contract that the tenant has on a day, or nil.
func (t *Tenant) ContractOn(day civil.Date) *price.Contract {
	if i := t.contractOn(day); i >= 0 {
		return &t.Contract[i]
	}
	return nil
}

func (t *Tenant) contractOn(day civil.Date) int {
	return inForce(t.Contract, func(c *price.Contract) civil.Date { return c.From }, day)
}

// addContract compiles a tenant's contract against its plans as they are now, and gives t the result.
func (b *builder) addContract(t *tenant, name string, source *Tenant) {
	dates := []civil.Date{{}, source.Starts, source.Ends}
	for _, dated := range source.Plan {
		plan := b.plans.get(idOf(dated.Plan))
		if plan == nil {
			return // that is a problem of its own
		}
		dates = append(dates, dated.From)
		for _, p := range plan.prices {
			dates = append(dates, p.From)
		}
	}
	for _, c := range source.Contract {
		dates = append(dates, c.From)
		for _, d := range c.Discounts {
			dates = append(dates, d.From, d.Until)
		}
	}
	slices.SortFunc(dates, func(a, b civil.Date) int { return a.Midnight(time.UTC).Compare(b.Midnight(time.UTC)) })
	c := &contract{tenant: name, source: source}
	for _, day := range slices.Compact(dates) {
		c.addStage(b.plans.get(idOf(source.PlanOn(day))), day, t.Zone)
	}
	c.checkFit(b.root())
	t.contract = c
	b.contracts.set(idOf(name), c)
}

func (c *contract) addStage(plan *Terms, day civil.Date, zone *time.Location) {
	t := c.source
	s := stage{from: day, fromUS: math.MinInt64, plan: plan, entry: t.contractOn(day), served: !day.Before(t.Starts) && (t.Ends.IsZero() || day.Before(t.Ends))}
	if !day.IsZero() {
		s.fromUS = day.Midnight(zone).UnixMicro()
	}
	if i := inForce(plan.prices, func(p *price.Price) civil.Date { return p.From }, day); i >= 0 {
		s.listed = &plan.prices[i]
		own := t.ContractOn(day)
		if net := own.Over(s.listed).Less(own.DiscountsOn(day)); net != s.listed {
			s.tariff = new(newTariff(net, plan.tariffs[i].Balance != nil))
			for _, api := range byteCharges([]price.Price{*net}) {
				if !slices.Contains(plan.byteCharges, api) && !slices.Contains(c.byteCharges, api) {
					c.byteCharges = append(c.byteCharges, api)
				}
			}
		}
	}
	c.stages = append(c.stages, s)
}

// refitContracts compiles again each contract that was compiled against a plan which the change has replaced.
func (b *builder) refitContracts() {
	var stale []*contract
	for c := range b.contracts.values() {
		if slices.ContainsFunc(c.stages, func(s stage) bool { return b.plans.get(s.plan.id) != s.plan }) {
			stale = append(stale, c)
		}
	}
	slices.SortFunc(stale, byTenantName)
	for _, c := range stale {
		t := *b.tenants.get(idOf(c.tenant))
		b.addContract(&t, c.tenant, c.source)
		b.tenants.set(idOf(c.tenant), &t)
	}
}

func byTenantName(a, b *contract) int { return cmp.Compare(a.tenant, b.tenant) }

// at returns the stage that holds at a time.
func (c *contract) at(nowUS int64) *stage {
	i := len(c.stages) - 1
	for c.stages[i].fromUS > nowUS {
		i--
	}
	return &c.stages[i]
}

// applyContract gives a standing its tenant's own tariff, if it has one at the time.
func (st *Standing) applyContract(c *contract, nowUS int64) {
	for i := range c.stages {
		st.passed(c.stages[i].fromUS, nowUS)
	}
	st.contract, st.Tariff = c, cmp.Or(c.at(nowUS).tariff, st.Tariff)
}

// chargesBytes reports whether the contract, which may be nil, adds a charge for the bytes of a route.
func (c *contract) chargesBytes(api string) bool {
	return c != nil && (slices.Contains(c.byteCharges, "") || slices.Contains(c.byteCharges, api))
}

// changes reports whether the contract, which may be nil, has this change to a charge at any time.
func (c *contract) changes(change price.ChargeChange) bool {
	return c != nil && slices.ContainsFunc(c.source.Contract, func(entry price.Contract) bool {
		return slices.ContainsFunc(entry.Charges, func(other price.ChargeChange) bool { return reflect.DeepEqual(other, change) })
	})
}
