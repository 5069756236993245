package consumers

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// frozenProof is what stays of a day's proof once its raw records are dropped.
type frozenProof struct {
	V      int                      `json:"v"`
	Totals map[int64]schemas.Totals `json:"totals"` // by quarter hour
	Waived []Gap                    `json:"waived"`
}

const frozenProofVersion = 1

var errDayChanged = errors.New("records arrived after the proof")

// Retire freezes each past UTC day that is due and is proven complete, then
// drops its raw records. The day's rollups and proof stay for good, and records
// that come for it later are quarantined. It returns the days that it froze.
//
// The caller vouches that every billing period that touches a due day is closed.
func (b *Books) Retire(ctx context.Context, due func(day Range) bool) (frozen []time.Time, err error) {
	past := Range{0, dayOf(b.now().UnixMicro())}
	days, err := daysIn(ctx, b.control, past)
	if err != nil {
		return nil, err
	}
	parts, err := b.rawParts(ctx, past)
	if err != nil {
		return nil, err
	}
	for _, start := range slices.Sorted(maps.Keys(days)) {
		date := time.UnixMicro(start).UTC()
		if days[start].frozenProof == "" {
			if !due(wholeDay(start)) {
				continue
			}
			done, err := b.freeze(ctx, start)
			if err != nil {
				return frozen, fmt.Errorf("freezing %s: %w", date.Format(time.DateOnly), err)
			}
			if !done {
				continue
			}
			frozen = append(frozen, date)
		} else if parts[start] == "" {
			continue
		}
		if err := b.dropRecords(ctx, date); err != nil {
			return frozen, fmt.Errorf("dropping the records of %s: %w", date.Format(time.DateOnly), err)
		}
	}
	return frozen, nil
}

// dropRecords waits out a backup, whose copy of the control store may not have the day as frozen.
func (b *Books) dropRecords(ctx context.Context, day time.Time) error {
	b.paused.RLock()
	defer b.paused.RUnlock()
	// By default a server refuses to drop a partition of over 50 GB.
	return b.warehouse.Exec(ctx, `ALTER TABLE records DROP PARTITION ID ? SETTINGS max_partition_size_to_drop = 0`, day.Format("20060102"))
}

func (b *Books) freeze(ctx context.Context, dayStartUS int64) (bool, error) {
	p, err := b.Prove(ctx, wholeDay(dayStartUS), 0)
	if err != nil || !p.Complete {
		return false, err
	}
	// The control store keeps the gaps that seals declare; these need the records.
	waived := slices.DeleteFunc(p.Waived, func(g Gap) bool {
		return !slices.Contains([]Cause{Missing, Altered, Unsealed, Unregistered}, g.Cause)
	})
	proof, err := json.Marshal(frozenProof{frozenProofVersion, p.totals, waived})
	if err != nil {
		return false, err
	}
	err = sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
		// This takes the lock that markChanged takes, so a consumer either has
		// marked its insert by now or will find the day frozen.
		if _, err := tx.ExecContext(ctx, `UPDATE days SET frozen_proof = $2 WHERE day_us = $1`, dayStartUS, string(proof)); err != nil {
			return err
		}
		now, err := quartersIn(ctx, tx, wholeDay(dayStartUS))
		if err == nil && (!slices.Equal(now, p.quarters) || slices.ContainsFunc(now, quarter.stale)) {
			return errDayChanged
		}
		return err
	})
	if errors.Is(err, errDayChanged) {
		return false, nil
	}
	return err == nil, err
}

// FrozenDays lists the frozen UTC days that r touches.
func (b *Books) FrozenDays(ctx context.Context, r Range) ([]time.Time, error) {
	days, err := daysIn(ctx, b.control, r)
	var frozen []time.Time
	for _, start := range slices.Sorted(maps.Keys(days)) {
		if days[start].frozenProof != "" {
			frozen = append(frozen, time.UnixMicro(start).UTC())
		}
	}
	return frozen, err
}

// checkFrozen holds the rollups of frozen days against the proofs that were
// kept, and counts their records into p.
func (l *ledger) checkFrozen(p *Proof) (gaps []Gap, err error) {
	for _, d := range l.days {
		if d.frozenProof == "" {
			continue
		}
		date := time.UnixMicro(d.startUS).UTC().Format(time.DateOnly)
		var kept frozenProof
		if err := json.Unmarshal([]byte(d.frozenProof), &kept); err != nil {
			return nil, fmt.Errorf("reading the frozen proof of %s: %w", date, err)
		}
		if kept.V > frozenProofVersion {
			return nil, fmt.Errorf("the frozen proof of %s has version %d, newer than this binary's; upgrade tollbook", date, kept.V)
		}
		gaps = append(gaps, kept.Waived...)
		for start := max(d.startUS, p.FromUS); start < min(d.startUS+dayUS, p.ToUS); start += schemas.QuarterUS {
			p.Records += p.totals[start].Count
			if p.totals[start] != kept.Totals[start] {
				gaps = append(gaps, Gap{Cause: BadRollup, Detail: "the rollups of " + date + " have changed since the day was frozen; restore them from a backup"})
			}
		}
	}
	return gaps, nil
}
