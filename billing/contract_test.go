package billing

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// contractPlans charge 1.00 a unit. Tenants follow them.
const contractPlans = `
services:
  api: {upstream: "http://127.0.0.1:1", routes: [{api: GET /v1/users}]}
plans:
  list: {price: {currency: USD, charges: [{name: Calls, code: CALL, unit: "1.00"}]}}
  prepaid: {prepaid: true, price: {currency: USD, base: "20.00", charges: [{name: Calls, code: CALL, unit: "1.00"}]}}
tenants:
`

// wantKinds compares an invoice's lines, each written as its kind and its amount.
func (r *rig) wantKinds(inv Invoice, want string) {
	r.t.Helper()
	var got []string
	for _, l := range inv.Lines {
		got = append(got, fmt.Sprint(l.Kind, " ", l.Amount))
	}
	if strings.Join(got, ", ") != want {
		r.t.Fatalf("%s's invoice for %s has %s, want %s", inv.Tenant, inv.Period, strings.Join(got, ", "), want)
	}
}

func TestADatedContractIsOwedFromBeforeItsTenantWasListed(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-03-01")
	r.apply(contractPlans + "  old: {plan: list}")
	r.set("2016-06-10")
	r.close("2016-03")
	r.apply(contractPlans + `
  old: {plan: list}
  signed: {plan: list, contract: {from: 2016-03-22, base: "310.00"}}
  undated: {plan: list, contract: {base: "310.00"}}
`)
	r.want(r.close("2016-04").Invoices, "old 0.00 USD", "signed 410.00 USD (100.00 for 2016-03)")
	r.want(r.close("2016-05").Invoices, "old 0.00 USD", "signed 310.00 USD")
}

func TestAContractHoldsByItsDatesAndIsFixedAtTheClose(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-04-01")
	const steady = `
  floor: {plan: list, contract: {base: "100.00", minimum: "140.00", discounts: {name: Partner, percent: 10}}}
  funded: {plan: prepaid, contract: {discounts: [{percent: 25}, {amount: "18.00"}]}}
  small: {plan: list, contract: {discounts: {amount: "80.00"}}}
`
	r.apply(contractPlans + steady + "  signed: {plan: list}")
	r.grant("funded", "pay", "100.00", "")
	r.record(call("floor", "2016-04-05", 50), call("funded", "2016-04-05", 40), call("small", "2016-04-05", 50),
		call("signed", "2016-04-05", 10), call("signed", "2016-04-15", 10), call("signed", "2016-04-25", 10))
	// The contract holds from the day of the edit, and its discount from its own date.
	r.set("2016-04-21T12:00:00Z")
	r.apply(contractPlans + steady + `  signed: {plan: list, contract: {base: 30, charges: {code: CALL, unit: "0.50"}, discounts: {percent: 20, from: 2016-04-11}}}`)
	r.wantBalance("funded", "100.00 - 27.00 - 0.00 - 0.00 = 73.00")
	positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: []string{"funded"}})
	if check(t, err); positions[0].Current.Parts[0].Price.Charges[0].Unit != "0.75" {
		t.Errorf("gateways are taken to charge %+v", positions[0].Current.Parts[0].Price)
	}

	r.set("2016-05-02")
	april := r.close("2016-04").Invoices
	r.wantKinds(april[0], "base 100.00, usage 50.00, discount -15.00, minimum 5.00")
	r.wantKinds(april[1], "base 20.00, usage 40.00, discount -15.00, discount -18.00, prepaid -27.00")
	r.wantKinds(april[2], "usage 20.00, base 10.00, usage 5.00, discount -5.00")
	r.wantKinds(april[3], "usage 50.00, discount -50.00")
	if e := r.explain(april[2].Lines[3].ID); e.Line.Working() != "20% of 35.00, for 20 of 30 days" || e.Part.Days != 20 {
		t.Errorf("the discount is explained as %q, over %+v", e.Line.Working(), e.Part)
	}

	r.apply(contractPlans + "  {floor: {plan: list}, funded: {plan: prepaid}, small: {plan: list}, signed: {plan: list}}")
	r.record(call("floor", "2016-04-06", 100), call("funded", "2016-04-06", 4), call("small", "2016-04-06", 40))
	r.set("2016-06-02")
	may, err := r.Preview(r.ctx, "2016-05", "", 0)
	check(t, err)
	var corrections []string
	for _, inv := range may.Invoices {
		for _, l := range inv.Lines {
			if l.Corrects != "" {
				corrections = append(corrections, inv.Tenant+" "+l.Amount)
			}
		}
	}
	if want := []string{"floor 85.00", "funded 3.00", "funded -3.00", "small 10.00"}; !slices.Equal(corrections, want) {
		t.Errorf("the corrections are %q, want %q", corrections, want)
	}
}

