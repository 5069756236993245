package billing

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// ExplainQuery asks what is behind a line, or behind one change of a correction.
type ExplainQuery struct {
	ID string
	// Tenant, if set, makes every other tenant's line [ErrNotFound]. A line of an estimate needs it.
	Tenant string
	Only   Only
	// Limit and After page the records. A later page leaves out the breakdown.
	Limit int
	After string
}

// Only keeps an explanation to some keys of its breakdown. An empty field keeps all.
type Only struct {
	Day        string `json:"day,omitempty"`
	Route      string `json:"route,omitempty"`
	Credential string `json:"credential,omitempty"`
}

// Explanation is a line, and the usage behind it.
//
// Behind a usage line are the billable records that its charge covers. Behind a
// correction, or one of its changes, are those that came late, or were excluded or put back. A base or a
// minimum has none: Part gives its price and its days. Nor has a prepaid line, which lists its draws,
// nor a discount or a true-up, which each say what they were worked out from.
type Explanation struct {
	Invoice  string `json:"invoice" doc:"Empty for a line of an estimate."`
	Period   Period `json:"period"`
	Tenant   string `json:"tenant"`
	Timezone string `json:"timezone"`
	// Void and Replaces are the invoice's.
	Void     *Void  `json:"void,omitempty"`
	Replaces string `json:"replaces,omitempty"`
	Line     Line   `json:"line"`
	Part     *Part  `json:"part,omitempty"`
	Only     Only   `json:"only,omitzero"`
	// Quantity is of Meter. If it is a sum, the days and the routes each add up to it.
	Meter     string          `json:"meter"`
	Aggregate price.Aggregate `json:"aggregate,omitempty"`
	Quantity  json.Number     `json:"quantity"`
	books.Breakdown
	books.BehindPage
	// Retired is the UTC days whose raw records have been dropped. They still count in the breakdown.
	Retired []string `json:"retired"`

	basis books.Basis
}

// Explain reads an invoice's usage as it was pinned, whatever has arrived since, and an estimate's as it is now.
func (l *Ledger) Explain(ctx context.Context, q ExplainQuery) (Explanation, error) {
	e := Explanation{
		Breakdown:  books.Breakdown{Days: []books.Share{}, Routes: []books.Share{}, Credentials: []books.Share{}},
		BehindPage: books.BehindPage{HistoryPage: books.HistoryPage{Records: []schemas.Record{}}, Quantities: []json.Number{}}, Retired: []string{}, Quantity: "0",
	}
	inv, line, err := l.findLine(ctx, q)
	if err == nil {
		err = l.describe(ctx, &inv, line, q.ID, &e)
	}
	if err != nil || e.Meter == "" {
		return e, err
	}
	if err := e.keepTo(q.Only); err != nil {
		return e, err
	}
	if q.After == "" {
		if e.Breakdown, err = l.usage.BreakDown(ctx, e.basis, e.Timezone); err != nil {
			return e, err
		}
		e.takeQuantity()
	}
	frozen, err := l.catalog.FrozenDays(ctx, e.basis.Range)
	if err != nil {
		return e, err
	}
	for _, day := range frozen {
		e.Retired = append(e.Retired, day.Format(time.DateOnly))
	}
	e.BehindPage, err = l.records.Behind(ctx, e.basis, q.Limit, q.After)
	return e, err
}

// NextRecords replaces an explanation's records with the page after them. e must come from [Ledger.Explain].
func (l *Ledger) NextRecords(ctx context.Context, e *Explanation, limit int) (err error) {
	e.BehindPage, err = l.records.Behind(ctx, e.basis, limit, e.Next)
	return err
}

func (e *Explanation) keepTo(only Only) error {
	e.Only, e.basis.Route, e.basis.Credential = only, only.Route, only.Credential
	if only.Day == "" {
		return nil
	}
	day, err := time.Parse(time.DateOnly, only.Day)
	if err != nil {
		return fmt.Errorf("%w: %.40q is not a day; write one such as 2026-11-30", ErrInvalid, only.Day)
	}
	zone, err := time.LoadLocation(e.Timezone)
	if err != nil {
		return err
	}
	start := func(t time.Time) int64 {
		return civil.Date{Year: t.Year(), Month: t.Month(), Day: t.Day()}.Midnight(zone).UnixMicro()
	}
	r := &e.basis.Range
	if r.FromUS, r.ToUS = max(r.FromUS, start(day)), min(r.ToUS, start(day.AddDate(0, 0, 1))); r.FromUS >= r.ToUS {
		return fmt.Errorf("%w: %s is not one of the line's days", ErrInvalid, only.Day)
	}
	return nil
}

// takeQuantity has the quantity follow the breakdown, where that gives it.
func (e *Explanation) takeQuantity() {
	switch {
	case e.Aggregate == "", e.Only.Day != "":
		e.Quantity = books.SumOf(e.Days)
	case e.Only.Route != "":
		e.Quantity = books.SumOf(e.Routes)
	case e.Only.Credential != "":
		e.Quantity = books.SumOf(e.Credentials)
	}
	if e.basis.Line.Meter == "" && slices.ContainsFunc(e.Routes, func(s books.Share) bool { return strings.HasPrefix(s.Key, books.EventPrefix) }) {
		e.Meter = "records"
	}
}

