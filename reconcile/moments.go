package reconcile

import (
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
)

// moments puts a period's pins in order, from 1, with the present as the last.
// Books only grow, so whatever they hold is held from one moment to another.
type moments struct {
	// ReadingsQuery has only what describes the moments. The audit fills in the rest.
	books.ReadingsQuery
	byPin map[int64]uint32
}

// addRollups says that the next moment has these generations.
func (m *moments) addRollups(usage *books.Pin) {
	for _, g := range usage.Generations {
		key := books.GenerationID{QuarterUS: g.QuarterUS, Number: g.Number}
		span, known := m.Generations[key]
		if !known {
			span[0] = m.Now()
		}
		m.Generations[key] = [2]uint32{span[0], m.Now()}
	}
}

// moments reads the pins that the accounts name, one at a time, since each may be large.
func (a *audit) moments(ctx context.Context, present *books.Pin) (*moments, error) {
	m := &moments{byPin: map[int64]uint32{}}
	m.Generations, m.Reach = map[books.GenerationID][2]uint32{}, map[string][]books.Reach{}
	for _, account := range slices.Concat(a.state.Accounts, a.state.Unlisted) {
		m.byPin[account.Pin], m.byPin[account.BilledPin] = 0, 0
	}
	delete(m.byPin, 0)
	for _, id := range slices.Sorted(maps.Keys(m.byPin)) {
		pin, err := a.ledger.Pin(ctx, id)
		if err != nil {
			return nil, err
		}
		m.byPin[id] = m.Now()
		m.addRollups(pin.Usage)
		for stream, seq := range pin.Usage.Streams {
			if before := m.Reach[stream]; len(before) == 0 || before[len(before)-1].Seq < seq {
				m.Reach[stream] = append(before, books.Reach{Seq: seq, Moment: m.Now()})
			}
		}
		m.PinnedMS = append(m.PinnedMS, pin.Time.UnixMilli())
	}
	m.addRollups(present)
	return m, nil
}
