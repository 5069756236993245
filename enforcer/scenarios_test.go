package enforcer

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

var t0 = time.Date(2026, 1, 10, 12, 0, 0, 0, time.UTC)

// snapshot has tenant t with key "k", and anonymous callers, on one plan.
func snapshot(limits, ruleSet string) *rules.Snapshot {
	var cfg rules.Config
	if err := json.Unmarshal(fmt.Appendf(nil, `{"anonymous":{"plan":"p"}, "plans":{"p":{"limits":{%s}}}, "rules":{%s},
		"services":{"s":{"routes":[{"api":"GET /v1/users"},{"api":"/big","cost":7}]}},
		"tenants":{"t":{"plan":"p","timezone":"Europe/Copenhagen","applications":{"a":{"credentials":{
		"c":{"key_sha256":"%x"},"wide":{"cidr":"198.18.0.0/16"},"narrow":{"cidr":"198.18.7.0/24"}}}}}}}`,
		limits, ruleSet, sha256.Sum256([]byte("k"))), &cfg); err != nil {
		panic(err)
	}
	s, err := rules.Compile(1, &cfg)
	if err != nil {
		panic(err)
	}
	return s
}

type client struct {
	*Enforcer
	req Request
	d   Decision
}

func newClient(limits, ruleSet string) *client {
	return &client{Enforcer: New(snapshot(limits, ruleSet), Options{}), req: Request{Key: "k", Method: "GET", Path: "/v1/users"}}
}

// send returns how many of n evenly spaced requests were allowed.
func (c *client) send(n int, from time.Time, gap time.Duration) (allowed int) {
	for i := range n {
		if c.Decide(&c.req, from.Add(time.Duration(i)*gap), &c.d); c.d.Verdict == schemas.Allow {
			allowed++
		}
	}
	return allowed
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

const fiveAndHundred = `"credential":{"rate":5,"per":"1s"},"tenant":{"ceiling":100,"per":"month"}`

func TestRefusalsDrainNoOtherScope(t *testing.T) {
	c := newClient(fiveAndHundred, "")
	equal(t, "allowed", c.send(50, t0, 0), 5)
	equal(t, "scope", c.d.Scope, schemas.ScopeCredential)
	equal(t, "tenant's remainder", c.d.Limits[1].Remaining, 95)
}

func TestDoubleTheLimitGetsTheFullRate(t *testing.T) {
	c := newClient(`"credential":{"rate":50,"per":"1s"}`, "")
	c.send(100, t0, 10*time.Millisecond)
	for s := range time.Duration(59) {
		equal(t, "allowed in a second", c.send(100, t0.Add((s+1)*time.Second), 10*time.Millisecond), 50)
	}
}

func TestUnderTheLimitIsNeverRefused(t *testing.T) {
	equal(t, "allowed", newClient(`"credential":{"rate":50,"per":"1s","burst":1}`, "").send(4800, t0, time.Second/48), 4800)
}

func TestBurstIsExact(t *testing.T) {
	equal(t, "allowed", newClient(`"credential":{"rate":10,"per":"1s","burst":50}`, "").send(200, t0, 0), 50)
}

func TestFractionsAccumulate(t *testing.T) {
	c := newClient(`"credential":{"rate":10,"per":"1m"}`, "")
	c.send(10, t0, 0)
	for s := time.Duration(1); s < 600; s++ {
		equal(t, "allowed", c.send(1, t0.Add(s*time.Second), 0) == 1, s%6 == 0)
	}
}

func TestChangesHandOutNothing(t *testing.T) {
	const large = `"credential":{"rate":1000,"per":"1h"},"tenant":{"ceiling":5000,"per":"month"}`
	c := newClient(large, "")
	c.send(100, t0, 0)
	c.SetSnapshot(snapshot(`"credential":{"rate":10,"per":"1h"},"tenant":{"name":"other","ceiling":200,"per":"month"}`, ""))
	equal(t, "lowered", c.send(50, t0, 0), 10)
	equal(t, "renamed ceiling", c.d.Limits[1].Remaining, 90)
	c.SetSnapshot(snapshot(large, ""))
	equal(t, "raised", c.send(50, t0, 0), 0)
}

func TestRetryAfterIsTheLongestWait(t *testing.T) {
	c := newClient(`"credential":{"rate":1,"per":"1s"},"application":{"rate":1,"per":"40s"}`, "")
	c.send(2, t0, 0)
	equal(t, "wait", c.d.RetryAfter, 40*time.Second)
	equal(t, "both named", c.d.Limits[0].Refused && c.d.Limits[1].Refused, true)
	equal(t, "just before", c.send(1, t0.Add(40*time.Second-time.Microsecond), 0), 0)
	equal(t, "on time", c.send(1, t0.Add(40*time.Second), 0), 1)
}

func TestShadowMarksWhatPromotionRefuses(t *testing.T) {
	const pair = `"old":{"scope":{"tenant":"*"},"limit":{"rate":2,"per":"1s"},"mode":"ENFORCE"},
		"new":{"scope":{"tenant":"t"},"limit":{"rate":3,"per":"1s"},"priority":1,"mode":%q}`
	shadow, promoted := newClient("", fmt.Sprintf(pair, "SHADOW")), newClient("", fmt.Sprintf(pair, "ENFORCE"))
	allowed := 0
	for i := range time.Duration(101) {
		now := t0.Add(i * 100 * time.Millisecond)
		allowed += shadow.send(1, now, 0)
		equal(t, "marked", len(shadow.d.Shadow), 1-promoted.send(1, now, 0))
	}
	equal(t, "allowed by the enforced rule", allowed, 22)
}

func (c *client) visit(i int, now time.Time) int {
	c.req = Request{Addr: netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)})}
	return c.send(1, now, 0)
}

