package export_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/billing/export/exporttest"
	"github.com/tollbook/tollbook/internal/price"
)

func TestAStripeInvoiceTakesAnyNumberOfLines(t *testing.T) {
	for _, currency := range []string{"USD", "JPY", "KWD", "MGA"} {
		s := exporttest.Statement(1, "contoso", price.Price{Currency: currency, Base: "1000"})
		line := s.Lines[0]
		for i := range int64(400) {
			line.Line = price.Fixed(price.Usage, fmt.Sprint("Charge ", i), 101+i, currency)
			s.Lines, s.TotalMinor = append(s.Lines, line), s.TotalMinor+line.AmountMinor
		}
		items, err := export.StripeInvoiceItems(&s.Invoice, "cus_1", false)
		if err != nil || len(items) != 250 {
			t.Fatalf("%s has %d items: %v", currency, len(items), err)
		}
		var total int64
		for _, item := range items {
			total += item.Params.Amount
		}
		if want, last := export.StripeAmount(s.TotalMinor, currency), items[249].Params.Description; total != want || !strings.HasPrefix(last, "152 lines: Charge 248 ") {
			t.Errorf("%s comes to %d, not %d, and ends with %q", currency, total, want, last)
		}
	}
}
