//go:build linux

package deploy_test

import (
	"encoding/json"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dunglas/httpsfv"

	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

var limitHeaders = []string{"RateLimit-Policy", "RateLimit", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"}

// contract is what holds behind every proxy, with the little in which they differ.
type contract struct {
	*rig
	refusalsOnly     bool // it cannot add headers to an allowed response
	resolvesDots     bool // it cleans the path before it asks
	passesAllHeaders bool
	logsAnyHeader    bool // meters need no edit of its snippet
	logsTrailers     bool
	seesBrokenBody   bool // its log tells an upstream that broke off from one that finished
	whenDown         int
}

// run leaves the spool full and tollbook down.
func (c contract) run(t *testing.T) {
	t.Run("a limit refuses as it does in the proxy", c.limit)
	t.Run("an empty balance gets the proxy's 402", c.emptyBalance)
	t.Run("a bad key gets the proxy's 401", c.unauthorized)
	t.Run("each request makes one record", c.oneRecord)
	t.Run("an exempt route has no record and no limits", c.exempt)
	t.Run("odd names stay text in structured fields", c.oddNames)
	t.Run("the longest names get through", c.longNames)
	t.Run("forged headers change nothing", c.forgedHeaders)
	t.Run("only tollbook says who is calling", c.identity)
	t.Run("the upstream gets no key unless it is to", c.withheldKeys)
	t.Run("a JWT names the caller", c.tokens)
	t.Run("no spelling escapes its route", c.spellings)
	t.Run("a request is billed by its status", c.statuses)
	t.Run("meters are billed and limited", c.meters)
	t.Run("a meter that it cannot log is refused", c.unloggedMeters)
	t.Run("a slot is held until the outcome", c.slots)
	t.Run("a client that hangs up is billed", c.hangUp)
	t.Run("no client settles a request", c.forgedOutcomes)
	t.Run("no client keeps its outcome away", c.hiddenOutcomes)
	t.Run("keys are read from the key headers", c.keyHeaders)
	t.Run("another service's host makes no route cheaper", c.otherHost)
	t.Run("a web page gets its preflights answered and reads refusals", c.pages)
	t.Run("an untrusted proxy is refused", c.untrusted)
	t.Run("a full spool is 503", c.fullSpool)
	t.Run("it fails closed", c.down)
	for _, path := range must(filepath.Glob(filepath.Join(c.dir, "*.log"))) {
		if log := c.log(filepath.Base(path)); strings.Contains(log, "secret-") {
			t.Errorf("a key is in %s:\n%s", path, log)
		}
	}
}

func (c contract) emptyBalance(t *testing.T) {
	a := c.same(t, 402, "GET /v1/users", "", bearer("prepaid"))
	if !strings.Contains(a.body, `"scope":"balance"`) || !strings.Contains(a.body, `"needed":"0.40","remaining":"0.00","currency":"USD"`) {
		t.Errorf("the body is %s", a.body)
	}
}

// same sends a request through both proxies, and checks that a client cannot tell them apart.
func (c contract) same(t *testing.T, status int, line, body string, headers ...string) answer {
	t.Helper()
	got, want := c.send(t, status, line, body, headers...), must(exchange(c.own, line, body, headers...))
	id, compared := got.header("X-Request-Id"), []string{"Retry-After", "WWW-Authenticate", "Cache-Control"}
	switch {
	case status != http.StatusOK:
		compared = slices.Concat(compared, limitHeaders, []string{"Content-Type"})
	case c.refusalsOnly:
		if id = got.header("Upstream-Saw"); got.header("Upstream-Saw-Limit") != want.header("RateLimit") {
			t.Errorf("%s: the upstream saw RateLimit %s, want %s", line, got.header("Upstream-Saw-Limit"), want.header("RateLimit"))
		}
	default:
		if compared = slices.Concat(compared, limitHeaders); got.header("Upstream-Saw") != id {
			t.Errorf("%s: the upstream saw the id %s, and the client %s", line, got.header("Upstream-Saw"), id)
		}
	}
	for _, name := range compared {
		if !slices.Equal(got.Header.Values(name), want.Header.Values(name)) {
			t.Errorf("%s: %s is %q, want %q", line, name, got.Header.Values(name), want.Header.Values(name))
		}
	}
	if wantBody := strings.ReplaceAll(want.body, want.header("X-Request-Id"), id); got.body != wantBody || want.StatusCode != status {
		t.Errorf("%s: the body is %.500q, and the proxy's %d has %.500q", line, got.body, want.StatusCode, wantBody)
	}
	r, twin := c.records(t, 1)[0], c.twin.records(t, 1)[0]
	if r.RequestID != id || r.Status != 0 || r.Bytes != 0 || r.Billable() || r.AwaitsOutcome != (status == http.StatusOK) {
		t.Errorf("%s: the record of %s is %+v", line, id, r)
	}
	if r.AwaitsOutcome {
		c.wantOutcome(t, r, twin)
	}
	twin.AwaitsOutcome, twin.Unbilled = r.AwaitsOutcome, r.AwaitsOutcome
	twin.Stream, twin.Seq, twin.RequestID, twin.Status, twin.Bytes = r.Stream, r.Seq, r.RequestID, 0, 0
	if a, b := must(json.Marshal(r)), must(json.Marshal(twin)); string(a) != string(b) {
		t.Errorf("%s: the record is\n%s, and the proxy's\n%s", line, a, b)
	}
	return got
}

// wantProblem checks a refusal that tollbook's own proxy never makes, and that it left no record.
func (c contract) wantProblem(t *testing.T, a answer, mention string) {
	t.Helper()
	var p struct {
		Status int
		Detail string
	}
	err := json.Unmarshal([]byte(a.body), &p)
	if err != nil || p.Status != a.StatusCode || !strings.Contains(p.Detail, mention) || a.header("Content-Type") != "application/problem+json" {
		t.Errorf("want a problem that mentions %q, got %s %s (%v)", mention, a.header("Content-Type"), a.body, err)
	}
	c.records(t, 0)
}

func (c contract) limit(t *testing.T) {
	c.same(t, 200, "GET /v1/users", "", bearer("tight"))
	c.same(t, 200, "GET /v1/users", "", "X-Api-Key: secret-tight", "Authorization: Basic dXBzdHJlYW0=")
	a := c.same(t, 429, "GET /v1/users", "", bearer("tight"))
	if a.header("Retry-After") != "30" || !strings.Contains(a.body, `"violated-policies":["credential"]`) {
		t.Errorf("Retry-After is %s, and the body %s", a.header("Retry-After"), a.body)
	}
	c.same(t, 429, "POST /page.html", "a body", bearer("tight"))
	c.same(t, 429, "HEAD /v1/users", "", bearer("tight"))
}

func (c contract) unauthorized(t *testing.T) {
	c.same(t, 401, "GET /v1/users", "")
	c.same(t, 401, "GET /v1/users", "", bearer("nobody"))
	c.same(t, 401, "GET /v1/users", "", "X-Api-Key: caf\xe9")
}

func (c contract) oneRecord(t *testing.T) {
	c.same(t, 200, "POST /v1/exports", strings.Repeat("x", 200_000), bearer("roomy"))
	c.same(t, 200, "GET /v1/users?next=/healthz&up=/../&path=/nginx&q=%zz", "", bearer("roomy"))
}

func (c contract) exempt(t *testing.T) {
	a := c.send(t, 200, "GET /healthz", "", `RateLimit: "mine";r=1`)
	for _, name := range limitHeaders {
		if values := a.Header.Values(name); len(values) > 0 {
			t.Errorf("%s is %q", name, values)
		}
	}
	c.send(t, 200, "GET /about", "", "Host: other.test:8000") // where every route is exempt
	c.records(t, 0)
}

func (c contract) otherHost(t *testing.T) {
	c.same(t, 401, "GET /v1/users", "", "Host: other.test")
}

func (c contract) keyHeaders(t *testing.T) {
	c.configure(t, trusting+"identity: {key_headers: [X-Api-Key]}\nanonymous: {plan: roomy}\n")
	c.send(t, 200, "GET /v1/users", "", "Authorization: Bearer for-the-upstream")
	c.records(t, 1)
	c.same(t, 401, "GET /v1/users", "", "X-Api-Key: wrong")

	c.configure(t, trusting+"identity: {key_headers: [X-Customer-Key]}\nanonymous: {plan: roomy}\n")
	if c.passesAllHeaders {
		c.customerKey(t)
	} else {
		c.wantProblem(t, c.send(t, 500, "GET /v1/users", "", "X-Customer-Key: secret-roomy"), "X-Customer-Key")
	}
}

// customerKey needs a proxy that passes on X-Customer-Key.
func (r *rig) customerKey(t *testing.T) {
	r.configure(t, trusting+"identity: {key_headers: [X-Customer-Key]}\nanonymous: {plan: roomy}\n")
	r.wantCaller(t, asRoomy, "GET /v1/users", "X-Customer-Key: secret-roomy")
	r.send(t, 200, "GET /v1/users", "")
	if got := r.records(t, 2); got[0].Tenant != "roomy" || got[1].Tenant != "ip:"+clientIP {
		t.Errorf("the records are %+v", got)
	}
}

func (c contract) oddNames(t *testing.T) {
	answers := []answer{c.same(t, 200, "GET /", "", bearer("odd")), c.same(t, 429, "GET /", "", bearer("odd"))}
	if c.refusalsOnly {
		answers = answers[1:]
	}
	for _, a := range answers {
		for header, keys := range map[string][]string{"RateLimit-Policy": {"q", "w"}, "RateLimit": {"r", "t"}} {
			list, err := httpsfv.UnmarshalList(a.Header.Values(header))
			check(t, err)
			var names []string
			for _, member := range list {
				item := member.(httpsfv.Item)
				names = append(names, item.Value.(string))
				for _, key := range keys {
					value, _ := item.Params.Get(key)
					if _, integer := value.(int64); !integer {
						t.Errorf("%s: %s has no integer %s", header, item.Value, key)
					}
				}
			}
			if want := []string{`say "hi", \n; r=9`, `$host {env.HOME} %REQ(x)% <b>`}; !slices.Equal(names, want) {
				t.Errorf("%s names %q, want %q", header, names, want)
			}
		}
	}
}

func (c contract) longNames(t *testing.T) {
	c.send(t, 200, "GET /", "", bearer("wordy"))
	a := c.send(t, 429, "GET /", "", bearer("wordy"))
	if c.records(t, 2); a.header("X-RateLimit-Remaining") != "0" || !json.Valid([]byte(a.body)) || !strings.Contains(a.body, `"violated-policies":["`) {
		t.Errorf("X-RateLimit-Remaining is %q, and the body %.500s", a.header("X-RateLimit-Remaining"), a.body)
	}
}

func (c contract) forgedHeaders(t *testing.T) {
	c.configure(t, trusting+"identity: {tenant_header: X-Customer, default_plan: roomy}\nanonymous: {plan: roomy}\n")
	forged := []string{
		"X-Forwarded-For: 198.18.7.1", "X-Real-Ip: 198.18.7.1", "Forwarded: for=198.18.7.1", "X-Envoy-External-Address: 198.18.7.1",
		"X-Forwarded-Uri: /healthz", "X-Original-Uri: /healthz", "X-Original-Url: /healthz", "X-Envoy-Original-Path: /healthz",
		"X-Forwarded-Method: GET", "X-Original-Method: GET", "X-Forwarded-Host: other.test", "X-Forwarded-Prefix: /healthz",
		"X-Customer: tight", "X-Request-Id: again", "X-Nginx-Request-Id: again",
	}
	// Connection asks a proxy to drop the headers that it names.
	dropping := append(slices.Clone(forged), "Connection: X-Forwarded-Uri, X-Forwarded-Method")
	for _, headers := range [][]string{forged, forged, dropping} {
		a := c.send(t, 200, "POST /v1/exports?X-Forwarded-Uri=/healthz", "", headers...)
		r := c.records(t, 1)[0]
		if r.Tenant != "ip:"+clientIP || r.Service != "directory" || r.API != "POST /v1/exports" || a.header("Upstream-Saw") != r.RequestID {
			t.Errorf("the upstream saw the id %s, and the record is %+v", a.header("Upstream-Saw"), r)
		}
	}
	c.send(t, 400, "GET x:http://api.test/", "", forged...)
	c.records(t, 0)
}

func (c contract) spellings(t *testing.T) {
	lines := []string{"GET /v1//users", "GET /v1/./users", "GET /v1/%75sers", "HEAD /v1/users", "GET http://api.test/v1/users",
		"GET /v1%2Fusers", "GET /V1/Users", "GET /v1/users;x=1", "GET /v1/users.csv"}
	for _, line := range []string{"GET /healthz/../v1/users", "GET /healthz/%2e%2e/v1/users"} {
		if c.resolvesDots {
			lines = append(lines, line)
		} else {
			c.wantProblem(t, c.send(t, 400, line, "", bearer("roomy")), ".. segment")
		}
	}
	for _, line := range lines {
		c.send(t, 200, line, "", bearer("roomy"))
	}
	for i, r := range c.records(t, len(lines)) {
		if r.API != "GET /v1/users" {
			t.Errorf("%s was recorded as %s", lines[i], r.API)
		}
	}
}

func (c contract) untrusted(t *testing.T) {
	c.configure(t, "trusted_proxies: [10.0.0.0/8]\n")
	c.wantProblem(t, c.send(t, 403, "GET /v1/users", "", bearer("roomy")), "trusted_proxies")
}

func (c contract) fullSpool(t *testing.T) {
	testengines.Eventually(t, "every outcome has come", func() bool { return c.gateway.OutcomeCounts().Awaited == 0 })
	for c.producer.Admit() {
		_ = c.producer.Append(&schemas.Record{Verdict: schemas.Allow, API: strings.Repeat("x", 1000)}, noon()) // the last may not fit
	}
	c.read = c.producer.Status().Written.Seq
	a := c.send(t, 503, "GET /v1/users", "", bearer("roomy"))
	if c.wantProblem(t, a, "cannot record"); a.header("Retry-After") != "5" {
		t.Errorf("Retry-After is %q", a.header("Retry-After"))
	}
	c.send(t, 200, "GET /healthz", "")
}

func (c contract) down(t *testing.T) {
	c.stop()
	if a := c.send(t, c.whenDown, "GET /v1/users", "", bearer("roomy"), "X-Api-Key: secret-roomy", "X-Customer-Key: secret-roomy"); a.Header["Upstream-Saw"] != nil {
		t.Error("the upstream was reached")
	}
}
