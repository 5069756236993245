package billing

import (
	"context"
	"slices"
)

// dryResult says what a void that has been worked out, and not committed, would do.
func (v *voiding) dryResult(ctx context.Context) (r VoidResult, err error) {
	l, inv := v.draft.ledger, &v.invoice
	if v.repeated {
		r, err = l.voidResult(ctx, inv.Number, v.Reissue)
		r.Effect = &Effect{Tenant: inv.Tenant, Figures: []Figure{}, Repeated: true}
		return r, err
	}
	r = VoidResult{Voided: inv.Number, Invoices: []Invoice{}, Carried: append([]Line{}, v.carried...), Committed: !v.Reissue && inv.committed()}
	if r.CreditNotes, err = creditNotes(ctx, l.db, `invoice = $1`, inv.seq()); err != nil {
		return r, err
	}
	left := &supposedVoid{v.account, v.drawing, v.carried}
	if v.reissue != nil && v.reissue.tried != nil {
		b := v.reissue.tried
		r.Invoices, left.account = append(r.Invoices, b.invoices...), b.account
		left.account.Pin, left.account.BilledPin, left.account.ClosedAt = v.account.Pin, v.account.BilledPin, v.account.ClosedAt
		if len(b.drawings) > 0 {
			left.drawing = &b.drawings[0]
		}
	}
	if r.Effect, err = l.effect(ctx, inv.Tenant, v.draft.config, supposition{void: left}); err != nil {
		return r, err
	}
	r.Effect.Figures = append(invoiceFigures(inv, r, v.Reissue), r.Effect.Figures...)
	return r, nil
}

// invoiceFigures sets an invoice's net beside what would replace it, in each currency.
func invoiceFigures(inv *Invoice, r VoidResult, reissue bool) (figures []Figure) {
	var was, is []Line
	var creditedMinor int64
	if inv.Void == nil {
		was = inv.Lines
		for _, n := range r.CreditNotes {
			creditedMinor += n.AmountMinor
		}
	}
	for _, next := range r.Invoices {
		is = append(is, next.Lines...)
	}
	for _, currency := range currencies(slices.Concat(inv.Lines, is)) {
		wasLines, wasMinor := inCurrency(was, currency)
		isLines, isMinor := inCurrency(is, currency)
		if currency == inv.Currency {
			wasMinor -= creditedMinor
		}
		f := figureOf(FigureInvoice, inv.Period, wasMinor, isMinor, currency)
		if f.Invoice = inv.Number; reissue {
			f.Lines = changedAmounts(wasLines, isLines, currency)
		}
		figures = append(figures, f)
	}
	return figures
}
