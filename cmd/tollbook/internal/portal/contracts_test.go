package portal_test

import (
	"net/http"
	"net/url"
	"testing"
)

func TestAContractIsOnTheInvoiceAndFinanceCanTryOtherPrices(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	finance := withToken(t, s.Address.Admin, s.token(t, `{"role":"finance"}`))
	form := url.Values{"csrf": {finance.csrf()}, "period": {"2015-05"}, "prices": {"plans: {team: {price: {currency: USD, base: 5000}}}"}}
	finance.post(200, "compare", form, "4,905.50", "5,000.00", "94.50 USD (1.9%)", "1 would pay more")
	form.Set("prices", "tenants: {contoso: {plan: team, contract: {charges: {code: OUT, unit: 1}}}}")
	finance.post(200, "compare", form, "has no charge with the code", "code: OUT")

	tenant := fetch(http.DefaultClient, http.MethodGet, s.Address.Admin+"/v1/tenants/contoso", "", "Authorization: Bearer "+s.Token)
	s.call(t, "PUT /v1/tenants/contoso", `{"plan":"team","starts":"2015-04-01","contract":{"from":"2015-04-01","base":"100",
		"discounts":{"name":"Partner","percent":"10"},"commit":{"amount":"120","from":"2015-04-01","months":1}}}`, "If-Match: "+tenant.header.Get("ETag"))
	s.call(t, "POST /v1/periods/2015-04/close", "")
	finance.get(200, "invoice?tenant=contoso&period=2015-04", "Partner", "10% of 100.00", "True-up to the commitment", "90.00 spent, 30.00 short", "120.00 USD")
}
