package rules

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// fields is a set of a [RuleScope]'s fields, in the order of ScopeFields.
type fields uint8

const (
	byService fields = 1 << iota
	byAPI
	byPlan
	byTenant
	byApplication
	byCredential

	byPrincipal = byTenant | byApplication | byCredential
)

// Measure is what a [Quota] counts.
type Measure uint8

// The measures. What a request uses of those from Slots on is known only when it ends.
const (
	Units    Measure = iota // the route's cost
	Requests                // 1, whatever the cost
	Slots                   // requests in flight
	Metered                 // a quantity that the response gives
	Money                   // ticks, by the [Tariff]
	Included                // the free units of one of a prepaid plan's charges
)

// routeSlots is the name of the limit that a route's concurrency sets.
const routeSlots = "route-concurrency"

// meter returns the limit's meter, which for units is none.
func (l *Limit) meter() string {
	switch {
	case l.Spend != "":
		return schemas.MeterSpend
	case l.Meter == schemas.MeterUnits:
		return ""
	}
	return l.Meter
}

// CeilingSize returns the ceiling or, in ticks, the spend limit. It is 0 for other limits.
func (l *Limit) CeilingSize() int64 { return l.Ceiling + int64(price.Ticks(l.Spend.Quantity())) }

func (l *Limit) measure() Measure {
	switch {
	case l.Concurrency > 0:
		return Slots
	case l.Spend != "":
		return Money
	case l.meter() == "":
		return Units
	case l.Meter == schemas.MeterRequests:
		return Requests
	}
	return Metered
}

// Quota is a compiled limit: a token bucket if PerUS is set, a ceiling if Per
// is, and otherwise concurrency slots.
type Quota struct {
	Rate   uint64
	PerUS  int64
	Size   uint64 // the burst, the ceiling or the slots
	Per    Per    // of a ceiling
	Counts Measure
	Meter  string // empty for units and slots
	// An Included quota has its rate's index in the [Tariff], and the meter for what is not included.
	Charge    int
	PaidMeter string

	// Digest differs between quotas that differ in name or numbers.
	Digest uint64

	Name  string
	Scope schemas.Scope
	// Shadow quotas mark requests and refuse none.
	Shadow bool
	// Static quotas keep a node's last share when it cannot reach an allocator. Others then admit.
	Static bool
	// Rivals is the same, and not 0, for rules that set the same fields. Among
	// them only the enforced ones of the highest Priority apply.
	Rivals   uint8
	Priority int64

	id        ID
	by        fields // the fields whose values each have their own counter
	perCaller bool   // each new caller brings a new counter
	overflow  string
}

func newQuota(l Limit, scope schemas.Scope, name string, by fields) *Quota {
	q := &Quota{
		Name: name, Scope: scope, by: by, perCaller: true, overflow: OverflowPrefix + name,
		Counts: l.measure(), Meter: l.meter(), Static: l.FailMode == FailStatic,
	}
	switch {
	case l.Rate > 0:
		per, _ := l.Per.Duration()
		q.Rate, q.PerUS, q.Size = uint64(l.Rate), per.Microseconds(), uint64(cmp.Or(l.Burst, l.Rate))
		q.id = idOf("bucket", string(scope), q.Meter, name)
	case l.CeilingSize() > 0:
		// What was used this month is one number whatever a plan calls its
		// ceiling, so the name is left out and no change of plan resets it.
		q.Size, q.Per = uint64(l.CeilingSize()), l.Per
		q.id = idOf("ceiling", string(scope), q.Meter, string(l.Per))
	default:
		q.Size, q.id = uint64(l.Concurrency), idOf("slots", string(scope), name)
		if scope != schemas.ScopeRoute { // a rule's refusals keep the route scope, whatever it counts
			q.Scope = schemas.ScopeConcurrency
		}
	}
	q.Digest = idOf(name, fmt.Sprint(q.Rate, q.PerUS, q.Size)).Lo
	return q
}

