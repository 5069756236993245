package enforcer

import (
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// tally is what one counter did in one quarter hour since the last report.
// Only counters that were touched have one, so only they need names.
type tally struct {
	quarterUS         int64
	quota             *rules.Quota // the latest in force
	admitted, refused uint64

	widened   *schemas.Limit // the most generous limit, if it has changed
	counter   *counter
	principal *rules.Principal
	terms     *rules.Terms
	endpoint  *rules.Endpoint
	zone      *time.Location
}

// stampOf tells one version of a limit in one quarter hour from the others. It is never 0.
func stampOf(q *rules.Quota, quarterUS int64) uint64 { return (q.Digest + uint64(quarterUS)) | 1 }

// admit counts the units of an admitted request.
func (s *shard) admit(c *counter, q *rules.Quota, d *Decision, units uint64, quarterUS int64) {
	stamp := stampOf(q, quarterUS)
	if c.stamp == stamp && units <= uint64(math.MaxUint32-c.pending) {
		c.pending += uint32(units)
		return
	}
	s.flush(c)
	s.tally(c, q, d, quarterUS).admitted += units
	c.stamp, c.annex().current = stamp, c.annex().tallies[parity(quarterUS)]
}

func (s *shard) flush(c *counter) {
	if c.stamp != 0 {
		s.tallies[c.annex().current-1].admitted += uint64(c.pending)
		c.pending, c.stamp = 0, 0
	}
}

func parity(quarterUS int64) int64 { return quarterUS / schemas.QuarterUS & 1 }

// tally returns the counter's tally for the quarter hour. A counter remembers
// two, because requests on both sides of a boundary arrive interleaved.
func (s *shard) tally(c *counter, q *rules.Quota, d *Decision, quarterUS int64) *tally {
	place := &c.annex().tallies[parity(quarterUS)]
	if *place != 0 {
		if t := &s.tallies[*place-1]; t.quarterUS == quarterUS && (t.quota == q || t.follow(q)) {
			return t
		}
	}
	s.tallies = append(s.tallies, tally{
		quarterUS: quarterUS, quota: q, counter: c,
		principal: d.principal, terms: d.standing.Terms, endpoint: d.endpoint, zone: d.standing.Zone,
	})
	*place = int32(len(s.tallies))
	return &s.tallies[*place-1]
}

// follow moves the tally to a new version of its limit, unless that has another name.
func (t *tally) follow(q *rules.Quota) bool {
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

func (t *tally) limit() schemas.Limit {
	q := t.quota
	switch {
	case t.widened != nil:
		return *t.widened
	case q.PerUS != 0:
		return schemas.Limit{Meter: q.Meter, Rate: q.Rate, PerUS: q.PerUS, Burst: q.Size}
	}
	fromUS, toUS := period(q, t.zone, t.quarterUS)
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
	// Counts are three times the size of tallies, so their slice is made once: a flood brings a million.
	drained, total := make([][]tally, len(e.shards)), 0
	for i := range e.shards {
		drained[i] = e.shards[i].drain(now.UnixMicro())
		total += len(drained[i])
	}
	counts := slices.Grow([]schemas.Count(nil), total)
	for _, tallies := range drained {
		for j := range tallies {
			t := &tallies[j]
			counts = append(counts, schemas.Count{
				QuarterUS: t.quarterUS, Scope: t.quota.Scope, Policy: t.quota.Name,
				Selector: t.quota.Selector(t.principal, t.terms, t.endpoint), Limit: t.limit(),
				Admitted: t.admitted, Refused: t.refused,
			})
		}
	}
	return counts
}

// drain takes the shard's tallies. The list keeps its capacity, so that
// the decisions that fill it again do not allocate.
func (s *shard) drain(nowUS int64) []tally {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.tallies {
		s.flush(s.tallies[i].counter)
		s.tallies[i].counter.annex().tallies = [2]int32{}
	}
	drained := slices.Clone(s.tallies)
	clear(s.tallies)
	s.tallies = s.tallies[:0]
	if s.anonymous >= s.maxAnonymous {
		s.makeRoom(true, nowUS) // before the next requests pin these counters again
	}
	return drained
}