func TestACommitmentIsTruedUpOnceWhateverTheOrderOfClosesAndRecords(t *testing.T) {
	onPostgres(t, func(t *testing.T, r *rig) {
		r.set("2016-01-01")
		const commit = `contract: {commit: {amount: "300.00", from: 2016-01-01, months: 3}}`
		r.apply(contractPlans + "  acme: {plan: list, " + commit + "}\n  gone: {plan: list, ends: 2016-02-01, " + commit + "}")
		r.record(call("acme", "2016-01-05", 50), call("acme", "2016-02-05", 60), call("acme", "2016-03-05", 70), call("gone", "2016-01-05", 100))
		r.set("2016-02-02")
		january := r.close("2016-01").Invoices
		r.wantKinds(january[0], "usage 50.00")
		r.wantKinds(january[1], "usage 100.00, commit 200.00")
		if got := january[0].Commitment.String(); got != "Commitment of 300.00 from 2016-01-01 to 2016-03-31: 50.00 spent, 250.00 to go." {
			t.Error(got)
		}

		// A renewal that replaces the commitment before its end leaves it in force.
		r.set("2016-03-20")
		r.apply(contractPlans + "  acme: {plan: list, " + strings.Replace(commit, "2016-01-01", "2016-04-01", 1) + "}\n  gone: {plan: list, ends: 2016-02-01, " + commit + "}")
		r.record(call("acme", "2016-01-06", 5))
		r.set("2016-04-02")
		march := r.close("2016-03").Invoices
		r.want(march, "acme 190.00 USD (5.00 for 2016-01)")
		r.wantKinds(march[0], "usage 70.00, correction 5.00, commit 115.00")
		if e := r.explain(march[0].Lines[2].ID); e.Line.Working() != "300.00 committed from 2016-01-01, 185.00 spent" {
			t.Error(e.Line.Working())
		}
		r.record(call("acme", "2016-02-06", 10))
		r.wantKinds(r.close("2016-02").Invoices[0], "usage 70.00, commit -10.00")

		r.record(call("acme", "2016-03-06", 200), call("acme", "2016-04-05", 1))
		r.set("2016-05-02")
		april := r.close("2016-04").Invoices
		r.wantKinds(april[0], "usage 1.00, correction 200.00, commit -105.00")
		if p := april[0].Commitment; p.From.String() != "2016-04-01" || p.Spent != "1.00" || p.Due || len(april) != 1 {
			t.Errorf("the renewal stands at %+v, among %d invoices", p, len(april))
		}
		r.set("2016-06-02")
		r.wantKinds(r.close("2016-05").Invoices[0], "usage 0.00")
	})
}

