package billing

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/tollbook/tollbook/internal/audit"
)

func (r *rig) void(number, id string, reissue bool) VoidResult {
	r.t.Helper()
	result, err := r.Void(r.ctx, VoidRequest{ID: id, Invoice: number, Reason: "a mistake", Actor: "finance", Reissue: reissue})
	check(r.t, err)
	return result
}

func (r *rig) wantVoidRefused(req VoidRequest, want error, advice string) {
	r.t.Helper()
	req.Reason, req.Actor = "a mistake", "finance"
	if _, err := r.Void(r.ctx, req); !errors.Is(err, want) || !strings.Contains(err.Error(), advice) {
		r.t.Fatalf("%+v gave %v, want %v with %q", req, err, want, advice)
	}
}

func TestAReissueDrawsTheBalanceOnceAndLeavesTheOldInvoiceAsItWas(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.set("2016-03-01")
		r.apply(balanceConfig + "retention: {records_after_close: 1d}")
		r.grant("globex", "g", "10.00", "")
		r.record(call("globex", "2016-03-10", 25))
		r.set("2016-04-02")
		old := r.close("2016-03").Invoices[1]
		_, err := r.Credit(r.ctx, CreditRequest{ID: "c", Invoice: old.Number, Amount: "3.00", Reason: "outage", Actor: "finance"})
		check(t, err)

		var racing sync.WaitGroup
		for range 2 {
			racing.Go(func() {
				if _, err := r.Void(r.ctx, VoidRequest{ID: "k1", Invoice: old.Number, Reason: "a mistake", Actor: "finance", Reissue: true}); err != nil {
					t.Error(err)
				}
			})
		}
		racing.Wait()
		first := r.void(old.Number, "k1", true)
		r.want(first.Invoices, "globex 35.00 USD")
		r.wantPaid(first.Invoices[0], "-10.00[{g 10.00}]")
		r.wantBalance("globex", "10.00 - 10.00 - 0.00 - 0.00 = 0.00")
		kept, err := r.Invoice(r.ctx, old.Number)
		check(t, err)
		if is := first.Invoices[0]; is.Number != "INV-000003" || is.Replaces != old.Number || is.Key == old.Key ||
			kept.Digest != old.Digest || kept.Void.String() != "void, replaced by INV-000003" || !first.CreditNotes[0].Void {
			t.Fatalf("%+v replaces %+v", first, kept)
		}
		if _, err := r.Credit(r.ctx, CreditRequest{ID: "c2", Invoice: old.Number, Amount: "1.00", Reason: "outage", Actor: "finance"}); !errors.Is(err, ErrConflict) {
			t.Errorf("a credit note on a void invoice gave %v", err)
		}
		r.wantVoidRefused(VoidRequest{ID: "k2", Invoice: old.Number, Reissue: true}, ErrConflict, "replaced by INV-000003")
		r.wantVoidRefused(VoidRequest{ID: "k1", Invoice: "INV-000001", Reissue: true}, ErrConflict, "another id")
		r.wantVoidRefused(VoidRequest{ID: "k2", Invoice: "CN-000001"}, ErrNotFound, "CN-000001")

		// With no reissue the balance is given back, and late usage neither draws on it nor is invoiced.
		r.want(r.void("INV-000003", "k2", false).Invoices)
		r.wantBalance("globex", "10.00 - 0.00 - 0.00 - 0.00 = 10.00")
		r.record(call("globex", "2016-03-11", 5))
		r.wantBalance("globex", "10.00 - 0.00 - 0.00 - 0.00 = 10.00")
		r.set("2016-05-02")
		due, err := r.CloseDue(r.ctx, CloseRequest{Actor: "finance"})
		check(t, err)
		r.want(due.Invoices, "acme 20.00 USD", "globex 20.00 USD")
		r.want(r.close("2016-03").Invoices, "acme 20.00 USD")

		r.set("2016-05-10")
		if frozen, err := r.Retire(r.ctx); err != nil || len(frozen) == 0 {
			t.Fatalf("retention froze %v: %v", frozen, err)
		}
		r.wantVoidRefused(VoidRequest{ID: "k2", Invoice: "INV-000003", Reissue: true}, ErrConflict, "use another id")
		r.want(r.void("INV-000003", "k3", true).Invoices, "globex 40.00 USD")
		r.want(r.void("INV-000003", "k2", false).Invoices)
		r.wantBalance("globex", "10.00 - 10.00 - 0.00 - 0.00 = 0.00")
		if entries, _, err := audit.List(r.ctx, r.db, audit.Query{Kind: "invoice", Action: "void", Limit: 10}); err != nil || len(entries) != 2 {
			t.Errorf("the audit trail has %d voids: %v", len(entries), err)
		}

		check(t, r.Series.NoteRestore(r.ctx, "backup", r.opts.Now()))
		r.wantVoidRefused(VoidRequest{ID: "k4", Invoice: "INV-000001"}, ErrRestored, "bill confirm")
	})
}

