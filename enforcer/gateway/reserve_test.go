package gateway_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	modelRoute = "services: {s: {routes: [{api: /, usage: openai, max_output_tokens: 80}]}}\n"
	chatPath   = "/v1/chat/completions"
	thousand   = "tenant: {meter: tokens, ceiling: 1000, per: day}"
)

var reserving500 = strings.Replace(metersInHeader, "X-Tokens}", "X-Tokens, reserve: 500}", 1)

// priced gives the plan of [keyed] a price of 0.01 for each of a meter, and some more settings.
func priced(limits, meter, more string) string {
	return strings.Replace(keyed(limits), "tier: paid,", `price: {currency: USD, charges: [{name: A, meter: `+meter+`, unit: "0.01"}]}, `+more, 1)
}

var prepaidModel = priced("", "output_tokens", "prepaid: true,") + modelRoute

// grant sets all that the tenant has been granted, as the books would.
func grant(e *enforcer.Enforcer, amount price.Decimal) {
	a := enforcer.AdjustmentOf(rules.BalanceQuota("USD"), "contoso", rules.UTC, time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC).UnixMicro())
	a.Extra = int64(price.Ticks(amount.Quantity()))
	e.Adjust(a)
}

func (r *rig) chat(maximum int) answer {
	return must(r.try(r.request("POST", chatPath, strings.NewReader(fmt.Sprintf(`{"messages":[],"max_tokens":%d}`, maximum)))))
}

// wantLeft asks for too much until the balance is as wanted, since a request may still be ending.
func (r *rig) wantLeft(want string) {
	r.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		if p := r.wantProblem(r.chat(1_000_000), 402); p.Remaining == want {
			return
		} else if time.Now().After(deadline) {
			r.Fatalf("%s is left, want %s", p.Remaining, want)
		}
	}
}

// echoModel reports 7 tokens of output, and gives back the request.
func echoModel(w http.ResponseWriter, req *http.Request) {
	_, _ = fmt.Fprintf(w, `{"got":%s,"usage":{"prompt_tokens":10,"completion_tokens":7}}`, must(io.ReadAll(req.Body)))
}

// burst makes 30 calls at once, and counts those that are served. refused is called for each other one.
func (r *rig) burst(refused func(answer)) int64 {
	var calls conc.WaitGroup
	var served atomic.Int64
	for range 30 {
		calls.Go(func() {
			if a := r.get("/"); a.StatusCode == http.StatusOK {
				served.Add(1)
			} else {
				refused(a)
			}
		})
	}
	calls.Wait()
	return served.Load()
}

func TestParallelCallsStayUnderACeilingOnAMeter(t *testing.T) {
	for _, serve := range bothWays {
		var refusals atomic.Int64
		allRefused := make(chan struct{})
		r := serve(newRig(t, keyed(thousand)+reserving500), func(w http.ResponseWriter, _ *http.Request) {
			select {
			case <-allRefused:
			case <-time.After(patience):
			}
			w.Header().Set("X-Tokens", "500")
		})
		served := r.burst(func(a answer) {
			// What is in flight may yet give back enough.
			if p := r.wantProblem(a, 429, "Retry-After: 1"); p.Needed != "500" || p.Remaining != "0" || p.Meter != "tokens" || !strings.Contains(p.Detail, "up to 500 tokens") {
				t.Errorf("the problem is %s", a.body)
			}
			if refusals.Add(1) == 28 {
				close(allRefused)
			}
		})
		if served != 2 {
			t.Errorf("%d calls ran, want 2", served)
		}
	}
}

func TestCallsWaitForTheFirstReportAndThenReserveByIt(t *testing.T) {
	for tokens, want := range map[string]int64{"500": 2, "10": 30} {
		r := newRig(t, keyed(thousand)+metersInHeader).proxy(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(20 * time.Millisecond)
			w.Header().Set("X-Tokens", tokens)
		})
		served := r.burst(func(a answer) {
			if p := r.wantProblem(a, 429); p.Scope != "tenant" {
				t.Errorf("the problem is %s", a.body)
			}
		})
		if served != want || len(r.all()) != 30 {
			t.Errorf("at %s tokens %d calls ran, want %d, with %d records", tokens, served, want, len(r.all()))
		}
	}
}

