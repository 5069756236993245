package gateway

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

func TestNoHeaderStatesWhatTheNodeDoesNotKnow(t *testing.T) {
	second := enforcer.LimitState{Name: "second", Quota: 50, Window: time.Second, Remaining: 49, Unknown: true}
	const policy = `"second";q=50;w=1, "hour";q=1000;w=3600`
	for left, want := range map[uint64][]string{
		7:   {policy, `"hour";r=7;t=2`, "1000", "7", "2"},
		900: {policy}, // a client that paced itself by the hour would pass the other
	} {
		hour := enforcer.LimitState{Name: "hour", Quota: 1000, Window: time.Hour, Remaining: left, Reset: 2 * time.Second}
		var got ownHeaders
		(&exchange{gateway: new(Gateway)}).format(&got, &enforcer.Decision{Limits: []enforcer.LimitState{second, hour}})
		if !slices.Equal(got.values[1:got.count], want) {
			t.Errorf("got %q, want %q", got.values[1:got.count], want)
		}
	}
}

func TestWhatIsLeftIsNeverAboveTheQuota(t *testing.T) {
	burst := enforcer.LimitState{Name: "burst", Quota: 5, Window: 100 * time.Millisecond, Reset: 20 * time.Millisecond}
	for left, shown := range map[uint64]string{99: "50", 50: "50", 49: "49"} {
		burst.Remaining = left
		var got ownHeaders
		(&exchange{gateway: new(Gateway)}).format(&got, &enforcer.Decision{Limits: []enforcer.LimitState{burst}})
		if want := []string{`"burst";q=50;w=1`, `"burst";r=` + shown + ";t=1", "50", shown, "1"}; !slices.Equal(got.values[1:], want) {
			t.Errorf("got %q, want %q", got.values[1:], want)
		}
	}
}

func TestLimitHeadersDoNotDependOnEarlierRequests(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	limits := make([]enforcer.LimitState, 4)
	for i := range limits {
		limits[i] = enforcer.LimitState{Name: "tenant", Quota: 5, Window: time.Second}
	}
	changes := []func(*enforcer.LimitState){
		func(l *enforcer.LimitState) { l.Name = []string{"tenant", "daily", `a "b"`}[random.IntN(3)] },
		func(l *enforcer.LimitState) { l.Quota = random.Uint64N(2000) },
		func(l *enforcer.LimitState) { l.Remaining = random.Uint64N(2000) },
		func(l *enforcer.LimitState) { l.Window = time.Duration(1+random.IntN(30)) * 100 * time.Millisecond },
		func(l *enforcer.LimitState) { l.Counts = []rules.Measure{rules.Slots, rules.Metered}[random.IntN(2)] },
		func(l *enforcer.LimitState) { l.Meter = []string{"", schemas.MeterBytes}[random.IntN(2)] },
	}
	g := new(Gateway)
	reused := exchange{gateway: g}
	for range 2000 {
		changes[random.IntN(len(changes))](&limits[random.IntN(len(limits))])
		d := enforcer.Decision{Limits: limits[:random.IntN(len(limits)+1)]}
		var got, want ownHeaders
		reused.format(&got, &d)
		(&exchange{gateway: g}).format(&want, &d)
		if !slices.Equal(got.values[1:], want.values[1:]) { // the first is the request's id
			t.Fatalf("got %q, want %q", got.values, want.values)
		}
	}
}
