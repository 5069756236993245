package consumers

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Cause says what kind of gap the proof found.
type Cause string

// The causes.
const (
	Missing      Cause = "missing"      // sealed records are not in the warehouse
	Altered      Cause = "altered"      // records are not what was sealed
	Unsealed     Cause = "unsealed"     // the warehouse has records that no seal accounts for
	Conflict     Cause = "conflict"     // one identity arrived with two contents
	Unregistered Cause = "unregistered" // records of a stream that never registered
	MissingSeal  Cause = "missing_seal" // a later seal has arrived, and an earlier one has not
	Silent       Cause = "silent"       // a stream has not sealed past the range
	Forked       Cause = "forked"       // it has not, and two different seals arrived under one number
	Damaged      Cause = "damaged"      // recovery could not read records in the spool
	Unrecorded   Cause = "unrecorded"   // requests were served while the spool was full
	BadRollup    Cause = "rollup"       // a rollup is not the sum of its records
	Arriving     Cause = "arriving"     // records arrived while the proof ran
)

// Gap is one reason why a range is not complete. ToSeq is 0 where the end is unknown.
type Gap struct {
	Stream  string `json:"stream"`
	Node    string `json:"node"`
	FromSeq uint64 `json:"from_seq"`
	ToSeq   uint64 `json:"to_seq"`
	Cause   Cause  `json:"cause"`
	Detail  string `json:"detail"`

	seal uint64 // the seal that declared it, for gaps that have no seq
}

// Proof is the answer to whether the warehouse holds exactly what was recorded in a range.
type Proof struct {
	Complete bool `json:"complete"`
	Range
	// ThroughUS is how far the proof reaches: the range's end or, if that is
	// still to come, the moment at which it was asked for.
	ThroughUS int64  `json:"through_us"`
	Records   uint64 `json:"records"`
	Streams   int    `json:"streams"`
	Gaps      []Gap  `json:"gaps"`
	// Unclean streams ended in a crash. Requests then in flight have no record,
	// nor, after a power cut, those since the last sync.
	Unclean []StreamState `json:"unclean"`
	Waivers []Waiver      `json:"waivers"`
	Waived  []Gap         `json:"waived"` // the gaps that Waivers excuse
	// DeadLetters counts all that await a redrive, since they have no time.
	DeadLetters uint64 `json:"dead_letters"`
	// Quarantined counts records that came for a day of the range after it was frozen.
	Quarantined uint64 `json:"quarantined"`

	quarters []quarter                // the generations that were proven
	totals   map[int64]schemas.Totals // and their totals
	reach    map[string]uint64        // by stream, the last seq that was accounted for
}

// Prove checks r, rounded out to quarter hours. It first gives the streams up
// to wait to deliver what they had written when it was called.
//
// The range is complete when every registered stream has unbroken seals past
// its end, and the rollups of each quarter hour add up to those seals. Raw
// records are read only where something changed, does not add up, or is still
// being written.
func (b *Books) Prove(ctx context.Context, r Range, wait time.Duration) (Proof, error) {
	r = r.Quarters()
	due := Range{r.FromUS, min(r.ToUS, b.now().UnixMicro())}
	patience, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for {
		if err := b.awaitStreams(ctx, patience, r, due); err != nil {
			return Proof{}, err
		}
		proof, err := b.prove(ctx, r, due)
		arriving := slices.ContainsFunc(proof.Gaps, func(g Gap) bool { return g.Cause == Arriving })
		if err != nil || !arriving || patience.Err() != nil {
			return proof, err
		}
	}
}

// owes reports whether the proof of r must wait for the stream. A live stream
// owes only the part of r that is due, since it cannot seal the future.
func (s *StreamState) owes(r, due Range) bool {
	if s.Kind == schemas.Live {
		return due.FromUS < due.ToUS && s.mayWrite(due)
	}
	return s.mayWrite(r)
}

