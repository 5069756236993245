package billing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strings"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
)

// SpendQuery asks where a tenant's money for a period went.
type SpendQuery struct {
	Tenant string
	Period Period
	By     books.Cut
	// Limit is the most rows in each currency, unless they are days. The rest are summed.
	Limit int
}

// Spend is a period's invoice or estimate in one currency, divided by what caused it. Rows, Others and Apart add up to its amount.
type Spend struct {
	Currency    string    `json:"currency"`
	Invoice     string    `json:"invoice,omitempty"`
	Provisional bool      `json:"provisional,omitempty"`
	Timezone    string    `json:"timezone"`
	From        time.Time `json:"from"`
	To          time.Time `json:"to"`
	Money
	Usage  Money       `json:"usage" doc:"The sum of rows and others."`
	Rows   []SpendRow  `json:"rows" doc:"Days in order, or else the largest first."`
	Others *OtherSpend `json:"others,omitempty" doc:"The rows past the limit."`
	Apart  []ApartLine `json:"apart" doc:"The lines that no day, key or value has caused: fees, discounts, corrections, and greatest, latest or unique quantities."`
}

// Money is an amount in both of an invoice's spellings.
type Money struct {
	Amount      string `json:"amount"`
	AmountMinor int64  `json:"amount_minor"`
}

func moneyOf(minor int64, currency string) Money { return Money{price.Format(minor, currency), minor} }

// SpendRow is one day's, key's or value's part of the usage lines.
type SpendRow struct {
	Key string `json:"key" doc:"Empty for usage that has no credential, or no value of the dimension."`
	Money
}

// OtherSpend is several rows as one.
type OtherSpend struct {
	Rows int `json:"rows"`
	Money
}

// ApartLine is a line that is not divided.
type ApartLine struct {
	ID   string     `json:"id"`
	Kind price.Kind `json:"kind"`
	Name string     `json:"name"`
	Money
}

// FlatSpend is a row, the other rows or a line, for a table that has all three.
type FlatSpend struct{ Kind, Key, Line, Amount string }

// Flat lists everything that adds up to the total.
func (s *Spend) Flat() (all []FlatSpend) {
	for _, r := range s.Rows {
		all = append(all, FlatSpend{Kind: string(price.Usage), Key: r.Key, Amount: r.Amount})
	}
	if s.Others != nil {
		all = append(all, FlatSpend{Kind: string(price.Usage), Line: fmt.Sprintf("(%d more)", s.Others.Rows), Amount: s.Others.Amount})
	}
	for _, l := range s.Apart {
		all = append(all, FlatSpend{Kind: "not divided", Line: l.Name, Amount: l.Amount})
	}
	return all
}

// spendQueries is how many lines' usage is read at once.
const spendQueries = 4

// Spend divides each usage line's amount in proportion to its quantity. So included units and cheaper tiers
// lower every share alike, whichever came first.
func (l *Ledger) Spend(ctx context.Context, q SpendQuery) ([]Spend, error) {
	if !q.By.Valid() {
		return nil, fmt.Errorf("%w: spend cannot be divided by %.60q; use day, key, route or dimension.NAME", ErrInvalid, q.By)
	}
	invoices, err := l.Estimate(ctx, q.Period, q.Tenant)
	if errors.Is(err, ErrNotFound) {
		err = nil // an unlisted tenant that made no request owes nothing
	}
	spends := make([]Spend, len(invoices))
	for i := 0; i < len(invoices) && err == nil; i++ {
		spends[i], err = l.spendOf(ctx, &invoices[i], q)
	}
	return spends, err
}

func (l *Ledger) spendOf(ctx context.Context, inv *Invoice, q SpendQuery) (Spend, error) {
	divided, err := iter.Mapper[Line, map[string]int64]{MaxGoroutines: spendQueries}.MapErr(inv.Lines, func(line *Line) (map[string]int64, error) {
		return l.divideLine(ctx, inv, line, q.By)
	})
	s := Spend{
		Currency: inv.Currency, Invoice: inv.Number, Provisional: inv.Provisional, Timezone: inv.Timezone, From: inv.From, To: inv.To,
		Money: moneyOf(inv.TotalMinor, inv.Currency), Rows: []SpendRow{}, Apart: []ApartLine{},
	}
	byKey, usage := map[string]int64{}, int64(0)
	for i, parts := range divided {
		if line := &inv.Lines[i]; parts == nil && line.AmountMinor != 0 {
			s.Apart = append(s.Apart, ApartLine{line.ID, line.Kind, line.Name, moneyOf(line.AmountMinor, inv.Currency)})
		}
		for key, minor := range parts {
			byKey[key], usage = byKey[key]+minor, usage+minor
		}
	}
	s.Usage = moneyOf(usage, inv.Currency)
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		s.Rows = append(s.Rows, SpendRow{key, moneyOf(byKey[key], inv.Currency)})
	}
	if q.By == books.ByDay {
		return s, err
	}
	slices.SortStableFunc(s.Rows, func(a, b SpendRow) int { return cmp.Compare(b.AmountMinor, a.AmountMinor) })
	if len(s.Rows) > q.Limit {
		var minor int64
		for _, row := range s.Rows[q.Limit:] {
			minor += row.AmountMinor
		}
		s.Rows, s.Others = s.Rows[:q.Limit], &OtherSpend{len(s.Rows) - q.Limit, moneyOf(minor, inv.Currency)}
	}
	return s, err
}

// divideLine returns nil for a line that cannot be divided.
func (l *Ledger) divideLine(ctx context.Context, inv *Invoice, line *Line, by books.Cut) (map[string]int64, error) {
	if line.Kind != price.Usage {
		return nil, nil
	}
	if name, ok := strings.CutPrefix(string(by), books.DimensionPrefix); ok && name == line.By && line.Value != nil {
		return map[string]int64{*line.Value: line.AmountMinor}, nil
	}
	if line.Aggregate != "" {
		return nil, nil
	}
	var e Explanation
	if err := l.describe(ctx, inv, *line, line.ID, &e); err != nil || e.Meter == "" {
		return nil, err
	}
	shares, err := l.usage.Shares(ctx, e.basis, inv.Timezone, by)
	if err != nil {
		return nil, err
	}
	return apportion(line.AmountMinor, shares[0]), nil
}

// apportion rounds the running total, so that the parts add up to the amount. It returns nil if the shares come to nothing.
func apportion(minor int64, shares []books.Share) map[string]int64 {
	whole, _ := new(big.Rat).SetString(string(books.SumOf(shares))) // it is a decimal
	if whole.Sign() <= 0 {
		return nil
	}
	parts, perUnit := map[string]int64{}, new(big.Rat).Quo(big.NewRat(minor, 1), whole)
	var soFar big.Rat
	var given int64
	for _, s := range shares {
		n, _ := new(big.Rat).SetString(string(s.Quantity))
		due := new(big.Rat).Mul(soFar.Add(&soFar, n), perUnit)
		due.Add(due, big.NewRat(1, 2))
		rounded := new(big.Int).Div(due.Num(), due.Denom()).Int64()
		parts[s.Key], given = rounded-given, rounded
	}
	return parts
}
