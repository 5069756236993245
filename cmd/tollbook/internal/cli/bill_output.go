package cli

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// decimal is an amount or a price. It is no user's text, so its minus sign stays a sign.
func decimal(digits string) cell { return cell{shown: digits, exact: digits, numeric: true} }

func words(status billing.Status) string { return strings.ReplaceAll(string(status), "_", " ") }

func creditTable(notes []billing.CreditNote) *table {
	t := newTable("number", "invoice", "tenant", "period", "amount", "currency", "id", "reason")
	for _, n := range notes {
		t.add(text(n.Number), text(n.Invoice), text(n.Tenant), text(n.Period), decimal(n.Amount), text(n.Currency), text(n.ID), text(n.Reason))
	}
	return t
}

func (p page) invoice(inv *billing.Invoice) {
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
		case l.TierIsBounded(i):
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
