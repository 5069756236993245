package proof

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// daysPerStatement bounds the memory of one rollup statement.
	daysPerStatement = 32
	// quietFor is how long an ended quarter hour must go unchanged before it is
	// rolled up unasked. Until then, queries read its raw records.
	quietFor = 10 * time.Second
)

// Roller keeps each quarter hour's rollup equal to the sum of its records.
type Roller struct {
	*stores
	mu sync.Mutex // keeps two callers from computing the same quarter hours at once
}

// Round rolls up what has gone quiet. Where it then counts more records than
// were sealed it looks closer, so that a conflict is set aside without waiting
// for someone to ask for a proof.
func (ro *Roller) Round(ctx context.Context) error {
	quietSince := ro.now().Add(-quietFor).UnixMicro()
	rolled, err := ro.roll(ctx, books.Range{FromUS: 0, ToUS: schemas.QuarterOf(quietSince)}, func(q books.Quarter) bool { return q.ChangedUS < quietSince })
	if err != nil || len(rolled) == 0 {
		return err
	}
	span := books.Range{FromUS: rolled[0].StartUS, ToUS: rolled[len(rolled)-1].StartUS + schemas.QuarterUS}
	m, err := ro.loadManifest(ctx, span, span)
	if err != nil {
		return err
	}
	quarters, err := quartersIn(ctx, ro.control, span)
	if err != nil {
		return err
	}
	totals, err := ro.warehouse.Rollups.Totals(ctx, quarters)
	if err != nil {
		return err
	}
	sealed := map[int64]uint64{}
	for key, c := range m.cells {
		sealed[key.quarterUS] += c.Count
	}
	var over []int64
	for _, q := range rolled {
		if totals[q.StartUS].Count > sealed[q.StartUS] {
			over = append(over, q.StartUS)
		}
	}
	_, _, err = examiner{ro.stores, m}.examine(ctx, over)
	return err
}

// roll gives a new generation to each stale quarter hour in r that is ready,
// and returns those.
func (ro *Roller) roll(ctx context.Context, r books.Range, ready func(books.Quarter) bool) ([]books.Quarter, error) {
	ro.mu.Lock()
	defer ro.mu.Unlock()
	stale, err := loadQuarters(ctx, ro.control, `changes > rolled_changes AND quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS)
	if err != nil {
		return nil, err
	}
	stale = slices.DeleteFunc(stale, func(q books.Quarter) bool { return !ready(q) })
	for _, run := range byDays(stale, func(q books.Quarter) int64 { return q.StartUS }) {
		if err := ro.writeGeneration(ctx, run); err != nil {
			return nil, fmt.Errorf("rolling up from %s: %w", formatUS(run[0].StartUS), err)
		}
	}
	return stale, nil
}

// writeGeneration recomputes quarters from their records. The generation counts
// only once the control store names it, so a half-written one is never read,
// and a change that was marked after quarters was read leaves them stale.
func (ro *Roller) writeGeneration(ctx context.Context, quarters []books.Quarter) error {
	// Generation numbers follow the clock. A control store that was restored from a backup
	// would otherwise give out one that the warehouse has, and double its rows.
	const next = `UPDATE generations SET latest = CASE WHEN latest < $1 THEN $1 ELSE latest + 1 END RETURNING latest`
	var generation uint64
	if err := ro.control.QueryRowContext(ctx, next, ro.now().UnixMilli()).Scan(&generation); err != nil {
		return err
	}
	if err := ro.warehouse.Rollups.Write(ctx, generation, quarters); err != nil {
		return err
	}
	return sqlrows.Transact(ctx, ro.control, nil, func(tx *sql.Tx) error {
		for _, quarter := range quarters {
			_, err := tx.ExecContext(ctx, `UPDATE quarters SET generation = $2, rolled_changes = $3 WHERE quarter_us = $1 AND rolled_changes < $3`,
				quarter.StartUS, generation, quarter.Changes)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// checkDays makes stale each quarter hour of r's days whose rollup is no longer the sum of
// its records. It rereads only the days whose parts have changed since their last check,
// and returns the digests of the parts that it saw.
func (ro *Roller) checkDays(ctx context.Context, r books.Range) (map[int64]string, error) {
	parts, err := ro.warehouse.Records.Digests(ctx, r)
	if err != nil {
		return nil, err
	}
	days, err := daysIn(ctx, ro.control, r)
	if err != nil {
		return nil, err
	}
	all := slices.Concat(slices.Collect(maps.Keys(parts)), slices.Collect(maps.Keys(days)))
	slices.Sort(all)
	changed := slices.DeleteFunc(slices.Compact(all), func(start int64) bool {
		return days[start].frozenProof != "" || days[start].checkedParts == parts[start]
	})
	for _, run := range byDays(changed, func(start int64) int64 { return start }) {
		differing, err := ro.differingQuarters(ctx, run)
		if err != nil {
			return nil, err
		}
		err = sqlrows.Transact(ctx, ro.control, nil, func(tx *sql.Tx) error {
			for _, start := range run {
				_, err := tx.ExecContext(ctx, `
					INSERT INTO days (day_us, audited_parts) VALUES ($1, $2) ON CONFLICT (day_us) DO UPDATE SET audited_parts = $2`, start, parts[start])
				if err != nil {
					return err
				}
			}
			_, err := ro.markChanged(ctx, tx, differing)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return parts, nil
}

// differingQuarters lists the quarter hours of these days whose records do not
// add up to their rollups. Stale ones are left out: they will be reread anyway.
func (ro *Roller) differingQuarters(ctx context.Context, daysUS []int64) ([]int64, error) {
	known, err := quartersIn(ctx, ro.control, books.Range{FromUS: daysUS[0], ToUS: daysUS[len(daysUS)-1] + books.DayUS})
	if err != nil {
		return nil, err
	}
	stale := map[int64]bool{}
	current := slices.DeleteFunc(known, func(q books.Quarter) bool {
		stale[q.StartUS] = q.Stale()
		return q.Stale() || !slices.Contains(daysUS, books.DayOf(q.StartUS))
	})
	var reread []int64
	for _, day := range daysUS {
		for start := day; start < day+books.DayUS; start += schemas.QuarterUS {
			if !stale[start] {
				reread = append(reread, start)
			}
		}
	}
	raw, err := ro.warehouse.Records.Totals(ctx, reread)
	if err != nil {
		return nil, err
	}
	rolled, err := ro.warehouse.Rollups.Totals(ctx, current)
	return slices.DeleteFunc(reread, func(start int64) bool { return raw[start] == rolled[start] }), err
}

// byDays cuts a list in time order into runs that touch at most daysPerStatement days.
func byDays[T any](sorted []T, timeUS func(T) int64) (runs [][]T) {
	start, days := 0, 0
	for i, item := range sorted {
		if i > 0 && books.DayOf(timeUS(item)) == books.DayOf(timeUS(sorted[i-1])) {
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
