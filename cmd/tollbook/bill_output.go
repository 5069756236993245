package main

import (
	"cmp"
	"maps"
	"math/big"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/price"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/human"
)

// decimal is an amount or a price. It is no user's text, so its minus sign stays a sign.
func decimal(digits string) cell { return cell{shown: digits, exact: digits, numeric: true} }

func words(status billing.Status) string { return strings.ReplaceAll(string(status), "_", " ") }

// invoiceRows has a row for each line and each credit note, so its amounts sum to what is owed.
func invoiceRows(invoices []billing.Invoice, credits []billing.CreditNote) *table {
	t := newTable("number", "tenant", "period", "currency", "id", "kind", "name", "code", "from", "to", "quantity", "unit_price", "amount", "amount_minor", "corrects")
	for _, inv := range invoices {
		for _, l := range inv.Lines {
			t.add(text(cmp.Or(inv.Number, "provisional")), text(inv.Tenant), text(inv.Period), text(inv.Currency), text(l.ID), text(l.Kind), text(l.Name), text(l.Code),
				moment(l.From.UnixMicro()), moment(l.To.UnixMicro()), number(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount), number(l.AmountMinor), text(l.Corrects))
		}
	}
	for _, n := range credits {
		t.add(text(n.Invoice), text(n.Tenant), text(n.Period), text(n.Currency), text(n.Number), text("credit"), text(n.Reason), cell{},
			cell{}, cell{}, number(1), decimal("-"+n.Amount), decimal("-"+n.Amount), number(-n.AmountMinor), cell{})
	}
	return t
}

func creditTable(notes []billing.CreditNote) *table {
	t := newTable("number", "invoice", "tenant", "period", "amount", "currency", "id", "reason")
	for _, n := range notes {
		t.add(text(n.Number), text(n.Invoice), text(n.Tenant), text(n.Period), decimal(n.Amount), text(n.Currency), text(n.ID), text(n.Reason))
	}
	return t
}

// invoices prints a row for each invoice, or each in full.
func (p page) invoices(invoices []billing.Invoice, credits []billing.CreditNote, inFull bool) {
	switch {
	case len(invoices) == 0:
		p.line("No invoices.")
	case inFull:
		for i, inv := range invoices {
			if i > 0 {
				p.line("")
			}
			p.invoice(inv)
		}
	default:
		t := newTable("number", "tenant", "period", "corrections", "total", "currency")
		for _, inv := range invoices {
			corrections := decimal("")
			var minor int64
			for _, l := range inv.Lines {
				if l.Kind == price.Correction {
					minor += l.AmountMinor
					corrections = decimal(price.Format(minor, inv.Currency))
				}
			}
			t.add(text(cmp.Or(inv.Number, "provisional")), text(inv.Tenant), text(inv.Period), corrections, decimal(inv.Total), text(inv.Currency))
		}
		p.table(t)
		p.line("%s: %s.", human.Count(len(invoices), "invoice"), strings.Join(invoiceTotals(invoices), ", "))
	}
	p.section("Credit notes:", creditTable(credits))
}

// invoiceTotals sums each currency. Each total fits an int64, but their sum need not.
func invoiceTotals(invoices []billing.Invoice) (totals []string) {
	sums := map[string]*big.Rat{}
	for _, inv := range invoices {
		sum := cmp.Or(sums[inv.Currency], new(big.Rat))
		if total, ok := new(big.Rat).SetString(inv.Total); ok {
			sums[inv.Currency] = sum.Add(sum, total)
		}
	}
	for _, currency := range slices.Sorted(maps.Keys(sums)) {
		decimals, _ := rules.MinorUnits(currency)
		totals = append(totals, sums[currency].FloatString(decimals)+" "+currency)
	}
	return totals
}

func (p page) invoice(inv billing.Invoice) {
	p.line("%s for %s, %s (%s)", cmp.Or(inv.Number, "Provisional invoice"), text(inv.Tenant), inv.Period, inv.Timezone)
	t := newLineTable()
	for _, l := range inv.Lines {
		t.addInvoiced(l, inv.Timezone)
	}
	t.addTotal(inv.Total, inv.Currency)
	p.lines(t)
}

// lineTable is lines for people, each with its tiers or changes below it.
type lineTable struct{ *table }

func newLineTable() lineTable {
	return lineTable{newTable("line", "name", "days", "quantity", "unit_price", "amount")}
}

func (t lineTable) addLine(id, days string, l price.Line) {
	t.add(text(id), text(l.Name), text(days), number(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount))
	detail := func(what string, quantity uint64, unitPrice string) {
		t.add(cell{}, text("  "+what), cell{}, number(quantity), decimal(unitPrice), cell{})
	}
	if l.Included > 0 {
		detail("included", l.Included, "0")
	}
	for i, tier := range l.Tiers {
		switch {
		case tier.Size > 0:
			detail("packages of "+human.Number(tier.Size), tier.Quantity, tier.UnitPrice)
		case tier.UpTo > 0 || i < len(l.Tiers)-1:
			detail("tier up to "+human.Number(tier.UpTo), tier.Quantity, tier.UnitPrice)
		default:
			detail("last tier", tier.Quantity, tier.UnitPrice)
		}
		if tier.Flat != "" {
			detail("its flat fee", 1, tier.Flat)
		}
	}
}

func (t lineTable) addInvoiced(l billing.Line, zone string) {
	t.addLine(l.ID, localDays(l.From, l.To, zone), l.Line)
	for _, c := range l.Changes {
		name := "  " + printable(c.Name) + ", was " + human.Number(c.WasQuantity) + " for " + c.WasAmount + ", now " + human.Number(c.Quantity) + " for " + c.Amount
		t.add(text(c.ID), text(name), text(localDays(c.From, c.To, zone)), cell{}, cell{}, cell{})
	}
}

func (t lineTable) addTotal(total, currency string) {
	t.add(cell{}, text("Total, "+currency), cell{}, cell{}, cell{}, decimal(total))
}

// lines leaves out the columns that a quote or a preview has nothing for.
func (p page) lines(t lineTable) {
	for i := len(t.columns) - 1; i >= 0; i-- {
		if !slices.ContainsFunc(t.rows, func(row []cell) bool { return row[i].shown != "" }) {
			t.columns = slices.Delete(t.columns, i, i+1)
			for j := range t.rows {
				t.rows[j] = slices.Delete(t.rows[j], i, i+1)
			}
		}
	}
	p.table(t.table)
}

// localDays writes the first and the last day of a range, as the tenant's calendar has them.
func localDays(from, to time.Time, zone string) string {
	location, err := time.LoadLocation(zone)
	if err != nil {
		location = time.UTC
	}
	return from.In(location).Format("2 Jan") + " to " + to.Add(-time.Microsecond).In(location).Format("2 Jan")
}
