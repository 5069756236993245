package books

import (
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

func (p *Pin) quarters() []Quarter {
	quarters := make([]Quarter, len(p.Generations))
	for i, g := range p.Generations {
		quarters[i] = Quarter{StartUS: g.QuarterUS, Generation: g.Number, Changes: g.Changes}
	}
	return quarters
}

// Activity returns that of the pin's quarter hours, as it was when they were rolled up.
func (p *Pin) Activity() Activity { return ActivityOf(p.quarters()) }

// pinned is the condition that a record is among those of a pin.
func (q *query) pinned(p *Pin) string { return `seq <= ` + q.seqOfStream(p.Streams, 0) }

// Activity counts the changes to each quarter hour's records. The count only grows.
type Activity struct {
	quartersUS []int64
	running    []uint64 // the sum up to and including each
}

// ActivityOf returns the activity of quarter hours, which must be in order.
func ActivityOf(quarters []Quarter) (a Activity) {
	var sum uint64
	for _, q := range quarters {
		sum += q.Changes
		a.quartersUS, a.running = append(a.quartersUS, q.StartUS), append(a.running, sum)
	}
	return a
}

func (a Activity) before(timeUS int64) uint64 {
	if i, _ := slices.BinarySearch(a.quartersUS, timeUS); i > 0 {
		return a.running[i-1]
	}
	return 0
}

// In returns the count for a range. If it is the same as before, nothing has arrived
// for the range meanwhile. It is 0 only if nothing ever did.
func (a Activity) In(r Range) uint64 { return a.before(r.ToUS) - a.before(r.FromUS) }

// Span returns the range from the first quarter hour with a change to the last, or the zero Range.
func (a Activity) Span() Range {
	if len(a.quartersUS) == 0 {
		return Range{}
	}
	return Range{FromUS: a.quartersUS[0], ToUS: WholeQuarter(a.quartersUS[len(a.quartersUS)-1]).ToUS}
}
