package cli

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

func TestInvoicesAreWrittenAsTheyComeJustAsTheyWouldBeAtOnce(t *testing.T) {
	tricky := "\n  \"invoices\": [<"
	for _, pages := range [][]api.InvoicePage{
		{{}},
		{
			{Invoices: []billing.Invoice{{Number: "INV-000001", Tenant: tricky}, {Number: "INV-000002"}}, CreditNotes: []billing.CreditNote{{Reason: tricky}}},
			{Invoices: []billing.Invoice{{Number: "INV-000003", Lines: []billing.Line{{ID: "INV-000003.1"}}}}, CreditNotes: []billing.CreditNote{{Number: "CN-000002"}}},
		},
	} {
		all := api.InvoicePage{Invoices: []billing.Invoice{}, CreditNotes: []billing.CreditNote{}}
		var got, want strings.Builder
		out := &printer{format: choice{value: "json"}, stdout: &got}
		check(t, showInvoices(out, func(yield func(api.InvoicePage, error) bool) {
			for _, page := range pages {
				all.Invoices, all.CreditNotes = append(all.Invoices, page.Invoices...), append(all.CreditNotes, page.CreditNotes...)
				yield(page, nil)
			}
		}, false))
		if check(t, jsonEncoder(&want, "").Encode(all)); got.String() != want.String() {
			t.Errorf("got\n%s\nwant\n%s", &got, &want)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
