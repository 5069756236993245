package node_test

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/gateway"
)

var meteredBehindAProxy = "trusted_proxies: [192.0.2.1/32]\nservices: {s: {routes: [{api: /, meters: {tokens: {header: X-Tokens, reserve: 30}}}]}}" +
	strings.Replace(withKeys("k"), "tenant: {rate: 1000, per: 1h}", "credential: {ceiling: 5, per: month}, tenant: {meter: tokens, ceiling: 100, per: month}", 1)

// askAsProxy checks the start of the answer's RateLimit for each limit, and returns its token.
func (r *running) askAsProxy(left ...string) string {
	r.t.Helper()
	a := r.answerToProxy()
	for _, want := range left {
		if got := strings.Join(a.Header["RateLimit"], ""); !strings.Contains(got, want+";") { //nolint:staticcheck // keyed as it is sent
			r.t.Fatalf("RateLimit is %s, want %s", got, want)
		}
	}
	return a.OutcomeToken
}

func (r *running) answerToProxy() gateway.Answer {
	r.OpenChannel(gateway.LogFile, func() error { return nil })
	return r.NewChecker().Check(gateway.Question{
		Peer: netip.MustParseAddr("192.0.2.1"), Header: http.Header{"X-Api-Key": {"k"}}, Method: "GET", Target: "/", Outcomes: gateway.LogFile,
	})
}

func (r *running) amend(token, tokens string) bool {
	return r.Amend(gateway.LoggedOutcome{Token: token, Status: http.StatusOK, Header: http.Header{"X-Tokens": {tokens}}})
}

func TestALoneNodeKeepsAwaitedRequestsOverARestartAndTheirMetersOverACrash(t *testing.T) {
	p := newPlane(t)
	p.apply(meteredBehindAProxy)
	reopen := func(dir string) *running {
		opts := p.options(dir)
		opts.Host = &nodewire.Host{Alone: true}
		return open(t, opts)
	}
	first := reopen(t.TempDir())
	first.amend(first.askAsProxy(), "10")
	awaited := first.askAsProxy(`"credential";r=3`, `"tenant";r=60`)
	first.stop()

	second := reopen(first.dir)
	if !second.amend(awaited, "20") {
		t.Fatal("the restart forgot an awaited request")
	}
	second.amend(second.askAsProxy(`"credential";r=2`, `"tenant";r=40`), "30")
	remains := second.crashed()
	second.stop()

	third := reopen(remains)
	if third.amend(awaited, "20") {
		t.Error("after a crash a request was amended again")
	}
	third.askAsProxy(`"credential";r=1`, `"tenant";r=10`)
}

func TestAnOutcomeFromBeforeARestartIsChargedToTheFleet(t *testing.T) {
	p := newPlane(t)
	p.apply(strings.Replace(meteredBehindAProxy, "ceiling: 5,", "ceiling: 5000000,", 1))
	first := p.open(t.TempDir())
	awaited := first.askAsProxy()
	first.stop()
	if !p.open(first.dir).amend(awaited, "100") {
		t.Fatal("the restart forgot an awaited request")
	}
	other := p.open(t.TempDir())
	eventually(t, "another node finds the ceiling spent", func() bool {
		a := other.answerToProxy()
		other.amend(a.OutcomeToken, "0")
		return a.Status == http.StatusTooManyRequests && strings.Contains(string(a.Body), "has 0 tokens left")
	})
}
