package e2e

import (
	"slices"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

func TestAReleasedInvoiceIsReissuedAndItsOverchargeCreditedOnce(t *testing.T) {
	inParallel(t)
	s := unpackReleased(t, "unowed.tar.gz").serve("data")
	reissue := func(tenant string) billing.VoidResult {
		old := runJSON[api.InvoicePage](t, s.args("bill", "list", "--period", "2025-04", "--tenant", tenant)...).Invoices[0]
		result := runJSON[billing.VoidResult](t, s.args("bill", "void", "--invoice", old.Number, "--reason", "Overcharged", "--id", tenant, "--reissue")...)
		if kept := runJSON[api.InvoicePage](t, s.args("bill", "list", "--period", "2025-04", "--tenant", tenant)...).Invoices[0]; kept.Digest != old.Digest || kept.Void == nil {
			t.Errorf("%s is now %+v", old.Number, kept)
		}
		return result
	}
	if got := reissue("plan-on-21st").Invoices; len(got) != 1 || got[0].Total != "10.00" {
		t.Errorf("a third of the month is invoiced as %+v", got)
	}
	want := []string{"listed-later -30.00 for 2025-04", "plan-in-june -30.00 for 2025-04"}
	if got := closeCorrections(s, "2025-05"); !slices.Equal(got, want) {
		t.Errorf("May's corrections are %q, want %q", got, want)
	}
	// Nothing is owed for April, so what May gave back is owed again.
	if got := reissue("plan-in-june").Invoices; len(got) != 1 || got[0].Total != "30.00" {
		t.Errorf("May's credit is taken back by %+v", got)
	}
	if money := dollarsOf(s, "2025-04"); money.Voided != "60.00" || money.Pending != "0.00" {
		t.Errorf("afterwards April is %+v", money)
	}
}
