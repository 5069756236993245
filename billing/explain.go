package billing

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// ExplainQuery asks what is behind a line, or behind one change of a correction.
type ExplainQuery struct {
	ID string
	// Tenant, if set, makes every other tenant's line [ErrNotFound].
	Tenant string
	// Limit and After page the records. A later page leaves out the breakdown.
	Limit int
	After string
}

// Explanation is a line, and the usage behind it.
//
// Behind a usage line are the billable records that its charge covers. Behind a
// correction, or one of its changes, are those that came late, or were excluded or put back. A base or a
// minimum has none: Part gives its price and its days. Nor has a prepaid line, which lists its draws,
// nor a discount or a true-up, which each say what they were worked out from.
type Explanation struct {
	Invoice  string `json:"invoice"`
	Tenant   string `json:"tenant"`
	Timezone string `json:"timezone"`
	// Void and Replaces are the invoice's.
	Void     *Void  `json:"void,omitempty"`
	Replaces string `json:"replaces,omitempty"`
	Line     Line   `json:"line"`
	Part     *Part  `json:"part,omitempty"`
	// Quantity is of Meter. If it is a sum, the days and the routes each add up to it.
	Meter     string          `json:"meter"`
	Aggregate price.Aggregate `json:"aggregate,omitempty"`
	Quantity  json.Number     `json:"quantity"`
	books.Breakdown
	books.HistoryPage
	// Retired is the UTC days whose raw records have been dropped. They still count in the breakdown.
	Retired []string `json:"retired"`
}

// Explain reads the usage as it was pinned, whatever has arrived since.
func (l *Ledger) Explain(ctx context.Context, q ExplainQuery) (Explanation, error) {
	e := Explanation{
		Breakdown:   books.Breakdown{Days: []books.Share{}, Routes: []books.Share{}, Credentials: []books.Share{}},
		HistoryPage: books.HistoryPage{Records: []schemas.Record{}}, Retired: []string{}, Quantity: "0",
	}
	basis, err := l.findLine(ctx, q, &e)
	if err != nil || e.Meter == "" {
		return e, err
	}
	if e.Aggregate = basis.Line.Aggregate; q.After == "" {
		if e.Breakdown, err = l.usage.BreakDown(ctx, basis, e.Timezone); err != nil {
			return e, err
		}
		if e.Aggregate == "" {
			e.Quantity = books.SumOf(e.Days)
		}
		if basis.Line.Meter == "" && slices.ContainsFunc(e.Routes, func(s books.Share) bool { return strings.HasPrefix(s.Key, books.EventPrefix) }) {
			e.Meter = "records"
		}
	}
	frozen, err := l.catalog.FrozenDays(ctx, basis.Range)
	if err != nil {
		return e, err
	}
	for _, day := range frozen {
		e.Retired = append(e.Retired, day.Format(time.DateOnly))
	}
	e.HistoryPage, err = l.records.Behind(ctx, basis, q.Limit, q.After)
	return e, err
}

// QuantityOf returns what one of the records adds to the quantity or, if that is no sum, what it reported.
func (e *Explanation) QuantityOf(r *schemas.Record) schemas.Quantity {
	n, metered := r.Meters[e.Meter]
	switch {
	case e.Aggregate == price.Unique:
	case e.Meter == schemas.MeterUnits:
		return schemas.Whole(r.Units)
	case e.Meter == schemas.MeterBytes:
		return schemas.Whole(r.Bytes)
	case metered:
		return n
	}
	return schemas.Whole(1)
}

// findLine fills in what the invoice itself says. It leaves e with no meter if no usage is behind the line.
func (l *Ledger) findLine(ctx context.Context, q ExplainQuery, e *Explanation) (basis books.Basis, err error) {
	noLine := fmt.Errorf("line %.60q: %w; an id such as INV-000012.3 is the invoice's number and the line's", q.ID, ErrNotFound)
	number, _, _ := strings.Cut(q.ID, ".")
	inv, err := l.Invoice(ctx, number)
	if errors.Is(err, ErrNotFound) || err == nil && q.Tenant != "" && q.Tenant != inv.Tenant {
		return basis, noLine
	}
	if err != nil {
		return basis, err
	}
	i := slices.IndexFunc(inv.Lines, func(l Line) bool { return strings.HasPrefix(q.ID+".", l.ID+".") })
	if i < 0 {
		return basis, noLine
	}
	line := inv.Lines[i]
	e.Invoice, e.Tenant, e.Timezone, e.Line = inv.Number, inv.Tenant, inv.Timezone, line
	e.Void, e.Replaces = inv.Void, inv.Replaces
	basis = books.Basis{Range: between(line.From, line.To), Tenant: inv.Tenant, Line: line.Line}
	switch j := slices.IndexFunc(line.Changes, func(c Change) bool { return c.ID == q.ID }); {
	case j >= 0:
		c := line.Changes[j]
		basis.Range, basis.Line, e.Line.Changes = between(c.From, c.To), c.Line, []Change{c}
		if e.Meter = c.Meter; c.Aggregate != "" {
			e.Quantity = json.Number(c.Added())
		}
	case q.ID != line.ID:
		return basis, noLine
	case line.Kind == price.Prepaid, line.Kind == price.Commit:
		return basis, nil
	case line.Kind == price.Correction:
		e.Meter = schemas.MeterRequests
	default:
		line.Pin = inv.Pin
		if e.Meter, e.Part = line.Meter, inv.partFor(&line); line.Aggregate != "" {
			e.Quantity = json.Number(line.Quantity.String())
		}
	}
	rulingsAsOf, err := l.rulingsBehind(ctx, &inv, &line)
	if err != nil {
		return basis, err
	}
	if line.Pin == 0 { // it takes back other invoices' lines, and no records are behind it
		e.Meter = ""
		return basis, nil
	}
	pin, err := l.Pin(ctx, line.Pin)
	basis.Pin, basis.Rulings = pin.Usage, rulingsAsOf(pin.Exclusions)
	if err == nil && line.SincePin != 0 {
		pin, err = l.Pin(ctx, line.SincePin)
		basis.Since, basis.SinceRulings = pin.Usage, rulingsAsOf(pin.Exclusions)
	}
	return basis, err
}

// partFor returns the parts that a line is for as one, with the last one's price.
func (inv *Invoice) partFor(l *Line) (joined *Part) {
	for _, p := range inv.Parts {
		if p.From.Before(l.From) || p.To.After(l.To) {
			continue
		}
		if joined != nil {
			p.From, p.Days, p.Billable = joined.From, joined.Days+p.Days, slices.Concat(joined.Billable, p.Billable)
		}
		joined = &p
	}
	return joined
}
