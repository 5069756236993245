package consumers

import (
	"context"
	"database/sql"
	"maps"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// day is the stored state of one UTC day, which is one partition of the raw table.
type day struct {
	startUS      int64
	auditedParts string
	frozenProof  string
}

func daysIn(ctx context.Context, db sqlrows.Querier, r Range) (map[int64]day, error) {
	rows, err := sqlrows.Collect(ctx, db, func(d *day) []any { return []any{&d.startUS, &d.auditedParts, &d.frozenProof} },
		`SELECT day_us, audited_parts, frozen_proof FROM days WHERE day_us >= $1 AND day_us < $2`, dayOf(r.FromUS), r.ToUS)
	days := make(map[int64]day, len(rows))
	for _, d := range rows {
		days[d.startUS] = d
	}
	return days, err
}

// rawParts digests the raw table's parts for each day that r touches. ClickHouse
// never edits a part: an insert, merge, mutation, delete or detach changes the
// set of names. So a day whose digest stands has the rows it had.
func (b *Books) rawParts(ctx context.Context, r Range) (map[int64]string, error) {
	digests := map[int64]string{}
	// The patch parts of a lightweight UPDATE have the day at the end of a longer partition id.
	err := b.ask(ctx, &bindings{}, `
		SELECT toInt64(YYYYMMDDToDate(toUInt32(right(partition_id, 8)))) * 86400000000 AS day,
			hex(sum(cityHash64(name, rows, hash_of_all_files)))
		FROM system.parts WHERE database = currentDatabase() AND table = 'records' AND active GROUP BY day`,
		func(row driver.Rows) error {
			var start int64
			var digest string
			err := row.Scan(&start, &digest)
			if wholeDay(start).overlaps(r) {
				digests[start] = digest
			}
			return err
		})
	return digests, err
}

// audit makes sure that the rollups of r's days still stand on their records.
// It rereads only days whose parts have changed since their checkpoint, and
// makes stale each quarter hour that no longer adds up. It returns the digests
// that it saw.
func (b *Books) audit(ctx context.Context, r Range) (map[int64]string, error) {
	parts, err := b.rawParts(ctx, r)
	if err != nil {
		return nil, err
	}
	days, err := daysIn(ctx, b.control, r)
	if err != nil {
		return nil, err
	}
	all := slices.Concat(slices.Collect(maps.Keys(parts)), slices.Collect(maps.Keys(days)))
	slices.Sort(all)
	changed := slices.DeleteFunc(slices.Compact(all), func(start int64) bool {
		return days[start].frozenProof != "" || days[start].auditedParts == parts[start]
	})
	for _, run := range byDays(changed, func(start int64) int64 { return start }) {
		differing, err := b.differingQuarters(ctx, run)
		if err != nil {
			return nil, err
		}
		err = sqlrows.Transact(ctx, b.control, nil, func(tx *sql.Tx) error {
			for _, start := range run {
				_, err := tx.ExecContext(ctx, `
					INSERT INTO days (day_us, audited_parts) VALUES ($1, $2) ON CONFLICT (day_us) DO UPDATE SET audited_parts = $2`, start, parts[start])
				if err != nil {
					return err
				}
			}
			_, err := b.markChanged(ctx, tx, differing)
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
func (b *Books) differingQuarters(ctx context.Context, daysUS []int64) ([]int64, error) {
	known, err := quartersIn(ctx, b.control, Range{daysUS[0], daysUS[len(daysUS)-1] + dayUS})
	if err != nil {
		return nil, err
	}
	stale := map[int64]bool{}
	current := slices.DeleteFunc(known, func(q quarter) bool {
		stale[q.startUS] = q.stale()
		return q.stale() || !slices.Contains(daysUS, dayOf(q.startUS))
	})
	var reread []int64
	for _, day := range daysUS {
		for start := day; start < day+dayUS; start += schemas.QuarterUS {
			if !stale[start] {
				reread = append(reread, start)
			}
		}
	}
	var q bindings
	raw, err := b.totalsByQuarter(ctx, &q, `count()`, `counted_records WHERE `+q.inQuarters(reread))
	if err != nil {
		return nil, err
	}
	rolled, err := b.rolledTotals(ctx, current)
	return slices.DeleteFunc(reread, func(start int64) bool { return raw[start] == rolled[start] }), err
}
