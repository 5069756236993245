package portal_test

import (
	"net/url"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/testengines"
)

const financeConfig = `
plans:
  ledger:
    price:
      currency: USD
      base: "2000"
      charges:
        - {name: Calls, code: CALL, unit: "1"}
        - {name: Searches, code: FIND, api: GET /v1/search, model: graduated, tiers: [{up_to: 10, unit: "0.5"}, {unit: "0.2"}]}
  ledger-plus:
    price: {currency: USD, base: "3000", charges: [{name: Calls, code: CALL, unit: "0.8"}, {name: Searches, code: FIND, api: GET /v1/search, model: graduated, tiers: [{unit: "0.1"}]}]}
tenants:
  wingtip:
    plan: ledger
    name: Wingtip Toys
    timezone: Asia/Tokyo
    applications: {web: {credentials: {office: {cidr: 198.51.100.192/26}}}}
  woodgrove:
    plan: ledger
    name: Woodgrove Bank
    contract:
      charges: [{code: CALL, name: Bank calls, api: GET /v1/orders, unit: "0.9"}]
      discounts: [{name: Partner, percent: "5", codes: CALL}]
`

// wantDryRun holds the page to the figures that a command prints with --dry-run.
func (s *site) wantDryRun(b tab, args ...string) {
	b.Helper()
	effect := decoded[struct{ Effect billing.Effect }](s.command(b.T, append(args, "--dry-run", "--format", "json")...)).Effect
	if len(effect.Figures) == 0 {
		b.Fatalf("%q has no effect: %+v", args, effect)
	}
	for _, f := range effect.Figures {
		b.want(human.Money(f.Before) + " " + human.Money(f.After))
	}
}

