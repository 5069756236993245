package export_test

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"maps"
	"math/big"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/billing/export/exporttest"
	"github.com/tollbook/tollbook/internal/price"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func write(format string, statements ...export.Statement) string {
	var out bytes.Buffer
	err := export.Formats[format].Write(&out, export.Batch{Issuer: "+Issuer <b>\n<i>Street", Statements: export.List(statements...)})
	return must(out.String(), err)
}

func decode[T any](text string) (value T) {
	err := json.Unmarshal([]byte(text), &value)
	return must(value, err)
}

func table(text string) (rows []map[string]string) {
	records := must(csv.NewReader(strings.NewReader(text)).ReadAll())
	for _, record := range records[1:] {
		row := map[string]string{}
		for i, name := range records[0] {
			row[name] = record[i]
		}
		rows = append(rows, row)
	}
	return rows
}

func rat(text string) *big.Rat {
	r, ok := new(big.Rat).SetString(text)
	if !ok {
		panic(fmt.Sprintf("%q is not a number", text))
	}
	return r
}

// wantTotals holds the sums of a column, by document, against the documents.
func wantTotals(t rapid.TB, rows []map[string]string, number, amount string, statements ...export.Statement) {
	left := map[string]*big.Rat{}
	for _, s := range statements {
		left[s.Number] = rat(s.Total)
		for _, n := range s.Credits {
			left[n.Number] = rat("-" + n.Amount)
		}
	}
	for _, row := range rows {
		left[row[number]].Sub(left[row[number]], rat(row[amount]))
	}
	for document, rest := range left {
		if rest.Sign() != 0 {
			t.Errorf("%s: the rows' %s is off by %s", document, amount, rest)
		}
	}
}

func TestJSONAndCSVHoldTheDocuments(t *testing.T) {
	all := exporttest.Statements()
	got := decode[export.Documents](write("json", all...))
	if len(got.Invoices) != 5 || len(got.CreditNotes) != 4 || !reflect.DeepEqual(got.Invoices[0], all[0].Invoice) {
		t.Errorf("got %+v", got)
	}
	wantTotals(t, table(write("csv", all...)), "number", "amount", all...)
}

func TestACreditNoteAloneLeavesOutItsInvoice(t *testing.T) {
	s := exporttest.Statements()[0]
	s.CreditsOnly = true
	for format := range export.Formats {
		if got := write(format, s); !strings.Contains(got, "CN-000001") || strings.Contains(got, "Base fee") {
			t.Errorf("%s: %s", format, got)
		}
	}
}

// wantFOCUS checks the specification's rules that tie one column to another.
func wantFOCUS(t rapid.TB, statements ...export.Statement) {
	rows := table(write("focus", statements...))
	wantTotals(t, rows, "InvoiceId", "BilledCost", statements...)
	consumed := map[string]int64{}
	for _, row := range rows {
		required := "BillingAccountId BillingCurrency BillingPeriodStart ChargePeriodEnd ChargeCategory ChargeFrequency ListCost ProviderName ServiceName"
		if row["ChargeClass"] == "" && row["ChargeCategory"] != "Credit" && row["ChargeCategory"] != "Adjustment" {
			required += " PricingUnit SkuId SkuPriceId PricingCategory"
			if product := rat(row["ListUnitPrice"]); product.Mul(product, rat(row["PricingQuantity"])).Cmp(rat(row["ListCost"])) != 0 || rat(row["BilledCost"]).Sign() < 0 {
				t.Errorf("the price times the quantity is not the cost: %v", row)
			}
		}
		if row["ChargeCategory"] == "Usage" {
			required += " ConsumedUnit"
			consumed[row["x_LineId"]] += rat(row["ConsumedQuantity"]).Num().Int64()
		} else if row["ConsumedQuantity"] != "" || row["ChargeFrequency"] == "Usage-Based" {
			t.Errorf("only usage is consumed: %v", row)
		}
		for name := range strings.FieldsSeq(required) {
			if row[name] == "" {
				t.Errorf("%s is null: %v", name, row)
			}
		}
	}
	for _, s := range statements {
		for _, l := range s.Lines {
			if l.Meter != "" && consumed[l.ID] != int64(l.Quantity.Whole) {
				t.Errorf("%s: the rows consume %d of %s", l.ID, consumed[l.ID], l.Quantity)
			}
		}
	}
}

