package reconcile

import (
	"context"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/consumers"
)

// moments puts a period's pins in order, from 1, with the present as the last.
// Books only grow, so whatever they hold is held from one moment to another.
type moments struct {
	byPin   map[int64]uint32
	timesMS []int64
	// generations has the first and the last moment of each rollup.
	generations map[generation][2]uint32
	// reach has, for each stream, the moments at which more of it was pinned.
	reach map[string][]reach
}

type generation struct {
	quarterUS int64
	number    uint64
}

type reach struct {
	seq    uint64
	moment uint32
}

func (m *moments) now() uint32 { return uint32(len(m.timesMS)) + 1 }

// addRollups says that the next moment has these generations.
func (m *moments) addRollups(usage *consumers.Pin) {
	for _, g := range usage.Generations {
		key := generation{g.QuarterUS, g.Number}
		span, known := m.generations[key]
		if !known {
			span[0] = m.now()
		}
		m.generations[key] = [2]uint32{span[0], m.now()}
	}
}

// moments reads the pins that the accounts name, one at a time, since each may be large.
func (a *audit) moments(ctx context.Context, present *consumers.Pin) (*moments, error) {
	m := &moments{byPin: map[int64]uint32{}, generations: map[generation][2]uint32{}, reach: map[string][]reach{}}
	for _, account := range slices.Concat(a.state.Accounts, a.state.Unlisted) {
		m.byPin[account.Pin], m.byPin[account.BilledPin] = 0, 0
	}
	delete(m.byPin, 0)
	for _, id := range slices.Sorted(maps.Keys(m.byPin)) {
		pin, err := a.ledger.Pin(ctx, id)
		if err != nil {
			return nil, err
		}
		m.byPin[id] = m.now()
		m.addRollups(pin.Usage)
		for stream, seq := range pin.Usage.Streams {
			if before := m.reach[stream]; len(before) == 0 || before[len(before)-1].seq < seq {
				m.reach[stream] = append(before, reach{seq, m.now()})
			}
		}
		m.timesMS = append(m.timesMS, pin.Time.UnixMilli())
	}
	m.addRollups(present)
	return m, nil
}
