package billing

import (
	"context"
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
// correction, or one of its changes, are those that came late. A base or a
// minimum has none: Part gives its price and its days.
type Explanation struct {
	Invoice  string `json:"invoice"`
	Tenant   string `json:"tenant"`
	Timezone string `json:"timezone"`
	Line     Line   `json:"line"`
	Part     *Part  `json:"part,omitempty"`
	// Quantity is of Meter. The days, the routes and the credentials each sum to it.
	Meter    string `json:"meter"`
	Quantity int64  `json:"quantity"`
	books.Breakdown
	books.HistoryPage
	// Retired is the UTC days whose raw records have been dropped. They still count in the breakdown.
	Retired []string `json:"retired"`
}

// Explain reads the usage as it was pinned, whatever has arrived since.
func (l *Ledger) Explain(ctx context.Context, q ExplainQuery) (Explanation, error) {
	e := Explanation{
		Breakdown:   books.Breakdown{Days: []books.Share{}, Routes: []books.Share{}, Credentials: []books.Share{}},
		HistoryPage: books.HistoryPage{Records: []schemas.Record{}}, Retired: []string{},
	}
	basis, err := l.findLine(ctx, q, &e)
	if err != nil || basis.Meter == "" {
		return e, err
	}
	e.Meter = basis.Meter
	if q.After == "" {
		if e.Breakdown, err = l.usage.BreakDown(ctx, basis, e.Timezone); err != nil {
			return e, err
		}
		for _, day := range e.Days {
			e.Quantity += day.Quantity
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

// findLine fills in what the invoice itself says, and returns a basis with no meter if no usage is behind the line.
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
	basis = books.Basis{Range: between(line.From, line.To), Tenant: inv.Tenant, APIs: line.APIs, Meter: line.Meter}
	switch j := slices.IndexFunc(line.Changes, func(c Change) bool { return c.ID == q.ID }); {
	case j >= 0:
		c := line.Changes[j]
		basis.Range, basis.APIs, basis.Meter, e.Line.Changes = between(c.From, c.To), c.APIs, c.Meter, []Change{c}
	case q.ID != line.ID:
		return basis, noLine
	case line.Kind == price.Correction:
		basis.Meter = schemas.MeterRequests
	default:
		line.Pin = inv.Pin
		e.Part = inv.partFor(&line)
	}
	pin, err := l.Pin(ctx, line.Pin)
	basis.Pin = pin.Usage
	if err == nil && line.SincePin != 0 {
		pin, err = l.Pin(ctx, line.SincePin)
		basis.Since = pin.Usage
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
			p.From, p.Days = joined.From, joined.Days+p.Days
		}
		joined = &p
	}
	return joined
}
