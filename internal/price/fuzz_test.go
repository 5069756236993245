package price_test

import (
	"math/big"
	"testing"

	"github.com/tollbook/tollbook/internal/price"
)

// FuzzAmount wants an amount that is taken to be taken exactly.
func FuzzAmount(f *testing.F) {
	f.Add("49.00", "USD")
	f.Add("100000000000000000", "JPY")
	f.Add("0.0010", "KWD")
	f.Add("1e3", "EUR")
	f.Fuzz(func(t *testing.T, amount, currency string) {
		minor, err := price.Parse(amount, currency)
		if err != nil || amount == "" { // a price that is left out is 0
			return
		}
		want, ok := new(big.Rat).SetString(amount)
		got, _ := new(big.Rat).SetString(price.Format(minor, currency))
		if !ok || got.Cmp(want) != 0 || minor < 0 || minor > price.MaxMinor {
			t.Fatalf("%q %s is %d minor units", amount, currency, minor)
		}
	})
}
