package proof

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

// pollEvery is how often a proof looks again at what it is waiting for.
const pollEvery = 50 * time.Millisecond

// Proof is the answer to whether the warehouse holds exactly what was recorded in a range.
type Proof struct {
	Complete bool `json:"complete"`
	books.Range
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
	Waived  []Gap         `json:"waived"` // the gaps that Waivers cover
	// DeadLetters counts every message that awaits a redrive, in any range, since its time is not known.
	DeadLetters uint64 `json:"dead_letters"`
	// Quarantined counts records that came for a day of the range after it was frozen.
	Quarantined uint64 `json:"quarantined"`

	quarters []books.Quarter          // the generations that were proven
	totals   map[int64]schemas.Totals // and their totals
	late     map[int64]uint64         // by quarter hour, the events that they leave out for coming after the cut-off
	reach    map[string]uint64        // by stream, the last seq that was accounted for
	verified map[string]uint64        // and the last that was verified when the proof began
}

// Prover proves ranges of time complete, or names what is wrong with them.
type Prover struct {
	*stores
	verifier *Verifier
	roller   *Roller
}

// Prove checks r, rounded out to quarter hours. It first gives the streams up
// to wait to deliver what they had written when it was called.
//
// The range is complete when every registered stream has unbroken seals past
// its end, or past the cut-off if it is of events, and the rollups of each quarter hour add up to those seals. Raw
// records are read only where something changed, does not add up, or is still
// being written.
func (pr *Prover) Prove(ctx context.Context, r books.Range, wait time.Duration) (Proof, error) {
	return pr.ProveAsOf(ctx, r, pr.now(), wait)
}

// ProveAsOf is [Prover.Prove] as if it had been called at an earlier moment, so working streams need no waiting for.
func (pr *Prover) ProveAsOf(ctx context.Context, r books.Range, asked time.Time, wait time.Duration) (Proof, error) {
	r = r.Quarters()
	due := dueAt(r, asked, wait)
	patience, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for {
		if err := pr.awaitStreams(ctx, patience, r, due); err != nil {
			return Proof{}, err
		}
		proof, err := pr.prove(ctx, r, due)
		arriving := slices.ContainsFunc(proof.Gaps, func(g Gap) bool { return g.Cause == Arriving })
		if err != nil || !arriving || patience.Err() != nil {
			return proof, err
		}
	}
}

// awaitStreams verifies seals until the proof need wait for no stream, or until patience ends.
func (pr *Prover) awaitStreams(ctx, patience context.Context, r books.Range, due due) error {
	for {
		moved, err := pr.verifier.Round(ctx)
		if err != nil {
			return err
		}
		behind, err := loadStreams(ctx, pr.control, isAwaited)
		if err != nil || !slices.ContainsFunc(behind, func(s StreamState) bool { return s.mustSeal(r, due) }) {
			return err
		}
		if moved && patience.Err() == nil {
			continue
		}
		if !loop.Pause(patience, pollEvery, nil) {
			return ctx.Err()
		}
	}
}

// prove does not wait.
func (pr *Prover) prove(ctx context.Context, r books.Range, due due) (Proof, error) {
	p := Proof{Range: r, ThroughUS: max(r.FromUS, due.ToUS), late: map[int64]uint64{}}
	m, err := pr.loadManifest(ctx, pr.wholeScope(), r, due)
	if err != nil {
		return p, err
	}
	parts, err := m.records.Digests(ctx, r)
	if err != nil {
		return p, err
	}
	if err := pr.warehouse.OnEachShard(ctx, func(shard *books.Shard) error { return pr.checkDays(ctx, shard, r) }); err != nil {
		return p, err
	}
	open := m.stillWritten()
	if err := pr.roller.roll(ctx, r, func(q books.Quarter) bool { return !open(q.StartUS) }); err != nil {
		return p, err
	}
	if p.quarters, err = quartersIn(ctx, pr.control, r); err != nil {
		return p, err
	}
	if err := pr.leaveOutLateEvents(ctx, m, &p, open); err != nil {
		return p, err
	}
	found, err := pr.compareWithSeals(ctx, m, &p, parts, open)
	if err != nil {
		return p, err
	}
	frozen, err := m.checkFrozen(&p)
	if err != nil {
		return p, err
	}
	conflicts, err := pr.conflictsIn(ctx, r)
	if err != nil {
		return p, err
	}
	if p.DeadLetters, p.Quarantined, err = pr.warehouse.DeadLetters.Count(ctx, r); err != nil {
		return p, err
	}
	gaps := slices.Concat(m.gaps, frozen, found, conflicts)
	var named []string
	for _, g := range gaps {
		named = append(named, g.Stream)
	}
	if err := pr.addStrays(ctx, m, named); err != nil {
		return p, err
	}
	m.conclude(&p, gaps)
	return p, nil
}

