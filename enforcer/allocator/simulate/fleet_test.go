package simulate

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/schemas"
)

// rig is a fleet whose callers are named by a proxy, so that they need no keys.
type rig struct {
	*Fleet
	t *testing.T
	// hold is how long an allowed request lasts. With none, it ends at once with these meters.
	hold   time.Duration
	meters map[string]schemas.Quantity
	last   enforcer.Decision // its public fields
}

func compile(t *testing.T, number uint64, yaml string) *rules.Snapshot {
	cfg, _, err := config.Parse("test.yaml", []byte("trusted_proxies: [10.0.0.1]\nidentity: {tenant_header: X-Tenant, default_plan: p}\n"+yaml))
	if err != nil {
		t.Fatal(err)
	}
	snapshot, err := rules.Compile(number, cfg)
	if err != nil {
		t.Fatal(err)
	}
	return snapshot
}

func plan(tenantLimits string) string {
	return "plans: {p: {limits: {tenant: " + tenantLimits + "}}}\n"
}

func newRig(t *testing.T, nodes int, yaml string) *rig {
	return &rig{Fleet: NewFleet(compile(t, 1, yaml), nodes, DefaultNetwork(), 1, start.UnixMicro()), t: t}
}

func (r *rig) sleep(d time.Duration) { r.RunUntil(r.nowUS + d.Microseconds()) }

func (r *rig) send(node int, tenant, path string, done func(Outcome)) {
	r.Decide(node%len(r.nodes), &enforcer.Request{Tenant: tenant, Method: "GET", Path: path}, func(o Outcome) {
		r.last = enforcer.Decision{Verdict: o.Verdict, Policy: o.Policy, RetryAfter: o.RetryAfter, Degraded: o.Degraded,
			Limits: slices.Clone(o.Limits), Shadow: slices.Clone(o.Shadow)}
		if done(o); r.hold > 0 && o.Verdict == schemas.Allow {
			r.Hold(r.hold)
		} else {
			o.Finish(&schemas.Record{TimeUS: o.NodeUS, Status: 200, Meters: r.meters})
		}
	})
}

// ask waits for one request's verdict.
func (r *rig) ask(node int, path string) (allowed bool) {
	r.send(node, "contoso", path, func(o Outcome) { allowed = o.Verdict == schemas.Allow })
	r.Drain()
	return allowed
}

// inTurn sends requests one after another, to one node after another, and counts those that are allowed.
func (r *rig) inTurn(requests int, path string) (allowed int) {
	for i := range requests {
		if r.ask(i, path) {
			allowed++
		}
		r.sleep(2 * time.Millisecond)
	}
	return allowed
}

// steady sends an even stream, spread over some nodes.
func (r *rig) steady(perSecond int, span time.Duration, nodes ...int) (allowed, degraded int) {
	for i := range int(float64(perSecond) * span.Seconds()) {
		r.send(nodes[i%len(nodes)], "contoso", "/", func(o Outcome) {
			if o.Verdict == schemas.Allow {
				allowed++
			}
			if o.Degraded {
				degraded++
			}
		})
		r.sleep(time.Second / time.Duration(perSecond))
	}
	r.Drain()
	return allowed, degraded
}

func (r *rig) want(what string, got, least, most int) {
	r.t.Helper()
	if got < least || got > most {
		r.t.Errorf("%s: %d, want %d to %d", what, got, least, most)
	}
}

func TestARefusalOnOneShardSpendsNothingOnAnother(t *testing.T) {
	r := newRig(t, 20, plan("{ceiling: 100, per: month}")+`
services: {s: {routes: [{api: /scarce}, {api: /}]}}
rules: {scarce: {scope: {api: /scarce}, limit: {rate: 5, per: 1h}, mode: ENFORCE}}`)
	allowed := 0
	for i := range 50 {
		r.send(i, "contoso", "/scarce", func(o Outcome) {
			if o.Verdict == schemas.Allow {
				allowed++
			}
		})
	}
	r.Drain()
	r.want("allowed of 50 at once", allowed, 5, 5)
	r.sleep(10 * time.Millisecond)
	r.want("left of the ceiling", r.inTurn(120, "/"), 95, 95)
}

