package consumers

import (
	"context"
	"database/sql"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Store takes in messages as [Books.Consume] does, for a caller that has them in hand.
func (b *Books) Store(ctx context.Context, messages []*kgo.Record) error {
	b.paused.RLock()
	defer b.paused.RUnlock()
	_, err := b.finish(ctx, b.begin(ctx, messages))
	return err
}

// batch is one attempt to store some messages. Storing them twice is the same as storing them once.
type batch struct {
	messages []*kgo.Record
	inserted chan error

	// These may be read once inserted has given nil.
	quarters       map[int64]bool // of the records
	seals, reports []schemas.Note
	dead           []deadLetter
}

// begin inserts the records among messages in the background. Any number of
// batches may be at this step, since records need no order.
func (b *Books) begin(ctx context.Context, messages []*kgo.Record) *batch {
	in := &batch{messages: messages, inserted: make(chan error, 1), quarters: map[int64]bool{}}
	go func() { in.inserted <- b.insertRecords(ctx, in.decode) }()
	return in
}

// decode yields the records a block at a time, and keeps the other messages.
func (in *batch) decode(yield func([]schemas.Record) bool) {
	block, n := make([]schemas.Record, min(blockRows, len(in.messages))), 0
	for _, m := range in.messages {
		var err error
		if m.Topic == schemas.NotesTopic {
			err = in.addNote(m)
		} else if err = block[n].Decode(m.Value); err == nil {
			in.quarters[schemas.QuarterOf(block[n].TimeUS)] = true
			n++
		}
		if err != nil {
			in.dead = append(in.dead, deadLetter{message: m, cause: err.Error()})
		}
		if n == len(block) {
			if n = 0; !yield(block) {
				return
			}
		}
	}
	if n > 0 {
		yield(block[:n])
	}
}

func (in *batch) addNote(m *kgo.Record) error {
	var n schemas.Note
	if err := n.Decode(m.Value); err != nil {
		return err
	}
	if n.Seal != nil {
		in.seals = append(in.seals, n)
	} else {
		in.reports = append(in.reports, n)
	}
	return nil
}

// finish stores the rest of a batch, and returns the messages that it had to set
// aside. Batches must finish in the order of their messages, so that a seal never
// overtakes a report. The control store is written after the warehouse, so that
// it never speaks of something that the warehouse lacks.
func (b *Books) finish(ctx context.Context, in *batch) ([]deadLetter, error) {
	if err := <-in.inserted; err != nil {
		return nil, err
	}
	if err := b.insertReports(ctx, in.reports); err != nil {
		return nil, err
	}
	var late []deadLetter
	err := sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
		// Seals before days, as accept locks them, or PostgreSQL finds a deadlock.
		if err := storeSeals(ctx, tx, in.seals); err != nil {
			return err
		}
		frozen, err := b.markChanged(ctx, tx, slices.Collect(maps.Keys(in.quarters)))
		if err != nil {
			return err
		}
		late, err = lateRecords(ctx, tx, in, frozen)
		return err
	})
	if err != nil {
		return nil, err
	}
	if len(in.dead)+len(late) > 0 {
		b.log.Warn("messages were set aside; see `tollbook deadletters list`", "undecodable", len(in.dead), "for_frozen_days", len(late))
	}
	dead := slices.Concat(in.dead, late)
	return dead, b.insertDeadLetters(ctx, dead)
}

// lateRecords returns the records that came for frozen days, other than
// redeliveries of what those days' rollups already hold.
func lateRecords(ctx context.Context, tx *sql.Tx, in *batch, frozen map[int64]bool) (late []deadLetter, err error) {
	if len(frozen) == 0 {
		return nil, nil
	}
	sealed := map[int64]map[cellKey]cell{}
	var r schemas.Record
	for _, m := range in.messages {
		if m.Topic == schemas.NotesTopic || r.Decode(m.Value) != nil {
			continue
		}
		day, start := dayOf(r.TimeUS), schemas.QuarterOf(r.TimeUS)
		if !frozen[day] {
			continue
		}
		if sealed[day] == nil {
			if sealed[day], err = loadCells(ctx, tx, `quarter_us >= $1 AND quarter_us < $2`, day, day+dayUS); err != nil {
				return nil, err
			}
		}
		if c := sealed[day][cellKey{start, r.Stream}]; r.Seq < c.FromSeq || r.Seq > c.ToSeq {
			at := time.UnixMicro(start).UTC()
			late = append(late, deadLetter{message: m, quarantined: &at, cause: "quarantined: " + at.Format(time.DateOnly) + " is frozen"})
		}
	}
	return late, nil
}
