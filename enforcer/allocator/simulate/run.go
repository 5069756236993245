package simulate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// start is in the middle of a month, so that no run of under two weeks meets a ceiling's end.
var start = time.Date(2026, 1, 15, 0, 0, 0, 0, time.UTC)

// Result sets the fleet beside one ideal bucket for each limit, and beside nodes that
// each have a fixed share of it. All three get the same requests.
type Result struct {
	Tollbook Parts `json:"tollbook"`
	Ideal    Parts `json:"ideal"`
	Shares   Parts `json:"shares"`
	// What one node sends in a second: calls, and the asks in them.
	Calls float64 `json:"calls_per_node_second"`
	Asks  float64 `json:"asks_per_node_second"`
	// For each request: the asks, those of them that were for ceilings, and the keys in the watchlists that nodes were sent.
	AsksPerRequest        float64 `json:"asks_per_request"`
	CeilingAsksPerRequest float64 `json:"ceiling_asks_per_request"`
	WatchedPerRequest     float64 `json:"watched_per_request"`
	// DebtsPerRequest counts the small debts on ceilings that nodes still keep at the end. Each may yet cost an ask.
	DebtsPerRequest float64 `json:"debts_per_request"`
	// CeilingLagUS is how long after an ideal counter the fleet used up the ceiling, if both did.
	CeilingLagUS *int64 `json:"ceiling_lag_us"`
}

// Check says what is out of bounds in a scenario, in the words of the command's flags.
func (s *Scenario) Check() error {
	const maxRequests, maxFaults = 200_000_000, 10_000
	within := func(name string, value, least, most float64) error {
		if value >= least && value <= most {
			return nil
		}
		return fmt.Errorf("%s must be from %.12g to %.12g", name, least, most)
	}
	f := &s.Faults
	err := errors.Join(
		within("--nodes", float64(s.Nodes), 1, MaxNodes), within("--keys", float64(s.Keys), 1, 1_000_000),
		within("--duration, in seconds,", s.Duration.Seconds(), 1, 86_400), within("--burst", float64(s.Limit.Burst), 1, 1e15),
		within("--ceiling", float64(s.Ceiling), 0, 1e15), within("--load", s.Load, 0, 1e6), within("--background", s.Background, 0, 1e7),
		within("--loss", s.Network.Loss, 0, 1), within("--repeats", s.Network.Repeats, 0, 1),
		within("--delay, in seconds,", s.Network.RoundTrip.Seconds(), 0, 10), within("--wait-budget, in seconds,", s.Network.WaitBudget.Seconds(), 0, 1),
		within("--skew, in seconds,", f.Skew.Seconds(), 0, 3600),
		within("each count of faults", float64(min(f.Restarts, f.Handovers, f.Splits, f.Partitions, f.Deaths, f.Crashes, f.Outages, f.Steps)), 0, maxFaults),
	)
	if err != nil {
		return err
	}
	return errors.Join(
		within("each count of faults", float64(max(f.Restarts, f.Handovers, f.Splits, f.Partitions, f.Deaths, f.Crashes, f.Outages, f.Steps)), 0, maxFaults),
		within("the number of requests in the run", (s.Load*s.Limit.perSecond()+s.Background)*s.Duration.Seconds(), 0, maxRequests),
	)
}

// Run simulates a scenario that passes [Scenario.Check]. progress, if not nil, is told of each simulated second.
func Run(ctx context.Context, s Scenario, progress func(done time.Duration)) (Result, error) {
	snapshot, err := rules.Compile(1, s.config())
	if err != nil {
		return Result{}, fmt.Errorf("the scenario's limits: %w", err)
	}
	startUS := start.UnixMicro()
	var earlyUS int64
	if s.Roomy { // a real node serves only once it has its right to the standby
		earlyUS = 3 * secondUS
	}
	fleet := NewFleet(snapshot, s.Nodes, s.Network, s.Seed, startUS-earlyUS)
	if s.Ceiling > 0 || s.Roomy {
		fleet.keepStandby()
	}
	if s.Ceiling > 0 && s.Faults != (Faults{}) {
		fleet.keepRecords()
	}
	if s.Roomy {
		fleet.RunUntil(startUS)
	}
	fleet.schedule(s.Faults, s.Duration)
	ours, ideal, shares := newScorer(&s), newScorer(&s), newScorer(&s)
	shared, sharedCeiling := newBuckets(&s, s.Nodes), make([]int64, s.Nodes)

	requests, dones := make([]enforcer.Request, keysPerTenant+s.Keys), make([]func(Outcome), keysPerTenant+s.Keys)
	for key := range requests {
		requests[key] = enforcer.Request{Key: secret(key), Method: "GET", Path: "/v1/users"}
		dones[key] = func(o Outcome) {
			if ours.addOutcome(key, o, o.TimeUS-startUS); s.Faults.Lasting > 0 && isSubject(key) && o.Verdict == schemas.Allow {
				fleet.Hold(time.Duration(fleet.random.Int64N(int64(s.Faults.Lasting))))
			} else {
				o.Finish(&schemas.Record{TimeUS: o.NodeUS})
			}
		}
	}
	var seconds int64
	for a := range s.arrivals {
		if a.atUS/secondUS > seconds {
			seconds = a.atUS / secondUS
			if ctx.Err() != nil {
				return Result{}, ctx.Err()
			}
			if progress != nil {
				progress(time.Duration(seconds) * time.Second)
			}
		}
		fleet.RunUntil(startUS + a.atUS)
		fleet.Decide(a.node, &requests[a.key], dones[a.key])

		ideal.add(a.key, haveRoom(ideal.reference.of(a.key, 0, a.atUS)) && ideal.ceilingHasRoom(a.key), a.atUS)
		levels, counted := shared.of(a.key, a.node, a.atUS), isSubject(a.key) && s.Ceiling > 0
		admitted := haveRoom(levels) && (!counted || sharedCeiling[a.node] < s.Ceiling/int64(s.Nodes))
		shares.add(a.key, admitted, a.atUS)
		if admitted {
			spend(levels)
			if counted {
				sharedCeiling[a.node]++
			}
		}
	}
	fleet.Drain()

	nodeSeconds := float64(s.Nodes) * s.Duration.Seconds()
	result := Result{
		Tollbook: ours.result(ideal), Shares: shares.result(ideal), Ideal: ideal.result(ideal),
		Calls: float64(fleet.Calls) / nodeSeconds, Asks: float64(fleet.Asks) / nodeSeconds,
	}
	if s.Roomy { // so that the debts on ceilings that nodes report within a minute are counted
		fleet.RunUntil(fleet.nowUS + time.Minute.Microseconds())
	}
	all := float64(max(result.Tollbook.Subject.Requests+result.Tollbook.Others.Requests, 1))
	result.AsksPerRequest, result.CeilingAsksPerRequest = float64(fleet.Asks)/all, float64(fleet.CeilingAsks)/all
	result.WatchedPerRequest = float64(fleet.Watched) / all
	result.DebtsPerRequest = float64(fleet.debts()) / all
	if ours.ceilingUsedUS > 0 && ideal.ceilingUsedUS > 0 {
		result.CeilingLagUS = new(ours.ceilingUsedUS - ideal.ceilingUsedUS)
	}
	return result, nil
}

func (t *scorer) addOutcome(key int, o Outcome, atUS int64) {
	t.add(key, o.Verdict == schemas.Allow, atUS)
	if o.WaitedUS > 0 {
		t.figures(key).Waited++
	}
	if o.Degraded {
		t.figures(key).Degraded++
	}
}
