package reconcile

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/ext"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
)

// reading is what one tenant did on one route in one stretch of time, as the
// books held it from the first moment to the last.
type reading struct {
	consumers.Metered
	totals      Totals
	known       bool // not all are refusals of an unknown caller
	first, last uint32
	// A reading is of raw records or of rollups. On a frozen day rollups stand for both.
	raw, rolled bool
}

func isRaw(r *reading) bool    { return r.raw }
func isRolled(r *reading) bool { return r.rolled }

// read gives each tenant's readings to each, in one pass over the raw records
// and the rollups. The slice is valid only during the call.
func (a *audit) read(ctx context.Context, m *moments, waivers []consumers.Waiver, frozen []time.Time, each func(string, []reading) error) error {
	tables, usual, err := a.tables(m, waivers)
	if err != nil {
		return err
	}
	var readings []reading
	err = a.askInBlocks(ctx, 65536, a.query(m, waivers, frozen, usual), func(row driver.Rows) error {
		r, err := scanReading(row)
		if err == nil && len(readings) > 0 && readings[0].Tenant != r.Tenant {
			err = each(readings[0].Tenant, readings)
			readings = readings[:0]
		}
		readings = append(readings, r)
		return err
	}, tables...)
	if err != nil || len(readings) == 0 {
		return err
	}
	return each(readings[0].Tenant, readings)
}

// query selects the readings, in the order of tenant, stretch and route. It joins [audit.tables].
func (a *audit) query(m *moments, waivers []consumers.Waiver, frozen []time.Time, usual []int64) string {
	var days []int64
	for _, day := range frozen {
		days = append(days, day.UnixMicro()/dayUS)
	}
	isFrozen := `has(` + array(days) + `, intDiv(toUInt32(quarter), 86400))`
	now := fmt.Sprintf(`toUInt32(%d)`, m.now())
	arrived := `if(p.moment = 0, ` + now + `, p.moment)`
	if len(waivers) > 0 {
		// A pin reaches past records that were waived as lost, and these may yet turn up.
		arrived = `if(r.name IN (SELECT id FROM waived),
			greatest(` + arrived + `, toUInt32(1 + arrayCount(t -> t < received_ms, ` + array(m.timesMS) + `))), ` + arrived + `)`
	}
	const columns = `tenant, api, verdict, scope, billable, units, bytes, meter_names, meter_values`
	during := `quarter >= ` + from + ` AND quarter < ` + to + a.ofTenant()
	return `
		SELECT tenant, toInt64(if(c.listed, c.cut, roundDown(at, ` + array(usual) + `))) * 1000000 AS stretch, api, raw, rolled, first, last,
			toBool(max(scope != 'auth')), sum(n), sumIf(n, verdict = 'deny'), sumIf(n, verdict = 'shed'), sumIf(n, verdict = 'allow' AND NOT billable),
			sumIf(n, billable), sumIf(units, billable), sumIf(bytes, billable),
			sumMapIf(meter_names, meter_values, billable).1, sumMapIf(meter_names, meter_values, billable).2
		FROM (
			SELECT at, ` + columns + `, toUInt64(1) AS n, true AS raw, false AS rolled, toUInt32(` + arrived + `) AS first, ` + now + ` AS last
			FROM (SELECT toUInt32(quarter) AS at, toString(stream) AS name, seq, received_ms, ` + columns + `
				FROM counted_records WHERE ` + during + ` AND NOT ` + isFrozen + `) AS r
			ASOF LEFT JOIN reach AS p ON r.name = p.id AND r.seq <= p.last_seq
			UNION ALL
			SELECT at, ` + columns + `, requests, frozen, true, g.since, g.until
			FROM (SELECT toUInt32(quarter) AS at, toBool(` + isFrozen + `) AS frozen, generation, requests, ` + columns + ` FROM rollups WHERE ` + during + `) AS r
			ALL INNER JOIN generations AS g ON r.at = g.start AND r.generation = g.number
		) AS u ASOF LEFT JOIN cuts AS c ON u.tenant = c.name AND u.at >= c.cut
		GROUP BY tenant, stretch, api, raw, rolled, first, last ORDER BY tenant, stretch, api`
}

