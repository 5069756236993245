package stripe

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	sdk "github.com/stripe/stripe-go/v85"
	"golang.org/x/sync/errgroup"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestEachInvoiceIsFinalisedWithItsTotal(t *testing.T) {
	r := onSQLite(t)
	for _, plan := range []string{"usd", "jpy", "kwd", "isk", "iqd", "free", "volume"} {
		r.add(plan, plan)
	}
	r.apply()
	pending := must(r.stripe.V1InvoiceItems.Create(r.ctx, &sdk.InvoiceItemCreateParams{Customer: new(r.customers["usd"]), Currency: new("usd"), Amount: new(int64(999))}))
	r.use("volume", "2018-01-10", 10)
	r.close("2018-01")
	r.credit("usd", "6.00")
	for _, amount := range []string{"0.004", "1.005", "0.995"} {
		r.credit("kwd", amount)
	}
	r.push("2018-01")
	r.pay("usd")
	r.pay("volume")
	r.credit("usd", "5.00")
	r.push("2018-01")

	r.want("usd", "paid 2600 -600 -500", "balance -500")
	r.want("jpy", "open 1935")
	r.want("isk", "open 70000")
	r.want("kwd", "paid 2010 -1010 -1000")
	r.wantStates("kwd", "sent", "skipped: it rounds to 0", "sent", "sent")
	r.want("free", "paid 0")
	r.want("iqd")
	r.wantStates("iqd", "waiting: Stripe does not take IQD")
	if got, want := r.documents("usd")[0].StripeID, r.atStripe("usd")[0].ID; got != want {
		t.Errorf("the ledger has the id %q, and Stripe %q", got, want)
	}
	if item := must(r.stripe.V1InvoiceItems.Retrieve(r.ctx, pending.ID, nil)); item.Invoice != nil {
		t.Errorf("the customer's pending item is on %s", item.Invoice.ID)
	}

	// One more unit halves the price of them all, which outweighs February's base.
	r.use("volume", "2018-01-11", 1)
	r.close("2018-02")
	r.push("2018-02")
	r.want("volume", "paid 2400", "paid -500", "balance -500")
}

func TestTaxIsAddedToTheTotalAndComesOffWithCredits(t *testing.T) {
	r := onSQLite(t)
	r.account.Tax = true
	r.add("usd", "contoso")
	r.add("volume", "netted", "negative")
	r.apply()
	r.use("netted", "2018-01-10", 10)
	r.use("negative", "2018-01-10", 10)
	r.close("2018-01")
	r.credit("contoso", "12.00")
	r.push("2018-01")
	r.pay("contoso")
	r.credit("contoso", "8.00") // more than is left of the larger line
	r.push("2018-01")
	r.want("contoso", "paid 3250 -1500 -1000", "balance -1000")

	r.use("netted", "2018-01-11", 1)
	r.use("netted", "2018-02-11", 10)
	r.use("negative", "2018-01-11", 1)
	r.close("2018-02")
	r.push("2018-02")
	r.want("netted", "open 3000", "open 1875")
	r.want("negative", "open 3000", "paid -500", "balance -500")
}

// dieAt pushes a tenant's documents until the nth request, which Stripe gets only if arrives. It reports whether there were that many.
func (r *rig) dieAt(tenant string, n int, arrives bool) (died bool) {
	ctx, die := context.WithCancel(r.ctx)
	defer die()
	r.setFault(func(w http.ResponseWriter, _ *http.Request, pass func(http.ResponseWriter)) {
		if n--; n > 0 {
			pass(w)
			return
		}
		if die(); arrives {
			pass(httptest.NewRecorder())
		}
	})
	defer r.setFault(nil)
	err := r.tryPush(ctx, billing.Query{Period: "2018-01", Tenant: tenant})
	if ctx.Err() == nil {
		check(err)
	}
	return ctx.Err() != nil
}

func TestAPushThatDiesAtAnyRequestIsFinishedOnce(t *testing.T) {
	r := onSQLite(t)
	const requests = 12
	name := func(n int, arrives bool) string { return fmt.Sprint("t", n, arrives) }
	for n := 1; n <= requests+1; n++ {
		r.add("usd", name(n, false), name(n, true))
	}
	r.apply()
	r.close("2018-01")
	for n := 1; n <= requests+1; n++ {
		for _, arrives := range []bool{false, true} {
			tenant := name(n, arrives)
			r.credit(tenant, "6.00")
			if died := r.dieAt(tenant, n, arrives); died != (n <= requests) {
				t.Fatalf("at request %d of %d, died is %v", n, requests, died)
			}
			r.forgetKeys()
			check(r.tryPush(r.ctx, billing.Query{Period: "2018-01", Tenant: tenant}))
			r.want(tenant, "open 2600 -600")
			r.wantStates(tenant, "sent", "sent")
		}
	}
}

