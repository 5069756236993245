package billing

// What is needed, beside a [Position], to tell gateways how much they may charge.

import (
	"context"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Charged returns the plan and the bounds of each of u.Parts.
func (u *PeriodUsage) Charged() []Part { return u.charged }

// Unused returns the account's period as it is before any usage.
func (a *Account) Unused() PeriodUsage {
	t := a.usageOf(Usage{})
	t.seen = true
	u := PeriodUsage{Account: a, Today: -1}
	if u.charged, u.Parts = t.charged(); len(u.charged) > 0 {
		u.Parts, u.Days = price.AtGate(u.Parts), u.charged[0].Of
	}
	return u
}

// Grants lists a tenant's grants in the order in which they were added. It does not need the warehouse.
func (b *Balances) Grants(ctx context.Context, tenant string) ([]Grant, error) {
	return readGrants(ctx, b.ledger.db, `tenant = $1`, tenant)
}

// ChangedAfter lists the tenants that have had a grant added or taken back since [Balances.LastEntry] returned seq.
func (b *Balances) ChangedAfter(ctx context.Context, seq int64) ([]string, error) {
	return sqlrows.Collect(ctx, b.ledger.db, sqlrows.One[string], `SELECT DISTINCT tenant FROM billing_grants WHERE seq > $1`, seq)
}
