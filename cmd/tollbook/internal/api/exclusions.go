package api

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// NewExclusion asks for usage to be taken out of billing. Its filters are those of GET /usage.
type NewExclusion struct {
	ID     string `json:"id,omitempty" doc:"The caller's own, such as a ticket's number. A retry with it excludes nothing more."`
	Reason string `json:"reason,omitempty" doc:"For the audit trail."`
	DryRun bool   `json:"dry_run,omitempty" doc:"Only say what it is worth. It then needs no id or reason."`

	Tenant string `json:"tenant"`
	From   string `json:"from,omitempty" doc:"A date or an RFC 3339 time."`
	To     string `json:"to,omitempty" doc:"Likewise, and exclusive."`
	Period string `json:"period,omitempty" doc:"A month such as 2026-11, in place of from and to. For a tenant with a billing_day it is its own period."`
	Zone   string `json:"zone,omitempty" doc:"The IANA time zone of dates and of the period; UTC by default."`

	Application string `json:"application,omitempty" maxLength:"1024"`
	Credential  string `json:"credential,omitempty" maxLength:"1024"`
	Service     string `json:"service,omitempty" maxLength:"1024"`
	API         string `json:"api,omitempty" maxLength:"1024" doc:"A route's pattern."`
	Verdict     string `json:"verdict,omitempty" doc:"allow takes requests and leaves events."`
	Event       string `json:"event,omitempty" maxLength:"1024" doc:"A type of event."`
	Dimension   string `json:"dimension,omitempty" maxLength:"2049" doc:"A dimension and its value, such as model=large."`
	EventID     string `json:"event_id,omitempty" maxLength:"1024" doc:"One event, which needs no from or to."`
	EventSource string `json:"event_source,omitempty" maxLength:"1024" doc:"Its source, if several have used that id."`
}

func (n *NewExclusion) request(ctx context.Context, ledger *billing.Ledger) (req billing.ExclusionRequest, err error) {
	filters := Filters{Tenant: n.Tenant, RecordFilters: RecordFilters{
		Span: Span{From: n.From, To: n.To, Period: n.Period}, Application: n.Application, Credential: n.Credential,
		API: n.API, Verdict: n.Verdict, Event: n.Event, Dimension: n.Dimension,
	}}
	req = billing.ExclusionRequest{ID: n.ID, Reason: n.Reason, Actor: callerOf(ctx).name, DryRun: n.DryRun, EventID: n.EventID, EventSource: n.EventSource}
	req.Filter, err = filters.filter(ctx, ledger, n.Zone)
	req.Service = n.Service
	return req, err
}

type exclusionRequest struct{ Body NewExclusion }

type exclusionsRequest struct {
	Tenant string `query:"tenant" maxLength:"1024"`
	Limit  int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After  int64  `query:"after" minimum:"0" doc:"The next of the page before."`
}

type withdrawExclusionRequest struct {
	ObjectID
	ReasonParam
	EffectParam
}

// Resolve is called by huma before the handler.
func (w *withdrawExclusionRequest) Resolve(ctx huma.Context) []error {
	return append(w.ObjectID.Resolve(ctx), checkDryRun(ctx)...)
}

func mountExclusions(r *router, b *Backend) {
	handle(r, operation("GET /exclusions", "List the exclusions of usage, the latest first", tokens.RoleFinance),
		func(ctx context.Context, in *exclusionsRequest) (overview.ExclusionList, error) {
			return b.Overview.Exclusions(ctx, billing.ExclusionQuery{Tenant: in.Tenant, After: in.After, Limit: in.Limit})
		})
	handle(r, operation("POST /exclusions", "Take usage out of billing, once for each id", tokens.RoleFinance),
		func(ctx context.Context, in *exclusionRequest) (billing.ExclusionResult, error) {
			req, err := in.Body.request(ctx, b.Ledger)
			if err != nil {
				return billing.ExclusionResult{}, err
			}
			return b.Ledger.Exclusions.Add(ctx, req)
		})
	handle(r, objectOperation("POST /exclusions/{id}/withdraw", "Put an exclusion's usage back into billing", tokens.RoleFinance),
		func(ctx context.Context, in *withdrawExclusionRequest) (billing.ExclusionResult, error) {
			return b.Ledger.Exclusions.Withdraw(ctx, billing.WithdrawalRequest{ID: in.id, Reason: in.Reason, Actor: callerOf(ctx).name, DryRun: in.DryRun})
		})
}
