package cli

import (
	"bufio"
	"cmp"
	"context"
	"iter"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// invoicePages yields invoices a page at a time, each page with its credit notes, so that
// no command needs all of a month's in memory.
type invoicePages = iter.Seq2[api.InvoicePage, error]

func onePage(invoices []billing.Invoice, credits []billing.CreditNote) invoicePages {
	return func(yield func(api.InvoicePage, error) bool) {
		yield(api.InvoicePage{Invoices: invoices, CreditNotes: credits}, nil)
	}
}

// listInvoices fetches the invoices of a period and a tenant, either of which may be empty.
func listInvoices(ctx context.Context, c *client.Client, period, tenant string) invoicePages {
	return func(yield func(api.InvoicePage, error) bool) {
		for after := ""; ; {
			page, err := getRecords[api.InvoicePage](ctx, c, "invoices", map[string]string{
				"period": period, "tenant": tenant, "limit": strconv.Itoa(api.MaxInvoices), "after": after,
			})
			if !yield(page, err) || err != nil || page.Next == "" {
				return
			}
			after = page.Next
		}
	}
}

// invoiceOutput is a result that has invoices.
type invoiceOutput[T any] struct {
	pages invoicePages
	// around is the rest of the JSON, given the credit notes. Its own "invoices" must be empty.
	around func([]billing.CreditNote) T
	// heading, if set, goes above the invoices for people, who see each inFull or as one row.
	heading func(page)
	inFull  bool
}

// show is [show] for invoices, which it writes as they come.
func (o invoiceOutput[T]) show(a *app) error {
	out := bufio.NewWriter(a.stdout)
	var err error
	switch a.format.value {
	case "json":
		err = o.writeJSON(out)
	case "csv":
		err = o.writeCSV(out)
	default:
		err = o.writeText(page{out})
	}
	if err != nil {
		return err
	}
	return wrote(out.Flush()) // which also reports an earlier write's failure
}

// each visits every invoice, and returns the credit notes.
func (o invoiceOutput[T]) each(visit func(*billing.Invoice)) ([]billing.CreditNote, error) {
	credits := []billing.CreditNote{}
	for page, err := range o.pages {
		if err != nil {
			return nil, err
		}
		for i := range page.Invoices {
			visit(&page.Invoices[i])
		}
		credits = append(credits, page.CreditNotes...)
	}
	return credits, nil
}

func (o invoiceOutput[T]) writeJSON(out *bufio.Writer) error {
	const opening, indent = "\n  \"invoices\": [", "    "
	before, _, _ := strings.Cut(indented(o.around(nil), ""), opening)
	_, _ = out.WriteString(before + opening)
	separator, closing := "\n", ""
	credits, err := o.each(func(inv *billing.Invoice) {
		_, _ = out.WriteString(separator + indent + indented(inv, indent))
		separator, closing = ",\n", "\n  "
	})
	if err != nil {
		return err
	}
	_, after, _ := strings.Cut(indented(o.around(credits), ""), opening)
	_, _ = out.WriteString(closing + after + "\n")
	return nil
}

func indented[T any](value T, prefix string) string {
	var out strings.Builder
	_ = jsonEncoder(&out, prefix).Encode(value) // it was decoded from JSON
	return strings.TrimSuffix(out.String(), "\n")
}

// writeCSV has a row for each line and each credit note, so its amounts sum to what is owed.
func (o invoiceOutput[T]) writeCSV(out *bufio.Writer) error {
	rows := newCSV(out, "number", "tenant", "period", "currency", "id", "kind", "name", "code", "from", "to", "quantity", "unit_price", "amount", "amount_minor", "corrects")
	credits, err := o.each(func(inv *billing.Invoice) {
		for _, l := range inv.Lines {
			rows.add(text(cmp.Or(inv.Number, "provisional")), text(inv.Tenant), text(inv.Period), text(inv.Currency), text(l.ID), text(l.Kind), text(l.Name), text(l.Code),
				instant(l.From), instant(l.To), number(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount), number(l.AmountMinor), text(l.Corrects))
		}
	})
	if err != nil {
		return err
	}
	for _, n := range credits {
		rows.add(text(n.Invoice), text(n.Tenant), text(n.Period), text(n.Currency), text(n.Number), text("credit"), text(n.Reason), cell{},
			cell{}, cell{}, number(1), decimal("-"+n.Amount), decimal("-"+n.Amount), number(-n.AmountMinor), cell{})
	}
	return wrote(rows.flush())
}

func (o invoiceOutput[T]) writeText(p page) error {
	if o.heading != nil {
		o.heading(p)
	}
	t, totals := newTable("number", "tenant", "period", "corrections", "total", "currency"), invoiceTotals{}
	credits, err := o.each(func(inv *billing.Invoice) {
		if o.inFull {
			if len(t.rows) > 0 {
				p.line("")
			}
			p.invoice(inv)
		}
		t.add(text(cmp.Or(inv.Number, "provisional")), text(inv.Tenant), text(inv.Period), corrections(inv), decimal(inv.Total), text(inv.Currency))
		totals.add(inv)
	})
	switch {
	case err != nil:
		return err
	case len(t.rows) == 0:
		p.line("No invoices.")
	case !o.inFull:
		p.table(t)
		p.line("%s: %s.", human.Count(len(t.rows), "invoice"), totals)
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
