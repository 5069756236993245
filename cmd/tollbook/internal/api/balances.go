package api

import (
	"context"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/price"
)

type balancesRequest struct {
	ListParams
	Sort string `query:"sort" enum:"id,-id,name,-name,granted,-granted,spent,-spent,available,-available" doc:"Amounts sort within their currency."`
}

type balanceRequest struct {
	ObjectID
	Currency string `query:"currency" maxLength:"16" doc:"The default is that of the tenant's price."`
}

// NewGrant asks for a grant.
type NewGrant struct {
	ID       string `json:"id" required:"false" doc:"The caller's own, such as a payment's number. A retry with it adds nothing."`
	Amount   string `json:"amount" doc:"Such as 50.00, with at most 8 decimals."`
	Currency string `json:"currency"`
	Expires  string `json:"expires,omitempty" doc:"A date, which means that day's start in the tenant's time zone, or an RFC 3339 time."`
	Reason   string `json:"reason,omitempty" doc:"For the audit trail."`
	DryRun   bool   `json:"dry_run,omitempty" doc:"Only say what it would do. It then needs no id."`
}

type grantRequest struct {
	ObjectID
	Body NewGrant
}

// GrantReceipt is a grant as it was added. It needs no usage, so a top-up works while the warehouse is down.
type GrantReceipt struct {
	ID        string          `json:"id"`
	Tenant    string          `json:"tenant"`
	Currency  string          `json:"currency"`
	Amount    string          `json:"amount"`
	AddedAt   time.Time       `json:"added_at"`
	ExpiresAt time.Time       `json:"expires_at,omitzero"`
	RevokedAt time.Time       `json:"revoked_at,omitzero"`
	Effect    *billing.Effect `json:"effect,omitempty" doc:"Only in a dry run."`
	Previous  *GrantReceipt   `json:"previous,omitempty" doc:"In a dry run, the tenant's latest grant, which may be for the same payment."`
}

func receiptOf(g billing.Grant) GrantReceipt {
	return GrantReceipt{
		ID: g.ID, Tenant: g.Tenant, Currency: g.Currency, Amount: price.FormatExact(g.Amount, g.Currency), AddedAt: g.AddedAt, ExpiresAt: g.ExpiresAt, RevokedAt: g.RevokedAt,
	}
}

type revokeGrantRequest struct {
	ObjectID
	ReasonParam
	EffectParam
	Grant  string `path:"grant" doc:"The grant's id."`
	WaitMS int64  `query:"wait_ms" default:"10000" minimum:"0" maximum:"3600000" doc:"How long gateways get to stop, and to deliver their records."`
}

// Resolve is called by huma before the handler.
func (r *revokeGrantRequest) Resolve(ctx huma.Context) []error {
	return append(r.ObjectID.Resolve(ctx), checkDryRun(ctx)...)
}

// RepeatedHeader is true in the answer to a grant that had been added already. The body is the same either way.
const RepeatedHeader = "Idempotent-Replayed"

type grantResponse struct {
	Repeated bool `header:"Idempotent-Replayed" doc:"Whether the grant had been added already."`
	Body     GrantReceipt
}

func mountBalances(r *router, b *Backend) {
	handle(r, operation("GET /balances", "List the balances of every tenant that has one", tokens.RoleFinance),
		func(ctx context.Context, in *balancesRequest) (overview.BalanceList, error) {
			return b.Overview.Balances(ctx, in.sortedBy(in.Sort))
		})
	handle(r, objectOperation("GET /tenants/{id}/balance", "Show a tenant's balance and its grants", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *balanceRequest) (billing.BalanceSummary, error) {
			return b.Ledger.Balances.Show(ctx, in.id, in.Currency)
		})
	handle(r, objectOperation("GET /tenants/{id}/balance/history", "Show a tenant's balance by day", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *balanceRequest) (billing.BalanceHistory, error) {
			return b.Ledger.Balances.History(ctx, in.id, in.Currency)
		})
	register(r, objectOperation("POST /tenants/{id}/grants", "Add to a tenant's balance, once for each id", tokens.RoleFinance),
		func(ctx context.Context, in *grantRequest) (*grantResponse, error) {
			return addGrant(ctx, b.Ledger.Balances, in)
		})
	handle(r, objectOperation("POST /tenants/{id}/grants/{grant}/revoke", "Take back the unused part of a grant", tokens.RoleFinance),
		func(ctx context.Context, in *revokeGrantRequest) (billing.Revocation, error) {
			return b.Ledger.Balances.Revoke(ctx, billing.RevokeRequest{
				ID: in.Grant, Tenant: in.id, Reason: in.Reason, Actor: callerOf(ctx).name, Wait: time.Duration(in.WaitMS) * time.Millisecond, DryRun: in.DryRun,
			})
		})
}

func addGrant(ctx context.Context, balances *billing.Balances, in *grantRequest) (*grantResponse, error) {
	req := billing.GrantRequest{
		ID: in.Body.ID, Tenant: in.id, Amount: in.Body.Amount, Currency: in.Body.Currency, Expires: in.Body.Expires,
		Reason: in.Body.Reason, Actor: callerOf(ctx).name,
	}
	if !in.Body.DryRun {
		g, added, err := balances.Add(ctx, req)
		return &grantResponse{!added, receiptOf(g)}, err
	}
	g, effect, err := balances.Try(ctx, req)
	if err != nil {
		return nil, err
	}
	tried := receiptOf(g)
	earlier, err := balances.Grants(ctx, in.id)
	if tried.Effect = effect; len(earlier) > 0 {
		tried.Previous = new(receiptOf(earlier[len(earlier)-1]))
	}
	return &grantResponse{effect.Repeated, tried}, err
}
