// Package stripe sends the ledger's invoices, credit notes and voids to Stripe, each once.
//
// Stripe forgets an idempotency key after a day, and a restore can make the ledger forget
// what was sent. So neither is relied on alone. Each object at Stripe has its document's
// key in its metadata, and before one is made, the customer's are listed. Unlike a search,
// a list is never stale. Idempotency keys cover the request that is still under way.
//
// An invoice is a draft, which Stripe does not collect, until its total has been checked.
// Only the draft whose id the ledger has stored is ever finalised.
//
// The package does not follow payments, and never refunds one.
package stripe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	sdk "github.com/stripe/stripe-go/v85"
	"golang.org/x/sync/errgroup"

	"github.com/tollbook/tollbook/billing"
)

// tenantsAtOnce keeps the requests below Stripe's rate limits, and leaves room for the account's other users.
const tenantsAtOnce = 4

// Pusher works through a ledger's queue. Any number may run on one ledger.
type Pusher struct {
	account *Account
	pushes  *billing.Pushes
	logger  *slog.Logger
}

// Open fails if the ledger has been pushed with a live key, and the account's is a test key.
func Open(ctx context.Context, account *Account, pushes *billing.Pushes, logger *slog.Logger) (*Pusher, error) {
	return &Pusher{account, pushes, logger}, pushes.UseMode(ctx, account.live)
}

// Send sends the documents of q's period and tenant that are due, after queueing new ones if the account is automatic.
// One that Stripe cannot take stays waiting, with the reason. Only a failure that the rest would share is returned.
func (p *Pusher) Send(ctx context.Context, q billing.Query) error {
	if err := p.pushes.UseMode(ctx, p.account.live); err != nil { // another process may have gone live
		return err
	}
	if p.account.Automatic {
		if err := p.pushes.QueueNew(ctx); err != nil {
			return err
		}
	}
	return p.pushes.EachDue(ctx, q, func(batch []billing.Outgoing) error {
		// A tenant's invoices go in order, since one may leave a credit for the next.
		byTenant := map[string][]billing.Outgoing{}
		for _, o := range batch {
			byTenant[o.Invoice.Tenant] = append(byTenant[o.Invoice.Tenant], o)
		}
		sending, ctx := errgroup.WithContext(ctx)
		sending.SetLimit(tenantsAtOnce)
		for _, invoices := range byTenant {
			sending.Go(func() (err error) {
				for i := 0; i < len(invoices) && err == nil; i++ {
					err = p.sendWaiting(ctx, &invoices[i])
				}
				return err
			})
		}
		return sending.Wait()
	})
}

// delivery is the sending of one invoice's documents.
type delivery struct {
	*Account
	*billing.Outgoing
	pushes *billing.Pushes
}

// sendWaiting sends an invoice's waiting documents in order, up to the first that fails.
func (p *Pusher) sendWaiting(ctx context.Context, o *billing.Outgoing) error {
	d := delivery{p.account, o, p.pushes}
	for i := range o.Pushes {
		push := &o.Pushes[i]
		if push.State != billing.PushWaiting {
			continue
		}
		var err error
		switch {
		case o.Invoice.Altered:
			err = obstaclef("%s no longer has the digest that it was issued with; run `tollbook reconcile --period %s`", push.Invoice, push.Period)
		case push.Kind == billing.PushInvoice && o.Invoice.Void != nil:
			err = d.withhold(ctx, push)
		case push.Kind == billing.PushInvoice:
			err = d.sendInvoice(ctx, push)
		case push.Kind == billing.PushCredit:
			err = d.sendCredit(ctx, push, i-1)
		case push.Kind == billing.PushVoid:
			err = d.sendVoid(ctx, push)
		}
		if err != nil {
			return p.postpone(ctx, push, err)
		}
	}
	return nil
}

// postpone notes a document's failure, and returns an error if others would fail too.
func (p *Pusher) postpone(ctx context.Context, push *billing.Push, failure error) error {
	if ctx.Err() != nil || errors.Is(failure, billing.ErrOvertaken) {
		return ctx.Err()
	}
	if isRefusal(failure) {
		push.Refusals++
	}
	why := describe(failure)
	if err := p.pushes.Postpone(ctx, push, why); err != nil {
		return err
	}
	if _, alone := errors.AsType[obstacle](failure); !alone && !isRefusal(failure) && statusOf(failure) != http.StatusInternalServerError {
		return fmt.Errorf("pushing %s to Stripe: %s", push.Name(), why)
	}
	if why != push.Detail {
		p.logger.Warn("a document is not pushed to Stripe", "document", push.Name(), "tenant", push.Tenant, "why", why)
	}
	return nil
}

// The names in the metadata of Stripe's objects. They find what earlier releases sent, so they can never change.
const (
	keyField     = "tollbook_key"
	invoiceField = "tollbook_invoice"
	tenantField  = "tollbook_tenant"
	periodField  = "tollbook_period"
	itemField    = "tollbook_item" // an item's place on its invoice
)

// invoiceKey falls back to the digest for an invoice that was issued before they had keys.
func (d delivery) invoiceKey() string { return cmp.Or(d.Invoice.Key, d.Invoice.Digest) }

// once gives a request its idempotency key. Stripe replays a refusal as it does a success, so each refusal starts new keys.
// Any other failure may yet have had its effect, and keeps them.
func once(push *billing.Push, step, of string) sdk.Params {
	return sdk.Params{IdempotencyKey: new(fmt.Sprintf("tollbook-%s-%s-%d", step, of, push.Refusals))}
}

func longPages() sdk.ListParams { return sdk.ListParams{Limit: new(int64(100))} }

// all reads every page of a list.
func all[T any](ctx context.Context, list *sdk.V1List[T]) (found []T, _ error) {
	for item, err := range list.All(ctx) {
		if err != nil {
			return nil, err
		}
		found = append(found, item)
	}
	return found, nil
}
