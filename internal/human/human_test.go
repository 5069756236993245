package human

import (
	"math"
	"testing"
)

func TestFiguresAreWrittenForPeople(t *testing.T) {
	for _, c := range [][2]string{
		{Grouped("999"), "999"},
		{Grouped("-999.9999"), "-999.9999"},
		{Grouped("-1000"), "-1,000"},
		{Grouped("123456789012345678.90"), "123,456,789,012,345,678.90"},
		{Number(uint64(math.MaxUint64)), "18,446,744,073,709,551,615"},
		{Count(1, "record"), "1 record"},
		{Count(10_000, "record"), "10,000 records"},
		{Money("-123456.5"), "−123,456.5"},
		{Price("1000", "USD"), "1,000.00"},
		{Price("0.0004", "USD"), "0.0004"},
		{Price("1000", "JPY"), "1,000"},
		{Percent(0.0125), "1.25%"},
		{Shorten("æøå", 3), "æøå"},
		{Shorten("æøåæ", 3), "æø…"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}