func TestPushesAtOnceGetThroughRateLimitsAndLostAnswers(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		tenants := []string{"a", "b", "c", "d", "e"}
		r.add("usd", tenants...)
		r.apply()
		r.close("2018-01")
		r.credit("a", "6.00")
		tries := map[string]int{}
		r.setFault(func(w http.ResponseWriter, req *http.Request, pass func(http.ResponseWriter)) {
			request := req.URL.String() + req.Header.Get("Idempotency-Key")
			switch tries[request]++; tries[request] {
			case 1:
				answer(w, http.StatusTooManyRequests, "Too many requests")
			case 2:
				pass(httptest.NewRecorder())
				panic(http.ErrAbortHandler)
			default:
				pass(w)
			}
		})
		var processes errgroup.Group
		for range 3 {
			processes.Go(func() error { return r.tryPush(r.ctx, billing.Query{Period: "2018-01"}) })
		}
		check(processes.Wait())
		r.want("a", "open 2600 -600")
		for _, tenant := range tenants[1:] {
			r.want(tenant, "open 2600")
		}
		if s := must(r.Pushes.Summary(r.ctx, billing.Query{Period: "2018-01"})); s.Sent != 6 || s.Waiting != 0 {
			t.Errorf("the summary is %+v", s)
		}
	})
}

func TestAProcessThatHasLostItsTurnFinalisesNothing(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "contoso")
	r.apply()
	r.close("2018-01")
	check(r.Pushes.Queue(r.ctx, billing.Query{}, "finance"))
	var stale billing.Outgoing
	check(r.Pushes.EachDue(r.ctx, billing.Query{}, func(batch []billing.Outgoing) error {
		stale = batch[0]
		return nil
	}))
	r.push("2018-01")
	r.forgetKeys()
	// It goes on from having found nothing at Stripe.
	d := delivery{r.account, &stale, r.Pushes}
	if err := d.issue(r.ctx, &stale.Pushes[0], &stale.Invoice, d.invoiceKey(), r.customers["contoso"], nil); !errors.Is(err, billing.ErrOvertaken) {
		t.Errorf("got %v", err)
	}
	r.want("contoso", "open 2600", "draft 0")
}

func TestWhatARestoreLostIsNotBilledAgain(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "same", "drafted", "repriced")
	r.apply()
	r.close("2018-01")
	r.credit("same", "6.00")
	r.dieAt("drafted", 6, true)
	for _, tenant := range []string{"same", "repriced"} {
		check(r.tryPush(r.ctx, billing.Query{Period: "2018-01", Tenant: tenant}))
	}
	r.want("drafted", "draft 1000")
	before := r.documents("same")

	r.open(testengines.SQLite(t))
	r.plans["repriced"] = "dearer"
	r.apply()
	must(r.Series.Confirm(r.ctx, billing.LastNumbers{Invoice: "INV-000003", CreditNote: "CN-000001"}, "finance"))
	r.close("2018-01")
	r.credit("same", "6.00")
	r.push("2018-01")
	r.want("same", "open 2600 -600")
	r.want("drafted", "open 2600")
	for i, p := range r.documents("same") {
		if p.Number == before[i].Number || p.StripeID != before[i].StripeID {
			t.Errorf("%+v has become %+v", before[i], p)
		}
	}
	r.wantStates("repriced", "waiting: Stripe bills this period already")
	must(r.stripe.V1Invoices.VoidInvoice(r.ctx, r.atStripe("repriced")[0].ID, nil))
	r.push("2018-01")
	r.want("repriced", "void 2600", "open 3000")
}

