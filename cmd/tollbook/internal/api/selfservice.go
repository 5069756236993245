package api

import (
	"context"
	"errors"
	"strconv"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// Account is who a tenant is today.
type Account struct {
	Tenant   string       `json:"tenant"`
	Name     string       `json:"name,omitempty"`
	Plan     string       `json:"plan"`
	Tier     schemas.Tier `json:"tier"`
	Timezone string       `json:"timezone"`
	Active   bool         `json:"active" doc:"False before the tenant starts, and after it ends."`
}

type episodesRequest struct {
	Address
	RecordFilters
	Limit int `query:"limit" default:"20" minimum:"1" maximum:"100"`
	After int `query:"after" minimum:"0" doc:"The next of the page before."`
}

// EpisodePage is episodes, the latest first.
type EpisodePage struct {
	Episodes []books.Episode `json:"episodes"`
	Next     string          `json:"next,omitempty"`
}

type estimateRequest struct {
	Address
	Period string `path:"period" doc:"A month such as 2026-11, in the tenant's time zone."`
}

// Estimate is a tenant's invoices for a period, one for each currency. Each says whether it is provisional.
type Estimate struct {
	Invoices []billing.Invoice `json:"invoices"`
}

func (r *router) mountSelfService() {
	handle(r, addressed("GET /v1/tenants/{id}/account", "Show a tenant's name, plan and time zone", Finance, Tenant), r.account)
	handle(r, addressed("GET /v1/tenants/{id}/episodes", "List a tenant's refusals, grouped by reason and time", Finance, Tenant), r.episodes)
	handle(r, addressed("GET /v1/tenants/{id}/estimates/{period}", "Price what has arrived of a tenant's period", Finance, Tenant), r.estimate)
}

func (r *router) account(ctx context.Context, in *getRequest) (Account, error) {
	st, err := r.standing(ctx, in.id)
	if err != nil {
		return Account{}, err
	}
	listed, err := r.listed(ctx, in.id)
	return Account{in.id, listed.Name, st.Terms.Plan, st.Terms.Tier, st.Zone.String(), st.Active}, err
}

func (r *router) episodes(ctx context.Context, in *episodesRequest) (page EpisodePage, err error) {
	if _, err := r.standing(ctx, in.id); err != nil {
		return page, err
	}
	filter, err := (&Filters{in.RecordFilters, in.id}).filter(callerOf(ctx), "UTC")
	if err != nil {
		return page, err
	}
	var more bool
	page.Episodes, more, err = r.Warehouse.Usage.Episodes(ctx, books.EpisodeQuery{Filter: filter, Limit: in.Limit, Offset: in.After})
	if more {
		page.Next = strconv.Itoa(in.After + in.Limit)
	}
	return page, err
}

// estimate makes no proof, whose cost grows with all traffic and whose gaps name the operator's nodes.
func (r *router) estimate(ctx context.Context, in *estimateRequest) (Estimate, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return Estimate{}, err
	}
	if _, err := r.standing(ctx, in.id); err != nil {
		return Estimate{}, err
	}
	invoices, err := r.Ledger.Estimate(ctx, period, in.id)
	if errors.Is(err, billing.ErrNotFound) {
		err = nil // an unlisted tenant that made no request owes nothing
	}
	return Estimate{append([]billing.Invoice{}, invoices...)}, err
}
