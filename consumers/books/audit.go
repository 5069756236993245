package books

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Audit has the reconciler's queries. It checks what billing priced, so it shares none
// of billing's, but for the test of which rows [Rulings] pick: a fault in one of those must not be repeated here.
type Audit struct{ db database }

// newQuery returns a query that spills to disk rather than grow, and returns its rows in blocks of the size given.
func (a *Audit) newQuery(blockRows int) *query {
	q := a.db.newQuery()
	maps.Copy(q.settings, clickhouse.Settings{
		"max_bytes_before_external_sort": 96 << 20, "max_bytes_before_external_group_by": 256 << 20,
		"max_block_size": blockRows, "temporary_files_buffer_size": 128 << 10,
		"max_threads": 2, "do_not_merge_across_partitions_select_final": 1,
	})
	return q
}

// ReadingsQuery asks for a period's usage as it stood at each of several moments. The
// moments are numbered from 1. Each is that of a pin, but for the last, which is the present.
type ReadingsQuery struct {
	Range
	Tenant string // all if empty
	// PinnedMS has the time of each moment but the last.
	PinnedMS []int64
	// Generations has the first and the last moment at which each rollup was current.
	Generations map[GenerationID][2]uint32
	// Reach has, for each stream, the moments at which more of it was pinned.
	Reach map[string][]Reach
	// Cuts has the quarter hours at which a tenant's stretches of time start.
	// OtherCuts are those of the tenants that it leaves out.
	Cuts      map[string][]int64
	OtherCuts []int64
	// Waived lists the streams that have a waiver, and Frozen the days that have only rollups left.
	Waived []string
	Frozen []time.Time
	// Rulings has every exclusion that was in force at some moment. Those leave a reading billable, and are named in it.
	Rulings Rulings
}

// GenerationID names one generation of one quarter hour.
type GenerationID struct {
	QuarterUS int64
	Number    uint64
}

// Reach says that a stream's records up to Seq were pinned at a moment.
type Reach struct {
	Seq    uint64
	Moment uint32
}

// Now returns the number of the last moment.
func (r *ReadingsQuery) Now() uint32 { return uint32(len(r.PinnedMS)) + 1 }

// Reading is what one tenant did on one route, or with one type of event, in one stretch of time, as the
// warehouse held it from the moment First to the moment Last.
type Reading struct {
	Metered
	Records, Denied, Shed, NotBillable uint64
	Awaited, Copies                    uint64 // see [UsageRow]
	Known                              bool   // not all are refusals of an unknown caller
	First, Last                        uint32
	// A reading is of raw records or of rollups. On a frozen day rollups stand for both, and records do where an exclusion needs them.
	Raw, Rolled bool
	// ExcludedBy has the Seq of each exclusion that picks its records.
	ExcludedBy []int64
}

// Readings calls each in the order of tenant, stretch, route and type of event. It makes one pass over the raw records and the rollups.
func (a *Audit) Readings(ctx context.Context, r *ReadingsQuery, each func(Reading) error) error {
	q := a.newQuery(65536)
	return q.each(ctx, r.sql(q), func(row driver.Rows) error {
		var u Reading
		var billable billableColumns
		err := row.Scan(billable.after(&u.Tenant, &u.FromUS, &u.API, &u.Event, &u.Raw, &u.Rolled, &u.First, &u.Last, &u.ExcludedBy,
			&u.Known, &u.Records, &u.Denied, &u.Shed, &u.NotBillable, &u.Awaited, &u.Copies)...)
		if err != nil {
			return err
		}
		u.Billable = billable.value()
		return each(u)
	})
}

