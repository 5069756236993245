package billing

import (
	"strings"
	"testing"
)

func TestAnAmountAsPeopleTypeItIsReadOrGetsTheCause(t *testing.T) {
	for typed, want := range map[string]string{
		"12": "12", " 12 ": "12", "1,200.50": "1200.50", "1,200": "1200", "$1,200.50": "1200.50", "$ 5": "5", "5 usd": "5", "USD5": "5", "US$5": "5",
		"1\u00a0200.50": "1200.50", "1'200": "1200", ".5": "0.5", "12.": "12", "$5 USD": "5", "0.000015": "0.000015",
	} {
		if got, err := ReadAmount(typed, "USD"); string(got) != want {
			t.Errorf("%q is read as %q (%v), want %s", typed, got, err, want)
		}
	}
	for typed, want := range map[string]string{
		"12,50": "put a point", "1.200,50": "put a point", "0,002": "put a point", "€5": "must be in USD", "5 EUR": "must be in USD", "5k": `"k"`,
		"-5": "below 0", "(5.00)": "below 0", "": "in digits", "five": "in digits", "1.2.3": "one point", "1e3": "one point", "1,20,0": "one point", ".": "one point",
	} {
		if got, err := ReadAmount(typed, "USD"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is read as %q (%v), want a message with %q", typed, got, err, want)
		}
	}
	if _, err := ReadAmount("1,200", "KWD"); err == nil || !strings.Contains(err.Error(), "1200 or 1.200") {
		t.Errorf("a currency with three decimals gives %v", err)
	}
	if got, err := ReadAmount("5 €", "EUR"); got != "5" {
		t.Errorf("euros are read as %q (%v)", got, err)
	}
}