func TestRemainingAndRetryAfterAreTheFleets(t *testing.T) {
	r := newRig(t, 6, plan("[{name: rate, rate: 6, per: 1m}, {name: month, ceiling: 1000, per: month}]"))
	for i := range 6 {
		if !r.ask(i, "/") || r.last.Limits[0].Remaining != uint64(5-i) || r.last.Limits[1].Remaining != uint64(999-i) {
			t.Fatalf("request %d: %+v", i, r.last)
		}
	}
	if r.ask(0, "/") || r.last.Policy != "rate" || r.last.RetryAfter < 9900*time.Millisecond || r.last.RetryAfter > 10*time.Second {
		t.Fatalf("%+v", r.last)
	}
	if r.sleep(r.last.RetryAfter); !r.ask(3, "/") {
		t.Errorf("a retry on time, at another node: %+v", r.last)
	}
}

func TestACostIsMetWholeOrNotAtAll(t *testing.T) {
	r := newRig(t, 3, plan("{rate: 25, per: 1h}")+"services: {s: {routes: [{api: /big, cost: 10}, {api: /}]}}")
	r.want("large requests", r.inTurn(6, "/big"), 2, 2)
	r.sleep(2 * time.Second)
	r.want("small ones after them", r.inTurn(9, "/"), 5, 5)
}

func TestTrafficThatMovesGetsItsRateAndNoMore(t *testing.T) {
	r := newRig(t, 5, plan("{rate: 1000, per: 1s}"))
	before, _ := r.steady(2000, 5*time.Second, 0)
	moving, _ := r.steady(2000, 2*time.Second, 1)
	after, _ := r.steady(2000, 4*time.Second, 1)
	r.want("in the 4 s that follow 2 s after the move", after, 3750, 4250)
	r.want("in all", before+moving+after, 11_500, 12_000)
}

func TestASpentHourlyLimitOutlivesItsOwner(t *testing.T) {
	for name, fault := range map[string]func(*rig){
		"killed at once":                func(r *rig) { r.killAllocator() },
		"killed when nodes have forgot": func(r *rig) { r.sleep(30 * time.Second); r.killAllocator() },
		"stopped":                       func(r *rig) { r.handOver() },
		"doubled":                       func(r *rig) { r.sleep(2 * time.Second); r.split() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 5, plan("{rate: 100, per: 1h, failMode: STATIC}"))
			r.want("before", r.inTurn(150, "/"), 90, 100)
			fault(r)
			r.sleep(4 * time.Second)
			r.want("after", r.inTurn(150, "/"), 0, 10)
			r.sleep(11 * time.Second)
			r.send(0, "fabrikam", "/", func(o Outcome) { r.want("left to a newcomer", int(o.Limits[0].Remaining), 99, 99) })
			r.Drain()
		})
	}
}

func TestAHandoverLosesNothingOfACeiling(t *testing.T) {
	r := newRig(t, 5, plan("{ceiling: 5000, per: month}"))
	before, _ := r.steady(1000, 2*time.Second, 0, 1, 2, 3, 4)
	r.handOver()
	after, degraded := r.steady(1000, 4*time.Second, 0, 1, 2, 3, 4)
	r.want("admitted", before+after, 5000, 5000)
	r.want("degraded", degraded, 0, 0)
}

func TestSlotsAreTheFleetsAndComeBackFromADeadNode(t *testing.T) {
	r := newRig(t, 4, plan("{concurrency: 20}"))
	r.hold = time.Minute
	r.want("held at once", r.inTurn(40, "/"), 20, 20)
	r.sleep(10 * time.Second)
	r.want("while they are in flight", r.inTurn(8, "/"), 0, 0)
	r.killNode(0)
	r.sleep(4 * time.Second)
	r.want("those of the dead node", r.inTurn(40, "/"), 5, 5)
	r.killAllocator()
	r.sleep(4 * time.Second)
	r.want("under a new owner", r.inTurn(8, "/"), 0, 0)
	r.sleep(time.Minute)
	r.want("after all have ended", r.inTurn(40, "/"), 20, 20)
}

