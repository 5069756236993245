package enforcer

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

var tierNames = [...]string{"free", "paid", "enterprise"}

const free, paid, enterprise = 0, 1, 2

func tiered(capacity string) string {
	return `
trusted_proxies: 10.0.0.0/8
identity: {tenant_header: X-Tenant}
plans: {free: {limits: {tenant: {ceiling: 1e9, per: month}}}, paid: {tier: paid}, enterprise: {tier: enterprise}}
tenants: {free: {plan: free}, paid: {plan: paid}, enterprise: {plan: enterprise}}
services: {s: {capacity: {` + capacity + `}}}`
}

// The simulated upstream has 50 workers and a queue, and serves 1,000 requests a second.
const (
	workers     = 50
	serviceTime = 50 * time.Millisecond
	perSecond   = float64(workers * time.Second / serviceTime)
)

var capacities = []string{"concurrency: 50", "rate: 1000, per: 1s", "queue_delay: 25ms"}

type job struct {
	d  Decision
	at time.Duration // when it ends
}

type jobs []*job

func (js jobs) Len() int           { return len(js) }
func (js jobs) Less(i, j int) bool { return js[i].at < js[j].at }
func (js jobs) Swap(i, j int)      { js[i], js[j] = js[j], js[i] }
func (js *jobs) Push(j any)        { *js = append(*js, j.(*job)) }

func (js *jobs) Pop() any {
	last := (*js)[len(*js)-1]
	*js = (*js)[:len(*js)-1]
	return last
}

// simulation sends Poisson arrivals through a real enforcer, in virtual time.
type simulation struct {
	*Enforcer
	random  *rand.Rand
	now     time.Duration
	slowBy  time.Duration // added to every answer, and keeping no worker busy
	freeAt  [workers]time.Duration
	running jobs
}

// span is what happened in one stretch of a simulation.
type span struct {
	asked, served [3]float64
	busy          float64       // the share of the workers' time
	queued        time.Duration // on average
	level         float64       // at the end
}

func (s span) success(tier int) float64 { return s.served[tier] / s.asked[tier] }

func simulate(t *testing.T, capacity string, seed uint64) *simulation {
	return &simulation{Enforcer: New(compile(t, tiered(capacity)), Options{}), random: rand.New(rand.NewPCG(seed, 7))}
}

// run offers each tier's demand, in multiples of what the upstream can serve.
func (s *simulation) run(length time.Duration, demand [3]float64) (out span) {
	end, total := s.now+length, demand[free]+demand[paid]+demand[enterprise]
	var idle, queued time.Duration
	for start := s.now; ; {
		s.now = min(s.now+time.Duration(s.random.ExpFloat64()/total/perSecond*float64(time.Second)), end)
		for len(s.running) > 0 && s.running[0].at <= s.now {
			j := heap.Pop(&s.running).(*job)
			j.d.Answered(t0.Add(j.at), 200)
			j.d.Finish(&schemas.Record{TimeUS: t0.Add(j.at).UnixMicro()})
		}
		if s.now == end {
			for _, at := range s.freeAt {
				idle += max(end-max(at, start), 0)
			}
			out.busy, out.level = 1-float64(idle)/float64(workers*length), s.lastLevel()
			out.queued = queued / time.Duration(out.served[free]+out.served[paid]+out.served[enterprise]+1)
			return out
		}
		tier := free
		for pick := s.random.Float64() * total; tier < enterprise && pick >= demand[tier]; tier++ {
			pick -= demand[tier]
		}
		j := new(job)
		s.Decide(&Request{Tenant: tierNames[tier]}, t0.Add(s.now), &j.d)
		if out.asked[tier]++; j.d.Verdict != schemas.Allow {
			continue
		}
		out.served[tier]++
		worker := &s.freeAt[0]
		for i := range s.freeAt {
			if s.freeAt[i] < *worker {
				worker = &s.freeAt[i]
			}
		}
		idle += max(s.now-max(*worker, start), 0)
		queued += max(*worker-s.now, 0)
		*worker = max(*worker, s.now) + time.Duration((0.5+0.5*s.random.ExpFloat64())*float64(serviceTime))
		j.at = *worker + s.slowBy
		heap.Push(&s.running, j)
	}
}

func between(t *testing.T, what string, got, least, most float64) {
	t.Helper()
	if !(got >= least && got <= most) {
		t.Errorf("%s is %.4f, want %.3f to %.3f", what, got, least, most)
	}
}

// lastLevel is the shed level that the last request met.
func (s *simulation) lastLevel() float64 { return s.inForce.Load().services["s"].controller.Level() }

