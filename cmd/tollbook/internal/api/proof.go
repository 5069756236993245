package api

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/events"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/reconcile"
)

// ProofRequest is a span to prove, and how long streams get to deliver it.
type ProofRequest struct {
	Span
	WaitMS int64 `query:"wait_ms" default:"10000" minimum:"0" maximum:"3600000" doc:"How long streams get to deliver what they have written."`
}

type reconcileRequest struct {
	ProofRequest
	Tenant string `query:"tenant" maxLength:"1024"`
	Rows   int    `query:"rows" default:"100" minimum:"1" maximum:"1000000"`
}

type streamsRequest struct {
	Limit int    `query:"limit" default:"1000" minimum:"1" maximum:"1000" doc:"The most ended streams to list."`
	After string `query:"after" maxLength:"64" doc:"The next of the page before."`
}

// StreamList is streams, oldest first. The first page has every open stream, and those
// that ended last. Each later page has streams that ended earlier.
type StreamList struct {
	Streams []proof.StreamState `json:"streams"`
	Next    string              `json:"next"`
}

type deadLettersRequest struct {
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"10000"`
	After string `query:"after" doc:"The next of the page before."`
}

// DeadLetterPage is dead letters, in the order of their ids.
type DeadLetterPage struct {
	DeadLetters []books.DeadLetter `json:"dead_letters"`
	Next        string             `json:"next"`
}

// Redriven is the outcome of a redrive.
type Redriven struct {
	Redriven  uint64 `json:"redriven"`
	Remaining uint64 `json:"remaining"`
}

// proofHandlers serves proofs and reconciliations, and the streams and dead letters that they point to.
type proofHandlers struct {
	warehouse *books.Warehouse
	keeper    *proof.Keeper
	messages  *consumers.Store
	events    *events.Intake
	ledger    *billing.Ledger
	drain     func(context.Context) error
}

func mountProof(r *router, b *Backend) {
	h := proofHandlers{b.Warehouse, b.Keeper, b.Messages, b.Events, b.Ledger, b.Drain}
	handle(r, operation("GET /verify", "Prove that a range's records are complete; a period's in every tenant's time zone", tokens.RoleFinance), h.verify)
	handle(r, operation("GET /reconcile", "Set the records beside the invoices, counters and limits", tokens.RoleFinance), h.reconcile)
	handle(r, operation("GET /streams", "List the open streams, and those that ended last", tokens.RoleFinance),
		func(ctx context.Context, in *streamsRequest) (page StreamList, err error) {
			page.Streams, page.Next, err = h.keeper.Streams.List(ctx, in.After, in.Limit)
			return page, err
		})
	mountReportFiles(r, h)
	mountWaivers(r, b)
	mountRights(r, b)
	handle(r, operation("GET /deadletters", "List messages that could not be counted"), h.deadLetters)
	handle(r, operation("POST /deadletters/redrive", "Try the dead letters again"), h.redrive)
}

// waitForSpool gives this process's spool, if it has one, up to waitMS to be verified. It returns what is left of the wait.
func waitForSpool(ctx context.Context, drain func(context.Context) error, waitMS int64) time.Duration {
	deadline := time.Now().Add(time.Duration(waitMS) * time.Millisecond)
	if drain != nil {
		draining, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		_ = drain(draining) // the proof names whatever did not arrive
	}
	return max(time.Until(deadline), 0)
}

func (h proofHandlers) verify(ctx context.Context, in *ProofRequest) (proof.Proof, error) {
	span, err := in.Range()
	if period, notBillable := billing.ParsePeriod(in.Period); notBillable == nil && in.Check("UTC") == nil {
		span, err = h.ledger.Span(ctx, period)
	}
	if err != nil {
		return proof.Proof{}, err
	}
	return h.keeper.Prover.Prove(ctx, span, waitForSpool(ctx, h.drain, in.WaitMS))
}

func (h proofHandlers) reconcile(ctx context.Context, in *reconcileRequest) (reconcile.Report, error) {
	if err := in.Check("UTC"); err != nil {
		return reconcile.Report{}, err
	}
	opts := reconcile.Options{Tenant: in.Tenant, Rows: in.Rows, Wait: waitForSpool(ctx, h.drain, in.WaitMS)}
	if in.Period != "" {
		return reconcile.RunPeriod(ctx, h.warehouse, h.keeper, h.ledger, billing.Period(in.Period), opts)
	}
	span, err := in.Range()
	if err != nil {
		return reconcile.Report{}, err
	}
	return reconcile.Run(ctx, h.warehouse, h.keeper, span, opts)
}

func (h proofHandlers) redrive(ctx context.Context, _ *struct{}) (Redriven, error) {
	taken, err := h.events.Redrive(ctx)
	if err != nil {
		return Redriven{}, err
	}
	decoded, remaining, err := h.messages.Redrive(ctx)
	return Redriven{taken + decoded, remaining}, err
}

func (h proofHandlers) deadLetters(ctx context.Context, in *deadLettersRequest) (page DeadLetterPage, err error) {
	page.DeadLetters, err = h.warehouse.DeadLetters.List(ctx, in.After, in.Limit+1)
	if len(page.DeadLetters) > in.Limit {
		page.DeadLetters = page.DeadLetters[:in.Limit]
		page.Next = page.DeadLetters[in.Limit-1].ID
	}
	return page, err
}
