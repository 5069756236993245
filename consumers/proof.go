package consumers

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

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

func (b *Books) prove(ctx context.Context, r, due Range) (Proof, error) {
	p := Proof{Range: r, ThroughUS: max(r.FromUS, due.ToUS)}
	l, err := b.loadLedger(ctx, r, due)
	if err != nil {
		return p, err
	}
	parts, err := b.audit(ctx, r)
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
