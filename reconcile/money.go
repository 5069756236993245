package reconcile

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// sums is [Money] in minor units.
type sums struct {
	invoiced, corrections, recomputed, pending, carried, credits, open int64
	// usage is the part of recomputed and open that is for usage.
	usage usageCharges
	// prepaid is on the period's invoices. paid is for the period's usage, on any invoice, and drawn is that before rounding.
	prepaid, paid int64
	drawn         schemas.Quantity
	// voids counts the period's void invoices, and voided sums them.
	voids, voided int64
	// discounts have been taken off invoiced. trueUps are on the period's invoices, beside it.
	discounts, trueUps int64
}

func (s *sums) add(o sums) {
	*s = sums{
		s.invoiced + o.invoiced, s.corrections + o.corrections, s.recomputed + o.recomputed, s.pending + o.pending,
		s.carried + o.carried, s.credits + o.credits, s.open + o.open,
		usageCharges{s.usage.requests + o.usage.requests, s.usage.events + o.usage.events},
		s.prepaid + o.prepaid, s.paid + o.paid, s.drawn.Plus(o.drawn),
		s.voids + o.voids, s.voided + o.voided,
		s.discounts + o.discounts, s.trueUps + o.trueUps,
	}
}

func (s *sums) unexplained() int64 { return s.invoiced + s.corrections - s.recomputed + s.pending }

func (s *sums) money(currency string) Money {
	f := func(minor int64) string { return price.Format(minor, currency) }
	m := Money{
		Currency: currency, Invoiced: f(s.invoiced), Corrections: f(s.corrections), Recomputed: f(s.recomputed),
		Difference: f(s.unexplained() - s.pending), Pending: f(s.pending), Unexplained: f(s.unexplained()),
		Carried: f(s.carried), Credits: f(s.credits), Net: f(s.invoiced + s.trueUps + s.carried - s.prepaid - s.credits), Open: f(s.open),
	}
	if s.discounts != 0 {
		m.Discounts = f(s.discounts)
	}
	if s.trueUps != 0 {
		m.Commitments = f(s.trueUps)
	}
	if s.prepaid != 0 || s.paid != 0 || !s.drawn.IsZero() {
		m.Prepaid, m.Drawn, m.Paid = f(s.prepaid), price.FormatExact(s.drawn, currency), f(s.paid)
		m.Rounding = billing.Signed{Plus: price.Decimal(m.Paid).Quantity(), Minus: s.drawn}.Format(currency)
	}
	if s.voids > 0 {
		m.Voided = f(s.voided)
	}
	return m
}

// tenantAudit is one tenant's period, by the ledger and by the warehouse.
type tenantAudit struct {
	account  *billing.Account
	invoices []billing.Invoice
	credits  []*billing.CreditNote
	drawing  *billing.Drawing
	// waiting is the lines for the period that voids have left for a later invoice.
	waiting  []billing.Line
	readings []books.Reading
	// now and billed are by the raw records: all of them, and those that the invoices
	// and corrections cover. pinned is billed again, by the rollups.
	now, billed, pinned view
	late                uint64
	// details and billedDetails go with now and billed.
	details, billedDetails *billing.Details
	uncharged              billing.Uncharged // rows sets it

	byCurrency []*AccountRow
}

// own is the tenant's usage within its period, as one source held it at a moment.
func (t *tenantAudit) own(moment uint32, source, excluded func(*books.Reading) bool) view {
	bounds := t.account.Range()
	return viewOf(t.readings, moment, func(r *books.Reading) bool { return source(r) && bounds.FromUS <= r.FromUS && r.FromUS < bounds.ToUS }, excluded)
}

func (t *tenantAudit) row(currency string) *AccountRow {
	for _, row := range t.byCurrency {
		if row.Currency == currency {
			return row
		}
	}
	row := &AccountRow{Tenant: t.account.Tenant, Closed: t.account.Pin != 0, Money: Money{Currency: currency}, LateRecords: t.late}
	t.byCurrency = append(t.byCurrency, row)
	return row
}

func (r *AccountRow) fault(kind Kind, found bool) {
	if found && !slices.Contains(r.Faults, kind) {
		r.Faults = append(r.Faults, kind)
	}
}

func (r *AccountRow) alter(number string, found bool) {
	r.fault(Altered, found)
	if found {
		r.altered = append(r.altered, number)
	}
}

