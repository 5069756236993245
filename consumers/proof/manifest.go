package proof

import (
	"cmp"
	"context"
	"database/sql"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// manifest is what the streams say that they wrote in a range, as of one moment.
type manifest struct {
	streams map[string]*StreamState
	cells   map[cellKey]cell
	waivers []Waiver
	days    map[int64]day
	gaps    []Gap // what the seals alone show to be wrong
}

func (st *stores) loadManifest(ctx context.Context, r, due books.Range) (*manifest, error) {
	m := &manifest{streams: map[string]*StreamState{}}
	var streams []StreamState
	var pending map[string][]*schemas.Seal
	var losses []loss
	err := sqlrows.Transact(ctx, st.control, &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}, func(tx *sql.Tx) (err error) {
		if streams, err = loadStreams(ctx, tx, `TRUE`); err != nil {
			return err
		}
		if pending, err = loadSeals(ctx, tx, `TRUE`); err != nil {
			return err
		}
		if m.cells, err = cellsIn(ctx, tx, r); err != nil {
			return err
		}
		if m.days, err = daysIn(ctx, tx, r); err != nil {
			return err
		}
		m.waivers, err = sqlrows.Collect(ctx, tx, func(w *Waiver) []any {
			return []any{&w.Stream, &w.TimeUS, &w.Actor, &w.Reason, &w.ThroughSeal, &w.ThroughSeq}
		}, `SELECT stream, time_us, actor, reason, through_seal, through_seq FROM waivers ORDER BY time_us`)
		if err != nil {
			return err
		}
		losses, err = sqlrows.Collect(ctx, tx, func(l *loss) []any {
			return []any{&l.stream, &l.seal, &l.cause, &l.FromSeq, &l.ToSeq, &l.requests, &l.when.FromUS, &l.when.ToUS}
		}, `SELECT stream, seal, cause, from_seq, to_seq, requests, from_us, to_us FROM losses WHERE from_us < $2 AND to_us > $1`, r.FromUS, r.ToUS)
		return err
	})
	if err != nil {
		return nil, err
	}
	for i := range streams {
		s := &streams[i]
		m.streams[s.ID] = s
		// Seals that are not verified yet still say what the warehouse should hold.
		for _, seal := range unbroken(s.Verified, pending[s.ID]) {
			if s.mustSeal(r, due) {
				losses = append(losses, s.advance(seal, m.cells, st.now().UnixMicro())...)
			}
		}
		if s.mustSeal(r, due) {
			m.gaps = append(m.gaps, unfinished(s, pending[s.ID]))
		}
		delete(pending, s.ID)
	}
	for stream, seals := range pending {
		m.gaps = append(m.gaps, unregisteredSeals(stream, seals, r)...)
	}
	for _, lost := range losses {
		if lost.when.Overlaps(r) {
			m.gaps = append(m.gaps, lost.gap())
		}
	}
	return m, nil
}

// waives reports whether a waiver covers the gap.
func (m *manifest) waives(g Gap) bool {
	return slices.ContainsFunc(m.waivers, func(w Waiver) bool {
		if w.Stream != g.Stream {
			return false
		}
		switch g.Cause {
		case Silent, Forked, MissingSeal, Unrecorded, Damaged:
			return g.seal <= w.ThroughSeal
		case Altered:
			// A quarter hour that does not add up goes on growing after its waiver.
			return g.FromSeq <= w.ThroughSeq
		default:
			return g.ToSeq <= w.ThroughSeq
		}
	})
}

// stillWritten returns a test of whether a stream whose silence is not waived
// may add records to a quarter hour.
func (m *manifest) stillWritten() func(quarterUS int64) bool {
	var writers []*StreamState
	for _, s := range m.streams {
		if !s.Ended && !m.waives(Gap{Stream: s.ID, Cause: Silent, seal: s.Verified.Seal}) {
			writers = append(writers, s)
		}
	}
	return func(quarterUS int64) bool {
		return slices.ContainsFunc(writers, func(s *StreamState) bool { return s.mayWrite(books.WholeQuarter(quarterUS)) })
	}
}

// conclude sorts the gaps into open and waived, and lists the streams that a reader should know about.
func (m *manifest) conclude(p *Proof, gaps []Gap) {
	p.Gaps, p.Waived, p.Waivers, p.Unclean = []Gap{}, []Gap{}, []Waiver{}, []StreamState{}
	involved := map[string]bool{}
	p.reach = map[string]uint64{}
	for _, g := range joinGaps(gaps) {
		if s := m.streams[g.Stream]; s != nil {
			g.Node = s.Node
		}
		if m.waives(g) {
			p.Waived, involved[g.Stream] = append(p.Waived, g), true
		} else {
			p.Gaps = append(p.Gaps, g)
		}
	}
	for _, s := range m.streams {
		if !s.span().Overlaps(p.Range) {
			continue
		}
		p.Streams++
		involved[s.ID], p.reach[s.ID] = true, s.Verified.Seq
		if s.Unclean && s.WatermarkUS < p.ToUS {
			p.Unclean = append(p.Unclean, *s)
		}
	}
	slices.SortFunc(p.Unclean, func(a, b StreamState) int { return cmp.Or(cmp.Compare(a.FromUS, b.FromUS), cmp.Compare(a.ID, b.ID)) })
	for _, w := range m.waivers {
		if involved[w.Stream] {
			p.Waivers, p.reach[w.Stream] = append(p.Waivers, w), max(p.reach[w.Stream], w.ThroughSeq)
		}
	}
	p.Complete = len(p.Gaps) == 0
}
