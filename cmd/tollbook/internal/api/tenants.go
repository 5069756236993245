package api

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// maxHolders is how many applications or credentials are listed under one ceiling.
const maxHolders = 1000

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

// TenantLimits is the limits of a tenant's plan, with its override and its own cap.
type TenantLimits struct {
	Tenant    string       `json:"tenant"`
	Plan      string       `json:"plan"`
	Tier      schemas.Tier `json:"tier"`
	Timezone  string       `json:"timezone"`
	Active    bool         `json:"active" doc:"False before the tenant starts, and after it ends."`
	Suspended bool         `json:"suspended"`
	Caps
	Limits []TenantLimit `json:"limits"`
}

// TenantLimit is one limit. Only a ceiling or a spend limit has a period, and what is left of it. A spend limit's figures are money.
type TenantLimit struct {
	Scope schemas.Scope `json:"scope" enum:"credential,application,tenant"`
	rules.Limit
	From   time.Time `json:"from,omitzero"`
	Resets time.Time `json:"resets,omitzero"`

	Used       *schemas.Quantity `json:"used,omitempty" doc:"Of a tenant's ceiling or spend limit: what the records that have arrived show, plus unrecorded."`
	Unrecorded schemas.Quantity  `json:"unrecorded,omitzero" doc:"What gateways may have served whose records were lost. It is not billed."`
	Remaining  *schemas.Quantity `json:"remaining,omitempty"`
	Holders    []Holder          `json:"holders,omitempty" doc:"The 1,000 applications or credentials that have used most of their ceiling."`
}

// Holder is an application or a credential, and its own count under a ceiling.
type Holder struct {
	Application string           `json:"application"`
	Credential  string           `json:"credential,omitempty"`
	Used        schemas.Quantity `json:"used"`
	Unrecorded  schemas.Quantity `json:"unrecorded,omitzero"`
	Remaining   schemas.Quantity `json:"remaining"`
}

// tenantHandlers serves a tenant's account and limits.
type tenantHandlers struct {
	tenants   tenantDirectory
	warehouse *books.Warehouse
	ledger    *billing.Ledger
	control   *sql.DB
}

func mountTenants(r *router, b *Backend) {
	h := tenantHandlers{tenantsOf(b), b.Warehouse, b.Ledger, b.Control}
	handle(r, objectOperation("GET /tenants/{id}/account", "Show a tenant's name, plan and time zone", tokens.RoleFinance, tokens.RoleTenant), h.account)
	handle(r, objectOperation("GET /tenants/{id}/limits", "Show a tenant's limits, and what is left of its ceilings", tokens.RoleFinance, tokens.RoleTenant), h.limits)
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

func (h tenantHandlers) limits(ctx context.Context, in *getRequest) (TenantLimits, error) {
	st, err := h.tenants.standing(ctx, in.id)
	if err != nil {
		return TenantLimits{}, err
	}
	tenant, err := h.tenants.configured(ctx, in.id)
	if err != nil {
		return TenantLimits{}, err
	}
	out := TenantLimits{in.id, st.Terms.Plan, st.Terms.Tier, st.Zone.String(), st.Active, st.Suspended, capsOf(&st, tenant.OwnCap), []TenantLimit{}}
	for _, q := range st.Quotas() {
		l := TenantLimit{Scope: q.Each(), Limit: rules.Limit{Name: q.Name, Meter: q.Meter, Per: q.Per}}
		switch size := int64(q.Size); {
		case q.PerUS > 0:
			l.Rate, l.Burst, l.Per = int64(q.Rate), size, rules.Per(rules.Duration(time.Duration(q.PerUS)*time.Microsecond).String())
		case q.Per == "":
			l.Concurrency = size
		case q.Counts != rules.Money:
			l.Ceiling = size
		case out.Currency == "": // with no price it applies to nothing
			continue
		default:
			l.Spend, l.Meter = amountOfTicks(q.Size, out.Currency), ""
		}
		if q.Per != "" {
			l.From, l.Resets = st.Bounds(q.Per, h.tenants.now())
			if err := h.addSpent(ctx, in.id, out.Currency, q, &l); err != nil {
				return out, err
			}
		}
		out.Limits = append(out.Limits, l)
	}
	return out, nil
}

// recorded returns what the records show of a ceiling's holders. Money is in ticks.
func (h tenantHandlers) recorded(ctx context.Context, tenant, currency string, q *rules.Quota, period books.Range) ([]books.Holder, error) {
	if q.IsMonthlySpend() {
		positions, err := h.ledger.Balances.Read(ctx, billing.BalanceQuery{Tenants: []string{tenant}})
		if err != nil {
			return nil, err
		}
		// The gate's own count stands for a tenant that the books cannot price.
		if len(positions) > 0 && positions[0].Err == nil {
			return []books.Holder{{Used: price.Ticks(positions[0].Current.Cost[currency])}}, nil
		}
	}
	spent, err := h.warehouse.Ceilings.Holders(ctx, books.HoldersQuery{
		Range: period, Tenant: tenant, Each: q.Each(), Meter: cmp.Or(q.Meter, schemas.MeterUnits), Limit: maxHolders,
	})
	if q.Each() == schemas.ScopeTenant && len(spent) == 0 {
		spent = []books.Holder{{}}
	}
	return spent, err
}

func (h tenantHandlers) addSpent(ctx context.Context, tenant, currency string, q *rules.Quota, l *TenantLimit) error {
	spent, err := h.recorded(ctx, tenant, currency, q, books.Range{FromUS: l.From.UnixMicro(), ToUS: l.Resets.UnixMicro()})
	if err != nil {
		return err
	}
	snapshot, err := h.tenants.rules.Snapshot(ctx)
	if err != nil {
		return err
	}
	keys := make([]allocator.Key, len(spent))
	for i, s := range spent {
		keys[i] = spending.Key(snapshot, q, tenant, s.Application, s.Credential, h.tenants.now())
	}
	unrecorded, err := leaseserver.Unrecorded(ctx, h.control, keys)
	figure := schemas.Whole
	if q.Counts == rules.Money {
		figure = price.OfTicks
	}
	for i, s := range spent {
		lost := uint64(unrecorded[keys[i]])
		holder := Holder{s.Application, s.Credential, figure(s.Used + lost), figure(lost), figure(q.Size - min(s.Used+lost, q.Size))}
		if l.Scope == schemas.ScopeTenant {
			l.Used, l.Unrecorded, l.Remaining = &holder.Used, holder.Unrecorded, &holder.Remaining
		} else {
			l.Holders = append(l.Holders, holder)
		}
	}
	return err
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
	st = snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), d.now().UnixMicro())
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
