package portal_test

import (
	"net/http"
	"strings"

	"github.com/chromedp/chromedp"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

func runAPrepaidBalance(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=prepaid", `
plans: {prepaid: {prepaid: true, limits: {tenant: {spend: 500, per: month}, credential: {spend: 9, per: day}}, price: {currency: USD, charges: [{name: Calls, unit: "0.40"}]}}}
tenants: {tailspin: {plan: prepaid, applications: {web: {credentials: {web-1: {key_sha256: `+digest("tailspin")+`}}}}}}`)
	status := func() int {
		return fetch(http.DefaultClient, http.MethodGet, s.Address.Gateway+"/v1/orders", "", "Authorization: Bearer tailspin").status
	}
	testengines.Eventually(b.T, "an empty balance refuses", func() bool { return status() == http.StatusPaymentRequired })

	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.press("Balances")
	b.press("tailspin")
	b.check("balance-empty", "Nothing is left")
	for id, amount := range map[string]string{hostile: "10", "payment-1": " 1250.00"} {
		b.submit("Preview the grant", "id", id, "amount", amount, "expires", map[string]string{"payment-1": "2099-01-01"}[id])
		b.press("Add the grant")
		b.want("The grant " + id + " of")
	}
	testengines.Eventually(b.T, "the top-up is usable", func() bool { return status() == http.StatusOK })
	b.submit("Preview taking it back", "id", hostile, "reason", "A refund")
	b.check("revoke-preview", "Take back 10.00 USD from tailspin?", "1,249.60 −10.00 USD")
	b.submitTwice("Take it back")
	b.check("balance-finance", "10.00 USD of the grant "+hostile+" is taken back", "Available 1,249.60")
	b.press("Balances")
	b.check("balances", "tailspin prepaid", "1,249.60 USD")

	b.open(decoded[api.Link](s.call(b.T, "POST /v1/tenants/tailspin/links", "")).URL)
	b.press("Balance")
	if b.check("balance", "Available 1,249.60 USD", "payment-1", "History"); strings.Contains(b.text(), "Add a grant") {
		b.Error("a tenant is offered a grant")
	}
	b.press("Refusals")
	b.want("the prepaid balance could not cover")
	b.press("Requests")
	b.open(run(b, chromedp.Evaluate[string](`document.querySelector(".records .id").href`)))
	if b.check("request-prepaid", "0.40 USD of the balance"); strings.Contains(b.text(), "gate:") {
		b.Errorf("a gate meter is shown in:\n%s", b.text())
	}
	b.press("Invoices")
	b.press("See its lines")
	b.check("estimate-prepaid", "Paid from the balance", "−0.40")
	b.press("Limits")
	b.fill("Set the cap", "spend", "20")
	b.press("Set the cap")
	b.check("limits-spend", "Your cap is 20.00 USD a month.", "19.60 USD left", "web / web-1 8.60 USD left", "Your plan allows 500.00 USD")
	b.press("Remove the cap")
	b.want("You have no cap of your own.", "499.60 USD left")
}
