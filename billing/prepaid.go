package billing

import (
	"context"
	"math"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Draw is the exact amount that a prepaid line took from one grant. It is negative where a correction gives some back.
type Draw struct {
	// Grant is empty for what took the balance below 0.
	Grant  string `json:"grant"`
	Amount string `json:"amount"`
}

// Label names the draw for people.
func (d Draw) Label() string {
	if d.Grant == "" {
		return "Owed on the balance"
	}
	return "Grant " + d.Grant
}

// drawBalances draws the usage of the roster's holders, up to the end of the draft's period. Where late records
// change what an earlier period drew, the tenant is owed a correction, even if no rounded amount has changed.
func (d *draft) drawBalances(ctx context.Context, pin *books.Pin) error {
	tenants := slices.DeleteFunc(slices.Clone(d.holderNames), func(tenant string) bool { return d.account(tenant) == nil })
	if len(tenants) == 0 {
		return nil
	}
	r, err := d.ledger.newHolderReading(ctx, tenants)
	if err != nil {
		return err
	}
	closed, err := d.ledger.closedPeriods(ctx, tenants, false)
	if err != nil {
		return err
	}
	r.pins, r.exclusions = map[Period]*books.Pin{d.period: pin}, d.exclusions
	for _, rev := range d.revisions {
		r.pins[rev.period] = rev.usage
	}
	r.newcomerTerms = d.config.newcomerTerms
	periods := r.periodsThrough(d.config, d.period)
	for _, h := range r.holders {
		delete(closed[h.tenant], d.period) // if another close has just taken it, this one will not commit
		if err := h.enroll(d.config, periods, closed[h.tenant]); err != nil {
			return err
		}
		own, a := h.period(d.period), d.account(h.tenant)
		own.account, own.Range = a, a.Range()
		h.periods = slices.DeleteFunc(h.periods, func(p *heldPeriod) bool { return p.account != nil && p.FromUS > own.FromUS })
	}
	if err := r.measure(ctx, nil); err != nil {
		return err
	}
	d.holders = map[string]*holder{}
	for _, h := range r.holders {
		_, _ = h.draw() // a period that cannot be priced fails its own close, and no other
		d.holders[h.tenant] = h
		for _, rev := range d.revisions {
			if t, held := rev.unchanged[h.tenant], h.period(rev.period); t != nil && held.reread() && held.stored.differs(held.stretches) {
				rev.owing[h.tenant] = t
			}
		}
	}
	return nil
}

// reread reports whether the period is closed, has a drawing, and has been priced again.
func (p *heldPeriod) reread() bool { return p != nil && p.stored != nil && p.usage.Account != nil }

// payFromBalance gives a bill a drawing for each period that it closes or corrects, and returns the prepaid lines for those.
func (d *draft) payFromBalance(b *bill) (lines []Line) {
	h := d.holders[b.account.Tenant]
	if h == nil {
		return nil
	}
	for _, a := range append([]Account{b.account}, b.corrected...) {
		held, was := h.period(a.Period), &Drawing{}
		if a.Period != d.period {
			if !held.reread() {
				continue
			}
			was = held.stored
		}
		is := Drawing{V: formatVersion, Tenant: a.Tenant, Period: a.Period, Range: held.Range, Stretches: held.stretches}
		is.PaidMinor = is.Pays(a.Billed)
		b.drawings = append(b.drawings, is)
		for _, currency := range currencies(a.Billed) {
			paidMinor := is.PaidMinor[currency] - was.PaidMinor[currency]
			if paidMinor == 0 {
				continue
			}
			l := Line{Line: price.Fixed(price.Prepaid, "Paid from the balance", -paidMinor, currency), Currency: currency, From: a.From, To: a.To}
			if l.Draws = drawsBetween(was, &is, currency); a.Period != d.period {
				l.Name, l.Corrects = l.Name+" for "+string(a.Period), a.Period
			}
			lines = append(lines, l)
		}
	}
	return lines
}

// Pays returns, by currency, how much of the period's lines the drawing pays. Where it drew all the usage, it pays the
// usage lines less their discounts, just as they were rounded, so that no cent is left to invoice. Otherwise what it drew is rounded half up.
func (d *Drawing) Pays(lines []Line) map[string]int64 {
	paidMinor := map[string]int64{}
	for _, l := range lines {
		if l.Kind == price.Usage {
			paidMinor[l.Currency] += l.AmountMinor
		} else if l.Discount != nil {
			paidMinor[l.Currency] += l.Discount.UsageMinor
		}
	}
	for currency, usageMinor := range paidMinor {
		if cost, drawn := d.Totals(currency); drawn.IsZero() || drawn != cost {
			paidMinor[currency] = min(usageMinor, toMinor(drawn, currency))
		}
	}
	return paidMinor
}

// Totals returns the period's usage cost in a currency, and the part of that which was drawn from the balance.
func (d *Drawing) Totals(currency string) (cost, drawn schemas.Quantity) {
	sum := sumOf(d.Stretches, currency)
	return sum.Cost, sum.drawn()
}

// toMinor rounds half up. The amount is at most a period's cost, so it fits.
func toMinor(amount schemas.Quantity, currency string) int64 {
	decimals, _ := price.MinorUnits(currency)
	minor := uint64(math.Pow10(schemas.QuantityPlaces - decimals))
	return int64(amount.Whole*uint64(math.Pow10(decimals)) + (amount.Fraction+minor/2)/minor)
}

// drawsBetween lists how much more one drawing of a period takes from each grant than an earlier one did.
func drawsBetween(was, is *Drawing, currency string) (draws []Draw) {
	before, after := sumOf(was.Stretches, currency), sumOf(is.Stretches, currency)
	var grants []string
	changes := map[string]Signed{"": {after.owed(), before.owed()}}
	for _, p := range after.Paid {
		grants, changes[p.Grant] = append(grants, p.Grant), Signed{Plus: p.Amount}
	}
	for _, p := range before.Paid {
		if _, listed := changes[p.Grant]; !listed {
			grants = append(grants, p.Grant)
		}
		changes[p.Grant] = changes[p.Grant].Add(Signed{Minus: p.Amount})
	}
	for _, grant := range append(grants, "") {
		if changes[grant].Sign() != 0 {
			draws = append(draws, Draw{grant, changes[grant].Format(currency)})
		}
	}
	return draws
}