func (r *ReadingsQuery) sql(q *query) string {
	var days []int64
	for _, day := range r.Frozen {
		days = append(days, day.UnixMicro()/DayUS)
	}
	isFrozen := `has(` + q.ints("Int64", days) + `, intDiv(toUInt32(quarter), 86400))`
	now := `toUInt32(` + q.int(int64(r.Now())) + `)`
	arrived := `if(p.moment = 0, ` + now + `, p.moment)`
	if len(r.Waived) > 0 {
		// A pin reaches past records that were waived as lost, and these may yet turn up.
		arrived = `if(r.name IN ` + q.names(r.Waived) + `,
			greatest(` + arrived + `, toUInt32(1 + arrayCount(t -> t < received_ms, ` + q.ints("Int64", r.PinnedMS) + `))), ` + arrived + `)`
	}
	reach, generations := r.momentTables(q)
	cuts, otherCuts := r.cutTables(q)
	const columns = `tenant, api, event_type, kind, copy, awaits_outcome, verdict, scope, units, bytes, meter_names, unread_meters`
	ruled := func(row rowTerms) string {
		return `toBool(` + q.billableByStatus(&r.Rulings.Statuses, row) + `) AS billed, ` + q.excludedBy(r.Rulings.Exclusions, row) + ` AS excluded_by, ` + columns
	}
	during := q.during(r.Range) + q.equal("tenant", r.Tenant)
	single := r.readSingly(q, during)
	records := func(from, receivedMS, condition string) string {
		return `SELECT at, billed AS billable, excluded_by, ` + columns + `, amounts, toUInt64(1) AS n, true AS raw, single AS rolled, toUInt32(` + arrived + `) AS first, ` + now + ` AS last
			FROM (SELECT toUInt32(quarter) AS at, toString(stream) AS name, seq, ` + receivedMS + `, ` + recordAmounts + ` AS amounts, toBool(` + single + `) AS single, ` + ruled(ofRecord) + `
				FROM ` + from + ` WHERE ` + during + ` AND ` + condition + `) AS r
			ASOF LEFT JOIN ` + reach + ` AS p ON r.name = p.id AND r.seq <= p.last_seq
			UNION ALL `
	}
	raw := records(`distinct_records`, `received_ms`, `NOT `+isFrozen)
	if len(r.Rulings.Exclusions) > 0 && len(r.Frozen) > 0 {
		raw += records(`kept_records FINAL`, `toInt64(0) AS received_ms`, isFrozen+` AND `+single)
	}
	return `
		SELECT tenant, stretch, api, event_type, raw, rolled, first, last, excluded_by,
			toBool(max(scope != 'auth')), sum(n), sumIf(n, verdict = 'deny'), sumIf(n, verdict = 'shed'),
			sumIf(n, (verdict = 'allow' OR kind != '') AND NOT billable AND NOT awaits_outcome AND copy = ''), sumIf(n, awaits_outcome), sumIf(n, copy != ''),
			sumIf(n, billable AND kind != 'event'), sumIf(units, billable), sumIf(bytes, billable), sumIf(n, billable AND kind = 'event'),
			(sumMapIf(meter_names, amounts, billable) AS meter_sums).1, meter_sums.2,
			(sumMapIf(unread_meters, arrayWithConstant(length(unread_meters), n), billable) AS unread_sums).1, unread_sums.2
		FROM ` + onShards(`SELECT u.*, toInt64(if(c.listed, c.cut, roundDown(at, `+otherCuts+`))) * 1000000 AS stretch FROM (`+raw+`
			SELECT at, billed, excluded_by, `+columns+`, meter_amounts, requests, frozen, true, g.since, g.until
			FROM (SELECT toUInt32(quarter) AS at, toBool(`+isFrozen+`) AS frozen, generation, requests, meter_amounts, `+ruled(ofRollup)+`
				FROM rollups WHERE `+during+` AND NOT `+single+`) AS r
			ALL INNER JOIN `+generations+` AS g ON r.at = g.start AND r.generation = g.number
		) AS u ASOF LEFT JOIN `+cuts+` AS c ON u.tenant = c.name AND u.at >= c.cut`) + `
		GROUP BY tenant, stretch, api, event_type, raw, rolled, first, last, excluded_by ORDER BY tenant, stretch, api, event_type`
}

// readSingly is the condition that only a row's single records can say which of them are excluded.
func (r *ReadingsQuery) readSingly(q *query, during string) string {
	if len(r.Rulings.Exclusions) == 0 {
		return `false`
	}
	return `(` + q.inSplits(splitsOf(r.Rulings.Exclusions)) + ` OR notEmpty(dimension_names) AND (quarter, tenant) IN (
		SELECT quarter, tenant FROM rollups WHERE ` + during + ` AND folded` + q.byDimension(r.Rulings.Exclusions) + `))`
}

func (r *ReadingsQuery) momentTables(q *query) (reach, generations string) {
	reach, add := q.table("id String", "last_seq UInt64", "moment UInt32")
	for stream, steps := range r.Reach {
		for _, step := range steps {
			add(stream, step.Seq, step.Moment)
		}
	}
	generations, add = q.table("start UInt32", "number UInt64", "since UInt32", "until UInt32")
	for g, moments := range r.Generations {
		add(uint32(g.QuarterUS/1e6), g.Number, moments[0], moments[1])
	}
	return reach, generations
}

// cutTables returns a table of the cuts of the tenants that have their own, and an array of the others'. Both are in seconds.
func (r *ReadingsQuery) cutTables(q *query) (own, others string) {
	seconds := func(cutsUS []int64) []int64 {
		all := []int64{0}
		for _, cutUS := range cutsUS {
			all = append(all, cutUS/1e6)
		}
		slices.Sort(all)
		return slices.Compact(all)
	}
	usual := seconds(r.OtherCuts)
	own, add := q.table("name String", "cut UInt32", "listed Bool")
	for tenant, cutsUS := range r.Cuts {
		if cuts := seconds(cutsUS); !slices.Equal(cuts, usual) {
			for _, cut := range cuts {
				add(tenant, uint32(cut), true)
			}
		}
	}
	return own, q.ints("Int64", usual)
}

// MissingOutcomes counts the requests in r that awaited an outcome and have none, of one tenant or, if that is empty, of all.
// An outcome may come after r has ended, and the raw records say which request it is for. Frozen days are taken as a whole.
func (a *Audit) MissingOutcomes(ctx context.Context, r Range, tenant string) (uint64, error) {
	quarters, err := a.db.catalog.Quarters(ctx, r.Quarters())
	if err != nil {
		return 0, err
	}
	days, err := a.db.catalog.FrozenDays(ctx, r)
	if err != nil {
		return 0, err
	}
	frozen, others := splitFrozen(quarters, days)
	q := a.newQuery(65536)
	ofEither := ` AND (awaits_outcome OR kind = 'amendment')` + q.equal("tenant", tenant)
	var awaited, came uint64
	err = q.one(ctx, `SELECT sumIf(n, awaits_outcome), sumIf(n, NOT awaits_outcome) FROM `+onShards(`
		SELECT awaits_outcome, requests AS n FROM `+q.rollupsOf(r, frozen)+ofEither+`
		UNION ALL SELECT awaits_outcome, 1 FROM distinct_records WHERE `+q.during(Range{r.FromUS, min(r.ToUS+DayUS, schemas.MaxTimeUS)})+ofEither+`
			AND toDateTime(intDiv(if(awaits_outcome, time_us, `+decidedUS+`), 900000000) * 900, 'UTC') IN `+q.quarterList(starts(others))), &awaited, &came)
	return awaited - min(awaited, came), err
}
