package rules

import "github.com/tollbook/tollbook/schemas"

// Outranking is the requests on which one rule replaces another.
type Outranking struct {
	// Shared is the requests that are in the scope of both.
	Shared RuleScope
	// Patchy says that the upper rule meets only those of them that have its meter, or a price.
	Patchy bool
	// Wholly says that the lower rule is left with no request.
	Wholly bool
}

// Outranks reports whether upper replaces lower on any request, as it does in [Snapshot.AppendCounters].
// Neither needs to be in the snapshot, which gives only the routes.
func (s *Snapshot) Outranks(upper, lower Rule) (o Outranking, outranks bool) {
	above, below := &newRule("", &upper).Quota, &newRule("", &lower).Quota
	if kept := dropOutranked([]Counter{{Quota: above}, {Quota: below}}); kept[len(kept)-1].Quota == below {
		return o, false
	}
	shared := lower.Scope.Values()
	for f, value := range upper.Scope.Values() {
		switch {
		case !NamesOne(value):
		case NamesOne(shared[f]) && shared[f] != value:
			return o, false
		default:
			shared[f] = value
		}
	}
	o.Shared = RuleScope{shared[0], shared[1], shared[2], shared[3], shared[4], shared[5]}
	oneRoute := NamesOne(o.Shared.Service) && NamesOne(o.Shared.API)
	if oneRoute && !s.defines(kindRoute, o.Shared.Service, o.Shared.API) {
		return o, false
	}
	for _, q := range []*Quota{above, below} {
		if q.Counts == Metered && !s.hasMeter(q.Meter, o.Shared.picksRoute) {
			return o, false
		}
	}
	if above.Counts >= Metered && above.Meter != below.Meter {
		o.Patchy = above.Counts == Money || above.Meter != schemas.MeterBytes && !oneRoute
	}
	o.Wholly = o.Shared == lower.Scope && !o.Patchy
	return o, true
}

func (s RuleScope) picksRoute(service, api string) bool {
	return (!NamesOne(s.Service) || s.Service == service) && (!NamesOne(s.API) || s.API == api)
}
