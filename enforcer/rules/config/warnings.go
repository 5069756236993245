package config

import (
	"maps"
	"slices"
	"strconv"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// warnings gives each message once, at the first place where it applies.
type warnings struct {
	found   rules.Problems
	metered []rules.Route // the routes that have meters of their own
}

func (w *warnings) note(applies bool, message string, path ...string) {
	if applies && !slices.ContainsFunc(w.found, func(p rules.Problem) bool { return p.Message == message }) {
		w.found = append(w.found, rules.Problem{Path: slices.Clone(path), Message: message})
	}
}

func names[T any](m map[string]T) []string { return slices.Sorted(maps.Keys(m)) }

// warn lists what a valid configuration says that may not do what was meant.
func warn(cfg *rules.Config) rules.Problems {
	var w warnings
	for _, service := range cfg.Services {
		for _, route := range service.Routes {
			if route.Usage != "" || len(route.Meters) > 0 {
				w.metered = append(w.metered, route)
			}
		}
	}
	for _, name := range names(cfg.Plans) {
		w.limits(cfg.Plans[name].Limits, "plans", name, "limits")
	}
	credentials := 0
	for _, name := range names(cfg.Tenants) {
		override := cfg.Tenants[name].Override
		w.limits(override, "tenants", name, "override")
		spends := slices.ContainsFunc(slices.Concat(override.Credential, override.Application, override.Tenant), func(l rules.Limit) bool { return l.Spend != "" })
		w.note(spends && !slices.ContainsFunc(cfg.Tenants[name].Plan, func(p rules.DatedPlan) bool { return mayHavePrice(cfg, p.Plan) }), noPrice, "tenants", name, "override")
		for _, app := range cfg.Tenants[name].Applications {
			credentials += len(app.Credentials)
		}
	}
	onlyEvents := len(cfg.Events) > 0 && len(cfg.Services) == 0
	w.note(!onlyEvents && credentials == 0 && cfg.Anonymous == nil && !cfg.Identity.NamesTenants(), "there is no credential and no anonymous plan, so every request gets 401; add one or the other")
	for _, id := range names(cfg.Rules) {
		rule := cfg.Rules[id]
		w.limit(rule.Limit, "rules", id, "limit")
		w.note(rule.Limit.Spend != "" && !mayHavePrice(cfg, rule.Scope.Plan), noPrice, "rules", id, "limit", "spend")
	}
	w.note(cfg.Anonymous != nil && cfg.Plans[cfg.Anonymous.Plan].Prepaid,
		"this plan is prepaid and anonymous callers have no balance, so they get 402 once its included units are used", "anonymous", "plan")
	return w.found
}

const noPrice = "the plan has no price, so nothing costs money and the spend limit applies to nothing; give the plan a price"

// mayHavePrice is also true of a plan that the file does not have.
func mayHavePrice(cfg *rules.Config, name string) bool {
	plan, listed := cfg.Plans[name]
	return !listed || len(plan.Price) > 0
}

func (w *warnings) limits(limits rules.Limits, path ...string) {
	for s, list := range [][]rules.Limit{limits.Credential, limits.Application, limits.Tenant} {
		for i, limit := range list {
			w.limit(limit, append(path, []string{"credential", "application", "tenant"}[s], strconv.Itoa(i))...)
		}
	}
}

func (w *warnings) limit(limit rules.Limit, path ...string) {
	per, _ := limit.Per.Duration()
	perSecond := float64(limit.Rate) / per.Seconds()
	w.note(limit.Burst > 0 && perSecond >= 1000 && float64(limit.Burst) < perSecond/10,
		"is under a tenth of a second's requests, so in a fleet nodes can hold little ahead, and many requests will wait for an allocator; raise it", append(path, "burst")...)
	known := slices.Contains([]string{"", schemas.MeterRequests, schemas.MeterUnits, schemas.MeterBytes}, limit.Meter) ||
		slices.ContainsFunc(w.metered, func(r rules.Route) bool { return r.HasMeter(limit.Meter) })
	w.note(!known, "no route has this meter, so the limit applies to nothing; list it in a route's meters", append(path, "meter")...)
}
