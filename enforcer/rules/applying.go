package rules

import "github.com/tollbook/tollbook/schemas"

// maxCallerRoutes bounds the pairs of a caller and a route that [Snapshot.Applying] tries.
const maxCallerRoutes = 200_000

// Applying is an enforced counter that some of a tenant's requests must fit.
type Applying struct {
	Counter
	// Selector says whose requests it counts. It has no tenant if tenants share the counter.
	schemas.Selector
	Origin Origin
}

// Origin is the part of the configuration that sets a limit.
type Origin string

// The origins.
const (
	FromPlan     Origin = "plan"
	FromOverride Origin = "override"
	FromOwnCap   Origin = "own_cap"
	FromBalance  Origin = "balance"
	FromRoute    Origin = "route"
	FromRule     Origin = "rule"
)

// Applying returns, once each, the counters that [Snapshot.AppendCounters] gives some callers of one known
// tenant on any route, but for shadow rules and free allowances. all is false if there were too many callers to try.
func (s *Snapshot) Applying(callers []*Principal, st *Standing) (found []Applying, all bool) {
	var endpoints []*Endpoint
	for _, svc := range s.services {
		endpoints = append(endpoints, svc.unmatched)
		for _, r := range svc.source.Routes {
			if !r.Exempt {
				endpoints = append(endpoints, newEndpoint(svc.name, nil, r))
			}
		}
	}
	tried := callers[:min(len(callers), max(maxCallerRoutes/max(len(endpoints), 1), 1))]
	seen := map[ID]bool{}
	var counters []Counter
	for _, p := range tried {
		for _, e := range endpoints {
			counters = s.AppendCounters(counters[:0], p, st, e)
			for _, c := range counters {
				if q := c.Quota; !q.Shadow && q.Counts != Included && !seen[c.ID] {
					seen[c.ID] = true
					found = append(found, Applying{c, q.Selector(p, st.Terms, e), st.originOf(q, e)})
				}
			}
		}
	}
	return found, len(tried) == len(callers)
}

func (st *Standing) originOf(q *Quota, e *Endpoint) Origin {
	for _, o := range *st.override {
		if o == q {
			return FromOverride
		}
	}
	switch {
	case q == st.ownCap:
		return FromOwnCap
	case q == e.slots:
		return FromRoute
	case q.IsBalance():
		return FromBalance
	case q.Rivals != 0:
		return FromRule
	}
	return FromPlan
}
