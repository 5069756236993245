package books

import (
	"context"
	"encoding/json"
	"maps"
	"math/big"
	"slices"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Basis picks the billable records behind one line of an invoice.
type Basis struct {
	Range
	Tenant string
	// Line says which records count, and how. With no meter, each counts as 1.
	Line price.Line
	// Pin holds the records, and Rulings says which are billed. Those that were billed as of Since, if it is set, count against them.
	Pin, Since            *Pin
	Rulings, SinceRulings Rulings
}

// Share is the part of a quantity that falls on one day, route or credential. It is negative where records were lost
// or excluded between two pins. Of a greatest, latest or unique quantity, it is that of those records alone.
type Share struct {
	Key      string      `json:"key"`
	Requests int64       `json:"requests" doc:"The requests or events."`
	Quantity json.Number `json:"quantity"`
}

// SumOf adds up the shares' quantities.
func SumOf(shares []Share) json.Number {
	var sum big.Rat
	for _, s := range shares {
		n, _ := new(big.Rat).SetString(string(s.Quantity)) // it is a decimal
		sum.Add(&sum, n)
	}
	digits, _ := sum.FloatPrec()
	return json.Number(sum.FloatString(digits))
}

// EventPrefix goes before a type of event, where a [Breakdown] has that in place of a route.
const EventPrefix = "event "

// Breakdown is one quantity, cut in three ways. A credential's key is application/credential. Events have no credential.
type Breakdown struct {
	Days        []Share `json:"days"`
	Routes      []Share `json:"routes"`
	Credentials []Share `json:"credentials"`
}

func (b *Basis) conditions(q *query) string {
	l, sql := &b.Line, ` AND tenant = `+q.text(b.Tenant)
	if len(l.APIs) > 0 {
		sql += ` AND kind != 'event' AND api IN ` + q.names(l.APIs)
	}
	if len(l.Events) > 0 {
		sql += ` AND event_type IN ` + q.names(l.Events)
	}
	switch {
	case l.Aggregate == price.Unique:
		sql += ` AND ` + q.dimension(l.Meter) + ` != ''`
	case schemas.IsBuiltIn(l.Meter):
		sql += ` AND kind != 'event'`
	case !b.countsRecords():
		sql += ` AND has(meter_names, ` + q.text(l.Meter) + `)`
	}
	for _, name := range slices.Sorted(maps.Keys(l.Where)) {
		var tests []string
		for _, pattern := range l.Where[name] {
			if prefix, open := strings.CutSuffix(pattern, "*"); open {
				tests = append(tests, `startsWith(`+q.dimension(name)+`, `+q.text(prefix)+`)`)
			} else {
				tests = append(tests, q.dimension(name)+` = `+q.text(pattern))
			}
		}
		sql += ` AND (` + strings.Join(tests, ` OR `) + `)`
	}
	if l.Value != nil {
		sql += ` AND ` + q.dimension(l.By) + ` = ` + q.text(*l.Value)
	} else if len(l.Except) > 0 {
		sql += ` AND ` + q.dimension(l.By) + ` NOT IN ` + q.names(l.Except)
	}
	return sql
}

func (b *Basis) countsRecords() bool {
	return b.Line.Meter == "" || b.Line.Meter == schemas.MeterRequests || b.Line.Meter == schemas.MeterEvents && len(b.Line.Events) > 0
}

// measure returns what to take from each row in the shape of rollups, and how to make an amount of that, which is named taken.
func (b *Basis) measure(q *query) (taken, amount string) {
	meter := b.Line.Meter
	of := func(column string) string { return column + `[indexOf(meter_names, ` + q.text(meter) + `)]` }
	switch {
	case b.Line.Aggregate == price.Unique:
		return `sipHash128(` + q.dimension(meter) + `)`, `uniqExact(taken) * ` + amountOfOne
	case b.Line.Aggregate == price.Max:
		return of(`meter_maxes`), `max(taken)`
	case b.Line.Aggregate == price.Latest:
		return of(`meter_latests`), `toUInt128(max(taken))`
	case b.countsRecords():
		taken = `requests * ` + amountOfOne
	case schemas.IsBuiltIn(meter):
		taken = meter + ` * ` + amountOfOne
	default:
		taken = of(`meter_amounts`)
	}
	return taken, `sum(toInt256(taken) * sign)`
}

// BreakDown reads pinned rollups, so it outlasts the raw records. Days are those of an IANA zone.
// Only a sum leaves out the records of b.Since.
func (s *Usage) BreakDown(ctx context.Context, b Basis, zone string) (Breakdown, error) {
	q, out := s.db.newQuery(), Breakdown{[]Share{}, []Share{}, []Share{}}
	taken, amount := b.measure(q)
	pins := []*Pin{b.Pin}
	if b.Since != nil && b.Line.Aggregate == "" {
		pins = append(pins, b.Since)
	}
	var sources []string
	for i, pin := range pins {
		rows, err := q.exact(ctx, exactRows{
			Range: b.Range, rolled: pin.quarters(), conditions: b.conditions(q), ofRecords: ` AND ` + q.pinned(pin), tenants: q.equal("tenant", b.Tenant),
			rulings: []Rulings{b.Rulings, b.SinceRulings}[i], onlyBilled: true,
		})
		if err != nil {
			return out, err
		}
		sources = append(sources, `SELECT quarter, api, event_type, application, credential, requests, `+taken+` AS taken, toInt8(`+[]string{"1", "-1"}[i]+`) AS sign FROM (`+rows+`)`)
	}
	lists := []*[]Share{&out.Days, &out.Routes, &out.Credentials}
	err := q.each(ctx, `
		SELECT list, key, sum(toInt64(requests) * sign) AS net_requests, toInt256(`+amount+`) AS net_amount FROM `+onShards(`
			SELECT list, key, requests, taken, sign FROM (`+strings.Join(sources, ` UNION ALL `)+`)
			ARRAY JOIN [0, 1, 2] AS list, [
				formatDateTime(toTimeZone(quarter, `+q.text(zone)+`), '%F'),
				if(event_type = '', toString(api), concat('`+EventPrefix+`', event_type)), concat(application, '/', credential)] AS key
			WHERE list != 2 OR event_type = ''`)+`
		GROUP BY list, key HAVING net_requests != 0 OR net_amount != 0 ORDER BY list, key`, func(row driver.Rows) error {
		var list uint8
		var share Share
		var net big.Int
		err := row.Scan(&list, &share.Key, &share.Requests, &net)
		if share.Quantity = json.Number(quantityOf(new(big.Int).Abs(&net)).String()); net.Sign() < 0 {
			share.Quantity = "-" + share.Quantity
		}
		*lists[list] = append(*lists[list], share)
		return err
	})
	return out, err
}
