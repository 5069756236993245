//go:build linux

package deploy_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/testengines"
)

const asRoomy = "Tollbook-Application=web Tollbook-Credential=web-1 Tollbook-Plan=roomy Tollbook-Tenant=roomy"

// callerIn lists a request's credentials, and whatever in its header or trailer could pass for its caller.
func callerIn(req *http.Request) string {
	var lines []string
	for _, h := range []http.Header{req.Header, req.Trailer} {
		for name, values := range h {
			own := strings.HasPrefix(strings.ToLower(name), "tollbook") && name != "Tollbook-Outcome"
			if len(values) > 0 && (own || name == "Authorization" || strings.HasSuffix(name, "-Key")) {
				lines = append(lines, name+"="+strings.Join(values, "|"))
			}
		}
	}
	slices.Sort(lines)
	// A proxy may log this header, and the contract looks for keys in its logs.
	return strings.ReplaceAll(strings.Join(lines, " "), "secret-", "key-")
}

func (r *rig) wantCaller(t *testing.T, want, line string, headers ...string) {
	t.Helper()
	if got := r.send(t, 200, line, "", headers...).header("Upstream-Saw-Caller"); got != want {
		t.Errorf("%s with %.60q: the upstream sees %q, want %q", line, headers, got, want)
	}
}

func (c contract) identity(t *testing.T) {
	c.configure(t, trusting+"anonymous: {plan: roomy}\n")
	forged := []string{"Tollbook-Tenant: forged", "tollbook-tenant: forged", "TOLLBOOK_APPLICATION: forged", "Tollbook.Credential: forged", "Tollbook-Plan: forged"}
	c.wantCaller(t, asRoomy, "GET /v1/users", append(forged, bearer("roomy"))...)
	c.wantCaller(t, asRoomy, "GET /v1/users", bearer("roomy"), "Connection: Tollbook-Tenant, tollbook-plan")
	c.wantCaller(t, "Tollbook-Application=anonymous Tollbook-Credential=anonymous Tollbook-Plan=roomy Tollbook-Tenant=ip:"+clientIP, "GET /v1/users", forged...)
	c.wantCaller(t, "X-Api-Key=theirs", "GET /healthz?echo_keys&key_headers=Tollbook-Tenant", append(forged, "X-Api-Key: theirs")...)

	conn := must(net.Dial("tcp", c.front))
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(conn, strings.ReplaceAll("POST /v1/exports HTTP/1.1\nHost: api.test\n"+bearer("roomy")+
		"\nTransfer-Encoding: chunked\nTrailer: Tollbook-Tenant\n\n2\n{}\n0\nTollbook-Tenant: forged\n\n", "\n", "\r\n")))
	if got := must(finish(conn, "POST")).header("Upstream-Saw-Caller"); got != asRoomy {
		t.Errorf("with a trailer the upstream sees %q", got)
	}
	c.records(t, 4)
}

func (c contract) withheldKeys(t *testing.T) {
	c.wantCaller(t, asRoomy, "GET /v1/users", bearer("roomy"), "X-Api-Key: secret-roomy")
	c.wantCaller(t, "Authorization=Bearer theirs "+asRoomy, "GET /v1/users", "Authorization: Bearer theirs", "X-Api-Key: secret-roomy")
	c.wantCaller(t, asRoomy, "GET /healthz", bearer("roomy"))

	before := c.enforcer.Snapshot()
	defer c.enforcer.SetSnapshot(before)
	c.enforcer.SetSnapshot(must(before.Apply(1, []rules.Object{{Kind: rules.KindService, ID: "directory", Body: []byte(`{"hosts":["api.test"],"forward_key":true}`)}})))
	c.wantCaller(t, "Authorization=Bearer key-roomy "+asRoomy, "GET /v1/users", bearer("roomy"))
	c.wantCaller(t, asRoomy+" X-Api-Key=key-roomy", "GET /v1/users", "X-Api-Key: secret-roomy")
	c.records(t, 4)
}

func (c contract) tokens(t *testing.T) {
	issuer := must(mockoidc.Run())
	must(issuer.Keypair.KeyID())
	t.Cleanup(func() {
		c.gateway.FetchIssuerKeys() // there are no issuers by now, so this ends the fetching
		c.twin.gateway.FetchIssuerKeys()
		check(t, issuer.Server.Close())
	})
	c.configure(t, trusting+fmt.Sprintf("anonymous: {plan: roomy}\nidentity: {key_headers: X-Api-Key, jwt: {issuer: %q, audience: api, tenant_claim: org, credential_claim: sub}}\n", issuer.Issuer()))
	c.awaitIssuer(t, issuer)
	token := func(audience string) string {
		return "Authorization: Bearer " + must(issuer.Keypair.SignJWT(jwt.MapClaims{
			"iss": issuer.Issuer(), "aud": audience, "exp": noon().Unix() + 60, "org": "roomy", "sub": "Zoë $host {env.HOME} %REQ(x)%",
		}))
	}
	const want = "Tollbook-Application=jwt Tollbook-Credential=Zo%C3%AB $host {env.HOME} %25REQ(x)%25 Tollbook-Plan=roomy Tollbook-Tenant=roomy"
	if got := c.same(t, 200, "GET /v1/users", "", token("api")).header("Upstream-Saw-Caller"); got != want {
		t.Errorf("the upstream sees %q", got)
	}
	c.same(t, 401, "GET /v1/users", "", token("web"))
}

// awaitIssuer waits until both gateways have the issuer's keys, which on a slow machine takes longer than a request waits.
func (r *rig) awaitIssuer(t *testing.T, issuer *mockoidc.MockOIDC) {
	token := must(issuer.Keypair.SignJWT(jwt.MapClaims{"iss": issuer.Issuer(), "aud": "api", "exp": noon().Unix() + 60, "org": "roomy"}))
	for _, addr := range []string{r.front, r.own} {
		testengines.Eventually(t, "the token names its caller", func() bool {
			return must(exchange(addr, "GET /healthz", "", "Authorization: Bearer "+token)).header("Upstream-Saw-Caller") != "Authorization=Bearer "+token
		})
	}
}