func TestAnExclusionOrAReissueMovesTheTrueUpAndNotTheTotal(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-01-01")
	r.apply(contractPlans + `  acme: {plan: list, billing_day: 15, starts: 2016-01-15, contract: {commit: {amount: "300.00", from: 2016-01-15, months: 2}}}`)
	r.record(call("acme", "2016-01-20", 50), call("acme", "2016-01-21", 20), call("acme", "2016-03-14", 60))
	r.set("2016-03-16")
	january := r.close("2016-01").Invoices[0]
	r.wantKinds(r.close("2016-02").Invoices[0], "usage 60.00, commit 170.00")
	leaked := books.Filter{Tenant: "acme", Range: between(at("2016-01-21"), at("2016-01-22"))}
	_, err := r.Exclusions.Add(r.ctx, ExclusionRequest{ID: "leak", Reason: "a leaked key", Actor: "finance", Filter: leaked})
	check(t, err)
	r.void(january.Number, "again", true)
	reissued, err := r.Invoices(r.ctx, Query{Period: "2016-01", Live: true})
	check(t, err)
	r.wantKinds(reissued[0], "usage 50.00, commit 20.00")

	leaked.Range = between(at("2016-03-14"), at("2016-03-15"))
	_, err = r.Exclusions.Add(r.ctx, ExclusionRequest{ID: "another", Reason: "a leaked key", Actor: "finance", Filter: leaked})
	check(t, err)
	r.set("2016-04-16")
	r.wantKinds(r.close("2016-03").Invoices[0], "usage 0.00, correction -60.00, commit 60.00")
}

func TestOtherPricesAreTriedOnAMonthAndNothingIsStored(t *testing.T) {
	r := onSQLite(t)
	r.set("2016-04-01")
	r.apply(contractPlans + `
  deal: {plan: list, contract: {charges: {code: CALL, unit: "0.50"}}}
  mover: {plan: list}
  plain: {plan: list, timezone: Asia/Tokyo}
`)
	r.record(call("deal", "2016-04-05", 10), call("mover", "2016-04-05", 100), call("plain", "2016-04-05", 10), call("plain", "2016-04-25", 10))
	file, err := config.ParsePart("new.yaml", []byte(`
plans:
  list: {price: [{currency: USD, charges: {name: Calls, code: CALL, unit: 2}}, {from: 2016-04-21, currency: USD, charges: {name: Calls, code: CALL, unit: 3}}]}
tenants:
  mover: {plan: prepaid, contract: {discounts: {percent: 50}}}
`))
	check(t, err)
	want := func(on civil.Date, want string) {
		t.Helper()
		c, err := r.Compare(r.ctx, "2016-04", "", Proposal{Plans: file.Config.Plans, Tenants: file.Config.Tenants, On: on})
		check(t, err)
		var got string
		for _, row := range c.Tenants {
			got += fmt.Sprintf("%s %s>%s, ", row.Tenant, row.Current, row.Proposed)
		}
		if total := c.Totals[0]; got+fmt.Sprint(total.Difference, " ", total.More, total.Less, total.Same, len(c.Notices)) != want {
			t.Errorf("the comparison is %s%+v %q, want %s", got, total, c.Notices, want)
		}
	}
	r.set("2016-04-28")
	want(civil.Date{}, "plain 20.00>50.00, deal 5.00>5.00, mover 100.00>60.00, -10.00 1 1 1 0")
	r.set("2016-05-02")
	r.want(r.close("2016-04").Invoices, "deal 5.00 USD", "mover 100.00 USD", "plain 20.00 USD")
	want(civil.Date{}, "plain 20.00>50.00, deal 5.00>5.00, mover 100.00>60.00, -10.00 1 1 1 0")
	want(civil.Date{Year: 2016, Month: 1, Day: 1}, "plain 20.00>40.00, deal 5.00>5.00, mover 100.00>60.00, -20.00 1 1 1 1")
	r.set("2016-06-02")
	for _, inv := range r.close("2016-05").Invoices {
		if slices.ContainsFunc(inv.Lines, func(l Line) bool { return l.Kind != price.Usage }) {
			t.Errorf("the comparison left %+v on the next invoice", inv.Lines)
		}
	}
}
