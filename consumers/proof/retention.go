package proof

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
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

// Retention drops raw records that are no longer needed.
type Retention struct {
	// Exclusions, if set, lists all that were ever made of usage in a range. The records that they need outlast their day. Set it before any use.
	Exclusions func(context.Context, books.Range) ([]books.Exclusion, error)

	*stores
	prover *Prover
}

// Retire freezes each past UTC day that is due and is proven complete, then
// drops its raw records. The day's rollups and proof stay for good, and records
// that come for it later are quarantined. It returns the days that it froze.
//
// The caller vouches that every billing period that touches a due day is closed.
func (rt *Retention) Retire(ctx context.Context, due func(day books.Range) bool) (frozen []time.Time, err error) {
	past := books.Range{FromUS: 0, ToUS: books.DayOf(rt.now().UnixMicro())}
	if err := rt.compactChanges(ctx); err != nil {
		return nil, err
	}
	days, err := daysIn(ctx, rt.control, past)
	if err != nil {
		return nil, err
	}
	parts, err := rt.warehouse.Records.Digests(ctx, past)
	if err != nil {
		return nil, err
	}
	for _, start := range slices.Sorted(maps.Keys(days)) {
		date := time.UnixMicro(start).UTC()
		if days[start].frozenProof == "" {
			if !due(books.WholeDay(start)) {
				continue
			}
			done, err := rt.freeze(ctx, start)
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
		if err := rt.dropRecords(ctx, date); err != nil {
			return frozen, fmt.Errorf("dropping the records of %s: %w", date.Format(time.DateOnly), err)
		}
	}
	return frozen, nil
}

// dropRecords waits for any backup to end, because its copy of the control store may not have the day as frozen.
func (rt *Retention) dropRecords(ctx context.Context, day time.Time) error {
	rt.backup.RLock()
	defer rt.backup.RUnlock()
	return rt.warehouse.Records.DropDay(ctx, day)
}

// keep sets aside the records of a day that its rollups cannot stand for.
func (rt *Retention) keep(ctx context.Context, day *books.Pin) error {
	if err := rt.warehouse.Records.KeepFolded(ctx, day); err != nil || rt.Exclusions == nil {
		return err
	}
	exclusions, err := rt.Exclusions(ctx, day.Range)
	if err != nil {
		return err
	}
	return rt.warehouse.Records.KeepSplit(ctx, day.Range, exclusions)
}

func (rt *Retention) freeze(ctx context.Context, dayStartUS int64) (bool, error) {
	p, err := rt.prover.Prove(ctx, books.WholeDay(dayStartUS), 0)
	if err != nil || !p.Complete {
		return false, err
	}
	if err := rt.keep(ctx, PinOf(p)); err != nil {
		return false, err
	}
	// Only the raw records show these gaps, so they are kept here. The control store has the others.
	waived := slices.DeleteFunc(p.Waived, func(g Gap) bool {
		return !slices.Contains([]Cause{Missing, Altered, Unsealed, Unregistered}, g.Cause)
	})
	proof, err := json.Marshal(frozenProof{frozenProofVersion, p.totals, waived})
	if err != nil {
		return false, err
	}
	err = sqlrows.Transact(ctx, rt.control, nil, func(tx *sql.Tx) error {
		// Writers share this lock, so a consumer either has marked its insert by now or will find the day frozen.
		if err := rt.lock(ctx, tx, dayLock, dayKey(dayStartUS)); err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, `UPDATE days SET frozen_proof = $2, frozen_safely = TRUE WHERE day_us = $1`, dayStartUS, string(proof)); err != nil {
			return err
		}
		now, err := quartersIn(ctx, tx, books.WholeDay(dayStartUS))
		if err == nil && (!slices.Equal(now, p.quarters) || slices.ContainsFunc(now, books.Quarter.Stale)) {
			return errDayChanged
		}
		return err
	})
	if errors.Is(err, errDayChanged) {
		return false, nil
	}
	return err == nil, err
}

// checkFrozen compares the rollups of frozen days with the proofs that were
// kept, and counts their records into p.
func (m *manifest) checkFrozen(p *Proof) (gaps []Gap, err error) {
	for _, d := range m.days {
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
		for start := max(d.startUS, p.FromUS); start < min(d.startUS+books.DayUS, p.ToUS); start += schemas.QuarterUS {
			p.Records += p.totals[start].Count
			if p.totals[start] != kept.Totals[start] {
				gaps = append(gaps, Gap{Cause: BadRollup, Detail: "the rollups of " + date + " have changed since the day was frozen; restore them from a backup"})
			}
		}
	}
	return gaps, nil
}
