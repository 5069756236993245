package gateway_test

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

type issuer struct{ *mockoidc.MockOIDC }

func newIssuer(tb testing.TB) issuer {
	i := issuer{must(mockoidc.Run())}
	must(i.Keypair.KeyID())
	tb.Cleanup(func() { _ = i.Server.Close() })
	return i
}

// identity is the line of a configuration that accepts the issuer. more has its other keys.
func (i issuer) identity(more string) string {
	return fmt.Sprintf("identity: {jwt: {issuer: %q, audience: api, tenant_claim: org, application_claim: azp, credential_claim: sub}, %s}\n", i.Issuer(), more)
}

// token ends an hour after the start of a rig's clock.
func (i issuer) token(org string, more jwt.MapClaims) string {
	claims := jwt.MapClaims{"iss": i.Issuer(), "aud": "api", "exp": time.Date(2026, 3, 1, 13, 0, 0, 0, time.UTC).Unix(), "org": org}
	maps.Copy(claims, more)
	return must(i.Keypair.SignJWT(claims))
}

func (i issuer) bearer(org string, more jwt.MapClaims) string {
	return "Authorization: Bearer " + i.token(org, more)
}

// withIssuer is a rig that stops fetching keys when the test ends.
func withIssuer(t *testing.T, text string) *rig {
	r := newRig(t, text)
	t.Cleanup(func() { _ = r.gateway.Shutdown(t.Context()) })
	return r
}

func (r *rig) lastCaller() string {
	records := r.all()
	last := records[len(records)-1]
	return strings.Join([]string{last.Tenant, last.Application, last.Credential, last.Plan}, " ")
}

const tokenTenants = `
anonymous: {plan: team}
plans: {team: {limits: {credential: {rate: 2, per: 1d}}}, trial: {}}
tenants:
  contoso: {plan: team, external_id: org_1}
  paused: {plan: team, suspended: true}
  gone: {plan: team, ends: 2026-02-01}
  twin-1: {plan: team, external_id: twins}
  twin-2: {plan: team, external_id: twins}
`

func TestATokenNamesItsCaller(t *testing.T) {
	i := newIssuer(t)
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(withIssuer(t, i.identity("")+tokenTenants), hello)
		ann := jwt.MapClaims{"azp": "web", "sub": "ann"}
		for _, c := range []struct {
			header string
			status int
			caller string
		}{
			{i.bearer("contoso", ann), 200, "contoso web ann team"},
			{i.bearer("org_1", ann), 200, "contoso web ann team"},
			{i.bearer("contoso", ann), 429, "contoso web ann team"},
			{i.bearer("contoso", jwt.MapClaims{"azp": "web", "sub": "ann~~x"}), 200, "contoso web ann%7E%7Ex team"},
			{i.bearer("contoso", jwt.MapClaims{"azp": "web", "sub": 42}), 200, "contoso web 42 team"},
			{i.bearer("contoso", nil), 200, "contoso jwt jwt team"},
			{i.bearer("paused", nil), 403, "paused jwt jwt team"},
			{i.bearer("gone", nil), 401, "gone jwt jwt team"},
			{"Authorization: Basic dXBzdHJlYW0=", 200, "ip:127.0.0.1 anonymous anonymous team"},
		} {
			if r.want(r.raw("GET", "/", c.header), c.status); r.lastCaller() != c.caller {
				t.Errorf("the caller is %q, want %q", r.lastCaller(), c.caller)
			}
		}
	}
}

func TestABadTokenIsRefusedAndNeverAnonymous(t *testing.T) {
	i := newIssuer(t)
	r := withIssuer(t, i.identity("key_headers: [X-Api-Key]")+tokenTenants).wrap(hello)
	good := i.bearer("contoso", nil)
	r.want(r.raw("GET", "/", good), 200)
	r.advance(time.Hour)
	later := jwt.MapClaims{"exp": 1e18}
	for header, mention := range map[string]string{
		good:                            "has expired",
		"Authorization: bearer opaque":  "well-formed",
		i.bearer("stranger", later):     "not known here",
		i.bearer("ip:127.0.0.1", later): "not known here",
		i.bearer("twins", later):        "more than one account",
		i.bearer("contoso", jwt.MapClaims{"aud": "web"}): "(aud)",
	} {
		a := r.raw("GET", "/", header)
		if p := r.wantProblem(a, 401, `WWW-Authenticate: Bearer error="invalid_token"`); !strings.Contains(p.Detail, mention) {
			t.Errorf("the client is told %q, want %q", p.Detail, mention)
		}
	}
	if text := fmt.Sprintf("%+v", r.all()); strings.Contains(text, "eyJ") {
		t.Errorf("a token is in the records: %s", text)
	}
}

func TestATokenFollowsAChangeOfTheRules(t *testing.T) {
	i := newIssuer(t)
	r, header := withIssuer(t, i.identity("default_plan: trial")+tokenTenants).wrap(hello), i.bearer("org_2", nil)
	if r.want(r.raw("GET", "/", header), 200); r.lastCaller() != "org_2 jwt jwt trial" {
		t.Errorf("the caller is %q", r.lastCaller())
	}
	moved := strings.Replace(tokenTenants, "org_1", "org_2", 1)
	r.enforcer.SetSnapshot(newEnforcer(i.identity("") + moved).Snapshot())
	if r.want(r.raw("GET", "/", header), 200); r.lastCaller() != "contoso jwt jwt team" {
		t.Errorf("the caller is %q", r.lastCaller())
	}
	r.enforcer.SetSnapshot(newEnforcer(strings.Replace(i.identity(""), "audience: api", "audience: new", 1) + moved).Snapshot())
	r.wantProblem(r.raw("GET", "/", header), 401)
}

