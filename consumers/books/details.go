package books

import (
	"context"
	"math/big"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// DetailQuery asks for billable usage by the values of some dimensions.
type DetailQuery struct {
	MeteredQuery
	// OnlyListed leaves out the tenants that are not in Cuts.
	OnlyListed bool
	// ExactCuts lets Cuts fall anywhere, as in [Usage.Stretches]. It needs OnlyListed. The records that it reads
	// are not held against the pin, which may be an old one that a lost stream has since filled in.
	ExactCuts  bool
	Dimensions []string
	// Meters lists the meters to read. The counts of requests and of events are always read.
	Meters []string
	// Max and Latest ask for those fields of each [Detail], which cost time where there are many.
	Max, Latest bool
}

// Detail is what one tenant used of one meter, on one route or type of event, in one stretch of time and with one value of each dimension.
type Detail struct {
	Tenant     string
	FromUS     int64
	API, Event string
	Values     []string // of the query's dimensions
	Meter      string
	Sum, Max   schemas.Quantity
	// Latest is the meter in the latest of the records.
	Latest Latest
	// HasMeters says that some of the records have a meter that a response or an event reported.
	HasMeters bool
}

// IsCount reports whether the detail counts its records, as one of those with the same other fields does.
func (d *Detail) IsCount() bool {
	return d.Event == "" && d.Meter == schemas.MeterRequests || d.Event != "" && d.Meter == schemas.MeterEvents
}

// Latest is one record's quantity, and that record's place in time. The zero value is before any that was read.
type Latest struct{ packed *big.Int } // see recordLatests

// After goes by when the records happened, and then by when they were recorded.
func (l Latest) After(other Latest) bool {
	return other.packed == nil || l.packed.Cmp(other.packed) > 0
}

// Quantity returns the record's quantity.
func (l Latest) Quantity() schemas.Quantity {
	if l.packed == nil {
		return schemas.Quantity{}
	}
	return quantityOf(new(big.Int).And(l.packed, low128))
}

// Details calls each in the order of tenant and values. The calls are an answer only if it returns nil.
func (s *Usage) Details(ctx context.Context, d DetailQuery, each func(*Detail)) error {
	for some := range d.tenantRanges() {
		q := s.db.newQuery()
		rows := d.rows(q, some)
		if err := rows.pick(ctx, q, d.Pin); err != nil {
			return err
		}
		read, err := q.details(ctx, &d, some, rows, each)
		if err != nil {
			return err
		}
		if d.Pin == nil || d.ExactCuts {
			continue
		}
		if err := s.checkRead(ctx, &d, some, read); err != nil {
			return err
		}
	}
	return nil
}

// checkRead makes sure that the records which were read for folded rows are the ones that were proven.
func (s *Usage) checkRead(ctx context.Context, d *DetailQuery, some tenantRange, read uint64) error {
	if !d.Rulings.none() { // rollups cannot say what is left under those, so the records are counted again without them
		q := s.db.newQuery()
		rows := d.rows(q, some)
		rows.rulings, rows.rolled, rows.ofRecords = Rulings{}, d.Pin.quarters(), ` AND `+q.pinned(d.Pin)
		source, err := q.exact(ctx, rows)
		if err == nil {
			err = q.one(ctx, `SELECT sum(requests) FROM `+onShards(`SELECT requests FROM (`+source+`)`), &read)
		}
		if err != nil {
			return err
		}
	}
	q := s.db.newQuery()
	var proven uint64
	if err := q.one(ctx, `SELECT sum(requests) FROM `+q.rollupsOf(d.Pin.Range, d.Pin.quarters())+` AND billable`+d.rows(q, some).tenants, &proven); err != nil {
		return err
	}
	if read != proven {
		return ErrRollupsChanged
	}
	return nil
}

// Details is [Usage.Details] from the raw records, wherever retention has left them. With a pin it leaves out
// what the waived streams delivered after pinnedAt, since a pin reaches past records that were waived as lost.
func (a *Audit) Details(ctx context.Context, d DetailQuery, waived []string, pinnedAt time.Time, each func(*Detail)) error {
	quarters, err := a.db.catalog.Quarters(ctx, d.Range.Quarters())
	if err != nil {
		return err
	}
	if d.Pin != nil {
		quarters = d.Pin.quarters()
	}
	frozen, err := a.db.catalog.FrozenDays(ctx, d.Range)
	if err != nil {
		return err
	}
	rolled, raw := splitFrozen(quarters, frozen)
	for some := range d.tenantRanges() {
		q := a.newQuery(65536)
		rows := d.rows(q, some)
		if rows.rolled, rows.raw = rolled, starts(raw); d.Pin != nil {
			rows.ofRecords = ` AND ` + q.pinned(d.Pin)
			rows.ofRaw = ` AND NOT (stream IN ` + q.names(waived) + ` AND received_ms > ` + q.int(pinnedAt.UnixMilli()) + `)`
		}
		if _, err := q.details(ctx, &d, some, rows, each); err != nil {
			return err
		}
	}
	return nil
}

// rows picks the billable rows of some of the tenants.
func (d *DetailQuery) rows(q *query, some tenantRange) exactRows {
	rows := exactRows{Range: d.Range, tenants: some.condition(q) + q.equal("tenant", d.Tenant), rulings: d.Rulings, onlyBilled: true}
	if d.Pin != nil {
		rows.Range = d.Pin.Range
	}
	if d.OnlyListed {
		rows.tenants += ` AND tenant IN ` + q.names(some.listed)
	}
	rows.conditions = rows.tenants
	return rows
}

// pick has the rows be those of a pin or, given nil, those that have arrived.
func (rows *exactRows) pick(ctx context.Context, q *query, pin *Pin) error {
	if pin != nil {
		rows.rolled, rows.ofRecords = pin.quarters(), ` AND `+q.pinned(pin)
		return nil
	}
	quarters, err := q.catalog.Quarters(ctx, rows.Quarters())
	if err == nil {
		rows.rolled, rows.raw, err = q.rolledAndRaw(ctx, quarters, rows.Range)
	}
	return err
}

// inStretches is a subquery, for use within [onShards], of the rows with the start of each one's stretch.
func (d *DetailQuery) inStretches(ctx context.Context, q *query, some tenantRange, rows exactRows) (string, error) {
	if d.ExactCuts {
		return q.cutExactly(ctx, d.Cuts, some.listed, rows)
	}
	source, err := q.exact(ctx, rows)
	stretch, join := d.stretches(q, some.listed)
	return `SELECT r.*, toInt64(` + stretch + `) * 1000000 AS stretch FROM (SELECT *, toUInt32(quarter) AS at FROM (` + source + `)) AS r` + join, err
}

// details runs the query for some of the tenants, and returns how many records it has read.
func (q *query) details(ctx context.Context, d *DetailQuery, some tenantRange, rows exactRows, each func(*Detail)) (records uint64, err error) {
	source, err := d.inStretches(ctx, q, some, rows)
	if err != nil {
		return 0, err
	}
	values := make([]string, len(d.Dimensions))
	for i, name := range d.Dimensions {
		values[i] = q.dimension(name)
	}
	wanted := `(kind != 'event' OR meter NOT IN ('units', 'bytes')) AND meter IN ` + q.names(append([]string{schemas.MeterRequests, schemas.MeterEvents}, d.Meters...))
	greatest := func(column string, asked bool) string {
		if !asked {
			return `toUInt256(0)`
		}
		return `max(` + column + `)`
	}
	var sum, peak big.Int
	err = q.each(ctx, `
		SELECT tenant, picked, stretch, api, event_type, meter, sum(amount), `+greatest("peak", d.Max)+`, `+greatest("latest", d.Latest)+`, toBool(max(has_meters))
		FROM `+onShards(`
			SELECT tenant, stretch, `+textArray(values)+` AS picked, api, event_type, meter, amount, peak, latest,
				notEmpty(meter_names) AS has_meters
			FROM (`+source+`)
			ARRAY JOIN arrayConcat(meter_names, [if(kind = 'event', 'events', 'requests'), 'units', 'bytes']) AS meter,
				arrayConcat(meter_amounts, arrayMap(n -> n * `+amountOfOne+`, [requests, units, bytes])) AS amount,
				arrayResize(meter_maxes, length(meter_names) + 3) AS peak, arrayResize(meter_latests, length(meter_names) + 3) AS latest
			WHERE `+wanted)+`
		GROUP BY tenant, picked, stretch, api, event_type, meter ORDER BY tenant, picked`, func(row driver.Rows) error {
		u := Detail{Latest: Latest{new(big.Int)}}
		if err := row.Scan(&u.Tenant, &u.Values, &u.FromUS, &u.API, &u.Event, &u.Meter, &sum, &peak, u.Latest.packed, &u.HasMeters); err != nil {
			return err
		}
		if u.Sum, u.Max = quantityOf(&sum), quantityOf(&peak); u.IsCount() {
			records += u.Sum.Whole
		}
		each(&u)
		return nil
	})
	return records, err
}
