package api

// What the records say of a rule: whom it would have refused, and whom it has.

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// clockSlack is how far a node's clock may be from the control plane's and its records still be found.
	clockSlack = time.Minute
	// recentRefusals is how far back a rule's refusals are read, if no span is given.
	recentRefusals = 15 * time.Minute
)

type ruleTrafficRequest struct {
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

// RefusalReport is whom a rule has refused, in any of its versions.
type RefusalReport struct {
	RuleID string    `json:"ruleId"`
	Since  time.Time `json:"since,omitzero" doc:"15 minutes ago. Absent if a span was given."`
	books.Refused
}

func (h ruleHandlers) impact(ctx context.Context, in *ruleTrafficRequest) (report ImpactReport, err error) {
	stored, err := h.read(ctx, rules.KindRule, in.id)
	if err != nil {
		return report, err
	}
	rule, err := rules.Decode[rules.Rule](stored.Object)
	if err != nil {
		return report, err
	}
	report.RuleID, report.Mode = in.id, rule.Mode
	q := books.ImpactQuery{Rule: in.id, Limit: in.Limit}
	if q.Range, err = in.Range(); err != nil {
		return report, err
	}
	if in.Span == (Span{}) {
		shadowed, next, err := h.Rules.LastInShadow(ctx, in.id)
		if err != nil || shadowed.Version == 0 || callerOf(ctx).checkService(shadowed.Service()) != nil {
			report.Rows = []books.ImpactRow{}
			return report, err
		}
		report.ShadowVersion, report.Since, rule.Scope = shadowed.Version, shadowed.Time, shadowed.Scope()
		q.FromSnapshot, q.ToSnapshot, q.FromUS = shadowed.Snapshot, next.Snapshot, shadowed.Time.Add(-clockSlack).UnixMicro()
		if q.Reach, err = h.Rollouts.ReachOf(ctx, rollouts.Version{Rule: in.id, Snapshot: shadowed.Snapshot}); err != nil {
			return report, err
		}
	}
	one := func(value string) string {
		if value == rules.Each {
			return ""
		}
		return value
	}
	s := rule.Scope
	q.Service, q.API, q.Plan, q.Tenant, q.Application, q.Credential = one(s.Service), one(s.API), one(s.Plan), one(s.Tenant), one(s.Application), one(s.Credential)
	report.Impact, err = h.warehouse.Traffic.Impact(ctx, q)
	return report, err
}

func (h ruleHandlers) refusals(ctx context.Context, in *ruleTrafficRequest) (report RefusalReport, err error) {
	if _, _, err := h.readRule(ctx, in.id, true); err != nil {
		return report, err
	}
	report.RuleID = in.id
	filter := books.Filter{Services: callerOf(ctx).services}
	if filter.Range, err = in.Range(); err != nil {
		return report, err
	}
	if in.Span == (Span{}) {
		now := h.now().UTC()
		report.Since = now.Add(-recentRefusals)
		filter.Range = books.Range{FromUS: report.Since.UnixMicro(), ToUS: now.Add(clockSlack).UnixMicro()}
	}
	report.Refused, err = h.warehouse.Traffic.RefusedBy(ctx, in.id, filter, in.Limit)
	return report, err
}