// compareWithSeals names what differs from the seals on the days that are not frozen, and sets p's totals and records.
// It goes by the rollups of p's quarters. Where they do not add up, or readRaw says so, it reads the raw records.
// parts has the days' digests from before [stores.checkDays] ran.
func (s *stores) compareWithSeals(ctx context.Context, m *manifest, p *Proof, parts map[int64]string, readRaw func(quarterUS int64) bool) (_ []Gap, err error) {
	if p.totals, err = m.rollups.Totals(ctx, p.quarters); err != nil {
		return nil, err
	}
	sealed := map[int64]schemas.Totals{}
	for _, q := range p.quarters {
		sealed[q.StartUS] = schemas.Totals{}
	}
	for start, sum := range m.sealed {
		sealed[start] = sum.Totals
	}
	var doubtful []int64
	for _, start := range slices.Sorted(maps.Keys(sealed)) {
		switch {
		case m.frozen(start):
		case readRaw(start) || sealed[start] != p.totals[start]:
			doubtful = append(doubtful, start)
		default:
			p.Records += sealed[start].Count + p.late[start]
		}
	}
	found, raw, err := s.examine(ctx, m, doubtful)
	if err != nil {
		return nil, err
	}
	for _, t := range raw {
		p.Records += t.Count
	}
	differs := func(start int64) bool { return !readRaw(start) && raw[start] != p.totals[start] }
	if lastSeqs := m.eventCutOffs(); len(lastSeqs) > 0 && slices.ContainsFunc(doubtful, differs) {
		// A rollup is right with the events from after the cut-off, or without them.
		doubtful = slices.DeleteFunc(doubtful, func(start int64) bool { return !differs(start) })
		if raw, err = m.records.Totals(ctx, doubtful, lastSeqs); err != nil {
			return nil, err
		}
	}
	unsound, err := s.checkRollups(ctx, m.records, parts, slices.DeleteFunc(doubtful, func(start int64) bool { return !differs(start) }))
	return append(found, unsound...), err
}

// checkRollups explains quarter hours whose rollups are not the sum of their
// records, and has them recomputed.
func (s *stores) checkRollups(ctx context.Context, records *books.Records, checked map[int64]string, differing []int64) ([]Gap, error) {
	if len(differing) == 0 {
		return nil, nil
	}
	parts, err := records.Digests(ctx, books.AllTime())
	if err != nil {
		return nil, err
	}
	g := Gap{Cause: Arriving, Detail: "the records changed while the proof ran; verify again"}
	tampered := slices.DeleteFunc(slices.Clone(differing), func(start int64) bool { return parts[books.DayOf(start)] != checked[books.DayOf(start)] })
	states, err := quartersIn(ctx, s.control, books.Range{FromUS: differing[0], ToUS: differing[len(differing)-1] + 1})
	if err != nil {
		return nil, err
	}
	for _, q := range states {
		if q.Stale() {
			tampered = slices.DeleteFunc(tampered, func(start int64) bool { return start == q.StartUS })
		}
	}
	if len(tampered) > 0 {
		g = Gap{Cause: BadRollup, Detail: fmt.Sprintf("the rollups of %d quarter hours, from %s on, were not the sum of their records; they will be recomputed, so verify again",
			len(tampered), formatUS(tampered[0]))}
	}
	return []Gap{g}, s.invalidate(ctx, differing)
}

// conflictsIn names the identities that have two contents, either of them in r. Where there are too
// many it names the highest seqs, because a waiver that covers those covers the rest.
func (pr *Prover) conflictsIn(ctx context.Context, r books.Range) (gaps []Gap, err error) {
	conflicts, err := pr.warehouse.Conflicts.In(ctx, r, maxNamed)
	for _, c := range conflicts {
		gaps = append(gaps, seqGap(c.Stream, schemas.SeqRange{FromSeq: c.Seq, ToSeq: c.Seq}, Conflict, "arrived with two different contents; only the first is counted"))
	}
	return gaps, err
}

// PinOf returns what complete proofs, of ranges that follow each other, have proven.
func PinOf(proofs ...Proof) *books.Pin {
	pin := &books.Pin{Range: books.Range{FromUS: proofs[0].FromUS, ToUS: proofs[len(proofs)-1].ToUS}, Generations: []books.Generation{}, Streams: map[string]uint64{}}
	for _, p := range proofs {
		for _, q := range p.quarters {
			t := p.totals[q.StartUS]
			pin.Generations = append(pin.Generations, books.Generation{
				QuarterUS: q.StartUS, Number: q.Generation, Changes: q.RolledChanges, Records: t.Count, Units: t.Units, Bytes: t.Bytes,
			})
		}
		for stream, seq := range p.reach {
			pin.Streams[stream] = max(pin.Streams[stream], seq)
		}
	}
	return pin
}

// ErrOvertaken means that a proof no longer holds.
var ErrOvertaken = errors.New("a stream registered for the range after it was proven")

// Recheck returns [ErrOvertaken] if the registry, as tx sees it, has a stream
// for a proof's range that the proof did not know. A new stream of events is after the cut-off.
func Recheck(ctx context.Context, tx *sql.Tx, proofs ...Proof) error {
	for _, p := range proofs {
		streams, err := streamsAround(ctx, tx, p.Range)
		if err != nil {
			return err
		}
		for _, s := range streams {
			if _, known := p.reach[s.ID]; !known && s.Kind != schemas.Events && s.span().Overlaps(p.Range) {
				return ErrOvertaken
			}
		}
	}
	return nil
}