func TestTheWaitForATurnEndsWhenNobodyWaitsForTheAnswer(t *testing.T) {
	p := newProxied(t, keyed(thousand)+metersInHeader)
	first, q := p.ask(200), question(gateway.Syslog)
	q.GaveUp = func() bool { return true }
	if a := p.checker.Check(q); a.Status != 429 || !strings.Contains(string(a.Body), `["first-report"]`) {
		t.Errorf("got %d: %s", a.Status, a.Body)
	}
	q.GaveUp = func() bool { p.Amend(served(first, "10")); return false }
	if a := p.checker.Check(q); a.Status != 200 {
		t.Errorf("after the first report, got %d: %s", a.Status, a.Body)
	}

	arrived, release := make(chan struct{}), make(chan struct{})
	r := newRig(t, keyed(thousand)+metersInHeader).proxy(func(http.ResponseWriter, *http.Request) { close(arrived); <-release })
	r.dial("GET / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\n\n")
	defer close(release)
	<-arrived
	_ = r.dial("GET / HTTP/1.1\nHost: api.test\nX-Api-Key: secret\n\n").Close()
	for deadline := time.Now().Add(patience); len(r.all()) == 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a request whose client has left is still waiting")
		}
	}
}

func TestABalanceThatCannotCoverARequestGives402UntilATopUp(t *testing.T) {
	for _, serve := range bothWays {
		r := serve(newRig(t, priced("credential: {rate: 100, per: 1s}", "output_tokens", "prepaid: true,")+modelRoute), echoModel)
		grant(r.enforcer, "1.00")
		r.want(r.chat(100), 200, `RateLimit-Policy: "credential";q=100;w=1`, `RateLimit: "credential";r=99;t=1`)
		if got := r.all()[0].Meters[schemas.BalanceMeter("USD")].String(); got != "0.07" {
			t.Errorf("the record took %s", got)
		}
		a := r.chat(100)
		p := r.wantProblem(a, 402, "Retry-After: ", "X-RateLimit-Remaining: 99")
		if p.Scope != "balance" || p.Needed != "1.00" || p.Remaining != "0.93" || p.Currency != "USD" || p.RetryAfterMS != 0 ||
			!strings.Contains(p.Detail, "up to 1.00 USD") || !strings.Contains(p.Detail, "0.93 USD left") {
			t.Errorf("the problem is %s", a.body)
		}
		grant(r.enforcer, "2.00")
		r.want(r.chat(100), 200)
		for outcome, n := range r.gateway.Decisions() {
			if outcome.Scope == schemas.ScopeAuth && n > 0 || outcome == (gateway.Outcome{Verdict: schemas.Deny, Scope: schemas.ScopeBalance, Tier: r.all()[1].Tier}) && n != 1 {
				t.Errorf("%+v is counted %d times", outcome, n)
			}
		}
	}
}

func TestASpendLimitRefusesWithWhatWasNeededAndWhatIsLeft(t *testing.T) {
	r := newRig(t, priced(`credential: {name: budget, spend: "1.00", per: day}`, "output_tokens", "")+modelRoute).proxy(echoModel)
	r.want(r.chat(100), 200, "RateLimit-Policy: ")
	if p := r.wantProblem(r.chat(100), 429, "Retry-After: 43200"); p.Scope != "credential" || p.Needed != "1.00" || p.Remaining != "0.93" || p.Currency != "USD" {
		t.Errorf("the problem is %+v", p)
	}
	if p := r.wantProblem(r.chat(101), 429, "Retry-After: "); p.Needed != "1.01" || p.Remaining != "0.93" || !strings.Contains(p.Detail, "waiting will not help") {
		t.Errorf("the problem is %+v", p)
	}
}

func TestOnlyMoneyGivesARequestTheRoutesMaximum(t *testing.T) {
	for text, want := range map[string]string{
		prepaidModel: `{"max_completion_tokens":80,"messages":[]}`,
		priced(`tenant: {spend: "5", per: month}`, "output_tokens", "") + modelRoute:  `{"max_completion_tokens":80,"messages":[]}`,
		keyed("tenant: {meter: output_tokens, ceiling: 1000, per: day}") + modelRoute: `{"messages":[]}`,
	} {
		for _, serve := range bothWays {
			r := serve(newRig(t, text), echoModel)
			grant(r.enforcer, "1.00")
			for range 2 { // by the second, the route has a learned figure
				req := r.request("POST", chatPath, strings.NewReader(zipped(`{"messages":[]}`)))
				req.Header.Set("Content-Encoding", "gzip")
				if a := must(r.try(req)); !strings.HasPrefix(a.body, `{"got":`+want+",") {
					t.Errorf("want %s passed on, got %s", want, a.body)
				}
			}
		}
	}
}

