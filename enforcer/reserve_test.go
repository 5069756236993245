package enforcer

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// startAll decides n requests at once, and returns those that are admitted.
func (c *client) startAll(n int, now time.Time) (admitted []*Decision) {
	for range n {
		if d := c.start(c.req.Path, now); d.Verdict == schemas.Allow {
			admitted = append(admitted, d)
		}
	}
	return admitted
}

// answer finishes a request at a time, with a status, a model and whole meters.
func answer(d *Decision, now time.Time, status int, model string, meters map[string]uint64) *schemas.Record {
	r := &schemas.Record{
		TimeUS: now.UnixMicro(), DurationUS: uint64(now.UnixMicro() - d.decidedUS),
		Meters: map[string]schemas.Quantity{}, Dimensions: map[string]string{"model": model},
	}
	for name, n := range meters {
		r.Meters[name] = schemas.Whole(n)
	}
	d.Fill(r, status)
	d.Finish(r)
	return r
}

func tokens(n uint64) map[string]uint64 { return map[string]uint64{"tokens": n} }

// fund lets the gate's count of the tenant's dollars reach an amount.
func (c *client) fund(amount price.Decimal, later ...allocator.LaterExtra) {
	a := AdjustmentOf(rules.BalanceQuota("USD"), "t", rules.UTC, t0.UnixMicro())
	a.Extra, a.Later = int64(price.Ticks(amount.Quantity())), later
	c.Adjust(a)
}

func priced(plan, charges, route string) string {
	return fmt.Sprintf("plans: {p: {%s, price: {currency: USD, charges: [%s]}}}\ntenants: {t: {plan: p, KEY}}\nservices: {s: {routes: [{api: /free}, {api: /, %s}]}}", plan, charges, route)
}

func metered(meter string) string {
	return planned("tenant: {meter: tokens, ceiling: 1000, per: day}", "services: {s: {routes: [{api: /, meters: {tokens: {"+meter+"}}}]}}")
}

func TestParallelRequestsFitTheirReservations(t *testing.T) {
	c := configured(t, metered("reserve: 500"))
	running := c.startAll(30, t0)
	equal(t, "admitted", len(running), 2)
	refused := c.start("/", t0)
	equal(t, "the others are told to come back soon", fmt.Sprint(refused.RetryAfter, refused.Limits[0].Needed, refused.Limits[0].Remaining), "1s 500 0")
	answer(running[0], t0, 200, "", tokens(0))
	answer(running[1], t0, 200, "", tokens(400))
	running = c.startAll(30, t0)
	equal(t, "what was not used is back", len(running), 1)
	answer(running[0], t0, 200, "", tokens(101))
	equal(t, "used up until midnight", c.start("/", t0).RetryAfter, 12*time.Hour)
}

func TestARouteThatHasNotReportedTakesOneRequestAtATime(t *testing.T) {
	c := configured(t, metered(""))
	first, second := c.start("/", t0), c.start("/", t0)
	equal(t, "the second waits", []bool{first.Verdict == schemas.Allow, second.AwaitsFirstReport()}, []bool{true, true})
	equal(t, "the first is told of its own limits only", len(first.Limits), 1)
	answer(first, t0, 400, "", nil)
	running := c.startAll(30, t0)
	equal(t, "a refusal by the service is no report", len(running), 1)
	answer(running[0], t0, 200, "", tokens(300))
	c.SetSnapshot(compile(t, metered("")))
	equal(t, "then each reserves what the first used", len(c.startAll(30, t0)), 2)
}

func TestARouteForgetsALargeRequest(t *testing.T) {
	c := configured(t, metered(""))
	for i, used := range []uint64{400, 10} {
		now := t0.Add(time.Duration(i) * 6 * time.Minute)
		answer(c.start("/", now), now, 200, "", tokens(used))
	}
	for after, want := range map[time.Duration]uint64{7 * time.Minute: 400, 16 * time.Minute: 10} {
		d := c.start("/", t0.Add(after))
		equal(t, after.String(), d.Limits[0].Needed, want)
		d.Release()
	}
}

func TestAMeterThatIsSeldomReportedDoesNotHoldItsRouteToOneRequest(t *testing.T) {
	c := configured(t, metered(""))
	for range maxSilent {
		answer(c.start("/", t0), t0, 200, "", nil)
	}
	equal(t, "admitted", len(c.startAll(3, t0)), 3)
}

