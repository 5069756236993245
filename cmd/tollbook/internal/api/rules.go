package api

import (
	"context"
	"errors"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// The types of the problems that refuse a change to a rule, and that a client can offer a way round.
const (
	ProblemTightens    = "urn:tollbook:tightens"
	ProblemUnconfirmed = "urn:tollbook:unconfirmed"
)

// typedRuleRefusal gives those refusals their types, and returns any other error as it is.
func typedRuleRefusal(err error) error {
	problemType, status := ProblemTightens, http.StatusUnprocessableEntity
	if is[*store.UnconfirmedError](err) {
		problemType, status = ProblemUnconfirmed, http.StatusConflict
	} else if !is[store.TighteningError](err) {
		return err
	}
	return &huma.ErrorModel{Type: problemType, Title: http.StatusText(status), Status: status, Detail: err.Error()}
}

type ruleRequest struct {
	ObjectID
	Deleted bool `query:"deleted" doc:"Answer for a deleted rule too, with the last body that it had."`
}

type ruleListRequest struct {
	Paging
	Service string `query:"service" maxLength:"256" doc:"Only the rules whose scope names this service."`
	Search  string `query:"search" maxLength:"256" doc:"Only those with this in their id, in any case."`
	Deleted bool   `query:"deleted" doc:"The deleted rules instead, each with the last body that it had."`
}

// ruleHandlers serves what rules have beyond the routes of every kind.
type ruleHandlers struct {
	objects[RuleView, *RuleView]
	warehouse *books.Warehouse
}

func mountRules(r *router, b *Backend) {
	h := ruleHandlers{objects[RuleView, *RuleView]{configuration: configOf(b), kind: ruleKind}, b.Warehouse}
	register(r, objectOperation("GET /rules/{id}", "Read rule", tokens.RoleOwner), h.getRule)
	handle(r, objectOperation("GET /rules", "List rules", tokens.RoleOwner), h.listRules)
	mountWrite(r, h.objects, "POST /rules/{id}/promote", "Enforce a shadow rule", func(ctx context.Context, in *WriteParams) (*written, error) {
		return h.write(ctx, in, func(id string, opts store.Options) (store.Result, error) {
			return b.Rules.Promote(ctx, id, opts)
		})
	})
	handle(r, objectOperation("GET /rules/{id}/impact", "Show whom a shadow rule would have throttled", tokens.RoleOwner), h.impact)
	handle(r, objectOperation("GET /rules/{id}/refusals", "Show whom a rule has refused", tokens.RoleOwner), h.refusals)
}

func (h ruleHandlers) getRule(ctx context.Context, in *ruleRequest) (*tagged[RuleView], error) {
	stored, deleted, err := h.readRule(ctx, in.id, in.Deleted)
	if err != nil {
		return nil, err
	}
	views, err := h.ruleViews(ctx, deleted, stored)
	if err != nil {
		return nil, err
	}
	return &tagged[RuleView]{ETag(stored.Version), views[0]}, nil
}

func (h ruleHandlers) readRule(ctx context.Context, id string, evenDeleted bool) (stored store.Stored, deleted bool, err error) {
	if stored, err = h.read(ctx, rules.KindRule, id); !evenDeleted || !errors.Is(err, sqlrows.ErrNotFound) {
		return stored, false, err
	}
	if stored, err = h.Rules.DeletedRule(ctx, id); err != nil {
		return stored, false, err
	}
	return stored, true, callerOf(ctx).checkService(stored.Service())
}

func (h ruleHandlers) listRules(ctx context.Context, in *ruleListRequest) (page Page[RuleView], err error) {
	q := store.RuleQuery{Search: in.Search, Deleted: in.Deleted, After: in.After, Limit: in.Limit}
	if q.Services, err = callerOf(ctx).servicesToRead(in.Service); err != nil {
		return page, err
	}
	found, next, err := h.Rules.ListRules(ctx, q)
	if err != nil {
		return page, err
	}
	page.Items, err = h.ruleViews(ctx, in.Deleted, found...)
	page.Next = next
	return page, err
}

// ruleViews returns the latest versions of some rules, each with its state and its effect.
func (c configuration) ruleViews(ctx context.Context, deleted bool, found ...store.Stored) ([]RuleView, error) {
	states, err := c.states(ctx, found...)
	if err != nil {
		return nil, err
	}
	now, err := c.circumstances(ctx)
	views := make([]RuleView, len(found))
	for i := 0; i < len(found) && err == nil; i++ {
		v := &views[i]
		v.State = states[i]
		if v.Rule, err = rules.Decode[rules.Rule](found[i].Object); err == nil {
			v.Effect, err = now.effectOf(ctx, found[i], *v, deleted)
		}
	}
	return views, err
}

// causesAfter returns what keeps a rule that has just been written as enforced from refusing all that it says.
func (c configuration) causesAfter(ctx context.Context, id string) []string {
	// The write is done, so a failure here must not be reported as its own.
	if stored, err := c.Rules.Get(ctx, rules.KindRule, id); err == nil {
		if views, err := c.ruleViews(ctx, false, stored); err == nil {
			return views[0].Effect.Causes
		}
	}
	return nil
}
