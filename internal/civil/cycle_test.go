package civil

import (
	"fmt"
	"math/rand/v2"
	"testing"
)

func startsFrom(c Cycle, d Date, n int) (starts []Date) {
	for range n {
		first, end := c.Period(d)
		starts, d = append(starts, first), end
	}
	return starts
}

func TestPeriodsStartOnTheDayOrOnTheLastOfTheMonth(t *testing.T) {
	for want, c := range map[string]Cycle{
		"[2027-01-01 2027-02-01 2027-03-01 2027-04-01]": {},
		"[2027-01-31 2027-02-28 2027-03-31 2027-04-30]": {Day: 31},
		"[2027-01-01 2027-02-01 2027-02-15 2027-03-15]": Cycle{}.Moved(15, Date{2027, 2, 10}),
		"[2027-01-01 2027-02-01 2027-03-01 2027-03-15]": Cycle{}.Moved(15, Date{2027, 2, 15}),
		"[2027-01-15 2027-02-15 2027-03-01 2027-04-01]": Cycle{Day: 15}.Moved(1, Date{2027, 2, 10}),
		"[2027-01-20 2027-02-20 2027-03-20 2027-04-20]": Cycle{Day: 20}.Moved(5, Date{2027, 2, 10}).Moved(20, Date{2027, 2, 25}),
	} {
		if got := fmt.Sprint(startsFrom(c, Date{2027, 1, 31}, 4)); got != want {
			t.Errorf("%v starts on %s, want %s", c, got, want)
		}
	}
}

func TestMovesLeaveNoGapAndChangeNoStartThatHasPassed(t *testing.T) {
	random, origin := rand.New(rand.NewPCG(1, 2)), Date{2027, 1, 1}
	for range 300 {
		c, today := Cycle{Day: random.IntN(32)}, origin
		for moves := 1; moves <= 4; moves++ {
			today = today.Plus(random.IntN(50))
			moved, short := c.Moved(1+random.IntN(31), today), 0
			for d := origin; d.Before(today.Plus(100)); d = d.Plus(1) {
				first, end := moved.Period(d)
				if again, _ := moved.Period(end.Plus(-1)); d.Before(first) || !d.Before(end) || again != first || !moved.Starts(end) {
					t.Fatalf("%v puts %s in %s to %s", moved, d, first, end)
				}
				if was, _ := c.Period(d); !today.Before(d) && was != first {
					t.Fatalf("%v, as of %s, moves the start of %s from %s to %s", moved, today, d, was, first)
				}
				if wholeFirst, wholeEnd := moved.WholePeriod(d); d == first && (wholeFirst != first || wholeEnd != end) {
					short++
				}
			}
			if c = moved; short > moves {
				t.Fatalf("%v has %d short periods after %d moves", c, short, moves)
			}
		}
	}
}