func TestAFailedRequestGivesBackCeilingsAndMoneyButNotRates(t *testing.T) {
	text := priced(`prepaid: true, limits: {tenant: [{name: pace, rate: 9, per: 366d}, {name: calls, ceiling: 9, per: day},
		{name: tokens, meter: tokens, ceiling: 900, per: day}, {name: cap, spend: "9", per: month}]}`,
		`{name: Tokens, meter: tokens, unit: "0.01"}`, "meters: {tokens: {reserve: 100}}")
	c, restarted := configured(t, text), configured(t, text)
	c.fund("9")
	restarted.fund("9")
	early := c.start("/", t0)
	var saved bytes.Buffer
	equal(t, "save", c.Save(&saved, t0), nil)
	late := c.start("/", t0.Add(time.Second))
	now := t0.Add(2 * time.Second)
	records := []*schemas.Record{answer(early, now, 503, "", tokens(70)), answer(late, now, 500, "", tokens(70))}
	early.Finish(records[0])
	equal(t, "load", restarted.Load(&saved), nil)
	for _, r := range records {
		restarted.Restore(r)
	}
	for _, e := range []*client{c, restarted} {
		var left []uint64
		for _, l := range e.start("/", now).Limits {
			left = append(left, l.Remaining)
		}
		equal(t, "left after one more", left, []uint64{6, 8, 800, 8 * price.TicksPerUnit, 8 * price.TicksPerUnit})
	}
}

func TestIncludedUnitsAreServedWithNoBalance(t *testing.T) {
	c := configured(t, priced("prepaid: true", `{name: Calls, api: /, unit: "0.25", included: 1000}`, "cost: 3"))
	served := 0
	for d := c.start("/", t0); d.Verdict == schemas.Allow; d = c.start("/", t0) {
		served++
		answer(d, t0, 200, "", nil)
	}
	equal(t, "served", served, 333)
	d := c.start("/", t0)
	equal(t, "refusal", fmt.Sprint(d.Scope, " ", d.RetryAfter, " ", d.Limits[0].Needed, " ", d.Limits[0].Currency), "balance 0s 50000000 USD")
	equal(t, "a route with no charge", c.start("/free", t0).Verdict, schemas.Allow)
	c.fund("0.50")
	r := answer(c.start("/", t0), t0, 200, "", nil)
	equal(t, "the last free unit, and two that are paid", fmt.Sprint(r.Meters), "map[gate:balance:USD:0.5 gate:included:Calls:units:1 gate:paid:Calls:units:2]")
	equal(t, "next month", c.start("/", t0.AddDate(0, 1, 0)).Verdict, schemas.Allow)
}

const modelCharges = `
	{name: In, meter: input_tokens, unit: "0.001"}, {name: Written, meter: cache_write_tokens, unit: "0.002"},
	{name: Small, meter: output_tokens, where: {model: small}, unit: "0.01"},
	{name: Large, meter: output_tokens, where: {model: "large-*"}, unit: "0.03"},
	{name: Newest, meter: output_tokens, where: {model: large-2}, unit: "0.005"}`

func TestAModelRequestReservesItsDearestAnswerAndPaysForItsOwn(t *testing.T) {
	c := configured(t, priced("prepaid: true", modelCharges, "usage: openai"))
	c.req.MaxInput, c.req.MaxOutput = 100, 10
	c.fund("1.10")
	running := c.startAll(5, t0)
	equal(t, "admitted", len(running), 2)
	equal(t, "100 written and 10 of large-2", running[0].Limits[0].Needed, 55_000_000)
	r := answer(running[0], t0, 200, "small", map[string]uint64{"input_tokens": 20, "output_tokens": 5})
	equal(t, "paid", r.Meters[schemas.BalanceMeter("USD")].String(), "0.07")
	r = answer(running[1], t0, 200, "large-1", map[string]uint64{"output_tokens": 40})
	equal(t, "past its reservation", fmt.Sprint(r.Meters[schemas.BalanceMeter("USD")], r.Meters[schemas.OverrunMeter("USD")]), "1.2 0.65")
	equal(t, "overdrawn", c.start("/", t0).Scope, schemas.ScopeBalance)
}

func TestAGrantEndsAtItsTimeWithNoWordFromTheBooks(t *testing.T) {
	c := configured(t, priced("prepaid: true", `{name: Calls, unit: "1"}`, "cost: 1"))
	c.fund("5", allocator.LaterExtra{FromUS: t0.UnixMicro() + 1, Extra: 2 * price.TicksPerUnit})
	answer(c.start("/", t0), t0, 200, "", nil)
	equal(t, "admitted afterwards", len(c.startAll(9, t0.Add(time.Microsecond))), 1)
}

func TestALoneNodeTakesItsBalancesFromTheBooksAfterARestart(t *testing.T) {
	c := configured(t, priced("prepaid: true", `{name: Calls, unit: "1"}`, "cost: 1"))
	c.fund("10")
	r := answer(c.start("/", t0), t0, 200, "", nil)
	restarted := configured(t, priced("prepaid: true", `{name: Calls, unit: "1"}`, "cost: 1"))
	restarted.Restore(r)
	restarted.RestoreLost(100, t0.UnixMicro())
	restarted.Restored(t0)
	restarted.fund("10")
	equal(t, "in doubt", len(restarted.startAll(1, t0)), 0)
	restarted.RecountBalance("t", "USD", 3*price.TicksPerUnit)
	answer(restarted.start("/", t0), t0, 200, "", nil)
	restarted.RecountBalance("t", "USD", 4*price.TicksPerUnit)
	equal(t, "left", len(restarted.startAll(20, t0)), 5)
}

