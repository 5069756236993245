package books

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// BehindPage is records behind a billed quantity, newest first.
type BehindPage struct {
	HistoryPage
	Quantities []json.Number `json:"quantities" doc:"What each record adds to the quantity. It is negative for one that a correction takes out. Of a greatest, latest or unique quantity, only the records that decide it add anything."`
}

// Behind returns a page of the records that make up one billed quantity, or that were added to a sum or taken from it since b.Since.
func (s *History) Behind(ctx context.Context, b Basis, limit int, after string) (BehindPage, error) {
	history, err := s.Page(ctx, HistoryQuery{Filter: Filter{Range: b.Range}, Limit: limit, After: after, narrow: func(q *query) string {
		if !b.isDifference() {
			return b.conditions(q) + ` AND ` + b.billedNow(q)
		}
		return b.conditions(q) + ` AND ` + b.billedNow(q) + ` != ` + b.billedBefore(q)
	}})
	page := BehindPage{history, make([]json.Number, len(history.Records))}
	if err != nil || len(page.Records) == 0 {
		return page, err
	}
	var deciding, takenOut map[Identity]bool
	if b.Line.Aggregate != "" {
		deciding, err = s.deciding(ctx, &b, page.Records)
	} else if b.isDifference() {
		takenOut, err = s.takenOut(ctx, &b, Range{page.Records[len(page.Records)-1].TimeUS, page.Records[0].TimeUS + 1})
	}
	for i := range page.Records {
		r := &page.Records[i]
		switch id, n := (Identity{r.Stream, r.Seq}), b.reported(r); {
		case n.IsZero(), b.Line.Aggregate != "" && !deciding[id]:
			page.Quantities[i] = "0"
		case takenOut[id]:
			page.Quantities[i] = json.Number("-" + n.String())
		default:
			page.Quantities[i] = json.Number(n.String())
		}
	}
	return page, err
}

func (b *Basis) billedNow(q *query) string {
	if b.Pin == nil {
		return q.billed(&b.Rulings, ofRecord)
	}
	return `(` + q.pinned(b.Pin) + ` AND ` + q.billed(&b.Rulings, ofRecord) + `)`
}

func (b *Basis) billedBefore(q *query) string {
	return `(` + q.pinned(b.Since) + ` AND ` + q.billed(&b.SinceRulings, ofRecord) + `)`
}

// reported is what [Basis.measure] takes of one record.
func (b *Basis) reported(r *schemas.Record) schemas.Quantity {
	switch {
	case b.Line.Aggregate == price.Unique, b.countsRecords():
		return schemas.Whole(1)
	case b.Line.Meter == schemas.MeterUnits:
		return schemas.Whole(r.Units)
	case b.Line.Meter == schemas.MeterBytes:
		return schemas.Whole(r.Bytes)
	}
	return r.Meters[b.Line.Meter]
}

// takenOut finds the records of a time that were billed as of b.Since, and no longer are.
func (s *History) takenOut(ctx context.Context, b *Basis, within Range) (map[Identity]bool, error) {
	q := s.db.newQuery()
	return q.identities(ctx, `SELECT toString(stream), seq FROM distinct_records WHERE `+q.during(within.Quarters())+` AND `+q.endedIn(within)+
		b.conditions(q)+` AND `+b.billedBefore(q)+` AND NOT `+b.billedNow(q))
}

// deciding finds the record that sets each peak, last reading or unique value that some records have a part in.
// A line for several values of its by has a peak or a last reading for each.
func (s *History) deciding(ctx context.Context, b *Basis, records []schemas.Record) (map[Identity]bool, error) {
	q, l := s.db.newQuery(), &b.Line
	of := func(list string) string { return list + `[indexOf(meter_names, ` + q.text(l.Meter) + `)]` }
	rank, counted := `0`, `''`
	switch l.Aggregate {
	case price.Max:
		rank = of(recordAmounts)
	case price.Latest:
		rank = of(recordLatests)
	default:
		counted = q.dimension(l.Meter)
	}
	var groups []string
	for i := range records {
		group := records[i].Dimensions[l.By] + "\x00"
		if l.Aggregate == price.Unique {
			group += records[i].Dimensions[l.Meter]
		}
		groups = append(groups, group)
	}
	slices.Sort(groups)
	// Among equals the earliest decides, which no later record changes.
	return q.identities(ctx, `SELECT (argMax((name, seq), (place, -time_us, name, seq)) AS chosen).1, chosen.2 FROM `+onShards(`
		SELECT toString(stream) AS name, seq, time_us, `+rank+` AS place, concat(`+q.dimension(l.By)+`, char(0), `+counted+`) AS value_group
		FROM distinct_records WHERE `+q.during(b.Quarters())+` AND `+q.endedIn(b.Range)+b.conditions(q)+` AND `+b.billedNow(q)+`
			AND value_group IN `+q.names(slices.Compact(groups)))+` GROUP BY value_group`)
}

// identities runs a query for streams and seqs.
func (q *query) identities(ctx context.Context, sql string) (map[Identity]bool, error) {
	found := map[Identity]bool{}
	return found, q.each(ctx, sql, func(row driver.Rows) error {
		var id Identity
		err := row.Scan(&id.Stream, &id.Seq)
		found[id] = true
		return err
	})
}
