package server

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/stripe"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

const (
	pushEvery = 2 * time.Second
	// pushRest follows a failure that every document would share, such as a revoked key.
	pushRest = time.Minute
)

// startPushes lets the API push to Stripe, and works through the queue in the background.
func (c controlRole) startPushes(ctx context.Context, b *api.Backend) error {
	pushes, account := b.Ledger.Pushes, c.opts.Stripe
	c.metrics.addQuery("the queue for Stripe", func(ctx context.Context, send sender) error {
		n, err := pushes.Waiting(ctx)
		if err == nil {
			send(gauge, "stripe_waiting", "Documents that are queued for Stripe, and not sent.", float64(n), nil)
		}
		return err
	})
	if !c.opts.Temporary && (account == nil || !account.Automatic) {
		if err := pushes.StopAutomatic(ctx); err != nil {
			return err
		}
	}
	if account == nil {
		return nil
	}
	pusher, err := stripe.Open(ctx, account, pushes, c.opts.Logger)
	if err != nil {
		return err
	}
	b.Push = pusher.Send
	if account.Automatic {
		started, err := pushes.StartAutomatic(ctx)
		if err != nil {
			return err
		}
		if started && c.opts.Temporary { // a command's flag holds for that command alone
			c.onShutdown(pushes.StopAutomatic)
		}
	}
	if c.opts.Temporary {
		return nil
	}
	var failure error
	var triedAt time.Time
	c.repeat("pushing to Stripe", pushEvery, func(ctx context.Context) error {
		if failure == nil || time.Since(triedAt) > pushRest {
			failure, triedAt = pusher.Send(ctx, billing.Query{}), time.Now()
		}
		return failure
	})
	return nil
}