func TestCallersAreBounded(t *testing.T) {
	c := &client{Enforcer: New(snapshot(`"tenant":{"rate":1,"per":"1h"}`, ""), Options{MaxKeys: 100})}
	allowed := 0
	for i := range 20_000 {
		allowed += c.visit(i, t0)
		c.Report(t0)
	}
	equal(t, "own limits and the shared one", allowed, 101)
	equal(t, "policy", c.d.Policy, "overflow:tenant")
	equal(t, "slots", c.shards[0].places, 100)
	equal(t, "a spent caller", c.visit(0, t0), 0)
	c.req = Request{Key: "k"}
	equal(t, "a configured tenant", c.send(1, t0, 0), 1)
	for i := range 100 {
		equal(t, "once the others have refilled", c.visit(30_000+i, t0.Add(time.Hour)), 1)
	}
}

func BenchmarkTenMillionCallers(b *testing.B) {
	for b.Loop() {
		c := newClient(`"tenant":{"ceiling":5,"per":"month"}`, "")
		for i := range 10_000_000 {
			c.visit(i, t0)
		}
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		b.ReportMetric(float64(m.HeapAlloc)/1e6, "heap-MB")
		runtime.KeepAlive(c)
	}
}

func TestCeilingsTurnAtLocalMidnight(t *testing.T) {
	c, now := newClient(`"tenant":{"ceiling":2,"per":"month"}`, ""), t0
	for _, end := range []string{"2026-01-31T23:00:00Z", "2026-02-28T23:00:00Z", "2026-03-31T22:00:00Z"} {
		equal(t, "allowed", c.send(3, now, 0), 2)
		now = now.Add(c.d.RetryAfter)
		equal(t, "reset", now.Format(time.RFC3339), end)
		equal(t, "just before", c.send(1, now.Add(-time.Microsecond), 0), 0)
	}
	c.send(1, now, 0)
	equal(t, "a late arrival from the spent month", c.send(1, now.Add(-time.Microsecond), 0), 0)
}

func TestNoSpellingEscapes(t *testing.T) {
	c := newClient("", "")
	for path := range strings.FieldsSeq("/v1//users /v1/./users /x/../v1/users /v1/%75sers /v1%2Fusers /v1/%2e/users /v1/users/ /v1/users?a=/ http://h/v1/users") {
		c.Decide(&Request{Method: "HEAD", Path: path}, t0, &c.d)
		equal(t, path, c.d.API, "GET /v1/users")
	}
	for _, path := range []string{"", "-", "*", "/%", "?", "://"} {
		c.Decide(&Request{Method: "-", Path: path}, t0, &c.d)
		equal(t, path, c.d.API, "/")
	}
	for addr, want := range map[string]string{
		"::ffff:198.18.7.1": "t narrow", "198.18.8.1": "t wide",
		"::ffff:10.0.0.1": "ip:10.0.0.1 anonymous", "2001:db8::1:2%eth0": "ip:2001:db8::/64 anonymous",
	} {
		c.Decide(&Request{Addr: netip.MustParseAddr(addr)}, t0, &c.d)
		equal(t, addr, c.d.Tenant+" "+c.d.Credential, want)
	}
	c.Decide(&Request{Key: "wrong", Addr: netip.MustParseAddr("198.18.7.1")}, t0, &c.d)
	equal(t, "an unknown key", c.d.Scope, schemas.ScopeAuth)
}
