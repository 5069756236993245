package api

import (
	"context"
	"errors"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

type pushRequest struct {
	Period     string `path:"period" doc:"A month such as 2026-11; or due, for what has been queued already."`
	Tenant     string `query:"tenant" maxLength:"1024" doc:"Only this tenant."`
	Background bool   `query:"background" doc:"Answer once the documents are queued, and send them afterwards."`
}

type pushesRequest struct {
	Period string `query:"period" doc:"A month such as 2026-11."`
	Tenant string `query:"tenant" maxLength:"1024"`
	Limit  int    `query:"limit" default:"100" minimum:"1" maximum:"1000" doc:"Counts invoices."`
	After  string `query:"after" doc:"The next of the page before."`
}

// pushHandlers sends documents to Stripe, and says what became of them.
type pushHandlers struct {
	exportHandlers
	send func(context.Context, billing.Query) error
}

func mountPushes(r *router, b *Backend) {
	h := pushHandlers{exportHandlers{ledger: b.Ledger, tenants: tenantsOf(b)}, b.Push}
	handle(r, operation("POST /periods/{period}/push", "Send a period's invoices, credit notes and voids to Stripe, each once", tokens.RoleFinance), h.push)
	handle(r, operation("GET /pushes", "List documents with their state at Stripe", tokens.RoleFinance), h.list)
}

func (h pushHandlers) push(ctx context.Context, in *pushRequest) (none billing.PushSummary, err error) {
	if h.send == nil {
		return none, huma.Error409Conflict("the server has no Stripe key; start it with TOLLBOOK_STRIPE_KEY or --stripe-key-file")
	}
	q := billing.Query{Tenant: in.Tenant}
	if in.Period != Due {
		if q.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return none, err
		}
		first, err := h.ledger.Invoices(ctx, billing.Query{Period: q.Period, Tenant: q.Tenant, Limit: 1})
		if err == nil && len(first) == 0 {
			err = h.checkClosed(ctx, q)
		}
		if err == nil {
			err = h.ledger.Pushes.Queue(ctx, q, callerOf(ctx).name)
		}
		if err != nil {
			return none, err
		}
	}
	if !in.Background {
		if err := h.send(ctx, q); errors.Is(err, billing.ErrConflict) {
			return none, err
		} else if err != nil {
			return none, huma.Error502BadGateway(err.Error() + "; it is safe to push again")
		}
	}
	return h.ledger.Pushes.Summary(ctx, q)
}

func (h pushHandlers) list(ctx context.Context, in *pushesRequest) (none billing.PushPage, err error) {
	q := billing.Query{Tenant: in.Tenant, After: in.After, Limit: in.Limit}
	if in.Period != "" {
		if q.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return none, err
		}
	}
	return h.ledger.Pushes.List(ctx, q)
}
