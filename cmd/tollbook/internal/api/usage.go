package api

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/schemas"
)

// Filters picks records, as query parameters.
type Filters struct {
	RecordFilters
	Tenant string `query:"tenant" maxLength:"1024"`
}

// RecordFilters is the [Filters] that a tenant may use too.
type RecordFilters struct {
	Span
	Application string `query:"application" maxLength:"1024"`
	Credential  string `query:"credential" maxLength:"1024"`
	Service     string `query:"service" maxLength:"1024"`
	API         string `query:"api" maxLength:"1024" doc:"A route's pattern."`
	Verdict     string `query:"verdict" enum:"allow,deny,shed"`
	Scope       string `query:"scope" enum:"credential,application,tenant,route,concurrency,overload,auth,outage,balance"`
	Policy      string `query:"policy" maxLength:"1024"`
	Event       string `query:"event" maxLength:"1024" doc:"A type of event."`
	Dimension   string `query:"dimension" maxLength:"2049" doc:"A dimension and its value, such as model=large."`
}

func (f *Filters) filter(ctx context.Context, ledger *billing.Ledger, zone string) (books.Filter, error) {
	services, err := callerOf(ctx).servicesToRead(f.Service)
	if err != nil {
		return books.Filter{}, err
	}
	var dimensions map[string]string
	if name, value, paired := strings.Cut(f.Dimension, "="); paired && name != "" {
		dimensions = map[string]string{name: value}
	} else if f.Dimension != "" {
		return books.Filter{}, fmt.Errorf("%w: dimension %.60q is not a name and a value, such as model=large", books.ErrBadQuery, f.Dimension)
	}
	r, err := f.rangeFor(ctx, ledger, f.Tenant, zone)
	return books.Filter{
		Range: r, Tenant: f.Tenant, Application: f.Application, Credential: f.Credential,
		Services: services, API: f.API, Verdict: f.Verdict, Scope: f.Scope, Policy: f.Policy, Event: f.Event, Dimensions: dimensions,
	}, err
}

type usageRequest struct {
	Filters
	UsageParams
}

// UsageParams says how records are totalled.
type UsageParams struct {
	By    []string `query:"by" default:"tenant" doc:"What to group by: fields of a row, and dimension.NAME for a dimension."`
	Zone  string   `query:"zone" doc:"The IANA time zone of the period, of dates in from and to, and of the hours, days and months in the result; UTC by default."`
	Limit int      `query:"limit" default:"100000" minimum:"1" maximum:"100000"`
	After int      `query:"after" minimum:"0" doc:"The next of the page before."`
}

// UsagePage is totals, in the order of their keys.
type UsagePage struct {
	Rows []books.UsageRow `json:"rows"`
	Next string           `json:"next,omitempty"`
}

// MaxHistory is the most records in a page, as [HistoryParams] declares it.
const MaxHistory = 10_000

type historyRequest struct {
	Filters
	HistoryParams
}

// HistoryParams picks a page of records.
type HistoryParams struct {
	Stream    string       `query:"stream" maxLength:"64"`
	RequestID string       `query:"request_id" maxLength:"1024"`
	EventID   string       `query:"event_id" maxLength:"1024" doc:"Finds an event and its copies."`
	Copies    schemas.Copy `query:"copies" enum:"same,differs" doc:"Only the copies of events that have the same data as the one that counts, or other data."`
	Unread    bool         `query:"unread" doc:"Only the billable records with a meter that could not be read."`
	Limit     int          `query:"limit" default:"100" minimum:"1" maximum:"10000"`
	After     string       `query:"after" doc:"The next of the page before."`
}

type tenantUsageRequest struct {
	ObjectID
	RecordFilters
	UsageParams
}

type tenantHistoryRequest struct {
	ObjectID
	RecordFilters
	HistoryParams
}

type episodesRequest struct {
	ObjectID
	RecordFilters
	Limit int `query:"limit" default:"20" minimum:"1" maximum:"100"`
	After int `query:"after" minimum:"0" doc:"The next of the page before."`
}

