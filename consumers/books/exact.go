package books

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// A tenant's rollups keep its dimensions, unless a quarter hour has too many values of them. That quarter hour's rows
// are then folded: they keep their sums and lose the values. A query of dimensions reads their records instead.

// maxCombinations is about how many combinations of values a tenant's quarter hour may have on a shard, and not be folded.
const maxCombinations = 1000

// foldedIn is the condition that a record has dimensions, and its tenant too many values of them in its quarter hour.
func foldedIn(quarters string) string {
	return `notEmpty(dimension_names) AND (quarter, tenant) IN (SELECT quarter, tenant FROM records WHERE ` + quarters + ` AND notEmpty(dimension_names)
		GROUP BY quarter, tenant HAVING uniqCombined(12)(cityHash64(dimension_values)) > ` + strconv.Itoa(maxCombinations) + `)`
}

// behindFolded is the condition that a record is summed in a folded row of these generations.
func (q *query) behindFolded(r Range, quarters []Quarter, conditions string) string {
	return `notEmpty(dimension_names) AND (quarter, tenant) IN (SELECT quarter, tenant FROM ` + q.rollupsOf(r, quarters) + ` AND folded` + conditions + `)`
}

// dimension is a row's value of a dimension, or the empty text if it has none.
func (q *query) dimension(name string) string {
	return `dimension_values[indexOf(dimension_names, ` + q.text(name) + `)]`
}

// exactColumns are the same in records, kept_records and rollups.
const exactColumns = `quarter, ` + rollupKey + `, meter_names, unread_meters, dimension_values, units, bytes`

// exactRows says which rows [query.exact] reads.
type exactRows struct {
	Range
	// rolled are read from their rollups, and raw from their records.
	rolled []Quarter
	raw    []int64
	// conditions are for every row, ofRecords for single records, and ofRaw for those of raw. Each is empty or starts with " AND ".
	conditions, ofRecords, ofRaw string
	// tenants is the part of conditions that names tenants.
	tenants string
	// foldedOf, unless empty, is a further condition on the tenants whose dimensions are needed. The others' rows may be folded.
	foldedOf string
	// cuts are read from their records, as the quarter hours that an exclusion splits are.
	cuts    splits
	rulings Rulings
	// onlyBilled leaves out the rows that are not billable under the rulings.
	onlyBilled bool
}

// exact is a subquery, for use within [onShards], of rows in the shape of rollups that have all their dimensions.
// Its column billable is as the rulings have it, and it also has those of [rowTerms.columns].
func (q *query) exact(ctx context.Context, rows exactRows) (string, error) {
	span := rows.Quarters()
	frozen, err := q.catalog.FrozenDays(ctx, span)
	if err != nil {
		return "", err
	}
	if rows.onlyBilled && rows.rulings.Statuses.none() {
		rows.conditions += ` AND billable`
	}
	split, whole := splitsOf(rows.rulings.Exclusions), ""
	for startUS, tenants := range rows.cuts {
		split[startUS] = append(split[startUS], tenants...)
	}
	if split = split.within(rows.rolled); len(split) > 0 {
		whole = ` AND NOT ` + q.inSplits(split)
	}
	records := func(from, condition string) string {
		return ` UNION ALL SELECT ` + exactColumns + `, ` + recordAmounts + `, ` + recordAmounts + `, ` + recordLatests + `, toUInt64(1), ` + ofRecord.columns() + `
			FROM ` + from + ` WHERE ` + condition + rows.conditions + rows.ofRecords
	}
	sql := `SELECT ` + exactColumns + `, meter_amounts, meter_maxes, meter_latests, requests, ` + ofRollup.columns() + `
		FROM ` + q.rollupsOf(span, rows.rolled) + ` AND NOT (folded` + rows.foldedOf + `)` + whole + rows.conditions
	behind := func(from string, quarters []Quarter) {
		if len(quarters) > 0 {
			sql += records(from, q.behindFolded(span, quarters, rows.tenants+rows.foldedOf)+whole)
		}
		if some := split.within(quarters); len(some) > 0 {
			sql += records(from, q.inSplits(some))
		}
	}
	kept, current := splitFrozen(rows.rolled, frozen)
	behind(`distinct_records`, current)
	behind(`kept_records FINAL`, kept)
	if len(rows.raw) > 0 {
		sql += records(`distinct_records`, q.inQuarters(rows.raw)+` AND `+q.endedIn(rows.Range)+rows.ofRaw)
	}
	if rows.rulings.none() {
		return sql, nil
	}
	if sql = `SELECT * REPLACE (` + q.billed(&rows.rulings, ofRuled) + ` AS billable) FROM (` + sql + `)`; rows.onlyBilled {
		sql = `SELECT * FROM (` + sql + `) WHERE billable`
	}
	return sql, nil
}

// splitFrozen divides quarter hours into those of some days, which are in order, and the others.
func splitFrozen(quarters []Quarter, days []time.Time) (frozen, others []Quarter) {
	for _, quarter := range quarters {
		if _, found := slices.BinarySearchFunc(days, time.UnixMicro(DayOf(quarter.StartUS)), time.Time.Compare); found {
			frozen = append(frozen, quarter)
		} else {
			others = append(others, quarter)
		}
	}
	return frozen, others
}

// KeepFolded copies the records behind a pin's folded rollups to a table that retention does not drop.
// It leaves out their request and event ids. Running it twice changes no total.
func (r *Records) KeepFolded(ctx context.Context, pin *Pin) error {
	return r.keep(ctx, func(q *query) string { return q.behindFolded(pin.Range, pin.quarters(), "") + ` AND ` + q.pinned(pin) })
}

// KeepSplit is like [Records.KeepFolded], for a tenant's quarter hours within a range in which one of its exclusions begins or ends.
func (r *Records) KeepSplit(ctx context.Context, within Range, exclusions []Exclusion) error {
	split := splitsOf(exclusions)
	if maps.DeleteFunc(split, func(startUS int64, _ []string) bool { return !within.Overlaps(WholeQuarter(startUS)) }); len(split) == 0 {
		return nil
	}
	return r.keep(ctx, func(q *query) string { return q.inSplits(split) })
}

func (r *Records) keep(ctx context.Context, condition func(*query) string) error {
	const columns = exactColumns + `, stream, seq, time_us, recorded_us, meter_values, meter_fractions`
	return r.db.execOnEachShard(ctx, func(shard database) error {
		q := shard.newQuery()
		return q.exec(ctx, `INSERT INTO kept_records (`+columns+`) SELECT `+columns+` FROM distinct_records WHERE `+condition(q))
	})
}

// Outdated lists the quarter hours whose rollups an earlier release wrote without the greatest and latest of each meter.
func (r *Rollups) Outdated(ctx context.Context, quarters []Quarter) ([]int64, error) {
	if len(quarters) == 0 {
		return nil, nil
	}
	q := r.db.newQuery()
	span := Range{quarters[0].StartUS, quarters[len(quarters)-1].StartUS + schemas.QuarterUS}
	return collect(ctx, q, `SELECT DISTINCT `+quarterUS+` FROM `+q.rollupsOf(span, quarters)+` AND length(meter_maxes) != length(meter_names)`,
		func(us *int64) []any { return []any{us} })
}
