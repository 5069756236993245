package billing

import (
	"context"
	"fmt"
	"strings"

	"github.com/tollbook/tollbook/internal/price"
)

// CheckNoneLeft returns an [ErrConflict] that names what is left of a tenant's grants, if anything is.
// It asks the warehouse only about a tenant that has had a grant.
func (b *Balances) CheckNoneLeft(ctx context.Context, tenant string) error {
	grants, err := readGrants(ctx, b.ledger.db, `tenant = $1`, tenant)
	if err != nil || len(grants) == 0 {
		return err
	}
	positions, err := b.Read(ctx, BalanceQuery{Tenants: []string{tenant}})
	if err != nil {
		return err
	}
	var left []string
	for _, p := range positions {
		if p.Err != nil {
			return fmt.Errorf("%w: what is left of the balance of tenant %q cannot be worked out: %s", ErrConflict, tenant, p.Err.Error())
		}
		for _, balance := range p.Balances {
			if !balance.Left.IsZero() {
				left = append(left, price.FormatExact(balance.Left, balance.Currency)+" "+balance.Currency)
			}
		}
	}
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("%w: tenant %q has %s left of its balance; `tollbook balance show` lists its grants, and `tollbook balance revoke` takes each back",
		ErrConflict, tenant, strings.Join(left, " and "))
}
