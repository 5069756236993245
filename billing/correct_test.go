package billing

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

func TestLateRecordsAreCorrectedOnceUpOrDown(t *testing.T) {
	onPostgres(t, func(t *testing.T, r *rig) {
		r.apply(plans + `
anonymous: {plan: two}
tenants: {down: {plan: volume}, same: &one {plan: one, starts: 2015-01-01}, up: *one}`)
		r.record(call("down", "2015-05-10", 100), call("up", "2015-05-10", 10), call("same", "2015-05-10", 1))
		may := r.close("2015-05")
		r.want(may.Invoices, "down 300.00 USD", "same 1.00 USD", "up 10.00 USD")

		r.record(call("down", "2015-05-10", 1), call("up", "2015-05-10", 2), call("up", "2015-05-31T23:59:59.999999Z", 3), call("up", "2015-06-01", 40),
			call("same", "2015-05-10", 5, failed), call("ip:192.0.2.1", "2015-05-20", 4))
		// A new price, even one dated back, does not reach a closed period.
		r.apply(`
plans:
  one: {price: [{currency: USD, charges: [{name: Calls, unit: "9"}], from: 2015-01-01}, {currency: USD, charges: [{name: Calls, unit: "1"}], from: 2015-06-01}]}
  two: {}
  volume: {}
anonymous: {plan: two}
tenants: {down: {plan: volume}, same: &one {plan: one, starts: 2015-01-01}, up: *one}`)
		if again := r.close("2015-05"); !reflect.DeepEqual(again.Invoices, may.Invoices) {
			t.Fatalf("May is now %+v", again.Invoices)
		}
		want := []string{"down -199.00 USD (-199.00 for 2015-05)", "ip:192.0.2.1 8.00 USD (8.00 for 2015-05)", "same 0.00 USD", "up 45.00 USD (5.00 for 2015-05)"}
		preview, err := r.Preview(r.ctx, "2015-06", "", 0)
		check(t, err)
		r.want(preview.Invoices, want...)
		r.want(r.close("2015-06").Invoices, want...)
		r.want(r.close("2015-07").Invoices, "same 0.00 USD", "up 0.00 USD")

		r.record(call("up", "2015-05-10", 100))
		r.want(r.close("2015-08").Invoices, "same 0.00 USD", "up 100.00 USD (100.00 for 2015-05)")
		for id, want := range map[string][2]int{"INV-000003.1": {10, 1}, "INV-000007.2": {2, 2}, "INV-000007.2.1": {5, 2}, "INV-000011.2.1": {100, 1}} {
			if e := r.explain(id); string(e.Quantity) != fmt.Sprint(want[0]) || len(e.Records) != want[1] {
				t.Errorf("behind %s is a quantity of %s in %d records, want %v", id, e.Quantity, len(e.Records), want)
			}
		}
	})
}

func TestACorrectionWaitsForItsProofAndItsTenant(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: &a {plan: one, starts: 2015-01-01}, b: *a}`)
	r.close("2015-05")
	late := r.stream(call("a", "2015-05-10", 1), call("b", "2015-05-10", 2))
	r.deliver(late[0])
	june := r.close("2015-06")
	if r.want(june.Invoices, "a 0.00 USD", "b 0.00 USD"); fmt.Sprint(june.Deferred) != "[2015-05]" {
		t.Errorf("deferred: %v", june.Deferred)
	}
	r.deliver(late[1:]...)
	one, err := r.Close(r.ctx, CloseRequest{Period: "2015-07", Tenant: "a", Actor: "finance"})
	check(t, err)
	r.want(one.Invoices, "a 1.00 USD (1.00 for 2015-05)")
	r.want(r.close("2015-07").Invoices, "a 1.00 USD (1.00 for 2015-05)", "b 2.00 USD (2.00 for 2015-05)")
}

func TestAnInsertByAConsumerThatLostItsPartitionChangesNothing(t *testing.T) {
	r := onSQLite(t)
	r.apply(plans + `tenants: {a: {plan: one, starts: 2015-01-01}}`)
	messages := r.stream(call("a", "2015-05-10", 1), call("a", "2015-05-11", 2))
	r.deliver(messages...)
	may := r.close("2015-05")
	before := r.explain("INV-000001.1")

	check(t, r.books.Conn.Exec(r.ctx, `SYSTEM STOP MERGES records`))
	r.deliver(messages...)
	proof, err := r.books.Prover.Prove(r.ctx, Period("2015-05").utc(), 0)
	if check(t, err); !proof.Complete || proof.Records != 2 {
		t.Errorf("the proof is %+v", proof)
	}
	if after := r.explain("INV-000001.1"); !reflect.DeepEqual(r.close("2015-05").Invoices, may.Invoices) || !reflect.DeepEqual(after, before) || after.Quantity != "3" {
		t.Errorf("behind the line was %+v, and now is %+v", before, after)
	}
	r.want(r.close("2015-06").Invoices, "a 0.00 USD")
}

// Tenants with the same plan and records owe the same in the end, though one's records come on time and the other's at random.
func TestWhenRecordsArriveDoesNotChangeWhatIsOwed(t *testing.T) {
	r, random := onSQLite(t), rand.New(rand.NewPCG(1, 2))
	const pairs, months = 12, 4
	config := plans + `  least: {price: {currency: USD, minimum: "80", charges: [{name: Calls, model: package, size: 7, amount: "3.333", included: 9}]}}
