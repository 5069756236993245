package export_test

import (
	"bytes"
	"encoding/csv"
	"math/big"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

func TestEveryFormatNamesAVoidAndItsReissueAndSumsToWhatIsOwed(t *testing.T) {
	from := time.Date(2026, 11, 1, 0, 0, 0, 0, time.UTC)
	statement := func(number string, minor int64) export.Statement {
		return export.Statement{Customer: "cus_1", Invoice: billing.Invoice{
			Number: number, Tenant: "acme", Period: "2026-11", Timezone: "UTC", From: from, To: from.AddDate(0, 1, 0), Currency: "USD",
			Total: price.Format(minor, "USD"), TotalMinor: minor, PurchaseOrder: "PO-7", DueDate: civil.Date{Year: 2027, Month: 1, Day: 2},
			Seller: &rules.Party{Name: "Seller", TaxID: "DK1"}, Buyer: &rules.Party{Name: "Acme Ltd", Address: "1 <Road>\nTown", TaxID: "NZ2"},
			Lines: []billing.Line{{ID: number + ".1", Line: price.Fixed(price.Base, "Base fee", minor, "USD"), Currency: "USD"}},
		}}
	}
	old, reissue := statement("A-000001", 5000), statement("A-000002", 700)
	old.Void, reissue.Replaces = &billing.Void{Reason: "Wrong price", Reissued: true, ReplacedBy: []string{reissue.Number}}, old.Number
	old.Credits = []billing.CreditNote{{Number: "CN-000001", Invoice: old.Number, Period: old.Period, Currency: "USD", Amount: "3.00", AmountMinor: 300, Void: true}}
	for name, want := range map[string][]string{
		"json":   {`"replaces": "A-000001"`, `"void": true`, `"due_date": "2027-01-02"`, `"tax_id": "NZ2"`},
		"csv":    {"A-000001 is void, replaced by A-000002: Wrong price", "2027-01-02", "PO-7", "DK1", "NZ2"},
		"focus":  {"A-000001 is void, replaced by A-000002: Wrong price", "2027-01-02", "PO-7", "DK1", "NZ2"},
		"html":   {"replaced by A-000002", "Replaces", "2 January 2027", "PO-7", "DK1", "NZ2", "1 &lt;Road&gt;"},
		"stripe": {`"voided"`, `"tollbook_replaces": "A-000001"`, `"tollbook_purchase_order": "PO-7"`},
	} {
		var out bytes.Buffer
		if err := export.Formats[name].Write(&out, export.Batch{Issuer: "Later Name", Statements: export.List(old, reissue)}); err != nil {
			t.Fatal(name, err)
		}
		text := out.String()
		if slices.ContainsFunc(want, func(s string) bool { return !strings.Contains(text, s) }) || strings.Contains(text, "Later Name") {
			t.Errorf("%s lacks one of %q, or has another seller:\n%s", name, want, text)
		}
		if name == "stripe" && strings.Count(text, "idempotency_key") != 1 {
			t.Errorf("Stripe is to get only the reissue's item:\n%s", text)
		}
		if column := map[string]string{"csv": "amount", "focus": "BilledCost"}[name]; column != "" {
			rows, err := csv.NewReader(&out).ReadAll()
			if err != nil {
				t.Fatal(err)
			}
			sum := new(big.Rat)
			for _, row := range rows[1:] {
				amount, _ := new(big.Rat).SetString(row[slices.Index(rows[0], column)])
				sum.Add(sum, amount)
			}
			if sum.FloatString(2) != "7.00" {
				t.Errorf("%s sums to %s", name, sum.FloatString(2))
			}
		}
	}
}
