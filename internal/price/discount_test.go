package price_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

func decoded[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestAContractReplacesOnlyTheKeysThatItGives(t *testing.T) {
	const plan = `{"currency":"USD","base":"49","minimum":"10","charges":[{"name":"Out","code":"OUT","meter":"tokens","unit":"2","included":100}]}`
	for contract, want := range map[string]string{
		`{"base":"0"}`:                                                       `{"currency":"USD","base":"0","minimum":"10","charges":[{"name":"Out","code":"OUT","meter":"tokens","unit":"2","included":100}]}`,
		`{"charges":{"code":"OUT","unit":"1"}}`:                              `"meter":"tokens","unit":"1","included":100}]`,
		`{"charges":{"code":"OUT","included":0}}`:                            `"meter":"tokens","unit":"2"}]`,
		`{"charges":{"code":"GONE","unit":"1"}}`:                             plan,
		`{"charges":{"code":"OUT","amount":"1"}}`:                            plan,
		`{"charges":{"code":"N","name":"New","unit":"3"}}`:                   `"included":100},{"name":"New","code":"N","unit":"3"}]`,
		`{"charges":{"code":"OUT","model":"package","size":5,"amount":"1"}}`: `"meter":"tokens","model":"package","included":100,"size":5,"amount":"1"}]`,
		`{"charges":{"code":"OUT","aggregate":"unique","of":"user"}}`:        `"code":"OUT","aggregate":"unique","of":"user","unit":"2"`,
	} {
		listed := decoded[*price.Price](t, plan)
		got, _ := json.Marshal(decoded[*price.Contract](t, contract).Over(listed))
		if after, _ := json.Marshal(listed); !strings.Contains(string(got), want) || string(after) != plan {
			t.Errorf("%s gives %s, want %s; the plan is now %s", contract, got, want, after)
		}
	}
}

func TestDiscountsComeBetweenTheChargesAndTheMinimum(t *testing.T) {
	type part struct {
		days      int // of 30
		discounts string
		a, b      uint64
	}
	const charges = `"charges":[{"name":"A","code":"A","unit":"1"},{"name":"B","code":"B","unit":"0.005"}]`
	for _, c := range []struct {
		name, fees string
		parts      []part
		want, cost string // the amounts after the base and the charges, and what a balance pays
	}{
		{"the minimum tops up", `"base":"100","minimum":"140"`, []part{{30, `{"percent":"10"}`, 50, 0}}, "-15.00 5.00", "45"},
		{"never below 0", `"base":"20"`, []part{{30, `{"amount":"80"},{"amount":"5"}`, 30, 0}}, "-50.00 0.00", "0"},
		{"the base goes first", `"base":"20"`, []part{{30, `{"amount":"25"}`, 30, 0}}, "-25.00", "25"},
		{"codes leave the base", `"base":"20"`, []part{{30, `{"percent":"50","codes":"B"},{"amount":"80","codes":"A"}`, 30, 1000}}, "-2.50 -30.00", "2.5"},
		{"percents compound before amounts", `"base":"0"`, []part{{30, `{"amount":"10"},{"percent":"60"},{"percent":"50"}`, 100, 0}}, "-60.00 -20.00 -10.00", "10"},
		{"narrow amounts go first", `"base":"0"`, []part{{30, `{"amount":"80"},{"amount":"20","codes":"A"}`, 30, 20000}}, "-20.00 -80.00", "30"},
		{"all of a rounded amount", `"base":"0.005"`, []part{{30, `{"percent":"100"}`, 0, 1}}, "-0.02", "0"},
		{"usage has the discount of its day", `"base":"30"`, []part{{10, `{"percent":"50"}`, 100, 0}, {20, ``, 7, 0}}, "-55.00", "57"},
		{"an amount is prorated", `"base":"0"`, []part{{20, ``, 100, 0}, {10, `{"amount":"10"}`, 0, 0}}, "-3.33", "96.67"},
	} {
		p := decoded[*price.Price](t, `{"currency":"USD",`+c.fees+`,`+charges+`}`)
		var parts []price.Part
		for _, each := range c.parts {
			parts = append(parts, price.Part{
				Price: p, Days: each.days, Continues: true, Discounts: decoded[[]price.Discount](t, "["+each.discounts+"]"),
				Quantities: []schemas.Quantity{schemas.Whole(each.a), schemas.Whole(each.b)},
			})
		}
		lines, err := price.Month(parts, 30)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, l := range lines[3:] {
			got = append(got, l.Amount)
		}
		if costs, _ := price.UsageCost(parts, 30); strings.Join(got, " ") != c.want || costs["USD"].String() != c.cost {
			t.Errorf("%s: the lines are %v and usage costs %s, want %s and %s", c.name, got, costs["USD"], c.want, c.cost)
		}
	}
}

func TestDiscountsLeaveNothingBelowZeroAndNoMoreThanAGatewayCharges(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		amount := func(most int) price.Decimal {
			return price.Decimal(fmt.Sprintf("%d.%03d", rapid.IntRange(0, most).Draw(rt, "whole"), rapid.IntRange(1, 999).Draw(rt, "fraction")))
		}
		p := &price.Price{Currency: "USD", Base: amount(50), Charges: []price.Charge{
			{Name: "A", Code: "A", Unit: amount(1), Included: 5},
			{Name: "B", Code: "B", Model: price.ModelGraduated, Tiers: []price.TierTerms{{UpTo: 20, Unit: amount(1), Flat: amount(3)}, {Unit: amount(1), Flat: amount(3)}}},
			{Name: "C", Model: price.ModelPackage, Size: 7, Amount: amount(4)},
		}}
		discounts := make([]price.Discount, 4)
		for i := range discounts {
			d := price.Discount{Name: fmt.Sprint(i), Codes: rapid.SampledFrom([][]string{nil, {"A"}, {"A", "B"}}).Draw(rt, "codes")}
			if d.Percent = rapid.SampledFrom([]price.Decimal{"", "", "100", amount(99)}).Draw(rt, "percent"); d.Percent == "" {
				d.Amount = amount(60)
			}
			discounts[i] = d
		}
		parts := make([]price.Part, 3)
		for i := range parts {
			parts[i] = price.Part{Price: p, Days: 10, Continues: true}
			parts[i].Discounts = slices.DeleteFunc(slices.Clone(discounts), func(price.Discount) bool { return rapid.Bool().Draw(rt, "absent") })
			for range p.Charges {
				parts[i].Quantities = append(parts[i].Quantities, schemas.Whole(rapid.Uint64Range(0, 30).Draw(rt, "quantity")))
			}
		}
		lines, err := price.Month(parts, 31)
		var total, usage int64
		for _, l := range lines {
			if total += l.AmountMinor; l.Kind == price.Usage {
				usage += l.AmountMinor
			} else if l.Kind == price.Discounted {
				usage += l.Discount.UsageMinor
			}
			if l.Kind == price.Discounted && l.AmountMinor > 0 {
				rt.Fatalf("a discount adds %s", l.Amount)
			}
		}
		if err != nil || usage < 0 || usage > total {
			rt.Fatalf("usage is %d of a total of %d: %v", usage, total, err)
		}
		cost := func(parts []price.Part) schemas.Quantity {
			costs, err := price.UsageCost(parts, 31)
			if err != nil {
				rt.Fatal(err)
			}
			return costs["USD"]
		}
		books, gate := cost(parts), cost(price.AtGate(parts))
		more := &parts[2].Quantities[rapid.IntRange(0, 2).Draw(rt, "charge")]
		*more = more.Plus(schemas.Whole(rapid.Uint64Range(1, 30).Draw(rt, "more")))
		if books, gate = cost(parts).Minus(books), cost(price.AtGate(parts)).Minus(gate); price.Ticks(books) > price.Ticks(gate.Plus(schemas.Quantity{Fraction: 2})) {
			rt.Fatalf("more usage adds %s in the books, and %s at the gate's prices", books, gate)
		}
	})
}
