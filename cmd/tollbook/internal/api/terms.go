package api

// A tenant's plan and contract, which finance may change with no right to the rest of the tenant.

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

// Terms is a tenant's plans and contracts, and what they come to on one day.
type Terms struct {
	Tenant string     `json:"tenant"`
	On     civil.Date `json:"on"`
	billing.DayTerms
	Plans     []rules.DatedPlan `json:"plans" doc:"Empty for a tenant that the configuration does not list."`
	Contracts []price.Contract  `json:"contracts"`
	Revision  string            `json:"revision" doc:"It changes with plans and contracts, and with nothing else of the tenant."`
}

type termsRequest struct {
	ObjectID
	On string `query:"on" maxLength:"32" doc:"A date. The default is today, in the tenant's time zone."`
}

// TermsEdit is what a change of plan and a change of contract share.
type TermsEdit struct {
	Revision string `json:"revision,omitempty" maxLength:"64" doc:"That of the terms that were read. If they have changed since, the answer is 409."`
	DryRun   bool   `json:"dry_run,omitempty" doc:"Only say what it would do to the tenant's money."`
}

// PlanChange puts a tenant on a plan from a date. Its changes of other dates stay.
type PlanChange struct {
	Plan string     `json:"plan" maxLength:"256"`
	From civil.Date `json:"from,omitzero" required:"false" doc:"The default is today, in the tenant's time zone."`
	TermsEdit
}

// ContractChange replaces all of a tenant's contracts.
type ContractChange struct {
	Contracts []price.Contract `json:"contracts" doc:"An empty list puts the tenant back on its plan's prices."`
	TermsEdit
}

type termsChangeRequest[Change any] struct {
	ObjectID
	ForceParams
	Body Change
}

// TermsReceipt is a tenant's plans and contracts after a change.
type TermsReceipt struct {
	Tenant    string            `json:"tenant"`
	Plans     []rules.DatedPlan `json:"plans"`
	Contracts []price.Contract  `json:"contracts"`
	Snapshot  string            `json:"snapshot"`
	Already   bool              `json:"already" doc:"They were so before."`
	Notices   []string          `json:"notices,omitempty"`
	Effect    *billing.Effect   `json:"effect,omitempty" doc:"Only in a dry run."`
}

type termsHandlers struct {
	tenants tenantDirectory
	config  configuration
	ledger  *billing.Ledger
}

func mountTerms(r *router, b *Backend) {
	h := termsHandlers{tenantsOf(b), configOf(b), b.Ledger}
	handle(r, objectOperation("GET /tenants/{id}/terms", "Show a tenant's plan, contract and prices", tokens.RoleFinance, tokens.RoleTenant), h.show)
	handle(r, objectOperation("POST /tenants/{id}/plan", "Put a tenant on a plan from a date", tokens.RoleFinance), h.changePlan)
	handle(r, objectOperation("PUT /tenants/{id}/contracts", "Replace a tenant's contracts", tokens.RoleFinance),
		func(ctx context.Context, in *termsChangeRequest[ContractChange]) (TermsReceipt, error) {
			return h.change(ctx, in.id, in.ForceParams, in.Body.TermsEdit, func(t *rules.Tenant) { t.Contract = in.Body.Contracts })
		})
}

func (h termsHandlers) today(ctx context.Context, tenant string) (civil.Date, error) {
	st, err := h.tenants.standing(ctx, tenant)
	if err != nil {
		return civil.Date{}, err
	}
	return civil.DateOf(h.tenants.now().In(st.Zone)), nil
}

func (h termsHandlers) show(ctx context.Context, in *termsRequest) (t Terms, err error) {
	if t.On, err = h.today(ctx, in.id); err != nil {
		return t, err
	}
	if in.On != "" {
		if err := t.On.UnmarshalText([]byte(in.On)); err != nil {
			return t, huma.Error400BadRequest(err.Error())
		}
	}
	tenant, err := h.tenants.configured(ctx, in.id)
	if err != nil {
		return t, err
	}
	t.Tenant, t.Revision = in.id, revisionOf(&tenant)
	t.Plans, t.Contracts = termsOf(&tenant)
	t.DayTerms, err = h.ledger.TermsOn(ctx, in.id, t.On)
	return t, err
}

// termsOf returns lists that are not null in JSON.
func termsOf(t *rules.Tenant) ([]rules.DatedPlan, []price.Contract) {
	return append([]rules.DatedPlan{}, t.Plan...), append([]price.Contract{}, t.Contract...)
}

func revisionOf(t *rules.Tenant) string {
	terms, _ := json.Marshal(rules.Tenant{Plan: t.Plan, Contract: t.Contract}) // no field of a tenant can fail
	return fmt.Sprintf("%.12x", sha256.Sum256(terms))
}

func (h termsHandlers) changePlan(ctx context.Context, in *termsChangeRequest[PlanChange]) (TermsReceipt, error) {
	today, err := h.today(ctx, in.id)
	if err != nil {
		return TermsReceipt{}, err
	}
	change := rules.DatedPlan{Plan: in.Body.Plan, From: cmp.Or(in.Body.From, today)}
	return h.change(ctx, in.id, in.ForceParams, in.Body.TermsEdit, func(t *rules.Tenant) { t.Plan = withPlan(t.Plan, change, today) })
}

// withPlan puts a change among a tenant's plans, in place of any of the same date. One that only repeats the plan
// before it is left out, which is how a change is called off. Not so in the past, where only a date overrules what was stored.
func withPlan(plans rules.PlanList, change rules.DatedPlan, today civil.Date) rules.PlanList {
	plans = slices.DeleteFunc(plans, func(p rules.DatedPlan) bool { return p.From == change.From })
	i := 0
	for i < len(plans) && plans[i].From.Before(change.From) {
		i++
	}
	if i > 0 && plans[i-1].Plan == change.Plan && !change.From.Before(today) {
		return plans
	}
	return slices.Insert(plans, i, change)
}

// change edits the tenant as it is stored, within the write's transaction, so it undoes no one's change to another field.
func (h termsHandlers) change(ctx context.Context, id string, why ForceParams, how TermsEdit, edit func(*rules.Tenant)) (r TermsReceipt, err error) {
	opts, err := h.config.forcibleOptions(ctx, why)
	if err != nil {
		return r, err
	}
	opts.DryRun = how.DryRun
	var stale bool
	result, err := h.config.Rules.EditTenants(ctx, []string{id}, opts, func(_ string, t *rules.Tenant) {
		was, edited := revisionOf(t), *t
		edited.Plan = slices.Clone(t.Plan)
		edit(&edited)
		// A retry finds another revision too, and changes nothing.
		if stale = cmp.Or(how.Revision, was) != was && revisionOf(&edited) != was; !stale {
			*t = edited
		}
		r.Tenant = id
		r.Plans, r.Contracts = termsOf(t)
	})
	switch {
	case err != nil:
		return r, err
	case r.Tenant == "":
		return r, huma.Error404NotFound(noSuchTenant + " in the configuration")
	case stale:
		return r, huma.Error409Conflict("the tenant's plan or contract has been changed since it was read, so nothing was changed; look at it again")
	}
	r.Snapshot, r.Already, r.Notices = snapshotName(result.Snapshot), len(result.Changes) == 0, result.Notices
	if how.DryRun && r.Already {
		r.Effect = &billing.Effect{Tenant: id, Figures: []billing.Figure{}, Repeated: true}
	} else if how.DryRun {
		r.Effect, err = h.ledger.EffectOfTerms(ctx, result.Changes[0].New())
	}
	return r, err
}
