package billing

import (
	"context"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

// month is what has been closed of a period.
type month struct {
	period Period
	// accounts has only bounds and times, unless it was loaded in full.
	accounts map[string]*Account
	others   *others // nil while they are open
}

// month reads one tenant's account, or everyone's.
func (l *Ledger) month(ctx context.Context, p Period, tenant string, full bool) (*month, error) {
	// The others come first: every account that closed before them is then seen too.
	rest, err := sqlrows.Collect(ctx, l.db, func(o *others) []any { return []any{body[others]{o, &o.V}} }, `SELECT body FROM billing_others WHERE period = $1`, string(p))
	if err != nil {
		return nil, err
	}
	type row struct {
		Account
		fromUS, toUS, closedUS int64
	}
	column := `'{}'`
	if full {
		column = `body`
	}
	where, args := Query{Period: p, Tenant: tenant}.where()
	rows, err := sqlrows.Collect(ctx, l.db, func(r *row) []any {
		return []any{&r.Tenant, &r.fromUS, &r.toUS, &r.closedUS, body[Account]{&r.Account, &r.V}}
	}, `SELECT tenant, from_us, to_us, closed_us, `+column+` FROM billing_accounts WHERE `+where, args...)
	m := &month{period: p, accounts: make(map[string]*Account, len(rows))}
	for i := range rows {
		r := &rows[i]
		r.From, r.To, r.ClosedAt = instant(r.fromUS), instant(r.toUS), instant(r.closedUS)
		m.accounts[r.Tenant] = &r.Account
	}
	if len(rest) > 0 {
		m.others = &rest[0]
	}
	return m, err
}

// closed returns a tenant's account, or nil if its period is open.
func (m *month) closed(tenant string) *Account {
	if a := m.accounts[tenant]; a != nil || m.others == nil || m.others.Except[tenant] {
		return a
	}
	return m.others.account(tenant)
}

func (m *month) has(tenant string) bool { return m.accounts[tenant] != nil }

// IsClosed reports whether a period is closed for a tenant or, given none, for any.
func (l *Ledger) IsClosed(ctx context.Context, p Period, tenant string) (bool, error) {
	m, err := l.month(ctx, p, tenant, false)
	if err != nil {
		return false, err
	}
	return len(m.accounts) > 0 || m.closed(tenant) != nil, nil
}
