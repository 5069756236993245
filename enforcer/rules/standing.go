package rules

import (
	"cmp"
	"math"
	"slices"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Standing is a tenant's plan, calendar and state at one moment.
type Standing struct {
	Terms *Terms // nil if the tenant is unknown
	Calendar
	Active bool // known, started and not ended
	// Suspended and KeyExpired each refuse a request. They leave Active as it is, so what was served anyway is billed.
	Suspended, KeyExpired bool
	// Tariff is nil if the plan has no price at the time. Funds is nil unless that is prepaid, and has had a top-up.
	Tariff *Tariff
	Funds  *Funds

	ownCap       *Quota
	contract     *contract
	billable     *DatedStatuses // nil for the default
	unlisted     bool           // the tenant is not configured: it is anonymous, or only a proxy names it
	override     *[]*Quota
	fromUS, toUS int64
}

// noOverride lets tenants on the same terms have equal standings.
var noOverride []*Quota

// Standing returns the plan and state of the principal's tenant at a Unix time
// in microseconds. A tenant that is not configured has the identity's default plan, if there is one.
func (s *Snapshot) Standing(p *Principal, nowUS int64) Standing {
	t, unlisted := s.anonymous, true
	if !p.anonymous {
		t = s.tenants.get(p.ids[0])
		unlisted = t == nil
		if unlisted {
			t = s.proxyNamed
		}
	}
	if t == nil {
		return Standing{}
	}
	st := Standing{Calendar: t.Calendar, ownCap: t.ownCap, unlisted: unlisted, override: &noOverride, fromUS: math.MinInt64, toUS: math.MaxInt64}
	if len(t.override) > 0 {
		st.override = &t.override
	}
	plan := t.plan
	for _, change := range t.later {
		if st.passed(change.fromUS, nowUS) {
			plan = change.plan
		}
	}
	st.Terms, st.Active = s.plans.get(plan), st.passed(t.startsUS, nowUS) && !st.passed(t.endsUS, nowUS)
	st.Suspended, st.KeyExpired = t.suspended, p.expires != nil && st.passed(p.expires.In(t.Zone).UnixMicro(), nowUS)
	for i := range st.Terms.billable {
		if entry := &st.Terms.billable[i]; entry.From.IsZero() || st.passed(entry.From.Midnight(t.Zone).UnixMicro(), nowUS) {
			st.billable = entry
		}
	}
	for i := range st.Terms.tariffs {
		if tariff := &st.Terms.tariffs[i]; tariff.from.IsZero() || st.passed(tariff.from.Midnight(t.Zone).UnixMicro(), nowUS) {
			st.Tariff = tariff
		}
	}
	if t.contract != nil {
		st.applyContract(t.contract, nowUS)
	}
	if st.Tariff != nil && st.Tariff.Balance != nil {
		st.Funds = t.funds[st.Tariff.Currency]
	}
	return st
}

// Holds reports whether the standing is still right at another time, as long as the snapshot is the same.
func (st *Standing) Holds(nowUS int64) bool { return st.fromUS <= nowUS && nowUS < st.toUS }

// passed reports whether the time atUS has come, and narrows the span in which the standing holds to this side of it.
func (st *Standing) passed(atUS, nowUS int64) bool {
	if nowUS < atUS {
		st.toUS = min(st.toUS, atUS)
		return false
	}
	st.fromUS = max(st.fromUS, atUS)
	return true
}

// PlanCap returns the monthly spend limit of a known tenant's plan or override, whatever its own cap is. It is nil if there is none.
func (st *Standing) PlanCap() *Quota {
	uncapped := *st
	uncapped.ownCap = nil
	for _, q := range uncapped.Quotas() {
		if q.IsMonthlySpend() {
			return q
		}
	}
	return nil
}

// IsMonthlySpend reports whether the quota limits what a whole tenant spends in a month. Such a limit
// goes by what the books say that the month has cost. Other spend limits go by the gate's rates alone.
func (q *Quota) IsMonthlySpend() bool {
	return q.Counts == Money && q.Per == Month && q.Scope == schemas.ScopeTenant
}

// Quotas returns the limits of a known tenant's plan with its override and its own cap, from
// the narrowest scope to the widest. The caller must not change them.
func (st *Standing) Quotas() []*Quota {
	kept := slices.DeleteFunc(slices.Clone(st.Terms.quotas), func(q *Quota) bool { return q.replacedBy(*st.override) })
	kept = append(kept, *st.override...)
	if own := st.ownCap; own != nil {
		if i := slices.IndexFunc(kept, func(q *Quota) bool { return q.id == own.id }); i < 0 {
			kept = append(kept, own)
		} else if own.Size < kept[i].Size {
			kept[i] = own
		}
	}
	return slices.SortedStableFunc(slices.Values(kept), func(a, b *Quota) int { return cmp.Compare(b.by, a.by) })
}

// Terms is a compiled plan.
type Terms struct {
	Plan string
	Tier schemas.Tier
	// OwnKeys is that of the [Plan].
	OwnKeys int

	id       ID
	quotas   []*Quota
	billable BillableList
	// byteCharges are the routes whose bytes have a price. "" stands for all.
	byteCharges []string
	prices      []price.Price
	tariffs     []Tariff
	links
}

type tenant struct {
	startsUS, endsUS int64
	suspended        bool
	plan             ID
	later            []planChange
	override         []*Quota
	ownCap           *Quota
	contract         *contract // or nil
	funds            map[string]*Funds
	Calendar
	links
}

type planChange struct {
	fromUS int64
	plan   ID
}

func newTenant(t *Tenant) *tenant {
	c := &tenant{
		startsUS: math.MinInt64, endsUS: math.MaxInt64, plan: idOf(t.Plan[0].Plan),
		override: t.Override.compile(), Calendar: t.calendar(), suspended: t.Suspended,
	}
	if t.OwnCap != "" {
		c.ownCap = newQuota(Limit{Spend: t.OwnCap, Per: Month}, schemas.ScopeTenant, OwnCapPolicy, byTenant)
	}
	if len(t.Funds) > 0 {
		c.funds = make(map[string]*Funds, len(t.Funds))
		for currency, funds := range t.Funds {
			c.funds[currency] = &funds
		}
	}
	if !t.Starts.IsZero() {
		c.startsUS = t.Starts.Midnight(c.Zone).UnixMicro()
	}
	if !t.Ends.IsZero() {
		c.endsUS = t.Ends.Midnight(c.Zone).UnixMicro()
	}
	for _, dated := range t.Plan[1:] {
		c.later = append(c.later, planChange{dated.From.Midnight(c.Zone).UnixMicro(), idOf(dated.Plan)})
	}
	return c
}
