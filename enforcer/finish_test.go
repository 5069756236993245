package enforcer

import (
	"bytes"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

func planned(limits, rest string) string {
	return "plans: {p: {limits: {" + limits + "}}}\ntenants: {t: {plan: p, KEY}}\n" + rest
}

const chat = `services: {s: {routes: [{api: /chat, concurrency: 2, meters: {tokens: {reserve: 1}}}, {api: /big, cost: 7}]}}`

// start decides a request that stays in flight.
func (c *client) start(path string, now time.Time) *Decision {
	req, d := c.req, new(Decision)
	req.Path = path
	c.Decide(&req, now, d)
	return d
}

// end finishes a request that was decided at from, and returns its record.
func end(d *Decision, from, to time.Time, tokens uint64) *schemas.Record {
	r := &schemas.Record{
		TimeUS: to.UnixMicro(), DurationUS: uint64(to.Sub(from).Microseconds()), Bytes: 10, Meters: map[string]schemas.Quantity{"tokens": {Whole: tokens}},
	}
	d.Fill(r, 200)
	d.Finish(r)
	return r
}

func TestSlotsArePartOfAllOrNothing(t *testing.T) {
	c := configured(t, planned("tenant: [{rate: 4, per: 1h}, {name: in-flight, concurrency: 3}]", chat))
	first, _, third := c.start("/chat", t0), c.start("/chat", t0), c.start("/chat", t0)
	equal(t, "the route's", fmt.Sprint(third.Scope, " ", third.Policy, " ", third.RetryAfter), "concurrency route-concurrency 1s")
	equal(t, "too costly", c.start("/big", t0).Scope, schemas.ScopeTenant)
	equal(t, "neither took a unit or a slot", c.start("/", t0).Limits[0].Remaining, 1)
	fourth := c.start("/", t0)
	equal(t, "the plan's", fmt.Sprint(fourth.Scope, " ", fourth.Policy), "concurrency in-flight")
	end(third, t0, t0, 0)
	equal(t, "a refusal has nothing to release", c.start("/", t0).Verdict, schemas.Deny)
	end(first, t0, t0, 0)
	end(first, t0, t0, 0)
	last := c.start("/chat", t0)
	equal(t, "released once", fmt.Sprint(last.Verdict, " ", last.Limits[1].Remaining), "allow 0")
}

func TestSlotsSurviveChangesOfRulesAndEviction(t *testing.T) {
	slots := func(n int) string {
		return planned(fmt.Sprintf("tenant: {concurrency: %d}", n), "anonymous: {plan: p}")
	}
	c := &client{Enforcer: New(compile(t, slots(2)), Options{MaxKeys: 10}), req: Request{Key: "k"}}
	first, second := c.start("/", t0), c.start("/", t0)
	for i := range 100 {
		equal(t, "a passer-by, who never finishes but reuses its decision", c.visit(i, t0), 1)
	}
	c.req = Request{Key: "k"}
	c.SetSnapshot(compile(t, slots(1)))
	end(first, t0, t0, 0)
	equal(t, "lowered", c.start("/", t0).Verdict, schemas.Deny)
	c.SetSnapshot(compile(t, planned("", "")))
	end(second, t0, t0, 0)
	c.SetSnapshot(compile(t, slots(1)))
	equal(t, "released while the limit was gone", c.start("/", t0).Verdict, schemas.Allow)
}

func TestSlotsHoldUnderConcurrency(t *testing.T) {
	text := planned("tenant: {concurrency: 3}", "services: {s: {capacity: {concurrency: 100}}}")
	c := configured(t, text)
	var inFlight atomic.Int64
	var wg sync.WaitGroup
	for range 8 {
		snapshot := compile(t, text)
		wg.Go(func() {
			for i := range 1000 {
				if d := c.start("/", t0); d.Verdict == schemas.Allow {
					if n := inFlight.Add(1); n > 3 {
						t.Errorf("%d in flight", n)
					}
					if i%10 == 0 {
						c.SetSnapshot(snapshot)
					}
					inFlight.Add(-1)
					end(d, t0, t0, 0)
				}
			}
		})
	}
	wg.Wait()
	equal(t, "free at the end", c.start("/", t0).Limits[0].Remaining, 2)
}

func TestAMeteredCeilingIsPassedOnlyByMoreThanWasReserved(t *testing.T) {
	c := configured(t, planned(`tenant: [{name: tokens, meter: tokens, ceiling: 100, per: day},
  {name: egress, meter: bytes, ceiling: 1000, per: day}, {name: calls, meter: requests, ceiling: 50, per: day}]`, chat))
	end(c.start("/chat", t0), t0, t0, 0) // the route now knows its bytes
	first, second := c.start("/chat", t0), c.start("/chat", t0)
	end(first, t0, t0.Add(time.Hour), 100)
	end(second, t0, t0.Add(time.Hour), 60)
	equal(t, "spent", c.start("/chat", t0).Policy, "tokens")
	equal(t, "a route without the meter", c.start("/big", t0).Verdict, schemas.Allow)
	var got []string
	for _, count := range c.Report(t0) {
		equal(t, "quarter hour", count.QuarterUS, t0.UnixMicro())
		got = append(got, fmt.Sprint(count.Meter, " ", count.Admitted, " ", count.Refused))
	}
	equal(t, "report", got, []string{"requests 4 0", "tokens 160 1", "bytes 30 0"})
	equal(t, "the next day", c.start("/chat", t0.Add(12*time.Hour)).Verdict, schemas.Allow)
}

func TestAMeteredBucketRepaysItsDebt(t *testing.T) {
	c := configured(t, planned("tenant: {meter: tokens, rate: 10, per: 1s}", chat))
	end(c.start("/chat", t0), t0, t0, 109)
	equal(t, "wait", c.start("/chat", t0).RetryAfter, 10*time.Second)
	equal(t, "just before", c.start("/chat", t0.Add(10*time.Second-time.Microsecond)).Verdict, schemas.Deny)
	now := t0.Add(10 * time.Second)
	d := c.start("/chat", now)
	equal(t, "on time", d.Verdict, schemas.Allow)

	c.SetSnapshot(compile(t, planned("tenant: {meter: tokens, rate: 1, per: 366d}", chat)))
	end(d, now, now, 1<<63)
	equal(t, "a debt beyond all time", c.start("/chat", now).RetryAfter, micros(centuryUS))
}

func TestARateGivesBackOnlyWhatItHasNotRefilled(t *testing.T) {
	text := planned("tenant: {meter: tokens, rate: 1000, per: 1m}", "services: {s: {routes: [{api: /, meters: {tokens: {reserve: 1000}}}]}}")
	c := configured(t, text)
	end(c.start("/", t0), t0, t0, 0)
	long, now := c.start("/", t0), t0.Add(time.Minute)
	equal(t, "what was not used is back at once", long.Verdict, schemas.Allow)
	end(c.start("/", now), now, now, 1000)
	end(long, t0, now, 0)
	equal(t, "no second burst", c.start("/", now).RetryAfter, time.Minute)
}

func TestRestartChargesEachMeterOnceAndHoldsNoSlot(t *testing.T) {
	text := planned("tenant: [{meter: tokens, ceiling: 1000, per: day}, {name: pace, meter: tokens, rate: 50, per: 366d}]", chat)
	old, restarted := configured(t, text), configured(t, text)
	first, second := old.start("/chat", t0), old.start("/chat", t0)
	records := []*schemas.Record{end(first, t0, t0.Add(time.Second), 70)}
	var saved bytes.Buffer
	equal(t, "save", old.Save(&saved, t0.Add(2*time.Second)), nil)
	records = append(records, end(second, t0, t0.Add(3*time.Second), 5))
	equal(t, "load", restarted.Load(&saved), nil)
	for _, r := range records {
		restarted.Restore(r)
	}
	now := t0.Add(time.Minute)
	got := restarted.start("/chat", now)
	equal(t, "limits", got.Limits, old.start("/chat", now).Limits)
	equal(t, "left of the ceiling and of the slots", []uint64{got.Limits[0].Remaining, got.Limits[2].Remaining}, []uint64{925, 2})
}

func TestNothingAllocatesWithEverythingOn(t *testing.T) {
	c := configured(t, planned("tenant: [{concurrency: 5}, {name: tokens, meter: tokens, rate: 9, per: 1s}]", `
trusted_proxies: 10.0.0.0/8
identity: {tenant_header: X-Tenant, default_plan: p}
services: {s: {hosts: api.test, capacity: {concurrency: 9, rate: 9, per: 1s, queue_delay: 1s}, routes: [{api: /, concurrency: 2, meters: {tokens: {}}}]}}`))
	r := &schemas.Record{TimeUS: t0.UnixMicro()}
	for _, c.req = range []Request{{Key: "k", Host: "API.test:443", Path: "/"}, {Tenant: "unlisted", Path: "/"}} {
		equal(t, "allocations", testing.AllocsPerRun(20, func() {
			c.send(1, t0, 0)
			c.d.Answered(t0, 200)
			c.d.Finish(r)
		}), 0)
	}
}

func TestNeedsResponseSaysWhy(t *testing.T) {
	rule := "rules: {r: {limit: {concurrency: 1}, mode: %s}}"
	for text, want := range map[string]string{
		planned("tenant: {meter: requests, rate: 1, per: 1s}", "services: {s: {capacity: {rate: 1, per: 1s}}}"): "<nil>",
		planned("", fmt.Sprintf(rule, "SHADOW")):                    "<nil>",
		planned("", fmt.Sprintf(rule, "ENFORCE")):                   `limit "r"`,
		planned("tenant: {concurrency: 1}", ""):                     `limit "tenant"`,
		planned("", chat):                                           `route "/chat"`,
		planned("", "services: {s: {capacity: {queue_delay: 1s}}}"): "its capacity",
		"plans: {p: {billable: 2xx}}\ntenants: {t: {plan: p, KEY}}": "bills by status",
		"plans: {p: {price: {currency: USD, charges: [{name: n, meter: bytes, unit: '1'}]}}}\ntenants: {t: {plan: p, KEY}}": "charges for bytes",
	} {
		var d Decision
		configured(t, text).Resolve(&Request{Key: "k", Path: "/chat"}, t0, &d)
		if got := fmt.Sprint(d.NeedsResponse(rules.SeesNothing)); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s, for\n%s", got, want, text)
		}
	}
}
