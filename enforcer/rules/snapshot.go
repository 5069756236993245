package rules

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/tollbook/tollbook/schemas"
)

// Snapshot is a compiled configuration. It never changes, so any number of
// goroutines may read it. The zero Snapshot is only for calling Apply on.
//
// Objects refer to each other by [ID], never by pointer, so that editing a plan
// or a tenant rewrites nothing that belongs to it.
type Snapshot struct {
	number    uint64
	settings  *settings
	anonymous *tenant    // nil if callers need a credential
	vouched   *tenant    // stands for tenants that only a proxy names; nil refuses them
	services  []*service // by name
	hosts     hosts

	plans       table[*Terms]
	tenants     table[*tenant]
	credentials table[*credential]
	keys        table[*credential] // by the first half of the key's SHA-256
	networks    table[*credential]
	lengths     [2]prefixLengths // IPv4, IPv6
	rules       table[*rule]
	groups      table[*[]*rule] // by the values that the rules name
	namedCounts [1 << len(fieldNames)]int32
	named       []fields // the sets of fields that rules name
	symbols     table[symbol]
}

type settings struct {
	Settings
	links
}

type service struct {
	name    string
	builtIn bool
	source  Service
	router
	links
}

type tenant struct {
	startsUS, endsUS int64
	plan             ID
	later            []planChange
	override         []*Quota
	zone             *time.Location
	links
}

type planChange struct {
	fromUS int64
	plan   ID
}

type credential struct {
	Principal
	lookup ID // in keys, or in networks if bits is not negative
	family uint8
	bits   int16
}

// prefixLengths lets a look-up try only the lengths that some network has.
type prefixLengths struct {
	counts  [129]int32
	longest []int // first
}

// Principal is who a request comes from.
type Principal struct {
	Tenant, Application, Credential string

	ids       [3]ID // of the tenant; the tenant and application; all three
	anonymous bool
}

func newPrincipal(tenant, application, credential string) Principal {
	t := idOf(tenant)
	a := t.and(application)
	return Principal{Tenant: tenant, Application: application, Credential: credential, ids: [3]ID{t, a, a.and(credential)}}
}

// NamedPrincipal returns the principal that a record names.
func NamedPrincipal(tenant, application, credential string) *Principal {
	p := newPrincipal(tenant, application, credential)
	p.anonymous = isAnonymous(tenant)
	return &p
}

// Terms is a compiled plan.
type Terms struct {
	Plan string
	Tier schemas.Tier

	id       ID
	quotas   []*Quota
	billable []string
	// byteCharges are the routes whose bytes have a price. "" stands for all.
	byteCharges []string
	links
}

// Bills reports whether the plan's billable list, if it has one, takes the status.
// It takes 0, a response that was never seen.
func (t *Terms) Bills(status int) bool {
	if len(t.billable) == 0 || status == 0 {
		return true
	}
	return slices.ContainsFunc(t.billable, func(b string) bool {
		return int(b[0]-'0') == status/100 && (b[1] > '9' || int(b[1]-'0')*10+int(b[2]-'0') == status%100)
	})
}

// Number returns the number that the snapshot was given.
func (s *Snapshot) Number() uint64 { return s.number }

// Settings returns the snapshot's settings, which the caller must not change.
func (s *Snapshot) Settings() Settings { return s.settings.Settings }

// EnforceOff is that field of [Snapshot.Settings].
func (s *Snapshot) EnforceOff() bool { return s.settings.EnforceOff }

// HasTenants reports whether any caller can be other than anonymous or unknown.
func (s *Snapshot) HasTenants() bool { return s.tenants.size > 0 || s.vouched != nil }

// Services returns the services by name. The caller must not change what they point to.
func (s *Snapshot) Services() map[string]Service {
	services := make(map[string]Service, len(s.services))
	for _, svc := range s.services {
		services[svc.name] = svc.source
	}
	return services
}

// Identify returns the owner of the key or, with no key, of the narrowest
// network that holds addr. Failing both, anonymous says whether the caller may
// go on as an anonymous tenant. Where no credential has a key, key is ignored:
// the header it came in is then the upstream's business.
func (s *Snapshot) Identify(key string, addr netip.Addr) (p *Principal, anonymous bool) {
	if id, ok := s.KeyID(key); ok {
		return s.Owner(id), false
	}
	if addr = addr.Unmap(); addr.IsValid() {
		for _, bits := range s.lengths[family(addr)].longest {
			network, _ := addr.Prefix(bits) // bits came from a network of this family
			if c := s.networks.get(networkID(network)); c != nil {
				return &c.Principal, false
			}
		}
	}
	return nil, s.anonymous != nil
}

