package billing

// A void can leave lines that are owed, or owed back, and are on no invoice. They are carried until the tenant's next.
// So for each period and currency, the lines on invoices that are not void and the carried ones add up to its account.

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// carriedLine is a row of billing_carried.
type carriedLine struct {
	V    int  `json:"v"`
	Line Line `json:"line"`
}

// carriedLines reads, by tenant, the lines that meet a condition with one argument. With no tenant it reads everyone's.
func (l *Ledger) carriedLines(ctx context.Context, tenant, condition string, p Period) (map[string][]Line, error) {
	var w sqlrows.Where
	w.And(condition, string(p))
	w.AndIf(tenant != "", "tenant =", tenant)
	carried := map[string][]Line{}
	err := sqlrows.Each(ctx, l.db, `SELECT tenant, body FROM billing_carried WHERE `+w.SQL()+` ORDER BY tenant, seq`, w.Args, func(rows *sql.Rows) error {
		var tenant string
		var row carriedLine
		err := rows.Scan(&tenant, body[carriedLine]{&row, &row.V})
		carried[tenant] = append(carried[tenant], row.Line)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("reading the lines that voids have left: %w", err)
	}
	return carried, nil
}

// carriedOf returns all of one tenant's.
func (l *Ledger) carriedOf(ctx context.Context, tenant string) ([]Line, error) {
	carried, err := l.carriedLines(ctx, tenant, "corrects >", "")
	return append([]Line{}, carried[tenant]...), err
}

// storeCarried replaces all of a tenant's lines.
func storeCarried(ctx context.Context, tx *sql.Tx, tenant string, lines []Line) error {
	_, err := tx.ExecContext(ctx, `DELETE FROM billing_carried WHERE tenant = $1`, tenant)
	for i := 0; i < len(lines) && err == nil; i++ {
		_, err = tx.ExecContext(ctx, `INSERT INTO billing_carried (tenant, seq, corrects, body) VALUES ($1, $2, $3, $4)`,
			tenant, i, string(lines[i].Corrects), encode(carriedLine{formatVersion, lines[i]}))
	}
	return err
}

// dropCarried deletes the lines that the staged invoices have taken.
func (s *staged) dropCarried(ctx context.Context, tx *sql.Tx) (err error) {
	for i := 0; i < len(s.carriers) && err == nil; i++ {
		_, err = tx.ExecContext(ctx, `DELETE FROM billing_carried WHERE tenant = $1 AND corrects <= $2`, s.carriers[i], string(s.draft.period))
	}
	return err
}

// carriedOn returns a copy of an invoice's line that can go on another.
func (l Line) carriedOn(voided string) Line {
	l.ID, l.Voided, l.Changes = "", voided, slices.Clone(l.Changes)
	for i := range l.Changes {
		l.Changes[i].ID = ""
	}
	return l
}

// takenBack returns the lines that undo what later invoices have charged, and paid from the balance, for an account in one currency.
func takenBack(a *Account, currency string, later []Invoice) (lines []Line) {
	var undone []Change
	var draws []Draw
	var chargedMinor, paidMinor int64
	for _, inv := range later {
		for _, l := range inv.Lines {
			switch {
			case l.Corrects != a.Period || l.Currency != currency:
			case l.Kind == price.Prepaid:
				paidMinor -= l.AmountMinor
				for _, d := range l.Draws {
					draws = append(draws, Draw{d.Grant, strings.TrimPrefix("-"+d.Amount, "--")})
				}
			default:
				chargedMinor += l.AmountMinor
				undone = append(undone, Change{
					Line: price.Fixed(price.Correction, "Line "+l.ID, 0, currency), From: a.From, To: a.To,
					WasQuantity: price.Count(1), WasAmount: l.Amount, WasAmountMinor: l.AmountMinor,
				})
			}
		}
	}
	line := Line{Currency: currency, From: a.From, To: a.To, Corrects: a.Period}
	if correction := line; chargedMinor != 0 {
		correction.Line, correction.Changes = price.Fixed(price.Correction, "Corrections for "+string(a.Period)+" taken back", -chargedMinor, currency), undone
		lines = append(lines, correction)
	}
	if paidMinor != 0 {
		line.Line, line.Draws = price.Fixed(price.Prepaid, "Payments from the balance for "+string(a.Period)+" taken back", paidMinor, currency), draws
		lines = append(lines, line)
	}
	return lines
}

// withoutOpposites drops the lines that come to nothing together, as a correction does with the line that takes it back.
func withoutOpposites(lines []Line) []Line {
	type group struct {
		period   Period
		currency string
		kind     price.Kind
	}
	sumsMinor := map[group]int64{}
	for _, l := range lines {
		sumsMinor[group{l.Corrects, l.Currency, l.Kind}] += l.AmountMinor
	}
	return slices.DeleteFunc(lines, func(l Line) bool { return sumsMinor[group{l.Corrects, l.Currency, l.Kind}] == 0 })
}
