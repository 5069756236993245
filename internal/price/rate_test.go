package price

import (
	"fmt"
	"math/big"
	"testing"

	"pgregory.net/rapid"

	"github.com/tollbook/tollbook/schemas"
)

func TestARatesCostIsTheExactOneRoundedUp(t *testing.T) {
	number := func(t *rapid.T, most uint64) string {
		return fmt.Sprintf("%d.%018d", rapid.Uint64Range(0, most).Draw(t, "whole"), rapid.Uint64Range(0, fractionScale-1).Draw(t, "fraction"))
	}
	rapid.Check(t, func(t *rapid.T) {
		unit, quantity := number(t, 9_999_999), number(t, schemas.MaxQuantity-1)
		exact, _ := new(big.Rat).SetString(unit)
		used, _ := new(big.Rat).SetString(quantity)
		exact.Mul(exact, used).Mul(exact, big.NewRat(TicksPerUnit, 1))
		want := new(big.Int).Neg(new(big.Int).Div(new(big.Int).Neg(exact.Num()), exact.Denom()))
		if most := big.NewInt(schemas.MaxQuantity); want.Cmp(most) > 0 {
			want = most
		}
		if got := Rates(&Price{Charges: []Charge{{Unit: Decimal(unit)}}})[0].Cost(Decimal(quantity).Quantity()); got != want.Uint64() {
			t.Fatalf("%s at %s: got %d ticks, want %s", quantity, unit, got, want)
		}
	})
}

func TestARateIsTheDearestPriceAfterTheFreeUnits(t *testing.T) {
	tiers := []TierTerms{{UpTo: 10, Unit: "0"}, {UpTo: 20}, {UpTo: 30, Unit: "0.02"}, {UpTo: 40}, {Unit: "0.01"}}
	var got []string
	for _, r := range Rates(&Price{Charges: []Charge{
		{Name: "A", Model: ModelGraduated, Included: 5, Tiers: tiers},
		{Name: "A", Model: ModelVolume, Included: 5, Tiers: tiers},
		{Name: "B", Model: ModelPackage, Size: 3, Amount: "0.00000001"},
	}}) {
		got = append(got, fmt.Sprint(r.Allowance, " ", r.Free, " ", r.PerUnit))
	}
	if want := "[A:units 25 2000000 A:units:1 5 2000000 B:units 0 0.333333333333333334]"; fmt.Sprint(got) != want {
		t.Fatalf("got %v, want %s", got, want)
	}
}