func (ls *Limits) compile() []*Quota {
	var quotas []*Quota
	by := byPrincipal
	for _, s := range ls.byScope() {
		for _, l := range s.limits {
			quotas = append(quotas, newQuota(l, s.scope, cmp.Or(l.Name, string(s.scope)), by))
		}
		by &= by >> 1 // each scope drops the narrowest field
	}
	return quotas
}

// Overflow returns the identity and the name of the one counter that callers
// share when they cannot have their own.
func (q *Quota) Overflow() (ID, string) { return q.id, q.overflow }

// Selector picks the records of the quota's counter that this request meets.
func (q *Quota) Selector(p *Principal, t *Terms, e *Endpoint) schemas.Selector {
	pick := func(f fields, value string) string {
		if q.by&f == 0 {
			return ""
		}
		return value
	}
	return schemas.Selector{
		Service: pick(byService, e.Service), API: pick(byAPI, e.API), Plan: pick(byPlan, t.Plan),
		Tenant: pick(byTenant, p.Tenant), Application: pick(byApplication, p.Application), Credential: pick(byCredential, CountedAs(p.Credential)),
	}
}

type rule struct {
	Quota
	named fields // those set to one value
	group ID
	// responseScope is the rule's scope if it cannot be enforced without the response, and otherwise nil.
	responseScope *RuleScope
	links
}

func newRule(id string, r *Rule) *rule {
	var set, each fields
	var group ID
	for f, value := range r.Scope.Values() {
		switch value {
		case "":
			continue
		case Each:
			each |= 1 << f
		default:
			group = group.and(value)
		}
		set |= 1 << f
	}
	// Two tenants' applications are two applications, even if both are called web.
	by := set
	if each&byCredential != 0 {
		by |= byPrincipal
	} else if each&byApplication != 0 {
		by |= byTenant
	}
	c := &rule{Quota: *newQuota(r.Limit, schemas.ScopeRoute, id, by), named: set &^ each}
	c.group = c.named.salt(group)
	c.id = by.salt(c.id.and(id))
	c.perCaller = each&byPrincipal != 0
	c.Shadow, c.Static, c.Rivals, c.Priority = r.Mode != Enforce, r.FailMode == FailStatic, uint8(set)+1, r.Priority
	if c.needsResponse() {
		c.responseScope = new(r.Scope)
	}
	return c
}

// salt keeps the same values of different sets of fields from having the same ID.
func (f fields) salt(id ID) ID { return id.with(ID{uint64(f), uint64(f)}) }

// values hashes the request's value of each field in f.
func (f fields) values(p *Principal, t *Terms, e *Endpoint) (id ID) {
	if f&byService != 0 {
		id = e.serviceID
	}
	if f&byAPI != 0 {
		id = id.with(e.apiID)
	}
	if f&byPlan != 0 {
		id = id.with(t.id)
	}
	if f&byTenant != 0 {
		id = id.with(p.ids[0])
	}
	if f&byApplication != 0 {
		id = id.and(p.Application)
	}
	if f&byCredential != 0 {
		id = id.and(CountedAs(p.Credential))
	}
	return id
}

// Counter is one count that a request must fit.
type Counter struct {
	// ID follows from names alone. All counters of one tenant agree in the top
	// 16 bits of Hi, so that sharding by those keeps them together.
	ID    ID
	Quota *Quota
	// Anonymous says that the counter is of a tenant that is not configured, so there can be any number of them.
	Anonymous bool
}

func (q *Quota) counter(owner ID, p *Principal, st *Standing) Counter {
	const tenantBits = math.MaxUint16 << 48
	id := owner.with(q.id)
	if q.by&byTenant != 0 {
		id.Hi = id.Hi&^tenantBits | p.ids[0].Hi&tenantBits
	}
	return Counter{id, q, st.unlisted && q.perCaller}
}

