package proof

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// maxNamed bounds the seq ranges that are named for one stream and cause. The
// last one named reaches to the end of the rest.
const maxNamed = 100

// examiner compares raw records with what a manifest says of them.
type examiner struct {
	*stores
	*manifest
}

// holding is what the warehouse holds of one stream in one quarter hour, up to
// the stream's last seal and after it.
type holding struct{ sealed, beyond cell }

// examine reads the raw records of quarter hours whose rollups prove nothing,
// and names each difference from the seals. It also returns their totals.
func (e examiner) examine(ctx context.Context, quartersUS []int64) ([]Gap, map[int64]schemas.Totals, error) {
	if len(quartersUS) == 0 {
		return nil, nil, nil
	}
	held, err := e.holdings(ctx, quartersUS)
	if err != nil {
		return nil, nil, err
	}
	// A second content under a known identity shows as a record too many.
	setAside := false
	for stream, seqs := range e.surplus(held) {
		found, err := e.setAsideConflicts(ctx, stream, seqs)
		if err != nil {
			return nil, nil, err
		}
		setAside = setAside || found
	}
	if setAside {
		if held, err = e.holdings(ctx, quartersUS); err != nil {
			return nil, nil, err
		}
	}

	var gaps []Gap
	totals := map[int64]schemas.Totals{}
	differing := map[string][]int64{}
	for key, t := range held {
		totals[key.quarterUS] = totals[key.quarterUS].Plus(t.sealed.Totals).Plus(t.beyond.Totals)
		s := e.streams[key.stream]
		if s == nil {
			gaps = append(gaps, unregistered(key.stream, t.beyond.SeqRange))
			continue
		}
		if t.beyond.Count > 0 && !s.mayWrite(books.WholeQuarter(key.quarterUS)) {
			gaps = append(gaps, seqGap(key.stream, t.beyond.SeqRange, Unsealed, "the warehouse holds records that no seal accounts for"))
		}
		if t.sealed.Totals != e.cells[key].Totals {
			differing[key.stream] = append(differing[key.stream], key.quarterUS)
		}
	}
	for stream, starts := range differing {
		found, err := e.explain(ctx, held, stream, starts)
		if err != nil {
			return nil, nil, err
		}
		gaps = append(gaps, found...)
	}
	return gaps, totals, nil
}

// holdings has an entry for each stream that is held or sealed in these quarter hours.
func (e examiner) holdings(ctx context.Context, quartersUS []int64) (map[cellKey]holding, error) {
	held := map[cellKey]holding{}
	for key := range e.cells {
		if _, asked := slices.BinarySearch(quartersUS, key.quarterUS); asked {
			held[key] = holding{}
		}
	}
	lastSeqs := map[string]uint64{}
	for id, s := range e.streams {
		lastSeqs[id] = s.Verified.Seq
	}
	totals, err := e.warehouse.Records.TotalsByStream(ctx, quartersUS, lastSeqs)
	for _, t := range totals {
		key, found := cellKey{t.QuarterUS, t.Stream}, cell{t.SeqRange, t.Totals}
		h := held[key]
		if t.Beyond {
			h.beyond = found
		} else {
			h.sealed = found
		}
		held[key] = h
	}
	return held, err
}

// surplus returns, by stream, the seqs among which the warehouse has more records than were sealed.
func (e examiner) surplus(held map[cellKey]holding) map[string]schemas.SeqRange {
	seqs := map[string]schemas.SeqRange{}
	for key, t := range held {
		if t.sealed.Count > e.cells[key].Count {
			seqs[key.stream] = cell{SeqRange: seqs[key.stream]}.plus(t.sealed).SeqRange
		}
	}
	return seqs
}

// explain names the seqs that make a stream's quarter hours differ from its seals.
func (e examiner) explain(ctx context.Context, held map[cellKey]holding, stream string, quartersUS []int64) ([]Gap, error) {
	var short []schemas.SeqRange
	for _, start := range quartersUS {
		if key := (cellKey{start, stream}); held[key].sealed.Count < e.cells[key].Count {
			short = append(short, e.cells[key].SeqRange)
		}
	}
	gaps, err := e.missingSeqs(ctx, stream, short)
	if err != nil {
		return nil, err
	}
	missing := len(gaps)
	edits, err := e.warehouse.Records.Edits(ctx, stream, quartersUS, maxNamed)
	if err != nil {
		return nil, err
	}
	edited := map[int64]bool{}
	for _, edit := range edits {
		edited[edit.QuarterUS] = true
		gaps = append(gaps, seqGap(stream, schemas.SeqRange{FromSeq: edit.Seq, ToSeq: edit.Seq}, Altered, "changed after it was stored"))
	}
	// What cannot be traced to single records is named by its quarter hour, so
	// that every difference leaves a gap.
	for _, start := range quartersUS {
		want, got := e.cells[cellKey{start, stream}], held[cellKey{start, stream}].sealed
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
func (e examiner) missingSeqs(ctx context.Context, stream string, ranges []schemas.SeqRange) ([]Gap, error) {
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
		err := e.warehouse.Records.Missing(ctx, stream, schemas.SeqRange{FromSeq: span.FromSeq, ToSeq: span.ToSeq}, func(hole schemas.SeqRange) {
			if len(gaps) < maxNamed {
				gaps = append(gaps, seqGap(stream, hole, Missing, span.Detail))
			} else {
				gaps[len(gaps)-1].ToSeq, gaps[len(gaps)-1].Detail = hole.ToSeq, "further sealed records in this range are not in the warehouse"
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return gaps, nil
}

// setAsideConflicts finds identities with more than one content, and stops all
// but the first to arrive from being counted. It reports whether it found any.
func (s *stores) setAsideConflicts(ctx context.Context, stream string, seqs schemas.SeqRange) (bool, error) {
	changed, err := s.warehouse.Conflicts.SetAside(ctx, stream, seqs)
	if err != nil || len(changed) == 0 {
		return false, err
	}
	s.log.Warn("an identity arrived with two contents; only the first is counted", "stream", stream)
	return true, s.invalidate(ctx, changed)
}
