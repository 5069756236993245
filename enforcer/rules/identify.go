package rules

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"unsafe"

	"github.com/zeebo/xxh3"
)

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

// Identify returns the owner of the key or, with no key, of the narrowest
// network that holds addr. Failing both, anonymous says whether the caller may
// go on as an anonymous tenant. Unless [Snapshot.ChecksKeys], key is ignored:
// the header it came in is then the upstream's business.
func (s *Snapshot) Identify(key string, addr netip.Addr) (p *Principal, anonymous bool) {
	if id, ok := s.keyID(key); ok {
		return s.Owner(id), false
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

// keyID returns what a key is looked up by, and false if [Snapshot.Identify] would ignore it.
func (s *Snapshot) keyID(key string) (ID, bool) {
	if key == "" || !s.checksKeys {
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