// AppendCounters appends the counters of a request by a known tenant: those of
// its plan and override, its balance, its route's slots, then those of the rules that apply, shadow ones
// included. The cost grows with the sets of fields that rules name, not with the rules.
func (s *Snapshot) AppendCounters(dst []Counter, p *Principal, st *Standing, e *Endpoint) []Counter {
	start := len(dst)
	for _, q := range st.Terms.quotas {
		if st.applies(q, e) && !q.replacedBy(*st.override) {
			dst = append(dst, q.counter(p.ids[bits.OnesCount8(uint8(q.by))-1], p, st))
		}
	}
	for _, q := range *st.override {
		if st.applies(q, e) {
			dst = append(dst, q.counter(p.ids[bits.OnesCount8(uint8(q.by))-1], p, st))
		}
	}
	if len(*st.override) > 0 {
		slices.SortStableFunc(dst[start:], func(a, b Counter) int { return cmp.Compare(b.Quota.by, a.Quota.by) })
	}

	if own := st.ownCap; own != nil && st.applies(own, e) {
		// The tenant's cap and its plan's count the same money, so only the lower one is kept.
		if i := slices.IndexFunc(dst[start:], func(c Counter) bool { return c.Quota.id == own.id }); i < 0 {
			dst = append(dst, own.counter(p.ids[0], p, st))
		} else if own.Size < dst[start+i].Quota.Size {
			dst[start+i].Quota = own
		}
	}
	if st.Tariff != nil && st.Tariff.Balance != nil {
		dst = st.appendPrepaid(dst, p, e)
	}
	if e.slots != nil {
		dst = append(dst, e.slots.counter(p.ids[0], p, st))
	}

	start = len(dst)
	for _, named := range s.named {
		if group := s.groups.get(named.salt(named.values(p, st.Terms, e))); group != nil {
			for _, r := range *group {
				if !st.applies(&r.Quota, e) {
					continue
				}
				owner := r.by.values(p, st.Terms, e)
				if r.Counts == Money && r.by&byTenant == 0 && st.Tariff != nil { // currencies do not add up
					owner = owner.and(st.Tariff.Currency)
				}
				dst = append(dst, r.counter(owner, p, st))
			}
		}
	}
	if len(dst)-start > 1 {
		dst = dst[:start+len(dropOutranked(dst[start:]))]
	}
	return dst
}

// FirstReport returns the counter that gives a tenant one request at a time on the route: see [FirstReportPolicy].
func (e *Endpoint) FirstReport(p *Principal, st *Standing) Counter {
	return firstReport.counter(p.ids[0].with(e.ID), p, st)
}

var firstReport = newQuota(Limit{Concurrency: 1, FailMode: FailStatic}, schemas.ScopeConcurrency, FirstReportPolicy, byService|byAPI|byTenant)

func (q *Quota) replacedBy(override []*Quota) bool {
	for _, o := range override {
		if o.Name == q.Name || o.id == q.id {
			return true
		}
	}
	return false
}

// dropOutranked drops the rules that an enforced rival of higher priority replaces.
// That includes shadow rules, which would not apply if they were promoted either.
func dropOutranked(matched []Counter) []Counter {
	var top [1<<len(ScopeFields) + 1]int64 // priorities, raised above 0
	for _, c := range matched {
		if q := c.Quota; !q.Shadow {
			top[q.Rivals] = max(top[q.Rivals], q.Priority+maxAmount)
		}
	}
	return slices.DeleteFunc(matched, func(c Counter) bool {
		return c.Quota.Priority+maxAmount < top[c.Quota.Rivals]
	})
}

// Each returns whether a plan's or an override's limit counts each credential, each application or the tenant.
func (q *Quota) Each() schemas.Scope {
	switch {
	case q.by&byCredential != 0:
		return schemas.ScopeCredential
	case q.by&byApplication != 0:
		return schemas.ScopeApplication
	}
	return schemas.ScopeTenant
}
