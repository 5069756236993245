package api

import (
	"context"

	"github.com/tollbook/tollbook/billing"
)

// Credit asks for a credit note.
type Credit struct {
	ID     string `json:"id" required:"false" doc:"The caller's own, such as a ticket's number. A retry with it returns the same note."`
	Amount string `json:"amount" doc:"In the invoice's currency, such as 12.50."`
	Reason string `json:"reason" required:"false"`
	DryRun bool   `json:"dry_run,omitempty" doc:"Only say what it would do. It then needs no id or reason."`
}

type creditRequest struct {
	InvoiceNumber
	Body Credit
}

// CreditReceipt is a credit note. That of a dry run has no number, and an effect.
type CreditReceipt struct {
	billing.CreditNote
	Effect *billing.Effect `json:"effect,omitempty"`
}

func (h billingHandlers) credit(ctx context.Context, in *creditRequest) (r CreditReceipt, err error) {
	req := billing.CreditRequest{ID: in.Body.ID, Invoice: in.Number, Amount: in.Body.Amount, Reason: in.Body.Reason, Actor: callerOf(ctx).name}
	if in.Body.DryRun {
		r.CreditNote, r.Effect, err = h.ledger.TryCredit(ctx, req)
	} else {
		r.CreditNote, err = h.ledger.Credit(ctx, req)
	}
	return r, typedRefusal(err)
}
