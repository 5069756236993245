package stripe

import (
	"fmt"
	"testing"
	"time"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/civil"
)

// void voids a tenant's last invoice.
func (r *rig) void(tenant string, reissue bool) {
	number := r.lastInvoice(tenant)
	must(r.Void(r.ctx, billing.VoidRequest{ID: "void-" + number, Invoice: number, Reason: "A mistake", Actor: "finance", Reissue: reissue}))
}

func TestAVoidLeavesOnlyItsReissueOwed(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "open", "paid", "credited", "taxed", "unsent", "drafted", "unheard")
	r.add("free", "free")
	r.add("volume", "negative")
	r.apply()
	r.use("negative", "2018-01-10", 10)
	r.close("2018-01")
	r.credit("credited", "6.00")
	for _, tenant := range []string{"open", "paid", "credited", "free", "negative", "taxed"} {
		r.account.Tax = tenant == "taxed"
		check(r.tryPush(r.ctx, billing.Query{Period: "2018-01", Tenant: tenant}))
	}
	r.account.Tax = false
	r.pay("paid")
	r.pay("taxed")
	r.dieAt("drafted", 6, true)
	r.dieAt("unheard", 9, true)
	r.credit("credited", "1.00")
	for _, tenant := range []string{"open", "paid", "credited", "unsent"} {
		r.void(tenant, true)
	}
	for _, tenant := range []string{"taxed", "drafted", "unheard", "free"} {
		r.void(tenant, false)
	}
	r.push("2018-01")

	r.want("open", "void 2600", "open 2600")
	r.want("paid", "paid 2600 -2600", "paid 2600")
	r.want("credited", "paid 2600 -600 -2000", "open 2600")
	r.wantStates("credited", "sent", "sent", "skipped", "sent", "sent")
	r.want("taxed", "paid 3250 -3250", "balance -3250")
	r.want("unsent", "open 2600")
	r.wantStates("unsent", "skipped", "skipped", "sent")
	r.want("drafted")
	if items := must(all(r.ctx, r.stripe.V1InvoiceItems.List(r.ctx, &sdk.InvoiceItemListParams{Customer: new(r.customers["drafted"])}))); len(items) > 0 {
		t.Errorf("the deleted draft has left %d items", len(items))
	}
	r.want("unheard", "void 2600")
	r.want("free", "paid 0")
	r.wantStates("free", "sent", "skipped")

	r.use("negative", "2018-01-11", 1)
	r.close("2018-02")
	q := billing.Query{Period: "2018-02", Tenant: "negative"}
	check(r.tryPush(r.ctx, q))
	r.void("negative", true)
	check(r.tryPush(r.ctx, q))
	r.want("negative", "open 2400", "paid -500", "paid 500", "paid -500", "balance -500")
}

func TestAVoidThatDiesAtAnyRequestIsSentOnce(t *testing.T) {
	r := onSQLite(t)
	for n := 1; n <= 3; n++ {
		r.add("usd", fmt.Sprint("open", n), fmt.Sprint("paid", n))
	}
	r.apply()
	r.close("2018-01")
	r.push("2018-01")
	for n := 1; n <= 3; n++ {
		r.pay(fmt.Sprint("paid", n))
		for state, want := range map[string][]string{"open": {"void 2600"}, "paid": {"paid 2600 -2600", "balance -2600"}} {
			tenant := fmt.Sprint(state, n)
			r.void(tenant, false)
			r.dieAt(tenant, n, true)
			r.forgetKeys()
			r.push("2018-01")
			r.want(tenant, want...)
			r.wantStates(tenant, "sent", "sent")
		}
	}
}

func TestTheReissueOfAnInvoiceThatWasCollectedElsewhereIsNotPushedUnasked(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		r.add("usd", "contoso")
		r.apply()
		r.close("2018-01")
		r.account.Automatic = true
		must(r.Pushes.StartAutomatic(r.ctx))
		r.void("contoso", true)
		r.close("2018-02")
		check(r.send(r.ctx, billing.Query{}))
		r.void("contoso", true)
		check(r.send(r.ctx, billing.Query{}))
		r.want("contoso", "void 2600", "open 2600")
		r.wantStates("contoso", "not_queued", "not_queued", "not_queued", "sent", "sent", "sent")
	})
}

func TestAnInvoiceIsCollectedOnItsTerms(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "card", "overdue", "patient")
	r.apply()
	r.close("2018-01")
	check(r.Pushes.Queue(r.ctx, billing.Query{}, "finance"))
	nextMonth := time.Now().UTC().AddDate(0, 1, 0)
	check(r.Pushes.EachDue(r.ctx, billing.Query{}, func(batch []billing.Outgoing) error {
		batch[0].Invoice.DueDate = civil.DateOf(batch[0].Invoice.IssuedAt)
		batch[2].Invoice.DueDate, batch[2].Invoice.PurchaseOrder = civil.DateOf(nextMonth), "PO-7"
		for i := range batch {
			check(delivery{r.account, &batch[i], r.Pushes}.sendInvoice(r.ctx, &batch[i].Pushes[0]))
		}
		return nil
	}))
	if inv := r.atStripe("card")[0]; inv.CollectionMethod != sdk.InvoiceCollectionMethodChargeAutomatically {
		t.Errorf("an invoice that is due at once has the method %s", inv.CollectionMethod)
	}
	if inv := r.atStripe("overdue")[0]; inv.CollectionMethod != sdk.InvoiceCollectionMethodSendInvoice || inv.DueDate != inv.Created+24*3600 {
		t.Errorf("an invoice that is overdue has the method %s, and is due at %d", inv.CollectionMethod, inv.DueDate)
	}
	inv := r.atStripe("patient")[0]
	if due := time.Unix(inv.DueDate, 0).UTC(); civil.DateOf(due) != civil.DateOf(nextMonth) || len(inv.CustomFields) != 2 || inv.CustomFields[1].Value != "PO-7" {
		t.Errorf("it is due at %v, with %d custom fields", due, len(inv.CustomFields))
	}
}