func TestOneSlotPassesFromNodeToNode(t *testing.T) {
	r := newRig(t, 4, plan("{concurrency: 1}"))
	r.hold = 5 * time.Millisecond
	for i := range 100 {
		if !r.ask(i, "/") {
			t.Fatalf("request %d: %+v", i, r.last)
		}
		r.sleep(15 * time.Millisecond)
	}
}

func TestFailModes(t *testing.T) {
	for limit, admitted := range map[string][2]int{
		"{rate: 1000, per: 1s}":                   {20_000, 20_000},
		"{rate: 1000, per: 1s, failMode: STATIC}": {9700, 10_300},
		"{ceiling: 1000000, per: month}":          {0, 0},
	} {
		t.Run(limit, func(t *testing.T) {
			r := newRig(t, 5, plan(limit))
			uneven := []int{0, 0, 0, 0, 0, 0, 1, 1, 2, 3}
			r.steady(2000, 5*time.Second, uneven...)
			r.stop(r.owner)
			r.steady(2000, 4*time.Second, uneven...)
			allowed, degraded := r.steady(2000, 10*time.Second, uneven...)
			r.want("admitted", allowed, admitted[0], admitted[1])
			r.want("degraded", degraded, 20_000, 20_000)

			r.replace(r.owner, 0)
			r.sleep(time.Second)
			allowed, degraded = r.steady(500, 4*time.Second, uneven...)
			r.want("admitted under the limit, afterwards", allowed, 2000, 2000)
			r.want("degraded afterwards", degraded, 0, 0)
		})
	}
}

func TestAnOutageDoesNotRefillASpentStaticLimit(t *testing.T) {
	r := newRig(t, 3, plan("{rate: 90, per: 24h, failMode: STATIC}"))
	r.inTurn(150, "/")
	r.sleep(time.Minute)
	r.stop(r.owner)
	r.sleep(time.Second)
	r.want("admitted", r.inTurn(150, "/"), 0, 3)
}

func TestStaticSharesOfLessThanARequestAddUp(t *testing.T) {
	r := newRig(t, 200, plan("{rate: 3, per: 1s, failMode: STATIC}"))
	r.stop(r.owner)
	r.sleep(time.Second)
	all := r.allNodes()
	allowed, _ := r.steady(100, 20*time.Second, all...)
	r.want("admitted of a flood that no shard had seen", allowed, 60, 63+allocator.Advance*len(all))
	allowed, _ = r.steady(100, 100*time.Second, all...)
	r.want("admitted once the advance is spent", allowed, 270, 330)
}

func TestASilentAllocatorOpensTheBreaker(t *testing.T) {
	r := newRig(t, 1, plan("{rate: 3, per: 1s}"))
	r.sleep(time.Second)
	r.nodes[0].cutUntilUS = r.nowUS + 10*secondUS
	r.steady(100, time.Second, 0)
	calls := r.Calls
	r.send(0, "contoso", "/", func(o Outcome) {
		if o.WaitedUS > 0 || !o.Degraded || o.Verdict != schemas.Allow {
			t.Errorf("%+v", o.Decision)
		}
	})
	r.steady(100, 5*time.Second, 0)
	r.want("probes in 5 s", int(r.Calls-calls), 45, 55)
	r.sleep(4500 * time.Millisecond)
	_, degraded := r.steady(100, time.Second, 0)
	r.want("degraded once it answers", degraded, 0, 0)
}

func TestAMeterIsChargedToTheFleet(t *testing.T) {
	for _, limit := range []string{"rate: 1000, per: 24h", "ceiling: 1000, per: month"} {
		r := newRig(t, 5, plan("{meter: tokens, "+limit+"}")+"services: {s: {routes: [{api: /, meters: {tokens: {header: X-Tokens}}}]}}")
		r.meters = map[string]schemas.Quantity{"tokens": {}}
		for node := range r.nodes { // until a node has seen one answer, the tenant's requests take turns
			r.ask(node, "/")
			r.sleep(time.Second)
		}
		r.want("requests that used nothing", r.inTurn(1500, "/"), 1500, 1500)
		r.sleep(15 * time.Second)
		r.meters = map[string]schemas.Quantity{"tokens": {Whole: 300}}
		r.want("requests of 300", r.inTurn(20, "/"), 4, 4)
	}
}