// nameLines gives each line of a provisional invoice an id: its period, and a digest of what the line is for.
// The id stays the same while other lines come and go, and after the period has closed.
func (inv *Invoice) nameLines() {
	for i := range inv.Lines {
		l := &inv.Lines[i]
		l.ID = string(inv.Period) + "." + lineDigest(&l.Line, l.From, l.Currency, string(l.Corrects), l.Voided)
		for j := range l.Changes {
			c := &l.Changes[j]
			c.ID = l.ID + "." + lineDigest(&c.Line, c.From)
		}
	}
}

func lineDigest(l *price.Line, from time.Time, more ...string) string {
	return shortDigest(append(more, string(l.Kind), l.Code, l.Name, fmt.Sprint(from.Unix()))...)[:10]
}

// findLine returns the line that has the id, or one of whose changes may.
func (l *Ledger) findLine(ctx context.Context, q ExplainQuery) (Invoice, Line, error) {
	number, _, _ := strings.Cut(q.ID, ".")
	var invoices []Invoice
	period, err := ParsePeriod(number)
	switch {
	case err != nil:
		invoices = make([]Invoice, 1)
		invoices[0], err = l.Invoice(ctx, number)
	case q.Tenant == "":
		err = fmt.Errorf("%w: line %.60q is of an estimate, so name its tenant too", ErrInvalid, q.ID)
	default:
		invoices, err = l.Estimate(ctx, period, q.Tenant)
	}
	if errors.Is(err, ErrNotFound) {
		invoices = nil
	} else if err != nil {
		return Invoice{}, Line{}, err
	}
	for _, inv := range invoices {
		if inv.Number != number {
			inv.nameLines()
		}
		for _, line := range inv.Lines {
			if strings.HasPrefix(q.ID+".", line.ID+".") && (q.Tenant == "" || q.Tenant == inv.Tenant) {
				return inv, line, nil
			}
		}
	}
	return Invoice{}, Line{}, errNoLine(q.ID)
}

func errNoLine(id string) error {
	return fmt.Errorf("line %.60q: %w; an id such as INV-000012.3 is the invoice's number and the line's", id, ErrNotFound)
}

// describe fills in what the invoice itself says, and the basis. It leaves e with no meter if no usage is behind the line.
func (l *Ledger) describe(ctx context.Context, inv *Invoice, line Line, id string, e *Explanation) error {
	e.Invoice, e.Period, e.Tenant, e.Timezone, e.Line = inv.Number, inv.Period, inv.Tenant, inv.Timezone, line
	e.Void, e.Replaces = inv.Void, inv.Replaces
	e.basis = books.Basis{Range: between(line.From, line.To), Tenant: inv.Tenant, Line: line.Line}
	var change *Change
	switch j := slices.IndexFunc(line.Changes, func(c Change) bool { return c.ID == id }); {
	case j >= 0:
		change = &line.Changes[j]
		e.basis.Range, e.basis.Line, e.Line.Changes = between(change.From, change.To), change.Line, []Change{*change}
		if e.Meter = change.Meter; change.Aggregate != "" {
			e.Quantity = json.Number(change.Added())
		}
	case id != line.ID:
		return errNoLine(id)
	case line.Kind == price.Prepaid, line.Kind == price.Commit:
		return nil
	case line.Kind == price.Correction:
		e.Meter = schemas.MeterRequests
	default:
		line.Pin = inv.Pin
		if e.Meter, e.Part = line.Meter, inv.partFor(&line); line.Aggregate != "" {
			e.Quantity = json.Number(line.Quantity.String())
		}
	}
	live := line.Pin == 0 && inv.Provisional && line.Voided == ""
	if line.Pin == 0 && !live { // it takes back other invoices' lines, and no records are behind it
		e.Meter = ""
	}
	if e.Aggregate = e.basis.Line.Aggregate; e.Meter == "" {
		return nil
	}
	if err := l.pinBasis(ctx, inv, &line, &e.basis); err != nil {
		return err
	}
	// An amendment can add a charge or drop one with no change to the records. All of them then make the change.
	if change != nil && change.WasQuantity.IsZero() {
		e.basis.Since = nil
	} else if change != nil && change.Quantity.IsZero() && e.basis.Since != nil {
		e.basis.Pin = &books.Pin{}
	}
	return nil
}

// pinBasis says which records a line was priced from. One with no pin is priced from all that have arrived.
func (l *Ledger) pinBasis(ctx context.Context, inv *Invoice, line *Line, basis *books.Basis) error {
	rulingsAsOf, err := l.rulingsBehind(ctx, inv, line)
	if err != nil {
		return err
	}
	if basis.Rulings = rulingsAsOf(math.MaxInt64); line.Pin != 0 {
		pin, err := l.Pin(ctx, line.Pin)
		if err != nil {
			return err
		}
		basis.Pin, basis.Rulings = pin.Usage, rulingsAsOf(pin.Exclusions)
	}
	if line.SincePin == 0 {
		return nil
	}
	pin, err := l.Pin(ctx, line.SincePin)
	basis.Since, basis.SinceRulings = pin.Usage, rulingsAsOf(pin.Exclusions)
	return err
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