func TestABodyThatCannotBeBoundedReachesNobodyAndTakesNoMoney(t *testing.T) {
	const start = "POST " + chatPath + " HTTP/1.1\nHost: api.test\nX-Api-Key: secret\nContent-Length: 17\n\n"
	r := newRig(t, prepaidModel)
	r.proxyTo(gateway.ProxyOptions{
		Upstream: upstream(t, func(http.ResponseWriter, *http.Request) { t.Error("the service was called") }), StallTimeout: 200 * time.Millisecond,
	})
	grant(r.enforcer, "1.00")
	for body, want := range map[string]string{`{"max_tokens":-1}`: `"status":400`, "{": `"status":408`} {
		if got := must(io.ReadAll(bodyFrom(r.dial(start + body)))); !strings.Contains(string(got), want) {
			t.Errorf("%s got %s", body, got)
		}
	}
	// An unknown caller's body is not waited for.
	if got := must(io.ReadAll(bodyFrom(r.dial(strings.Replace(start, "secret", "wrong\nConnection: close", 1))))); !strings.Contains(string(got), `"status":401`) {
		t.Errorf("an unknown caller got %s", got)
	}
	if records := r.all(); len(records) != 3 || records[0].Billable() || records[1].Billable() {
		t.Errorf("the records are %+v", records)
	}
	r.wantLeft("1.00")
}

func TestATenantsLongBodiesWaitForEachOtherAndFreeTheirPlaces(t *testing.T) {
	r := newRig(t, prepaidModel).proxy(func(_ http.ResponseWriter, req *http.Request) { _, _ = io.Copy(io.Discard, req.Body) })
	grant(r.enforcer, "1.00")
	text := strings.Repeat("a", 1<<20)
	var calls conc.WaitGroup
	for range 6 {
		for ending, status := range map[string]int{`"],"max_tokens":1}`: 200, `"],"max_tokens":999}`: 402, "": 400} {
			calls.Go(func() {
				r.want(must(r.try(r.request("POST", chatPath, strings.NewReader(`{"messages":["`+text+ending)))), status)
			})
		}
	}
	calls.Wait()
}

func TestAFailedRequestFreesItsReservationOnce(t *testing.T) {
	for name, service := range map[string]http.HandlerFunc{
		"5xx":       func(w http.ResponseWriter, req *http.Request) { w.WriteHeader(500); echoModel(w, req) },
		"panic":     func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"broke off": chatService(func(*http.Request) { panic(http.ErrAbortHandler) }),
	} {
		t.Run(name, func(t *testing.T) {
			for _, serve := range bothWays {
				held, release := make(chan struct{}), make(chan struct{})
				r := serve(newRig(t, prepaidModel), func(w http.ResponseWriter, req *http.Request) {
					if req.URL.RawQuery != "hold" {
						service(w, req)
						return
					}
					close(held)
					<-release
					echoModel(w, req)
				})
				grant(r.enforcer, "1.00")
				// Another request's reservation would shrink if this one's were freed twice.
				var other conc.WaitGroup
				other.Go(func() { _, _ = r.try(r.request("POST", chatPath+"?hold", strings.NewReader(`{"max_tokens":20}`))) })
				<-held
				_, _ = r.try(r.request("POST", chatPath, strings.NewReader(streamedChat)))
				r.wantLeft("0.80")
				close(release)
				other.Wait()
				r.wantLeft("0.93")
			}
		})
	}
}

func TestAClientThatLeavesKeepsItsReservationUntilItHasPaid(t *testing.T) {
	eachWay(t, prepaidModel, time.Hour, func(t *testing.T, start func(http.HandlerFunc) watched) {
		goOn, report := context.WithCancel(t.Context())
		defer report()
		r := start(chatService(func(*http.Request) { <-goOn.Done() }))
		grant(r.enforcer, "1.00")
		ctx, hangUp := context.WithCancel(r.Context())
		res := must(r.server.Client().Do(r.request("POST", chatPath, strings.NewReader(streamedChat)).WithContext(ctx))) //nolint:bodyclose // closed below
		hangUp()
		_ = res.Body.Close()
		<-r.left
		r.wantLeft("0.20")
		report()
		r.wantLeft("0.93")
	})
}

func TestAnOutcomeThatDoesNotComeFreesItsReservationAndIsChargedIfItIsLate(t *testing.T) {
	p := newProxied(t, priced("", "tokens", "prepaid: true,")+reserving500)
	grant(p.enforcer, "6.00")
	wantLeft := func(want string) {
		t.Helper()
		if a := p.checker.Check(question(gateway.Syslog)); a.Status != 402 || !strings.Contains(string(a.Body), `"needed":"5.00","remaining":"`+want+`"`) {
			t.Errorf("want %s left, got %d: %s", want, a.Status, a.Body)
		}
	}
	late := p.ask(200)
	p.elapsed.Add(int64(gateway.OverdueAfter))
	wantLeft("1.00")
	p.elapsed.Add(int64(gateway.ReservedFor - gateway.OverdueAfter))
	next := p.ask(200)
	p.Amend(served(late, "30"))
	wantLeft("0.70")
	p.Amend(served(next, "200"))
	wantLeft("3.70")
	if a := p.amendments(); a[0].Meters[schemas.BalanceMeter("USD")].String() != "0.3" || a[1].Meters[schemas.BalanceMeter("USD")].String() != "2" {
		t.Errorf("the amendments are %+v", a)
	}
}
