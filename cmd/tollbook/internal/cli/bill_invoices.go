package cli

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/jsonstream"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/spill"
)

// invoicePages yields invoices a page at a time, each page with its credit notes, so that
// no command needs all of a month's in memory.
type invoicePages = iter.Seq2[api.InvoicePage, error]

// spilledInvoices keeps the invoices of one answer, each as JSON, outside memory.
type spilledInvoices struct{ spill.List[[]byte] }

// readWithInvoices reads an answer whose "invoices" may be a whole month's. They go into a list, and the rest is returned.
func readWithInvoices[T any](body io.Reader, into *spilledInvoices) (T, error) {
	envelope, err := jsonstream.Decode[T](body, jsonstream.Arrays{"invoices": func(inv json.RawMessage) error { return into.Add(inv) }})
	if err != nil {
		err = fmt.Errorf("reading the server's answer: %w", err)
	}
	return envelope, err
}

// pages yields the invoices, and then the credit notes.
func (s *spilledInvoices) pages(credits []billing.CreditNote) invoicePages {
	return func(yield func(api.InvoicePage, error) bool) {
		for batch, err := range s.Batches(api.MaxInvoices) {
			page := api.InvoicePage{Invoices: make([]billing.Invoice, len(batch))}
			for i := 0; i < len(batch) && err == nil; i++ {
				err = json.Unmarshal(batch[i], &page.Invoices[i])
			}
			if !yield(page, err) || err != nil {
				return
			}
		}
		yield(api.InvoicePage{CreditNotes: credits}, nil)
	}
}

// listInvoices fetches the invoices of a period and a tenant, either of which may be empty, in as much detail as out will show.
func listInvoices(ctx context.Context, c *client.Client, out *printer, period, tenant string) invoicePages {
	header := map[string]string{}
	if out.format.value == "table" && tenant == "" { // one row for each invoice
		header["Prefer"] = api.PreferBrief
	}
	return func(yield func(api.InvoicePage, error) bool) {
		for after := ""; ; {
			page, err := getRecordsWith[api.InvoicePage](ctx, c, "invoices", map[string]string{
				"period": period, "tenant": tenant, "limit": strconv.Itoa(api.MaxInvoices), "after": after,
			}, header)
			if !yield(page, err) || err != nil || page.Next == "" {
				return
			}
			after = page.Next
		}
	}
}

func showInvoices(out *printer, pages invoicePages, inFull bool) error {
	return invoiceOutput[api.InvoicePage]{pages: pages, inFull: inFull, envelope: func(credits []billing.CreditNote) api.InvoicePage {
		return api.InvoicePage{Invoices: []billing.Invoice{}, CreditNotes: credits}
	}}.show(out)
}

// invoiceOutput is a result that has invoices.
type invoiceOutput[T any] struct {
	pages invoicePages
	// envelope returns the JSON that goes around the invoices, given the credit notes. Its own "invoices" must be empty.
	envelope func([]billing.CreditNote) T
	heading  func(page) // if set, it goes above the invoices in the text
	inFull   bool       // the text has each invoice's lines, and not only one row for it

	seen func(*billing.Invoice) // show sets it
}

// show is [show] for invoices, which it writes as they come.
func (o invoiceOutput[T]) show(out *printer) error {
	w := bufio.NewWriter(out.stdout)
	var uncharged billing.Uncharged
	o.seen = func(inv *billing.Invoice) { uncharged.Add(inv.Uncharged) }
	var err error
	switch out.format.value {
	case "json":
		err = o.writeJSON(w)
	case "csv":
		err = o.writeCSV(w)
	default:
		err = o.writeText(page{w})
	}
	if err != nil {
		return err
	}
	notices := unchargedNotices(uncharged)
	if out.format.value == "table" && len(notices) > 0 {
		page{w}.line("\n%s", strings.Join(notices, "\n"))
	}
	err = w.Flush() // which also reports an earlier write's failure
	for i := 0; i < len(notices) && out.format.value == "csv"; i++ {
		out.say("%s", notices[i])
	}
	return asOutputError(err)
}

func unchargedNotices(u billing.Uncharged) (notices []string) {
	for _, entry := range u.Unpriced {
		notices = append(notices, "UNPRICED: no charge prices "+printable(entry.String())+".")
	}
	if len(u.Unread) > 0 {
		notices = append(notices, "UNREAD: a meter could not be read, and is not billed: "+printable(u.UnreadText())+". See `tollbook history --unread`.")
	}
	return notices
}

// each visits every invoice, and returns the credit notes.
func (o invoiceOutput[T]) each(visit func(*billing.Invoice)) ([]billing.CreditNote, error) {
	credits := []billing.CreditNote{}
	for page, err := range o.pages {
		if err != nil {
			return nil, err
		}
		for i := range page.Invoices {
			o.seen(&page.Invoices[i])
			visit(&page.Invoices[i])
		}
		credits = append(credits, page.CreditNotes...)
	}
	return credits, nil
}

