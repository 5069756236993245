package server

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tollbook/tollbook/internal/webhook"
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
	s.onceMigrated(func(ctx context.Context) { outbox.Watch(ctx, s.books, s.rules, s.opts.Logger) })
	s.metrics.MustRegister(readings(func(send sender) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		for _, state := range []webhook.State{webhook.Pending, webhook.Failed} {
			if n, err := outbox.Count(ctx, state); err == nil {
				send(gauge, "webhook_events", "Events that are not delivered.", float64(n), prometheus.Labels{"state": string(state)})
			}
		}
	}))
	return outbox, nil
}
