package e2e

// These tests follow money between the books and the gate of a running installation.

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/testengines"
)

const moneyPlans = `
events: {job: {meters: {seconds: {json: seconds}}}}
services: {api: {routes: [{api: /}, {api: /metered, meters: {tokens: {header: X-Tokens, reserve: 100}}}]}}
plans:
  calls: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1.00"}, {name: Jobs, event: job, unit: "2.00"}]}}
  invoiced: {price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}
  tiny: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "0.0000004"}]}}
  trial: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1.00", included: 1000}]}}
  packaged: {prepaid: true, price: {currency: USD, charges: [{name: Calls, model: package, size: 10, amount: "5.00"}]}}
  tiered: {prepaid: true, price: {currency: USD, charges: [{name: Calls, model: graduated, tiers: [{up_to: 2, unit: "1.00"}, {unit: "0.10"}]}]}}
  tokens: {prepaid: true, price: {currency: USD, charges: [{name: Tokens, meter: tokens, unit: "0.01"}]}}
  capped:
    limits: {tenant: {name: budget, spend: "5.00", per: month}}
    price: {currency: USD, charges: [{name: Calls, unit: "1.00"}, {name: Jobs, event: job, unit: "2.00"}]}
tenants:
`

// moneyConfig takes each tenant's plan. A tenant's name is also its key.
func moneyConfig(t testing.TB, plans map[string]string) string {
	text := moneyPlans
	for tenant, plan := range plans {
		text += fmt.Sprintf("  %s: {plan: %s, starts: 2020-01-01, applications: {web: {credentials: {key: {key_sha256: %x}}}}}\n", tenant, plan, sha256.Sum256([]byte(tenant)))
	}
	path := filepath.Join(t.TempDir(), "tollbook.yaml")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// payer is one tenant of an installation.
type payer struct {
	t           testing.TB
	api         *client.Client
	url, tenant string
}

func newPayer(t testing.TB, admin, url, tenant string) payer {
	c, err := client.New(admin, adminToken)
	check(t, err)
	return payer{t, c, url, tenant}
}

// topUp takes "" for a grant that never expires.
func (p payer) topUp(id, amount, expires string) {
	p.t.Helper()
	grant := map[string]string{"id": p.tenant + "-" + id, "amount": amount, "currency": "USD"}
	if expires != "" {
		grant["expires"] = expires
	}
	_, err := client.Call[json.RawMessage](p.t.Context(), p.api, client.Request{
		Method: http.MethodPost, Path: client.Path("/tenants/%s/grants", p.tenant), Header: map[string]string{"Content-Type": "application/json"}, Body: client.JSON(grant),
	})
	if err != nil {
		p.t.Errorf("topping up: %v", err)
	}
}

func (p payer) status() int {
	p.t.Helper()
	got, err := call(http.DefaultClient, p.url, p.tenant)
	check(p.t, err)
	return got.status
}

// served wants so many requests served, and then one refused with a status, unless that is 0.
func (p payer) served(n, refusal int) {
	p.t.Helper()
	for i := range n {
		if status := p.status(); status != http.StatusOK {
			p.t.Fatalf("%s: request %d of %d got %d", p.tenant, i+1, n, status)
		}
	}
	if refusal != 0 {
		if status := p.status(); status != refusal {
			p.t.Fatalf("%s: after %d requests the next got %d, want %d", p.tenant, n, status, refusal)
		}
	}
}

func (p payer) awaitServed() {
	p.t.Helper()
	testengines.Eventually(p.t, p.tenant+" is served", func() bool { return p.status() == http.StatusOK })
}

func (p payer) balance() billing.BalanceSummary {
	p.t.Helper()
	b, err := client.Get[billing.BalanceSummary](p.t.Context(), p.api, client.Path("/tenants/%s/balance", p.tenant), nil)
	check(p.t, err)
	return b
}

func (p payer) awaitAvailable(want string) (b billing.BalanceSummary) {
	p.t.Helper()
	testengines.Eventually(p.t, p.tenant+" has "+want, func() bool {
		b = p.balance()
		return b.Available == want
	})
	return b
}

// moneyEvents is the webhooks that have been heard, each once.
type moneyEvents struct {
	mu    sync.Mutex
	heard map[string][2]string // tenant and type, by id
}

func listenForMoneyEvents(t testing.TB) (_ *moneyEvents, flags []string) {
	e := &moneyEvents{heard: map[string][2]string{}}
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var event struct {
			Type string
			Data struct{ Tenant string }
		}
		if err := json.NewDecoder(r.Body).Decode(&event); err != nil {
			t.Error(err)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		e.heard[r.Header.Get("webhook-id")] = [2]string{event.Data.Tenant, event.Type}
	}))
	t.Cleanup(receiver.Close)
	secret := filepath.Join(t.TempDir(), "secret")
	check(t, os.WriteFile(secret, []byte("whsec_"+base64.StdEncoding.EncodeToString([]byte("a key for this test and no other"))), 0o600))
	return e, []string{"--webhook-url", receiver.URL, "--webhook-secret-file", secret}
}