func TestAShadowRuleMarksWhatTheFleetWouldRefuse(t *testing.T) {
	r := newRig(t, 10, plan("[]")+"rules: {trial: {scope: {tenant: '*'}, limit: {rate: 4, per: 1h}}}")
	for i := range 10 {
		if !r.ask(i, "/") || (len(r.last.Shadow) == 1) != (i >= 4) {
			t.Fatalf("request %d: %+v", i, r.last)
		}
	}
}

func TestAChangedLimitKeepsWhatWasSpent(t *testing.T) {
	for _, limit := range []string{"{rate: %d, per: 24h}", "{ceiling: %d, per: month}"} {
		r := newRig(t, 3, plan(fmt.Sprintf(limit, 1000)))
		change := func(number uint64, size int) {
			for _, n := range r.nodes {
				n.enforcer.SetSnapshot(compile(t, number, plan(fmt.Sprintf(limit, size))))
			}
		}
		r.want(limit+" at first", r.inTurn(990, "/"), 990, 990)
		change(2, 995)
		r.want(limit+" lowered", r.inTurn(30, "/"), 5, 10)
		r.sleep(2 * time.Second)
		change(3, 1000)
		r.want(limit+" raised again", r.inTurn(30, "/"), 0, 5)
	}
}

func TestACeilingTurnsOverWithItsPeriod(t *testing.T) {
	r := newRig(t, 4, plan("{ceiling: 500, per: hour}"))
	r.sleep(time.Hour - 2*time.Second)
	byHour := map[int64]int{}
	for i := range 4000 {
		r.send(i, "contoso", "/", func(o Outcome) {
			if o.Verdict == schemas.Allow {
				byHour[(o.NodeUS-start.UnixMicro())/time.Hour.Microseconds()]++
			}
		})
		r.sleep(time.Millisecond)
	}
	r.want("in the first hour", byHour[0], 500, 500)
	r.want("in the second", byHour[1], 500, 500)
}

func TestTheFleetShedsByTierWhereverTheTiersArrive(t *testing.T) {
	for _, capacity := range []string{"{rate: 1000, per: 1s}", "{concurrency: 50}"} {
		t.Run(capacity, func(t *testing.T) {
			r := newRig(t, 20, `
plans: {p: {tier: free}, team: {tier: paid}, large: {tier: enterprise}}
tenants: {paid: {plan: team}, enterprise: {plan: large}}
services: {s: {capacity: `+capacity+`, routes: [{api: /}]}}`)
			r.hold = 50 * time.Millisecond
			second := func() map[string]int {
				served := map[string]int{}
				for i := range 3000 { // 600 enterprise, 900 paid and 1,500 free, each on nodes of its own
					tenant := [10]string{"enterprise", "free", "paid", "free", "paid", "free", "enterprise", "free", "paid", "free"}[i%10]
					r.send(i, tenant, "/", func(o Outcome) {
						if o.Verdict == schemas.Allow {
							served[tenant]++
						}
					})
					r.sleep(time.Second / 3000)
				}
				return served
			}
			for range 3 {
				second()
			}
			for range 10 {
				served := second()
				r.want("enterprise", served["enterprise"], 600, 600)
				r.want("paid", served["paid"], 330, 450)
				r.want("free", served["free"], 0, 0)
			}
			r.sleep(5 * time.Second)
			allowed, _ := r.steady(800, 5*time.Second, 0, 1, 2, 3, 4)
			r.want("free, once there is room", allowed, 4000, 4000)
		})
	}
}

func TestAnIdleFleetForgetsItsLeases(t *testing.T) {
	r := newRig(t, 5, plan("[{name: a, rate: 100, per: 1s}, {name: b, ceiling: 1000, per: day}, {name: c, concurrency: 5}]")+
		"services: {s: {capacity: {concurrency: 10}, routes: [{api: /}]}}")
	r.inTurn(100, "/")
	r.sleep(20 * time.Second)
	for _, n := range r.nodes {
		r.want("a node's leases", n.leases.Status(r.nowUS).Leases, 0, 0)
	}
	r.want("timers", len(r.events), 0, 0)
}
