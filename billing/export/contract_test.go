package export_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/billing/export/exporttest"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

func TestEveryFormatShowsDiscountsAndTrueUps(t *testing.T) {
	p := price.Price{Currency: "USD", Base: "100"}
	s := exporttest.Statement(1, "contoso", p)
	lines, _, err := price.Lines(&p, price.Whole(), nil, price.Discount{Name: "<Partner>", Percent: "10"})
	s.Commitment = &billing.Progress{
		Amount: "1200.00", From: civil.Date{Year: 2025, Month: 12, Day: 1}, Until: civil.Date{Year: 2026, Month: 12, Day: 1}, Spent: "900.00", Left: "300.00", Due: true,
	}
	for _, l := range []billing.Line{{Line: must(lines, err)[1], Plan: "team"}, {Line: price.Fixed(price.Commit, "True-up", 30000, "USD"), Commitment: s.Commitment}} {
		l.ID, l.Currency, l.From, l.To = fmt.Sprint(s.Number, ".", len(s.Lines)+1), s.Currency, s.From, s.To
		s.Lines = append(s.Lines, l)
	}
	s.Total, s.TotalMinor = "390.00", 39000

	wantFOCUS(t, s)
	wantTotals(t, table(write("csv", s)), "number", "amount", s)
	if rows := table(write("focus", s)); rows[1]["ChargeCategory"] != "Credit" || rows[2]["ChargeCategory"] != "Adjustment" {
		t.Errorf("FOCUS has %v", rows[1:])
	}
	if items := decode[export.StripeFile](write("stripe", s)).Items; len(items) != 3 || items[1].Params.Amount != -1000 || items[2].Params.Amount != 30000 {
		t.Errorf("Stripe gets %+v", items)
	}
	shown := strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(write("html", s), " ")), " ")
	const want = "2 &lt;Partner&gt; −10.00 10% of 100.00 Commitment 3 True-up 300.00 1,200.00 committed from 2025-12-01, 900.00 spent Total 390.00 USD " +
		"Commitment of 1,200.00 from 2025-12-01 to 2026-11-30: 900.00 spent, 300.00 short."
	if !strings.Contains(shown, want) {
		t.Errorf("the page lacks %q: %s", want, shown)
	}
}
