package consumers

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// maxNamed bounds the seq ranges that are named for one stream and cause. The
// last one named reaches to the end of the rest.
const maxNamed = 100

// tally is what the warehouse holds of one stream in one quarter hour, up to
// the stream's last seal and after it.
type tally struct{ sealed, beyond cell }

// examine reads the raw records of quarter hours whose rollups prove nothing,
// and names each difference from the seals. It also returns their totals.
func (b *Books) examine(ctx context.Context, l *ledger, quartersUS []int64) ([]Gap, map[int64]schemas.Totals, error) {
	if len(quartersUS) == 0 {
		return nil, nil, nil
	}
	held, err := b.tallyStreams(ctx, l, quartersUS)
	if err != nil {
		return nil, nil, err
	}
	// A second content under a known identity shows as a record too many.
	setAside := false
	for stream, seqs := range l.surplus(held) {
		found, err := b.setAsideConflicts(ctx, stream, seqs)
		if err != nil {
			return nil, nil, err
		}
		setAside = setAside || found
	}
	if setAside {
		if held, err = b.tallyStreams(ctx, l, quartersUS); err != nil {
			return nil, nil, err
		}
	}

	var gaps []Gap
	totals := map[int64]schemas.Totals{}
	differing := map[string][]int64{}
	for key, t := range held {
		totals[key.quarterUS] = totals[key.quarterUS].Plus(t.sealed.Totals).Plus(t.beyond.Totals)
		s := l.streams[key.stream]
		if s == nil {
			gaps = append(gaps, unregistered(key.stream, t.beyond.SeqRange))
			continue
		}
		if t.beyond.Count > 0 && !s.mayWrite(wholeQuarter(key.quarterUS)) {
			gaps = append(gaps, seqGap(key.stream, t.beyond.SeqRange, Unsealed, "the warehouse holds records that no seal accounts for"))
		}
		if t.sealed.Totals != l.cells[key].Totals {
			differing[key.stream] = append(differing[key.stream], key.quarterUS)
		}
	}
	for stream, starts := range differing {
		found, err := b.explain(ctx, l, held, stream, starts)
		if err != nil {
			return nil, nil, err
		}
		gaps = append(gaps, found...)
	}
	return gaps, totals, nil
}

// tallyStreams has an entry for each stream that is held or sealed in these quarter hours.
func (b *Books) tallyStreams(ctx context.Context, l *ledger, quartersUS []int64) (map[cellKey]tally, error) {
	held := map[cellKey]tally{}
	for key := range l.cells {
		if _, asked := slices.BinarySearch(quartersUS, key.quarterUS); asked {
			held[key] = tally{}
		}
	}
	streams := slices.Collect(maps.Values(l.streams))
	var q bindings
	list := q.table(len(streams), func(i int) []any { return []any{streams[i].ID, streams[i].Verified.Seq} }, "id String", "last_seq UInt64")
	err := b.ask(ctx, &q, `
		SELECT start, name, seq > last_seq AS beyond, min(seq), max(seq), count(), sum(units), sum(bytes), sum(hash)
		FROM (SELECT `+quarterUS+` AS start, toString(stream) AS name, seq, units, bytes, hash
			FROM counted_records WHERE `+q.inQuarters(quartersUS)+`) AS r
		LEFT JOIN `+list+` AS s ON r.name = s.id
		GROUP BY start, name, beyond`, func(row driver.Rows) error {
		var key cellKey
		var beyond uint8
		var c cell
		err := row.Scan(&key.quarterUS, &key.stream, &beyond, &c.FromSeq, &c.ToSeq, &c.Count, &c.Units, &c.Bytes, &c.Hash)
		t := held[key]
		if beyond == 1 {
			t.beyond = c
		} else {
			t.sealed = c
		}
		held[key] = t
		return err
	})
	return held, err
}

// surplus returns, by stream, the seqs among which the warehouse has more records than were sealed.
func (l *ledger) surplus(held map[cellKey]tally) map[string]schemas.SeqRange {
	seqs := map[string]schemas.SeqRange{}
	for key, t := range held {
		if t.sealed.Count > l.cells[key].Count {
			seqs[key.stream] = cell{SeqRange: seqs[key.stream]}.plus(t.sealed).SeqRange
		}
	}
	return seqs
}

// explain names the seqs that make a stream's quarter hours differ from its seals.
func (b *Books) explain(ctx context.Context, l *ledger, held map[cellKey]tally, stream string, quartersUS []int64) ([]Gap, error) {
	var short []schemas.SeqRange
	for _, start := range quartersUS {
		if key := (cellKey{start, stream}); held[key].sealed.Count < l.cells[key].Count {
			short = append(short, l.cells[key].SeqRange)
		}
	}
	gaps, err := b.missingSeqs(ctx, stream, short)
	if err != nil {
		return nil, err
	}
	missing := len(gaps)
	edited := map[int64]bool{}
	var q bindings
	err = b.ask(ctx, &q, `
		SELECT `+quarterUS+`, seq FROM counted_records
		WHERE `+q.inQuarters(quartersUS)+` AND stream = `+q.text(stream)+` AND toUInt32(hash) != fingerprint
		ORDER BY seq LIMIT `+q.int(maxNamed), func(row driver.Rows) error {
		var start int64
		var seq uint64
		err := row.Scan(&start, &seq)
		edited[start] = true
		gaps = append(gaps, seqGap(stream, schemas.SeqRange{FromSeq: seq, ToSeq: seq}, Altered, "changed after it was stored"))
		return err
	})
	if err != nil {
		return nil, err
	}
	// What cannot be pinned to single records is named by its quarter hour, so
	// that every difference leaves a gap.
	for _, start := range quartersUS {
		want, got := l.cells[cellKey{start, stream}], held[cellKey{start, stream}].sealed
		hasHole := slices.ContainsFunc(gaps[:missing], func(g Gap) bool { return g.FromSeq <= want.ToSeq && want.FromSeq <= g.ToSeq })
		if edited[start] || got.Count < want.Count && hasHole {
			continue
		}
		gaps = append(gaps, seqGap(stream, cmp.Or(want.SeqRange, got.SeqRange), Altered,
			fmt.Sprintf("the %d records in the quarter hour from %s are not the %d that were sealed", got.Count, formatUS(start), want.Count)))
	}
	return gaps, nil
}

