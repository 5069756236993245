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
