package rules

import "slices"

// The application and the credential of callers that have no credential of their own.
const (
	AnonymousName = "anonymous"
	VouchedName   = "proxy" // of a tenant that a trusted proxy names
)

// EmptyScope is what is wrong with a field of a [RuleScope] that is given as "".
// Taken as left out, it would turn one caller's limit into everybody's.
const EmptyScope = `an empty name picks nothing; give a name, "*" to count each separately, or leave the key out to share one count`

// CheckReach returns the [Problems] of a rule that no request could meet under
// the snapshot, since it names an unknown application, credential or meter, or nil.
func (s *Snapshot) CheckReach(id string, r Rule) error {
	var problems Problems
	s.checkReach(place{&problems, pathOf(KindRule, id)}, r)
	if len(problems) > 0 {
		return problems
	}
	return nil
}

func (s *Snapshot) checkReach(p place, r Rule) {
	// Where the rule names no tenant, one that is yet to come may have the application.
	if isNamed(r.Scope.Tenant) && isNamed(r.Scope.Application) {
		s.checkCaller(p.at("scope"), r.Scope)
	}
	if meter := r.Limit.Meter; r.Limit.measure() == Metered && meter != MeterBytes && !s.hasMeter(r.Scope, meter) {
		p.at("limit", "meter").failf("no route in this rule's scope has the meter %.60q; use requests, units or bytes, or list it in a route's meters", meter)
	}
}

func (s *Snapshot) checkCaller(p place, scope RuleScope) {
	tenant, application, credential := scope.Tenant, scope.Application, scope.Credential
	builtIn := application == AnonymousName && isAnonymous(tenant) || application == VouchedName && s.settings.Identity != nil
	switch {
	case !builtIn && s.symbols.get(symbolOf(KindApplication, tenant, application)).defined == 0:
		p.at("application").failf("tenant %q has no application %q; name one of its applications", tenant, application)
	case !isNamed(credential), builtIn && credential == application:
	case s.credentials.get(idOf(tenant, application, credential)) == nil:
		p.at("credential").failf("application %q has no credential %q; name one of its credentials", application, credential)
	}
}

func (s *Snapshot) hasMeter(scope RuleScope, meter string) bool {
	picks := func(field, name string) bool { return !isNamed(field) || field == name }
	return slices.ContainsFunc(s.services, func(svc *service) bool {
		return picks(scope.Service, svc.name) && slices.ContainsFunc(svc.source.Routes, func(r Route) bool {
			_, has := r.Meters[meter]
			return has && picks(scope.API, r.API)
		})
	})
}
