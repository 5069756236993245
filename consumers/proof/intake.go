package proof

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Intake tells the control store what a consumer has put in the warehouse.
type Intake struct{ *stores }

// Begin waits for any [Keeper.Hold] to end, and keeps the next one waiting until done is called.
// A consumer calls it before it writes to either store.
func (in *Intake) Begin() (done func()) {
	in.backup.RLock()
	return in.backup.RUnlock
}

// Commit queues seals for verification, and marks the quarter hours that have new records as
// stale. Call it after the inserts, so that the control store never speaks of something that
// the warehouse lacks. It returns which of those quarter hours' days are frozen.
func (in *Intake) Commit(ctx context.Context, seals []schemas.Note, quartersUS []int64) (Frozen, error) {
	frozen := Frozen{}
	err := sqlrows.Transact(ctx, in.control, nil, func(tx *sql.Tx) error {
		// The verifier locks seals before days. In the other order PostgreSQL would find a deadlock.
		for i := range seals {
			if err := queueSeal(ctx, tx, &seals[i]); err != nil {
				return fmt.Errorf("storing seal %d of stream %s: %w", seals[i].Seal.Number, seals[i].Stream, err)
			}
		}
		days, err := in.markChanged(ctx, tx, quartersUS)
		for day := range days {
			if frozen[day], err = cellsIn(ctx, tx, books.WholeDay(day)); err != nil {
				break
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	in.arrived.Raise()
	return frozen, nil
}

// Frozen has what was sealed on some frozen days, by the day's start.
type Frozen map[int64]map[cellKey]cell

// Late reports whether a record came for one of the days, and is no redelivery of one that its rollups already hold.
func (f Frozen) Late(r *schemas.Record) bool {
	cells, frozen := f[books.DayOf(r.TimeUS)]
	sealed := cells[cellKey{schemas.QuarterOf(r.TimeUS), r.Stream}]
	return frozen && (r.Seq < sealed.FromSeq || r.Seq > sealed.ToSeq)
}

// queueSeal does nothing if the stream is already past the seal.
func queueSeal(ctx context.Context, tx *sql.Tx, n *schemas.Note) error {
	body := string(n.AppendJSON(nil))
	queued, err := sqlrows.Changed(tx.ExecContext(ctx, `
		INSERT INTO pending_seals (stream, number, body) SELECT CAST($1 AS TEXT), CAST($2 AS BIGINT), CAST($3 AS TEXT)
		WHERE NOT EXISTS (SELECT 1 FROM streams WHERE id = $1 AND (verified_seal >= $2 OR ended))
		ON CONFLICT DO NOTHING`, n.Stream, n.Seal.Number, body))
	if err != nil || queued > 0 {
		return err
	}
	// The number is taken. This is usually a redelivery, but two different seals under one number
	// mean that the stream has forked. A pending seal's body can be compared. A verified seal's body
	// is gone, but it left its stream open, so a final seal with its number is a different one.
	_, err = tx.ExecContext(ctx, `
		UPDATE streams SET forked_seal = $2 WHERE id = $1 AND NOT ended AND forked_seal = 0
			AND ($4 AND verified_seal >= $2 OR EXISTS (SELECT 1 FROM pending_seals WHERE stream = $1 AND number = $2 AND body <> $3))`,
		n.Stream, n.Seal.Number, body, n.Seal.Final)
	return err
}
