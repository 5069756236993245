package consumers

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// Basis picks the billable records behind one quantity.
type Basis struct {
	Range
	Tenant string
	APIs   []string // all if empty
	Meter  string
	// Pin holds the records. Those that Since holds too, if it is set, are left out.
	Pin, Since *Pin
}

// Share is the part of a quantity that falls on one day, route or credential.
// It is negative where records were lost between two pins.
type Share struct {
	Key      string `json:"key"`
	Requests int64  `json:"requests"`
	Quantity int64  `json:"quantity"`
}

// Breakdown is one quantity, cut in three ways. A credential's key is application/credential.
type Breakdown struct {
	Days        []Share `json:"days"`
	Routes      []Share `json:"routes"`
	Credentials []Share `json:"credentials"`
}

func (s *Basis) conditions(q *bindings) string {
	sql := ` AND billable AND tenant = ` + q.text(s.Tenant)
	if len(s.APIs) > 0 {
		sql += ` AND api IN ` + q.names(s.APIs)
	}
	if !builtIn(s.Meter) {
		sql += ` AND has(meter_names, ` + q.text(s.Meter) + `)`
	}
	return sql
}

// BreakDown reads pinned rollups, so it outlasts the raw records. Days are those of an IANA zone.
func (b *Books) BreakDown(ctx context.Context, s Basis, zone string) (Breakdown, error) {
	var q bindings
	signed := func(sign string, pin *Pin) string {
		return `SELECT quarter, api, application, credential, ` + sign + `toInt64(requests) AS n, ` + sign + `toInt64(` + q.quantity(s.Meter) + `) AS quantity
			FROM ` + pin.rollups(&q, s.Range) + s.conditions(&q)
	}
	source := signed("", s.Pin)
	if s.Since != nil {
		source += ` UNION ALL ` + signed("-", s.Since)
	}
	out := Breakdown{[]Share{}, []Share{}, []Share{}}
	lists := []*[]Share{&out.Days, &out.Routes, &out.Credentials}
	err := b.ask(ctx, &q, `
		SELECT list, key, sum(n) AS net_requests, sum(quantity) AS net_quantity FROM (`+source+`)
		ARRAY JOIN [0, 1, 2] AS list,
			[formatDateTime(toTimeZone(quarter, `+q.text(zone)+`), '%F'), toString(api), concat(application, '/', credential)] AS key
		GROUP BY list, key HAVING net_requests != 0 OR net_quantity != 0 ORDER BY list, key`, func(row driver.Rows) error {
		var list uint8
		var share Share
		err := row.Scan(&list, &share.Key, &share.Requests, &share.Quantity)
		*lists[list] = append(*lists[list], share)
		return err
	})
	return out, err
}

// RecordsBehind lists a page of the records themselves, as [Books.History] does.
func (b *Books) RecordsBehind(ctx context.Context, s Basis, limit int, after string) (HistoryPage, error) {
	return b.History(ctx, HistoryQuery{Filter: Filter{Range: s.Range}, Limit: limit, After: after, narrow: func(q *bindings) string {
		sql := s.conditions(q) + ` AND ` + s.Pin.holds(q)
		if s.Since != nil {
			sql += ` AND NOT ` + s.Since.holds(q)
		}
		return sql
	}})
}
