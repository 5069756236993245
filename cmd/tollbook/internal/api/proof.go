package api

import (
	"context"
	"database/sql"
	"encoding/json"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/audit"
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
	Rows   int    `query:"rows" default:"100" minimum:"1" maximum:"10000"`
}

// StreamList is every registered stream, oldest first.
type StreamList struct {
	Streams []proof.StreamState `json:"streams"`
}

// WaiverRequest is why an operator gives up on a stream.
type WaiverRequest struct {
	Reason string `json:"reason" maxLength:"1000" pattern:"\\S" patternDescription:"a reason that is not blank"`
}

type waiveRequest struct {
	Stream string `path:"stream" pattern:"^[\\w-]{1,64}$" patternDescription:"a stream id"`
	Body   WaiverRequest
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

func (r *router) mountProof() {
	handle(r, operation("GET /v1/verify", "Prove that a range's records are complete; a period's in every tenant's time zone", Finance), r.verify)
	handle(r, operation("GET /v1/reconcile", "Set the records beside the invoices, counters and limits", Finance), r.reconcile)
	handle(r, operation("GET /v1/streams", "List the streams", Finance), func(ctx context.Context, _ *struct{}) (StreamList, error) {
		streams, err := r.Keeper.Streams.List(ctx)
		return StreamList{streams}, err
	})
	handle(r, operation("POST /v1/streams/{stream}/waive", "Accept what a stream has lost"), r.waive)
	handle(r, operation("GET /v1/deadletters", "List messages that could not be counted"), r.deadLetters)
	handle(r, operation("POST /v1/deadletters/redrive", "Decode the dead letters again"), func(ctx context.Context, _ *struct{}) (out Redriven, err error) {
		out.Redriven, out.Remaining, err = r.Messages.Redrive(ctx)
		return out, err
	})
}

// waitLeft lets this machine's spool drain, and returns what is left of the wait.
func (r *router) waitLeft(ctx context.Context, waitMS int64) time.Duration {
	deadline := time.Now().Add(time.Duration(waitMS) * time.Millisecond)
	if r.Drain != nil {
		draining, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		_ = r.Drain(draining) // the proof names whatever did not arrive
	}
	return max(time.Until(deadline), 0)
}

func (r *router) verify(ctx context.Context, in *ProofRequest) (proof.Proof, error) {
	span, err := in.Range()
	if err != nil {
		return proof.Proof{}, err
	}
	if period, notBillable := billing.ParsePeriod(in.Period); notBillable == nil {
		if span, err = r.Ledger.Span(ctx, period); err != nil {
			return proof.Proof{}, err
		}
	}
	return r.Keeper.Prover.Prove(ctx, span, r.waitLeft(ctx, in.WaitMS))
}

func (r *router) reconcile(ctx context.Context, in *reconcileRequest) (reconcile.Report, error) {
	span, err := in.Range()
	if err != nil {
		return reconcile.Report{}, err
	}
	opts := reconcile.Options{Tenant: in.Tenant, Rows: in.Rows, Wait: r.waitLeft(ctx, in.WaitMS)}
	if in.Period != "" {
		return reconcile.RunPeriod(ctx, r.Warehouse, r.Keeper, r.Ledger, billing.Period(in.Period), opts)
	}
	return reconcile.Run(ctx, r.Warehouse, r.Keeper, span, opts)
}

func (r *router) waive(ctx context.Context, in *waiveRequest) (proof.Waiver, error) {
	return r.Keeper.Verifier.Waive(ctx, in.Stream, callerOf(ctx).name, in.Body.Reason, func(tx *sql.Tx, w proof.Waiver) error {
		after, err := json.Marshal(w)
		if err != nil {
			return err
		}
		return audit.Add(ctx, tx, audit.Entry{
			Time: time.UnixMicro(w.TimeUS), Actor: w.Actor, Action: "waive", Kind: "stream", ID: w.Stream, After: after, Reason: w.Reason,
		})
	})
}

func (r *router) deadLetters(ctx context.Context, in *deadLettersRequest) (page DeadLetterPage, err error) {
	page.DeadLetters, err = r.Warehouse.DeadLetters.List(ctx, in.After, in.Limit+1)
	if len(page.DeadLetters) > in.Limit {
		page.DeadLetters = page.DeadLetters[:in.Limit]
		page.Next = page.DeadLetters[in.Limit-1].ID
	}
	return page, err
}
