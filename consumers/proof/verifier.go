package proof

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// One round verifies at most this many of a stream's seals, and stops adding
// seals once it has this many of its records.
const (
	sealsPerRound   = 256
	recordsPerRound = 1_000_000
)

// Verifier compares pending seals with the warehouse, and moves each stream past those that match.
type Verifier struct {
	*stores
	mu    sync.Mutex
	stuck map[string]attempt // by stream
}

// attempt remembers since when a stream has been waiting at one seal.
type attempt struct {
	seal        uint64
	first, last time.Time
}

// due spaces out checks of a stream that stays stuck, since each reads the warehouse.
func (a attempt) due(now time.Time) bool {
	return now.Sub(a.last) >= min(a.last.Sub(a.first)/8, 5*time.Second)
}

// Round verifies the pending seals whose records have all arrived, and reports
// whether any stream moved.
func (v *Verifier) Round(ctx context.Context) (bool, error) {
	v.backup.RLock()
	defer v.backup.RUnlock()
	v.mu.Lock()
	defer v.mu.Unlock()

	streams, err := loadStreams(ctx, v.control, `NOT ended AND EXISTS (SELECT 1 FROM pending_seals WHERE stream = id AND number = verified_seal + 1)`)
	if err != nil || len(streams) == 0 {
		return false, err
	}
	pending, err := loadSeals(ctx, v.control, `number <= verified_seal + $1`, sealsPerRound)
	if err != nil {
		return false, err
	}
	now, next := v.now(), map[string][]*schemas.Seal{}
	for _, s := range streams {
		if a := v.stuck[s.ID]; a.seal != s.Verified.Seal+1 || a.due(now) {
			next[s.ID] = slices.DeleteFunc(unbroken(s.Verified, pending[s.ID]), func(seal *schemas.Seal) bool {
				return seal.FromSeq > s.Verified.Seq+recordsPerRound
			})
		}
	}
	held, err := v.warehouse.Records.Checksums(ctx, next)
	if err != nil {
		return false, err
	}
	moved := false
	for _, s := range streams {
		seals, err := v.matching(ctx, s.ID, next[s.ID], held, now)
		if err == nil && len(seals) > 0 {
			moved = true
			err = sqlrows.Transact(ctx, v.control, nil, func(tx *sql.Tx) error { return v.accept(ctx, tx, &s, seals) })
		}
		if err != nil && !errors.Is(err, errMoved) {
			return moved, fmt.Errorf("verifying stream %s: %w", s.ID, err)
		}
	}
	return moved, nil
}

// matching returns the leading seals that the warehouse matches, and notes where the stream is stuck.
func (v *Verifier) matching(ctx context.Context, stream string, seals []*schemas.Seal, held map[books.SealID]books.Checksum, now time.Time) ([]*schemas.Seal, error) {
	for i, seal := range seals {
		var want books.Checksum
		for _, q := range seal.Quarters {
			want.Count += q.Count
			want.Fingerprints += uint32(q.Hash)
		}
		got := held[books.SealID{Stream: stream, Number: seal.Number}]
		if got == want {
			delete(v.stuck, stream)
			continue
		}
		a := v.stuck[stream]
		if a.seal != seal.Number {
			a = attempt{seal: seal.Number, first: now}
		}
		a.last = now
		v.stuck[stream] = a
		if got.Count > want.Count {
			_, err := v.setAsideConflicts(ctx, stream, seal.SeqRange)
			return seals[:i], err
		}
		return seals[:i], nil
	}
	return seals, nil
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
func (v *Verifier) Waive(ctx context.Context, stream, actor, reason string, audit func(*sql.Tx, Waiver) error) (Waiver, error) {
	w := Waiver{Stream: stream, TimeUS: v.now().UnixMicro(), Actor: actor, Reason: reason}
	var err error
	w.ThroughSeq, err = v.warehouse.Records.LastSeq(ctx, stream)
	if err != nil {
		return w, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	err = sqlrows.Transact(ctx, v.control, nil, func(tx *sql.Tx) error {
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
			if err := v.accept(ctx, tx, s, seals); err != nil {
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
