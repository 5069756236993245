package consumers

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

const (
	settleEvery = 500 * time.Millisecond
	rollEvery   = 5 * time.Second
	// quietFor is how long an ended quarter hour must go unchanged before it is
	// rolled up unasked. Until then, queries read its raw records.
	quietFor = 10 * time.Second

	restPerRound = 4 // times as long as the round took
	maxRest      = time.Second
)

// Keep verifies seals and rolls up quarter hours that have gone quiet, until ctx
// ends. At least one process must run it, or no spool is ever freed. It outlasts
// failures of either store.
func (b *Books) Keep(ctx context.Context) {
	settling := newChore(b, "verifying seals")
	rolling := newChore(b, "rolling up")
	settle, roll := time.NewTicker(settleEvery), time.NewTicker(rollEvery)
	defer settle.Stop()
	defer roll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-settle.C:
			b.wake()
		case <-b.arrived:
			began := time.Now()
			moved, err := b.settle(ctx)
			if settling.report(ctx, err); moved {
				b.wake()
			}
			// Each round reads again what the last could not verify. Behind a backlog,
			// rounds with no rest would take the processor from the inserts they wait for.
			pause(ctx, min(restPerRound*time.Since(began), maxRest))
		case <-roll.C:
			rolling.report(ctx, b.rollQuiet(ctx))
		}
	}
}

func (b *Books) wake() {
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}

// rollQuiet rolls up what has gone quiet. Where it then counts more records than
// were sealed it looks closer, so that a conflict is set aside without waiting
// for someone to ask for a proof.
func (b *Books) rollQuiet(ctx context.Context) error {
	quietSince := b.now().Add(-quietFor).UnixMicro()
	rolled, err := b.roll(ctx, Range{0, schemas.QuarterOf(quietSince)}, func(q quarter) bool { return q.changedUS < quietSince })
	if err != nil || len(rolled) == 0 {
		return err
	}
	span := Range{rolled[0].startUS, rolled[len(rolled)-1].startUS + schemas.QuarterUS}
	l, err := b.loadLedger(ctx, span, span)
	if err != nil {
		return err
	}
	quarters, err := quartersIn(ctx, b.control, span)
	if err != nil {
		return err
	}
	totals, err := b.rolledTotals(ctx, quarters)
	if err != nil {
		return err
	}
	sealed := map[int64]uint64{}
	for key, c := range l.cells {
		sealed[key.quarterUS] += c.Count
	}
	var over []int64
	for _, q := range rolled {
		if totals[q.startUS].Count > sealed[q.startUS] {
			over = append(over, q.startUS)
		}
	}
	_, _, err = b.examine(ctx, l, over)
	return err
}
