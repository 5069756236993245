package gateway_test

import (
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/schemas"
)

func TestAnAllowedRequestHasItsHeadersAndItsRecord(t *testing.T) {
	text := keyed(`credential: {rate: 50, per: 1s}, application: {rate: 30, per: 1h}, tenant: {name: 'a "b" \', ceiling: 1000, per: day}`) + `
services: {directory: {routes: [{api: "GET /v1/users/{id}", cost: 10}]}}
rules: {trial: {scope: {tenant: contoso}, limit: {rate: 1, per: 1h, burst: 10}}}`
	r := newRig(t, text).wrap(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Seen-Id", req.Header.Get("X-Request-Id"))
		w.Header().Set("RateLimit", "its own")
		w.Header().Set("X-RateLimit-Limit", "its own")
		hello(w, req)
	})
	first := r.raw("GET", "/v1/users/7?token=private", "X-Api-Key: secret", "X-Request-Id: forged")
	a := r.raw("GET", "/v1/users/7", "authorization: bearer  secret")
	id := a.Header.Get("X-Request-Id")
	r.want(a, 200, "Seen-Id: "+id, "Retry-After: ",
		`RateLimit-Policy: "credential";q=50;w=1, "application";q=30;w=3600, "a \"b\" \\";q=1000;w=86400`,
		`RateLimit: "credential";r=30;t=1, "application";r=10;t=120, "a \"b\" \\";r=980;t=43200`,
		"X-RateLimit-Limit: 30", "X-RateLimit-Remaining: 10", "X-RateLimit-Reset: 120")
	if seen := first.Header.Get("Seen-Id"); seen == "forged" || seen == id || seen[:12] != id[:12] {
		t.Errorf("the ids are %s and %s", seen, id)
	}
	want := schemas.Record{
		Tenant: "contoso", Application: "web", Credential: "web-1", Plan: "team", Tier: schemas.Paid,
		Service: "directory", API: "GET /v1/users/{id}", Verdict: schemas.Allow, Shadow: []string{"trial"},
		Units: 10, Status: 200, Bytes: 5, RequestID: id,
	}
	if got := r.all(); len(got) != 2 || !reflect.DeepEqual(got[1], want) {
		t.Errorf("got\n%+v\nwant\n%+v", got, want)
	}
}

func TestAPeriodIsStatedInWholeSeconds(t *testing.T) {
	r := newRig(t, keyed("credential: {rate: 5, per: 100ms}, application: {rate: 3, per: 1500ms}, tenant: {rate: 999999999999999, per: 1ms}")).wrap(hello)
	r.want(r.get("/"), 200, `RateLimit-Policy: "credential";q=50;w=1, "application";q=4;w=2, "tenant";q=999999999999999;w=1`)
}

func TestARequestThatCanNeverFitIsToldSo(t *testing.T) {
	r := newRig(t, keyed("credential: {rate: 5, per: 1s}")+"services: {s: {routes: {api: /, cost: 6}}}").wrap(hello)
	if p := r.wantProblem(r.get("/"), 429); !strings.Contains(p.Detail, "waiting will not help") {
		t.Error(p.Detail)
	}
}

func TestRetryAfterIsTheLongestWait(t *testing.T) {
	r := newRig(t, keyed("credential: {rate: 1, per: 1s}, application: {rate: 1, per: 40s}")).proxy(hello)
	r.want(r.get("/"), 200)
	r.advance(250 * time.Millisecond)
	a := r.get("/")
	p := r.wantProblem(a, 429, "Retry-After: 40", `RateLimit: "credential";r=0;t=1, "application";r=0;t=40`, "X-RateLimit-Reset: 40")
	if p.Type != "https://iana.org/assignments/http-problem-types#quota-exceeded" || p.Scope != "application" ||
		p.RetryAfterMS != 39750 || !slices.Equal(p.Violated, []string{"credential", "application"}) {
		t.Errorf("the problem is %s", a.body)
	}
	got := r.all()[1]
	if got.Verdict != schemas.Deny || got.Scope != schemas.ScopeApplication || got.Policy != "application" ||
		got.Status != 429 || got.RetryAfterMS != 39750 || got.Bytes != uint64(len(a.body)) {
		t.Errorf("the record is %+v", got)
	}
	r.advance(39 * time.Second)
	r.want(r.get("/"), 429, "Retry-After: 1")
	r.advance(time.Second)
	r.want(r.get("/"), 200)
}

const usersOnce = `
anonymous: {plan: free}
plans: {free: , office: }
tenants: {contoso: {plan: office, applications: {web: {credentials: {office: {cidr: 198.18.7.0/24}}}}}}
services: {directory: {routes: [{api: GET /v1/users}, {api: GET /healthz, exempt: true}, {api: /}]}}
rules: {users: {scope: {api: GET /v1/users, tenant: "*"}, limit: {rate: 1, per: 1h}, mode: ENFORCE}}
`

