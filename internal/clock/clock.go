// Package clock tells the time that records, limits and the books go by.
//
// It is the system's wall clock, except that a sudden step is followed only once it has
// lasted. Until then the time runs on from where it was, by the machine's uptime, so a
// wall clock that is wrong for a moment changes nothing. A wall clock that stays wrong
// cannot be told from one that was corrected, and is followed.
package clock

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// toleranceUS is the largest step that is followed at once.
	toleranceUS = int64(2 * time.Second / time.Microsecond)
	// A step forward must last minWaitUS. A step back must last as long as the
	// clock had run without a step, from minWaitUS to maxWaitUS, because it can
	// put records in a period that is already invoiced.
	minWaitUS = int64(time.Minute / time.Microsecond)
	maxWaitUS = int64(time.Hour / time.Microsecond)

	disagrees = math.MinInt64 / 2
)

// Source is a machine's own clocks.
type Source struct {
	// Boot identifies the machine's present boot, or is empty if that is unknown.
	Boot string
	// Read returns the wall clock and a monotonic clock. It must be cheap.
	Read func() (wall time.Time, monotonic time.Duration)
	// Uptime is the time since Boot. It goes on while the machine is suspended.
	Uptime func() time.Duration
}

// State is what a clock needs to carry on in another process. An offset is a time less the uptime.
type State struct {
	Boot     string `json:"boot"`
	UptimeUS int64  `json:"uptime_us"`
	// OffsetUS is in force, and has been since the uptime SinceUS. PreviousUS was in force before.
	OffsetUS   int64 `json:"offset_us"`
	SinceUS    int64 `json:"since_us"`
	PreviousUS int64 `json:"previous_us"`
	// StepUS is the wall clock's own offset, which it has had since the uptime StepSinceUS.
	StepUS      int64 `json:"step_us"`
	StepSinceUS int64 `json:"step_since_us"`
}

// Clock is safe for concurrent use.
type Clock struct {
	source Source
	// agreedUS is the wall clock minus the monotonic one, for as long as the wall clock is believed. Otherwise
	// it is disagrees, which is near no real value and so sends Now to its slow path.
	agreedUS atomic.Int64
	rewinds  atomic.Uint64

	mu    sync.Mutex
	state State
}

// System is the process's clock.
var System = New(systemSource())

// Now reads [System].
func Now() time.Time { return System.Now() }

// New returns a clock that starts at the source's wall clock.
func New(source Source) *Clock {
	wall, _ := source.Read()
	uptimeUS := source.Uptime().Microseconds()
	offsetUS := wall.UnixMicro() - uptimeUS
	c := &Clock{source: source, state: State{Boot: source.Boot, OffsetUS: offsetUS, SinceUS: uptimeUS, PreviousUS: offsetUS, StepUS: offsetUS}}
	c.agreedUS.Store(disagrees)
	return c
}

func near(aUS, bUS int64) bool { return max(aUS-bUS, bUS-aUS) <= toleranceUS }

// Now returns the time.
func (c *Clock) Now() time.Time {
	if wall, monotonic := c.source.Read(); near(wall.UnixMicro()-monotonic.Microseconds(), c.agreedUS.Load()) {
		return wall
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	wall, monotonic := c.source.Read()
	s, uptimeUS := &c.state, c.source.Uptime().Microseconds()
	offsetUS := wall.UnixMicro() - uptimeUS
	if !near(offsetUS, s.StepUS) {
		s.StepUS, s.StepSinceUS = offsetUS, uptimeUS
	}
	if !near(offsetUS, s.OffsetUS) {
		if uptimeUS-s.StepSinceUS < s.waitUS() {
			c.agreedUS.Store(disagrees)
			return time.UnixMicro(uptimeUS + s.OffsetUS)
		}
		if offsetUS < s.OffsetUS {
			c.rewinds.Add(1)
		}
		s.PreviousUS, s.OffsetUS, s.SinceUS = s.OffsetUS, offsetUS, uptimeUS
	}
	s.StepUS = s.OffsetUS
	c.agreedUS.Store(wall.UnixMicro() - monotonic.Microseconds())
	return wall
}

// waitUS is how long the wall clock's step must last to be followed.
func (s *State) waitUS() int64 {
	switch {
	case s.StepUS > s.OffsetUS:
		return minWaitUS
	case near(s.StepUS, s.PreviousUS): // it undoes the last step forward
		return 0
	}
	return min(max(s.StepSinceUS-s.SinceUS, minWaitUS), maxWaitUS)
}

// Uptime returns the time since the machine started, which no step of the wall clock changes.
func (c *Clock) Uptime() time.Duration { return c.source.Uptime() }

// Rewinds counts the steps back that the clock has followed.
func (c *Clock) Rewinds() uint64 { return c.rewinds.Load() }

// State returns what [Clock.Resume] takes.
func (c *Clock) State() State {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.state
	s.UptimeUS = c.source.Uptime().Microseconds()
	return s
}

// Resume carries on from the state of an earlier process, so that a restart does not make the clock follow a
// step early. After a reboot there is no telling how much time has passed, so the wall clock is doubted only
// if it is behind that state.
func (c *Clock) Resume(earlier State) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, uptimeUS := &c.state, c.source.Uptime().Microseconds()
	switch offsetUS := earlier.OffsetUS + earlier.UptimeUS - uptimeUS; {
	case s.Boot != "" && earlier.Boot == s.Boot && earlier.UptimeUS <= uptimeUS:
		*s = earlier
	case offsetUS > s.OffsetUS+toleranceUS:
		s.OffsetUS, s.PreviousUS, s.SinceUS, s.StepSinceUS = offsetUS, offsetUS, uptimeUS-(earlier.UptimeUS-earlier.SinceUS), uptimeUS
	}
	c.agreedUS.Store(disagrees)
}

var started = time.Now()

func systemSource() Source {
	return Source{Boot: BootID(), Uptime: uptime, Read: func() (time.Time, time.Duration) {
		now := time.Now()
		return now, now.Sub(started)
	}}
}
