package signin_test

import (
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestSessionsAndLinksHoldInEveryProcessUntilTheyEnd(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		ctx, now := t.Context(), time.Date(2026, 3, 10, 9, 0, 0, 0, time.UTC)
		issued, by := must(control.Open(ctx, db)).Tokens, audit.Author{Actor: "test", Now: now}
		_, _, err := issued.Create(ctx, tokens.Grant{Name: "website", Role: tokens.RoleFinance}, by)
		must(0, err)
		process := func(adminToken string) *signin.Store { return must(signin.Open(ctx, db, issued, adminToken)) }
		first, second, rekeyed := process("first-secret"), process("first-secret"), process("second-secret")

		type entry struct{ secret, ticket string }
		enter := func(p signin.Identity) entry {
			return entry{must(first.StartSession(ctx, p, now)), strings.TrimPrefix(must(first.SignLink(ctx, p, now, time.Minute)), signin.LinkPath)}
		}
		describe := func(grant tokens.Grant, err error) string {
			if errors.Is(err, signin.ErrInvalid) {
				return "refused"
			}
			return string(must(grant, err).Role) + grant.Tenant
		}
		want := func(what string, d *signin.Store, e entry, after time.Duration, session, link string) {
			t.Helper()
			if s, l := describe(d.CheckSession(ctx, e.secret, now.Add(after))), describe(d.CheckLink(ctx, e.ticket, now.Add(after))); s != session || l != link {
				t.Errorf("%s: the session is %s and the link %s, want %s and %s", what, s, l, session, link)
			}
		}
		admin, finance, tenant := enter(signin.Identity{Token: signin.BuiltInAdmin}), enter(signin.Identity{Token: "website"}), enter(signin.Identity{Token: "website", Tenant: " é/1"})
		want("in another process", second, admin, time.Minute, "admin", "admin")
		want("kept to a tenant", second, tenant, 0, "tenant é/1", "tenant é/1")
		want("past the link's life", second, finance, time.Minute+time.Second, "finance", "refused")
		want("past the session's", second, finance, signin.SessionLife, "refused", "refused")
		want("under a new admin token", rekeyed, admin, 0, "refused", "refused")
		want("a stored token under it", rekeyed, finance, 0, "finance", "finance")

		for i := range tenant.ticket {
			altered := tenant.ticket[:i] + map[bool]string{true: "3", false: "2"}[tenant.ticket[i] == '2'] + tenant.ticket[i+1:]
			want(altered, second, entry{tenant.secret[1:], altered}, 0, "refused", "refused")
		}
		parts := strings.Split(tenant.ticket, ".")
		parts[3] = ""
		want("with its tenant taken out", second, entry{"", strings.Join(parts, ".")}, 0, "refused", "refused")

		var stored string
		must(0, db.QueryRow(`SELECT sha256 || binding FROM signin_sessions WHERE token = 'admin'`).Scan(&stored))
		if strings.Contains(stored, admin.secret) || strings.Contains(stored, "first-secret") {
			t.Errorf("a secret is stored in clear: %s", stored)
		}

		must(0, second.EndSession(ctx, admin.secret))
		want("signed out", first, admin, 0, "refused", "admin")
		must(issued.Revoke(ctx, "website", by))
		want("revoked", second, finance, 0, "refused", "refused")
		want("revoked behind a tenant", first, tenant, 0, "refused", "refused")

		// What has expired goes with the next sign-in.
		now = now.Add(2 * signin.MaxLinkLife)
		want("under the next key", second, enter(signin.Identity{Token: signin.BuiltInAdmin}), 0, "admin", "admin")
		var rows int
		if must(0, db.QueryRow(`SELECT (SELECT count(*) FROM signin_sessions) + (SELECT count(*) FROM signin_keys)`).Scan(&rows)); rows != 2 {
			t.Errorf("%d rows are left, for one session and one key", rows)
		}
	})
}