func TestNoSpellingEscapesARouteOrChangesTheCaller(t *testing.T) {
	r := newRig(t, usersOnce).proxy(hello)
	r.want(r.raw("GET", "/v1/users"), 200)
	for _, target := range []string{
		"/v1//users", "//v1/users", "/v1/./users", "/v1/%75sers", "/v1/users?x=1", "/healthz/../v1/users",
		"/healthz/%2e%2e/v1/users", "http://other.test/v1/users",
	} {
		if a := r.raw("GET", target); a.StatusCode != 429 {
			t.Errorf("%s: status %d", target, a.StatusCode)
		}
	}
	r.want(r.raw("HEAD", "/v1/users"), 429)
	for _, forged := range []string{"X-Forwarded-For: 198.18.7.1", "X-Real-Ip: 198.18.7.1", "Forwarded: for=198.18.7.1", "X-Tenant: contoso"} {
		r.want(r.raw("GET", "/v1/users", forged), 429)
	}
	for _, record := range r.all() {
		if record.Tenant != "ip:127.0.0.1" || record.API != "GET /v1/users" {
			t.Errorf("recorded as %+v", record)
		}
	}
}

func TestTheUpstreamGetsThePathThatWasDecided(t *testing.T) {
	r := newRig(t, usersOnce).proxy(func(w http.ResponseWriter, req *http.Request) { w.Header().Set("Seen", req.RequestURI) })
	for target, want := range map[string]string{
		"/v1/users/../../healthz":     "/healthz",
		"/fetch/https://a.test/":      "/fetch/https://a.test/",
		"/v1/users/%2E%2e/../healthz": "/healthz",
		"/a//b%2Fc/./?q=1;r=%zz":      "/a/b%2Fc/?q=1;r=%zz",
		"/../../x":                    "/x",
		"/.well-known/%61..b":         "/.well-known/%61..b",
	} {
		r.want(r.raw("GET", target), 200, "Seen: "+want)
	}
}

func TestATargetWithNoPathReachesNoUpstream(t *testing.T) {
	r := newRig(t, usersOnce).proxy(func(_ http.ResponseWriter, req *http.Request) { t.Errorf("the upstream got %s", req.RequestURI) })
	for _, target := range []string{"x:http://api.test/v1/users", "http:v1/users"} {
		r.wantProblem(r.raw("GET", target), 400)
	}
	if got := r.all(); len(got) > 0 {
		t.Errorf("recorded %+v", got)
	}
}

func TestAnExemptRouteIsNeitherDecidedNorRecorded(t *testing.T) {
	r := newRig(t, roomy+"services: {s: {routes: [{api: GET /healthz, exempt: true}, {api: /}]}}").proxy(hello)
	r.want(r.raw("GET", "/healthz"), 200, "RateLimit: ")
	r.full.Store(true)
	r.want(r.raw("GET", "/healthz"), 200)
	if got := r.all(); len(got) > 0 {
		t.Errorf("recorded %+v", got)
	}
}

func TestAFullSpoolRefusesBeforeDeciding(t *testing.T) {
	r := newRig(t, keyed("tenant: {ceiling: 1, per: day}")).wrap(hello)
	r.full.Store(true)
	r.wantProblem(r.get("/"), 503, "Retry-After: 5")
	r.full.Store(false)
	r.want(r.get("/"), 200)
	r.onlyRecord(200)
}

func TestUnknownCallersAreRecordedUpToARateAndThenCounted(t *testing.T) {
	r := newRig(t, roomy).wrap(hello)
	r.wantProblem(r.raw("GET", "/"), 401, "WWW-Authenticate: Bearer")
	r.wantProblem(r.raw("GET", "/", "Authorization: Basic c2VjcmV0"), 401, "WWW-Authenticate: Bearer")
	for range 5 {
		r.wantProblem(r.raw("GET", "/", "X-Api-Key: guess"), 401, `WWW-Authenticate: Bearer error="invalid_token"`)
	}
	r.advance(time.Second)
	r.raw("GET", "/")
	records := r.all()
	if len(records) != 4 || r.unknown.Load() != 4 {
		t.Fatalf("%d are recorded and %d counted", len(records), r.unknown.Load())
	}
	if got := records[2]; got.Verdict != schemas.Deny || got.Scope != schemas.ScopeAuth || got.Status != 401 || strings.Contains(fmt.Sprint(got), "guess") {
		t.Errorf("recorded %+v", got)
	}
}

func TestXAPIKeyLeavesAuthorizationToTheUpstream(t *testing.T) {
	r := newRig(t, roomy).proxy(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Seen", req.Header.Get("Authorization"))
	})
	r.want(r.raw("GET", "/", "X-Api-Key: secret", "Authorization: Bearer user-token"), 200, "Seen: Bearer user-token")
}

func TestConcurrentRequestsEachHaveOneRecord(t *testing.T) {
	r := newRig(t, keyed("credential: {rate: 50, per: 1h}")).proxy(hello)
	answers := make([]answer, 200)
	var clients conc.WaitGroup
	for client := range 20 {
		clients.Go(func() {
			for i := range 10 {
				answers[client*10+i] = r.get("/")
			}
		})
	}
	clients.Wait()
	recorded, allowed := map[string]uint64{}, 0
	for _, record := range r.all() {
		recorded[record.RequestID] += record.Status
	}
	for _, a := range answers {
		if got := recorded[a.Header.Get("X-Request-Id")]; got != uint64(a.StatusCode) {
			t.Errorf("status %d is recorded as %d", a.StatusCode, got)
		}
		if a.StatusCode == http.StatusOK {
			allowed++
		}
	}
	if allowed != 50 || len(recorded) != len(answers) {
		t.Errorf("%d allowed, %d recorded", allowed, len(recorded))
	}
}
