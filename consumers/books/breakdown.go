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
	// Route and Credential, if set, keep to one key of a [Breakdown].
	Route, Credential string
	// Pin holds the records, or is nil for all that have arrived, and Rulings says which are billed.
	// Those that were billed as of Since, if it is set, count against a sum.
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
	sql += q.equal(routeKey, b.Route, credentialKey, b.Credential)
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

func (b *Basis) isDifference() bool { return b.Since != nil && b.Line.Aggregate == "" }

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

// Cut is what a quantity is divided by: one of the constants, or [DimensionPrefix] and a dimension's name.
type Cut string

// The cuts. A credential's key is application/credential, and is empty for events.
const (
	ByDay        Cut = "day"
	ByRoute      Cut = "route"
	ByCredential Cut = "key"
)

// Valid reports whether c is a cut.
func (c Cut) Valid() bool {
	name, ofDimension := strings.CutPrefix(string(c), DimensionPrefix)
	return ofDimension && name != "" || c == ByDay || c == ByRoute || c == ByCredential
}

const (
	routeKey      = `if(event_type = '', toString(api), concat('` + EventPrefix + `', event_type))`
	credentialKey = `if(event_type = '', concat(application, '/', credential), '')`
)

func (c Cut) key(q *query, zone string) string {
	switch c {
	case ByDay:
		return `formatDateTime(toTimeZone(quarter, ` + q.text(zone) + `), '%F')`
	case ByRoute:
		return routeKey
	case ByCredential:
		return credentialKey
	}
	return `toString(` + q.dimension(strings.TrimPrefix(string(c), DimensionPrefix)) + `)`
}

// BreakDown is [Usage.Shares] by day, route and credential.
func (s *Usage) BreakDown(ctx context.Context, b Basis, zone string) (Breakdown, error) {
	lists, err := s.Shares(ctx, b, zone, ByDay, ByRoute, ByCredential)
	return Breakdown{lists[0], lists[1], slices.DeleteFunc(lists[2], func(s Share) bool { return s.Key == "" })}, err
}

// Shares divides a quantity by each cut, in the order of keys. It reads rollups, so it outlasts the raw records.
// Days are those of an IANA zone.
func (s *Usage) Shares(ctx context.Context, b Basis, zone string, cuts ...Cut) ([][]Share, error) {
	q, lists := s.db.newQuery(), slices.Repeat([][]Share{{}}, len(cuts))
	taken, amount := b.measure(q)
	var keys, sources []string
	for _, cut := range cuts {
		keys = append(keys, cut.key(q, zone))
	}
	pins := []*Pin{b.Pin}
	if b.isDifference() {
		pins = append(pins, b.Since)
	}
	for i, pin := range pins {
		rows, err := q.billedRows(ctx, &b, pin, []Rulings{b.Rulings, b.SinceRulings}[i])
		if err != nil {
			return lists, err
		}
		sources = append(sources, `SELECT `+textArray(keys)+` AS keys, requests, `+taken+` AS taken, toInt8(`+[]string{"1", "-1"}[i]+`) AS sign FROM (`+rows+`)`)
	}
	return lists, q.each(ctx, `
		SELECT list, key, sum(toInt64(requests) * sign) AS net_requests, toInt256(`+amount+`) AS net_amount FROM `+onShards(`
			SELECT list, key, requests, taken, sign FROM (`+strings.Join(sources, ` UNION ALL `)+`)
			ARRAY JOIN arrayEnumerate(keys) AS list, keys AS key`)+`
		GROUP BY list, key HAVING net_requests != 0 OR net_amount != 0 ORDER BY list, key`, func(row driver.Rows) error {
		var list uint32
		var share Share
		var net big.Int
		if err := row.Scan(&list, &share.Key, &share.Requests, &net); err != nil {
			return err
		}
		if share.Quantity = json.Number(quantityOf(new(big.Int).Abs(&net)).String()); net.Sign() < 0 {
			share.Quantity = "-" + share.Quantity
		}
		lists[list-1] = append(lists[list-1], share)
		return nil
	})
}

// billedRows is [query.exact] for a basis as of a pin or, if that is nil, as of now.
func (q *query) billedRows(ctx context.Context, b *Basis, pin *Pin, rulings Rulings) (string, error) {
	rows := exactRows{Range: b.Range, conditions: b.conditions(q), tenants: q.equal("tenant", b.Tenant), rulings: rulings, onlyBilled: true}
	if pin != nil {
		rows.rolled, rows.ofRecords = pin.quarters(), ` AND `+q.pinned(pin)
		return q.exact(ctx, rows)
	}
	quarters, err := q.catalog.Quarters(ctx, b.Quarters())
	if err == nil {
		rows.rolled, rows.raw, err = q.rolledAndRaw(ctx, quarters, b.Range)
	}
	if err != nil {
		return "", err
	}
	return q.exact(ctx, rows)
}
