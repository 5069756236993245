package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// maxHolders is how many applications or credentials are listed under one ceiling.
const maxHolders = 1000

type tenantUsageRequest struct {
	Address
	RecordFilters
	Totals
}

type tenantHistoryRequest struct {
	Address
	RecordFilters
	Listing
}

// TenantLimits is the limits of a tenant's plan, with its override.
type TenantLimits struct {
	Tenant   string        `json:"tenant"`
	Plan     string        `json:"plan"`
	Tier     schemas.Tier  `json:"tier"`
	Timezone string        `json:"timezone"`
	Active   bool          `json:"active" doc:"False before the tenant starts, and after it ends."`
	Limits   []TenantLimit `json:"limits"`
}

// TenantLimit is one limit. Only a ceiling has a period, and what is left of it.
type TenantLimit struct {
	Scope schemas.Scope `json:"scope" enum:"credential,application,tenant"`
	rules.Limit
	From   time.Time `json:"from,omitzero"`
	Resets time.Time `json:"resets,omitzero"`

	Used      *uint64  `json:"used,omitempty" doc:"Of a tenant's ceiling, by the records that have arrived."`
	Remaining *uint64  `json:"remaining,omitempty"`
	Holders   []Holder `json:"holders,omitempty" doc:"The 1,000 applications or credentials that have used most of their ceiling."`
}

// Holder is an application or a credential, and its own count under a ceiling.
type Holder struct {
	Application string `json:"application"`
	Credential  string `json:"credential,omitempty"`
	Used        uint64 `json:"used"`
	Remaining   uint64 `json:"remaining"`
}

func (r *router) mountTenants() {
	handle(r, addressed("GET /v1/tenants/{id}/usage", "Total a tenant's records", Finance, Tenant),
		func(ctx context.Context, in *tenantUsageRequest) (UsagePage, error) {
			if _, err := r.standing(ctx, in.id); err != nil {
				return UsagePage{}, err
			}
			return r.usage(ctx, &usageRequest{Filters{in.RecordFilters, in.id}, in.Totals})
		})
	handle(r, addressed("GET /v1/tenants/{id}/history", "List a tenant's records, newest first", Finance, Tenant),
		func(ctx context.Context, in *tenantHistoryRequest) (books.HistoryPage, error) {
			if _, err := r.standing(ctx, in.id); err != nil {
				return books.HistoryPage{}, err
			}
			return r.history(ctx, &historyRequest{Filters{in.RecordFilters, in.id}, in.Listing})
		})
	handle(r, addressed("GET /v1/tenants/{id}/limits", "Show a tenant's limits, and what is left of its ceilings", Finance, Tenant), r.limits)
}

// standing knows the tenants that a gateway would: anonymous ones too, and those on a default plan.
func (r *router) standing(ctx context.Context, tenant string) (st rules.Standing, err error) {
	snapshot, err := r.Rules.Snapshot(ctx)
	if err != nil {
		return st, err
	}
	st = snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), r.Now().UnixMicro())
	if st.Terms == nil {
		return st, huma.Error404NotFound(noSuchTenant)
	}
	return st, nil
}

// listed returns a tenant as it is configured, or the zero Tenant for one that is not.
func (r *router) listed(ctx context.Context, name string) (tenant rules.Tenant, err error) {
	stored, err := r.Rules.Get(ctx, rules.KindTenant, name)
	if errors.Is(err, sqlrows.ErrNotFound) {
		return tenant, nil
	} else if err != nil {
		return tenant, err
	}
	err = json.Unmarshal(stored.Body, &tenant)
	return tenant, err
}

func (r *router) limits(ctx context.Context, in *getRequest) (TenantLimits, error) {
	st, err := r.standing(ctx, in.id)
	if err != nil {
		return TenantLimits{}, err
	}
	out := TenantLimits{Tenant: in.id, Plan: st.Terms.Plan, Tier: st.Terms.Tier, Timezone: st.Zone.String(), Active: st.Active, Limits: []TenantLimit{}}
	for _, q := range st.Quotas() {
		l := TenantLimit{Scope: q.Each(), Limit: rules.Limit{Name: q.Name, Meter: q.Meter}}
		switch size := int64(q.Size); {
		case q.PerUS > 0:
			l.Rate, l.Burst, l.Per = int64(q.Rate), size, rules.Per(rules.Duration(time.Duration(q.PerUS)*time.Microsecond).String())
		case q.Per == "":
			l.Concurrency = size
		default:
			l.Ceiling, l.Per = size, q.Per
			l.From, l.Resets = q.Per.Bounds(r.Now(), st.Zone)
			if err := r.addSpent(ctx, in.id, &l); err != nil {
				return out, err
			}
		}
		out.Limits = append(out.Limits, l)
	}
	return out, nil
}

func (r *router) addSpent(ctx context.Context, tenant string, l *TenantLimit) error {
	spent, err := r.Warehouse.Ceilings.Holders(ctx, books.HoldersQuery{
		Range:  books.Range{FromUS: l.From.UnixMicro(), ToUS: l.Resets.UnixMicro()},
		Tenant: tenant, Each: l.Scope, Meter: cmp.Or(l.Meter, schemas.MeterUnits), Limit: maxHolders,
	})
	left := func(used uint64) uint64 { return uint64(l.Ceiling) - min(used, uint64(l.Ceiling)) }
	if l.Scope == schemas.ScopeTenant {
		used := append(spent, books.Holder{})[0].Used
		l.Used, l.Remaining = &used, new(left(used))
		return err
	}
	for _, s := range spent {
		l.Holders = append(l.Holders, Holder{s.Application, s.Credential, s.Used, left(s.Used)})
	}
	return err
}
