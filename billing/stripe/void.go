package stripe

import (
	"context"
	"slices"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/price"
)

// withhold ends the wait of an invoice that is void. Stripe may have finalised it even so, before a kill or a restore.
func (d delivery) withhold(ctx context.Context, push *billing.Push) error {
	customer, _, err := d.findCustomer(ctx, push)
	if err != nil {
		return err
	}
	var theirs []*sdk.Invoice
	if customer != "" {
		if theirs, err = d.invoicesOf(ctx, customer); err != nil {
			return err
		}
	}
	if found := withKey(theirs, d.invoiceKey(), push.StripeID); found != nil {
		if found.Status != sdk.InvoiceStatusDraft {
			return d.pushes.Advance(ctx, push, billing.PushSent, customer, found.ID, "")
		}
		if err := d.deleteDraft(ctx, found.ID); err != nil {
			return err
		}
	}
	return d.pushes.Advance(ctx, push, billing.PushSkipped, customer, "", "it was voided before it was sent")
}

// deleteDraft deletes the items first, so that none can be left pending.
func (d delivery) deleteDraft(ctx context.Context, draft string) error {
	items, err := all(ctx, d.client.V1InvoiceItems.List(ctx, &sdk.InvoiceItemListParams{ListParams: longPages(), Invoice: &draft}))
	for i := 0; i < len(items) && err == nil; i++ {
		_, err = d.client.V1InvoiceItems.Delete(ctx, items[i].ID, nil)
	}
	if err == nil {
		_, err = d.client.V1Invoices.Delete(ctx, draft, nil)
	}
	return err
}

// sendVoid leaves the customer owing nothing for the invoice. Stripe voids only one on which nothing has been paid or credited.
func (d delivery) sendVoid(ctx context.Context, push *billing.Push) error {
	sent, key := d.Pushes[0], "void-"+d.invoiceKey()
	done := func(state billing.PushState, id, detail string) error {
		return d.pushes.Advance(ctx, push, state, sent.Customer, id, detail)
	}
	if sent.State == billing.PushSkipped {
		return done(billing.PushSkipped, "", "its invoice was never sent")
	}
	at, err := d.client.V1Invoices.Retrieve(ctx, sent.StripeID, nil)
	switch {
	case err != nil:
		return err
	case at.Status == sdk.InvoiceStatusVoid:
		return done(billing.PushSent, at.ID, "")
	case at.Subtotal < 0:
		return d.takeBack(ctx, push, key, sent.Customer)
	case at.Status != sdk.InvoiceStatusPaid && at.AmountPaid == 0 && credited(at) == 0:
		if _, err := d.client.V1Invoices.VoidInvoice(ctx, at.ID, &sdk.InvoiceVoidInvoiceParams{Params: once(push, "void", at.ID)}); err != nil {
			return err
		}
		return done(billing.PushSent, at.ID, "")
	}
	notes, err := d.creditNotesOf(ctx, at.ID)
	if err != nil {
		return err
	}
	note := noteWithKey(notes, key)
	if left := leftToCredit(at, notes); note == nil && left <= 0 {
		return done(billing.PushSkipped, "", "nothing is left of its invoice to take off")
	} else if note == nil {
		if note, err = d.credit(ctx, push, at, notes, key, left, push.Invoice+" is void: "+d.Invoice.Void.Reason); err != nil {
			return err
		}
	}
	return done(billing.PushSent, note.ID, "")
}

// takeBack undoes an invoice that was below 0, and so went to the customer's balance, with one for the opposite amount.
func (d delivery) takeBack(ctx context.Context, push *billing.Push, key, customer string) error {
	opposite := d.Invoice
	// With no period, it does not pass for that period's bill.
	opposite.Number, opposite.Period, opposite.TotalMinor, opposite.Lines = "Void of "+opposite.Number, "", -opposite.TotalMinor, slices.Clone(opposite.Lines)
	for i := range opposite.Lines {
		l := &opposite.Lines[i]
		l.Line = price.Fixed("", "Void: "+l.Name, -l.AmountMinor, l.Currency)
	}
	theirs, err := d.invoicesOf(ctx, customer)
	if err != nil {
		return err
	}
	return d.issue(ctx, push, &opposite, key, customer, withKey(theirs, key, push.StripeID))
}
