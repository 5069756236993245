package api_test

import (
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

func seeTheirOwnInvoicesAlone(admin user) {
	admin.want(201, "PUT /v1/tenants/gone", `{"plan":"team","starts":"2015-01-01"}`, create)
	finance, u := admin.granting(`{"role":"finance","name":"month-end"}`), tenantOf(admin, "contoso")
	for _, period := range []string{"2015-05", "2015-06"} {
		if result := decoded[billing.Result](finance.want(200, "POST /v1/periods/"+period+"/close", "")); !result.Complete || len(result.Invoices) != 2 {
			admin.Fatalf("closing %s gave %+v", period, result)
		}
	}
	for _, number := range []string{"INV-000002", "INV-000003"} {
		finance.want(200, "POST /v1/invoices/"+number+"/credits", `{"id":"for `+number+`","amount":"1.50","reason":"Outage"}`)
	}

	first := get[api.InvoicePage](u, "/v1/tenants/contoso/invoices?limit=1")
	second := get[api.InvoicePage](u, "/v1/tenants/contoso/invoices?limit=1&after="+first.Next)
	if first.Invoices[0].Number != "INV-000001" || len(first.CreditNotes) != 0 || second.Invoices[0].Number != "INV-000003" || second.CreditNotes[0].Number != "CN-000002" || second.Next != "" {
		u.Errorf("the pages are %+v and %+v", first, second)
	}
	if body := u.want(200, "GET /v1/tenants/contoso/invoices", "").body; strings.Contains(body, "gone") || strings.Contains(body, "month-end") {
		u.Errorf("a tenant is shown %s", body)
	}
	u.want(200, "GET /v1/tenants/contoso/lines/INV-000001.2", "")
	theirs, none := u.want(404, "GET /v1/tenants/contoso/lines/INV-000002.1", ""), u.want(404, "GET /v1/tenants/contoso/lines/INV-000009.1", "")
	if strings.ReplaceAll(theirs.body, "INV-000002", "INV-000009") != none.body {
		u.Errorf("another's line gives %s, and none gives %s", theirs.body, none.body)
	}
	if u.want(404, "GET /v1/tenants/gone/invoices", "").body != admin.want(404, "GET /v1/tenants/nobody/invoices", "").body {
		u.Error("the invoices of another tenant are not as of none")
	}
	admin.want(200, "DELETE /v1/tenants/gone", "", ifMatch(1))
	if page := get[api.InvoicePage](tenantOf(admin, "gone"), "/v1/tenants/gone/invoices"); len(page.Invoices) != 2 {
		u.Errorf("a deleted tenant has %+v", page)
	}

	finance.want(400, "POST /v1/periods/2015-13/close", "")
	finance.want(400, "GET /v1/periods/due/preview", "")
	finance.want(400, "GET /v1/invoices?after=x", "")
	finance.want(404, "GET /v1/invoices/INV-000009", "")
	finance.want(409, "POST /v1/invoices/INV-000001/credits", `{"id":"much","amount":"49.01","reason":"Outage"}`)
	admin.want(422, "PUT /v1/plans/new", `{"price":{"currency":"USD","charges":[{"name":"Tokens","meter":"tokens","unit":"1"}]}}`, create)
}