func TestFOCUS(t *testing.T) { wantFOCUS(t, exporttest.Statements()...) }

func TestFOCUSRowsSumToAnyLine(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		amount := func() price.Decimal {
			return price.Decimal(fmt.Sprintf("%d.%05d", rapid.IntRange(0, 2).Draw(t, "units"), rapid.IntRange(0, 99999).Draw(t, "fraction")))
		}
		c := price.Charge{Name: "Calls", Included: rapid.Int64Range(0, 20).Draw(t, "included"), Unit: amount(), Amount: amount(), Size: 7}
		c.Model = rapid.SampledFrom([]price.Model{price.ModelUnit, price.ModelGraduated, price.ModelVolume, price.ModelPackage}).Draw(t, "model")
		for _, upTo := range []int64{5, 30, 0} {
			c.Tiers = append(c.Tiers, price.TierTerms{UpTo: upTo, Unit: amount(), Flat: amount()})
		}
		p := price.Price{Currency: rapid.SampledFrom([]string{"USD", "JPY", "KWD"}).Draw(t, "currency"), Minimum: amount(), Charges: []price.Charge{c}}
		wantFOCUS(t, exporttest.Statement(1, "contoso", p, rapid.Uint64Range(0, 100).Draw(t, "quantity")))
	})
}

func TestEveryFormatShowsWhatABalancePaid(t *testing.T) {
	s := exporttest.Statement(1, "contoso", price.Price{Currency: "USD", Base: "20", Charges: []price.Charge{{Name: "Calls", Unit: "1"}}}, 11)
	exporttest.Pay(&s, "", 1100, billing.Draw{Grant: "<trial>", Amount: "10.9996"}, billing.Draw{Amount: "0.0004"})
	exporttest.Pay(&s, "2026-10", 200)
	wantFOCUS(t, s)
	wantTotals(t, table(write("csv", s)), "number", "amount", s)
	if rows := table(write("focus", s)); rows[2]["ChargeCategory"] != "Credit" || rows[2]["ChargeClass"] != "" || rows[3]["ChargeClass"] != "Correction" {
		t.Errorf("FOCUS has %v", rows[2:])
	}
	if items := decode[export.StripeFile](write("stripe", s)).Items; len(items) != 4 || items[2].Params.Amount != -1100 {
		t.Errorf("Stripe gets %+v", items)
	}
	shown := strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(write("html", s), " ")), " ")
	const want = "Prepaid balance 3 Paid from the balance −11.00 Grant &lt;trial&gt; 10.9996 Owed on the balance 0.0004 4 Paid from the balance for October 2026 −2.00 Total 18.00 USD"
	if !strings.Contains(shown, want) {
		t.Errorf("the page lacks %q: %s", want, shown)
	}
}

func TestHTMLExplainsEachLine(t *testing.T) {
	page := write("html", exporttest.Statements()...)
	shown := strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(page, " ")), " ")
	for _, want := range []string{
		"Period 1–30 November 2026 Europe/Copenhagen Issued 1 December 2026 Total 2,987.67 USD",
		"2 API calls units 7,312,457 2,558.11 First 100,000 100,000 0.00 0.00 Above 100,000, up to 5,000,000 4,900,000 0.0004 1,960.00",
		"Correction for October 2026 −1.24", "Total 10,000 JPY", "Outage on 12 November 25.00",
	} {
		if !strings.Contains(shown, want) {
			t.Errorf("the page lacks %q: %s", want, shown)
		}
	}
	if outside := regexp.MustCompile(`src=|href=|url\(|@import`).FindString(page); outside != "" {
		t.Errorf("the page loads something: %s", outside)
	}
}

