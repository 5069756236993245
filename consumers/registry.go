package consumers

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Errors about a stream that its caller can mend.
var (
	ErrUnknownStream = errors.New("no such stream")
	ErrBadStream     = errors.New("the stream cannot be registered")
)

// StreamState is a registered stream and how far the warehouse holds it.
type StreamState struct {
	schemas.Stream
	Verified schemas.Verified `json:"verified"`
	// WatermarkUS is the time before which the stream has nothing more to write.
	// For a live stream that has ended, it is about when it did.
	WatermarkUS int64 `json:"watermark_us"`
	// Ended says that the final seal is verified, Unclean that recovery wrote
	// it, and Torn that recovery found part of one more record.
	Ended   bool `json:"ended"`
	Unclean bool `json:"unclean"`
	Torn    bool `json:"torn"`
	// Requests without a record; see [schemas.Seal].
	Unrecorded uint64 `json:"unrecorded"`
	Refused    uint64 `json:"refused"`
	Unknown    uint64 `json:"unknown"`
	// PendingSeals have arrived, and wait for their records or an earlier seal.
	PendingSeals uint64 `json:"pending_seals"`
	Waived       bool   `json:"waived"`

	forkedSeal    uint64 // a number under which two different seals arrived, or 0
	intact        bool   // see [schemas.Seal]
	rewoundFromUS int64  // the latest time that its clock was set back from, or 0
}

// span is the time in which the stream has, or may yet have, records.
func (s *StreamState) span() Range {
	switch {
	case s.ToUS != 0:
		return Range{s.FromUS, s.ToUS}
	case s.Ended:
		return Range{s.FromUS, max(s.WatermarkUS, s.rewoundFromUS) + 1}
	}
	return Range{s.FromUS, schemas.MaxTimeUS}
}

// mayWrite reports whether a record within r could follow the stream's position.
func (s *StreamState) mayWrite(r Range) bool {
	return !s.Ended && Range{s.WatermarkUS, s.span().ToUS}.overlaps(r)
}

// Register adds a stream to those that every proof waits for. Registering it
// again changes nothing.
func (b *Books) Register(ctx context.Context, s schemas.Stream) error {
	switch {
	case !schemas.ValidStreamID(s.ID):
		return fmt.Errorf("%w: its id is not 1 to 64 letters, digits, hyphens and underscores", ErrBadStream)
	case s.FromUS < 0 || s.ToUS != 0 && s.ToUS <= s.FromUS:
		return fmt.Errorf("%w: it starts at %d and ends at %d", ErrBadStream, s.FromUS, s.ToUS)
	}
	if nowUS := b.now().UnixMicro(); s.Kind == schemas.Live && s.FromUS > nowUS+schemas.MaxSkewUS {
		s.FromUS = nowUS // its node's clock is ahead, and it is serving now
	}
	_, err := b.control.ExecContext(ctx, `
		INSERT INTO streams (id, kind, node, region, from_us, to_us, watermark_us) VALUES ($1, $2, $3, $4, $5, $6, $5)
		ON CONFLICT (id) DO NOTHING`, s.ID, s.Kind, s.Node, s.Region, s.FromUS, s.ToUS)
	if err != nil {
		return fmt.Errorf("registering stream %s: %w", s.ID, err)
	}
	return nil
}

// Verified says how far the warehouse holds a stream, which is how much of its
// spool may be freed. Of a stream that is not registered it holds nothing.
func (b *Books) Verified(ctx context.Context, stream string) (schemas.Verified, error) {
	var v schemas.Verified
	err := b.control.QueryRowContext(ctx, `SELECT verified_seal, verified_seq FROM streams WHERE id = $1`, stream).Scan(&v.Seal, &v.Seq)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return v, fmt.Errorf("reading stream %s: %w", stream, err)
	}
	return v, nil
}

// Streams lists every registered stream, oldest first.
func (b *Books) Streams(ctx context.Context) ([]StreamState, error) {
	return loadStreams(ctx, b.control, `TRUE`)
}

