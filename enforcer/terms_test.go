package enforcer

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/schemas"
)

// compile takes YAML in which KEY stands for applications with the key "k".
func compile(t *testing.T, text string) *rules.Snapshot {
	t.Helper()
	key := fmt.Sprintf("applications: {a: {credentials: {c: {key_sha256: %x}}}}", sha256.Sum256([]byte("k")))
	cfg, _, err := config.Parse("test.yaml", []byte(strings.ReplaceAll(text, "KEY", key)))
	if err != nil {
		t.Fatal(err)
	}
	s, err := rules.Compile(1, cfg)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func configured(t *testing.T, text string) *client {
	t.Helper()
	return &client{Enforcer: New(compile(t, text), Options{}), req: Request{Key: "k", Method: "GET", Path: "/"}}
}

func TestDatesTurnAtLocalMidnight(t *testing.T) {
	c := configured(t, `
plans: {small: {}, large: {tier: paid}}
tenants:
  t: {plan: [{plan: small}, {plan: large, from: 2026-03-15}], timezone: Asia/Tokyo, starts: 2026-03-01, ends: 2026-04-01, KEY}`)
	for _, turn := range []struct{ at, before, after string }{
		{"2026-02-28T15:00:00Z", "small free inactive-tenant", "small free "},
		{"2026-03-14T15:00:00Z", "small free ", "large paid "},
		{"2026-03-31T15:00:00Z", "large paid ", "large paid inactive-tenant"},
	} {
		at, _ := time.Parse(time.RFC3339, turn.at)
		for i, want := range []string{turn.before, turn.after, turn.before} { // and back, as a clock may go
			c.send(2, at.Add(time.Duration(i%2-1)*time.Microsecond), 0)
			equal(t, turn.at, fmt.Sprint(c.d.Plan, " ", c.d.Tier, " ", c.d.Policy), want)
		}
	}
}

func TestOverrideReplacesByNameAndAddsTheRest(t *testing.T) {
	c := configured(t, `
plans: {p: {limits: {credential: {rate: 5, per: 1s}, tenant: [{name: monthly, ceiling: 9, per: month}, {name: kept, rate: 70, per: 1h}]}}}
tenants:
  t: {plan: p, KEY, override: {credential: {rate: 20, per: 1s}, application: {rate: 40, per: 1s}, tenant: {name: deal, ceiling: 90, per: month}}}`)
	equal(t, "allowed", c.send(30, t0, 0), 20)
	var got []string
	for _, l := range c.d.Limits {
		got = append(got, fmt.Sprint(l.Name, " ", l.Remaining))
	}
	equal(t, "limits", got, []string{"credential 0", "application 20", "kept 50", "deal 70"})
}

func TestExemptRoutesMeetNoLimit(t *testing.T) {
	c := configured(t, `
plans: {p: {limits: {tenant: {rate: 1, per: 1h}}}}
tenants: {t: {plan: p, KEY}}
services: {s: {routes: [{api: GET /healthz, exempt: true}]}}`)
	for _, key := range []string{"k", "", "wrong"} {
		c.req.Key, c.req.Path = key, "/healthz"
		equal(t, "allowed with key "+key, c.send(5, t0, 0), 5)
		equal(t, "exempt", c.d.Exempt && c.d.Units == 0 && len(c.d.Limits) == 0, true)
	}
	c.req.Key, c.req.Path = "k", "/admin/../healthz"
	equal(t, "allowed in a disguise", c.send(5, t0, 0), 1)
}

func TestBillableNarrowsWhatIsBilled(t *testing.T) {
	c := configured(t, "plans: {p: {billable: [2xx, 404]}}\ntenants: {t: {plan: p, KEY}}")
	c.send(1, t0, 0)
	for status, want := range map[int]bool{0: true, 200: true, 299: true, 304: false, 403: false, 404: true, 500: false} {
		var r schemas.Record
		c.d.Fill(&r, status)
		equal(t, fmt.Sprint(status), r.Billable(), want)
	}
}

func TestEnforceOffCountsAndRefusesOnlyBadCredentials(t *testing.T) {
	c := newClient(fiveAndHundred, "")
	on := c.Snapshot()
	off, err := on.Apply(2, []rules.Object{{Kind: rules.KindSettings, ID: rules.SettingsID, Body: []byte(`{"enforce_off":true}`)}})
	equal(t, "error", err, nil)
	c.SetSnapshot(off)
	equal(t, "allowed", c.send(120, t0, 0), 120)
	equal(t, "counted", c.Report(t0)[1].Admitted, 120)
	c.req.Key = "wrong"
	equal(t, "a wrong key", c.send(1, t0, 0), 0)
	c.req.Key = "k"
	c.SetSnapshot(on)
	equal(t, "with the ceiling spent meanwhile", c.send(1, t0.Add(time.Hour), 0), 0)
}

func TestCacheEntriesOutliveNeitherKeysNorCounters(t *testing.T) {
	c := &client{Enforcer: New(snapshot(`"tenant":{"rate":2,"per":"1h"}`, ""), Options{MaxKeys: 100})}
	keyed, later := Request{Key: "k"}, t0.Add(time.Hour)
	c.req = keyed
	c.send(2, t0, 0)
	c.Report(t0)
	c.visit(1, later) // takes the place of the key's counter, which is full again
	equal(t, "slots", c.shards[0].places, 1)
	c.req = keyed
	equal(t, "after eviction", c.send(5, later, 0), 2)
	equal(t, "the newcomer's second", c.visit(1, later), 1)

	revoked, err := c.Snapshot().Apply(1, []rules.Object{{
		Kind: rules.KindCredential, ID: "t/a/c", Body: fmt.Appendf(nil, `{"key_sha256":"%x"}`, sha256.Sum256([]byte("new"))),
	}})
	equal(t, "error", err, nil)
	c.SetSnapshot(revoked)
	c.Decide(&keyed, later, &c.d)
	equal(t, "a replaced key", c.d.Policy, PolicyUnknownKey)
}

func TestTenantsThatAProxyNames(t *testing.T) {
	const text = `
trusted_proxies: 10.0.0.0/8
identity: {tenant_header: X-Tenant%s}
plans: {p: {limits: {tenant: {rate: 1, per: 1h}}}, own: {limits: {tenant: {rate: 1, per: 1h}}}}
tenants: {t: {plan: own, KEY}}`
	c := &client{Enforcer: New(compile(t, fmt.Sprintf(text, ", default_plan: p")), Options{MaxKeys: 10})}
	huge := strings.Repeat("é", 30_000)
	for _, value := range []string{"ip:10.0.0.1", "*", "a\x00\xff", huge, huge + "x"} {
		c.req = Request{Tenant: value}
		equal(t, "a tenant of its own", c.send(2, t0, 0), 1)
		if name := c.d.Tenant; !strings.HasPrefix(name, "invalid:") || rules.TenantName(name) != name {
			t.Errorf("%.20q became %q", value, name)
		}
	}
	allowed := 0
	for i := range 100 {
		c.req = Request{Tenant: fmt.Sprint("new", i)}
		allowed += c.send(1, t0, 0)
	}
	equal(t, "the rest of the keys and the shared limit", allowed, 6)
	c.req = Request{Tenant: "t", Key: "the upstream's business"}
	equal(t, "a configured tenant", c.send(2, t0, 0), 1)
	equal(t, "its plan", c.d.Plan, "own")

	c.SetSnapshot(compile(t, fmt.Sprintf(text, "")))
	c.Decide(&Request{Tenant: "new0", Key: "k"}, t0, &c.d)
	equal(t, "with no default plan", c.d.Tenant+c.d.Policy, PolicyUnknownTenant)
}

func TestHostsTellServicesApart(t *testing.T) {
	const text = `
anonymous: {plan: p}
plans: {p: {}}
services:
  a: {hosts: [A.test., "[::1]:8080"], routes: [{api: /x, exempt: true}]}
  b: {hosts: b.test, routes: [{api: /x, cost: 5}]}
`
	for rest, unknown := range map[string]string{"": "b", "  c: {}": "c"} {
		s := compile(t, text+rest)
		for host, want := range map[string]string{
			"a.test": "a", "A.TEST.:443": "a", "[::1]": "a", "[::1]:80": "a", "b.test:": "b",
			"": unknown, "xa.test": unknown, strings.Repeat("a", 999): unknown,
		} {
			equal(t, host, s.Route(host, "GET", "/x").Service, want)
		}
	}
}