func TestTheShedLevelFallsWhenRequestsStop(t *testing.T) {
	s := simulate(t, capacities[0], 1)
	s.run(5*time.Second, [3]float64{1.5, 1, 0.5})
	between(t, "the level", s.ShedLevels(t0.Add(s.now))["s"], 1.2, 1.8)
	between(t, "the level 10 s later", s.ShedLevels(t0.Add(s.now + 10*time.Second))["s"], 0, 0)
	between(t, "the level that requests meet", s.lastLevel(), 1.2, 1.8)
}

func TestThreeTimesCapacity(t *testing.T) {
	for _, capacity := range capacities {
		for _, demand := range [][3]float64{{1.5, 1, 0.5}, {1.1, 1.1, 0.8}, {2.4, 0.3, 0.3}} {
			t.Run(fmt.Sprint(capacity, demand), func(t *testing.T) {
				s := simulate(t, capacity, 1)
				s.run(2*time.Second, [3]float64{0.2, 0.2, 0.2})
				all := s.run(20*time.Second, demand) // the onset included
				t.Logf("success: free %.4f, paid %.4f, enterprise %.4f; busy %.3f; queued %v; level %.2f",
					all.success(free), all.success(paid), all.success(enterprise), all.busy, all.queued, all.level)
				between(t, "enterprise success", all.success(enterprise), 0.999, 1)
				between(t, "the upstream's busy share", all.busy, 0.9, 1)
				if demand[paid]+demand[enterprise] > 1 {
					between(t, "free success", all.success(free), 0, 0.05)
					between(t, "paid success", all.success(paid), 0.85*(1-demand[enterprise])/demand[paid], 1)
				} else {
					between(t, "paid success", all.success(paid), 0.999, 1)
				}
			})
		}
	}
}

// Each step must be met within 3 s, and every second after that must be alike.
func TestSheddingStabilisesAfterEveryStep(t *testing.T) {
	for _, capacity := range capacities {
		t.Run(capacity, func(t *testing.T) {
			s := simulate(t, capacity, 2)
			for _, demand := range [][3]float64{
				{0.2, 0.2, 0.2}, {1.5, 1, 0.5}, {1, 0.25, 0.25}, {1, 1, 2}, {0.2, 0.2, 0.2}, {0.5, 0.8, 0.6}, {3, 0.1, 0.1}, {0.1, 0.2, 0.3},
			} {
				s.run(3*time.Second, demand)
				for second := range 5 {
					got, room, level := s.run(time.Second, demand), 1.0, 0.0
					for tier := enterprise; tier >= free; tier-- {
						share := min(room/demand[tier], 1)
						room, level = room-share*demand[tier], level+1-share
						between(t, fmt.Sprint(demand, " second ", second, ": ", tierNames[tier], " success"), got.success(tier), share-0.15, share+0.15)
					}
					between(t, fmt.Sprint(demand, " second ", second, ": level"), got.level, level-0.2, level+0.2)
				}
			}
		})
	}
}

func TestQueueDelayIsHeldAndASlowerServiceIsNoQueue(t *testing.T) {
	s := simulate(t, "queue_delay: 25ms", 3)
	s.run(3*time.Second, [3]float64{3, 0, 0}) // overloaded from its first request
	between(t, "seconds in the queue", s.run(10*time.Second, [3]float64{3, 0, 0}).queued.Seconds(), 0.01, 0.05)
	calm := [3]float64{0.5, 0, 0}
	s.run(3*time.Second, calm)
	between(t, "success when calm", s.run(20*time.Second, calm).success(free), 1, 1)
	s.slowBy = 100 * time.Millisecond
	s.run(3*time.Second, calm)
	between(t, "success once slower", s.run(10*time.Second, calm).success(free), 1, 1)
}

func TestAShedCostsNothingAndSpreadsItsRetries(t *testing.T) {
	c := configured(t, tiered("concurrency: 1"))
	c.req = Request{Tenant: "free"}
	var first Decision
	c.Decide(&c.req, t0, &first)
	c.SetSnapshot(compile(t, tiered("concurrency: 1, rate: 5, per: 1s")))
	waits := map[time.Duration]bool{}
	for range 100 {
		c.send(1, t0, 0)
		waits[c.d.RetryAfter] = true
		between(t, "the wait in seconds", c.d.RetryAfter.Seconds(), 1, 6)
	}
	var r schemas.Record
	c.d.Fill(&r, 429)
	equal(t, "record", fmt.Sprint(r.Verdict, " ", r.Scope, " ", r.Policy, " ", r.Billable()), "shed overload capacity false")
	equal(t, "different waits", len(waits), 100)
	equal(t, "left", c.d.Limits[0].Remaining, 1e9-1)
	equal(t, "counted", c.Report(t0)[0].Admitted, 1)
	first.Finish(&r)
	equal(t, "once the first has ended", c.send(1, t0, 0), 1)
}