func scanReading(row driver.Rows) (r reading, err error) {
	var names []string
	var values []uint64
	t := &r.totals
	err = row.Scan(&r.Tenant, &r.FromUS, &r.API, &r.raw, &r.rolled, &r.first, &r.last,
		&r.known, &t.Records, &t.Denied, &t.Shed, &t.NotBillable, &r.Requests, &r.Units, &r.Bytes, &names, &values)
	t.Billable = r.Requests
	if len(names) > 0 {
		r.Meters = make(map[string]uint64, len(names))
		for i, name := range names {
			r.Meters[name] = values[i]
		}
	}
	return r, err
}

// tables returns the lists that read joins, and the cuts, in seconds, of the tenants that those leave out.
func (a *audit) tables(m *moments, waivers []consumers.Waiver) (tables []*ext.Table, usual []int64, err error) {
	cuts, err1 := ext.NewTable("cuts", ext.Column("name", "String"), ext.Column("cut", "UInt32"), ext.Column("listed", "Bool"))
	reach, err2 := ext.NewTable("reach", ext.Column("id", "String"), ext.Column("last_seq", "UInt64"), ext.Column("moment", "UInt32"))
	generations, err3 := ext.NewTable("generations",
		ext.Column("start", "UInt32"), ext.Column("number", "UInt64"), ext.Column("since", "UInt32"), ext.Column("until", "UInt32"))
	waived, err4 := ext.NewTable("waived", ext.Column("id", "String"))
	if err = errors.Join(err1, err2, err3, err4); err != nil {
		return nil, nil, err
	}
	seconds := func(cutsUS []int64) []int64 {
		all := []int64{0}
		for _, cutUS := range cutsUS {
			all = append(all, cutUS/secondUS)
		}
		slices.Sort(all)
		return slices.Compact(all)
	}
	for _, account := range a.state.Unlisted {
		usual = append(usual, account.Cuts()...)
	}
	usual = seconds(usual)
	for _, account := range a.state.Accounts {
		if own := seconds(account.Cuts()); !slices.Equal(own, usual) {
			for _, cut := range own {
				err = errors.Join(err, cuts.Append(account.Tenant, uint32(cut), true))
			}
		}
	}
	for stream, steps := range m.reach {
		for _, step := range steps {
			err = errors.Join(err, reach.Append(stream, step.seq, step.moment))
		}
	}
	for g, span := range m.generations {
		err = errors.Join(err, generations.Append(uint32(g.quarterUS/secondUS), g.number, span[0], span[1]))
	}
	for _, w := range waivers {
		err = errors.Join(err, waived.Append(w.Stream))
	}
	return []*ext.Table{cuts, reach, generations, waived}, usual, err
}

func array(numbers []int64) string {
	texts := make([]string, len(numbers))
	for i, n := range numbers {
		texts[i] = strconv.FormatInt(n, 10)
	}
	return `CAST([` + strings.Join(texts, ",") + `], 'Array(Int64)')`
}

// view is a tenant's usage at one moment, with one reading for each stretch and route.
type view []reading

// viewOf sums the readings that keep picks, of those held at a moment. They are in the order of stretch and route.
func viewOf(readings []reading, moment uint32, keep func(*reading) bool) (v view) {
	for _, r := range readings {
		if moment < r.first || r.last < moment || !keep(&r) {
			continue
		}
		if n := len(v); n == 0 || v[n-1].FromUS != r.FromUS || v[n-1].API != r.API {
			v = append(v, reading{Metered: consumers.Metered{Tenant: r.Tenant, FromUS: r.FromUS, API: r.API}})
		}
		sum := &v[len(v)-1]
		sum.totals.add(r.totals)
		sum.known, sum.Requests, sum.Units, sum.Bytes = sum.known || r.known, sum.Requests+r.Requests, sum.Units+r.Units, sum.Bytes+r.Bytes
		for name, n := range r.Meters {
			if sum.Meters == nil {
				sum.Meters = map[string]uint64{}
			}
			sum.Meters[name] += n
		}
	}
	return v
}

func (v view) equal(other view) bool {
	return slices.EqualFunc(v, other, func(a, b reading) bool {
		return a.FromUS == b.FromUS && a.API == b.API && a.totals == b.totals && a.known == b.known &&
			a.Units == b.Units && a.Bytes == b.Bytes && maps.Equal(a.Meters, b.Meters)
	})
}

func (v view) totals() (sum Totals) {
	for i := range v {
		sum.add(v[i].totals)
	}
	return sum
}

// usage is the view as an account prices it.
func (v view) usage() (usage []consumers.Metered) {
	for i := range v {
		if v[i].known {
			usage = append(usage, v[i].Metered)
		}
	}
	return usage
}
