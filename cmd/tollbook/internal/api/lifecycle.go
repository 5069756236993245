package api

// Finding, suspending and resuming a tenant.

import (
	"context"
	"errors"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Suspension is whether a tenant is suspended, after a change.
type Suspension struct {
	Tenant    string `json:"tenant"`
	Suspended bool   `json:"suspended"`
	Snapshot  string `json:"snapshot" doc:"A snapshot in which it is so."`
	Already   bool   `json:"already" doc:"It was so before."`
}

type tenantListRequest struct {
	Paging
	ExternalID string `query:"external_id" maxLength:"256" doc:"Only the tenants that have this external_id."`
}

// Resolve refuses an empty external_id, which would list every tenant to a script that looks for one.
func (in *tenantListRequest) Resolve(ctx huma.Context) []error {
	if u := ctx.URL(); in.ExternalID == "" && u.Query().Has("external_id") {
		return []error{&huma.ErrorDetail{Location: "query.external_id", Message: "is empty; leave it out to list every tenant"}}
	}
	return nil
}

// mountSuspension serves changes that take no precondition, since they must hold however the tenant has been edited.
func mountSuspension(r *router, b *Backend) {
	config := configOf(b)
	set := func(suspend bool) func(context.Context, *revokeRequest) (Suspension, error) {
		return func(ctx context.Context, in *revokeRequest) (Suspension, error) {
			result, err := config.Rules.SetSuspended(ctx, in.id, suspend, config.options(ctx, in.ReasonParam))
			return Suspension{in.id, suspend, snapshotName(result.Snapshot), len(result.Changes) == 0}, err
		}
	}
	handle(r, objectOperation("POST /tenants/{id}/suspend", "Refuse a tenant's requests until it is resumed", tokens.RoleFinance), set(true))
	handle(r, objectOperation("POST /tenants/{id}/resume", "Serve a suspended tenant again", tokens.RoleFinance), set(false))
}

func (o objects[V, P]) listTenants(ctx context.Context, in *tenantListRequest) (Page[V], error) {
	if in.ExternalID == "" {
		return o.page(ctx, in.Paging, nil)
	}
	page := Page[V]{Items: []V{}}
	snapshot, err := o.Rules.Snapshot(ctx)
	if err != nil {
		return page, err
	}
	last := in.After
	for _, id := range snapshot.TenantsWithExternalID(in.ExternalID) {
		if id <= in.After {
			continue
		} else if len(page.Items) == in.Limit {
			page.Next = last
			break
		}
		stored, err := o.Rules.Get(ctx, rules.KindTenant, id)
		if errors.Is(err, sqlrows.ErrNotFound) { // deleted since the snapshot
			continue
		} else if err != nil {
			return page, err
		}
		v, err := o.current(ctx, stored)
		if err != nil {
			return page, err
		}
		page.Items, last = append(page.Items, v), id
	}
	return page, nil
}
