package api

import (
	"context"

	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

type deliveriesRequest struct {
	State  webhook.State `query:"state" enum:"pending,delivered,failed"`
	Tenant string        `query:"tenant" maxLength:"1024"`
	Paging
}

type eventRequest struct {
	Event string `path:"event" maxLength:"256" doc:"The event's webhook-id."`
}

// Retried counts the events that are due again.
type Retried struct {
	Retried int64 `json:"retried"`
}

func mountWebhooks(r *router, b *Backend) {
	handle(r, operation("GET /webhooks", "List webhook deliveries, newest first", tokens.RoleFinance),
		func(ctx context.Context, in *deliveriesRequest) (webhook.Page, error) {
			return b.Outbox.List(ctx, webhook.Query{State: in.State, Tenant: in.Tenant, After: in.After, Limit: in.Limit})
		})
	retry := func(ctx context.Context, id string) (Retried, error) {
		n, err := b.Outbox.Retry(ctx, id, callerOf(ctx).name)
		return Retried{n}, err
	}
	handle(r, operation("POST /webhooks/retry", "Send every failed event again", tokens.RoleFinance),
		func(ctx context.Context, _ *struct{}) (Retried, error) { return retry(ctx, "") })
	handle(r, operation("POST /webhooks/{event}/retry", "Send an event again, whatever its state", tokens.RoleFinance),
		func(ctx context.Context, in *eventRequest) (Retried, error) { return retry(ctx, in.Event) })
}
