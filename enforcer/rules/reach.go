package rules

import (
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// EmptyScope is what is wrong with a field of a [RuleScope] that is given as "".
// Taken as left out, it would turn one caller's limit into everybody's.
const EmptyScope = `an empty name picks nothing; give a name, "*" to count each separately, or leave the key out to share one count`

// CheckReach returns the [Problems] of a rule that no request could meet under
// the snapshot, since it names an unknown application, credential or meter, or nil.
func (s *Snapshot) CheckReach(id string, r Rule) error {
	var problems Problems
	s.checkReach(place{&problems, pathOf(KindRule, id)}, r)
	return problems.orNil()
}

func (s *Snapshot) checkReach(p place, r Rule) {
	// Where the rule names no tenant, one that is yet to come may have the application.
	if NamesOne(r.Scope.Tenant) && NamesOne(r.Scope.Application) {
		s.checkCaller(p.at("scope"), r.Scope)
	}
	if meter := r.Limit.Meter; r.Limit.measure() == Metered && !s.hasMeter(meter, r.Scope.picksRoute) {
		p.at("limit", "meter").failf("no route in this rule's scope has the meter %.60q; use requests, units or bytes, or list it in a route's meters", meter)
	}
}

func (s *Snapshot) checkCaller(p place, scope RuleScope) {
	tenant, application, credential := scope.Tenant, scope.Application, scope.Credential
	builtIn := application == AnonymousName && isAnonymous(tenant) || application == ProxyName && s.TenantHeader() != ""
	switch {
	case s.tokenCanName(application, credential):
	case !builtIn && !s.defines(KindApplication, tenant, application):
		p.at("application").failf("tenant %q has no application %q; name one of its applications", tenant, application)
	case !NamesOne(credential), builtIn && credential == application:
	case CountedAs(credential) != credential:
		p.at("credential").failf("the key %q shares the limits of %q; name that one", credential, CountedAs(credential))
	case s.credentials.get(idOf(tenant, application, credential)) == nil:
		p.at("credential").failf("application %q has no credential %q; name one of its credentials", application, credential)
	}
}

// hasMeter reports whether a meter is built in, or some route that picks accepts has it.
func (s *Snapshot) hasMeter(meter string, picks func(service, api string) bool) bool {
	return schemas.IsBuiltIn(meter) || slices.ContainsFunc(s.services, func(svc *service) bool {
		return slices.ContainsFunc(svc.source.Routes, func(r Route) bool {
			return r.HasMeter(meter) && picks(svc.name, r.API)
		})
	})
}

// Validate returns the [Problems] of a whole configuration, or nil.
//
// Beyond what [Compile] refuses, it finds parts that could never take effect, as
// [Snapshot.CheckReach] and [Snapshot.CheckCharges] do. A snapshot is not held
// to these, so that no rule can stand in the way of revoking a key.
func (c *Config) Validate() error {
	s, err := Compile(0, c)
	if err != nil {
		return err
	}
	var problems Problems
	root := place{problems: &problems}
	for _, id := range slices.Sorted(maps.Keys(c.Rules)) {
		s.checkReach(root.at("rules", id), c.Rules[id])
	}
	for _, name := range slices.Sorted(maps.Keys(c.Plans)) {
		s.checkCharges(root.at("plans", name), c.Plans[name])
	}
	s.checkContractsSince(root, new(Snapshot), time.Time{})
	return problems.orNil()
}
