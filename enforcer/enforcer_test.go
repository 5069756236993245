package enforcer

import (
	"bytes"
	"flag"
	"fmt"
	"math/big"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

func Example() {
	cfg := rules.Default()
	cfg.Plans[rules.DefaultName] = rules.Plan{Limits: rules.Limits{Tenant: []rules.Limit{{Rate: 1, Per: "1m"}}}}
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		panic(err)
	}
	e, now := New(snapshot, Options{}), time.Now()
	var d Decision
	for range 2 {
		e.Decide(&Request{Addr: netip.MustParseAddr("198.18.0.1"), Method: "GET", Path: "/"}, now, &d)
		fmt.Println(d.Tenant, d.Verdict, d.RetryAfter)
	}
	// Output:
	// ip:198.18.0.1 allow 0s
	// ip:198.18.0.1 deny 1m0s
}

func TestBucketsEqualRationalArithmetic(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var perUS, burst [2]*big.Rat
		var level [2]big.Rat
		var text [2]string
		for i := range 2 {
			rate, ms := rapid.Int64Range(1, 1e14).Draw(t, "rate"), rapid.Int64Range(1, 1e9).Draw(t, "per")
			b := rapid.Int64Range(1, 20).Draw(t, "burst")
			perUS[i], burst[i] = big.NewRat(rate, ms*1000), big.NewRat(b, 1)
			level[i].Set(burst[i])
			text[i] = fmt.Sprintf(`{"rate":%d,"per":"%dms","burst":%d}`, rate, ms, b)
		}
		c := newClient(`"credential":`+text[0], `"r":{"mode":"ENFORCE","limit":`+text[1]+`}`)
		var now, latest int64
		for range 60 {
			c.req.Path = rapid.SampledFrom([]string{"/", "/big"}).Draw(t, "path")
			cost, want := big.NewRat(map[string]int64{"/": 1, "/big": 7}[c.req.Path], 1), 1
			for i := range level {
				if level[i].Add(&level[i], new(big.Rat).Mul(perUS[i], big.NewRat(max(now-latest, 0), 1))).Cmp(burst[i]) > 0 {
					level[i].Set(burst[i])
				}
				if level[i].Cmp(cost) < 0 {
					want = 0
				}
			}
			if got := c.send(1, t0.Add(micros(now)), 0); got != want {
				t.Fatalf("allowed %d, want %d", got, want)
			}
			for i := range 2 * want {
				level[i].Sub(&level[i], cost)
			}
			latest = max(latest, now)
			if want == 0 && !c.d.Oversize && rapid.Bool().Draw(t, "retry") {
				wait := c.d.RetryAfter.Microseconds()
				for i := range level {
					if gain := new(big.Rat).Mul(perUS[i], big.NewRat(now+wait-latest, 1)); gain.Add(gain, &level[i]).Cmp(cost) < 0 {
						t.Fatalf("a wait of %d µs is too short", wait)
					}
				}
				now += wait
			} else {
				now += rapid.Int64Range(-1e6, 1e9).Draw(t, "step")
			}
		}
	})
}

func TestConcurrentRefusalsCostOthersNothing(t *testing.T) {
	e := newClient(`"tenant":{"rate":100,"per":"1h"}`, `"all":{"limit":{"rate":800,"per":"1h"},"mode":"ENFORCE"}`).Enforcer
	var allowed atomic.Int64
	var wg sync.WaitGroup
	for i := range 16 {
		wg.Go(func() {
			c := client{Enforcer: e, req: Request{Client: fmt.Sprint("host", i%8)}}
			allowed.Add(int64(c.send(2000, t0, 0)))
		})
	}
	wg.Wait()
	equal(t, "allowed", allowed.Load(), 800)
}

func TestDecideDoesNotAllocate(t *testing.T) {
	c := newClient(fiveAndHundred, `"r":{"scope":{"credential":"*"},"limit":{"rate":1,"per":"1h"}}`)
	for _, c.req = range []Request{c.req, {Addr: netip.MustParseAddr("2001:db8::1"), Path: "/a/b"}, {Client: "host", Path: "/"}} {
		equal(t, "allocations", testing.AllocsPerRun(5, func() { c.send(20, t0, 0) }), 0)
	}
}

func TestReportSplitsQuartersAndKeepsTheWidestLimit(t *testing.T) {
	c := newClient(`"tenant":{"rate":3,"per":"1h"}`, "")
	c.send(1, t0.Add(-1), 0)
	c.send(1, t0, 0)
	c.SetSnapshot(snapshot(`"tenant":{"rate":2,"per":"1h"}`, ""))
	c.send(3, t0, 0)
	after := schemas.Count{
		QuarterUS: t0.UnixMicro(), Scope: schemas.ScopeTenant, Policy: "tenant", Selector: schemas.Selector{Tenant: "t"},
		Limit: schemas.Limit{Rate: 3, PerUS: 3600e6, Burst: 3}, Admitted: 2, Refused: 2,
	}
	before := after
	before.QuarterUS, before.Admitted, before.Refused = after.QuarterUS-schemas.QuarterUS, 1, 0
	equal(t, "report", c.Report(t0), []schemas.Count{before, after})
	equal(t, "second report", c.Report(t0), nil)
}

func TestRestartChargesEachRecordOnce(t *testing.T) {
	old, restarted := newClient(fiveAndHundred, ""), newClient(fiveAndHundred, "")
	var saved bytes.Buffer
	records := make([]schemas.Record, 30)
	for i := range records {
		now := t0.Add(time.Duration(i) * time.Second)
		old.send(1, now, 0)
		records[i] = schemas.Record{TimeUS: now.UnixMicro() + 5e6, DurationUS: 5e6}
		old.d.Fill(&records[i], 200)
		if i == 10 {
			equal(t, "save", old.Save(&saved, now), nil)
		}
	}
	for n := range saved.Len() {
		flipped := bytes.Clone(saved.Bytes())
		flipped[n] ^= 4
		if restarted.Load(bytes.NewReader(flipped)) == nil || restarted.Load(bytes.NewReader(saved.Bytes()[:n])) == nil {
			t.Fatalf("damage at byte %d went unnoticed", n)
		}
	}
	equal(t, "load", restarted.Load(&saved), nil)
	for i := range records {
		restarted.Restore(&records[i])
	}
	equal(t, "report", restarted.Report(t0), nil)
	equal(t, "left of the ceiling", restarted.send(200, t0.Add(time.Hour), time.Second), 70)
}

// TestMain gives the properties a fixed seed, which -rapid.seed overrides.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	m.Run()
}
