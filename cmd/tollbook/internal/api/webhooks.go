package api

import (
	"context"

	"github.com/tollbook/tollbook/billing/webhook"
)

type deliveriesRequest struct {
	State  webhook.State `query:"state" enum:"pending,delivered,failed"`
	Tenant string        `query:"tenant" maxLength:"1024"`
	Paging
}

type eventAddress struct {
	Event string `path:"event" maxLength:"256" doc:"The event's webhook-id."`
}

// Retried counts the events that are due again.
type Retried struct {
	Retried int64 `json:"retried"`
}

func (r *router) mountWebhooks() {
	handle(r, operation("GET /v1/webhooks", "List webhook deliveries, newest first", Finance),
		func(ctx context.Context, in *deliveriesRequest) (webhook.Page, error) {
			return r.Outbox.List(ctx, webhook.Query{State: in.State, Tenant: in.Tenant, After: in.After, Limit: in.Limit})
		})
	retry := func(ctx context.Context, id string) (Retried, error) {
		n, err := r.Outbox.Retry(ctx, id, callerOf(ctx).name)
		return Retried{n}, err
	}
	handle(r, operation("POST /v1/webhooks/retry", "Send every failed event again", Finance),
		func(ctx context.Context, _ *struct{}) (Retried, error) { return retry(ctx, "") })
	handle(r, operation("POST /v1/webhooks/{event}/retry", "Send an event again, whatever its state", Finance),
		func(ctx context.Context, in *eventAddress) (Retried, error) { return retry(ctx, in.Event) })
}