var _ = job("finance credits, excludes, voids and grants, each after a preview", func(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=finance", financeConfig)
	s.importLog(b.T, logLines(30, "198.51.100.200", "/v1/orders", 200, time.Date(2017, 3, 10, 0, 0, 0, 0, time.UTC), time.Hour))
	number := decoded[billing.Result](s.call(b.T, "POST /v1/periods/2017-03/close?tenant=wingtip", "")).Invoices[0].Number
	wantStatement := func(want billing.NetTotal) {
		b.Helper()
		if got := decoded[billing.Statement](s.command(b.T, "bill", "statement", "--tenant", "wingtip", "--format", "json")).Totals; len(got) != 1 || got[0] != want {
			b.Fatalf("the statement has %+v, want %+v", got, want)
		}
	}
	page := s.Address.Admin + "/portal/invoice?tenant=wingtip&period=2017-03"
	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.open(page)

	b.submit("Preview the credit", "amount", "1.200,50", "reason", hostile)
	if b.want("put a point before the decimals"); b.value("reason") != hostile {
		b.Errorf("the refused form has the reason %q", b.value("reason"))
	}
	b.submit("Preview the credit", "amount", "3,000")
	b.want("Only 2030.00 USD of " + number + " is left to credit.")
	b.submit("Preview the credit", "amount", " $1,200.50 ")
	b.check("credit-preview", "Credit 1,200.50 USD to Wingtip Toys?", "2,030.00 829.50")
	s.wantDryRun(b, "bill", "credit", "--invoice", number, "--amount", "1,200.50")
	s.command(b.T, "bill", "credit", "--invoice", number, "--amount", "9.50", "--reason", "Meanwhile", "--id", "wingtip-1")
	b.press("Give the credit")
	b.want("was 829.50 USD, is now 820.00 USD")
	b.submitTwice("Give the credit")
	b.want("The credit note is issued.", "Net 820.00 USD")

	b.press("Exclude usage")
	b.submit("Preview the exclusion", "from", "2017-03-10 09:00", "to", "2017-03-10 13:00", "credential", "office", "reason", "A leak")
	b.check("exclusion-preview", "Exclude 4 billable records of Wingtip Toys?", "Asia/Tokyo", "Pending correction for March 2017 0.00 −4.00")
	s.wantDryRun(b, "usage", "exclude", "--tenant", "wingtip", "--from", "2017-03-10T00:00:00Z", "--to", "2017-03-10T04:00:00Z")
	b.submitTwice("Exclude the usage")
	b.check("exclusions", "The usage has been excluded.", "Wingtip Toys wingtip", "credential office")
	wantStatement(billing.NetTotal{Currency: "USD", Invoices: 1, Invoiced: "2030.00", Credited: "1210.00", Net: "820.00", Pending: "-4.00"})
	b.open(page)
	b.check("invoice-net", "March 2017 has a pending correction of −4.00 USD", "Total 2,030.00 USD", "Net 820.00 USD")

	b.submit("Preview the void", "reason", "No order number")
	b.check("void-preview", "Invoiced in its place 2,026.00 USD", "9.50 USD, which becomes void too", "30.00 26.00", "820.00 2,026.00", "Pending correction for March 2017 −4.00 0.00")
	printed := strings.Join(strings.Fields(s.command(b.T, "bill", "void", "--invoice", number, "--reissue", "--dry-run")), " ")
	if !strings.Contains(printed, number+" 820.00 2026.00 1206.00 USD") || !strings.Contains(printed, "30.00 26.00 USD") {
		b.Errorf("the command prints %s", printed)
	}
	b.submitTwice("Void and issue again")
	b.want("It replaces "+number, "Do not pay")
	wantStatement(billing.NetTotal{Currency: "USD", Invoices: 1, Invoiced: "2026.00", Credited: "0.00", Net: "2026.00", Pending: "0.00"})

	b.submit("Preview the void", "reason", "A free month", "verb", "void")
	b.want("Invoiced in its place Nothing", "2,026.00 0.00")
	b.press("Go back")

	b.press("Exclude usage")
	exclusion := decoded[billing.ExclusionPage](s.call(b.T, "GET /v1/exclusions?tenant=wingtip", "")).Exclusions
	b.submit("Preview the withdrawal", "id", exclusion[0].ID, "reason", "No leak")
	b.check("withdrawal-preview", "Bill Wingtip Toys for 4 excluded records after all?", "Pending correction for March 2017 0.00 4.00")
	s.wantDryRun(b, "usage", "withdraw", "--id", exclusion[0].ID)
	b.submitTwice("Withdraw the exclusion")
	b.want("Withdrawn: No leak")

	b.open(s.Address.Admin + "/portal/balance?tenant=wingtip")
	b.submit("Preview the grant", "amount", "€5")
	b.want("it must be in USD")
	b.submit("Preview the grant", "amount", "1,000", "id", "wingtip-payment")
	b.check("grant-preview", "Add 1,000.00 USD to the balance of Wingtip Toys?")
	s.wantDryRun(b, "balance", "add", "--tenant", "wingtip", "--amount", "1000", "--currency", "USD")
	b.submitTwice("Add the grant")
	balance := decoded[billing.BalanceSummary](s.command(b.T, "balance", "show", "--tenant", "wingtip", "--format", "json"))
	if b.want("Available " + human.Money(balance.Available)); balance.Granted != "1000.00" || len(exclusion) != 1 {
		b.Errorf("double clicks granted %s, and made %d exclusions", balance.Granted, len(exclusion))
	}
	b.submit("Preview the grant", "amount", "1,000", "id", "wingtip-payment")
	b.want("it is not added again")
	b.submit("Preview the grant", "amount", "50", "id", "")
	s.command(b.T, "balance", "add", "--tenant", "wingtip", "--amount", "50", "--currency", "USD", "--id", "wingtip-colleague", "--expires", "2015-01-01")
	b.press("Add the grant")
	b.want("The grant before it: was 1,000.00 USD", "is now 50.00 USD")
	b.press("Balances")
	b.press("Available")
	b.submit("Search", "q", " TOYS wing ")
	b.check("balances-found", "Wingtip Toys wingtip", human.Money(balance.Available)+" USD")
	b.wantNo("tailspin")

	reissued := decoded[api.Estimate](s.call(b.T, "GET /v1/tenants/wingtip/estimates/2017-03", "")).Invoices[0].Number
	s.call(b.T, "POST /v1/invoices/"+reissued+"/credits", `{"id":"wingtip-2","amount":"26","reason":"Goodwill"}`)
	b.open(decoded[api.Link](s.call(b.T, "POST /v1/tenants/wingtip/links", "")).URL)
	b.press("Invoices")
	b.check("invoices-net", "2,026.00 USD −26.00 2,000.00 USD", "Net of 1 invoice 2,000.00 USD", "March 2017 has a pending correction")
	b.press("March 2017")
	b.want("Net 2,000.00 USD")
	b.wantNo("Give a credit", "Exclude usage")
	tenant := withToken(b.T, s.Address.Admin, s.token(b.T, `{"role":"tenant","tenant":"wingtip"}`))
	for _, action := range []string{"credit?number=" + number, "void?number=" + number, "grant", "contract"} {
		tenant.post(403, action, url.Values{"csrf": {tenant.csrf()}, "amount": {"1"}, "currency": {"USD"}, "reason": {"Mine"}, "verb": {"void"}})
	}

	if printed := s.command(b.T, "balance", "revoke", "--tenant", "wingtip", "--id", "wingtip-payment", "--dry-run"); !strings.Contains(printed, "-"+balance.Available) {
		b.Errorf("%s is left, and a dry run of taking it back prints %s", balance.Available, printed)
	}
	s.call(b.T, "POST /v1/tenants/wingtip/grants/wingtip-payment/revoke?wait_ms=0", "")
	s.call(b.T, "DELETE /v1/tenants/wingtip", "", "If-Match: *")
	b.open(page)
	b.want("Net 2,000.00 USD")
	b.wantNo("Limits", "Refusals")
})

