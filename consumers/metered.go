package consumers

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// MeteredQuery asks for every tenant's usage, with each tenant's time cut into stretches of its own.
type MeteredQuery struct {
	// Pin gives the range and the rollups to read. Without it the query reads
	// what has arrived in Range, for Tenant or for all.
	Pin    *Pin
	Range  Range
	Tenant string
	// Cuts lists, in order, the quarter hours at which a tenant's stretches
	// start. OtherCuts are those of the tenants that it leaves out.
	Cuts      map[string][]int64
	OtherCuts []int64
}

// Metered is what one tenant used of one route in one stretch of time.
type Metered struct {
	Tenant string
	FromUS int64 // the last cut before these records, or 0
	API    string
	Billable
}

// Of returns the quantity of a meter.
func (b Billable) Of(meter string) uint64 {
	switch meter {
	case "requests":
		return b.Requests
	case "units":
		return b.Units
	case "bytes":
		return b.Bytes
	}
	return b.Meters[meter]
}

// ErrRollupsChanged means that pinned rollups were lost or edited.
var ErrRollupsChanged = errors.New("the warehouse's rollups are not those that were proven; run `tollbook verify`")

// Metered reads the warehouse once, however many tenants there are, and calls
// each in no order. A row with nothing billable still says that the tenant
// called. Callers who were refused as unknown have no row.
func (b *Books) Metered(ctx context.Context, m MeteredQuery, each func(Metered)) (err error) {
	var q bindings
	var source string
	var unread Generation // a short answer must not pass for a quiet month
	if m.Pin != nil {
		source = `SELECT * FROM ` + m.Pin.rollups(&q, m.Pin.Range)
		for _, g := range m.Pin.Generations {
			unread.Records, unread.Units, unread.Bytes = unread.Records+g.Records, unread.Units+g.Units, unread.Bytes+g.Bytes
		}
	} else if source, err = b.usageSource(ctx, &q, Filter{Range: m.Range, Tenant: m.Tenant}); err != nil {
		return err
	}
	stretch, join := m.stretches(&q)
	err = b.ask(ctx, &q, `
		SELECT tenant, toInt64(`+stretch+`) * 1000000 AS stretch, api, max(scope != 'auth'), sum(requests), sum(units), sum(bytes),
			sumIf(requests, billable), sumIf(units, billable), sumIf(bytes, billable),
			sumMapIf(meter_names, meter_values, billable).1, sumMapIf(meter_names, meter_values, billable).2
		FROM (SELECT *, toUInt32(quarter) AS at FROM (`+source+`)) AS r`+join+`
		GROUP BY tenant, stretch, api`, func(row driver.Rows) error {
		var u Metered
		var known uint8
		var all Generation
		var names []string
		var values []uint64
		err := row.Scan(&u.Tenant, &u.FromUS, &u.API, &known, &all.Records, &all.Units, &all.Bytes, &u.Requests, &u.Units, &u.Bytes, &names, &values)
		unread.Records, unread.Units, unread.Bytes = unread.Records-all.Records, unread.Units-all.Units, unread.Bytes-all.Bytes
		if u.Meters = meterMap(names, values); err == nil && known == 1 {
			each(u)
		}
		return err
	})
	if err == nil && m.Pin != nil && unread != (Generation{}) {
		return ErrRollupsChanged
	}
	return err
}

// stretches returns the SQL for the start of a row's stretch, and the join that it needs.
func (m *MeteredQuery) stretches(q *bindings) (start, join string) {
	others := []string{"0"}
	for _, cutUS := range m.OtherCuts {
		others = append(others, strconv.FormatInt(cutUS/1e6, 10))
	}
	start = `roundDown(at, ` + q.param("Array(UInt32)", "["+strings.Join(others, ",")+"]") + `)`
	var rows [][]any
	for tenant, cuts := range m.Cuts {
		if slices.Equal(cuts, m.OtherCuts) {
			continue
		}
		rows = append(rows, []any{tenant, uint32(0), true})
		for _, cutUS := range cuts {
			rows = append(rows, []any{tenant, uint32(cutUS / 1e6), true})
		}
	}
	if len(rows) == 0 {
		return start, ""
	}
	list := q.table(len(rows), func(i int) []any { return rows[i] }, "name String", "cut UInt32", "listed Bool")
	return `if(listed, cut, ` + start + `)`, ` ASOF LEFT JOIN ` + list + ` AS s ON r.tenant = s.name AND r.at >= s.cut`
}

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
		sql += ` AND api IN (SELECT name FROM ` + q.table(len(s.APIs), func(i int) []any { return []any{s.APIs[i]} }, "name String") + `)`
	}
	if !s.builtIn() {
		sql += ` AND has(meter_names, ` + q.text(s.Meter) + `)`
	}
	return sql
}

func (s *Basis) builtIn() bool {
	return s.Meter == "requests" || s.Meter == "units" || s.Meter == "bytes"
}

// BreakDown reads pinned rollups, so it outlasts the raw records. Days are those of an IANA zone.
func (b *Books) BreakDown(ctx context.Context, s Basis, zone string) (Breakdown, error) {
	var q bindings
	quantity := s.Meter
	if !s.builtIn() {
		quantity = `meter_values[indexOf(meter_names, ` + q.text(s.Meter) + `)]`
	}
	signed := func(sign string, pin *Pin) string {
		return `SELECT quarter, api, application, credential, ` + sign + `toInt64(requests) AS n, ` + sign + `toInt64(` + quantity + `) AS quantity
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
