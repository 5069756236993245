package api

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Account is who a tenant is today.
type Account struct {
	Tenant    string       `json:"tenant"`
	Name      string       `json:"name,omitempty"`
	Plan      string       `json:"plan"`
	Tier      schemas.Tier `json:"tier"`
	Timezone  string       `json:"timezone"`
	Active    bool         `json:"active" doc:"False before the tenant starts, and after it ends."`
	Suspended bool         `json:"suspended"`
	// Period and LastPeriod are nil for a tenant that has always been billed by calendar months.
	Period     *billing.Bounds `json:"period,omitempty" doc:"The running period of a tenant that has, or has had, a billing_day."`
	LastPeriod *billing.Bounds `json:"last_period,omitempty" doc:"The one before."`
}

// tenantHandlers serves a tenant's account.
type tenantHandlers struct {
	tenants tenantDirectory
	ledger  *billing.Ledger
}

func mountTenants(r *router, b *Backend) {
	h := tenantHandlers{tenantsOf(b), b.Ledger}
	handle(r, objectOperation("GET /tenants/{id}/account", "Show a tenant's name, plan and time zone", tokens.RoleFinance, tokens.RoleTenant), h.account)
}

func (h tenantHandlers) account(ctx context.Context, in *getRequest) (Account, error) {
	st, err := h.tenants.standing(ctx, in.id)
	if err != nil {
		return Account{}, err
	}
	tenant, err := h.tenants.configured(ctx, in.id)
	if err != nil {
		return Account{}, err
	}
	current, last, err := h.ledger.PeriodsAt(ctx, in.id, h.tenants.now())
	return Account{in.id, tenant.Name, st.Terms.Plan, st.Terms.Tier, st.Zone.String(), st.Active, st.Suspended, current, last}, err
}

// tenantDirectory looks tenants up in the latest configuration.
type tenantDirectory struct {
	rules *store.Store
	now   func() time.Time
}

func tenantsOf(b *Backend) tenantDirectory { return tenantDirectory{b.Rules, b.Now} }

// standing returns a tenant's plan and time zone of today, or a 404. Like a gateway, it
// also knows anonymous tenants, and unlisted ones on a default plan.
func (d tenantDirectory) standing(ctx context.Context, tenant string) (st rules.Standing, err error) {
	snapshot, err := d.rules.Snapshot(ctx)
	if err != nil {
		return st, err
	}
	return standingIn(snapshot, tenant, d.now())
}

func standingIn(snapshot *rules.Snapshot, tenant string, now time.Time) (rules.Standing, error) {
	st := snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), now.UnixMicro())
	if st.Terms == nil {
		return st, huma.Error404NotFound(noSuchTenant)
	}
	return st, nil
}

// configured returns a tenant as the configuration lists it, or the zero Tenant for one that is not listed.
func (d tenantDirectory) configured(ctx context.Context, name string) (tenant rules.Tenant, err error) {
	stored, err := d.rules.Get(ctx, rules.KindTenant, name)
	if errors.Is(err, sqlrows.ErrNotFound) {
		return tenant, nil
	} else if err != nil {
		return tenant, err
	}
	err = json.Unmarshal(stored.Body, &tenant)
	return tenant, err
}
