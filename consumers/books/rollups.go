package books

import (
	"context"
	"maps"
	"math"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Quarter is the state of one quarter hour's rollup, as the [Catalog] has it.
type Quarter struct {
	StartUS int64
	// Changes counts the times that its records may have changed. The last was at ChangedUS.
	Changes   uint64
	ChangedUS int64
	// Generation is the number of its current rollup, which takes in the first RolledChanges of the changes.
	Generation, RolledChanges uint64
}

// Stale reports whether records may have arrived since the current generation.
func (q Quarter) Stale() bool { return q.Changes > q.RolledChanges }

func starts(quarters []Quarter) []int64 {
	startsUS := make([]int64, len(quarters))
	for i, q := range quarters {
		startsUS[i] = q.StartUS
	}
	return startsUS
}

// rollupKey lists the columns by which a quarter hour's records are grouped.
const rollupKey = requestKey + `, kind, event_type, copy, awaits_outcome, dimension_names`

// requestKey is the part of rollupKey in which plain records differ.
const requestKey = `tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, billable`

// tenantKey is the part of rollupKey that the rollups' projection by_tenant keeps.
const tenantKey = `tenant, verdict, billable, kind, copy, awaits_outcome`

// rollupsOf follows FROM, and picks the rows of these quarters' generations within r. More conditions may follow it.
func (q *query) rollupsOf(r Range, quarters []Quarter) string {
	return `rollups WHERE ` + q.during(r) + ` AND (quarter, generation) IN ` + q.generationsOf(quarters)
}

// tenantRollups selects one tenant's rollups, summed by quarter hour and tenantKey. ClickHouse reads them
// from the projection by_tenant, which it does only while these sums are written just as the projection's are.
func (q *query) tenantRollups(r Range, quarters []Quarter, conditions string) string {
	const groups = `quarter, ` + tenantKey + `, meter_names, unread_meters`
	// The tenant already narrows the read. identity spares ClickHouse from searching its index for each generation too.
	return `SELECT ` + groups + `, sum(units) AS units, sum(bytes) AS bytes, sumForEach(meter_amounts) AS meter_amounts, sum(requests) AS requests
		FROM rollups WHERE ` + q.during(r) + ` AND identity((quarter, generation)) IN ` + q.generationsOf(quarters) + conditions + ` GROUP BY ` + groups
}

// generationsOf is a set of pairs of a quarter hour and its current generation, to follow IN.
func (q *query) generationsOf(quarters []Quarter) string {
	list, add := q.table("start UInt32", "number UInt64")
	for _, quarter := range quarters {
		add(uint32(quarter.StartUS/1e6), quarter.Generation)
	}
	return `(SELECT toDateTime(start, 'UTC'), number FROM ` + list + `)`
}

// Rollups writes and sums generations of rollups. A generation is written once and never changed.
type Rollups struct{ db database }

// Write computes a new generation of quarter hours, on each shard from its own records.
// Nothing reads it until the [Catalog] names it, which must wait until Write has succeeded.
// After a failure some rows may be stored, so the next attempt needs a new generation.
//
// It leaves out the records of a stream in lastSeqs that are past its seq there.
func (r *Rollups) Write(ctx context.Context, generation uint64, quarters []Quarter, lastSeqs map[string]uint64) error {
	return r.db.execOnEachShard(ctx, func(shard database) error { return shard.writeRollups(ctx, generation, starts(quarters), lastSeqs) })
}

// recordsPerStatement is the most records that one statement rolls up, unless a single quarter hour has more.
// ClickHouse's memory grows with a statement's groups, even once it spills them to disk.
const recordsPerStatement = 1_000_000

// plainRecord is the condition that a record is a request with nothing metered, as most are.
const plainRecord = `(kind = '' AND NOT awaits_outcome AND empty(meter_names) AND empty(unread_meters) AND empty(dimension_names))`

func (db database) writeRollups(ctx context.Context, generation uint64, startsUS []int64, lastSeqs map[string]uint64) error {
	// Plain records are summed apart, because that takes less work. A record that arrives
	// after this count may be left out, but it also makes its quarter hour stale.
	q, plain, others := db.newQuery(), map[int64]uint64{}, map[int64]uint64{}
	err := q.each(ctx, `SELECT `+quarterUS+`, toBool`+plainRecord+` AS plain, count() FROM records WHERE `+q.inQuarters(startsUS)+` GROUP BY quarter, plain`, func(row driver.Rows) error {
		var startUS int64
		var isPlain bool
		var n uint64
		err := row.Scan(&startUS, &isPlain, &n)
		if isPlain {
			plain[startUS] = n
		} else {
			others[startUS] = n
		}
		return err
	})
	write := func(sizes map[int64]uint64, statement func(quarters, generation string) string) {
		for _, run := range cutBySize(slices.Sorted(maps.Keys(sizes)), sizes, recordsPerStatement) {
			if err != nil {
				return
			}
			q := db.newQuery()
			// A block is held for each part that is being read, and the default is eight times as large.
			q.settings["max_block_size"] = 8192
			err = q.exec(ctx, statement(q.inQuarters(run)+q.upTo(lastSeqs), q.uint(generation)))
		}
	}
	write(plain, rollUpPlain)
	write(others, rollUpMetered)
	return err
}

// upTo is " AND " and the condition that a record of a stream in lastSeqs is not past its seq there. It is empty if there are none.
func (q *query) upTo(lastSeqs map[string]uint64) string {
	if len(lastSeqs) == 0 {
		return ""
	}
	return ` AND seq <= ` + q.seqOfStream(lastSeqs, math.MaxUint64)
}

// cutBySize cuts quarter hours into runs whose sizes add up to at most limit. One that is larger is a run by itself.
func cutBySize(startsUS []int64, sizes map[int64]uint64, limit uint64) (runs [][]int64) {
	var size uint64
	for _, startUS := range startsUS {
		if size += sizes[startUS]; len(runs) == 0 || size > limit {
			runs, size = append(runs, nil), sizes[startUS]
		}
		runs[len(runs)-1] = append(runs[len(runs)-1], startUS)
	}
	return runs
}

func rollUpPlain(quarters, generation string) string {
	return `
		INSERT INTO rollups (quarter, generation, ` + requestKey + `, requests, units, bytes, hash)
		SELECT quarter, ` + generation + `, ` + requestKey + `, count(), sum(units), sum(bytes), sum(hash)
		FROM counted_records WHERE ` + quarters + ` AND ` + plainRecord + `
		GROUP BY quarter, ` + requestKey
}

// rollUpMetered keeps records with different meters in different rows, so that the records that had a meter can be counted.
func rollUpMetered(quarters, generation string) string {
	const groups = rollupKey + `, meter_names, unread_meters`
	return `
		INSERT INTO rollups (quarter, generation, ` + groups + `, folded, dimension_values,
			requests, units, bytes, hash, meter_values, meter_amounts, meter_maxes, meter_latests)
		SELECT quarter, ` + generation + `, ` + groups + `, (` + foldedIn(quarters) + `) AS too_many, if(too_many, [], dimension_values) AS kept_values,
			count(), sum(units), sum(bytes), sum(hash),
			sumForEach(` + recordWholes + `), sumForEach(` + recordAmounts + `), maxForEach(` + recordAmounts + `), maxForEach(` + recordLatests + `)
		FROM counted_records WHERE ` + quarters + ` AND NOT ` + plainRecord + `
		GROUP BY quarter, ` + groups + `, too_many, kept_values`
}

// Totals sums the current generation of each quarter hour, by its start. The quarters must be in order.
func (r *Rollups) Totals(ctx context.Context, quarters []Quarter) (map[int64]schemas.Totals, error) {
	if len(quarters) == 0 {
		return nil, nil
	}
	q := r.db.newQuery()
	span := Range{quarters[0].StartUS, quarters[len(quarters)-1].StartUS + schemas.QuarterUS}
	return q.totalsByQuarter(ctx, `sum(requests)`, q.rollupsOf(span, quarters))
}

func (q *query) totalsByQuarter(ctx context.Context, count, from string) (map[int64]schemas.Totals, error) {
	totals := map[int64]schemas.Totals{}
	return totals, q.each(ctx, `SELECT `+quarterUS+`, `+count+`, sum(units), sum(bytes), sum(hash) FROM `+from+` GROUP BY quarter`, func(row driver.Rows) error {
		var startUS int64
		var t schemas.Totals
		err := row.Scan(&startUS, &t.Count, &t.Units, &t.Bytes, &t.Hash)
		totals[startUS] = t
		return err
	})
}
