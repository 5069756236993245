package store_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

var ownKeysConfig = fmt.Sprintf(`
plans: {team: {own_keys: 2, limits: {credential: {ceiling: 5, per: day}}}}
tenants:
  contoso: {plan: team, applications: {web: {credentials: {office: {cidr: 198.18.7.0/24}, web-1: {key_sha256: %x}}}}}
  trial: {plan: team, applications: {web: {credentials: {web-1: {key_sha256: %x, expires: 2026-03-10}}}}}
`, sha256.Sum256([]byte("contoso")), sha256.Sum256([]byte("trial")))

func asTenant(after time.Duration) store.Options {
	return store.Options{Actor: store.TenantActor + "portal", Now: noon.Add(after)}
}

// own makes a key or, if replaces is set, rotates that one with an hour's overlap.
func (f fixture) own(tenant, name, replaces string, after time.Duration) error {
	k := store.OwnKey{NewKey: store.NewKey{Tenant: tenant, Name: name}, Shares: replaces, Replaces: replaces != "", Overlap: time.Hour, Most: 2}
	_, _, err := f.MakeOwnKey(f.Context(), k, asTenant(after))
	return err
}

func (f fixture) wantCredentials(tenant, want string) {
	f.Helper()
	var got []string
	for _, c := range must(f.Credentials(f.Context(), tenant)) {
		got = append(got, strings.TrimSpace(c.Name+" "+c.Expires.String()))
	}
	if strings.Join(got, ", ") != want {
		f.Fatalf("%s has %q, want %s", tenant, got, want)
	}
}

func TestWhatEndsTheSellersKeyEndsThoseMadeFromIt(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(ownKeysConfig, ada)
		wantNoNewKey := func(tenant string) {
			f.Helper()
			if err := f.own(tenant, "back", "", 0); err == nil || !strings.Contains(err.Error(), "has ended its last key") {
				f.Errorf("%s made a key after the seller ended its last: %v", tenant, err)
			}
		}
		must(0, f.own("contoso", "ci", "", 0))
		_, rotated, err := f.RotateKey(f.Context(), "web-1", store.NewKey{Tenant: "contoso", Application: "web", Name: "web-10"}, time.Hour, ada)
		if must(0, err); !strings.Contains(strings.Join(rotated.Notices, ""), "web-1~~ci") {
			f.Errorf("the notices are %q", rotated.Notices)
		}
		must(0, f.own("contoso", "next", "web-10", 0))
		f.wantCredentials("contoso", "office, web-1 2026-03-01T13:00:00Z, web-10 2026-03-01T13:00:00Z, web-10~~next, web-1~~ci 2026-03-01T13:00:00Z")
		must(f.RevokeKey(f.Context(), "contoso/web/web-1", ada))
		// A tenant's revocation ends only the key that it names. The seller's still ends the rest.
		must(f.RevokeKey(f.Context(), "contoso/web/web-10", asTenant(0)))
		f.wantCredentials("contoso", "office, web-10~~next")
		for name, reaches := range map[string]bool{"web-10": true, "web-1": false} {
			body := `{"scope": {"tenant": "contoso", "application": "web", "credential": "` + name + `"}, "limit": {"ceiling": 1, "per": "day"}}`
			if _, err := f.Put(f.Context(), rules.Object{Kind: rules.KindRule, ID: "of-" + name, Body: []byte(body)}, ada); (err == nil) != reaches {
				f.Errorf("a rule on the revoked key %s: %v", name, err)
			}
		}
		must(f.RevokeKey(f.Context(), "contoso/web/web-10", ada))
		f.wantCredentials("contoso", "office")
		wantNoNewKey("contoso")
		if _, err := f.RollBack(f.Context(), rules.KindCredential, "contoso/web/web-1~~ci", 1, ada); err == nil {
			f.Error("a revoked key came back")
		}

		must(0, f.own("trial", "ci", "", 0))
		must(f.Delete(f.Context(), rules.KindCredential, "trial/web/web-1", ada))
		f.wantCredentials("trial", "")
		if _, err := f.RevokeKey(f.Context(), "trial/web/web-1~~ci", asTenant(0)); err == nil {
			f.Error("a tenant revoked a deleted key")
		}
		wantNoNewKey("trial")
		must(f.Delete(f.Context(), rules.KindApplication, "trial/web", ada))
		wantNoNewKey("trial")
	})
}

func TestATenantsOwnKeysShareLimitsAndOutlastApply(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		file := ada
		file.File, file.Prune = "tollbook.yaml", true
		f.apply(ownKeysConfig, file)
		must(0, f.own("contoso", "ci", "", 0))
		if err := f.own("contoso", "third", "", 0); !errors.Is(err, store.ErrTooManyKeys) {
			f.Errorf("a key past the bound: %v", err)
		}
		if f.own("contoso", "net", "office", 0) == nil {
			f.Error("a network was rotated")
		}
		must(0, f.own("contoso", "next", "web-1", 0))
		f.apply(ownKeysConfig, file)
		f.wantCredentials("contoso", "office, web-1 2026-03-01T13:00:00Z, web-1~~ci, web-1~~next")

		// With every key revoked, a new one still has the limits of the first. The file that lists that one still applies.
		for _, name := range []string{"web-1", "web-1~~ci", "web-1~~next"} {
			must(f.RevokeKey(f.Context(), "contoso/web/"+name, asTenant(0)))
		}
		must(0, f.own("contoso", "fresh", "", 0))
		f.apply(ownKeysConfig, file)
		must(f.Follow(f.Context(), parse(ownKeysConfig), store.Options{Actor: "serve", Now: noon, File: file.File, Serving: true}))
		f.wantCredentials("contoso", "office, web-1~~fresh")

		must(0, f.own("trial", "a", "web-1", 0))
		must(0, f.own("trial", "b", "web-1~~a", 0))
		must(0, f.own("trial", "c", "", 2*time.Hour))
		f.wantCredentials("trial", "web-1 2026-03-01T13:00:00Z, web-1~~b 2026-03-10, web-1~~c 2026-03-10")
		if err := f.own("trial", "late", "", 240*time.Hour); err == nil || !strings.Contains(err.Error(), "only until 2026-03-10") {
			f.Errorf("a key after the trial's end: %v", err)
		}

		for made := 0; ; made++ {
			if err := f.own("contoso", "again", "", 3*time.Hour); err != nil {
				if made != 20 || !errors.Is(err, store.ErrTooManyKeys) {
					f.Errorf("after %d keys in an hour: %v", made, err)
				}
				break
			}
			must(f.RevokeKey(f.Context(), "contoso/web/web-1~~again", asTenant(3*time.Hour)))
		}
	})
}
