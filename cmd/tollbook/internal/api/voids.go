package api

import (
	"context"

	"github.com/tollbook/tollbook/billing"
)

// Void asks for an invoice to be voided, or for a void one to be issued again.
type Void struct {
	ID      string         `json:"id" required:"false" doc:"The caller's own, such as a ticket's number. A retry with it changes nothing more."`
	Reason  string         `json:"reason" required:"false" doc:"The tenant can read it."`
	Reissue bool           `json:"reissue,omitempty" doc:"Issue it again from today's prices and records. Without this nothing is owed for the period."`
	Prices  billing.Prices `json:"prices,omitempty" enum:"dated,latest" doc:"Whether an edit with no date holds from the day on which it was made, or for the whole period. If that matters to a reissue and this is absent, the answer is 409."`
	DryRun  bool           `json:"dry_run,omitempty" doc:"Only say what it would do. It then needs no id or reason."`
}

type voidRequest struct {
	InvoiceNumber
	WaitMS int64 `query:"wait_ms" default:"10000" minimum:"0" maximum:"3600000" doc:"How long streams get to deliver what they have written, before a reissue."`
	Body   Void
}

func (h billingHandlers) void(ctx context.Context, in *voidRequest) (billing.VoidResult, error) {
	req := billing.VoidRequest{
		ID: in.Body.ID, Invoice: in.Number, Reason: in.Body.Reason, Actor: callerOf(ctx).name, Reissue: in.Body.Reissue, Prices: in.Body.Prices, DryRun: in.Body.DryRun,
	}
	if req.Reissue {
		req.Wait = waitForSpool(ctx, h.drain, in.WaitMS)
	}
	result, err := h.ledger.Void(ctx, req)
	return result, typedRefusal(err)
}
