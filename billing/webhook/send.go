package webhook

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	senders   = 8 // requests at once, from each process
	batchSize = 64
	pollEvery = time.Second
	// claimFor outlasts an attempt, with room for clocks that differ.
	claimFor = time.Minute
	maxWait  = 24 * time.Hour
)

// waits follow the failed attempts in turn. They are those that Standard Webhooks suggests.
var waits = []time.Duration{
	5 * time.Second, 5 * time.Minute, 30 * time.Minute, 2 * time.Hour, 5 * time.Hour, 10 * time.Hour, 14 * time.Hour, 20 * time.Hour, maxWait,
}

// Send delivers events as they come due, until ctx ends. It outlasts failures of the store.
func (o *Outbox) Send(ctx context.Context, to *Endpoint, log *slog.Logger) {
	defer to.client.CloseIdleConnections()
	repeat(ctx, log, "sending webhooks", func() error {
		for {
			if found, err := o.sendDue(ctx, to, log); err != nil || found < batchSize {
				return err
			}
		}
	})
}

// repeat runs work every pollEvery until ctx ends.
func repeat(ctx context.Context, log *slog.Logger, name string, work func() error) {
	task := loop.NewTask(log, name)
	for err := work(); ctx.Err() == nil; err = work() {
		if task.Report(err); !loop.Pause(ctx, pollEvery, nil) {
			return
		}
	}
}

func (o *Outbox) sendDue(ctx context.Context, to *Endpoint, log *slog.Logger) (found int, err error) {
	due, err := o.load(ctx, `state = 'pending' AND due_us <= $1 ORDER BY due_us LIMIT $2`, o.now().UnixMicro(), batchSize)
	if err != nil {
		return 0, err
	}
	attempts := pool.New().WithErrors().WithFirstError().WithMaxGoroutines(senders)
	for _, d := range due {
		attempts.Go(func() error { return o.attempt(ctx, to, d, log) })
	}
	return len(due), attempts.Wait()
}

// attempt holds no transaction while it waits for the endpoint.
func (o *Outbox) attempt(ctx context.Context, to *Endpoint, d Delivery, log *slog.Logger) error {
	claimUS := o.now().Add(claimFor).UnixMicro()
	claimed, err := sqlrows.Changed(o.db.ExecContext(ctx, `
		UPDATE webhook_events SET due_us = $3, attempts = attempts + 1 WHERE id = $1 AND due_us = $2 AND state = 'pending'`, d.ID, d.dueUS, claimUS))
	if claimed == 0 {
		return err // another process has it
	}
	got := to.post(ctx, d, o.now())
	state, wait := got.outcome(d.Attempts + 1)
	if ctx.Err() != nil && got.status == 0 {
		state, wait, got.result = Pending, 0, "tollbook was stopped"
	}
	// An answer is worth keeping even while the process stops.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	now := o.now()
	_, err = sqlrows.Changed(o.db.ExecContext(ctx, `
		UPDATE webhook_events SET state = $3, due_us = $4, tried_us = $5, result = $6 WHERE id = $1 AND due_us = $2 AND state = 'pending'`,
		d.ID, claimUS, string(state), now.Add(wait).UnixMicro(), now.UnixMicro(), got.result))
	if state == Failed {
		log.Error("a webhook was given up on; send it again with `tollbook webhooks retry`", "id", d.ID, "type", d.Type, "result", got.result)
	}
	return err
}

// outcome gives an event's state after this answer to its nth attempt, and how long to wait for the next.
func (a answer) outcome(n int) (State, time.Duration) {
	switch {
	case a.status/100 == 2:
		return Delivered, 0
	case a.status == http.StatusGone || n > len(waits):
		return Failed, 0
	}
	wait := max(waits[n-1], min(a.retryAfter, maxWait))
	return Pending, wait + rand.N(wait/10)
}
