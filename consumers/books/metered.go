package books

import (
	"context"
	"errors"
	"iter"
	"maps"
	"slices"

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
	Rulings   Rulings
}

// Metered is what one tenant used of one route, or one type of event, in one stretch of time.
type Metered struct {
	Tenant     string
	FromUS     int64 // the last cut before these records, or 0
	API, Event string
	Billable
}

// ErrRollupsChanged means that pinned rollups were lost or edited.
var ErrRollupsChanged = errors.New("the warehouse's rollups are not those that were proven; run `tollbook verify`")

// tenantsPerQuery bounds the tenants with cuts that one query sums. Rollups are sorted by tenant within a day,
// so the queries read little twice, and each needs a small part of the memory that one for all would.
const tenantsPerQuery = 10_000

// Metered calls each with one tenant's rows at a time, in the order of their names' bytes. The slice is valid only
// during the call, and the calls are an answer only if Metered returns nil. A row with nothing billable still says
// that the tenant called. Callers who were refused as unknown have no row.
func (s *Usage) Metered(ctx context.Context, m MeteredQuery, each func([]Metered) error) error {
	var unread Generation // what the pin has and the queries have not returned, so that lost rollups are an error
	if m.Pin != nil {
		for _, g := range m.Pin.Generations {
			unread.Records, unread.Units, unread.Bytes = unread.Records+g.Records, unread.Units+g.Units, unread.Bytes+g.Bytes
		}
	}
	for some := range m.tenantRanges() {
		if err := s.meterRange(ctx, &m, some, &unread, each); err != nil {
			return err
		}
	}
	if m.Pin != nil && unread != (Generation{}) {
		return ErrRollupsChanged
	}
	return nil
}

// tenantRange is the names from one up to but not including another. An empty to is no bound.
type tenantRange struct {
	from, to string
	listed   []string // those in the range that have cuts
}

// tenantRanges divides all names into ranges, in order.
func (m *MeteredQuery) tenantRanges() iter.Seq[tenantRange] {
	return func(yield func(tenantRange) bool) {
		for some, left := (tenantRange{}), slices.Sorted(maps.Keys(m.Cuts)); ; some = (tenantRange{from: some.to}) {
			n := min(len(left), tenantsPerQuery)
			if some.listed, left = left[:n], left[n:]; len(left) > 0 {
				some.to = left[0]
			}
			if !yield(some) || some.to == "" {
				return
			}
		}
	}
}

// condition is " AND " and the condition that a row's tenant is in the range.
func (t tenantRange) condition(q *query) string {
	if t.to == "" {
		return ` AND tenant >= ` + q.text(t.from)
	}
	return ` AND tenant >= ` + q.text(t.from) + ` AND tenant < ` + q.text(t.to)
}

// meterRange is [Usage.Metered] for some of the tenants. It takes what it reads off unread.
func (s *Usage) meterRange(ctx context.Context, m *MeteredQuery, some tenantRange, unread *Generation, each func([]Metered) error) (err error) {
	q := s.db.newQuery()
	source, err := m.source(ctx, q, some)
	if err != nil {
		return err
	}
	source += ` WHERE true` + some.condition(q)
	stretch, join := m.stretches(q, some.listed)
	var ofTenant []Metered
	err = q.each(ctx, `
		SELECT tenant, stretch, api, event_type, max(scope != 'auth'), sum(requests), sum(units), sum(bytes), `+billableSums+`
		FROM `+onShards(`SELECT r.*, toInt64(`+stretch+`) * 1000000 AS stretch FROM (SELECT *, toUInt32(quarter) AS at FROM `+source+`) AS r`+join)+`
		GROUP BY tenant, stretch, api, event_type ORDER BY tenant`, func(row driver.Rows) error {
		var u Metered
		var known uint8
		var all Generation
		var billable billableColumns
		err := row.Scan(billable.after(&u.Tenant, &u.FromUS, &u.API, &u.Event, &known, &all.Records, &all.Units, &all.Bytes)...)
		unread.Records, unread.Units, unread.Bytes = unread.Records-all.Records, unread.Units-all.Units, unread.Bytes-all.Bytes
		if u.Billable = billable.value(); err != nil || known == 0 {
			return err
		}
		if len(ofTenant) > 0 && ofTenant[0].Tenant != u.Tenant {
			if u.Tenant < ofTenant[0].Tenant { // a caller that merges by name would take this tenant for one with no usage
				return errors.New("the warehouse returned tenants out of order")
			}
			err, ofTenant = each(ofTenant), ofTenant[:0]
		}
		ofTenant = append(ofTenant, u)
		return err
	})
	if err != nil || len(ofTenant) == 0 {
		return err
	}
	return each(ofTenant)
}

// source is a subquery for rows in the shape of rollups. It has at least those of some of the tenants.
func (m *MeteredQuery) source(ctx context.Context, q *query, some tenantRange) (string, error) {
	switch {
	case m.Rulings.none() && m.Pin != nil:
		return `(SELECT * FROM ` + q.rollupsOf(m.Pin.Range, m.Pin.quarters()) + `)`, nil
	case m.Rulings.none():
		return q.recorded(ctx, Filter{Range: m.Range, Tenant: m.Tenant})
	}
	rows := exactRows{Range: m.Range, tenants: some.condition(q), foldedOf: q.byDimension(m.Rulings.Exclusions), rulings: m.Rulings}
	if m.Pin != nil {
		rows.Range = m.Pin.Range
	} else {
		rows.tenants += q.equal("tenant", m.Tenant)
	}
	rows.conditions = rows.tenants
	if err := rows.pick(ctx, q, m.Pin); err != nil {
		return "", err
	}
	sql, err := q.exact(ctx, rows)
	return `(` + sql + `)`, err
}

// stretches returns the SQL for the start of a row's stretch, and the join that it needs.
func (m *MeteredQuery) stretches(q *query, listed []string) (start, join string) {
	others := []int64{0}
	for _, cutUS := range m.OtherCuts {
		others = append(others, cutUS/1e6)
	}
	start = `roundDown(at, ` + q.ints("UInt32", others) + `)`
	own := slices.DeleteFunc(slices.Clone(listed), func(tenant string) bool { return slices.Equal(m.Cuts[tenant], m.OtherCuts) })
	if len(own) == 0 {
		return start, ""
	}
	list, add := q.table("name String", "cut UInt32", "listed Bool")
	for _, tenant := range own {
		add(tenant, uint32(0), true)
		for _, cutUS := range m.Cuts[tenant] {
			add(tenant, uint32(cutUS/1e6), true)
		}
	}
	return `if(listed, cut, ` + start + `)`, ` ASOF LEFT JOIN ` + list + ` AS s ON r.tenant = s.name AND r.at >= s.cut`
}
