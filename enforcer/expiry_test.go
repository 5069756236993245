package enforcer

import (
	"crypto/sha256"
	"fmt"
	"testing"
	"time"
)

func keyedTenant(tenant, key string) string {
	return fmt.Sprintf(`
plans: {team: {limits: {tenant: {rate: 1000, per: 1s}}}}
tenants: {contoso: {plan: team, %s, applications: {web: {credentials: {old: {key_sha256: %x, %s}, new: {key_sha256: %x}}}}}}`,
		tenant, sha256.Sum256([]byte("old")), key, sha256.Sum256([]byte("new")))
}

func policyAt(e *Enforcer, key string, at time.Time) string {
	var d Decision
	e.Decide(&Request{Key: key, Method: "GET", Path: "/"}, at, &d)
	return d.Policy
}

func TestAKeyExpiresToTheMicrosecondEvenWhenItIsCached(t *testing.T) {
	ends := time.Date(2027, 3, 14, 23, 0, 0, 0, time.UTC)
	for _, written := range []string{"2027-03-15", "2027-03-14T23:00:00Z", "2027-03-15 01:00:00+02:00"} {
		e := New(compile(t, keyedTenant("timezone: Europe/Copenhagen", "expires: "+written)), Options{})
		for range 2 { // the second time round, the clock has been set back
			equal(t, written+", an hour before", policyAt(e, "old", ends.Add(-time.Hour)), "")
			equal(t, written+", just before", policyAt(e, "old", ends.Add(-time.Microsecond)), "")
			equal(t, written, policyAt(e, "old", ends), PolicyExpiredKey)
			equal(t, written+", the other key", policyAt(e, "new", ends), "")
		}
	}
}

func TestASuspensionAndAnExpiryHoldWithEnforcementOff(t *testing.T) {
	now := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	e := New(compile(t, keyedTenant("suspended: false", "expires: 2026-01-01")), Options{})
	equal(t, "before", policyAt(e, "new", now), "")
	e.SetSnapshot(compile(t, keyedTenant("suspended: true", "expires: 2026-01-01")).Enforcing(false))
	equal(t, "suspended", policyAt(e, "new", now), PolicySuspendedTenant)
	equal(t, "expired", policyAt(e, "old", now), PolicyExpiredKey)
}