func (b *Books) awaitStreams(ctx, patience context.Context, r, due Range) error {
	for {
		moved, err := b.settle(ctx)
		if err != nil {
			return err
		}
		behind, err := loadStreams(ctx, b.control, `NOT ended AND NOT EXISTS (SELECT 1 FROM waivers WHERE stream = id AND through_seal = verified_seal)`)
		if err != nil || !slices.ContainsFunc(behind, func(s StreamState) bool { return s.owes(r, due) }) {
			return err
		}
		if moved && patience.Err() == nil {
			continue
		}
		select {
		case <-patience.Done():
			return ctx.Err()
		case <-time.After(50 * time.Millisecond):
		}
	}
}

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
	err := b.transact(ctx, oneMoment, func(tx *sql.Tx) (err error) {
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
				losses = append(losses, s.pass(seal, l.cells)...)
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
		g.Detail = "nothing has been heard of it since " + formatUS(s.WatermarkUS)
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

func (b *Books) prove(ctx context.Context, r, due Range) (Proof, error) {
	p := Proof{Range: r, ThroughUS: max(r.FromUS, due.ToUS)}
	l, err := b.loadLedger(ctx, r, due)
	if err != nil {
		return p, err
	}
	parts, err := b.audit(ctx, r, math.MaxInt)
	if err != nil {
		return p, err
	}
	open := l.stillWritten()
	if _, err := b.roll(ctx, r, func(q quarter) bool { return !open(q.startUS) }); err != nil {
		return p, err
	}
	if p.quarters, err = quartersIn(ctx, b.control, r); err != nil {
		return p, err
	}
	if p.totals, err = b.rolledTotals(ctx, p.quarters); err != nil {
		return p, err
	}

	sealed := map[int64]schemas.Totals{}
	for _, q := range p.quarters {
		sealed[q.startUS] = schemas.Totals{}
	}
	for key, c := range l.cells {
		if wholeQuarter(key.quarterUS).overlaps(r) && l.days[dayOf(key.quarterUS)].frozenProof == "" {
			sealed[key.quarterUS] = sealed[key.quarterUS].Plus(c.Totals)
		}
	}
	gaps, err := l.checkFrozen(&p)
	if err != nil {
		return p, err
	}
	var doubtful []int64
	for _, start := range slices.Sorted(maps.Keys(sealed)) {
		switch {
		case l.days[dayOf(start)].frozenProof != "":
		case open(start) || sealed[start] != p.totals[start]:
			doubtful = append(doubtful, start)
		default:
			p.Records += sealed[start].Count
		}
	}

	found, raw, err := b.examine(ctx, l, doubtful)
	if err != nil {
		return p, err
	}
	for _, t := range raw {
		p.Records += t.Count
	}
	unsound, err := b.checkRollups(ctx, parts, slices.DeleteFunc(doubtful, func(start int64) bool {
		return open(start) || raw[start] == p.totals[start]
	}))
	if err != nil {
		return p, err
	}
	conflicts, err := b.conflictsIn(ctx, r)
	if err != nil {
		return p, err
	}
	if p.DeadLetters, p.Quarantined, err = b.countDeadLetters(ctx, r); err != nil {
		return p, err
	}
	l.conclude(&p, slices.Concat(l.gaps, gaps, found, unsound, conflicts))
	return p, nil
}

// checkRollups explains quarter hours whose rollups are not the sum of their
// records, and has them recomputed.
func (b *Books) checkRollups(ctx context.Context, audited map[int64]string, differing []int64) ([]Gap, error) {
	if len(differing) == 0 {
		return nil, nil
	}
	parts, err := b.rawParts(ctx, AllTime())
	if err != nil {
		return nil, err
	}
	g := Gap{Cause: Arriving, Detail: "the records changed while the proof ran; verify again"}
	tampered := slices.DeleteFunc(slices.Clone(differing), func(start int64) bool { return parts[dayOf(start)] != audited[dayOf(start)] })
	states, err := quartersIn(ctx, b.control, Range{differing[0], differing[len(differing)-1] + 1})
	if err != nil {
		return nil, err
	}
	for _, q := range states {
		if q.stale() {
			tampered = slices.DeleteFunc(tampered, func(start int64) bool { return start == q.startUS })
		}
	}
	if len(tampered) > 0 {
		g = Gap{Cause: BadRollup, Detail: fmt.Sprintf("the rollups of %d quarter hours, from %s on, were not the sum of their records; they will be recomputed, so verify again",
			len(tampered), formatUS(tampered[0]))}
	}
	return []Gap{g}, b.invalidate(ctx, differing)
}

// conclude sorts the gaps into open and waived, and lists the streams that a reader should know about.
func (l *ledger) conclude(p *Proof, gaps []Gap) {
	p.Gaps, p.Waived, p.Waivers, p.Unclean = []Gap{}, []Gap{}, []Waiver{}, []StreamState{}
	involved := map[string]bool{}
	p.reach = map[string]uint64{}
	for _, g := range joinGaps(gaps) {
		if s := l.streams[g.Stream]; s != nil {
			g.Node = s.Node
		}
		if l.excuses(g) {
			p.Waived, involved[g.Stream] = append(p.Waived, g), true
		} else {
			p.Gaps = append(p.Gaps, g)
		}
	}
	for _, s := range l.streams {
		if !s.span().overlaps(p.Range) {
			continue
		}
		p.Streams++
		involved[s.ID], p.reach[s.ID] = true, s.Verified.Seq
		if s.Unclean && s.WatermarkUS < p.ToUS {
			p.Unclean = append(p.Unclean, *s)
		}
	}
	slices.SortFunc(p.Unclean, func(a, b StreamState) int { return cmp.Or(cmp.Compare(a.FromUS, b.FromUS), cmp.Compare(a.ID, b.ID)) })
	for _, w := range l.waivers {
		if involved[w.Stream] {
			p.Waivers, p.reach[w.Stream] = append(p.Waivers, w), max(p.reach[w.Stream], w.ThroughSeq)
		}
	}
	p.Complete = len(p.Gaps) == 0
}

// joinGaps sorts gaps, and makes one of those that were found in several
// quarter hours but say the same of adjoining seqs.
func joinGaps(gaps []Gap) (joined []Gap) {
	slices.SortFunc(gaps, func(a, b Gap) int {
		return cmp.Or(cmp.Compare(a.Stream, b.Stream), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.FromSeq, b.FromSeq), cmp.Compare(a.Detail, b.Detail))
	})
	for _, g := range gaps {
		if n := len(joined) - 1; n >= 0 {
			if last := &joined[n]; last.Stream == g.Stream && last.Detail == g.Detail && last.seal == g.seal && g.FromSeq <= last.ToSeq+1 {
				last.ToSeq = max(last.ToSeq, g.ToSeq)
				continue
			}
		}
		joined = append(joined, g)
	}
	return joined
}
