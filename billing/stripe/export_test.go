package stripe

import (
	"bytes"
	"encoding/json"
	"testing"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/billing/export/exporttest"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestStripeTakesTheExportsItems(t *testing.T) {
	t.Parallel()
	ctx, stripe, statements := t.Context(), must(NewAccount(testKey, testengines.Stripe(t))).client, exporttest.Statements()
	for i := range statements {
		statements[i].Customer = must(stripe.V1Customers.Create(ctx, nil)).ID
	}
	var written bytes.Buffer
	check(export.Formats["stripe"].Write(&written, export.Batch{Statements: export.List(statements...)}))
	var file struct {
		V     int
		Items []struct {
			Key    string                       `json:"idempotency_key"`
			Params *sdk.InvoiceItemCreateParams `json:"params"`
		}
		Skipped []export.Skipped
	}
	decoder := json.NewDecoder(&written)
	decoder.DisallowUnknownFields()
	check(decoder.Decode(&file))

	owed, keys := map[string]int64{}, map[string]bool{}
	for i, item := range file.Items {
		made := must(stripe.V1InvoiceItems.Create(ctx, item.Params))
		owed[made.Customer.ID], keys[item.Key] = owed[made.Customer.ID]+made.Amount, true
		if i == 0 && (made.Currency != sdk.CurrencyUSD || *made.Period != sdk.Period{Start: 1793487600, End: 1796079599} || made.Metadata["tollbook_line"] != "INV-000001.1") {
			t.Errorf("the first item is %+v", made)
		}
	}
	if len(keys) != len(file.Items) {
		t.Errorf("%d items have %d keys", len(file.Items), len(keys))
	}
	for _, s := range statements {
		want := s.TotalMinor
		for _, n := range s.Credits {
			want -= n.AmountMinor
		}
		if owed[s.Customer] != want {
			t.Errorf("%s owes %d at Stripe, and %d here", s.Tenant, owed[s.Customer], want)
		}
	}
}
