package billing

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/schemas"
)

// More tenants than two batches hold, with names that sort differently by bytes and by a language's rules.
// A third are listed and call, a third are listed and idle, and a third are anonymous.
func TestACloseOfManyBatchesIsWholeOrNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		const tenants = 2*batchSize + 103
		config := plans + "anonymous: {plan: one}\ntenants:\n"
		var may, late []schemas.Record
		wantMay, wantJune := map[string]string{}, map[string]string{}
		for i := range tenants {
			name := fmt.Sprint([]string{"a", "B", "é", "z"}[i%4], i)
			switch i % 3 {
			case 0:
				config += fmt.Sprintf(" %s: {plan: one}\n", name)
			case 1:
				config += fmt.Sprintf(" %s: {plan: base, starts: 2015-05-01}\n", name)
				wantMay[name], wantJune[name] = " 31.00 USD", " 31.00 USD"
				continue
			default:
				name = schemas.AnonymousPrefix + name
			}
			may, late = append(may, call(name, "2015-05-10", uint64(i+1))), append(late, call(name, "2015-05-11", uint64(i+2)))
			wantMay[name], wantJune[name] = fmt.Sprintf(" %d.00 USD", i+1), fmt.Sprintf(" %d.00 USD (%[1]d.00 for 2015-05)", i+2)
		}
		r.apply(config)
		r.record(may...)

		r.opts.Issued = func(_ context.Context, _ *sql.Tx, issued []IssuedInvoice) error {
			if len(issued) < batchSize {
				return errors.New("the last batch fails")
			}
			return nil
		}
		_, err := r.Close(r.ctx, CloseRequest{Period: "2015-05"})
		if closed, _ := r.IsClosed(r.ctx, "2015-05", ""); err == nil || closed {
			t.Fatalf("the error is %v, and closed is %v", err, closed)
		}
		r.opts.Issued = nil
		r.want(r.close("2015-05").Invoices, inOrder(wantMay)...)

		r.record(late...)
		before, err := r.PeriodState(r.ctx, "2015-05", "")
		check(t, err)
		r.want(r.closeAs("2015-06", "", r.previewID("2015-06", "")).Invoices, inOrder(wantJune)...)
		if _, err := before.Documents(r.ctx, []string{"a0"}); !errors.Is(err, ErrCorrectedMeanwhile) {
			t.Errorf("documents of a period that has been corrected since: %v", err)
		}

		var seq int64
		check(t, r.EachInvoice(r.ctx, Query{}, func(inv *Invoice) error {
			if seq++; inv.Number != numbered("INV-", seq) {
				return fmt.Errorf("invoice %d is %s", seq, inv.Number)
			}
			return nil
		}))
		if seq != 2*tenants {
			t.Errorf("there are %d invoices", seq)
		}
		july, err := r.Estimate(r.ctx, "2015-07", "")
		if check(t, err); slices.ContainsFunc(july, func(inv Invoice) bool { return inv.Total != "0.00" && inv.Total != "31.00" }) {
			t.Error("a correction would be invoiced twice")
		}
	})
}

func inOrder(byTenant map[string]string) (invoices []string) {
	for tenant, rest := range byTenant {
		invoices = append(invoices, tenant+rest)
	}
	slices.SortFunc(invoices, strings.Compare)
	return invoices
}

func TestStagedInvoicesAreRefusedOnceTheNumbersHaveMoved(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: {plan: base, starts: 2015-05-01}}`)
	d, err := r.draftNow(r.ctx, "2015-05", "")
	check(t, err)
	s := newStaged(d, &books.Pin{})
	defer s.discard()
	check(t, d.eachBill(r.ctx, nil, s.add))
	_, err = r.Series.Confirm(r.ctx, LastNumbers{"INV-000007", NoNumber}, "finance")
	check(t, err)
	err = r.Series.issue(r.ctx, func(tx *sql.Tx, h *lastIDs) error { return s.commit(r.ctx, tx, h, nil, "finance") })
	if number := r.close("2015-05").Invoices[0].Number; !errors.Is(err, errClosedMeanwhile) || number != "INV-000008" {
		t.Errorf("the commit gave %v, and the next close %s", err, number)
	}
}

func TestTenantsShareTermsOnlyIfTheyChangedOnTheSameDay(t *testing.T) {
	r := onSQLite(t)
	for _, step := range [][4]string{
		{"2015-04-01", "base", "base", "base"}, {"2015-05-11", "one", "base", "base"},
		{"2015-05-11T23:59:59Z", "one", "one", "base"}, {"2015-05-12", "one", "one", "one"},
	} {
		r.set(step[0])
		r.apply(plans + fmt.Sprintf(`tenants: {a: {plan: %s, name: A}, b: {plan: %s}, c: {plan: %s}}`, step[1], step[2], step[3]))
	}
	r.set("2015-07-01")
	r.want(r.close("2015-05").Invoices, "a 10.00 USD", "b 10.00 USD", "c 11.00 USD")
}

func TestABriefInvoiceHasItsTotalsAndCorrections(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: {plan: one, name: A}}`)
	r.record(call("a", "2015-05-10", 1))
	r.close("2015-05")
	r.record(call("a", "2015-05-11", 4), call("a", "2015-06-10", 3))
	r.close("2015-06")
	want, err := r.Invoices(r.ctx, Query{})
	check(t, err)
	for i := range want {
		want[i].Parts, want[i].Lines = []Part{}, want[i].Lines[1:]
	}
	got, err := r.Invoices(r.ctx, Query{Brief: true})
	if check(t, err); !reflect.DeepEqual(got, want) || got[1].Lines[0].Corrects != "2015-05" {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// The warehouse is asked about ten thousand listed tenants at a time. Nobody on or between the bounds may be lost or read twice.
func TestUsageIsReadWholeAcrossSeveralQueries(t *testing.T) {
	r := onSQLite(t)
	q := books.MeteredQuery{Range: Period("2015-05").utc(), Cuts: map[string][]int64{}}
	for i := range 20_001 {
		q.Cuts[fmt.Sprintf("t%05d", i)] = []int64{at("2015-05-09").UnixMicro()}
	}
	var records []schemas.Record
	for _, tenant := range []string{"a", "t00000", "t09999", "t09999x", "t10000", "t20000", "z"} {
		records = append(records, call(tenant, "2015-05-10", 1))
	}
	r.record(records...)
	read := func() {
		t.Helper()
		var got []string
		check(t, r.usage.Metered(r.ctx, q, func(usage []books.Metered) error {
			got = append(got, fmt.Sprintf("%s:%d:%t", usage[0].Tenant, usage[0].Requests, usage[0].FromUS > 0))
			return nil
		}))
		if want := "[a:1:false t00000:1:true t09999:1:true t09999x:1:false t10000:1:true t20000:1:true z:1:false]"; fmt.Sprint(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	read()
	proven, err := r.prover.Prove(r.ctx, q.Range, 0)
	check(t, err)
	q.Pin = proof.PinOf(proven)
	read()
}