func TestAConfinedIssuerNamesOnlyItsTenants(t *testing.T) {
	own, partner := newIssuer(t), newIssuer(t)
	config := func(tenants string) string {
		return fmt.Sprintf(`identity: {default_plan: trial, jwt: [
  {issuer: %q, audience: api, tenant_claim: org}, {issuer: %q, audience: api, tenant_claim: org, tenants: %s}]}`, own.Issuer(), partner.Issuer(), tenants) +
			tokenTenants + "  partner-a: {plan: trial, external_id: org_a}\n  fabrikam: {plan: trial, external_id: partner-b}\n  shared: {plan: trial}\n"
	}
	r := withIssuer(t, config("[partner-*, shared]")).wrap(hello)
	for org, status := range map[string]int{
		"partner-a": 200, "org_a": 200, "partner-new": 200, "shared": 200,
		"contoso": 401, "org_1": 401, "partner-b": 401, "paused": 401, "shared-2": 401,
	} {
		r.raw("GET", "/", own.bearer(org, nil)) // so that the enforcer has a caller of the same names in its cache
		if a := r.raw("GET", "/", partner.bearer(org, nil)); a.StatusCode != status {
			t.Errorf("the partner's token for %s got %d, want %d", org, a.StatusCode, status)
		}
	}
	seen := partner.bearer("shared", nil)
	r.want(r.raw("GET", "/", seen), 200)
	r.enforcer.SetSnapshot(newEnforcer(config("partner-*")).Snapshot())
	r.wantProblem(r.raw("GET", "/", seen), 401)
}

func TestKeysWorkBesideTokensAndWithoutTheirIssuer(t *testing.T) {
	i := newIssuer(t)
	_ = i.Server.Close()
	config := strings.Replace(roomy, "credentials: {", fmt.Sprintf("credentials: {dotted: {key_sha256: %x}, ", sha256.Sum256([]byte("a.b.c"))), 1)
	r := withIssuer(t, i.identity("")+config+"services: {api: {routes: [{api: /open, exempt: true}]}}").wrap(hello)
	r.want(r.raw("GET", "/", "Authorization: Bearer secret"), 200)
	r.want(r.raw("GET", "/", "Authorization: Bearer a.b.c"), 200)
	r.want(r.raw("GET", "/", "X-Api-Key: secret", i.bearer("contoso", nil)), 200)
	r.want(r.raw("GET", "/open", i.bearer("contoso", nil)), 200)
	r.wantProblem(r.raw("GET", "/", i.bearer("contoso", nil)), 503, "Retry-After: 5", "WWW-Authenticate: ")
	if last := r.all()[3]; last.Policy != "issuer-unavailable" || last.Billable() {
		t.Errorf("recorded %+v", last)
	}
	if p := r.wantProblem(r.raw("GET", "/"), 401, "WWW-Authenticate: Bearer"); !strings.Contains(p.Detail, "API key") || !strings.Contains(p.Detail, "JWT") {
		t.Errorf("the client is told: %s", p.Detail)
	}
}

// BenchmarkCredential is [BenchmarkWrap] for a key, and for an RS256 token that has been seen before.
func BenchmarkCredential(b *testing.B) {
	const limit, key = "{rate: 1e9, per: 1s}", "tb_0123456789abcdefghijklmnopqrstuvwxyzABCDEFG"
	i := newIssuer(b)
	config := strings.Replace(keyed("credential: "+limit+", application: "+limit+", tenant: "+limit),
		fmt.Sprintf("%x", sha256.Sum256([]byte("secret"))), fmt.Sprintf("%x", sha256.Sum256([]byte(key))), 1)
	g := gateway.New(newEnforcer(i.identity("")+config+"rules: {all: {mode: ENFORCE, limit: "+limit+"}}"), noSpool{}, gateway.Options{})
	defer func() { _ = g.Shutdown(b.Context()) }()
	handler := g.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	token := i.token("contoso", jwt.MapClaims{
		"azp": "web", "sub": "web-1", "exp": time.Now().Add(time.Hour).Unix(), "iat": time.Now().Unix(),
		"jti": "5b1c7a52-0f0e-4c57-9d4e-6a1f0b8f3c21", "sid": "0d6f3c1e-7b8a-4f7e-8a55-2c9e4b7d1a90", "email": "ann.example@contoso.example",
		"scope": "openid profile email offline_access read:users write:users read:exports", "roles": []string{"member", "billing"},
	})
	for _, c := range [][2]string{{"key", key}, {"jwt", token}} {
		b.Run(c[0], func(b *testing.B) {
			w, req := noClient{}, httptest.NewRequest(http.MethodGet, "/v1/users", nil)
			req.Header.Set("Authorization", "Bearer "+c[1])
			b.ReportAllocs()
			for b.Loop() {
				clear(w)
				handler.ServeHTTP(w, req)
			}
			if b.ReportMetric(float64(len(c[1])), "credential-bytes"); len(w) != 6 {
				b.Fatalf("the headers are %v", w)
			}
		})
	}
}
