package books

import (
	"context"
	"slices"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// StretchUsage is a part of a [Metered] whose records have the same meters, and one value of each dimension asked for.
type StretchUsage struct {
	Metered
	Values []string
}

// Stretches is [Usage.Metered] for only the tenants in m.Cuts, whose cuts may be at any microsecond. A quarter
// hour with a cut in it is read from its records. If retention has dropped those, it all counts as before the cut.
// Usage that the rulings take out of billing still has its gate meters, since gateways have counted those.
func (s *Usage) Stretches(ctx context.Context, m MeteredQuery, dimensions []string, each func(*StretchUsage)) error {
	d := DetailQuery{MeteredQuery: m, OnlyListed: true}
	for some := range d.tenantRanges() {
		q := s.db.newQuery()
		rows := d.rows(q, some)
		rows.conditions, rows.onlyBilled = ` AND scope != 'auth'`+rows.tenants, false
		if err := rows.pick(ctx, q, m.Pin); err != nil {
			return err
		}
		source, err := q.cutExactly(ctx, m.Cuts, some.listed, rows)
		if err != nil {
			return err
		}
		values := make([]string, len(dimensions))
		for i, name := range dimensions {
			values[i] = q.dimension(name)
		}
		err = q.each(ctx, `
			SELECT tenant, stretch, api, event_type, picked, ruled_out, `+billableSums+`
			FROM `+onShards(`SELECT * REPLACE (toBool(billable OR was_billable) AS billable) FROM (
				SELECT *, `+textArray(values)+` AS picked, toBool(was_billable AND NOT billable) AS ruled_out FROM (`+source+`))`)+`
			GROUP BY tenant, stretch, api, event_type, picked, ruled_out, meter_names`, func(row driver.Rows) error {
			var u StretchUsage
			var ruledOut bool
			var billable billableColumns
			if err := row.Scan(billable.after(&u.Tenant, &u.FromUS, &u.API, &u.Event, &u.Values, &ruledOut)...); err != nil {
				return err
			}
			if u.Billable = billable.value(); ruledOut {
				u.Billable = Billable{Gate: u.Gate}
			}
			each(&u)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// cutExactly is [query.exact] with the column stretch, which is the last of its tenant's cuts before each row.
func (q *query) cutExactly(ctx context.Context, cuts map[string][]int64, tenants []string, rows exactRows) (string, error) {
	frozen, err := q.catalog.FrozenDays(ctx, rows.Quarters())
	if err != nil {
		return "", err
	}
	cutList, addCut := q.table("name String", "cut Int64")
	rows.cuts = splits{}
	for _, tenant := range tenants {
		addCut(tenant, int64(0))
		for _, cutUS := range cuts[tenant] {
			if addCut(tenant, cutUS); !IsFrozen(frozen, cutUS) {
				rows.cuts.add(tenant, cutUS)
			}
		}
	}
	source, err := q.exact(ctx, rows)
	return `SELECT r.*, cut AS stretch FROM (` + source + `) AS r ASOF LEFT JOIN ` + cutList + ` AS s ON r.tenant = s.name AND r.at_us >= s.cut`, err
}

// IsFrozen reports whether a time is on one of the days that [Catalog.FrozenDays] gave.
func IsFrozen(days []time.Time, timeUS int64) bool {
	_, found := slices.BinarySearchFunc(days, time.UnixMicro(DayOf(timeUS)), time.Time.Compare)
	return found
}
