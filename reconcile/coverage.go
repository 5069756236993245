package reconcile

import (
	"context"
	"errors"
	"math"
	"sort"

	"github.com/ClickHouse/clickhouse-go/v2/ext"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/schemas"
)

// edgeUS is how far a live decision may be from the cut between two reports
// and still be counted on the wrong side of it: a request reads the clock before
// it reaches its counter, and a report takes time to collect.
const edgeUS = 1_000_000

// stream is a registered stream and the time that its counter reports cover.
type stream struct {
	consumers.StreamState
	spans []span // in order
	// overflowed holds the quarter hours in which anonymous callers had to share a counter.
	overflowed map[int64]bool
}

// span is a run of consecutive reports, each with all of its parts.
type span struct {
	consumers.Range
	first, last uint64
}

func (s *stream) add(report uint64, r consumers.Range) {
	if n := len(s.spans) - 1; n >= 0 && s.spans[n].last+1 == report && s.spans[n].ToUS == r.FromUS {
		s.spans[n].last, s.spans[n].ToUS = report, r.ToUS
		return
	}
	s.spans = append(s.spans, span{r, report, report})
}

func (s *stream) has(report uint64) bool {
	i := sort.Search(len(s.spans), func(i int) bool { return s.spans[i].last >= report })
	return i < len(s.spans) && s.spans[i].first <= report
}

// covers says whether a report speaks for a decision at this time, and whether
// the decision is so near an edge of the reports that the opposite may be true.
func (s *stream) covers(timeUS int64) (covered, nearEdge bool) {
	i := sort.Search(len(s.spans), func(i int) bool { return s.spans[i].ToUS > timeUS })
	covered = i < len(s.spans) && s.spans[i].FromUS <= timeUS
	if s.Kind != schemas.Live {
		return covered, false
	}
	near := func(cutUS int64) bool { return max(timeUS-cutUS, cutUS-timeUS) < edgeUS }
	for j := max(i-1, 0); j <= i && j < len(s.spans); j++ {
		stopped := j == len(s.spans)-1 && s.Ended && !s.Unclean && timeUS < s.spans[j].ToUS
		nearEdge = nearEdge || s.spans[j].first > 1 && near(s.spans[j].FromUS) || !stopped && near(s.spans[j].ToUS)
	}
	return covered, nearEdge
}

// mayBeServing reports whether requests decided in this quarter hour can be
// taken to be still in flight: counted, and not yet recorded.
func (s *stream) mayBeServing(quarterUS int64) bool {
	return s.Kind == schemas.Live && !s.Ended && s.WatermarkUS < quarterUS+2*schemas.QuarterUS
}

// streams returns the registered streams by id.
func (s *source) streams(ctx context.Context, books *consumers.Books) (map[string]*stream, error) {
	states, err := books.Streams(ctx)
	if err != nil {
		return nil, err
	}
	streams := make(map[string]*stream, len(states))
	for _, state := range states {
		streams[state.ID] = &stream{StreamState: state}
	}
	// Reading a minute to either side keeps the range's own ends from looking like edges.
	err = s.ask(ctx, `
		SELECT stream, report, min(from_us), max(to_us) FROM counter_reports FINAL
		WHERE to_us >= {since:Int64} - 60000000 AND from_us <= {to:Int64} + 60000000
		GROUP BY stream, report HAVING count() = max(parts) ORDER BY stream, report`, func(row driver.Rows) error {
		var id string
		var report uint64
		var r consumers.Range
		if err := row.Scan(&id, &report, &r.FromUS, &r.ToUS); err != nil {
			return err
		}
		// Reports and records travel apart, so a report waits until the records of its time are verified.
		if st := streams[id]; st != nil && (st.Ended || r.ToUS <= st.WatermarkUS+1) {
			st.add(report, r)
		}
		return nil
	})
	if err != nil || !s.hasOwn {
		return streams, err
	}
	// Overflow counters are not reported, so their refusals are the only sign of them.
	return streams, s.ask(ctx, `
		SELECT DISTINCT toString(stream), intDiv(`+decidedUS+`, 900000000) * 900000000 FROM records
		WHERE quarter >= `+since+` AND quarter <= `+last+` AND startsWith(policy, unhex({overflow:String}))`, func(row driver.Rows) error {
		var id string
		var quarterUS int64
		if err := row.Scan(&id, &quarterUS); err != nil {
			return err
		}
		if st := streams[id]; st != nil {
			if st.overflowed == nil {
				st.overflowed = map[int64]bool{}
			}
			st.overflowed[quarterUS] = true
		}
		return nil
	})
}

// coverage counts the records that reports do and do not speak for.
func (s *source) coverage(ctx context.Context, streams map[string]*stream) (c Coverage, err error) {
	spans, err := ext.NewTable("spans",
		ext.Column("id", "String"), ext.Column("from_us", "Int64"), ext.Column("to_us", "Int64"), ext.Column("imported", "Bool"))
	if err != nil {
		return c, err
	}
	for id, st := range streams {
		if st.Kind == schemas.Import {
			err = errors.Join(err, spans.Append(id, int64(0), int64(math.MaxInt64), true))
			continue
		}
		for _, span := range st.spans {
			err = errors.Join(err, spans.Append(id, span.FromUS, span.ToUS, false))
		}
	}
	if err != nil {
		return c, err
	}
	var all uint64
	err = s.ask(ctx, `
		SELECT count(), countIf(decided_us < to_us AND NOT imported), countIf(imported)
		FROM (SELECT toString(stream) AS name, `+decidedUS+` AS decided_us FROM counted_records
			WHERE quarter >= `+from+` AND quarter <= `+last+` AND decided_us >= {from:Int64} AND decided_us < {to:Int64}`+s.ofTenant()+`) AS r
		ASOF LEFT JOIN spans ON r.name = spans.id AND r.decided_us >= spans.from_us`,
		func(row driver.Rows) error { return row.Scan(&all, &c.Reported, &c.Imported) }, spans)
	c.Unknown = all - c.Reported - c.Imported
	return c, err
}