func TestCorrectionsAreOwedOnceThroughVoids(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(balanceConfig)
	r.grant("globex", "g", "12.00", "")
	closeGlobex := func(p Period) []Invoice {
		r.set(string(p.plus(1)) + "-02")
		result, err := r.Close(r.ctx, CloseRequest{Period: p, Tenant: "globex", Actor: "finance"})
		check(t, err)
		return result.Invoices
	}
	r.record(call("globex", "2016-03-10", 10))
	r.want(closeGlobex("2016-03"), "globex 20.00 USD")
	r.record(call("globex", "2016-03-11", 5))
	const april = "globex 23.00 USD (5.00 for 2016-03) (-2.00 for 2016-03)"
	r.want(closeGlobex("2016-04"), april)

	r.want(r.void("INV-000002", "april", true).Invoices, april)
	if e := r.explain("INV-000003.3"); e.Quantity != "1" || e.Replaces != "INV-000002" {
		t.Errorf("behind the correction is %+v", e)
	}
	// March costs 35.00, of which the balance pays 12.00, and April's invoice has asked for 3.00.
	r.want(r.void("INV-000001", "march", true).Invoices, "globex 20.00 USD (-5.00 for 2016-03) (2.00 for 2016-03)")
	if e := r.explain("INV-000004.3.1"); e.Meter != "" {
		t.Errorf("behind what is taken back is %+v", e)
	}
	if carried := r.void("INV-000003", "april again", false).Carried; len(carried) != 2 {
		t.Fatalf("April's void left %+v", carried)
	}
	r.want(closeGlobex("2016-05"), april)
	r.wantBalance("globex", "12.00 - 12.00 - 0.00 - 0.00 = 0.00")

	r.void("INV-000004", "march again", false)
	r.wantBalance("globex", "12.00 - 0.00 - 0.00 - 0.00 = 12.00")
	r.want(closeGlobex("2016-06"), "globex 17.00 USD (-5.00 for 2016-03) (2.00 for 2016-03)")
	r.want(closeGlobex("2016-07"), "globex 20.00 USD")
}

func TestAReissueAsksWhetherAnUndatedEditMendsThePeriod(t *testing.T) {
	r := onSQLite(t)
	config := func(unit, more string) {
		r.apply(fmt.Sprintf(`
anonymous: {plan: p}
plans: {p: {price: {currency: USD, charges: [{name: Calls, unit: %q}]}}}
tenants: {acme: {plan: p}}
%s`, unit, more))
	}
	r.set("2016-03-01")
	config("10.00", "")
	r.record(call("acme", "2016-03-10", 3), call("ip:192.0.2.1", "2016-03-10", 4))
	r.set("2016-04-02")
	r.want(r.close("2016-03").Invoices, "acme 30.00 USD", "ip:192.0.2.1 40.00 USD")
	config("1.00", "")
	r.wantVoidRefused(VoidRequest{ID: "k", Invoice: "INV-000001", Reissue: true}, ErrConflict, "--prices latest, and the period costs 3.00 USD")
	reissue := func(number string, prices Prices) []Invoice {
		result, err := r.Void(r.ctx, VoidRequest{ID: number, Invoice: number, Reason: "price", Actor: "finance", Reissue: true, Prices: prices})
		check(t, err)
		return result.Invoices
	}
	r.want(reissue("INV-000001", PricesDated), "acme 30.00 USD")
	r.want(reissue("INV-000003", PricesLatest), "acme 3.00 USD")
	r.want(reissue("INV-000002", PricesLatest), "ip:192.0.2.1 4.00 USD")

	// The mended price is the period's from then on.
	r.record(call("acme", "2016-03-11", 2))
	r.set("2016-05-02")
	r.want(r.close("2016-04").Invoices, "acme 2.00 USD (2.00 for 2016-03)")
}

