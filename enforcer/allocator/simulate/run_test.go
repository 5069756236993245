package simulate

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"
)

// small is a scenario with little other traffic, so that it is quick.
func small(nodes int, limit Rate, load float64, shape Shape) Scenario {
	s := scenario(nodes, limit, load, shape)
	s.Keys, s.Background, s.Duration = 100, 50, 30*time.Second
	return s
}

func run(t testing.TB, s Scenario) Result {
	t.Helper()
	if err := s.Check(); err != nil {
		t.Fatal(err)
	}
	r, err := Run(t.Context(), s, nil)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestRatesHoldAndCanBeUsed(t *testing.T) {
	for _, s := range []Scenario{
		small(5, perSecond(3), 3, Even), small(500, perSecond(3), 3, Even),
		small(50, perSecond(100), 10, Zipf), small(5, perSecond(1000), 2, Moving), small(50, perSecond(1000), 2, Steps),
		small(50, perSecond(1000), 0.8, Moving), small(50, perSecond(100), 0.8, Even),
	} {
		t.Run(fmt.Sprint(s.Limit.Rate, "/", s.Nodes, "/", s.Shape, "/", s.Load), func(t *testing.T) {
			r, goodput := run(t, s), 0.99
			if s.Shape == Steps {
				goodput = 0.95
			}
			for _, f := range []Figures{r.Tollbook.Subject, r.Tollbook.Others} {
				if f.OvershootP99 > 0.02 || f.Goodput < goodput || f.Degraded > 0 {
					t.Errorf("%+v", f)
				}
			}
			if s.Load < 1 && r.Tollbook.Subject.FalseRefusals > 0.001 || r.Tollbook.Others.FalseRefusals > 0.001 {
				t.Errorf("%+v", r.Tollbook)
			}
		})
	}
}

func TestTheMeasuresCatchFixedShares(t *testing.T) {
	if r := run(t, small(500, perSecond(3), 10, Even)); r.Shares.Subject.OvershootP99 < 1 || r.Ideal.Subject.OvershootMax > 0 {
		t.Errorf("a token on each of 500 nodes: %+v", r)
	}
	if r := run(t, small(50, perSecond(1000), 0.8, Moving)); r.Shares.Subject.Goodput > 0.5 || r.Shares.Subject.FalseRefusals < 0.5 {
		t.Errorf("a hot node with a 50th of the limit: %+v", r)
	}
}

func TestLostAndRepeatedMessagesCountOnce(t *testing.T) {
	s := small(20, perSecond(200), 2, Even)
	s.Network.Loss, s.Network.Repeats = 0.05, 0.5
	if f := run(t, s).Tollbook.Subject; f.OvershootP99 > 0.02 || f.Goodput < 0.98 {
		t.Errorf("%+v", f)
	}
}

func TestLimitsHoldWhateverTheNodesClocksSay(t *testing.T) {
	s := small(5, perSecond(200), 2, Even)
	s.Faults = Faults{Skew: 30 * time.Second, Steps: 10}
	if f := run(t, s).Tollbook.Subject; f.OvershootMax > 0.02 || f.Goodput < 0.95 {
		t.Errorf("%+v", f)
	}
}

func TestABudgetOfZeroNeverWaits(t *testing.T) {
	s := small(5, perSecond(1000), 2, Even)
	s.Network.WaitBudget = 0
	if r := run(t, s).Tollbook; r.Subject.Waited+r.Others.Waited > 0 || r.Subject.OvershootP99 > 0.02 || r.Subject.Goodput < 0.99 {
		t.Errorf("%+v", r)
	}
}

func TestASeedGivesOneRun(t *testing.T) {
	s := faulty(7)
	if first, second := run(t, s), run(t, s); !reflect.DeepEqual(first, second) {
		t.Errorf("%+v\n%+v", first, second)
	}
}

// withCeiling has demand for the ceiling about three times over, at a rate that seldom binds.
func withCeiling(seed uint64, duration time.Duration) (Scenario, *rand.Rand) {
	random := rand.New(rand.NewPCG(seed, 0))
	rate := int64(2 << random.IntN(7))
	s := small(1+random.IntN(12), perSecond(rate), 0.6, Shapes()[random.IntN(len(Shapes()))])
	s.Seed, s.Duration, s.Keys, s.Background = seed, duration, 1, 0
	s.Ceiling = 1 + random.Int64N(rate*int64(duration.Seconds())/4)
	return s, random
}

func faulty(seed uint64) Scenario {
	s, random := withCeiling(seed, 40*time.Second)
	s.Network.Loss, s.Network.Repeats = 0.2*random.Float64(), 0.2*random.Float64()
	s.Network.RoundTrip <<= random.IntN(8)
	s.Network.WaitBudget *= time.Duration(random.IntN(2))
	s.Static = random.IntN(2) == 0
	s.Faults = Faults{
		Restarts: random.IntN(3), Handovers: random.IntN(3), Splits: random.IntN(4), Partitions: random.IntN(3), Deaths: random.IntN(6),
		Crashes: random.IntN(6), Outages: random.IntN(3),
		Skew: 30 * time.Second, Steps: random.IntN(5), Doubt: 0.3 * random.Float64(),
		Losses: random.IntN(2) * random.IntN(3), Lasting: time.Duration(random.IntN(2)*random.IntN(15)) * time.Second,
	}
	return s
}

var faultRuns = flag.Uint64("runs", 200, "how many seeds TestNoFaultExceedsACeiling tries; its variant with shelved debts tries a hundredth")

func TestNoFaultExceedsACeiling(t *testing.T) {
	var used, usedUp float64
	runs := float64(*faultRuns)
	for seed := range *faultRuns {
		s := faulty(seed)
		admitted := int64(run(t, s).Tollbook.Subject.Admitted)
		if admitted > s.Ceiling {
			t.Errorf("seed %d admitted %d of a ceiling of %d", seed, admitted, s.Ceiling)
		}
		if used += float64(admitted) / float64(s.Ceiling); admitted == s.Ceiling {
			usedUp++
		}
	}
	t.Logf("a run used %.1f%% of its ceiling on average, and %.0f of %.0f used it all", 100*used/runs, usedUp, runs)
	if usedUp < runs/10 {
		t.Error("too few runs came near enough to their ceiling to test it")
	}
}

func TestACeilingIsUsedUpWithinASecondOfAnIdealCounter(t *testing.T) {
	var scenarios []Scenario
	for seed := range uint64(100) {
		s, _ := withCeiling(seed, 20*time.Second)
		scenarios = append(scenarios, s)
	}
	for _, nodes := range []int{50, 500} {
		s := small(nodes, perSecond(10_000), 0.5, Moving)
		s.Duration, s.Ceiling = 9*time.Second, 30_000
		scenarios = append(scenarios, s)
	}
	var worstUS int64
	for _, s := range scenarios {
		r := run(t, s)
		if int64(r.Ideal.Subject.Admitted) < s.Ceiling {
			continue
		}
		if int64(r.Tollbook.Subject.Admitted) != s.Ceiling || *r.CeilingLagUS > secondUS {
			t.Fatalf("%+v\ngave %+v", s, r)
		}
		worstUS = max(worstUS, *r.CeilingLagUS)
	}
	t.Logf("the longest lag was %d µs", worstUS)
}
