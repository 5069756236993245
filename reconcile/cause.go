package reconcile

import (
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// Cause is the likeliest reason for an overshoot or a drift. It says what else
// happened at the time, and proves nothing.
type Cause string

// The causes. The first that fits is given.
const (
	Degraded     Cause = "degraded"      // requests were admitted while the allocator was out of reach
	NodeLost     Cause = "node_lost"     // a node crashed, or was given up on
	LimitChange  Cause = "limit_change"  // the counters reported two versions of the limit
	InFlight     Cause = "in_flight"     // the limit is on a meter, which is counted after the response
	SeveralNodes Cause = "several_nodes" // nodes shared the limit, and nothing else is known
	Unknown      Cause = "unknown"
)

// aftermathUS is how long after a node's loss its traffic and leases may still be on the move.
const aftermathUS = 60 * secondUS

// circumstances is what else happened to a limit, by quarter hour. Causes are picked from it.
type circumstances struct {
	degraded, changed quarters
	version           schemas.Limit // the last reported
	first             *stream
	several           bool

	// The largest difference between a counter and its records.
	largest       uint64
	largestStream *stream
	largestUS     int64
}

// quarters is the starts of some quarter hours, in order.
type quarters []int64

func (q *quarters) add(startUS int64) {
	if n := len(*q); n == 0 || (*q)[n-1] != startUS {
		*q = append(*q, startUS)
	}
}

func (q quarters) touch(fromUS, toUS int64) bool { return anyIn(q, schemas.QuarterOf(fromUS), toUS) }

func anyIn(sortedUS []int64, fromUS, toUS int64) bool {
	i, _ := slices.BinarySearch(sortedUS, fromUS)
	return i < len(sortedUS) && sortedUS[i] < toUS
}

func (c *circumstances) sawCount(n *books.ReportedCount, st *stream, quarterUS int64) {
	version := n.Limit
	version.PeriodFromUS, version.PeriodToUS = 0, 0 // a ceiling's next period is no change
	if c.first == nil {
		c.first = st
	} else if version != c.version {
		c.changed.add(quarterUS)
	}
	c.version, c.several = version, c.several || st != c.first
}

func (c *circumstances) sawDrift(difference uint64, st *stream, quarterUS int64) {
	// Streams come in no fixed order, so a tie goes to the one that was lost.
	if difference > c.largest || difference == c.largest && difference > 0 && st.lostAbout(quarterUS) {
		c.largest, c.largestStream, c.largestUS = difference, st, quarterUS
	}
}

func (s *stream) lost() bool { return s.Kind == schemas.Live && (s.Unclean || s.Waived && !s.Ended) }

// lostAbout reports whether the stream ended while requests decided in this quarter hour could be in flight.
func (s *stream) lostAbout(quarterUS int64) bool {
	return s.lost() && s.WatermarkUS < quarterUS+2*schemas.QuarterUS
}

func losses(streams map[string]*stream) (timesUS []int64) {
	for _, s := range streams {
		if s.lost() {
			timesUS = append(timesUS, s.WatermarkUS)
		}
	}
	slices.Sort(timesUS)
	return timesUS
}

func (t *limitStats) overshootCause(lostUS []int64) Cause {
	fromUS, toUS := t.worst.StartUS, t.worst.StartUS+t.worst.LengthUS
	switch {
	case t.degraded.touch(fromUS, toUS):
		return Degraded
	case anyIn(lostUS, fromUS-aftermathUS, toUS):
		return NodeLost
	case t.changed.touch(fromUS, toUS):
		return LimitChange
	case t.Limit.Meter != "":
		return InFlight
	case t.several:
		return SeveralNodes
	}
	return Unknown
}

func (t *limitStats) driftCause() Cause {
	switch {
	case t.largestStream.lostAbout(t.largestUS):
		return NodeLost
	case t.changed.touch(t.largestUS, t.largestUS+1):
		return LimitChange
	}
	return Unknown
}
