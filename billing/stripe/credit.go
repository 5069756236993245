package stripe

import (
	"cmp"
	"context"
	"slices"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/internal/human"
)

// sendCredit sends the invoice's nth credit note. The invoice itself has been sent, unless it is void.
func (d delivery) sendCredit(ctx context.Context, push *billing.Push, n int) error {
	note, sent := d.Credits[n], d.Pushes[0]
	skip := func(why string) error {
		return d.pushes.Advance(ctx, push, billing.PushSkipped, sent.Customer, "", why)
	}
	if sent.State == billing.PushSkipped {
		return skip("its invoice was never sent")
	}
	// Each note is rounded by itself, so together they could pass the rounded total.
	left := export.StripeAmount(d.Invoice.TotalMinor, note.Currency)
	for _, earlier := range d.Credits[:n] {
		left -= export.StripeAmount(earlier.AmountMinor, note.Currency)
	}
	amount := min(export.StripeAmount(note.AmountMinor, note.Currency), left)
	if amount <= 0 {
		return skip("it rounds to 0 in Stripe's units")
	}
	key := cmp.Or(note.Key, d.invoiceKey()+"-"+note.Number)
	notes, err := d.creditNotesOf(ctx, sent.StripeID)
	if err != nil {
		return err
	}
	found := noteWithKey(notes, key)
	if found == nil && d.Invoice.Void != nil {
		return skip("its invoice was voided before it was sent")
	} else if found == nil {
		at, err := d.client.V1Invoices.Retrieve(ctx, sent.StripeID, nil)
		if err != nil {
			return err
		}
		if found, err = d.credit(ctx, push, at, notes, key, amount, note.Number+": "+note.Reason); err != nil {
			return err
		}
	}
	return d.pushes.Advance(ctx, push, billing.PushSent, sent.Customer, found.ID, "")
}

func (d delivery) creditNotesOf(ctx context.Context, invoice string) ([]*sdk.CreditNote, error) {
	return all(ctx, d.client.V1CreditNotes.List(ctx, &sdk.CreditNoteListParams{ListParams: longPages(), Invoice: &invoice}))
}

func noteWithKey(notes []*sdk.CreditNote, key string) *sdk.CreditNote {
	if i := slices.IndexFunc(notes, func(n *sdk.CreditNote) bool { return n.Metadata[keyField] == key }); i >= 0 {
		return notes[i]
	}
	return nil
}

// leftToCredit is an invoice's total less its credit notes, all before tax.
func leftToCredit(inv *sdk.Invoice, notes []*sdk.CreditNote) int64 {
	left := beforeTax(inv)
	for _, n := range notes {
		if n.Status != sdk.CreditNoteStatusVoid {
			left -= n.Subtotal
		}
	}
	return left
}

// credit takes an amount, and the tax on it, off an invoice that has these notes already.
// What the customer has paid of that goes to its balance at Stripe, for its next invoice.
func (d delivery) credit(ctx context.Context, push *billing.Push, at *sdk.Invoice, notes []*sdk.CreditNote, key string, amount int64, memo string) (_ *sdk.CreditNote, err error) {
	params := &sdk.CreditNoteCreateParams{
		Params: once(push, "credit", key), Invoice: &at.ID, Memo: new(human.Shorten(memo, 500)),
		Metadata: map[string]string{keyField: key, invoiceField: push.Invoice, tenantField: push.Tenant},
	}
	withTax := amount
	if !hasAutomaticTax(at) && at.Total == at.Subtotal {
		params.Amount = &amount
	} else if params.Lines, withTax, err = d.taxedLines(ctx, at.ID, notes, amount); err != nil {
		return nil, err
	}
	if paid := withTax - at.AmountRemaining; paid > 0 {
		params.CreditAmount = &paid
	}
	return d.client.V1CreditNotes.Create(ctx, params)
}

// taxedLines takes an amount from what is left of an invoice's lines, and asks what that comes to with tax.
// Stripe works out a credit's tax only from the lines that it names.
func (d delivery) taxedLines(ctx context.Context, invoice string, notes []*sdk.CreditNote, amount int64) (lines []*sdk.CreditNoteCreateLineParams, withTax int64, _ error) {
	taken := map[string]int64{}
	for _, n := range notes {
		if n.Status == sdk.CreditNoteStatusVoid {
			continue
		}
		earlier, err := all(ctx, d.client.V1CreditNotes.ListLines(ctx, &sdk.CreditNoteListLinesParams{ListParams: longPages(), CreditNote: &n.ID}))
		if err != nil {
			return nil, 0, err
		}
		for _, l := range earlier {
			taken[l.InvoiceLineItem] += l.Amount
		}
	}
	charged, err := d.linesOf(ctx, invoice)
	if err != nil {
		return nil, 0, err
	}
	slices.SortStableFunc(charged, func(a, b *sdk.InvoiceLineItem) int { return cmp.Compare(b.Amount, a.Amount) })
	preview := &sdk.CreditNotePreviewParams{Invoice: &invoice}
	for _, l := range charged {
		if part := min(amount, l.Amount-taken[l.ID]); part > 0 {
			kind := new(string(sdk.CreditNoteLineItemTypeInvoiceLineItem))
			lines = append(lines, &sdk.CreditNoteCreateLineParams{Type: kind, InvoiceLineItem: &l.ID, Amount: &part})
			preview.Lines = append(preview.Lines, &sdk.CreditNotePreviewLineParams{Type: kind, InvoiceLineItem: &l.ID, Amount: &part})
			amount -= part
		}
	}
	if amount > 0 {
		return nil, 0, obstaclef("%s has been credited at Stripe too, and has less than this left to credit", invoice)
	}
	note, err := d.client.V1CreditNotes.Preview(ctx, preview)
	if err != nil {
		return nil, 0, err
	}
	return lines, note.Total, nil
}