tenants:`
	var arrivals [months][]schemas.Record
	for i := range pairs {
		plan := func() string { return []string{"base", "volume", "least", "yen", "free"}[random.IntN(5)] }
		terms := fmt.Sprintf("{plan: [{plan: %s}, {plan: %s, from: 2015-0%d-%02d}], timezone: %s}", plan(), plan(), 2+random.IntN(2), 1+random.IntN(28),
			[]string{"UTC", "Asia/Kathmandu", "America/St_Johns", "Pacific/Kiritimati"}[i%4])
		config += fmt.Sprintf("\n  early%d: %s\n  late%[1]d: %[2]s", i, terms)
		for range 20 {
			when := at("2015-02-02").Add(time.Duration(random.IntN(12))*120*time.Hour + time.Duration(random.IntN(86400))*time.Second).Format(time.RFC3339)
			units, month := random.Uint64N(30), random.IntN(months)
			arrivals[0] = append(arrivals[0], call(fmt.Sprint("early", i), when, units))
			arrivals[month] = append(arrivals[month], call(fmt.Sprint("late", i), when, units))
		}
	}
	r.apply(config)
	owed, corrections := map[string]int64{}, 0
	for month, records := range arrivals {
		r.record(records...)
		for _, inv := range r.close(Period("2015-02").plus(month)).Invoices {
			for _, l := range inv.Lines {
				period := inv.Period
				if l.Corrects != "" {
					period, corrections = l.Corrects, corrections+1
				}
				owed[fmt.Sprint(inv.Tenant, " ", period, " ", inv.Currency)] += l.AmountMinor
			}
		}
	}
	for key, early := range owed {
		if key[0] == 'e' && owed["late"+key[len("early"):]] != early {
			t.Errorf("%s is %d, and with late records %d", key, early, owed["late"+key[len("early"):]])
		}
	}
	if corrections < pairs {
		t.Errorf("only %d corrections were made", corrections)
	}
}

func TestCreditNotes(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.apply(plans + `tenants: {a: {plan: base, starts: 2015-01-01}, b: {plan: yen, starts: 2015-01-01}}`)
		may := r.close("2015-05")
		for _, c := range []struct {
			id, invoice, amount, reason string
			number                      string
			err                         error
		}{
			{"k1", "INV-000001", "30", "Outage", "CN-000001", nil},
			{"k1", "INV-000001", "30.00", "Outage", "CN-000001", nil},
			{"k1", "INV-000001", "1", "Outage", "", ErrConflict},
			{"k1", "INV-000002", "3000", "Outage", "", ErrConflict},
			{"k2", "INV-000001", "1.01", "More than is left", "", ErrConflict},
			{"k2", "INV-000002", "0.5", "Half a yen", "", ErrInvalid},
			{"k2", "INV-000001", "-1", "A debit", "", ErrInvalid},
			{"k2", "INV-000001", "0", "Nothing", "", ErrInvalid},
			{"k2", "INV-000001", "1", " ", "", ErrInvalid},
			{"", "INV-000001", "1", "No id", "", ErrInvalid},
			{"k2", "INV-000003", "1", "No invoice", "", ErrNotFound},
			{"k2", "INV-000001", "1", "The rest", "CN-000002", nil},
		} {
			note, err := r.Credit(r.ctx, CreditRequest{ID: c.id, Invoice: c.invoice, Amount: c.amount, Reason: c.reason, Actor: "finance"})
			if note.Number != c.number || !errors.Is(err, c.err) {
				t.Errorf("%+v: got %q, %v", c, note.Number, err)
			}
		}
		if notes, err := r.CreditNotes(r.ctx, Query{Tenant: "a"}); err != nil || len(notes) != 2 || !reflect.DeepEqual(r.close("2015-05").Invoices, may.Invoices) {
			t.Errorf("the notes are %+v (%v), or an invoice has changed", notes, err)
		}

		_, err := r.db.ExecContext(r.ctx, `UPDATE billing_invoices SET body = replace(body, '10000', '20000') WHERE seq = 2`)
		check(t, err)
		_, crediting := r.Credit(r.ctx, CreditRequest{ID: "k3", Invoice: "INV-000002", Amount: "15000", Reason: "Outage", Actor: "finance"})
		_, closing := r.Close(r.ctx, CloseRequest{Period: "2015-05", Actor: "finance"})
		for _, err := range []error{crediting, closing} {
			if !strings.Contains(fmt.Sprint(err), "INV-000002 no longer has the digest") {
				t.Errorf("an edited invoice gave %v", err)
			}
		}
	})
}
