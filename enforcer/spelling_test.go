package enforcer_test

import (
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/schemas"
)

func openSnapshot(t *testing.T, plan, services string) *rules.Snapshot {
	t.Helper()
	cfg, _, err := config.Parse("test", []byte("anonymous: {plan: p}\nplans: {p: "+plan+"}\nservices: "+services))
	if err != nil {
		t.Fatal(err)
	}
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		t.Fatal(err)
	}
	return snapshot
}

const spelledRoutes = `
  api:
    routes:
      - {api: GET /v1/exports, cost: 10}
      - {api: GET /v1/exports.json, cost: 2}
      - {api: /v1/exports.xml, cost: 2}
      - {api: "GET /v1/users/{id}", cost: 3}
      - {api: GET /v1/users/me, cost: 1}
      - {api: GET /v1/users/all, cost: 20}
      - {api: "GET /v1/users/{id}/Report", cost: 7}
      - {api: "GET /v1/users/{id}/report.txt", cost: 4}
      - {api: GET /v1/status}
      - {api: GET /v1/free, cost: 0}
      - {api: GET /v1/chat, cost: 0, meters: {tokens: {}}}
      - {api: /files/, cost: 5}
      - {api: GET /healthz, exempt: true}
      - {api: /public/, exempt: true}
      - {api: /public/report, cost: 6}`

func TestNoSpellingMakesARouteCheaper(t *testing.T) {
	snapshot := openSnapshot(t, "{}", spelledRoutes)
	for want, paths := range map[string][]string{
		"GET /v1/exports": {
			"/V1/Exports", "/v1/exports;x=1", "/v1/exports.csv", "/V1;a/EXPORTS.tar.gz;b=c.d?e", "/v1/exports.csv/", "/v1/exports.",
			"/v1/exports/;x", "/v1/%45xports%2Ecsv", "/V1%2Fexports", "/v1/exports%3Bx", "/v1/export%C5%BF", "//V1/./exports",
			"/public/..;/v1/exports", "/files/..;x/V1/exports.csv", "http://api.test/V1/exports", "/v1/exports." + strings.Repeat("x", 2000),
		},
		"/v1/exports.xml":               {"/v1/exports.xml"},
		"GET /v1/exports.json":          {"/v1/exports.json", "/V1/exports.json"},
		"GET /v1/users/{id}":            {"/v1/users/Ann.Lee", "/v1/users/a@b.example;v=1", "/v1/users/ME", "/v1/users/me.too", "/V1/Users/7.json"},
		"GET /v1/users/me":              {"/v1/users/me", "/V1/users/me"},
		"GET /v1/users/all":             {"/v1/users/ALL", "/v1/users/all.csv"},
		"GET /v1/users/{id}/Report":     {"/v1/users/A.b/Report", "/v1/users/7/report", "/v1/users/7/report.csv"},
		"GET /v1/users/{id}/report.txt": {"/v1/users/A.b/report.txt"},
		"GET /v1/status":                {"/v1/Status"},
		"GET /v1/chat":                  {"/v1/CHAT"},
		"/files/":                       {"/FILES/a.txt", "/files;x/a", "/Files"},
		"/public/report":                {"/public/Report", "/public/report.pdf"},
		"/public/":                      {"/public/Logo.png;v=2"},
		"/":                             {"/v1/FREE", "/HEALTHZ", "/healthz.json", "/healthz;x", "/Public/a", "/public/..;/secret", "/v1.x/exports", "/v1/exportsx"},
	} {
		for _, path := range paths {
			for _, method := range []string{"GET", "HEAD"} {
				if got := snapshot.Route("", method, path); got.API != want || got.Exempt != (want == "/public/") {
					t.Errorf("%s %.60s has the route %s (exempt: %v), want %s", method, path, got.API, got.Exempt, want)
				}
			}
		}
	}
}

func TestARouteThatAnotherServiceNamesKeepsItsSpelling(t *testing.T) {
	snapshot := openSnapshot(t, "{}", `{a: {routes: [{api: /report, cost: 10}]}, b: {routes: [{api: /report.css}]}}`)
	for path, want := range map[string]string{"/report.css": "b", "/report.csv": "a"} {
		if got := snapshot.Route("", "GET", path).Service; got != want {
			t.Errorf("%s goes to %s, want %s", path, got, want)
		}
	}
}

func TestOtherSpellingsAreDecidedWithoutAllocating(t *testing.T) {
	e, now := enforcer.New(openSnapshot(t, "{}", spelledRoutes), enforcer.Options{}), time.Now()
	var d enforcer.Decision
	for _, path := range []string{"/v1/exports", "/v1/users/7", "/v1/users/Ann.Lee", "/V1/Exports.csv;x=1"} {
		req := enforcer.Request{Method: "GET", Path: path}
		if n := testing.AllocsPerRun(100, func() { e.Decide(&req, now, &d) }); n != 0 {
			t.Errorf("%s takes %v allocations", path, n)
		}
	}
}

func TestAHostDoesNotBuyAnotherServicesRouteOnTheSameUpstream(t *testing.T) {
	snapshot := openSnapshot(t, "{}", `
  api: {hosts: [api.test], upstream: "http://one.test", routes: [{api: /v1/exports, cost: 10}, {api: /, cost: 2}]}
  site: {hosts: [www.test], upstream: "http://one.test/", routes: [{api: /, exempt: true}]}
  sandbox: {hosts: [sandbox.test], upstream: "http://one.test", routes: [{api: /v1/exports, cost: 0}]}
  apart: {hosts: [apart.test], upstream: "http://two.test"}
  rest: {routes: [{api: /v1/}]}`)
	for _, c := range []struct{ defaultUpstream, host, path, service string }{
		{"", "www.test", "/v1/exports", "api"},
		{"", "www.test", "/V1/exports.csv", "api"},
		{"", "www.test", "/about", "site"},
		{"", "sandbox.test", "/v1/exports", "sandbox"},
		{"", "apart.test", "/v1/exports", "apart"},
		{"", "any.test", "/v1/exports", "rest"},
		{"http://one.test", "any.test", "/v1/exports", "api"},
	} {
		if got := snapshot.RouteBehind(c.defaultUpstream, c.host, "GET", c.path).Service; got != c.service {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAnUpstreamsRefusalIsBilledOnlyIfThePlanListsIt(t *testing.T) {
	for plan, billed := range map[string]map[int]bool{
		"{}":                     {200: true, 400: true, 404: true, 401: false, 403: false, 429: false, 500: false},
		"{billable: [2xx, 403]}": {200: true, 404: false, 401: false, 403: true, 429: false},
		"{billable: [2xx, 4xx]}": {200: true, 404: true, 401: true, 403: true, 429: true},
	} {
		var d enforcer.Decision
		enforcer.New(openSnapshot(t, plan, "{}"), enforcer.Options{}).Decide(&enforcer.Request{Method: "GET", Path: "/"}, time.Now(), &d)
		for status, want := range billed {
			var r schemas.Record
			if d.Fill(&r, status); r.Billable() != want {
				t.Errorf("on the plan %s, %d is billable: %v", plan, status, r.Billable())
			}
		}
	}
}