// Keys returns how many credentials have a key.
func (s *Snapshot) Keys() int { return s.keys.size }

// KeyID returns what a key is looked up by, and false if [Snapshot.Identify] would ignore it.
func (s *Snapshot) KeyID(key string) (ID, bool) {
	if key == "" || s.keys.size == 0 {
		return ID{}, false
	}
	// Converting a string of over 32 bytes would allocate. Sum256 only reads.
	hash := sha256.Sum256(unsafe.Slice(unsafe.StringData(key), len(key)))
	return keyID(hash[:]), true
}

// Owner returns the principal whose key has this ID, or nil.
func (s *Snapshot) Owner(key ID) *Principal {
	if c := s.keys.get(key); c != nil {
		return &c.Principal
	}
	return nil
}

// keyID keeps the first 128 bits of a key's SHA-256, so keys that agree in those
// are one key. To pass as one of a million credentials still takes 2^108 guesses,
// and two configured keys that collide are refused as duplicates.
func keyID(hash []byte) ID {
	return ID{binary.BigEndian.Uint64(hash), binary.BigEndian.Uint64(hash[8:])}
}

func family(addr netip.Addr) uint8 {
	if addr.Is4() {
		return 0
	}
	return 1
}

func networkID(network netip.Prefix) ID {
	addr := network.Addr().As16()
	return ID(xxh3.Hash128Seed(addr[:], uint64(network.Bits())))
}

// RecordedEndpoint returns an endpoint with the names and meters of a record, for
// [Snapshot.AppendCounters]. The record has its cost.
func RecordedEndpoint(r *schemas.Record) *Endpoint {
	e := newEndpoint(r.Service, nil, Route{API: r.API})
	for name := range r.Meters {
		e.Meters = append(e.Meters, RouteMeter{Name: name})
	}
	return e
}

// Standing is what holds for a tenant at one moment.
type Standing struct {
	Terms  *Terms // nil if the tenant is unknown
	Zone   *time.Location
	Active bool // known, started and not ended

	unlisted     bool // no configuration bounds the number of such tenants
	tenant       *tenant
	fromUS, toUS int64
}

// Holds reports whether the same snapshot gives the same standing at another time.
func (st *Standing) Holds(nowUS int64) bool { return st.fromUS <= nowUS && nowUS < st.toUS }

// passed reports whether the date atUS has come, and keeps the standing on this side of it.
func (st *Standing) passed(atUS, nowUS int64) bool {
	if nowUS < atUS {
		st.toUS = min(st.toUS, atUS)
		return false
	}
	st.fromUS = max(st.fromUS, atUS)
	return true
}

// Standing returns the plan and state of the principal's tenant at a Unix time
// in microseconds. A tenant that is not configured has the identity's default plan, if there is one.
func (s *Snapshot) Standing(p *Principal, nowUS int64) Standing {
	t, unlisted := s.anonymous, true
	if !p.anonymous {
		t = s.tenants.get(p.ids[0])
		if unlisted = t == nil; unlisted {
			t = s.vouched
		}
	}
	if t == nil {
		return Standing{}
	}
	st := Standing{Zone: t.zone, unlisted: unlisted, tenant: t, fromUS: math.MinInt64, toUS: math.MaxInt64}
	plan := t.plan
	for _, change := range t.later {
		if st.passed(change.fromUS, nowUS) {
			plan = change.plan
		}
	}
	st.Terms, st.Active = s.plans.get(plan), st.passed(t.startsUS, nowUS) && !st.passed(t.endsUS, nowUS)
	return st
}

func newTenant(t *Tenant) *tenant {
	c := &tenant{
		startsUS: math.MinInt64, endsUS: math.MaxInt64, plan: idOf(t.Plan[0].Plan),
		override: t.Override.compile(), zone: loadZone(t.Timezone),
	}
	if !t.Starts.IsZero() {
		c.startsUS = t.Starts.Midnight(c.zone).UnixMicro()
	}
	if !t.Ends.IsZero() {
		c.endsUS = t.Ends.Midnight(c.zone).UnixMicro()
	}
	for _, dated := range t.Plan[1:] {
		c.later = append(c.later, planChange{dated.From.Midnight(c.zone).UnixMicro(), idOf(dated.Plan)})
	}
	return c
}