func (o invoiceOutput[T]) writeJSON(out *bufio.Writer) error {
	const opening, indent = "\n  \"invoices\": [", "    "
	before, _, _ := strings.Cut(indented(o.envelope(nil), ""), opening)
	_, _ = out.WriteString(before + opening)
	separator, closing := "\n", ""
	credits, err := o.each(func(inv *billing.Invoice) {
		_, _ = out.WriteString(separator + indent + indented(inv, indent))
		separator, closing = ",\n", "\n  "
	})
	if err != nil {
		return err
	}
	_, after, _ := strings.Cut(indented(o.envelope(credits), ""), opening)
	_, _ = out.WriteString(closing + after + "\n")
	return nil
}

func indented[T any](value T, prefix string) string {
	var out strings.Builder
	_ = jsonEncoder(&out, prefix).Encode(value) // a value that was decoded from JSON always encodes
	return strings.TrimSuffix(out.String(), "\n")
}

// writeCSV writes a row for each line and each credit note, so its amounts sum to what is owed.
func (o invoiceOutput[T]) writeCSV(out *bufio.Writer) error {
	rows := newCSV(out, "number", "tenant", "period", "currency", "id", "kind", "name", "code", "from", "to", "quantity", "unit_price", "amount", "amount_minor", "corrects")
	credits, err := o.each(func(inv *billing.Invoice) {
		for _, l := range inv.Lines {
			rows.add(text(cmp.Or(inv.Number, "provisional")), text(inv.Tenant), text(inv.Period), text(inv.Currency), text(l.ID), text(l.Kind), text(l.Name), text(l.Code),
				timestamp(l.From), timestamp(l.To), quantity(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount), number(l.AmountMinor), text(l.Corrects))
		}
		if inv.Void != nil {
			takeBack := price.Fixed("void", inv.Number+" is "+inv.Void.String()+": "+inv.Void.Reason, -inv.TotalMinor, inv.Currency)
			rows.add(text(inv.Number), text(inv.Tenant), text(inv.Period), text(inv.Currency), text(inv.Number+".void"), text(takeBack.Kind), text(takeBack.Name), cell{},
				cell{}, cell{}, number(1), decimal(takeBack.Amount), decimal(takeBack.Amount), number(takeBack.AmountMinor), cell{})
		}
	})
	if err != nil {
		return err
	}
	for _, n := range credits {
		rows.add(text(n.Invoice), text(n.Tenant), text(n.Period), text(n.Currency), text(n.Number), text("credit"), text(n.Reason), cell{},
			cell{}, cell{}, number(1), decimal("-"+n.Amount), decimal("-"+n.Amount), number(-n.AmountMinor), cell{})
		if n.Void {
			rows.add(text(n.Invoice), text(n.Tenant), text(n.Period), text(n.Currency), text(n.Number+".void"), text("void"), text(n.Number+" is void with "+n.Invoice), cell{},
				cell{}, cell{}, number(1), decimal(n.Amount), decimal(n.Amount), number(n.AmountMinor), cell{})
		}
	}
	return asOutputError(rows.flush())
}

func (o invoiceOutput[T]) writeText(p page) error {
	if o.heading != nil {
		o.heading(p)
	}
	t, totals := newLongTable("number", "tenant", "period", "corrections", "total", "currency"), invoiceTotals{}
	defer t.rows.Close()
	voids := newTable("number", "replaced_by", "reason")
	credits, err := o.each(func(inv *billing.Invoice) {
		if o.inFull {
			if t.rows.Len() > 0 {
				p.line("")
			}
			printInvoice(p, inv)
		}
		t.add(markVoid(cmp.Or(inv.Number, "provisional"), inv.Void != nil), text(inv.Tenant), text(inv.Period), corrections(inv), decimal(inv.Total), text(inv.Currency))
		if totals.add(inv); inv.Void != nil {
			voids.add(text(inv.Number), text(strings.Join(inv.Void.ReplacedBy, " ")), text(inv.Void.Reason))
		}
	})
	switch {
	case err != nil:
		return err
	case t.rows.Len() == 0:
		p.line("No invoices.")
	case !o.inFull:
		if err := p.longTable(t); err != nil {
			return err
		}
		p.line("%s: %s.", human.Count(t.rows.Len(), "invoice"), totals)
		p.section("Void, and not in that sum:", voids)
	}
	p.section("Credit notes:", creditTable(credits))
	return nil
}