// missingSeqs finds the seqs of a stream, within these ranges, that the warehouse lacks.
func (b *Books) missingSeqs(ctx context.Context, stream string, ranges []schemas.SeqRange) ([]Gap, error) {
	var spans []Gap
	for _, seqs := range ranges {
		spans = append(spans, seqGap(stream, seqs, Missing, "sealed records are not in the warehouse"))
	}
	var gaps []Gap
	for _, span := range joinGaps(spans) {
		if len(gaps) >= maxNamed {
			gaps[len(gaps)-1].ToSeq = span.ToSeq
			continue
		}
		// An import's lines may be in any order, so its seqs are looked for in all time.
		var q bindings
		err := b.ask(ctx, &q, `
			SELECT before + 1, toUInt64(seq - 1) FROM (
				SELECT seq, lagInFrame(seq, 1, `+q.uint(span.FromSeq-1)+`) OVER (ORDER BY seq) AS before FROM (
					SELECT seq FROM records WHERE stream = `+q.text(stream)+` AND seq BETWEEN `+q.uint(span.FromSeq)+` AND `+q.uint(span.ToSeq)+`
					UNION ALL SELECT `+q.uint(span.ToSeq+1)+`))
			WHERE seq > before + 1 ORDER BY seq`, func(row driver.Rows) error {
			g := span
			err := row.Scan(&g.FromSeq, &g.ToSeq)
			if len(gaps) < maxNamed {
				gaps = append(gaps, g)
			} else {
				gaps[len(gaps)-1].ToSeq, gaps[len(gaps)-1].Detail = g.ToSeq, "further sealed records in this range are not in the warehouse"
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return gaps, nil
}

// setAsideConflicts finds identities with more than one content, and stops all
// but the first to arrive from being counted. It reports whether it found any.
func (b *Books) setAsideConflicts(ctx context.Context, stream string, seqs schemas.SeqRange) (bool, error) {
	var q bindings
	among := `stream = ` + q.text(stream) + ` AND seq BETWEEN ` + q.uint(seqs.FromSeq) + ` AND ` + q.uint(seqs.ToSeq)
	later := `
		SELECT stream, seq, fingerprint, quarter, kept_quarter FROM (
			SELECT stream, seq, fingerprint, quarter, row_number() OVER arrival AS nth, first_value(quarter) OVER arrival AS kept_quarter
			FROM counted_records
			WHERE ` + among + ` AND seq IN (SELECT seq FROM counted_records WHERE ` + among + ` GROUP BY seq HAVING count() > 1)
			WINDOW arrival AS (PARTITION BY seq ORDER BY received_ms, fingerprint))
		WHERE nth > 1`
	var quarters []int64
	err := b.ask(ctx, &q, `SELECT DISTINCT `+quarterUS+` FROM (`+later+`)`, func(row driver.Rows) error {
		quarters = append(quarters, 0)
		return row.Scan(&quarters[len(quarters)-1])
	})
	if err != nil || len(quarters) == 0 {
		return false, err
	}
	b.log.Warn("an identity arrived with two contents; only the first is counted", "stream", stream)
	if err := b.tell(ctx, &q, `INSERT INTO conflicts (stream, seq, fingerprint, quarter, kept_quarter) `+later); err != nil {
		return false, fmt.Errorf("setting aside conflicting records: %w", err)
	}
	return true, b.invalidate(ctx, quarters)
}

// conflictsIn names the identities that have two contents, either of them in r.
func (b *Books) conflictsIn(ctx context.Context, r Range) ([]Gap, error) {
	var gaps []Gap
	var q bindings
	// The highest come first, because a waiver that covers them covers the rest.
	err := b.ask(ctx, &q, `
		SELECT DISTINCT stream, seq FROM (SELECT stream, seq, arrayJoin([c.quarter, c.kept_quarter]) AS quarter FROM conflicts AS c)
		WHERE `+q.during(r)+` ORDER BY seq DESC LIMIT `+q.int(maxNamed)+` BY stream`, func(row driver.Rows) error {
		g := Gap{Cause: Conflict, Detail: "arrived with two different contents; only the first is counted"}
		err := row.Scan(&g.Stream, &g.FromSeq)
		g.ToSeq = g.FromSeq
		gaps = append(gaps, g)
		return err
	})
	return gaps, err
}