// EpisodePage is episodes, the latest first.
type EpisodePage struct {
	Episodes []books.Episode `json:"episodes"`
	Next     string          `json:"next,omitempty"`
}

// usageHandlers serves totals and single records, of all tenants or of one.
type usageHandlers struct {
	warehouse *books.Warehouse
	ledger    *billing.Ledger
	tenants   tenantDirectory
	maxRows   int
}

func mountUsage(r *router, b *Backend) {
	h := usageHandlers{b.Warehouse, b.Ledger, tenantsOf(b), r.maxRows}
	handle(r, operation("GET /usage", "Total the records", tokens.RoleOwner, tokens.RoleFinance), h.usage)
	handle(r, operation("GET /history", "List records, newest first", tokens.RoleOwner, tokens.RoleFinance), h.history)
	handle(r, objectOperation("GET /tenants/{id}/usage", "Total a tenant's records", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *tenantUsageRequest) (UsagePage, error) {
			if _, err := h.tenants.standing(ctx, in.id); err != nil {
				return UsagePage{}, err
			}
			return h.usage(ctx, &usageRequest{Filters{in.RecordFilters, in.id}, in.UsageParams})
		})
	handle(r, objectOperation("GET /tenants/{id}/history", "List a tenant's records, newest first", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *tenantHistoryRequest) (books.HistoryPage, error) {
			if _, err := h.tenants.standing(ctx, in.id); err != nil {
				return books.HistoryPage{}, err
			}
			return h.history(ctx, &historyRequest{Filters{in.RecordFilters, in.id}, in.HistoryParams})
		})
	handle(r, objectOperation("GET /tenants/{id}/episodes", "List a tenant's refusals, grouped by reason and time", tokens.RoleFinance, tokens.RoleTenant), h.episodes)
}

func (h usageHandlers) usage(ctx context.Context, in *usageRequest) (page UsagePage, err error) {
	filter, err := in.filter(ctx, h.ledger, in.Zone)
	if err != nil {
		return page, err
	}
	in.Limit = min(in.Limit, h.maxRows)
	page.Rows, err = h.warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: filter, By: in.By, Zone: in.Zone, Limit: in.Limit + 1, Offset: in.After})
	if len(page.Rows) > in.Limit {
		page.Rows, page.Next = page.Rows[:in.Limit], strconv.Itoa(in.After+in.Limit)
	}
	return page, err
}

func (h usageHandlers) history(ctx context.Context, in *historyRequest) (books.HistoryPage, error) {
	filter, err := in.filter(ctx, h.ledger, "UTC")
	if err != nil {
		return books.HistoryPage{}, err
	}
	page, err := h.warehouse.History.Page(ctx, books.HistoryQuery{
		Filter: filter, Stream: in.Stream, RequestID: in.RequestID, EventID: in.EventID, Copies: in.Copies, Unread: in.Unread,
		Limit: min(in.Limit, h.maxRows), After: in.After,
	})
	callerOf(ctx).redact(page)
	return page, err
}

// redact hides from a tenant the names of the operator's nodes, and of rules in shadow.
func (c caller) redact(page books.HistoryPage) {
	if c.role != tokens.RoleTenant {
		return
	}
	for i := range page.Records {
		page.Records[i].Node, page.Records[i].Shadow = "", nil
	}
}

func (h usageHandlers) episodes(ctx context.Context, in *episodesRequest) (page EpisodePage, err error) {
	if _, err := h.tenants.standing(ctx, in.id); err != nil {
		return page, err
	}
	filter, err := (&Filters{in.RecordFilters, in.id}).filter(ctx, h.ledger, "UTC")
	if err != nil {
		return page, err
	}
	var more bool
	page.Episodes, more, err = h.warehouse.Usage.Episodes(ctx, books.EpisodeQuery{Filter: filter, Limit: in.Limit, Offset: in.After})
	if more {
		page.Next = strconv.Itoa(in.After + in.Limit)
	}
	return page, err
}
