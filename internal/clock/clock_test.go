package clock_test

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/clock/clocktest"
)

const month = 31 * 24 * time.Hour

var start = time.Date(2026, 3, 10, 12, 0, 0, 0, time.UTC)

func want(t *testing.T, c *clock.Clock, sinceStart time.Duration) {
	t.Helper()
	if got := c.Now().Sub(start); got != sinceStart {
		t.Fatalf("the clock is %v past the start, want %v", got, sinceStart)
	}
}

func TestAMomentaryJumpIsIgnoredEvenAcrossARestart(t *testing.T) {
	for _, jump := range []time.Duration{month, -month} {
		m := clocktest.Boot("a", start)
		c := m.Clock()
		for i := range time.Duration(3) { // moments do not add up
			m.Step(jump)
			want(t, c, i*40*time.Second)
			m.Run(40 * time.Second)
			state := c.State()
			c = m.Clock()
			c.Resume(state)
			want(t, c, (i+1)*40*time.Second)
			m.Step(-jump)
			want(t, c, (i+1)*40*time.Second)
		}
	}
}

func TestALastingStepForwardIsFollowedAndItsUndoingAtOnce(t *testing.T) {
	m := clocktest.Boot("a", start)
	c := m.Clock()
	m.Step(month)
	want(t, c, 0)
	m.Run(time.Minute)
	want(t, c, month+time.Minute)
	m.Step(-month)
	if want(t, c, time.Minute); c.Rewinds() != 1 {
		t.Errorf("%d rewinds", c.Rewinds())
	}
}

func TestASuspendAndASmallStepAreFollowedAtOnce(t *testing.T) {
	m := clocktest.Boot("a", start)
	c := m.Clock()
	want(t, c, 0)
	m.Suspend(month)
	want(t, c, month)
	m.Step(time.Second)
	want(t, c, month+time.Second)
}

func TestAStepBackMustLastAnHourOnAClockThatHasLongBeenSteady(t *testing.T) {
	m := clocktest.Boot("a", start)
	c := m.Clock()
	m.Run(month)
	m.Step(-month)
	want(t, c, month)
	m.Run(59 * time.Minute)
	want(t, c, month+59*time.Minute)
	m.Run(time.Minute)
	want(t, c, time.Hour)
}

func TestAfterARebootOnlyAWallClockThatIsBehindIsDoubted(t *testing.T) {
	state := clocktest.Boot("a", start).Clock().State()
	later := clocktest.Boot("b", start.Add(month)).Clock()
	later.Resume(state)
	want(t, later, month)

	m := clocktest.Boot("c", time.Unix(0, 0))
	unset := m.Clock()
	unset.Resume(state)
	want(t, unset, 0)
	m.Step(start.Add(time.Hour).Sub(time.Unix(0, 0))) // NTP's first sync
	want(t, unset, 0)
	m.Run(time.Minute)
	want(t, unset, time.Hour+time.Minute)
}