// await wants exactly these types for a tenant, given in the order of their names.
func (e *moneyEvents) await(p payer, want ...string) {
	p.t.Helper()
	var got []string
	testengines.Eventually(p.t, fmt.Sprint(p.tenant, " has the events ", want), func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		got = nil
		for _, event := range e.heard {
			if event[0] == p.tenant {
				got = append(got, event[1])
			}
		}
		return len(got) >= len(want)
	})
	if slices.Sort(got); !slices.Equal(got, want) {
		p.t.Fatalf("%s has the events %q, want %q", p.tenant, got, want)
	}
}

// removeCheckpoint takes away the counters that a stopped lone node has saved, if it has.
func removeCheckpoint(t testing.TB, s *site) {
	check(t, os.RemoveAll(filepath.Join(s.books[1], "node", "counters")))
}

func TestTheGateFollowsTheBooks(t *testing.T) {
	inParallel(t)
	const low, exhausted = "balance.low", "balance.exhausted"
	events, webhookFlags := listenForMoneyEvents(t)
	cases := map[string]struct {
		plan string
		test func(payer)
	}{
		"top-ups-that-race-or-are-retried-count-once": {"calls", func(p payer) {
			p.served(0, 402)
			events.await(p, exhausted)
			var racing conc.WaitGroup
			for _, id := range []string{"a", "b", "a", "b"} {
				racing.Go(func() { p.topUp(id, "3.00", "") })
			}
			racing.Wait()
			p.served(6, 402)
			events.await(p, exhausted, exhausted, low)
			p.topUp("a", "3.00", "")
			p.served(0, 402)
			p.topUp("c", "1.00", "")
			p.served(1, 402)
			events.await(p, exhausted, exhausted, exhausted, low, low)
		}},
		"what-expires-first-is-spent-first": {"calls", func(p payer) {
			p.topUp("lasting", "50.00", "")
			expiry := time.Now().Add(4 * time.Second)
			p.topUp("expiring", "10.00", expiry.Format(time.RFC3339Nano))
			p.served(4, 0)
			time.Sleep(time.Until(expiry))
			p.served(7, 0)
			if b := p.awaitAvailable("43.00"); b.Expired != "6.00" {
				p.t.Fatalf("got %+v", b)
			}
			p.served(39, 0)
			for range 4 { // the gate gets these back once the books show that the expired grant paid for the first four
				p.awaitServed()
			}
			p.served(0, 402)
		}},
		"an-upstream-that-overruns-is-charged": {"tokens", func(p payer) {
			p.url += "/metered"
			p.topUp("a", "2.00", "")
			p.served(1, 402)
			if b := p.awaitAvailable("-1.00"); !slices.Equal(b.Causes, []billing.Cause{billing.CauseOverrun}) {
				p.t.Fatalf("got %+v", b)
			}
			p.topUp("b", "1.99", "")
			p.served(0, 402)
			p.topUp("c", "0.01", "")
			p.served(1, 402)
		}},
		"no-call-is-rounded": {"tiny", func(p payer) {
			p.topUp("a", "0.0001", "")
			p.served(250, 402)
			if b := p.awaitAvailable("0.00"); b.Spent != "0.0001" {
				p.t.Fatalf("got %+v", b)
			}
		}},
		"included-calls-need-no-balance": {"trial", func(p payer) {
			p.served(1000, 402)
			p.topUp("a", "2.00", "")
			p.served(2, 402)
			p.awaitAvailable("0.00")
		}},
		"a-balance-buys-whole-packages": {"packaged", func(p payer) {
			p.topUp("a", "9.00", "")
			p.served(1, 0)
			p.awaitAvailable("4.00")
			p.served(9, 402)
			time.Sleep(time.Second) // a refusal just after a top-up may be by the balance before it
			p.served(0, 402)
			events.await(p, exhausted) // though 4.00 is left
		}},
		"the-books-free-what-a-cheaper-tier-saves": {"tiered", func(p payer) {
			p.topUp("a", "3.20", "")
			for range 5 {
				p.awaitServed()
			}
			p.awaitAvailable("0.90")
			p.served(0, 402)
		}},
		"events-draw-the-gate-down": {"calls", func(p payer) {
			p.topUp("a", "5.00", "")
			check(p.t, postEvents(p.t.Context(), p.api, "["+jobEvent(p.tenant, "draw-1")+","+jobEvent(p.tenant, "draw-2")+"]"))
			events.await(p, low)
			p.served(1, 402)
			check(p.t, postEvents(p.t.Context(), p.api, "["+jobEvent(p.tenant, "draw-3")+"]"))
			p.awaitAvailable("-2.00")
			events.await(p, exhausted, low)
		}},
		"events-count-toward-a-spend-limit": {"capped", func(p payer) {
			check(p.t, postEvents(p.t.Context(), p.api, "["+jobEvent(p.tenant, "cap-1")+","+jobEvent(p.tenant, "cap-2")+"]"))
			events.await(p, "ceiling.approached")
			p.served(1, 429)
			events.await(p, "ceiling.approached", "ceiling.reached")
		}},
		"a-grant-outlasts-a-move-to-a-prepaid-plan": {"invoiced", func(p payer) {
			p.topUp("a", "5.00", "")
			p.served(4, 0)
			events.await(p, low)
			path := client.Path("/tenants/%s", p.tenant)
			_, err := client.Call[json.RawMessage](p.t.Context(), p.api, client.Request{
				Method: http.MethodPut, Path: path, Header: map[string]string{"Content-Type": "application/json", "If-Match": "*"}, Body: strings.NewReader(`{"plan":"calls"}`),
			})
			check(p.t, err)
			testengines.Eventually(p.t, "the standby is set", func() bool {
				tenant, err := client.Get[rules.Tenant](p.t.Context(), p.api, path, nil)
				check(p.t, err)
				return tenant.Funds["USD"] == rules.Funds{Granted: 5e8, Reached: 1e8}
			})
			p.served(1, 402)
		}},
	}
	plans := map[string]string{"restarted": "calls"}
	for tenant, c := range cases {
		plans[tenant] = c.plan
	}
	reporting := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Tokens", "300")
		_, _ = io.WriteString(w, "done")
	}))
	t.Cleanup(reporting.Close)
	s := oneMachine(t, append(webhookFlags, "--config", moneyConfig(t, plans), "--upstream", reporting.URL)...)
	var running conc.WaitGroup
	for tenant, c := range cases { // they mostly wait, so -parallel is not to hold them back
		running.Go(func() { t.Run(tenant, func(t *testing.T) { c.test(newPayer(t, s.gateway.admin, s.url, tenant)) }) })
	}
	running.Wait()

	t.Run("a-restart-without-a-checkpoint-has-exact-balances", func(t *testing.T) {
		p := newPayer(t, s.gateway.admin, s.url, "restarted")
		p.topUp("a", "10.00", "")
		p.served(5, 0)
		runJSON[json.RawMessage](t, s.args("verify", "--wait", "1m")...)
		p.served(3, 0)
		s.gateway.kill()
		removeCheckpoint(t, s)
		http.DefaultClient.CloseIdleConnections()
		s.gateway.start()
		p.served(2, 402)
		events.await(p, exhausted, low)
		for tenant, c := range cases {
			newPayer(t, s.gateway.admin, s.url+map[string]string{"tokens": "/metered"}[c.plan], tenant).served(0, cmp.Or(map[string]int{"capped": 429}[c.plan], 402))
		}
		p.tenant = "events-draw-the-gate-down"
		events.await(p, exhausted, low)
	})
}