// rows prices the raw records and sets the tenant's documents against them. It returns at least one row.
func (t *tenantAudit) rows() ([]*AccountRow, error) {
	a := t.account
	lines, uncharged, err := a.Due(t.now.usage(t.details))
	if t.uncharged = uncharged; err != nil {
		return nil, err
	}
	totals := t.now.totals()
	for _, l := range lines {
		t.row(l.Currency).sums.usage.add(&l, totals)
		if s := &t.row(l.Currency).sums; a.Pin == 0 {
			s.open += l.AmountMinor
		} else {
			s.recomputed, s.pending = s.recomputed+l.AmountMinor, s.pending+l.AmountMinor
		}
	}
	if a.Pin == 0 {
		lines = nil
	} else if a.Amended() || t.details != nil || t.billedDetails != nil || !t.billed.equal(t.now) {
		if lines, err = a.Price(t.billed.usage(t.billedDetails)); err != nil {
			return nil, err
		}
	}
	for _, l := range lines {
		t.row(l.Currency).sums.pending -= l.AmountMinor
	}
	for i := range t.invoices {
		t.addInvoice(&t.invoices[i], lines)
	}
	for _, l := range t.waiting {
		if s := &t.row(l.Currency).sums; l.Kind == price.Prepaid {
			s.paid -= l.AmountMinor
		} else {
			s.pending += l.AmountMinor
		}
	}
	for _, note := range t.credits {
		if note.Void {
			continue
		}
		row := t.row(note.Currency)
		row.sums.credits += note.AmountMinor
		row.alter(note.Number, note.AmountMinor <= 0 || note.Amount != price.Format(note.AmountMinor, note.Currency) ||
			row.sums.credits > row.sums.invoiced+row.sums.trueUps+row.sums.carried-row.sums.prepaid)
	}
	if len(t.byCurrency) == 0 {
		t.row("")
	}
	for _, row := range t.byCurrency {
		row.fault(Misstated, row.sums.unexplained() != 0 || row.sums.trueUps != a.TrueUpsMinor(row.Currency))
		row.fault(Rollups, !t.pinned.equal(t.billed))
	}
	return t.byCurrency, t.checkPaid(lines)
}

// checkPaid holds the prepaid lines against what the close drew, and that against what the raw records behind the lines are worth.
func (t *tenantAudit) checkPaid(lines []billing.Line) (err error) {
	var costs map[string]schemas.Quantity
	drawing := cmp.Or(t.drawing, &billing.Drawing{})
	if t.drawing != nil {
		costs, err = t.account.UsageCost(t.billed.usage(t.billedDetails))
	}
	paysMinor := drawing.Pays(lines)
	for _, row := range t.byCurrency {
		cost, drawn := drawing.Totals(row.Currency)
		row.sums.drawn = drawn
		row.fault(Misstated, row.sums.paid != paysMinor[row.Currency] || cost != costs[row.Currency])
	}
	return err
}

// addInvoice takes one of the period's invoices, or a later one that corrects it.
func (t *tenantAudit) addInvoice(inv *billing.Invoice, recomputed []billing.Line) {
	a, row := t.account, t.row(inv.Currency)
	var total int64
	var own []billing.Line
	for _, l := range inv.Lines {
		total += l.AmountMinor
		row.alter(inv.Number, l.Amount != price.Format(l.AmountMinor, inv.Currency))
		switch {
		case inv.Void != nil:
		case l.Kind == price.Prepaid:
			if cmp.Or(l.Corrects, inv.Period) == a.Period {
				row.sums.paid -= l.AmountMinor
			}
			if inv.Period == a.Period {
				row.sums.prepaid -= l.AmountMinor
			}
		case l.Corrects == a.Period && inv.Period == a.Period: // a reissue takes back what later invoices have charged
			row.sums.corrections, row.sums.carried = row.sums.corrections+l.AmountMinor, row.sums.carried+l.AmountMinor
		case l.Corrects == a.Period:
			row.sums.corrections += l.AmountMinor
			row.CorrectedOn = append(row.CorrectedOn, inv.Number)
		case inv.Period != a.Period:
		case l.Kind == price.Commit:
			row.sums.trueUps += l.AmountMinor
			row.fault(Misstated, l.Commitment == nil || l.Commitment.OwedMinor(inv.Currency) != l.AmountMinor)
		case l.Corrects != "":
			row.sums.carried += l.AmountMinor
		default:
			row.sums.invoiced, own = row.sums.invoiced+l.AmountMinor, append(own, l)
			if l.Kind == price.Discounted {
				row.sums.discounts -= l.AmountMinor
			}
		}
	}
	row.alter(inv.Number, inv.Altered || total != inv.TotalMinor || inv.Total != price.Format(total, inv.Currency))
	if inv.Period != a.Period {
		return
	}
	if inv.Void != nil {
		row.sums.voids, row.sums.voided, row.VoidInvoices = row.sums.voids+1, row.sums.voided+total, append(row.VoidInvoices, inv.Number)
		return
	}
	// Until a correction replaces them, each line must be right, and not just their sum.
	row.Invoice, row.Name = inv.Number, inv.Name
	if a.BilledPin == inv.Pin {
		want := slices.DeleteFunc(slices.Clone(recomputed), func(l billing.Line) bool { return l.Currency != inv.Currency })
		row.fault(Misstated, !slices.EqualFunc(own, want, func(a, b billing.Line) bool {
			return a.Kind == b.Kind && a.Name == b.Name && a.Quantity == b.Quantity && a.AmountMinor == b.AmountMinor
		}))
	}
}
