package api

import (
	"context"
	"errors"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/schemas"
)

// QuickParam lets a page show what is ready.
type QuickParam struct {
	Quick bool `query:"quick" doc:"Do not wait for a part that is slow. The answer then has an earlier one, or says that it is missing, and the work goes on."`
}

// ListParams picks a page of a list that is filtered and sorted over all its rows.
type ListParams struct {
	Search string `query:"search" maxLength:"1024" doc:"Words of a name, id, external id or number, whatever their case, accents or spaces."`
	Limit  int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After  int    `query:"after" minimum:"0" maximum:"100000000" doc:"The next of the page before."`
}

func (l ListParams) sortedBy(sort string) overview.Listing {
	return overview.Listing{Search: l.Search, Sort: sort, Offset: l.After, Limit: l.Limit}
}

type periodsRequest struct {
	Limit int    `query:"limit" default:"240" minimum:"1" maximum:"1000" doc:"Counts months."`
	After string `query:"after" doc:"The next of the page before."`
	QuickParam
}

type periodRequest struct {
	Period string `path:"period" doc:"Each tenant's period that starts in a month such as 2026-11, or the date of a second one."`
	ListParams
	State    string `query:"state" enum:"issued,void,ready,not_ended,unproven"`
	Currency string `query:"currency" maxLength:"16"`
	Plan     string `query:"plan" maxLength:"1024"`
	Pending  bool   `query:"pending" doc:"Only the invoices of tenants that have a pending correction."`
	Sort     string `query:"sort" enum:"name,-name,id,-id,number,-number,plan,-plan,state,-state,total,-total,credits,-credits,net,-net" doc:"Amounts sort within their currency."`
	QuickParam
}

type periodPushesRequest struct {
	Period string `path:"period" doc:"A month such as 2026-11."`
	ListParams
	State string `query:"state" enum:"not_queued,waiting,sent,skipped"`
	Sort  string `query:"sort" enum:"number,-number,name,-name,state,-state,amount,-amount"`
	QuickParam
}

type directoryRequest struct {
	ListParams
	Plan   string `query:"plan" maxLength:"1024"`
	Status string `query:"status" enum:"active,suspended,inactive,deleted,unlisted"`
	Sort   string `query:"sort" enum:"name,-name,id,-id,external_id,-external_id,plan,-plan,status,-status" doc:"By default the closest matches come first, and then names in order."`
}

type searchRequest struct {
	Text string `query:"text" maxLength:"1024" doc:"Words of a tenant's name, id or external id, or a document's number."`
}

// overviewHandlers serves what finance asks about all tenants at once.
type overviewHandlers struct {
	reader *overview.Reader
	limits limitHandlers
}

func mountOverview(r *router, b *Backend) {
	h := overviewHandlers{b.Overview, limitHandlersOf(b)}
	handle(r, operation("GET /periods", "List periods with their state, their revenue and what keeps each from closing", tokens.RoleFinance), h.periods)
	handle(r, operation("GET /periods/{period}", "Show a period, and its invoices whether issued or not", tokens.RoleFinance), h.period)
	handle(r, operation("GET /periods/{period}/pushes", "Search and sort a period's documents at Stripe", tokens.RoleFinance), h.pushes)
	handle(r, operation("GET /directory", "Search and sort all tenants, and those that remain only on invoices", tokens.RoleFinance),
		func(ctx context.Context, in *directoryRequest) (overview.TenantList, error) {
			return h.reader.Tenants(ctx, overview.TenantQuery{Listing: in.sortedBy(in.Sort), Plan: in.Plan, Status: overview.TenantStatus(in.Status)})
		})
	handle(r, operation("GET /search", "Find tenants, invoices and credit notes", tokens.RoleFinance),
		func(ctx context.Context, in *searchRequest) (overview.Found, error) {
			return h.reader.Search(ctx, in.Text)
		})
	handle(r, operation("GET /attention", "List the tenants that are near a limit or out of balance", tokens.RoleFinance),
		func(ctx context.Context, in *QuickParam) (overview.Attention, error) {
			return h.reader.Attention(ctx, h.ceilingsOf, in.Quick)
		})
}

func (h overviewHandlers) periods(ctx context.Context, in *periodsRequest) (none overview.PeriodList, err error) {
	var before billing.Period
	if in.After != "" {
		if before, err = billing.ParsePeriod(in.After); err != nil {
			return none, err
		}
	}
	return h.reader.Periods(ctx, before, in.Limit, in.Quick)
}

func (h overviewHandlers) period(ctx context.Context, in *periodRequest) (overview.Period, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return overview.Period{}, err
	}
	return h.reader.Period(ctx, period, overview.InvoiceQuery{
		Listing: in.sortedBy(in.Sort), State: overview.InvoiceState(in.State), Currency: in.Currency, Plan: in.Plan, Pending: in.Pending,
	}, in.Quick)
}

func (h overviewHandlers) pushes(ctx context.Context, in *periodPushesRequest) (overview.PushList, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return overview.PushList{}, err
	}
	return h.reader.Pushes(ctx, period, in.sortedBy(in.Sort), billing.PushState(in.State), in.Quick)
}

// ceilingsOf is an [overview.LimitReader] with the figures of GET /tenants/{id}/limits.
func (h overviewHandlers) ceilingsOf(ctx context.Context, tenant string) (found []overview.NearLimit, err error) {
	all, err := h.limits.limits(ctx, &getRequest{ObjectID{tenant}})
	for _, l := range all.Limits {
		if l.CeilingSize() == 0 || l.Shared {
			continue
		}
		holders := l.Holders
		if l.Remaining != nil {
			holders = []Holder{{Remaining: *l.Remaining}}
		} else if len(holders) == 0 && l.Scope == schemas.ScopeTenant && all.Source != FromRecords {
			return nil, errors.New("the " + string(all.Source) + " did not say what is left")
		}
		for _, holder := range holders {
			found = append(found, overview.NearLimitOf(l.Limit, all.Currency, holder.Application, holder.Credential, holder.Remaining, l.Resets))
		}
	}
	return found, err
}
