package rules

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Sight is how much of a response a gateway learns when another proxy serves the request.
type Sight uint8

// The sights.
const (
	SeesNothing Sight = iota
	SeesOutcome       // the status, size and headers, from the proxy's log once the response has ended
)

// NeedsResponse says why a gateway with this sight cannot serve a request by a known tenant, or returns nil.
func (s *Snapshot) NeedsResponse(p *Principal, st *Standing, e *Endpoint, sight Sight) error {
	if why := cmp.Or(e.beyondLog(), e.Capacity.beyondLog()); why != "" {
		return fmt.Errorf("route %q of service %q cannot be reached through another proxy: %s; remove that, or use the reverse proxy or the middleware", e.API, e.Service, why)
	}
	if sight == SeesOutcome {
		return nil
	}
	var why string
	var room [16]Counter
	for _, c := range s.AppendCounters(room[:0], p, st, e) {
		// A shadow rule must not take a service down. It sees nothing, and marks nothing.
		if q := c.Quota; (q.Counts == Slots || q.Counts == Metered) && !q.Shadow {
			why = fmt.Sprintf("limit %q counts requests in flight or a response meter", q.Name)
		}
	}
	switch t := st.Terms; {
	case e.slots != nil || e.ReadsResponse():
		why = fmt.Sprintf("route %q has concurrency slots or response meters", e.API)
	case e.Capacity != nil && e.Capacity.Concurrency > 0:
		why = "its capacity is a concurrency"
	case len(st.Billable()) > 0:
		why = fmt.Sprintf("plan %q bills by status (billable)", t.Plan)
	case slices.Contains(t.byteCharges, "") || slices.Contains(t.byteCharges, e.API):
		why = fmt.Sprintf("plan %q charges for bytes", t.Plan)
	case st.contract.chargesBytes(e.API):
		why = "the tenant's contract charges for bytes"
	case why == "":
		return nil
	}
	return fmt.Errorf("service %q cannot be reached through a gateway that never sees the response: %s; give the proxy the snippet that logs outcomes, or remove that", e.Service, why)
}

// beyondLog says what the route needs that no proxy's log has, or returns "".
func (e *Endpoint) beyondLog() string {
	inNoHeader := func(f RouteField) bool { return f.Header == "" }
	switch {
	case e.ReadsBody():
		return "it reads the response's body (json or usage), which no proxy logs"
	case slices.ContainsFunc(e.Meters, inNoHeader) || slices.ContainsFunc(e.Dimensions, inNoHeader):
		return "it has a meter or dimension with no header, which only a Go handler can set"
	}
	return ""
}

// beyondLog is [Endpoint.beyondLog] for a capacity, which may be nil.
func (c *Capacity) beyondLog() string {
	if c != nil && c.QueueDelay > 0 {
		return "its capacity is a queue_delay, which needs the start of each response as it happens"
	}
	return ""
}

func byteCharges(prices []price.Price) (apis []string) {
	for _, price := range prices {
		for _, c := range price.Charges {
			if c.Meter == schemas.MeterBytes && len(c.API) == 0 {
				apis = append(apis, "")
			} else if c.Meter == schemas.MeterBytes {
				apis = append(apis, c.API...)
			}
		}
	}
	return apis
}

// need is a set of requests that cannot be decided without their responses. Needs find
// ahead of time what [Snapshot.NeedsResponse] would refuse.
type need struct {
	scope RuleScope // a field that names no one value takes all
	why   string
	// beyondLog says that the outcome from a proxy's log is not enough.
	beyondLog bool
}

func (n need) isMetBy(sight Sight) bool { return sight == SeesOutcome && !n.beyondLog }

// covers reports whether n takes every request that other does.
func (n need) covers(other need) bool {
	theirs := other.scope.Values()
	for f, value := range n.scope.Values() {
		if NamesOne(value) && value != theirs[f] {
			return false
		}
	}
	return n.beyondLog || !other.beyondLog
}

// needsResponse reports whether a limit counts slots or bytes. A limit on a route's own meter
// is left out, since the route is listed as a need itself.
func (q *Quota) needsResponse() bool {
	return !q.Shadow && (q.Counts == Slots || q.Meter == schemas.MeterBytes)
}

