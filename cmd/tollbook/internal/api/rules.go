package api

import (
	"context"
	"encoding/json"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// clockSlack is how far a node's clock may be behind the control plane's and its records still be found.
const clockSlack = time.Minute

type impactRequest struct {
	ObjectID
	Span
	Limit int `query:"limit" default:"100" minimum:"1" maximum:"10000"`
}

// ImpactReport is whom a rule would have throttled while it was in shadow.
type ImpactReport struct {
	RuleID string     `json:"ruleId"`
	Mode   rules.Mode `json:"mode"`
	// Without a span, the report is of one version.
	ShadowVersion uint64    `json:"shadow_version,omitempty" doc:"The last version in shadow. Absent if a span was given, which covers every version."`
	Since         time.Time `json:"since,omitzero" doc:"When that version was written."`
	books.Impact
}

func mountRules(r *router, b *Backend) {
	o := objects[RuleView, *RuleView]{configuration: configOf(b), kind: ruleKind}
	mountWrite(r, o, "POST /rules/{id}/promote", "Enforce a shadow rule", func(ctx context.Context, in *WriteParams) (*written, error) {
		return o.write(ctx, in, func(id string, opts store.Options) (store.Result, error) {
			return b.Rules.Promote(ctx, id, opts)
		})
	})
	handle(r, objectOperation("GET /rules/{id}/impact", "Show whom a shadow rule would have throttled", tokens.RoleOwner),
		func(ctx context.Context, in *impactRequest) (ImpactReport, error) {
			return ruleImpact(ctx, o.configuration, b.Warehouse, in)
		})
}

func ruleImpact(ctx context.Context, c configuration, warehouse *books.Warehouse, in *impactRequest) (report ImpactReport, err error) {
	stored, err := c.read(ctx, rules.KindRule, in.id)
	if err != nil {
		return report, err
	}
	var rule rules.Rule
	if err := json.Unmarshal(stored.Body, &rule); err != nil {
		return report, err
	}
	report.RuleID, report.Mode = in.id, rule.Mode
	one := func(value string) string {
		if value == rules.Each {
			return ""
		}
		return value
	}
	s := rule.Scope
	q := books.ImpactQuery{Rule: in.id, Limit: in.Limit, Plan: one(s.Plan), Filter: books.Filter{
		Service: one(s.Service), API: one(s.API), Tenant: one(s.Tenant), Application: one(s.Application), Credential: one(s.Credential),
	}}
	if q.Range, err = in.Range(); err != nil {
		return report, err
	}
	if in.Span == (Span{}) {
		shadowed, next, err := c.Rules.LastInShadow(ctx, in.id)
		if err != nil || shadowed.Version == 0 {
			report.Rows = []books.ImpactRow{}
			return report, err
		}
		report.ShadowVersion, report.Since = shadowed.Version, shadowed.Time
		q.FromSnapshot, q.ToSnapshot, q.FromUS = shadowed.Snapshot, next.Snapshot, shadowed.Time.Add(-clockSlack).UnixMicro()
	}
	report.Impact, err = warehouse.Traffic.Impact(ctx, q)
	return report, err
}
