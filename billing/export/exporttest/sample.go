// Package exporttest makes invoices for the tests of exports.
package exporttest

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Hostile is names that must stay text.
var Hostile = []string{"=1+1", "<script>alert(1)</script>", "'; DROP TABLE billing_invoices; --"}

// Statement is a tenant's November 2026 in Copenhagen, really priced, with one quantity for each charge.
func Statement(seq int, tenant string, p price.Price, wholes ...uint64) export.Statement {
	var quantities []schemas.Quantity
	for _, n := range wholes {
		quantities = append(quantities, schemas.Whole(n))
	}
	from, to := time.Date(2026, 10, 31, 23, 0, 0, 0, time.UTC), time.Date(2026, 11, 30, 23, 0, 0, 0, time.UTC)
	s := export.Statement{Customer: fmt.Sprint("cus_", seq), Invoice: billing.Invoice{
		V: 1, Number: fmt.Sprintf("INV-%06d", seq), Tenant: tenant, Period: "2026-11", Timezone: "Europe/Copenhagen", From: from, To: to,
		Currency: p.Currency, IssuedAt: to.Add(time.Hour), Digest: fmt.Sprintf("%x", sha256.Sum256([]byte(tenant))),
	}}
	lines, _, err := price.Lines(&p, price.Whole(), quantities)
	if err != nil {
		panic(err)
	}
	for _, l := range lines {
		add(&s, billing.Line{Line: l, Plan: "team", From: from, To: to})
	}
	return s
}

func add(s *export.Statement, l billing.Line) {
	l.ID, l.Currency = fmt.Sprintf("%s.%d", s.Number, len(s.Lines)+1), s.Currency
	s.Lines, s.TotalMinor = append(s.Lines, l), s.TotalMinor+l.AmountMinor
	s.Total = price.Format(s.TotalMinor, s.Currency)
}

// Pay adds a prepaid line, for the statement's own period or for one that it corrects.
func Pay(s *export.Statement, corrects billing.Period, minor int64, draws ...billing.Draw) {
	add(s, billing.Line{Line: price.Fixed(price.Prepaid, "Paid from the balance", -minor, s.Currency), From: s.From, To: s.To, Corrects: corrects, Draws: draws})
}

// Credit adds a credit note.
func Credit(s *export.Statement, seq int, minor int64, reason string) {
	s.Credits = append(s.Credits, billing.CreditNote{
		V: 1, Number: fmt.Sprintf("CN-%06d", seq), Invoice: s.Number, Tenant: s.Tenant, Period: s.Period, Currency: s.Currency,
		Amount: price.Format(minor, s.Currency), AmountMinor: minor, Reason: reason, IssuedAt: s.IssuedAt.AddDate(0, 0, 9),
	})
}

// Statements has every kind of line and charge, a correction downward, credit notes and the hostile names.
func Statements() []export.Statement {
	contoso := Statement(1, "contoso", price.Price{Currency: "USD", Base: "49.00", Charges: []price.Charge{
		{Name: "API calls", Model: price.ModelGraduated, Tiers: []price.TierTerms{{UpTo: 100000}, {UpTo: 5000000, Unit: "0.0004"}, {Unit: "0.00025", Flat: "20"}}},
		{Name: "Exports", Code: "EXP", Meter: "requests", Unit: "0.05", Included: 10},
		{Name: "Tokens", Meter: "output_tokens", Unit: "0.000015"},
		{Name: "Egress", Meter: "bytes", Model: price.ModelPackage, Size: 1e9, Amount: "0.09"},
		{Name: "Searches", Meter: "requests", Model: price.ModelVolume, Tiers: []price.TierTerms{{UpTo: 1000, Unit: "0.01"}, {UpTo: 50000, Unit: "0.008"}, {Unit: "0.005"}}},
		{Name: "Reports", Meter: "requests", Unit: "2"},
	}}, 7_312_457, 134, 18_204_331, 41_500_000_123, 12_345, 0)
	contoso.Name, contoso.ExternalID = "Contoso Logistics A/S", contoso.Customer
	searches, october := contoso.Lines[5].Line, time.Date(2026, 9, 30, 22, 0, 0, 0, time.UTC)
	add(&contoso, billing.Line{
		Line: price.Fixed(price.Correction, "Correction for 2026-10", -124, "USD"), Corrects: "2026-10", From: october, To: contoso.From,
		Changes: []billing.Change{{ID: "INV-000001.8.1", Line: searches, From: october, To: contoso.From, WasQuantity: price.Count(1000), WasAmount: "100.00", WasAmountMinor: 10000}},
	})
	Credit(&contoso, 1, 2500, "Outage on 12 November")

	all := []export.Statement{
		contoso, Statement(2, "tailspin", price.Price{Currency: "JPY", Base: "1935", Minimum: "10000", Charges: []price.Charge{{Name: "Calls", Unit: "0.3"}}}, 1001),
	}
	for i, name := range Hostile {
		s := Statement(3+i, name, price.Price{Currency: "EUR", Charges: []price.Charge{{Name: name, Code: name, Unit: "1"}}}, 5)
		s.Name, s.ExternalID, s.Lines[0].Plan = name, name, name
		Credit(&s, 2+i, 100, name+"\n"+strings.Repeat("æ", 480))
		all = append(all, s)
	}
	return all
}
