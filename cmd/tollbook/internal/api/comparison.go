package api

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

type comparisonRequest struct {
	Period string `path:"period" doc:"A month such as 2026-11, in each tenant's time zone."`
	PeriodParams
	On      string `query:"on" maxLength:"32" doc:"Price every day as the file would price this date, such as 2027-01-01."`
	Name    string `query:"name" maxLength:"256" doc:"The file's name, for messages."`
	RawBody []byte `contentType:"application/yaml"`
}

func mountComparison(r *router, b *Backend) {
	op := operation("POST /periods/{period}/preview", "Price a period under a config file's prices too, and store nothing", tokens.RoleFinance)
	op.MaxBodyBytes, op.BodyReadTimeout = config.MaxBytes, time.Minute
	handle(r, op, func(ctx context.Context, in *comparisonRequest) (none billing.Comparison, err error) {
		period, err := billing.ParsePeriod(in.Period)
		if err != nil {
			return none, err
		}
		current, err := b.Rules.Snapshot(ctx)
		if err != nil {
			return none, err
		}
		proposal, notices, err := in.proposal(current, b.Now())
		if err != nil {
			return none, huma.Error422UnprocessableEntity(err.Error())
		}
		waitForSpool(ctx, b.Drain, in.WaitMS)
		comparison, err := b.Ledger.Compare(ctx, period, in.Tenant, proposal)
		comparison.Notices = append(comparison.Notices, notices...)
		return comparison, err
	})
}

// proposal reads the file's plans and tenants, which must be valid beside what is stored. The notices name charges that no record can match.
func (in *comparisonRequest) proposal(current *rules.Snapshot, now time.Time) (p billing.Proposal, notices []string, err error) {
	if in.On != "" {
		if err := p.On.UnmarshalText([]byte(in.On)); err != nil {
			return p, nil, err
		}
	}
	file, err := config.ParsePart(configName(in.Name, in.RawBody), in.RawBody)
	if err != nil {
		return p, nil, err
	}
	if p.Plans, p.Tenants = file.Config.Plans, file.Config.Tenants; len(p.Plans)+len(p.Tenants) == 0 {
		return p, nil, errors.New("the file has no plans and no tenants, so there are no other prices to try")
	}
	next, err := current.Apply(current.Number(), slices.DeleteFunc(file.Config.Objects(), func(o rules.Object) bool {
		return o.Kind != rules.KindPlan && o.Kind != rules.KindTenant
	}))
	if err != nil {
		return p, nil, err
	}
	note := func(err error) {
		problems, _ := errors.AsType[rules.Problems](err)
		for _, problem := range problems {
			notices = append(notices, problem.String())
		}
	}
	for name, plan := range p.Plans {
		note(next.CheckCharges(name, plan))
	}
	note(next.CheckContractsSince(current, now))
	for name := range p.Tenants {
		if current.Standing(rules.NamedPrincipal(name, "", ""), now.UnixMicro()).Terms == nil {
			notices = append(notices, "tenants."+name+": there is no such tenant now")
		}
	}
	slices.Sort(notices)
	return p, notices[:min(len(notices), maxComparisonNotices)], nil
}

const maxComparisonNotices = 20
