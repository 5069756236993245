package consumers

import (
	"context"
	"database/sql"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// ledger is what the streams say that they wrote in a range, as of one moment.
type ledger struct {
	streams map[string]*StreamState
	cells   map[cellKey]cell
	waivers []Waiver
	days    map[int64]day
	gaps    []Gap // what the seals alone show to be wrong
}

func (b *Books) loadLedger(ctx context.Context, r, due Range) (*ledger, error) {
	l := &ledger{streams: map[string]*StreamState{}}
	var streams []StreamState
	var pending map[string][]*schemas.Seal
	var losses []loss
	err := sqlrows.Transact(ctx, b.control, oneMoment, func(tx *sql.Tx) (err error) {
		if streams, err = loadStreams(ctx, tx, `TRUE`); err != nil {
			return err
		}
		if pending, err = loadSeals(ctx, tx, `TRUE`); err != nil {
			return err
		}
		if l.cells, err = loadCells(ctx, tx, `quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS); err != nil {
			return err
		}
		if l.days, err = daysIn(ctx, tx, r); err != nil {
			return err
		}
		l.waivers, err = sqlrows.Collect(ctx, tx, func(w *Waiver) []any {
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
		l.streams[s.ID] = s
		// Seals that are not verified yet still say what the warehouse should hold.
		for _, seal := range unbroken(s.Verified, pending[s.ID]) {
			if s.owes(r, due) {
				losses = append(losses, s.pass(seal, l.cells, b.now().UnixMicro())...)
			}
		}
		if s.owes(r, due) {
			l.gaps = append(l.gaps, unfinished(s, pending[s.ID]))
		}
		delete(pending, s.ID)
	}
	for stream, seals := range pending {
		l.gaps = append(l.gaps, unregisteredSeals(stream, seals, r)...)
	}
	for _, lost := range losses {
		if lost.when.overlaps(r) {
			l.gaps = append(l.gaps, lost.gap())
		}
	}
	return l, nil
}

// unfinished explains why a stream's seals stop short.
func unfinished(s *StreamState, pending []*schemas.Seal) Gap {
	g := Gap{Stream: s.ID, FromSeq: s.Verified.Seq + 1, Cause: Silent, seal: s.Verified.Seal}
	switch i := slices.IndexFunc(pending, func(seal *schemas.Seal) bool { return seal.Number > s.Verified.Seal }); {
	case i >= 0:
		g.Cause, g.ToSeq, g.seal = MissingSeal, pending[i].FromSeq-1, s.Verified.Seal+1
		g.Detail = fmt.Sprintf("seal %d has arrived, but no seal %d that follows on from seq %d", pending[i].Number, s.Verified.Seal+1, s.Verified.Seq)
	case s.forkedSeal > 0:
		g.Cause = Forked
		g.Detail = fmt.Sprintf("two different seals arrived as number %d, and the first was kept; its spool may have lost its end in a power cut", s.forkedSeal)
	case s.Kind == schemas.Live:
		g.Detail = "nothing has been heard of it since " + formatUS(s.WatermarkUS) + ", or its clock is wrong"
	default:
		g.Detail = fmt.Sprintf("this %s of %s to %s has not finished", s.Kind, formatUS(s.FromUS), formatUS(s.ToUS))
	}
	return g
}

// unregisteredSeals names a stream of which only seals may have arrived.
func unregisteredSeals(stream string, seals []*schemas.Seal, r Range) []Gap {
	var sum cell
	for _, seal := range seals {
		for _, q := range seal.Quarters {
			if wholeQuarter(q.QuarterUS).overlaps(r) {
				sum = sum.plus(cell{q.SeqRange, q.Totals})
			}
		}
	}
	if sum.Count == 0 {
		return nil
	}
	return []Gap{unregistered(stream, sum.SeqRange)}
}

func (l loss) gap() Gap {
	what := "records could not be read from its spool"
	if l.cause == Unrecorded {
		what = "requests were served with no record while its spool was full"
	}
	return Gap{
		Stream: l.stream, FromSeq: l.FromSeq, ToSeq: l.ToSeq, Cause: l.cause, seal: l.seal,
		Detail: fmt.Sprintf("%d %s, between %s and %s", l.requests, what, formatUS(l.when.FromUS), formatUS(l.when.ToUS)),
	}
}

// excuses reports whether a waiver covers the gap.
func (l *ledger) excuses(g Gap) bool {
	return slices.ContainsFunc(l.waivers, func(w Waiver) bool {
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

// stillWritten returns a test of whether a stream that nobody has given up on
// may add records to a quarter hour.
func (l *ledger) stillWritten() func(quarterUS int64) bool {
	var writers []*StreamState
	for _, s := range l.streams {
		if !s.Ended && !l.excuses(Gap{Stream: s.ID, Cause: Silent, seal: s.Verified.Seal}) {
			writers = append(writers, s)
		}
	}
	return func(quarterUS int64) bool {
		return slices.ContainsFunc(writers, func(s *StreamState) bool { return s.mayWrite(wholeQuarter(quarterUS)) })
	}
}
