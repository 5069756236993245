// Package shed decides which requests an overloaded service turns away.
//
// There is one rule: a request is admitted if its own tier and those above it
// leave room in the capacity. Lower tiers do not count against it, so they are
// shed first, and the tier at the margin gets exactly what is left. The rule
// reads the present load and estimates no demand, so it has nothing to overshoot.
//
// A [Controller] is a state machine with no clock, lock or randomness: the same
// calls give the same answers. It knows one node's load.
package shed

import (
	"math"
	"time"
)

// Tier is a caller's rank. Lower ones are shed first.
type Tier uint8

// The tiers.
const (
	Free Tier = iota
	Paid
	Enterprise

	tiers = 3
)

const (
	secondUS = 1e6
	minBurst = 10 // requests that a rate takes at once, however slow it is
	// levelUS is the time in which the level forgets all but 1/e of the past.
	levelUS = secondUS / 2
	// rewindUS is more than concurrent requests are ever out of order.
	rewindUS = 60 * secondUS
)

// Capacity is the load above which requests are shed. A field of 0 sets no bound.
type Capacity struct {
	Concurrency  int64
	Rate, PerUS  int64
	QueueDelayUS int64
}

// load holds, for each tier, an amount of that tier and of all above it.
type load [tiers]float64

func (l *load) add(t Tier, n float64) {
	for i := range t + 1 {
		l[i] += n
	}
}

// fits reports whether one more request of a tier fits in room. Random arrivals
// at a mean below room pass it now and then, by some multiples of its square
// root. Higher tiers are allowed that, so that chance alone does not shed them.
func (l *load) fits(t Tier, room float64) bool {
	switch t {
	case Paid:
		room += math.Sqrt(room)
	case Enterprise:
		room += 4*math.Sqrt(room) + 16
	}
	return l[t]+1 <= room
}

// Controller sheds for one service. The zero value has no capacity and sheds nothing.
type Controller struct {
	capacity Capacity
	atUS     int64 // the latest time seen

	inFlight load
	backlog  load // requests admitted ahead of the capacity's rate
	queue    queue

	asked, shed [tiers]float64 // recent requests of each tier, decaying with time
	jitter      uint64
}

// SetCapacity changes the bounds and keeps the load.
func (c *Controller) SetCapacity(capacity Capacity) {
	if capacity.Rate != c.capacity.Rate || capacity.PerUS != c.capacity.PerUS {
		// A backlog run up under a large rate would take a small one for ever to drain.
		for t := range c.backlog {
			c.backlog[t] = min(c.backlog[t], capacity.burst())
		}
	}
	if capacity.QueueDelayUS != c.capacity.QueueDelayUS {
		c.queue = queue{waiting: c.queue.waiting}
	}
	c.capacity = capacity
}

// burst is how far requests may run ahead of the rate: its own number, but no
// more than a second's worth, so that overload is met within seconds.
func (c Capacity) burst() float64 {
	if c.Rate == 0 {
		return 0
	}
	return min(float64(c.Rate), max(c.perUS()*secondUS, minBurst))
}

func (c Capacity) perUS() float64 { return float64(c.Rate) / float64(c.PerUS) }

// Ask reports whether a request is to be served and, if not, when to come back.
// With no room in the fleet, it is not. For one that is served call [Controller.Start].
func (c *Controller) Ask(t Tier, fleetHasRoom bool, nowUS int64) (retryAfter time.Duration, ok bool) {
	c.advance(nowUS)
	c.asked[t]++
	ok = fleetHasRoom && (c.capacity.QueueDelayUS == 0 || c.queue.ask(t, c.atUS))
	if ok && c.fitsConcurrency(t) && c.fitsRate(t) {
		return 0, true
	}
	c.shed[t]++
	return c.retryAfter(t), false
}

func (c *Controller) advance(nowUS int64) {
	if nowUS < c.atUS-rewindUS { // the clock was set back, and waiting for it to catch up would drain no backlog
		c.atUS, c.queue.window = nowUS, window{}
	}
	if nowUS <= c.atUS {
		return
	}
	elapsedUS := float64(nowUS - c.atUS)
	kept := math.Exp(-elapsedUS / levelUS)
	for t := range tiers {
		c.asked[t] *= kept
		c.shed[t] *= kept
		if c.backlog[t] > 0 {
			c.backlog[t] = max(c.backlog[t]-elapsedUS*c.capacity.perUS(), 0)
		}
	}
	c.atUS = nowUS
}

func (c *Controller) fitsConcurrency(t Tier) bool {
	return c.capacity.Concurrency == 0 || c.inFlight.fits(t, float64(c.capacity.Concurrency))
}

// fitsRate reports whether the capacity's rate has room. The backlog of lower tiers uses up most of a higher
// tier's burst, though none of its rate. Otherwise each tier could overload the service with a burst of its
// own.
func (c *Controller) fitsRate(t Tier) bool {
	burst, below := c.capacity.burst(), c.backlog[Free]-c.backlog[t]
	return burst == 0 || c.backlog.fits(t, max(burst-below, burst/4, min(burst, minBurst)))
}

// Start counts a request that is served. Call [Controller.Answered] and then
// [Controller.End] for it, once each.
func (c *Controller) Start(t Tier) {
	c.inFlight.add(t, 1)
	c.queue.waiting.add(t, 1)
	if c.capacity.Rate > 0 {
		c.backlog.add(t, 1)
	}
}

// Answer is how a request's wait for the start of its response ended.
type Answer struct {
	Route    uint64 // tells apart requests that differ in their usual time
	WaitedUS int64
	Served   bool // false for an error or a hang-up, whose speed means nothing
}

// Answered counts the end of a request's wait.
func (c *Controller) Answered(t Tier, a Answer, nowUS int64) {
	c.queue.waiting.add(t, -1)
	if c.capacity.QueueDelayUS > 0 {
		c.queue.observe(a, float64(c.capacity.QueueDelayUS), max(nowUS, c.atUS))
	}
}

// End counts the end of a request.
func (c *Controller) End(t Tier) { c.inFlight.add(t, -1) }

// Level says how deep shedding has lately gone, from 0 to 3. At 1.25 all free
// requests are shed, and a quarter of the paid ones.
func (c *Controller) Level() float64 {
	level, share := 0.0, 0.0
	for t := tiers - 1; t >= 0; t-- {
		if c.asked[t] >= 1 {
			share = c.shed[t] / c.asked[t]
		} else if share > 0 {
			share = 1 // nobody asked, but a higher tier is being shed
		}
		level += share
	}
	return level
}

// LevelAt is [Controller.Level] at a later time. It falls to 0 when requests stop.
func (c *Controller) LevelAt(nowUS int64) float64 {
	later := *c
	later.advance(nowUS)
	return later.Level()
}

// retryAfter is a second, or the time until the rate has room if that is longer,
// and two more for each tier that the level stands above t. It is then stretched
// by up to as much again, so that callers shed together do not return together.
func (c *Controller) retryAfter(t Tier) time.Duration {
	us := float64(secondUS)
	if c.capacity.Rate > 0 {
		us = max(us, (c.backlog[t]+1-c.capacity.burst())/c.capacity.perUS())
	}
	us += 2 * secondUS * max(c.Level()-float64(t), 0)
	c.jitter += 0x9E3779B97F4A7C15 // steps of the golden ratio spread more evenly than chance
	us *= 1 + float64(c.jitter)/(1<<64)
	return time.Duration(min(us, float64(time.Hour/time.Microsecond))) * time.Microsecond
}