// corrections is the sum of an invoice's corrections, or blank if it has none.
func corrections(inv *billing.Invoice) cell {
	sum := decimal("")
	var minor int64
	for _, l := range inv.Lines {
		if l.Kind == price.Correction {
			minor += l.AmountMinor
			sum = decimal(price.Format(minor, inv.Currency))
		}
	}
	return sum
}

// invoiceTotals sums each currency. Each total fits an int64, but their sum need not.
type invoiceTotals map[string]*big.Rat

func (sums invoiceTotals) add(inv *billing.Invoice) {
	if total, ok := new(big.Rat).SetString(inv.Total); ok {
		if inv.Void != nil {
			total.SetInt64(0)
		}
		sums[inv.Currency] = total.Add(total, cmp.Or(sums[inv.Currency], new(big.Rat)))
	}
}

func (sums invoiceTotals) String() string {
	var totals []string
	for _, currency := range slices.Sorted(maps.Keys(sums)) {
		decimals, _ := price.MinorUnits(currency)
		totals = append(totals, sums[currency].FloatString(decimals)+" "+currency)
	}
	return strings.Join(totals, ", ")
}

func creditTable(notes []billing.CreditNote) *table {
	t := newTable("number", "invoice", "tenant", "period", "amount", "currency", "id", "reason")
	for _, n := range notes {
		t.add(markVoid(n.Number, n.Void), text(n.Invoice), text(n.Tenant), text(n.Period), decimal(n.Amount), text(n.Currency), text(n.ID), text(n.Reason))
	}
	return t
}

func printInvoice(p page, inv *billing.Invoice) {
	p.line("%s for %s, %s (%s)", cmp.Or(inv.Number, "Provisional invoice"), text(inv.Tenant), inv.Period, inv.Timezone)
	printStanding(p, inv)
	t := newLineTable()
	for _, l := range inv.Lines {
		t.addInvoiced(l, inv.Timezone)
	}
	t.addTotal(inv.Total, inv.Currency)
	printLines(p, t)
	if inv.Commitment != nil {
		p.line("%s", inv.Commitment)
	}
}

// lineTable is an invoice's lines for people, each with its tiers or changes below it.
type lineTable struct{ *table }

func newLineTable() lineTable {
	return lineTable{newTable("line", "name", "days", "quantity", "unit_price", "amount")}
}

func (t lineTable) addLine(id, days string, l price.Line) {
	t.add(text(id), text(l.Name), text(days), quantity(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount))
	detail := func(what string, n price.Quantity, unitPrice string) {
		t.add(cell{}, text("  "+what), cell{}, quantity(n), decimal(unitPrice), cell{})
	}
	if !l.Included.IsZero() {
		detail("included", l.Included, "0")
	}
	for i, tier := range l.Tiers {
		switch {
		case tier.Size > 0:
			detail("packages of "+human.Number(tier.Size), tier.Quantity, tier.UnitPrice)
		case l.TierIsBounded(i):
			detail("tier up to "+human.Number(tier.UpTo), tier.Quantity, tier.UnitPrice)
		default:
			detail("last tier", tier.Quantity, tier.UnitPrice)
		}
		if tier.Flat != "" {
			detail("its flat fee", price.Count(1), tier.Flat)
		}
	}
}

func (t lineTable) addInvoiced(l billing.Line, zone string) {
	t.addLine(l.ID, localDays(l.From, l.To, zone), l.Line)
	for _, c := range l.Changes {
		name := "  " + printable(c.Name) + ", was " + human.Quantity(c.WasQuantity) + " for " + c.WasAmount + ", now " + human.Quantity(c.Quantity) + " for " + c.Amount
		t.add(text(c.ID), text(name), text(localDays(c.From, c.To, zone)), cell{}, cell{}, cell{})
	}
	for _, d := range l.Draws {
		t.addNote(d.Label() + ": " + d.Amount)
	}
	t.addNote(l.Working())
}

// addNote adds a remark, if there is one, below a line.
func (t lineTable) addNote(note string) {
	if note != "" {
		t.add(cell{}, text("  "+note), cell{}, cell{}, cell{}, cell{})
	}
}

func (t lineTable) addTotal(total, currency string) {
	t.add(cell{}, text("Total, "+currency), cell{}, cell{}, cell{}, decimal(total))
}

// printLines leaves out empty columns, which a quote or a preview has.
func printLines(p page, t lineTable) { p.table(t.only(t.filled(t.columns...))) }

// localDays writes the first and the last day of a range, as the tenant's calendar has them.
func localDays(from, to time.Time, zone string) string {
	location, err := time.LoadLocation(zone)
	if err != nil {
		location = time.UTC
	}
	return from.In(location).Format("2 Jan") + " to " + to.Add(-time.Microsecond).In(location).Format("2 Jan")
}