func (q *Quota) need(of string) need {
	if q.Counts == Slots {
		return need{why: fmt.Sprintf("%s counts requests in flight", of)}
	}
	return need{why: fmt.Sprintf("%s counts bytes", of)}
}

// needs lists what a plan needs for a tenant with this override.
func (t *Terms) needs(override []*Quota) (needs []need) {
	if t == nil {
		return nil
	}
	for _, q := range t.quotas {
		if q.needsResponse() && !q.replacedBy(override) {
			needs = append(needs, q.need(fmt.Sprintf("limit %q of plan %q", q.Name, t.Plan)))
		}
	}
	for _, q := range override {
		if q.needsResponse() {
			needs = append(needs, q.need(fmt.Sprintf("the override's limit %q", q.Name)))
		}
	}
	if t.billsByStatus() {
		needs = append(needs, need{why: fmt.Sprintf("plan %q bills by status (billable)", t.Plan)})
	}
	for _, api := range t.byteCharges {
		needs = append(needs, need{scope: RuleScope{API: api}, why: fmt.Sprintf("plan %q charges for bytes", t.Plan)})
	}
	return needs
}

func (c *contract) needs() (needs []need) {
	for _, api := range c.byteCharges {
		needs = append(needs, need{scope: RuleScope{API: api}, why: fmt.Sprintf("the contract of tenant %q charges for bytes", c.tenant)})
	}
	return needs
}

func (r *rule) needs() []need {
	if r == nil || r.responseScope == nil {
		return nil
	}
	return []need{{scope: *r.responseScope, why: r.need(fmt.Sprintf("rule %q", r.Name)).why}}
}

func (svc *service) needs() (needs []need) {
	if svc == nil {
		return nil
	}
	whole := RuleScope{Service: svc.name}
	if c := svc.source.Capacity; c.beyondLog() != "" {
		needs = append(needs, need{whole, fmt.Sprintf("service %q: %s", svc.name, c.beyondLog()), true})
	} else if c != nil && c.Concurrency > 0 {
		needs = append(needs, need{whole, fmt.Sprintf("the capacity of service %q is a concurrency", svc.name), false})
	}
	for _, r := range svc.source.Routes {
		if r.Concurrency == 0 && !r.readsResponse() {
			continue
		}
		scope, route := RuleScope{Service: svc.name, API: r.API}, fmt.Sprintf("route %q of service %q", r.API, svc.name)
		if why := newEndpoint(svc.name, nil, r).beyondLog(); why != "" {
			needs = append(needs, need{scope, route + ": " + why, true})
		} else {
			needs = append(needs, need{scope, route + " has concurrency slots or response meters", false})
		}
	}
	return needs
}

// tenantNeeds lists the needs of the plans that a tenant has at some time from fromUS to toUS.
func (s *Snapshot) tenantNeeds(t *tenant, fromUS, toUS int64) (needs []need) {
	if t == nil {
		return nil
	}
	plans := append([]planChange{{math.MinInt64, t.plan}}, t.later...)
	for i, p := range plans {
		endUS := t.endsUS
		if i+1 < len(plans) {
			endUS = min(endUS, plans[i+1].fromUS)
		}
		if startUS := max(p.fromUS, t.startsUS, fromUS); startUS < endUS && startUS <= toUS {
			needs = append(needs, s.plans.get(p.plan).needs(t.override)...)
		}
	}
	if t.contract != nil && fromUS < t.endsUS {
		needs = append(needs, t.contract.needs()...)
	}
	return needs
}

func (s *Snapshot) serviceNamed(name string) *service {
	if i, found := s.findService(name); found {
		return s.services[i]
	}
	return nil
}

// servedRoutes is the routes of a node's services, as scopes with and without their service and pattern.
type servedRoutes map[[2]string]bool

func (s *Snapshot) servedRoutes(services []string) servedRoutes {
	served := servedRoutes{}
	for _, svc := range s.services {
		if len(services) > 0 && !slices.Contains(services, svc.name) {
			continue
		}
		for _, r := range append([]Route{{API: "/"}}, svc.source.Routes...) {
			for _, key := range [][2]string{{}, {svc.name, ""}, {"", r.API}, {svc.name, r.API}} {
				served[key] = served[key] || !r.Exempt
			}
		}
	}
	return served
}

