package server

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/billing/webhook"
)

// startWebhooks opens the outbox, which every close writes to, and with an endpoint also sends from it.
func (s *Server) startWebhooks(ctx context.Context) (*webhook.Outbox, error) {
	outbox, err := webhook.Open(ctx, s.control, time.Now)
	if err != nil || s.opts.Webhook == nil {
		return outbox, err
	}
	if err := outbox.Enable(ctx); err != nil {
		return nil, err
	}
	s.background(func(ctx context.Context) error {
		outbox.Send(ctx, s.opts.Webhook, s.opts.Logger)
		return nil
	})
	s.onceMigrated(func(ctx context.Context) { outbox.Watch(ctx, s.warehouse.Ceilings, s.plane.Rules, s.opts.Logger) })
	s.watch("the outbox", func(ctx context.Context, send sender) error {
		for _, state := range []webhook.State{webhook.Pending, webhook.Failed} {
			n, err := outbox.Count(ctx, state)
			if err != nil {
				return err
			}
			send(gauge, "webhook_events", "Events that are not delivered.", float64(n), labels{"state": string(state)})
		}
		return nil
	})
	return outbox, nil
}