func TestAutomaticPushesTakeOnlyNewInvoicesAndWaitForACustomer(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.add("usd", "contoso", "late", "mistyped")
		r.plans["unknown"], r.customers["late"], r.customers["mistyped"] = "free", "", "crm/17"
		r.apply()
		r.close("2018-01")
		r.account.Automatic = true
		must(r.Pushes.StartAutomatic(r.ctx))
		r.credit("contoso", "1.00")
		r.close("2018-02")
		if must(r.Pushes.InUse(r.ctx, "2018-01")) || !must(r.Pushes.InUse(r.ctx, "2018-02")) {
			t.Error("Stripe should be in use from February")
		}
		check(r.send(r.ctx, billing.Query{}))
		r.credit("contoso", "2.00")
		r.credit("late", "2.00")
		check(r.send(r.ctx, billing.Query{}))
		r.want("contoso", "open 2600 -200")
		r.wantStates("contoso", "not_queued", "not_queued", "sent", "sent")
		r.wantStates("late", "not_queued", "waiting: the tenant has no external_id", "waiting: it follows INV-")
		r.wantStates("mistyped", "not_queued", `waiting: Stripe has no customer "crm/17"`)
		r.wantStates("unknown", "not_queued", "skipped")

		r.add("usd", "late", "mistyped")
		r.apply()
		r.nowUS.Add(time.Hour.Microseconds())
		check(r.send(r.ctx, billing.Query{}))
		r.want("late", "open 2600 -200")
		r.want("mistyped", "open 2600")

		check(r.Pushes.StopAutomatic(r.ctx))
		r.close("2018-03")
		check(r.send(r.ctx, billing.Query{}))
		r.want("contoso", "open 2600 -200")
	})
}

func TestWhatWasDoneAtStripeIsNotBilledOver(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "exported", "edited", "refused")
	r.apply()
	r.close("2018-01")
	inv := must(r.Invoice(r.ctx, r.lastInvoice("exported")))
	item := must(export.StripeInvoiceItems(&inv, r.customers["exported"], false))[0].Params
	must(r.stripe.V1InvoiceItems.Create(r.ctx, &sdk.InvoiceItemCreateParams{Customer: &item.Customer, Currency: &item.Currency, Amount: &item.Amount, Metadata: item.Metadata}))
	r.dieAt("edited", 6, true)
	draft := r.atStripe("edited")[0]
	must(r.stripe.V1InvoiceItems.Create(r.ctx, &sdk.InvoiceItemCreateParams{Customer: &draft.Customer.ID, Currency: new("usd"), Amount: new(int64(1)), Invoice: &draft.ID}))
	r.setFault(func(w http.ResponseWriter, req *http.Request, pass func(http.ResponseWriter)) {
		if !strings.HasSuffix(req.URL.Path, "/finalize") {
			pass(w)
			return
		}
		refusal := reply{req.URL.Path + "auto_advance=true", httptest.NewRecorder()}
		answer(refusal, http.StatusBadRequest, "The customer has no address")
		r.replies[req.Header.Get("Idempotency-Key")] = refusal
		pass(w)
	})
	r.push("2018-01")
	r.setFault(nil)
	r.wantStates("exported", "waiting: Stripe has its lines already")
	r.wantStates("edited", "waiting: the draft "+draft.ID+" comes to 2601")
	r.wantStates("refused", "waiting: Stripe answered 400: The customer has no address")

	must(r.stripe.V1Invoices.Delete(r.ctx, draft.ID, nil))
	r.push("2018-01")
	r.want("exported")
	r.want("edited", "open 2600")
	r.want("refused", "open 2600")
}

func TestKeysAreCheckedAndNeverRepeated(t *testing.T) {
	r := onSQLite(t)
	r.add("usd", "contoso")
	r.apply()
	r.close("2018-01")
	r.setFault(func(w http.ResponseWriter, _ *http.Request, _ func(http.ResponseWriter)) {
		answer(w, http.StatusUnauthorized, "Invalid API Key provided: sk_test_****ests")
	})
	err := r.tryPush(r.ctx, billing.Query{Period: "2018-01"})
	if said := fmt.Sprint(err, r.documents("contoso")); err == nil || !strings.Contains(said, "401") || strings.Contains(said, "*ests") {
		t.Errorf("got %s", said)
	}
	r.setFault(nil)
	r.push("2018-01")

	check(r.Pushes.UseMode(r.ctx, true))
	r.wantStates("contoso", "not_queued")
	if err := r.send(r.ctx, billing.Query{}); !errors.Is(err, billing.ErrConflict) {
		t.Errorf("a test key after a live one gives %v", err)
	}

	must(NewAccount("\ufeffrk_live_abc\r\n", "https://127.0.0.1/v1/"))
	for _, bad := range [][2]string{{"pk_test_abc", ""}, {"KEY=sk_test_abc", ""}, {"sk_live_abc", "http://127.0.0.1"}, {"sk_test_abc", "sk_test_abc"}, {"sk_test_abc", "http://127.0.0.1/abc"}} {
		if _, err := NewAccount(bad[0], bad[1]); err == nil || strings.Contains(err.Error(), "abc") {
			t.Errorf("%q gives %v", bad, err)
		}
	}
}