func (served servedRoutes) meet(n need) bool {
	var key [2]string
	for i, value := range []string{n.scope.Service, n.scope.API} {
		if NamesOne(value) {
			key[i] = value
		}
	}
	return served[key]
}

// sharedNeeds lists the needs of all plans, contracts and rules.
func (s *Snapshot) sharedNeeds() (needs []need) {
	for c := range s.contracts.values() {
		needs = append(needs, c.needs()...)
	}
	for t := range s.plans.values() {
		needs = append(needs, t.needs(nil)...)
	}
	for r := range s.rules.values() {
		needs = append(needs, r.needs()...)
	}
	return needs
}

// ResponseNeeds lists, sorted, why a gateway with this sight would
// refuse some requests, now or later. It reads the whole snapshot.
func (s *Snapshot) ResponseNeeds(sight Sight, now time.Time) (causes []string) {
	var needs []need
	for r := range s.rules.values() {
		needs = append(needs, r.needs()...)
	}
	for _, svc := range s.services {
		needs = append(needs, svc.needs()...)
	}
	tenants := map[*tenant]bool{s.anonymous: true, s.proxyNamed: true} // tenants on the same terms share a value
	for t := range s.tenants.values() {
		tenants[t] = true
	}
	for t := range tenants {
		needs = append(needs, s.tenantNeeds(t, now.UnixMicro(), math.MaxInt64)...)
	}
	served := s.servedRoutes(nil)
	for _, n := range needs {
		if !n.isMetBy(sight) && served.meet(n) {
			causes = append(causes, n.why)
		}
	}
	slices.Sort(causes)
	return slices.Compact(causes)
}

// ResponseCheck compares two snapshots for a node that answers another proxy.
type ResponseCheck struct {
	before, after *Snapshot
	services      []string
	sight         Sight
	nowUS         int64
	served        servedRoutes // by after; made when first needed
}

// NewResponseCheck is for a node of these services or, with none, of all.
func NewResponseCheck(before, after *Snapshot, services []string, sight Sight, now time.Time) *ResponseCheck {
	return &ResponseCheck{before: before, after: after, services: services, sight: sight, nowUS: now.UnixMicro()}
}

// Worsened says why the change to an object makes the node refuse requests that the
// object did not make it refuse before, or returns "". A plan counts even with no tenants.
func (c *ResponseCheck) Worsened(kind Kind, id string) string {
	before, after, hash := c.before, c.after, idOf(id)
	switch kind {
	case KindPlan:
		return c.firstNew(before.plans.get(hash).needs(nil), after.plans.get(hash).needs(nil))
	case KindRule:
		return c.firstNew(before.rules.get(hash).needs(), after.rules.get(hash).needs())
	case KindTenant:
		return c.tenantWorsened(fmt.Sprintf("tenant %q", id), before.tenants.get(hash), after.tenants.get(hash))
	case KindSettings:
		return cmp.Or(c.tenantWorsened("anonymous callers", before.anonymous, after.anonymous),
			c.tenantWorsened("identity.default_plan", before.proxyNamed, after.proxyNamed))
	case KindService:
		if after.serviceNamed(id) == nil {
			return ""
		}
		// A new route may be one that a byte charge or a rule already names.
		wasServed := before.servedRoutes(c.services)
		reached := slices.DeleteFunc(after.sharedNeeds(), wasServed.meet)
		return c.firstNew(before.serviceNamed(id).needs(), append(after.serviceNamed(id).needs(), reached...))
	}
	return ""
}

// tenantWorsened compares today apart from the future, so that bringing a change of plan forward counts.
func (c *ResponseCheck) tenantWorsened(who string, was, is *tenant) string {
	for _, toUS := range []int64{c.nowUS, math.MaxInt64} {
		if why := c.firstNew(c.before.tenantNeeds(was, c.nowUS, toUS), c.after.tenantNeeds(is, c.nowUS, toUS)); why != "" {
			return "for " + who + ", " + why
		}
	}
	return ""
}

func (c *ResponseCheck) firstNew(was, is []need) string {
	for _, n := range is {
		if n.isMetBy(c.sight) || slices.ContainsFunc(was, func(old need) bool { return old.covers(n) }) {
			continue
		}
		if c.served == nil {
			c.served = c.after.servedRoutes(c.services)
		}
		if c.served.meet(n) {
			return n.why
		}
	}
	return ""
}
