package rules

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// Principal is who a request comes from.
type Principal struct {
	Tenant, Application, Credential string

	ids       [3]ID // of the tenant; the tenant and application; those and the credential that it is counted as
	anonymous bool
	expires   *Expiry // of the key that it was found by, if that has one
}

func newPrincipal(tenant, application, credential string) Principal {
	t := idOf(tenant)
	a := t.and(application)
	return Principal{Tenant: tenant, Application: application, Credential: credential, ids: [3]ID{t, a, a.and(CountedAs(credential))}}
}

// NamedPrincipal returns the principal that a record names.
func NamedPrincipal(tenant, application, credential string) *Principal {
	p := newPrincipal(tenant, application, credential)
	p.anonymous = isAnonymous(tenant)
	return &p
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
	longest []int // the lengths in use, longest first
}

// Identify returns the owner of the key or, with no key, of the narrowest
// network that holds addr. Failing both, anonymous says whether the caller may
// go on as an anonymous tenant. Unless [Snapshot.ChecksKeys], key is ignored:
// the header that it came in is then meant for the upstream.
func (s *Snapshot) Identify(key string, addr netip.Addr) (p *Principal, anonymous bool) {
	if key != "" && s.checksKeys {
		// Converting a string of over 32 bytes would allocate. Sum256 only reads.
		hash := sha256.Sum256(unsafe.Slice(unsafe.StringData(key), len(key)))
		return s.KeyOwner(hash[:]), false
	}
	addr = addr.Unmap()
	if addr.IsValid() {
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

// ChecksKeys reports whether a key that belongs to no credential is refused. That starts with
// the first key and never ends, or revoking the last key would make its holder an anonymous caller.
func (s *Snapshot) ChecksKeys() bool { return s.checksKeys }

// CheckingKeys returns the snapshot with [Snapshot.ChecksKeys] set, if hadKeys says that some
// earlier configuration had a key. Objects cannot tell that: they may have come and gone unseen.
func (s *Snapshot) CheckingKeys(hadKeys bool) *Snapshot {
	if s == nil || s.checksKeys || !hadKeys {
		return s
	}
	checking := *s
	checking.checksKeys = true
	return &checking
}

// KeyOwner returns the principal whose key has this SHA-256, or nil.
func (s *Snapshot) KeyOwner(hash []byte) *Principal {
	if c := s.keys.get(keyID(hash)); c != nil {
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

const maxKeyHeaders = 8

// DefaultKeyHeaders are where keys are read unless identity.key_headers says otherwise.
// X-Api-Key is first, since a client that sends both keeps Authorization for the upstream.
func DefaultKeyHeaders() []string { return []string{"X-Api-Key", "Authorization"} }

// KeyHeaders returns the canonical names of the headers that keys are read from, in
// the order in which they are tried. The caller must not change them.
func (s *Snapshot) KeyHeaders() []string { return s.settings.keyHeaders }

// TenantHeader returns the header in which a trusted proxy names the tenant, or "" if none may.
func (s *Snapshot) TenantHeader() string {
	if s.settings.Identity == nil {
		return ""
	}
	return s.settings.Identity.TenantHeader
}

func newSettings(s Settings, l links) *settings {
	names := DefaultKeyHeaders()
	if s.Identity != nil && len(s.Identity.KeyHeaders) > 0 {
		names = nil
		for _, name := range s.Identity.KeyHeaders {
			names = append(names, http.CanonicalHeaderKey(name))
		}
	}
	return &settings{Settings: s, links: l, keyHeaders: names, events: compileEvents(s.Events)}
}

// transportHeaders are set or removed on the way to the gateway, so a client cannot put a key in them.
var transportHeaders = []string{
	"Connection", "Content-Length", "Forwarded", "Host", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "X-Real-Ip", "X-Request-Id",
}

func (id *Identity) check(p place, hasTrustedProxies, hasEvents bool) {
	checkIssuers(p.at("jwt"), id.JWT)
	// Events and tokens name their own tenants, so a default plan for them needs no header.
	if id.TenantHeader != "" || len(id.JWT) == 0 && (id.DefaultPlan != "" && !hasEvents || id.DefaultPlan == "" && len(id.KeyHeaders) == 0) {
		p.at("tenant_header").header(id.TenantHeader)
		if !hasTrustedProxies {
			p.missingf("only a trusted proxy may name the tenant; list yours in trusted_proxies")
		}
	}
	if len(id.KeyHeaders) > maxKeyHeaders {
		p.at("key_headers").failf("%d headers are too many; list at most %d", len(id.KeyHeaders), maxKeyHeaders)
	}
	for i, name := range id.KeyHeaders {
		at, canonical := p.at("key_headers").index(i), http.CanonicalHeaderKey(name)
		at.header(name)
		switch {
		case name != "" && strings.EqualFold(name, id.TenantHeader):
			at.failf("%.40q is the tenant_header; keys need a header of their own", name)
		case slices.Contains(transportHeaders, canonical) || strings.HasPrefix(canonical, "X-Forwarded-"):
			at.failf("%.40q is set by proxies, so it cannot carry a key; use one such as X-Api-Key", name)
		}
	}
}
