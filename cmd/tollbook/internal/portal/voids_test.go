package portal_test

import (
	"net/http"
	"strings"
	"testing"
)

func TestThePortalAndTheExportsSayThatAnInvoiceIsVoid(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	s.call(t, "POST /v1/periods/2015-05/close", "")
	s.call(t, "POST /v1/invoices/INV-000001/credits", `{"id":"c","amount":"5.00","reason":"outage"}`)
	replace := func(path, body string) {
		was := fetch(http.DefaultClient, http.MethodGet, s.Address.Admin+path, "", "Authorization: Bearer "+s.Token)
		s.call(t, "PUT "+path, body, "If-Match: "+was.header.Get("ETag"))
	}
	replace("/v1/settings", `{"invoicing":{"prefix":"EX-15-","seller":{"name":"Example Ltd","tax_id":"GB1"}}}`)
	replace("/v1/tenants/contoso", `{"plan":"team","starts":"2015-04-01","invoicing":{"address":"1 <Road>","purchase_order":"PO-7"}}`)
	s.call(t, "POST /v1/invoices/INV-000001/void", `{"id":"k","reason":"No <order> number","reissue":true}`)

	finance := withToken(t, s.Address.Admin, s.token(t, `{"role":"finance"}`))
	finance.get(200, "invoices?tenant=contoso", "void, replaced by EX-15-000002", "replaces INV-000001", `CN-000001</a> <span class="tag warn">void`)
	finance.get(200, "invoice?tenant=contoso&period=2015-05", "Do not pay", "No <order> number", "It replaces INV-000001", ", due ", "GB1", "1 <Road>", "PO-7")
	finance.get(200, "line?tenant=contoso&id=INV-000001.1", "this line is not owed")
	for number, want := range map[string]string{"INV-000001": "Do not pay", "CN-000001": "This credit note is void", "EX-15-000002": "PO-7"} {
		if page := s.call(t, "GET /v1/exports?format=html&number="+number, ""); !strings.Contains(page, want) {
			t.Errorf("the page of %s lacks %q:\n%s", number, want, page)
		}
	}
}
