//go:build linux

package deploy_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

const (
	app        = "https://app.example.org"
	fromApp    = "Origin: " + app
	asksToPost = "Access-Control-Request-Method: POST"
	// openToAll makes the upstream allow every page.
	openToAll = "/v1/users?Access-Control-Allow-Origin=*"
)

func wantReadableBy(t *testing.T, a answer, origin string) {
	t.Helper()
	if got := a.header("Access-Control-Allow-Origin"); got != origin || origin != "" && !strings.Contains(a.header("Access-Control-Expose-Headers"), "Retry-After") {
		t.Errorf("a %d is to be readable by %q, and has %v", a.StatusCode, origin, a.Header)
	}
}

func (r *rig) wantPreflightAllowed(t *testing.T) {
	t.Helper()
	a, err := exchange(r.front, "OPTIONS /v1/exports", "", fromApp, asksToPost, "Access-Control-Request-Headers: authorization")
	check(t, err)
	if a.StatusCode/100 != 2 || a.header("Access-Control-Allow-Origin") != app || a.Header["Upstream-Saw"] != nil || a.body != "" ||
		!strings.Contains(a.header("Access-Control-Allow-Methods"), "POST") || !strings.Contains(strings.ToLower(a.header("Access-Control-Allow-Headers")), "authorization") {
		t.Errorf("the preflight got %d, %v, %q", a.StatusCode, a.Header, a.body)
	}
	r.records(t, 0)
}

func (c contract) pages(t *testing.T) {
	if c.refusalsOnly {
		t.Skip("it does CORS itself")
	}
	// With no cors and no upstream to ask, a preflight is not let through.
	c.send(t, 401, "OPTIONS /v1/exports", "", fromApp, asksToPost)
	wantReadableBy(t, c.send(t, 200, "GET "+openToAll, "", fromApp, bearer("roomy")), "*")
	wantReadableBy(t, c.send(t, 402, "GET /v1/users", "", fromApp, bearer("prepaid")), app)
	c.records(t, 3)

	must(c.gateway.Proxy(gateway.ProxyOptions{Upstream: c.behind}))
	c.wantPreflightAllowed(t)

	cfg, _, err := config.Parse("test", []byte(trusting+strings.Replace(plansAndRoutes, "hosts: [api.test]", "hosts: [api.test]\n    cors: {origins: "+app+"}", 1)))
	c.enforcer.SetSnapshot(must(rules.Compile(1, must(cfg, err))))
	defer c.enforcer.SetSnapshot(compile(trusting))
	c.wantPreflightAllowed(t)
	allowed := c.send(t, 200, "GET "+openToAll, "", fromApp, bearer("roomy"))
	if wantReadableBy(t, allowed, app); allowed.header("Vary") != "Origin" {
		t.Errorf("Vary is %q", allowed.header("Vary"))
	}
	wantReadableBy(t, c.send(t, 200, "GET "+openToAll, "", "Origin: https://other.test", bearer("roomy")), "")
	wantReadableBy(t, c.send(t, 401, "GET /v1/users", "", fromApp), app)
	c.records(t, 3)
}

func TestTraefikServesPagesAsItsCommentSays(t *testing.T) {
	r := startTraefik(t, edited(strings.NewReplacer("middlewares: [", "middlewares: [pages, ").Replace))
	r.wantPreflightAllowed(t)
	wantReadableBy(t, r.send(t, 200, "GET "+openToAll, "", fromApp, bearer("roomy")), app)
	wantReadableBy(t, r.send(t, 402, "GET /v1/users", "", fromApp, bearer("prepaid")), app)
}