func TestAVoidTouchesOnlyItsOwnCurrency(t *testing.T) {
	r := onSQLite(t)
	config := func(secondPlan string) {
		r.apply(`
plans:
  dollars: {price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}
  euros: {price: {currency: EUR, charges: [{name: Calls, unit: "2.00"}]}}
  pounds: {price: {currency: GBP, charges: [{name: Calls, unit: "3.00"}]}}
tenants: {acme: {plan: [{plan: dollars}, {plan: ` + secondPlan + `, from: 2016-03-15}]}}`)
	}
	r.set("2016-03-01")
	config("euros")
	r.record(call("acme", "2016-03-10", 3), call("acme", "2016-03-20", 4))
	r.set("2016-04-02")
	r.want(r.close("2016-03").Invoices, "acme 8.00 EUR", "acme 3.00 USD")
	r.record(call("acme", "2016-03-11", 1), call("acme", "2016-03-21", 1))
	config("pounds")
	r.want(r.void("INV-000001", "euros", true).Invoices, "acme 15.00 GBP")
	r.set("2016-05-02")
	r.want(r.close("2016-04").Invoices, "acme 0.00 GBP", "acme 1.00 USD (1.00 for 2016-03)")

	r.void("INV-000002", "dollars", false)
	r.record(call("acme", "2016-03-12", 1), call("acme", "2016-03-22", 1))
	r.set("2016-06-02")
	r.want(r.close("2016-05").Invoices, "acme 3.00 GBP (3.00 for 2016-03)", "acme -1.00 USD (-1.00 for 2016-03)")
}

func TestAnInvoiceKeepsItsPartiesAndOneSeriesRunsThroughPrefixes(t *testing.T) {
	r := onSQLite(t)
	config := func(invoicing, tenant string) {
		r.apply(`
invoicing: ` + invoicing + `
plans: {p: {price: {currency: USD, base: "5.00"}}}
tenants: {acme: {plan: p, name: Acme, timezone: Pacific/Auckland, invoicing: ` + tenant + `}}`)
	}
	r.set("2016-03-01")
	config(`{seller: {name: Seller, address: "1 Road\nTown\n", tax_id: DK1}, days_to_pay: 14}`, `{tax_id: NZ2, purchase_order: PO-7}`)
	r.set("2016-04-02T20:00:00Z")
	r.close("2016-03")
	config(`{seller: {name: Other}, prefix: 2016-A_, credit_note_prefix: K}`, `{name: Acme Ltd, days_to_pay: 0}`)
	r.void("INV-000001", "k", true)
	for number, want := range map[string]string{
		"INV-000001":    "&{Seller 1 Road\nTown DK1} &{Acme  NZ2} PO-7 2016-04-17",
		"2016-A_000002": "&{Other  } &{Acme Ltd  }  2016-04-03",
	} {
		inv, err := r.Invoice(r.ctx, number)
		if got := fmt.Sprintf("%v %v %s %s", inv.Seller, inv.Buyer, inv.PurchaseOrder, inv.DueDate); err != nil || got != want {
			t.Errorf("%s has %q, want %q: %v", number, got, want, err)
		}
		r.explain(number + ".1")
	}
	_, err := r.Credit(r.ctx, CreditRequest{ID: "c", Invoice: "2016-A_000002", Amount: "1.00", Reason: "outage", Actor: "finance"})
	check(t, err)
	n, err := r.Series.Numbering(r.ctx)
	if check(t, err); n.Last != (LastNumbers{"2016-A_000002", "K000001"}) {
		t.Errorf("the last numbers are %+v", n.Last)
	}
	if _, err := r.Series.Confirm(r.ctx, LastNumbers{"K000009", "2016-A_000009"}, "finance"); !errors.Is(err, ErrInvalid) {
		t.Errorf("swapped numbers gave %v", err)
	}
	n, err = r.Series.Confirm(r.ctx, LastNumbers{"LOST-000004", "K000001"}, "finance")
	if check(t, err); n.Restores[0].LostNumbers() != "LOST-000003 to LOST-000004" {
		t.Errorf("lost are %s", n.Restores[0].LostNumbers())
	}
}

func TestAReissueTruesUpACommitmentOnce(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(`
plans: {p: {price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}}
tenants: {acme: {plan: p, contract: {commit: {amount: "100.00", from: 2016-03-01, months: 1}}}}`)
	r.record(call("acme", "2016-03-10", 30))
	r.set("2016-04-02")
	r.want(r.close("2016-03").Invoices, "acme 100.00 USD")
	r.record(call("acme", "2016-03-11", 5))
	r.want(r.void("INV-000001", "k", true).Invoices, "acme 100.00 USD")
	r.set("2016-05-02")
	r.want(r.close("2016-04").Invoices, "acme 0.00 USD")

	// With no reissue the commitment stands, and the result says so.
	if !r.void("INV-000002", "waive", false).Committed || r.void("INV-000003", "april", false).Committed {
		t.Error("only March's void should name the commitment")
	}
	r.set("2016-06-02")
	r.want(r.close("2016-05").Invoices, "acme 100.00 USD")
}
