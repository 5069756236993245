package consumers

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// One round verifies at most this many of a stream's seals, and stops adding
// seals once it has this many of its records.
const (
	sealsPerRound   = 256
	recordsPerRound = 1_000_000
)

// attempt remembers since when a stream has been waiting at one seal.
type attempt struct {
	seal        uint64
	first, last time.Time
}

// due spaces out checks of a stream that stays stuck, since each reads the warehouse.
func (a attempt) due(now time.Time) bool {
	return now.Sub(a.last) >= min(a.last.Sub(a.first)/8, 5*time.Second)
}

// settle verifies the pending seals whose records have all arrived, and reports
// whether any stream moved.
func (b *Books) settle(ctx context.Context) (bool, error) {
	b.paused.RLock()
	defer b.paused.RUnlock()
	b.settling.Lock()
	defer b.settling.Unlock()

	streams, err := loadStreams(ctx, b.control, `NOT ended AND EXISTS (SELECT 1 FROM pending_seals WHERE stream = id AND number = verified_seal + 1)`)
	if err != nil || len(streams) == 0 {
		return false, err
	}
	pending, err := loadSeals(ctx, b.control, `number <= verified_seal + $1`, sealsPerRound)
	if err != nil {
		return false, err
	}
	now, next := b.now(), map[string][]*schemas.Seal{}
	for _, s := range streams {
		if a := b.stuck[s.ID]; a.seal != s.Verified.Seal+1 || a.due(now) {
			next[s.ID] = slices.DeleteFunc(unbroken(s.Verified, pending[s.ID]), func(seal *schemas.Seal) bool {
				return seal.FromSeq > s.Verified.Seq+recordsPerRound
			})
		}
	}
	held, err := b.heldUnderSeals(ctx, next)
	if err != nil {
		return false, err
	}
	moved := false
	for _, s := range streams {
		seals, err := b.whollyHeld(ctx, s.ID, next[s.ID], held, now)
		if err == nil && len(seals) > 0 {
			moved = true
			err = sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error { return b.accept(ctx, tx, &s, seals) })
		}
		if err != nil && !errors.Is(err, errMoved) {
			return moved, fmt.Errorf("verifying stream %s: %w", s.ID, err)
		}
	}
	return moved, nil
}

// whollyHeld returns the leading seals that the warehouse matches.
func (b *Books) whollyHeld(ctx context.Context, stream string, seals []*schemas.Seal, held map[sealKey]holding, now time.Time) ([]*schemas.Seal, error) {
	for i, seal := range seals {
		var want holding
		for _, q := range seal.Quarters {
			want.count += q.Count
			want.fingerprints += uint32(q.Hash)
		}
		got := held[sealKey{stream, seal.Number}]
		if got == want {
			delete(b.stuck, stream)
			continue
		}
		a := b.stuck[stream]
		if a.seal != seal.Number {
			a = attempt{seal: seal.Number, first: now}
		}
		a.last = now
		b.stuck[stream] = a
		if got.count > want.count {
			_, err := b.setAsideConflicts(ctx, stream, seal.SeqRange)
			return seals[:i], err
		}
		return seals[:i], nil
	}
	return seals, nil
}

type sealKey struct {
	stream string
	number uint64
}

// holding is what the warehouse has under one seal. The low half of a sum of
// hashes is the sum of their low halves, so this check reads only key columns.
type holding struct {
	count        uint64
	fingerprints uint32
}

func (b *Books) heldUnderSeals(ctx context.Context, seals map[string][]*schemas.Seal) (map[sealKey]holding, error) {
	var spans [][]any
	firstSeqs, quarters := map[string]uint64{}, map[int64]bool{}
	lowest, highest := uint64(math.MaxUint64), uint64(0)
	for stream, list := range seals {
		for _, seal := range list {
			if len(seal.Quarters) == 0 {
				continue
			}
			spans = append(spans, []any{stream, seal.Number, seal.FromSeq, seal.ToSeq})
			firstSeqs[stream] = list[0].FromSeq
			lowest, highest = min(lowest, seal.FromSeq), max(highest, seal.ToSeq)
			for _, q := range seal.Quarters {
				quarters[q.QuarterUS] = true
			}
		}
	}
	held := map[sealKey]holding{}
	if len(spans) == 0 {
		return held, nil
	}
	var q bindings
	list := q.table(len(spans), func(i int) []any { return spans[i] }, "stream String", "number UInt64", "from_seq UInt64", "to_seq UInt64")
	// This counts what counted_records would. FINAL would merge each whole quarter
	// hour at every round, where the index on seq leaves this only the new parts.
	// No seal has 2^32 records, so within one the low half of a seq tells them apart.
	err := b.ask(ctx, &q, `
		SELECT s.stream, s.number, length(groupUniqArray(bitShiftLeft(r.seq, 32) + r.fingerprint) AS once), toUInt32(arraySum(once))
		FROM (SELECT toString(stream) AS id, seq, fingerprint FROM records
			WHERE `+q.inQuarters(slices.Collect(maps.Keys(quarters)))+` AND seq BETWEEN `+q.uint(lowest)+` AND `+q.uint(highest)+`
				AND seq >= `+q.ofStream(firstSeqs, math.MaxUint64)+`
				AND (stream, seq, fingerprint) NOT IN (SELECT stream, seq, fingerprint FROM conflicts)) AS r
		ASOF JOIN `+list+` AS s ON r.id = s.stream AND r.seq >= s.from_seq
		WHERE r.seq <= s.to_seq
		GROUP BY s.stream, s.number`, func(row driver.Rows) error {
		var key sealKey
		var h holding
		err := row.Scan(&key.stream, &key.number, &h.count, &h.fingerprints)
		held[key] = h
		return err
	})
	return held, err
}
