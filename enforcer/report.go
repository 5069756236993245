package enforcer

import (
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// quarterCount is what one counter admitted and refused in one quarter hour since the last report. Counters
// have no names, so it also keeps what the report needs to name this one.
type quarterCount struct {
	quarterUS         int64
	quota             *rules.Quota // the latest in force
	admitted, refused uint64

	widened   *schemas.Limit // the most generous limit, if it has changed
	counter   counter
	principal *rules.Principal
	terms     *rules.Terms
	endpoint  *rules.Endpoint
	calendar  rules.Calendar
}

// stampOf tells one version of a limit in one quarter hour from the others. It is never 0.
func stampOf(q *rules.Quota, quarterUS int64) uint64 { return (q.Digest + uint64(quarterUS)) | 1 }

// addPending counts admitted units in the counter itself. It reports false if they
// belong to another quarterCount than its pending units do, or do not fit.
func (c counter) addPending(q *rules.Quota, units uint64, quarterUS int64) bool {
	if c.stamp != stampOf(q, quarterUS) || units > uint64(math.MaxUint32-c.pending) {
		return false
	}
	c.pending += uint32(units)
	return true
}

// countAdmitted adds units to the counter's count for the quarter hour, and makes that the current one.
func (s *shard) countAdmitted(c counter, q *rules.Quota, d *Decision, units uint64, quarterUS int64) {
	s.flush(c)
	s.countOf(c, q, d, quarterUS).admitted += units
	c.stamp, c.current = stampOf(q, quarterUS), c.counts[parity(quarterUS)]
}

func (s *shard) flush(c counter) {
	if c.stamp != 0 {
		s.counts[c.current-1].admitted += uint64(c.pending)
		c.pending, c.stamp = 0, 0
	}
}

func parity(quarterUS int64) int64 { return quarterUS / schemas.QuarterUS & 1 }

// countOf returns the counter's count for the quarter hour. A counter remembers two, because requests from
// both sides of a boundary arrive interleaved.
func (s *shard) countOf(c counter, q *rules.Quota, d *Decision, quarterUS int64) *quarterCount {
	index := &c.counts[parity(quarterUS)]
	if *index != 0 {
		if t := &s.counts[*index-1]; t.quarterUS == quarterUS && (t.quota == q || t.moveTo(q)) {
			return t
		}
	}
	s.counts = append(s.counts, quarterCount{
		quarterUS: quarterUS, quota: q, counter: c,
		principal: d.principal, terms: d.standing.Terms, endpoint: d.endpoint, calendar: d.standing.Calendar,
	})
	*index = int32(len(s.counts))
	return &s.counts[*index-1]
}

// moveTo moves the count to a new version of its limit. It reports false if the limit has another name.
func (t *quarterCount) moveTo(q *rules.Quota) bool {
	if q.Name != t.quota.Name {
		return false
	}
	if q.Rate != t.quota.Rate || q.PerUS != t.quota.PerUS || q.Size != t.quota.Size {
		l := t.limit()
		if q.PerUS == 0 {
			l.Ceiling = max(l.Ceiling, q.Size)
		} else if l.Burst = max(l.Burst, q.Size); faster(q, l) {
			l.Rate, l.PerUS = q.Rate, q.PerUS
		}
		t.widened = &l
	}
	t.quota = q
	return true
}

func faster(q *rules.Quota, than schemas.Limit) bool {
	aHi, aLo := bits.Mul64(q.Rate, uint64(than.PerUS))
	bHi, bLo := bits.Mul64(than.Rate, uint64(q.PerUS))
	return aHi > bHi || (aHi == bHi && aLo > bLo)
}

func (t *quarterCount) limit() schemas.Limit {
	q := t.quota
	switch {
	case t.widened != nil:
		return *t.widened
	case q.PerUS != 0:
		return schemas.Limit{Meter: q.Meter, Rate: q.Rate, PerUS: q.PerUS, Burst: q.Size}
	}
	fromUS, toUS := periodBounds(q, t.calendar, t.quarterUS)
	return schemas.Limit{Meter: q.Meter, Ceiling: q.Size, PeriodFromUS: fromUS, PeriodToUS: toUS}
}

// Report returns what each enforced counter admitted and refused since the last
// report, by the quarter hour of the decision, and starts afresh. Counts add
// up, should two name the same counter. Overflow counters are left out, because
// no selector picks their records, and so are slots. A meter is in the report that
// follows the end of its request.
//
// Call it at least once a quarter hour: a counter cannot be evicted until it is
// reported. Its cost follows the counters that were touched.
func (e *Enforcer) Report(now time.Time) []schemas.Count {
	// A flood brings a million counts, so the report's slice is allocated once, at its full size.
	drained, total := make([][]quarterCount, len(e.shards)), 0
	for i := range e.shards {
		drained[i] = e.shards[i].drain(now.UnixMicro())
		total += len(drained[i])
	}
	report := slices.Grow([]schemas.Count(nil), total)
	for _, counts := range drained {
		for j := range counts {
			t := &counts[j]
			report = append(report, schemas.Count{
				QuarterUS: t.quarterUS, Scope: t.quota.Scope, Policy: t.quota.Name,
				Selector: t.quota.Selector(t.principal, t.terms, t.endpoint), Limit: t.limit(),
				Admitted: t.admitted, Refused: t.refused,
			})
		}
	}
	return report
}

// drain removes and returns the shard's counts. Their slice keeps its capacity, so that the decisions that
// fill it again do not allocate.
func (s *shard) drain(nowUS int64) []quarterCount {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.counts {
		s.flush(s.counts[i].counter)
		s.counts[i].counter.counts = [2]int32{}
	}
	drained := slices.Clone(s.counts)
	clear(s.counts)
	s.counts = s.counts[:0]
	if s.anonymous >= s.maxAnonymous {
		s.makeRoom(true, nowUS) // evict now: a counter that has a count again cannot be evicted
	}
	return drained
}