// Awaited returns the watermarks of the gateways' streams that a proof of the
// present would wait for: those that have not ended, unless their silence is waived.
func (b *Books) Awaited(ctx context.Context) (watermarksUS []int64, err error) {
	watermarksUS, err = sqlrows.Collect(ctx, b.control, func(us *int64) []any { return []any{us} }, `
		SELECT watermark_us FROM streams WHERE NOT ended AND to_us = 0
		AND NOT EXISTS (SELECT 1 FROM waivers WHERE stream = id AND through_seal >= verified_seal)`)
	if err != nil {
		return nil, fmt.Errorf("reading the streams' watermarks: %w", err)
	}
	return watermarksUS, nil
}

func loadStreams(ctx context.Context, db sqlrows.Querier, where string, args ...any) ([]StreamState, error) {
	return sqlrows.Collect(ctx, db, func(s *StreamState) []any {
		return []any{&s.ID, &s.Kind, &s.Node, &s.Region, &s.FromUS, &s.ToUS, &s.Verified.Seal, &s.Verified.Seq, &s.WatermarkUS,
			&s.Ended, &s.Unclean, &s.Torn, &s.Unrecorded, &s.Refused, &s.Unknown, &s.forkedSeal, &s.intact, &s.rewoundFromUS, &s.PendingSeals, &s.Waived}
	}, `SELECT id, kind, node, region, from_us, to_us, verified_seal, verified_seq, watermark_us,
			ended, unclean, torn, unrecorded, refused, unknown, forked_seal, intact, rewound_from_us,
			(SELECT count(*) FROM pending_seals WHERE stream = id AND number > verified_seal),
			EXISTS (SELECT 1 FROM waivers WHERE stream = id)
		FROM streams WHERE `+where+` ORDER BY from_us, id`, args...)
}

// Waiver is an operator's acceptance of whatever a stream lacked at one moment.
// It covers faults up to ThroughSeq, and silence after ThroughSeal. If the
// stream speaks again, what it writes from then on must be proven as usual.
type Waiver struct {
	Stream      string `json:"stream"`
	TimeUS      int64  `json:"time_us"`
	Actor       string `json:"actor"`
	Reason      string `json:"reason"`
	ThroughSeal uint64 `json:"through_seal"`
	ThroughSeq  uint64 `json:"through_seq"`
}

// Waive accepts a stream as it is, so that proofs stop waiting for what it has
// lost and its spool, if it still has one, is freed. audit runs in the same
// transaction.
func (b *Books) Waive(ctx context.Context, stream, actor, reason string, audit func(*sql.Tx, Waiver) error) (Waiver, error) {
	w := Waiver{Stream: stream, TimeUS: b.now().UnixMicro(), Actor: actor, Reason: reason}
	var q bindings
	err := b.ask(ctx, &q, `SELECT max(seq) FROM records WHERE stream = `+q.text(stream), func(row driver.Rows) error {
		return row.Scan(&w.ThroughSeq)
	})
	if err != nil {
		return w, err
	}
	b.settling.Lock()
	defer b.settling.Unlock()
	err = sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
		registered, err := loadStreams(ctx, tx, `id = $1`, stream)
		if err != nil {
			return err
		}
		pending, err := loadSeals(ctx, tx, `stream = $1`, stream)
		if err != nil {
			return err
		}
		seals := pending[stream]
		if len(registered) == 0 && len(seals) == 0 && w.ThroughSeq == 0 {
			return fmt.Errorf("%w: %.80q; `tollbook streams list` shows them", ErrUnknownStream, stream)
		}
		for _, seal := range seals {
			w.ThroughSeq = max(w.ThroughSeq, seal.ToSeq)
		}
		if len(registered) == 1 {
			s := &registered[0]
			if err := b.accept(ctx, tx, s, seals); err != nil {
				return err
			}
			w.ThroughSeal, w.ThroughSeq = s.Verified.Seal, max(w.ThroughSeq, s.Verified.Seq)
		}
		_, err = tx.ExecContext(ctx, `INSERT INTO waivers (stream, time_us, actor, reason, through_seal, through_seq) VALUES ($1, $2, $3, $4, $5, $6)`,
			w.Stream, w.TimeUS, w.Actor, w.Reason, w.ThroughSeal, w.ThroughSeq)
		if err != nil {
			return err
		}
		return audit(tx, w)
	})
	return w, err
}
