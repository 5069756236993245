package consumers

import (
	"context"
	"database/sql"
	"errors"
	"slices"
)

// Pin names the figures that were proven for a range, so that they can be read
// again whatever arrives later.
type Pin struct {
	Range
	// Generations has each quarter hour that had records, in order.
	Generations []Generation `json:"generations"`
	// Streams gives each stream's last seq. A record past it came later.
	Streams map[string]uint64 `json:"streams"`
}

// Generation is one computation of a quarter hour's rollup, and what it adds up to.
type Generation struct {
	QuarterUS int64  `json:"quarter_us"`
	Number    uint64 `json:"number"`
	// Changes is how many of the quarter hour's changes it takes in.
	Changes uint64 `json:"changes"`
	Records uint64 `json:"records"`
	Units   uint64 `json:"units"`
	Bytes   uint64 `json:"bytes"`
}

// PinOf returns what complete proofs, of ranges that follow each other, have proven.
func PinOf(proofs ...Proof) *Pin {
	pin := &Pin{Range: Range{proofs[0].FromUS, proofs[len(proofs)-1].ToUS}, Generations: []Generation{}, Streams: map[string]uint64{}}
	for _, p := range proofs {
		for _, q := range p.quarters {
			t := p.totals[q.startUS]
			pin.Generations = append(pin.Generations, Generation{q.startUS, q.generation, q.rolledChanges, t.Count, t.Units, t.Bytes})
		}
		for stream, seq := range p.reach {
			pin.Streams[stream] = max(pin.Streams[stream], seq)
		}
	}
	return pin
}

// rollups is the table of pinned rollup rows within r, with room for more conditions.
func (p *Pin) rollups(q *bindings, r Range) string {
	quarters := make([]quarter, len(p.Generations))
	for i, g := range p.Generations {
		quarters[i] = quarter{startUS: g.QuarterUS, generation: g.Number}
	}
	return `rollups WHERE ` + q.during(r) + ` AND ` + q.inGenerations(quarters)
}

// holds is the condition that a record is among those pinned.
func (p *Pin) holds(q *bindings) string { return `seq <= ` + q.ofStream(p.Streams, 0) }

// Activity returns the pin's quarter hours as [Books.Activity] would have when it was made.
func (p *Pin) Activity() Activity {
	var a Activity
	for _, g := range p.Generations {
		a.add(g.QuarterUS, g.Changes)
	}
	return a
}

// Activity counts the changes to each quarter hour's records. The count only grows.
type Activity struct {
	quartersUS []int64
	running    []uint64 // the sum up to and including each
}

func (a *Activity) add(quarterUS int64, changes uint64) {
	a.running = append(a.running, a.before(quarterUS)+changes)
	a.quartersUS = append(a.quartersUS, quarterUS)
}

func (a Activity) before(timeUS int64) uint64 {
	if i, _ := slices.BinarySearch(a.quartersUS, timeUS); i > 0 {
		return a.running[i-1]
	}
	return 0
}

// In returns the count for a range. While it stands nothing has arrived for the
// range, and it is 0 only if nothing ever did.
func (a Activity) In(r Range) uint64 { return a.before(r.ToUS) - a.before(r.FromUS) }

// Span returns the range from the first quarter hour with a change to the last, or the zero Range.
func (a Activity) Span() Range {
	if len(a.quartersUS) == 0 {
		return Range{}
	}
	return Range{a.quartersUS[0], wholeQuarter(a.quartersUS[len(a.quartersUS)-1]).ToUS}
}

// Activity reads the counts for all time, from the control store alone.
func (b *Books) Activity(ctx context.Context) (Activity, error) {
	quarters, err := quartersIn(ctx, b.control, AllTime())
	var a Activity
	for _, q := range quarters {
		a.add(q.startUS, q.changes)
	}
	return a, err
}

// ErrOvertaken means that a proof no longer holds.
var ErrOvertaken = errors.New("a stream registered for the range after it was proven")

// Recheck returns [ErrOvertaken] if the registry, as tx sees it, has a stream
// for a proof's range that the proof did not know.
func Recheck(ctx context.Context, tx *sql.Tx, proofs ...Proof) error {
	streams, err := loadStreams(ctx, tx, `TRUE`)
	for _, p := range proofs {
		for _, s := range streams {
			if _, known := p.reach[s.ID]; !known && s.span().overlaps(p.Range) {
				return ErrOvertaken
			}
		}
	}
	return err
}
