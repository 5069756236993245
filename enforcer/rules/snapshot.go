package rules

import (
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// Snapshot is a compiled configuration. It never changes, so any number of
// goroutines may read it. The zero Snapshot is only for calling Apply on.
//
// Objects refer to each other by [ID], never by pointer, so that editing a plan
// or a tenant rewrites nothing that belongs to it.
type Snapshot struct {
	number     uint64
	settings   *settings
	anonymous  *tenant    // nil if callers need a credential
	proxyNamed *tenant    // stands for tenants that only a proxy names; nil refuses them
	services   []*service // by name
	hosts      hosts

	checksKeys   bool // see [Snapshot.ChecksKeys]
	firstRelease bool // see [Snapshot.AsFirstReleased]

	plans       table[*Terms]
	tenants     table[*tenant]
	contracts   table[*contract] // by tenant
	externalIDs externalIDs
	credentials table[*credential]
	keys        table[*credential] // by the first half of the key's SHA-256
	networks    table[*credential]
	lengths     [2]prefixLengths // IPv4, IPv6
	rules       table[*rule]
	groups      table[*[]*rule] // by the values that the rules name
	namedCounts [1 << len(ScopeFields)]int32
	named       []fields // the sets of fields that rules name
	symbols     table[symbol]
}

type settings struct {
	Settings
	links
	keyHeaders []string
	events     map[string]*EventFields
}

type service struct {
	name    string
	builtIn bool
	source  Service
	router
	links
}

// Number returns the number that the snapshot was given.
func (s *Snapshot) Number() uint64 { return s.number }

// AsFirstReleased returns the snapshot as tollbook's first release read it: a route has one
// spelling and one host, and by default every status below 500 is billable. An import
// which that release began must be finished so, because it has to repeat its records exactly.
func (s *Snapshot) AsFirstReleased() *Snapshot {
	old := *s
	old.firstRelease = true
	return &old
}

// Settings returns the snapshot's settings, which the caller must not change.
func (s *Snapshot) Settings() Settings { return s.settings.Settings }

// EnforceOff is that field of [Snapshot.Settings].
func (s *Snapshot) EnforceOff() bool { return s.settings.EnforceOff }

// Enforcing returns the snapshot with enforcement on or off, whatever its settings say.
func (s *Snapshot) Enforcing(on bool) *Snapshot {
	switched, settings := *s, *s.settings
	switched.settings, settings.EnforceOff = &settings, !on
	return &switched
}

// HasTenants reports whether any caller can be other than anonymous or unknown.
func (s *Snapshot) HasTenants() bool { return s.tenants.size > 0 || s.proxyNamed != nil }

// HasPaidPlans reports whether any plan's tier is above free.
func (s *Snapshot) HasPaidPlans() bool {
	for plan := range s.plans.values() {
		if plan.Tier != schemas.Free {
			return true
		}
	}
	return false
}

// Services returns the services by name. The caller must not change what they point to.
func (s *Snapshot) Services() map[string]Service {
	services := make(map[string]Service, len(s.services))
	for _, svc := range s.services {
		services[svc.name] = svc.source
	}
	return services
}

// KnowsAddresses reports whether any caller can be known by its address alone,
// which is all that an access log has.
func (s *Snapshot) KnowsAddresses() bool { return s.anonymous != nil || s.networks.size > 0 }

// ChargesBytes reports whether a tenant's contract, or any of a plan's prices, charges for the bytes of a route.
func (s *Snapshot) ChargesBytes(tenant, plan, api string) bool {
	t := s.plans.get(idOf(plan))
	return t != nil && (slices.Contains(t.byteCharges, "") || slices.Contains(t.byteCharges, api)) || s.contracts.get(idOf(tenant)).chargesBytes(api)
}
