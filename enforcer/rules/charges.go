package rules

import (
	"cmp"
	"slices"
)

// Counts returns the charge's meter.
func (c *Charge) Counts() string { return cmp.Or(c.Meter, MeterUnits) }

// Covers reports whether the charge prices requests to a route.
func (c *Charge) Covers(api string) bool { return len(c.API) == 0 || slices.Contains(c.API, api) }

// CheckCharges returns the [Problems] of a plan's charges that could never bill
// anything under the snapshot's services, or nil.
func (s *Snapshot) CheckCharges(name string, plan Plan) error {
	var problems Problems
	s.checkCharges(place{&problems, pathOf(KindPlan, name)}, plan)
	if len(problems) > 0 {
		return problems
	}
	return nil
}

func (s *Snapshot) checkCharges(p place, plan Plan) {
	// Plans may be stored before any service is, and then there are no routes to name.
	routed := slices.ContainsFunc(s.services, func(svc *service) bool { return !svc.builtIn })
	for i, price := range plan.Price {
		for j, charge := range price.Charges {
			at := p.at("price").index(i).at("charges").index(j)
			for k, api := range charge.API {
				if routed && s.symbols.get(symbolOf(kindRoute, api)).defined == 0 {
					at.at("api").index(k).failf(noRoute, api)
				}
			}
			if !s.measures(&charge) {
				at.at("meter").failf("no route of this charge has the meter %.60q; use requests, units or bytes, or list it in a route's meters", charge.Meter)
			}
		}
	}
}

func (s *Snapshot) measures(c *Charge) bool {
	meter := c.Counts()
	return meter == MeterRequests || meter == MeterUnits || meter == MeterBytes || slices.ContainsFunc(s.services, func(svc *service) bool {
		return slices.ContainsFunc(svc.source.Routes, func(r Route) bool {
			_, has := r.Meters[meter]
			return has && c.Covers(r.API)
		})
	})
}
