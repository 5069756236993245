package api

import (
	"context"

	"github.com/tollbook/tollbook/billing"
)

func (r *router) mountNumbering() {
	handle(r, operation("GET /v1/numbering", "Show the last numbers of invoices and credit notes, and any restores", Finance),
		func(ctx context.Context, _ *struct{}) (billing.Numbering, error) { return r.Ledger.Series.Numbering(ctx) })
	handle(r, operation("POST /v1/numbering/confirm", "Confirm the last numbers that were issued before a restore", Finance),
		func(ctx context.Context, in *body[billing.LastNumbers]) (billing.Numbering, error) {
			return r.Ledger.Series.Confirm(ctx, in.Body, callerOf(ctx).name)
		})
}
