package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/reconcile"
)

// closeCorrections closes a period, and lists the corrections on its invoices.
func closeCorrections(s *site, period string) (corrections []string) {
	var result billing.Result
	out, _ := tollbook(s.t, s.args("bill", "close", "--period", period, "--format", "json")...)
	check(s.t, json.Unmarshal([]byte(out), &result))
	for _, inv := range result.Invoices {
		for _, l := range inv.Lines {
			if l.Corrects != "" {
				corrections = append(corrections, fmt.Sprintf("%s %s for %s", inv.Tenant, l.Amount, l.Corrects))
			}
		}
	}
	return corrections
}

// dollarsOf reconciles a period, which must tie out.
func dollarsOf(s *site, period string) reconcile.Money {
	var report reconcile.Report
	out, code := tollbook(s.t, s.args("reconcile", "--period", period, "--format", "json")...)
	if check(s.t, json.Unmarshal([]byte(out), &report)); code != 0 {
		s.t.Fatalf("%s does not tie out: %+v", period, report.Exceptions)
	}
	return report.Money[slices.IndexFunc(report.Money, func(m reconcile.Money) bool { return m.Currency == "USD" })]
}

func TestTheNextCloseCreditsDoubledFeesAndShrunkenAllowances(t *testing.T) {
	inParallel(t)
	s := unpackReleased(t, "machine.tar.gz").serve("data")
	got := closeCorrections(s, "2025-05")
	for _, want := range []string{"litware -32.00 for 2025-04", "tailspin -55.00 for 2025-04"} {
		if !slices.Contains(got, want) {
			t.Errorf("May's corrections are %q, without %q", got, want)
		}
	}
	if money := dollarsOf(s, "2025-04"); money.Difference != "0.00" {
		t.Errorf("April is now %+v", money)
	}
}

func TestTheNextCloseCreditsUnowedBasesOnceAndClaimsNothingBack(t *testing.T) {
	inParallel(t)
	s := unpackReleased(t, "unowed.tar.gz").serve("data")
	if money := dollarsOf(s, "2025-04"); money.Invoiced != "95.00" || money.Pending != "-80.00" {
		t.Errorf("before the next close April is %+v", money)
	}
	want := []string{"listed-later -30.00 for 2025-04", "plan-in-june -30.00 for 2025-04", "plan-on-21st -20.00 for 2025-04"}
	if got := closeCorrections(s, "2025-05"); !slices.Equal(got, want) {
		t.Errorf("May's corrections are %q, want %q", got, want)
	}
	if got := closeCorrections(s, "2025-06"); len(got) > 0 {
		t.Errorf("June corrects again: %q", got)
	}
	if money := dollarsOf(s, "2025-04"); money.Invoiced != "95.00" || money.Corrections != "-80.00" || money.Pending != "0.00" {
		t.Errorf("afterwards April is %+v", money)
	}
}

func TestAnOverchargeThatACreditNoteRefundedIsNotCreditedAgain(t *testing.T) {
	inParallel(t)
	s := unpackReleased(t, "unowed.tar.gz").serve("data")
	var april struct{ Invoices []billing.Invoice }
	out, _ := tollbook(t, s.args("bill", "export", "--period", "2025-04")...)
	check(t, json.Unmarshal([]byte(out), &april))
	notes := map[string][]string{
		"listed-later": {"10.00", "20.00"}, // the whole invoice
		"plan-on-21st": {"20.00"},          // exactly the overcharge
		"plan-in-june": {"5.00"},           // for something else
	}
	for _, inv := range april.Invoices {
		for _, amount := range notes[inv.Tenant] {
			if out, code := tollbook(t, s.args("bill", "credit", "--invoice", inv.Number, "--amount", amount, "--reason", "By hand", "--id", inv.Tenant+amount)...); code != 0 {
				t.Fatalf("crediting %s exits %d: %s", inv.Number, code, out)
			}
		}
	}
	if money := dollarsOf(s, "2025-04"); money.Pending != "-30.00" {
		t.Errorf("before the next close April is %+v", money)
	}
	if got, want := closeCorrections(s, "2025-05"), []string{"plan-in-june -30.00 for 2025-04"}; !slices.Equal(got, want) {
		t.Errorf("May's corrections are %q, want %q", got, want)
	}
	if money := dollarsOf(s, "2025-04"); money.Corrections != "-30.00" || money.Pending != "0.00" {
		t.Errorf("afterwards April is %+v", money)
	}
}

func TestAStartDateGivenOnUpgradingKeepsAClosedMonthsBase(t *testing.T) {
	inParallel(t)
	s := unpackReleased(t, "unowed.tar.gz").serve("data")
	file := filepath.Join(t.TempDir(), "tenant.json")
	check(t, os.WriteFile(file, []byte(`{"plan": "team", "starts": "2025-01-01"}`), 0o600))
	if out, code := tollbook(t, s.args("tenants", "put", "listed-later", file)...); code != 0 {
		t.Fatalf("giving a start date exits %d: %s", code, out)
	}
	want := []string{"plan-in-june -30.00 for 2025-04", "plan-on-21st -20.00 for 2025-04"}
	if got := closeCorrections(s, "2025-05"); !slices.Equal(got, want) {
		t.Errorf("May's corrections are %q, want %q", got, want)
	}
	if money := dollarsOf(s, "2025-04"); money.Corrections != "-50.00" || money.Pending != "0.00" {
		t.Errorf("afterwards April is %+v", money)
	}
}
