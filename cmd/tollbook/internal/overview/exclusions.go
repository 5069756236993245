package overview

import (
	"context"

	"github.com/tollbook/tollbook/billing"
)

// ExclusionList is a page of exclusions, and the names of their tenants.
type ExclusionList struct {
	billing.ExclusionPage
	Names map[string]string `json:"names" doc:"By tenant."`
}

// Exclusions is [billing.Exclusions.List] with names.
func (r *Reader) Exclusions(ctx context.Context, q billing.ExclusionQuery) (list ExclusionList, err error) {
	if list.ExclusionPage, err = r.ledger.Exclusions.List(ctx, q); err != nil {
		return list, err
	}
	tenants := make([]string, len(list.Exclusions))
	for i := range tenants {
		tenants[i] = list.Exclusions[i].Tenant
	}
	list.Names, err = r.names(ctx, tenants)
	return list, err
}
