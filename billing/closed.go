package billing

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

// closedPeriod is what has been closed of a period.
type closedPeriod struct {
	period Period
	// accounts has only bounds and times, unless it was loaded with its terms. It never has Billed.
	accounts map[string]*Account
	unlisted *unlisted // nil while they are open
}

// closedUnlisted reads the unlisted tenants' terms for the closed periods that meet a condition on p.
func (l *Ledger) closedUnlisted(ctx context.Context, condition string, p Period) ([]unlisted, error) {
	return sqlrows.Collect(ctx, l.db, func(o *unlisted) []any { return []any{body[unlisted]{o, &o.V}} },
		`SELECT body FROM billing_others WHERE `+condition, string(p))
}

// closedPeriod reads one tenant's account, or everyone's.
func (l *Ledger) closedPeriod(ctx context.Context, p Period, tenant string, withTerms bool) (*closedPeriod, error) {
	// The unlisted tenants are read first, so that every account that closed before them is seen too.
	rest, err := l.closedUnlisted(ctx, `period = $1`, p)
	if err != nil {
		return nil, err
	}
	m := &closedPeriod{period: p, accounts: map[string]*Account{}}
	if len(rest) > 0 {
		m.unlisted = &rest[0]
	}
	column := `''`
	if withTerms {
		column = `body`
	}
	where, args := Query{Period: p, Tenant: tenant}.where()
	shared := sharedParts{}
	err = sqlrows.Each(ctx, l.db, `SELECT tenant, from_us, to_us, closed_us, `+column+` FROM billing_accounts WHERE `+where, args, func(rows *sql.Rows) error {
		var tenant, stored string
		var fromUS, toUS, closedUS int64
		a, err := &Account{}, rows.Scan(&tenant, &fromUS, &toUS, &closedUS, &stored)
		if err == nil && withTerms {
			err = shared.decodeTerms(stored, a)
		}
		a.Tenant, a.From, a.To, a.ClosedAt = tenant, instant(fromUS), instant(toUS), instant(closedUS)
		m.accounts[tenant] = a
		l.supposed.amendAccount(a)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return m, nil
}

// accountTerms decodes a stored account without its two large fields.
type accountTerms struct {
	*Account
	Parts  json.RawMessage `json:"parts"`
	Billed []billedAmount  `json:"billed"`
}

type billedAmount struct {
	Currency    string `json:"currency"`
	AmountMinor int64  `json:"amount_minor"`
}

// sharedParts lets the accounts that have the same parts, as most do, share one copy. Its key is a digest of their JSON.
type sharedParts map[[sha256.Size]byte][]Part

func (shared sharedParts) decodeTerms(stored string, a *Account) (err error) {
	terms := accountTerms{Account: a}
	if err := (body[accountTerms]{&terms, &a.V}).Scan(stored); err != nil {
		return err
	}
	for _, line := range terms.Billed {
		if i := slices.IndexFunc(a.billedTotals, func(total billedAmount) bool { return total.Currency == line.Currency }); i >= 0 {
			a.billedTotals[i].AmountMinor += line.AmountMinor
		} else {
			a.billedTotals = append(a.billedTotals, line)
		}
	}
	key := sha256.Sum256(terms.Parts)
	if a.Parts = shared[key]; a.Parts == nil {
		err = json.Unmarshal(terms.Parts, &a.Parts)
		shared[key] = a.Parts
	}
	return err
}

// wholeAccounts reads some tenants' stored accounts, with Billed.
func (l *Ledger) wholeAccounts(ctx context.Context, p Period, tenants []string) (map[string]Account, error) {
	var w sqlrows.Where
	w.And("period =", string(p))
	sqlrows.In(&w, "tenant", tenants)
	type row struct {
		tenant  string
		account Account
	}
	rows, err := sqlrows.Collect(ctx, l.db, func(r *row) []any { return []any{&r.tenant, body[Account]{&r.account, &r.account.V}} },
		`SELECT tenant, body FROM billing_accounts WHERE `+w.SQL(), w.Args...)
	accounts := make(map[string]Account, len(rows))
	for _, r := range rows {
		l.supposed.amendAccount(&r.account)
		accounts[r.tenant] = r.account
	}
	return accounts, err
}

// closed returns a tenant's account, or nil if its period is open.
func (m *closedPeriod) closed(tenant string) *Account {
	if a := m.accounts[tenant]; a != nil || m.unlisted == nil || m.unlisted.Except[tenant] {
		return a
	}
	return m.unlisted.account(tenant)
}

func (m *closedPeriod) has(tenant string) bool { return m.accounts[tenant] != nil }

// IsClosed reports whether a period is closed for a tenant or, given none, for any.
func (l *Ledger) IsClosed(ctx context.Context, p Period, tenant string) (bool, error) {
	m, err := l.closedPeriod(ctx, p, tenant, false)
	if err != nil {
		return false, err
	}
	return len(m.accounts) > 0 || m.closed(tenant) != nil, nil
}