func TestNamesStayText(t *testing.T) {
	hostile := exporttest.Statements()[2:]
	for format, tenant := range map[string]string{"csv": "tenant", "focus": "BillingAccountId"} {
		seen := map[string]bool{}
		for _, row := range table(write(format, hostile...)) {
			seen[row[tenant]] = true
			for name, value := range row {
				if _, number := new(big.Rat).SetString(value); !number && strings.IndexAny(value, "=+-@") == 0 {
					t.Errorf("%s: %s is the formula %s", format, name, value)
				}
			}
		}
		if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, []string{exporttest.Hostile[2], "'=1+1", exporttest.Hostile[1]}) {
			t.Errorf("%s has the tenants %q", format, got)
		}
	}
	if page := write("html", hostile...); strings.Contains(page, "<script") || strings.Contains(page, "<i>") || !strings.Contains(page, "&lt;script&gt;alert(1)") {
		t.Errorf("a name became markup: %s", page)
	}
	documents, stripe := decode[export.Documents](write("json", hostile...)), decode[export.StripeFile](write("stripe", hostile...))
	for i, name := range exporttest.Hostile {
		// A key becomes a header, so no name is part of it.
		item := stripe.Items[2*i]
		if documents.Invoices[i].Tenant != name || item.Params.Metadata["tollbook_tenant"] != name || !regexp.MustCompile(`^[\w.-]+$`).MatchString(item.IdempotencyKey) {
			t.Errorf("%q became %+v", name, item)
		}
	}
}

func TestStripeAmounts(t *testing.T) {
	for _, c := range []struct{ currency, each, want string }{
		{"USD", "1.25", "[125 125 125]"}, {"JPY", "7", "[7 7 7]"}, {"HUF", "1.25", "[125 125 125]"},
		{"ISK", "5", "[500 500 500]"}, {"UGX", "5", "[500 500 500]"},
		{"MGA", "1.40", "[1 2 1]"}, {"KWD", "1.004", "[1000 1010 1000]"}, {"USD", "0", "[]"},
		{"IQD", "1", "does not take IQD"}, {"CLF", "1", "does not take CLF"}, {"ISK", "10000000000", "more digits"},
	} {
		charge := price.Charge{Name: "Calls", Unit: price.Decimal(c.each)}
		file := decode[export.StripeFile](write("stripe", exporttest.Statement(1, "t", price.Price{Currency: c.currency, Charges: []price.Charge{charge, charge, charge}}, 1, 1, 1)))
		var amounts []int64
		for _, item := range file.Items {
			amounts = append(amounts, item.Params.Amount)
		}
		if got := fmt.Sprint(amounts, file.Skipped); !strings.Contains(got, c.want) || len(file.Skipped) > 0 && (len(amounts) > 0 || c.want[0] == '[') {
			t.Errorf("three of %s %s: got %s, want %s", c.each, c.currency, got, c.want)
		}
	}
}

func TestStripeTakesAChargeAsOneItemWhereItsValuesAreTooMany(t *testing.T) {
	s := exporttest.Statement(1, "t", price.Price{Currency: "USD", Charges: slices.Repeat([]price.Charge{{Name: "c", Unit: "1"}}, 300)}, slices.Repeat([]uint64{2}, 300)...)
	for i := range s.Lines {
		l, value := &s.Lines[i], fmt.Sprint("user ", i%100)
		l.Name, l.By, l.Value = fmt.Sprintf("Charge %d (%s)", i/100, value), "user", &value
	}
	file := decode[export.StripeFile](write("stripe", s))
	if len(file.Items) != 3 || file.Items[2].Params.Amount != 20000 || file.Items[2].Params.Description != "Charge 2 (200 units)" {
		t.Errorf("got %+v", file)
	}
}

func TestStripeSkipsWholeInvoicesAndKeepsItsKeys(t *testing.T) {
	all := exporttest.Statements()
	before := decode[export.StripeFile](write("stripe", all[0]))
	all[1].Customer = ""
	exporttest.Credit(&all[0], 9, 1, "later")
	long := exporttest.Statement(9, "long", price.Price{Currency: "USD", Charges: slices.Repeat([]price.Charge{{Name: "c", Unit: "1"}}, 251)}, slices.Repeat([]uint64{1}, 251)...)
	after := decode[export.StripeFile](write("stripe", all[0], all[1], long))
	if n := len(before.Items); len(after.Items) != n+1 || !reflect.DeepEqual(after.Items[:n], before.Items) {
		t.Errorf("a later credit note changed the items:\n%+v\n%+v", before.Items, after.Items)
	}
	if len(after.Skipped) != 2 || !strings.Contains(after.Skipped[0].Reason, "external_id") || !strings.Contains(after.Skipped[1].Reason, "251 items") {
		t.Errorf("skipped %+v", after.Skipped)
	}
}