func TestTheLowerOfATenantsCapAndItsPlansHolds(t *testing.T) {
	for own, want := range map[price.Decimal]string{"2": "2 own-cap", "7": "5 budget"} {
		c := configured(t, priced(`limits: {tenant: {name: budget, spend: "5", per: month}}`, `{name: Calls, unit: "1"}`, "cost: 1"))
		s, err := c.Snapshot().Apply(2, []rules.Object{{Kind: rules.KindTenant, ID: "t", Body: fmt.Appendf(nil, `{"plan": "p", "own_cap": %q}`, own)}})
		equal(t, "error", err, nil)
		c.SetSnapshot(s)
		equal(t, "admitted, and by what", fmt.Sprint(len(c.startAll(9, t0)), " ", c.start("/", t0).Policy), want)
	}
}

func TestALateOutcomeIsChargedToTheBalance(t *testing.T) {
	c := configured(t, priced("prepaid: true", `{name: Tokens, meter: tokens, unit: "0.01"}`, "meters: {tokens: {reserve: 100}}"))
	c.fund("1.50")
	d, r := c.start("/", t0), &schemas.Record{Kind: schemas.KindAmendment, TimeUS: t0.UnixMicro(), Meters: map[string]schemas.Quantity{"tokens": {Whole: 60}}}
	d.Fill(r, 200)
	d.ReleaseSlots()
	equal(t, "it still has its reservation", c.start("/", t0).Limits[0].Remaining, 50_000_000)
	d.Release()
	c.SettleLate(r, t0)
	c.ChargeLate(r)
	equal(t, "left", c.start("/", t0).Limits[0].Remaining, 90_000_000)
}

func TestAPrepaidRequestDoesNotAllocate(t *testing.T) {
	c := configured(t, priced(`prepaid: true, limits: {credential: {spend: "900", per: day}}`, `{name: Calls, unit: "0.01", included: 5}`, "cost: 1"))
	c.fund("900")
	var r schemas.Record
	equal(t, "allocations", testing.AllocsPerRun(20, func() {
		r = schemas.Record{TimeUS: t0.UnixMicro()}
		c.send(1, t0, 0)
		c.d.Fill(&r, 200)
		c.d.Finish(&r)
	}), 0)
	equal(t, "the last one paid", r.Meters[schemas.BalanceMeter("USD")].String(), "0.01")
}

// The books' price of the records is the judge.
func TestRequestsThatKeepToTheirMaximaNeverOverdraw(t *testing.T) {
	text := priced("prepaid: true", modelCharges+`, {name: Extra, meter: output_tokens, unit: "0.0000000137", included: 70},
		{name: Calls, model: graduated, tiers: [{up_to: 3, unit: "0"}, {unit: "0.02"}]}`, "usage: openai")
	rapid.Check(t, func(rt *rapid.T) {
		c, granted := configured(t, text), rapid.Uint64Range(0, 6).Draw(rt, "dollars")
		c.fund(price.Decimal(fmt.Sprint(granted)))
		var resolved Decision
		c.Resolve(&c.req, t0, &resolved)
		tariff := resolved.standing.Tariff
		used, running := make([]schemas.Quantity, len(tariff.Rates)), []*Decision(nil)
		for range 60 {
			if len(running) == 0 || rapid.Bool().Draw(rt, "start") {
				c.req.MaxInput, c.req.MaxOutput = rapid.Uint64Range(1, 99).Draw(rt, "input"), rapid.Uint64Range(1, 30).Draw(rt, "output")
				running = append(running, c.startAll(1, t0)...)
				continue
			}
			i := rapid.IntRange(0, len(running)-1).Draw(rt, "which")
			d := running[i]
			running = append(running[:i], running[i+1:]...)
			written := rapid.Uint64Range(0, d.maxInput).Draw(rt, "written")
			r := answer(d, t0, 200, rapid.SampledFrom([]string{"small", "large-1", "large-2", "other"}).Draw(rt, "model"), map[string]uint64{
				"cache_write_tokens": written, "input_tokens": d.maxInput - written, "output_tokens": rapid.Uint64Range(0, d.maxOutput).Draw(rt, "answer"),
			})
			for j := range used {
				used[j] = used[j].Plus((&routeRate{Rate: &tariff.Rates[j]}).quantity(r))
			}
		}
		terms := price.Price{Currency: "USD"}
		for _, rate := range tariff.Rates {
			terms.Charges = append(terms.Charges, *rate.Charge)
		}
		// An invoice may round each line up by half a cent.
		if _, cents, err := price.Lines(&terms, price.Whole(), used); err != nil || uint64(cents) > 100*granted+uint64(len(used))/2 {
			rt.Fatalf("%d cents were spent of %d dollars: %v", cents, granted, err)
		}
	})
}
