package rules

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func checkPrice(pr *price.Price, p place) {
	if _, ok := price.MinorUnits(pr.Currency); !ok {
		p.at("currency").failf("%.40q is not a currency; use an ISO 4217 code, such as USD", pr.Currency)
	}
	for i := range pr.Charges {
		checkCharge(&pr.Charges[i], p.at("charges").index(i))
	}
}

func checkCharge(c *price.Charge, p place) {
	if c.Name == "" {
		p.at("name").failf("a charge needs a name, which is its line on the invoice; add one such as name: API calls")
	} else {
		p.at("name").name(c.Name)
	}
	if c.Code != "" {
		p.at("code").name(c.Code)
	}
	checkMeasure(c, p)
	p.at("included").amount(c.Included)
	p.at("size").amount(c.Size)
	oneOf(p.at("model"), c.Model, price.ModelUnit, price.ModelGraduated, price.ModelVolume, price.ModelPackage)
	switch model := cmp.Or(c.Model, price.ModelUnit); {
	case c.FitsModel():
	case model == price.ModelUnit:
		p.failf("the unit model takes unit, and no tiers, size or amount")
	case model == price.ModelGraduated, model == price.ModelVolume:
		p.failf("the %s model takes tiers, and no unit, size or amount", c.Model)
	case model == price.ModelPackage:
		p.failf("the package model takes size and amount, and no unit or tiers")
	}
	var below int64
	for i, tier := range c.Tiers {
		at := p.at("tiers").index(i).at("up_to")
		at.amount(tier.UpTo)
		if last := i == len(c.Tiers)-1; last && tier.UpTo != 0 {
			at.failf("the last tier takes all the rest; remove up_to, or add a tier")
		} else if !last && tier.UpTo <= below {
			at.failf("every tier but the last needs an up_to above the one before")
		}
		below = tier.UpTo
	}
}

// checkMeasure checks the keys that say what a charge counts.
func checkMeasure(c *price.Charge, p place) {
	oneOf(p.at("aggregate"), c.Aggregate, price.Sum, price.Max, price.Latest, price.Unique)
	switch unique := c.Aggregate == price.Unique; {
	case len(c.API) > 0 && len(c.Event) > 0:
		p.failf("a charge is for routes or for events; remove api or event, or make two charges")
	case unique && (c.Of == "" || c.Meter != ""):
		p.failf("aggregate: unique counts the values of a dimension; name that in of, and no meter")
	case !unique && c.Of != "":
		p.at("of").failf("of goes with aggregate: unique; add that, or use by for a line for each value")
	case unique:
	case len(c.Event) > 0 && schemas.IsBuiltIn(c.Meter):
		p.at("meter").failf("an event has no %s; name one of its meters, or leave meter out to count the events", c.Meter)
	case !c.Sums() && (schemas.IsBuiltIn(c.Counts()) || len(c.Event) > 0 && c.Counts() == schemas.MeterEvents):
		p.at("meter").failf("aggregate: %s needs a meter that a response or an event reports", c.Aggregate)
	}
	for _, name := range slices.Sorted(maps.Keys(c.Where)) {
		at := p.at("where", name)
		if len(c.Where[name]) == 0 {
			at.failf("give a value or a list of values")
		}
		for i, value := range c.Where[name] {
			if strings.Contains(strings.TrimSuffix(value, "*"), "*") || len(value) > schemas.MaxTextBytes {
				at.index(i).failf("%.60q can match nothing; a value has at most %d bytes, and a * only at its end", value, schemas.MaxTextBytes)
			}
		}
	}
}

// CheckCharges returns the [Problems] of a plan's charges that could never bill
// anything under the snapshot's services and types of event, or nil.
func (s *Snapshot) CheckCharges(name string, plan Plan) error {
	var problems Problems
	s.checkCharges(place{&problems, pathOf(KindPlan, name)}, plan)
	return problems.orNil()
}

func (s *Snapshot) checkCharges(p place, plan Plan) {
	for i, price := range plan.Price {
		if plan.Prepaid {
			s.checkPrepaid(p.at("price").index(i), new(newTariff(&price, true)))
		}
		for j := range price.Charges {
			s.checkChargeReach(p.at("price").index(i).at("charges").index(j), &price.Charges[j], s.settings.Events)
		}
	}
}

// CheckEventsSince returns the [Problems] of the charges in each plan's last price that need a type
// of event, or a meter or dimension of one, which an earlier snapshot had and this one lacks, or nil.
func (s *Snapshot) CheckEventsSince(earlier *Snapshot) error {
	if s.settings == earlier.settings {
		return nil
	}
	var problems, before Problems
	for _, plan := range slices.SortedFunc(s.plans.values(), func(a, b *Terms) int { return cmp.Compare(a.Plan, b.Plan) }) {
		last := len(plan.prices) - 1
		for j := 0; last >= 0 && j < len(plan.prices[last].Charges); j++ {
			c := &plan.prices[last].Charges[j]
			before = nil
			if s.checkChargeReach(place{problems: &before}, c, earlier.settings.Events); before.orNil() == nil {
				s.checkChargeReach(place{&problems, pathOf(KindPlan, plan.Plan)}.at("price").index(last).at("charges").index(j), c, s.settings.Events)
			}
		}
	}
	for i := range problems {
		problems[i].Message = "this charge needs what the change takes out of events; keep that, or give the plan a price without the charge"
	}
	return problems.orNil()
}

func (s *Snapshot) checkChargeReach(p place, c *price.Charge, events map[string]EventType) {
	// Plans may be stored before any service is, and then there are no routes to name.
	routed := slices.ContainsFunc(s.services, func(svc *service) bool { return !svc.builtIn })
	for k, api := range c.API {
		if routed && !s.defines(kindRoute, api) {
			p.at("api").index(k).failf(noRoute, api)
		}
	}
	for k, event := range c.Event {
		if _, listed := events[event]; !listed {
			p.at("event").index(k).failf("there is no type of event %.60q; name one from events", event)
			return
		}
	}
	// Only the routes and the types of event that have the charge's meter can give it its dimensions.
	meter := c.Counts()
	always := c.Of != "" || schemas.IsBuiltIn(meter) || len(c.Event) > 0 && meter == schemas.MeterEvents
	var sources []func(dimension string) bool
	for _, svc := range s.services {
		for _, r := range svc.source.Routes {
			if c.Covers(r.API, "") && (always || r.HasMeter(meter)) {
				sources = append(sources, r.HasDimension)
			}
		}
	}
	for name, t := range events {
		if _, has := t.Meters[meter]; c.Covers("", name) && (always || has) {
			sources = append(sources, func(dimension string) bool { _, has := t.Dimensions[dimension]; return has })
		}
	}
	if !always && len(sources) == 0 && meter == schemas.MeterEvents {
		p.at("meter").failf("to count events, name their types in event, such as event: [job, login]")
		return
	}
	if !always && len(sources) == 0 {
		p.at("meter").failf("no route of this charge has the meter %.60q, nor any of its types of event; use requests, units or bytes, or list it in their meters", meter)
		return
	}
	need := func(at place, dimension string) {
		if !slices.ContainsFunc(sources, func(has func(string) bool) bool { return has(dimension) }) {
			at.failf("no route or type of event of this charge has the dimension %.60q; list it in their dimensions", dimension)
		}
	}
	for _, dimension := range slices.Sorted(maps.Keys(c.Where)) {
		need(p.at("where", dimension), dimension)
	}
	if c.By != "" {
		need(p.at("by"), c.By)
	}
	if c.Of != "" {
		need(p.at("of"), c.Of)
	}
}
