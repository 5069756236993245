package simulate

import (
	"fmt"
	"testing"
	"time"
)

func scenario(nodes int, limit Rate, load float64, shape Shape) Scenario {
	return Scenario{
		Nodes: nodes, Duration: time.Minute, Seed: 1, Limit: limit, Load: load, Shape: shape,
		Keys: 10_000, Background: 1000, Network: DefaultNetwork(),
	}
}

// BenchmarkWorkloads gives the figures in docs/reference/performance.md. Run it with -benchtime 1x.
func BenchmarkWorkloads(b *testing.B) {
	for _, limit := range []Rate{perSecond(10_000), perSecond(100), perSecond(3), {20_000, time.Hour, 20_000}} {
		for _, nodes := range []int{5, 50, 500} {
			for _, shape := range Shapes() {
				for _, load := range []float64{0.5, 0.8, 1, 2, 10} {
					s := scenario(nodes, limit, load, shape)
					if limit.Per == time.Hour { // long enough to spend its burst, with as many other requests in all
						s.Duration, s.Background = 10*s.Duration, s.Background/10
					}
					b.Run(fmt.Sprintf("limit=%d-%v/nodes=%d/shape=%s/load=%v", limit.Rate, limit.Per, nodes, shape, load), func(b *testing.B) { report(b, s) })
				}
			}
		}
	}
}

type hardCase struct {
	name   string
	change func(*Scenario)
}

// scenario has 50 nodes get twice a STATIC limit of 1,000 a second, unless the case says otherwise.
func (c hardCase) scenario() Scenario {
	s := scenario(50, perSecond(1000), 2, Even)
	s.Static = true
	c.change(&s)
	return s
}

// hardCases are faults, and settings that leases do not suit.
func hardCases() []hardCase {
	return []hardCase{
		{"loss", func(s *Scenario) { s.Network.Loss = 0.05 }},
		{"skew", func(s *Scenario) { s.Faults.Skew, s.Faults.Steps = 30*time.Second, 20 }},
		{"deaths", func(s *Scenario) { s.Faults.Deaths = 20 }},
		{"handovers", func(s *Scenario) { s.Faults.Handovers = 3 }},
		{"restarts", func(s *Scenario) { s.Faults.Restarts = 3 }},
		{"restarts-open", func(s *Scenario) { s.Faults.Restarts, s.Static = 3, false }},
		{"partitions", func(s *Scenario) { s.Faults.Partitions = 3 }},
		{"splits", func(s *Scenario) { s.Faults.Splits = 3 }},
		{"far", func(s *Scenario) { s.Network.RoundTrip = 20 * time.Millisecond }},
		{"no-budget", func(s *Scenario) { s.Network.WaitBudget = 0 }},
		{"no-budget-100-on-500", func(s *Scenario) { s.Network.WaitBudget, s.Limit, s.Nodes, s.Load = 0, perSecond(100), 500, 10 }},
		{"flood-3-on-500", func(s *Scenario) { s.Limit, s.Nodes, s.Load = perSecond(3), 500, 100 }},
		{"flood-3-on-500-loss", func(s *Scenario) { s.Limit, s.Nodes, s.Load, s.Network.Loss = perSecond(3), 500, 100, 0.05 }},
		{"tiny-burst", func(s *Scenario) { s.Limit, s.Load = Rate{10_000, time.Second, 100}, 0.8 }},
	}
}

// BenchmarkHardCases has each case with three seeds, and a fourth time with the subject under its limit.
func BenchmarkHardCases(b *testing.B) {
	for _, c := range hardCases() {
		s := c.scenario()
		for s.Seed = 1; s.Seed <= 4; s.Seed++ {
			if s.Seed == 4 {
				s.Load = 0.8
			}
			b.Run(fmt.Sprintf("%s/seed=%d/load=%v", c.name, s.Seed, s.Load), func(b *testing.B) { report(b, s) })
		}
	}
}

// rareKeys has 500 nodes meet keys of Zipf popularity, under three rates, a ceiling and the cap.
func rareKeys(keys int, requests float64, duration time.Duration) Scenario {
	s := scenario(500, perSecond(1000), 0, Even)
	s.Keys, s.Background, s.Duration, s.Roomy, s.Static = keys, requests, duration, true, true
	return s
}

// BenchmarkRareKeys shows what a million keys cost the allocators.
func BenchmarkRareKeys(b *testing.B) {
	for _, s := range []Scenario{rareKeys(1e6, 2000, time.Minute), rareKeys(1e6, 2000, 2*time.Minute), rareKeys(1e6, 20_000, 30*time.Second)} {
		b.Run(fmt.Sprint("requests=", s.Background, "/for=", s.Duration), func(b *testing.B) { report(b, s) })
	}
}

func report(b *testing.B, s Scenario) {
	var r Result
	for b.Loop() {
		r = run(b, s)
	}
	for name, f := range map[string]Figures{"": r.Tollbook.Subject, "others-": r.Tollbook.Others} {
		b.ReportMetric(100*f.OvershootP99, name+"p99%")
		b.ReportMetric(100*f.OvershootMax, name+"max%")
		b.ReportMetric(100*f.Goodput, name+"goodput%")
		b.ReportMetric(100*f.GoodputUnder, name+"under%")
		b.ReportMetric(100*f.GoodputWorst, name+"worst%")
		b.ReportMetric(f.Excess, name+"excess")
		b.ReportMetric(100*f.FalseRefusals, name+"false%")
		b.ReportMetric(100*f.Waited, name+"waited%")
	}
	b.ReportMetric(100*r.Shares.Subject.Goodput, "shares-goodput%")
	b.ReportMetric(100*r.Shares.Subject.OvershootP99, "shares-p99%")
	b.ReportMetric(r.Calls, "calls")
	b.ReportMetric(r.Asks, "asks")
	b.ReportMetric(r.AsksPerRequest, "asks/request")
	b.ReportMetric(r.CeilingAsksPerRequest, "ceiling-asks/request")
	b.ReportMetric(r.DebtsPerRequest, "debts/request")
	b.ReportMetric(r.WatchedPerRequest, "watched/request")
}

// BenchmarkOneKey shows what one tenant costs its shard, at half its limit.
func BenchmarkOneKey(b *testing.B) {
	for _, nodes := range []int{5, 50, 500} {
		for _, requests := range []int64{10_000, 100_000, 1_000_000} {
			b.Run(fmt.Sprintf("nodes=%d/requests=%d", nodes, requests), func(b *testing.B) {
				s := scenario(nodes, perSecond(2*requests), 0.5, Even)
				s.Keys, s.Background, s.Duration = 1, 0, 10*time.Second
				for b.Loop() {
					r := run(b, s)
					b.ReportMetric(r.Asks*float64(nodes), "asks/s")
					b.ReportMetric(r.Asks, "asks/node/s")
				}
			})
		}
	}
}
