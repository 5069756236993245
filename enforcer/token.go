package enforcer

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Token is what a verified JWT says of its caller. It never changes, and holds nothing of the JWT's text.
type Token struct {
	id        fingerprint // of all but the expiry, so that a caller's tokens share one entry of the callerCache
	expiresUS int64

	tenant, application, credential string
	issuerTenants                   []string
}

// NewToken returns a token that is good until it expires. tenant is a tenant's id or
// external_id. The application and the credential need not be configured. issuerTenants is the issuer's [rules.Issuer.Tenants].
func NewToken(tenant, application, credential string, expires time.Time, issuerTenants []string) *Token {
	// Callers may have chosen their own names, so this hash must resist a search for collisions.
	hash := sha256.Sum256(fmt.Appendf(nil, "%q%q", []string{tenant, application, credential}, issuerTenants))
	return &Token{
		id:        fingerprint{binary.BigEndian.Uint64(hash[:]), binary.BigEndian.Uint64(hash[8:])},
		expiresUS: expires.UnixMicro(), issuerTenants: issuerTenants,
		tenant: rules.TenantName(tenant), application: rules.TenantName(application), credential: rules.TenantName(credential),
	}
}

// principal returns the token's caller, or nil. The policy is that of the refusal if it has none, or that one has no standing.
func (t *Token) principal(snapshot *rules.Snapshot, nowUS int64) (_ *rules.Principal, policy string) {
	if nowUS >= t.expiresUS {
		return nil, PolicyExpiredToken
	}
	switch tenant, matches := snapshot.TenantNamed(t.tenant); {
	case matches > 1:
		return nil, PolicyAmbiguousTenant
	case matches == 1 && rules.MayName(t.issuerTenants, tenant):
		return rules.NamedPrincipal(tenant, t.application, t.credential), PolicyUnknownTenant
	}
	return nil, PolicyUnknownTenant // a confined issuer does not learn which other tenants there are
}