var _ = job("finance edits a contract and a plan, and the tenant sees them", func(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=finance", financeConfig)
	terms := func() api.Terms {
		return decoded[api.Terms](s.command(b.T, "tenants", "terms", "woodgrove", "--format", "json"))
	}
	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.open(s.Address.Admin + "/portal/terms?tenant=woodgrove")
	b.want("Bank calls 0.90 USD each By contract. The plan has 1.00 USD each", "Partner 5% off CALL")
	b.press("Edit the contract")
	b.check("contract-form")
	today := b.value("from")
	b.submit("Preview the contract", "base", "$1,500", "unit_of_CALL", "0,75", "unit1_of_FIND", ".1", "name_of_new_discount", hostile, "percent_of_new_discount", "10%",
		"commitment", "24,000", "commitment_from", today, "commitment_months", "12", "reason", "Order form 118")
	b.want(`"0,75" is not an amount`)
	b.submit("Preview the contract", "unit_of_CALL", "0.75", "new_charge_name", "Exports", "new_charge_code", "FIND", "new_charge_route", "GET /v1/reports", "new_charge_price", "$2")
	b.want("Another charge has this code")
	b.submit("Preview the contract", "new_charge_code", "EXP")
	b.check("contract-preview", "2.00 USD each, for units of GET /v1/reports New", "Base fee 1,500.00 USD New", "0.75 USD each Was 0.90 USD each", "24,000.00 USD over 12 months")
	foretold := b.text()
	b.press("Store the contract")
	contracts := terms().Contracts
	want := decoded[price.Contract](`{"from":"` + today + `","base":"1500",
		"charges":[{"code":"CALL","name":"Bank calls","api":"GET /v1/orders","unit":"0.75"},{"code":"FIND","tiers":[{"up_to":10,"unit":"0.5"},{"unit":"0.1"}]},
			{"code":"EXP","name":"Exports","api":"GET /v1/reports","unit":"2"}],
		"discounts":[{"name":"Partner","percent":"5","codes":"CALL"},{"percent":"10"}],"commit":{"amount":"24000","from":"` + today + `","months":12}}`)
	if want.Discounts[1].Name = hostile; len(contracts) != 2 || !reflect.DeepEqual(contracts[1], want) {
		b.Fatalf("the contracts are %+v, want the earlier one and %+v", contracts, want)
	}
	estimate := decoded[billing.Preview](s.command(b.T, "bill", "preview", "--period", today[:7], "--tenant", "woodgrove", "--format", "json")).Invoices[0]
	if !regexp.MustCompile(`Estimate for \w+ \d+ 2,000.00 ` + human.Money(estimate.Total)).MatchString(foretold) {
		b.Errorf("the estimate is %s, and the preview said:\n%s", estimate.Total, foretold)
	}

	b.submit("Preview the change", "plan", "ledger-plus", "from", "2090-01-01", "reason", "Upgrade")
	b.want("Plan after ledger, then ledger-plus from 1 Jan 2090")
	s.command(b.T, "tenants", "plan", "woodgrove", "--plan", "ledger-plus", "--from", "2091-01-01")
	b.press("Change the plan")
	b.want("Nothing was done", "ledger-plus from 1 Jan 2091")
	b.submit("Preview the change", "from", today)
	b.check("plan-preview")
	s.wantDryRun(b, "tenants", "plan", "woodgrove", "--plan", "ledger-plus", "--from", today)
	b.press("Change the plan")
	b.check("terms-finance", "The change of plan is stored.", "Today: ledger-plus")

	b.press("Edit the contract")
	b.submit("Preview the end", "from", "2080-01-01", "reason", "Not renewed")
	b.press("End the contract")
	b.want("From 1 Jan 2080: ledger-plus")
	b.press("Edit that contract")
	b.submit("Preview the end", "reason", "Renewed")
	b.press("Call it off")
	b.wantNo("2080")

	b.open(decoded[api.Link](s.call(b.T, "POST /v1/tenants/woodgrove/links", "")).URL)
	b.press("Plan")
	b.check("terms", "Base fee 1,500.00 USD a period", "of 24,000.00 USD spent")
	b.wantNo("Change the plan", "Edit the contract")

	b.open(s.Address.Admin + "/portal/contract?tenant=woodgrove")
	b.submit("Preview the contract", "commitment", "", "commitment_from", "", "commitment_months", "", "remove_of_discount_1", "on", "drop_of_EXP", "on",
		"from", "2080-01-01", "reason", "Let off")
	b.want("Commitment Removed", "Exports (EXP) Removed")
	b.press("Store the contract")
	b.wantNo("Commitment")
})

var _ = job("an admin signs up a tenant", func(s *site, b tab) {
	b.signIn(s.Address.Admin, s.Token)
	b.open(s.Address.Admin + "/portal/sign-up")
	b.submit("Sign up the tenant", "id", "contoso", "plan", "free", "name", "Proseware")
	b.check("sign-up", "is taken")
	b.submitTwice("Sign up the tenant", "id", "proseware")
	b.check("signed-up", "proseware is signed up")
	key := regexp.MustCompile(`tbk_[A-Z0-9]{26}`).FindString(b.text())
	testengines.Eventually(b.T, "the key works", func() bool { return s.send(key, "/v1/orders").status == 200 })
	b.press("Its plan and contract")
	b.want("Today: free", "Nothing is charged.")
})
