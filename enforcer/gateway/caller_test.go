package gateway_test

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

func trusting(network string) string {
	return "trusted_proxies: [" + network + `]
identity: {tenant_header: x-tenant, default_plan: p}
anonymous: {plan: p}
plans: {p: {}}`
}

func TestTheCallerIsTheLastHopThatIsNotTrusted(t *testing.T) {
	snapshot := newEnforcer(trusting(`10.0.0.0/8, "fd00::/8"`)).Snapshot()
	for lines, want := range map[string]string{
		"":                                  "10.0.0.1",
		"198.18.0.9, 198.18.0.1, 10.0.0.2":  "198.18.0.1",
		"198.18.0.9|198.18.0.1,|10.0.0.2":   "198.18.0.1",
		"198.18.0.1:4711":                   "198.18.0.1",
		"::ffff:198.18.0.1,::ffff:10.0.0.2": "198.18.0.1",
		"2001:db8::1, [fd00::1]":            "2001:db8::1",
		"[2001:db8::1]:443,\tfd00::1%eth0":  "2001:db8::1",
		"10.0.0.3, 10.0.0.2":                "10.0.0.3",
		"198.18.0.9, unknown, 10.0.0.2":     "10.0.0.2",
	} {
		h := http.Header{"X-Forwarded-For": strings.Split(lines, "|")}
		if got := gateway.CallerOf(snapshot, netip.MustParseAddr("::ffff:10.0.0.1"), h).Addr.Unmap(); got.String() != want {
			t.Errorf("%q gave %s, want %s", lines, got, want)
		}
	}
}

func TestOnlyATrustedProxyNamesTheCaller(t *testing.T) {
	echo := func(w http.ResponseWriter, req *http.Request) {
		h := req.Header
		_, _ = fmt.Fprint(w, h["X-Tenant"], h["X_tenant"], h["X-Forwarded-For"], h["X_forwarded_for"], h["X-Forwarded-Proto"])
	}
	for _, c := range []struct{ trusted, tenant, upstreamSees string }{
		{"10.0.0.0/8", "ip:127.0.0.1", "[] [] [127.0.0.1] [] [http]"},
		{"127.0.0.1", "contoso", "[contoso] [] [198.18.0.1, 127.0.0.1] [] [https]"},
	} {
		r := newRig(t, trusting(c.trusted)).proxy(echo)
		a := r.raw("GET", "/", "X-Tenant: forged", "X-Tenant: contoso", "X_Tenant: forged", "Connection: X-Tenant",
			"X-Forwarded-For: 198.18.0.1", "X_Forwarded_For: 198.18.0.2", "X-Forwarded-Proto: https")
		if tenant := r.onlyRecord(200).Tenant; tenant != c.tenant || a.body != c.upstreamSees {
			t.Errorf("trusting %s, the tenant is %s and the upstream sees %s", c.trusted, tenant, a.body)
		}
	}
	if a := newRig(t, trusting("10.0.0.0/8")).wrap(echo).raw("GET", "/", "X-Tenant: forged"); strings.Contains(a.body, "forged") {
		t.Errorf("a handler sees %s", a.body)
	}
}

func TestKeysAreReadOnlyFromTheKeyHeaders(t *testing.T) {
	echo := func(w http.ResponseWriter, req *http.Request) { _, _ = fmt.Fprint(w, req.Header.Get("Authorization")) }
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(newRig(t, "identity: {key_headers: [X-Api-Key]}\nanonymous: {plan: team}\n"+roomy), echo)
		if a := r.raw("GET", "/", "Authorization: Bearer theirs"); a.body != "Bearer theirs" {
			t.Errorf("got %d %s", a.StatusCode, a.body)
		}
		r.want(r.raw("GET", "/", "Authorization: Bearer theirs", "X-Api-Key: secret"), 200)
		r.wantProblem(r.raw("GET", "/", "X-Api-Key: wrong"), 401, `WWW-Authenticate: ApiKey header="X-Api-Key"`)
		if records := r.all(); records[0].Tenant != "ip:127.0.0.1" || records[1].Tenant != "contoso" {
			t.Errorf("recorded %+v", records)
		}
	}
	r := newRig(t, "identity: {key_headers: [x-one, x-two]}\n"+roomy).wrap(hello)
	r.want(r.raw("GET", "/", "X-Two: secret"), 200)
	if p := r.wantProblem(r.get("/"), 401); p.Detail != "Send an API key in X-One, or in X-Two." {
		t.Errorf("the client is told: %s", p.Detail)
	}
}

func TestAClientsHostDoesNotMakeARouteCheaper(t *testing.T) {
	const services = "services: {api: {hosts: [costly.test], routes: [{api: /v1/exports, cost: 10}]}, site: {hosts: [api.test]}}"
	for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
		r := serve(newRig(t, roomy+services), hello)
		r.raw("GET", "/v1/exports", "X-Api-Key: secret")
		if record := r.onlyRecord(200); record.Service != "api" || record.Units != 10 {
			t.Errorf("recorded %+v", record)
		}
	}
}
