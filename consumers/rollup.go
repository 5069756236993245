package consumers

import (
	"context"
	"database/sql"
	"fmt"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// daysPerStatement keeps a rollup's memory within reason.
const daysPerStatement = 32

// quarter is the state of one quarter hour's rollup.
type quarter struct {
	startUS       int64
	changes       uint64
	changedUS     int64
	rolledChanges uint64
	generation    uint64
}

// stale reports whether records may have arrived since the current generation.
func (q quarter) stale() bool { return q.changes > q.rolledChanges }

func loadQuarters(ctx context.Context, db sqlrows.Querier, where string, args ...any) ([]quarter, error) {
	return sqlrows.Collect(ctx, db, func(q *quarter) []any {
		return []any{&q.startUS, &q.changes, &q.changedUS, &q.rolledChanges, &q.generation}
	}, `SELECT quarter_us, changes, changed_us, rolled_changes, generation FROM quarters WHERE `+where+` ORDER BY quarter_us`, args...)
}

func quartersIn(ctx context.Context, db sqlrows.Querier, r Range) ([]quarter, error) {
	return loadQuarters(ctx, db, `quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS)
}

func starts(quarters []quarter) []int64 {
	startsUS := make([]int64, len(quarters))
	for i, q := range quarters {
		startsUS[i] = q.startUS
	}
	return startsUS
}

// markChanged makes quarter hours stale. It leaves alone those of frozen days,
// and returns these days.
func (b *Books) markChanged(ctx context.Context, tx *sql.Tx, quartersUS []int64) (frozen map[int64]bool, err error) {
	frozen = map[int64]bool{}
	lockedDay := int64(-1)
	// Rows are locked in time order, so that two writers cannot deadlock.
	for _, start := range slices.Compact(slices.Sorted(slices.Values(quartersUS))) {
		day := dayOf(start)
		if day != lockedDay {
			// The idle update locks the day against a freeze until this commits.
			var proof string
			err := tx.QueryRowContext(ctx, `
				INSERT INTO days (day_us) VALUES ($1) ON CONFLICT (day_us) DO UPDATE SET day_us = $1
				RETURNING frozen_proof`, day).Scan(&proof)
			if err != nil {
				return nil, fmt.Errorf("control store: %w", err)
			}
			if lockedDay = day; proof != "" {
				frozen[day] = true
			}
		}
		if frozen[day] {
			continue
		}
		_, err := tx.ExecContext(ctx, `
			INSERT INTO quarters (quarter_us, changes, changed_us) VALUES ($1, 1, $2)
			ON CONFLICT (quarter_us) DO UPDATE SET changes = quarters.changes + 1, changed_us = $2`, start, b.now().UnixMicro())
		if err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
	}
	return frozen, nil
}

func (b *Books) invalidate(ctx context.Context, quartersUS []int64) error {
	if len(quartersUS) == 0 {
		return nil
	}
	return sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
		_, err := b.markChanged(ctx, tx, quartersUS)
		return err
	})
}

// byDays cuts a list in time order into runs that touch at most daysPerStatement days.
func byDays[T any](sorted []T, timeUS func(T) int64) (runs [][]T) {
	start, days := 0, 0
	for i, item := range sorted {
		if i > 0 && dayOf(timeUS(item)) == dayOf(timeUS(sorted[i-1])) {
			continue
		}
		if days++; days > daysPerStatement {
			runs, start, days = append(runs, sorted[start:i]), i, 1
		}
	}
	if start < len(sorted) {
		runs = append(runs, sorted[start:])
	}
	return runs
}

// roll gives a new generation to each stale quarter hour in r that is ready,
// and returns those.
func (b *Books) roll(ctx context.Context, r Range, ready func(quarter) bool) ([]quarter, error) {
	b.rolling.Lock()
	defer b.rolling.Unlock()
	stale, err := loadQuarters(ctx, b.control, `changes > rolled_changes AND quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS)
	if err != nil {
		return nil, err
	}
	stale = slices.DeleteFunc(stale, func(q quarter) bool { return !ready(q) })
	for _, run := range byDays(stale, func(q quarter) int64 { return q.startUS }) {
		if err := b.writeGeneration(ctx, run); err != nil {
			return nil, fmt.Errorf("rolling up from %s: %w", formatUS(run[0].startUS), err)
		}
	}
	return stale, nil
}

// writeGeneration recomputes quarters from their records. The generation counts
// only once the control store names it, so a half-written one is never read,
// and a change that was marked after quarters was read leaves them stale.
func (b *Books) writeGeneration(ctx context.Context, quarters []quarter) error {
	// Numbers keep up with the clock. A control store that was restored from a backup
	// would otherwise give out one that the warehouse has, and double its rows.
	const next = `UPDATE generations SET latest = CASE WHEN latest < $1 THEN $1 ELSE latest + 1 END RETURNING latest`
	var generation uint64
	if err := b.control.QueryRowContext(ctx, next, b.now().UnixMilli()).Scan(&generation); err != nil {
		return err
	}
	var q bindings
	statement := `
		INSERT INTO rollups (quarter, generation, tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, billable,
			requests, units, bytes, hash, meter_names, meter_values)
		SELECT quarter, ` + q.uint(generation) + `, tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, billable,
			count(), sum(units), sum(bytes), sum(hash), sumMap(meter_names, meter_values).1, sumMap(meter_names, meter_values).2
		FROM counted_records WHERE ` + q.inQuarters(starts(quarters)) + `
		GROUP BY quarter, tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, billable`
	if err := b.tell(ctx, &q, statement); err != nil {
		return err
	}
	return sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
		for _, quarter := range quarters {
			_, err := tx.ExecContext(ctx, `UPDATE quarters SET generation = $2, rolled_changes = $3 WHERE quarter_us = $1 AND rolled_changes < $3`,
				quarter.startUS, generation, quarter.changes)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// rolledTotals sums the current generation of each quarter hour.
func (b *Books) rolledTotals(ctx context.Context, quarters []quarter) (map[int64]schemas.Totals, error) {
	if len(quarters) == 0 {
		return nil, nil
	}
	var q bindings
	span := Range{quarters[0].startUS, quarters[len(quarters)-1].startUS + schemas.QuarterUS}
	return b.totalsByQuarter(ctx, &q, `sum(requests)`, `rollups WHERE `+q.during(span)+` AND `+q.inGenerations(quarters))
}

func (b *Books) totalsByQuarter(ctx context.Context, q *bindings, count, from string) (map[int64]schemas.Totals, error) {
	totals := map[int64]schemas.Totals{}
	err := b.ask(ctx, q, `SELECT `+quarterUS+`, `+count+`, sum(units), sum(bytes), sum(hash) FROM `+from+` GROUP BY quarter`,
		func(row driver.Rows) error {
			var start int64
			var t schemas.Totals
			err := row.Scan(&start, &t.Count, &t.Units, &t.Bytes, &t.Hash)
			totals[start] = t
			return err
		})
	return totals, err
}
