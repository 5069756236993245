package rules

import (
	"cmp"
	"errors"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/strictjson"
)

const (
	maxIssuers       = 32
	maxAudiences     = 32
	maxIssuerTenants = 1000
	maxIssuerText    = 2048
)

// Issuer signs the JWTs that callers may send in place of a key.
type Issuer struct {
	// Issuer is the tokens' iss. Unless JWKSURL is set, the keys are found from it by OpenID Connect Discovery.
	Issuer string `json:"issuer"`
	// Audience has the values of aud that are accepted.
	Audience strictjson.List[string] `json:"audience"`
	JWKSURL  string                  `json:"jwks_url,omitempty"`
	// TenantClaim holds a tenant's id or external_id. A dot leads into a nested object.
	TenantClaim string `json:"tenant_claim"`
	// Tenants, unless it is nil, confines the issuer: see [MayName].
	Tenants strictjson.List[string] `json:"tenants,omitzero"`
	// A token that lacks one of these claims has [TokenName] for it.
	ApplicationClaim string `json:"application_claim,omitempty"`
	CredentialClaim  string `json:"credential_claim,omitempty"`
}

// TokenName is the application and the credential of a JWT that names none.
const TokenName = "jwt"

// NoIssuerTenants is the problem with an empty [Issuer.Tenants].
const NoIssuerTenants = "the list is empty; name the issuer's tenants, or remove this key to let it name any"

// MayName reports whether an issuer with these [Issuer.Tenants] may name a tenant. Each is an id, or the start of one and then *.
func MayName(tenants []string, id string) bool {
	return tenants == nil || slices.ContainsFunc(tenants, func(listed string) bool {
		start, open := strings.CutSuffix(listed, "*")
		return listed == id || open && strings.HasPrefix(id, start)
	})
}

// Issuers returns the issuers whose JWTs are accepted. The caller must not change them.
func (s *Snapshot) Issuers() []Issuer {
	if s.settings.Identity == nil {
		return nil
	}
	return s.settings.Identity.JWT
}

// NamesTenants reports whether a proxy or a token may name the tenant, so that callers need no configured credential. id may be nil.
func (id *Identity) NamesTenants() bool {
	return id != nil && (id.TenantHeader != "" || len(id.JWT) > 0)
}

// ForwardsKey reports whether a service's upstream gets the key or the JWT that identified the caller.
func (s *Snapshot) ForwardsKey(service string) bool {
	i, found := s.findService(service)
	return found && s.services[i].source.ForwardKey
}

// tokenCanName reports whether some issuer's token could have this application and credential, neither of which need be configured.
func (s *Snapshot) tokenCanName(application, credential string) bool {
	return slices.ContainsFunc(s.Issuers(), func(i Issuer) bool {
		return (i.ApplicationClaim != "" || application == TokenName) && (i.CredentialClaim != "" || credential == TokenName || !NamesOne(credential))
	})
}

// CheckKeyURL says why an issuer's keys may not be fetched from an address, or returns nil.
// Whoever could change them on the way could sign for any tenant. The error does not quote the address.
func CheckKeyURL(address string) error {
	u, err := url.Parse(address)
	if err != nil || u.Hostname() == "" || u.Scheme != "https" && u.Scheme != "http" {
		return errors.New("is not an https URL")
	}
	if u.User != nil {
		return errors.New("has a user or a password, which public keys do not need")
	}
	if ip, _ := netip.ParseAddr(u.Hostname()); u.Scheme == "http" && !ip.IsLoopback() && !strings.EqualFold(u.Hostname(), "localhost") {
		return errors.New("uses http, which is only for a loopback address; use https")
	}
	return nil
}

func checkIssuers(p place, issuers []Issuer) {
	if len(issuers) > maxIssuers {
		p.failf("%d issuers are too many; list at most %d", len(issuers), maxIssuers)
		return
	}
	for i := range issuers {
		issuer := &issuers[i]
		issuer.check(p.index(i))
		if slices.ContainsFunc(issuers[:i], func(other Issuer) bool { return other.Issuer == issuer.Issuer }) {
			p.index(i).at("issuer").failf("%.80q is listed twice; list it once, with all its audiences", issuer.Issuer)
		}
	}
}

func (i *Issuer) check(p place) {
	p.at("issuer").tokenText(i.Issuer, "give the tokens' iss, such as https://id.example.org")
	switch err := CheckKeyURL(cmp.Or(i.JWKSURL, i.Issuer)); {
	case err != nil && i.JWKSURL != "":
		p.at("jwks_url").failf("the address %v", err)
	case err != nil && i.Issuer != "":
		p.at("issuer").failf("with no jwks_url the keys are fetched from the issuer, but it %v", err)
	case i.JWKSURL == "" && strings.Contains(i.Issuer, "/.well-known/"):
		p.at("issuer").failf("give the tokens' iss, which ends before /.well-known/")
	}
	const needsAudience = "give the aud of the tokens that are meant for this API; without it, a token for any other would pass"
	if len(i.Audience) == 0 {
		p.at("audience").failf(needsAudience)
	} else if len(i.Audience) > maxAudiences {
		p.at("audience").failf("%d audiences are too many; list at most %d", len(i.Audience), maxAudiences)
	}
	for n, audience := range i.Audience {
		p.at("audience").index(n).tokenText(audience, needsAudience)
	}
	p.at("tenant_claim").tokenText(i.TenantClaim, "name the claim that holds the tenant's id or external_id, such as org_id")
	p.at("application_claim").tokenText(i.ApplicationClaim, "")
	p.at("credential_claim").tokenText(i.CredentialClaim, "")
	checkIssuerTenants(p.at("tenants"), i.Tenants)
}

func checkIssuerTenants(p place, tenants []string) {
	switch {
	case tenants != nil && len(tenants) == 0:
		p.failf(NoIssuerTenants)
	case len(tenants) > maxIssuerTenants:
		p.failf("%d tenants are too many; list at most %d, or give the start of their ids, such as partner-*", len(tenants), maxIssuerTenants)
		return
	}
	for n, tenant := range tenants {
		p.index(n).tokenText(tenant, "give a tenant's id, or the start of one and then *")
		if strings.Contains(strings.TrimSuffix(tenant, "*"), "*") {
			p.index(n).failf("%.80q has a * before its end; it may stand only last, as in partner-*", tenant)
		}
	}
}

// tokenText checks text that is compared with a token's. ifEmpty is the problem with none, or "" if it is optional.
func (p place) tokenText(text, ifEmpty string) {
	switch {
	case text == "" && ifEmpty != "":
		p.failf("%s", ifEmpty)
	case len(text) > maxIssuerText:
		p.failf("%.40q is too long; use at most %d bytes", text, maxIssuerText)
	case text != strings.TrimSpace(text) || strings.ContainsFunc(text, unprintable):
		p.failf("%.80q has a space at an end or an invisible character, so no token would match it; remove that", text)
	}
}
