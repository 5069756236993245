package api

import (
	"context"
	"strconv"

	"github.com/tollbook/tollbook/consumers/books"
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
	Scope       string `query:"scope" enum:"credential,application,tenant,route,concurrency,overload,auth"`
	Policy      string `query:"policy" maxLength:"1024"`
}

func (f *Filters) filter(c caller, zone string) (books.Filter, error) {
	services, err := c.narrow(f.Service)
	if err != nil {
		return books.Filter{}, err
	}
	r, err := f.RangeIn(zone)
	return books.Filter{
		Range: r, Tenant: f.Tenant, Application: f.Application, Credential: f.Credential,
		Services: services, API: f.API, Verdict: f.Verdict, Scope: f.Scope, Policy: f.Policy,
	}, err
}

type usageRequest struct {
	Filters
	Totals
}

// Totals says how records are totalled.
type Totals struct {
	By    []string `query:"by" default:"tenant" doc:"What to group by."`
	Zone  string   `query:"zone" doc:"The IANA time zone of the period, of dates in from and to, and of the hours, days and months in the result; UTC by default."`
	Limit int      `query:"limit" default:"100000" minimum:"1" maximum:"100000"`
	After int      `query:"after" minimum:"0" doc:"The next of the page before."`
}

// UsagePage is totals, in the order of their keys.
type UsagePage struct {
	Rows []books.UsageRow `json:"rows"`
	Next string           `json:"next,omitempty"`
}

// MaxHistory is the most records in a page, as [Listing] declares it.
const MaxHistory = 10_000

type historyRequest struct {
	Filters
	Listing
}

// Listing picks a page of records.
type Listing struct {
	Stream    string `query:"stream" maxLength:"64"`
	RequestID string `query:"request_id" maxLength:"1024"`
	Limit     int    `query:"limit" default:"100" minimum:"1" maximum:"10000"`
	After     string `query:"after" doc:"The next of the page before."`
}

func (r *router) mountUsage() {
	handle(r, operation("GET /v1/usage", "Total the records", Owner, Finance), r.usage)
	handle(r, operation("GET /v1/history", "List records, newest first", Owner, Finance), r.history)
}

func (r *router) usage(ctx context.Context, in *usageRequest) (page UsagePage, err error) {
	filter, err := in.filter(callerOf(ctx), in.Zone)
	if err != nil {
		return page, err
	}
	in.Limit = r.rows(in.Limit)
	page.Rows, err = r.Warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: filter, By: in.By, Zone: in.Zone, Limit: in.Limit + 1, Offset: in.After})
	if len(page.Rows) > in.Limit {
		page.Rows, page.Next = page.Rows[:in.Limit], strconv.Itoa(in.After+in.Limit)
	}
	return page, err
}

func (r *router) history(ctx context.Context, in *historyRequest) (books.HistoryPage, error) {
	filter, err := in.filter(callerOf(ctx), "UTC")
	if err != nil {
		return books.HistoryPage{}, err
	}
	page, err := r.Warehouse.History.Page(ctx, books.HistoryQuery{Filter: filter, Stream: in.Stream, RequestID: in.RequestID, Limit: r.rows(in.Limit), After: in.After})
	callerOf(ctx).redact(page)
	return page, err
}

// redact keeps from a tenant the names of the operator's machines, and of rules that are only on trial.
func (c caller) redact(page books.HistoryPage) {
	if c.role != Tenant {
		return
	}
	for i := range page.Records {
		page.Records[i].Node, page.Records[i].Shadow = "", nil
	}
}
