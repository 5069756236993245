package api

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// MaxObjectBytes bounds the body of one object.
const MaxObjectBytes = 1 << 20

const (
	applicationPath = "/tenants/{id}/applications/{application}"
	credentialPath  = applicationPath + "/credentials/{credential}"
)

// kind is the routes of one kind of object, all of which work alike.
type kind struct {
	rules.Kind
	path             string // of one object
	readers, writers []tokens.Role
}

var ruleKind = kind{rules.KindRule, "/rules/{id}", []tokens.Role{tokens.RoleOwner}, []tokens.Role{tokens.RoleOwner}}

func mountObjects(r *router, b *Backend) {
	owner, finance := []tokens.Role{tokens.RoleOwner}, []tokens.Role{tokens.RoleFinance}
	mountKind[RuleView](r, b, ruleKind)
	mountKind[ServiceView](r, b, kind{rules.KindService, "/services/{id}", owner, owner})
	mountKind[PlanView](r, b, kind{rules.KindPlan, "/plans/{id}", finance, nil})
	mountKind[TenantView](r, b, kind{rules.KindTenant, "/tenants/{id}", finance, nil})
	mountKind[ApplicationView](r, b, kind{rules.KindApplication, applicationPath, nil, nil})
	mountKind[CredentialView](r, b, kind{rules.KindCredential, credentialPath, nil, nil})
	mountKind[SettingsView](r, b, kind{rules.KindSettings, "/settings", nil, nil})
}

type getRequest struct{ ObjectID }

type listRequest struct {
	ObjectID
	Paging
}

type versionsRequest struct {
	ObjectID
	Limit int   `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After int64 `query:"after" minimum:"0" doc:"The next of the page before."`
}

// WriteParams is the parameters of every change to one object.
type WriteParams struct {
	ObjectID
	Preconditions
	ForceParams
	DryRun  bool   `query:"dry_run" doc:"Check the change and answer as if it were made, but store nothing."`
	Confirm string `query:"confirm" maxLength:"64" doc:"With this, a looser rule may disable tighter ones only if it is the confirmation that a dry run gave. none allows none."`
}

// Resolve is called by huma before the handler.
func (w *WriteParams) Resolve(ctx huma.Context) []error {
	return append(w.ObjectID.Resolve(ctx), checkDryRun(ctx)...)
}

type putRequest struct {
	WriteParams
	// The body is read as JSON whatever its Content-Type, and the store validates it.
	RawBody []byte
}

type rollBackRequest struct {
	WriteParams
	To int64 `query:"to" required:"true" minimum:"1" doc:"The version to go back to."`
}

type tagged[T any] struct {
	ETag string `header:"ETag"`
	Body T
}

type written struct {
	Status int
	ETag   string `header:"ETag"`
	Body   Receipt
}

// objects serves one kind, whose view is V.
type objects[V any, P view[V]] struct {
	configuration
	kind
	// These are used for tenants alone.
	provisioning provisioning
	ledger       *billing.Ledger
}

func mountKind[V any, P view[V]](r *router, b *Backend, k kind) {
	o, noun := objects[V, P]{configOf(b), k, provisioningOf(b), b.Ledger}, string(k.Kind)
	if k.Kind != rules.KindRule { // mountRules reads and lists those, with their effects
		register(r, objectOperation("GET "+k.path, "Read "+noun, k.readers...), o.get)
	}
	handle(r, objectOperation("GET "+k.path+"/versions", "List "+noun+" versions, newest first", k.readers...), o.versions)
	mountWrite(r, o, "PUT "+k.path, "Create or replace "+noun, o.put)
	mountWrite(r, o, "POST "+k.path+"/rollback", "Roll back "+noun, o.rollBack)
	if k.Kind == rules.KindSettings {
		return
	}
	mountWrite(r, o, "DELETE "+k.path, "Delete "+noun, o.delete)
	list := objectOperation("GET "+k.path[:strings.LastIndexByte(k.path, '/')], "List "+noun+"s", k.readers...)
	switch k.Kind {
	case rules.KindRule:
	case rules.KindTenant:
		handle(r, list, o.listTenants)
	default:
		handle(r, list, o.list)
	}
}

// mountWrite serves a conditional change, and answers a stale one with the object as it is.
func mountWrite[In, V any, P view[V]](r *router, o objects[V, P], pattern, summary string, write func(context.Context, *In) (*written, error)) {
	writers := o.writers
	if o.Kind == rules.KindTenant && strings.HasPrefix(pattern, http.MethodPut) {
		writers = append(slices.Clip(writers), tokens.RoleProvisioner)
	}
	op := objectOperation(pattern, summary, writers...)
	op.MaxBodyBytes = MaxObjectBytes
	register(r, op, func(ctx context.Context, in *In) (*written, error) {
		out, err := write(ctx, in)
		if stale, ok := errors.AsType[*store.StaleError](err); ok {
			err = o.stale(ctx, stale)
		}
		return out, err
	})
	describeWrite[V](r.api.OpenAPI(), op)
}

// id returns the id that the path names. The settings' path has none, since there is only one such object.
func (o objects[V, P]) id(object ObjectID) string {
	if o.Kind == rules.KindSettings {
		return rules.SettingsID
	}
	return object.id
}

func (o objects[V, P]) view(stored store.Stored, state State) (v V, err error) {
	err = json.Unmarshal(stored.Body, &v)
	*P(&v).state() = state
	return v, err
}

func (o objects[V, P]) current(ctx context.Context, stored store.Stored) (v V, err error) {
	states, err := o.states(ctx, stored)
	if err != nil {
		return v, err
	}
	return o.view(stored, states[0])
}

func (o objects[V, P]) get(ctx context.Context, in *getRequest) (*tagged[V], error) {
	stored, err := o.read(ctx, o.Kind, o.id(in.ObjectID))
	if err != nil {
		return nil, err
	}
	v, err := o.current(ctx, stored)
	return &tagged[V]{ETag(stored.Version), v}, err
}

func (o objects[V, P]) list(ctx context.Context, in *listRequest) (page Page[V], err error) {
	parentKind, parent := rules.KindApplication, in.id
	switch o.Kind {
	case rules.KindApplication:
		parentKind, parent = rules.KindTenant, rules.ChildID(in.id)
	case rules.KindCredential:
	default:
		return o.page(ctx, in.Paging, callerOf(ctx).services)
	}
	// A parent that does not exist is a 404, or a misspelt name would give an empty list.
	if _, err := o.Rules.Get(ctx, parentKind, in.id); err != nil {
		return page, err
	}
	return o.page(ctx, in.Paging, []string{parent})
}

func (o objects[V, P]) page(ctx context.Context, p Paging, parents []string) (Page[V], error) {
	found, next, err := o.Rules.List(ctx, store.ListQuery{Kind: o.Kind, Parents: parents, After: p.After, Limit: p.Limit})
	page := Page[V]{Items: make([]V, len(found)), Next: next}
	if err != nil {
		return page, err
	}
	states, err := o.states(ctx, found...)
	for i := 0; i < len(found) && err == nil; i++ {
		page.Items[i], err = o.view(found[i], states[i])
	}
	return page, err
}

func (o objects[V, P]) versions(ctx context.Context, in *versionsRequest) (page VersionPage[V], err error) {
	found, next, err := o.Rules.Versions(ctx, store.VersionsQuery{
		Kind: o.Kind, ID: o.id(in.ObjectID), Parents: callerOf(ctx).services, Before: uint64(in.After), Limit: in.Limit,
	})
	page.Versions = make([]Version[V], len(found))
	page.Next = cursor(next)
	for i, stored := range found {
		page.Versions[i] = Version[V]{Version: stored.Version, Snapshot: snapshotName(stored.Snapshot), Time: stored.Time, Actor: stored.Actor, Reason: stored.Reason}
		if stored.Body != nil {
			body, err := o.view(stored, State{})
			if err != nil {
				return page, err
			}
			page.Versions[i].Body = &body
		}
	}
	return page, err
}

func (o objects[V, P]) put(ctx context.Context, in *putRequest) (*written, error) {
	return o.write(ctx, &in.WriteParams, func(id string, opts store.Options) (store.Result, error) {
		body, err := storedForm[V, P](in.RawBody)
		if err != nil {
			return store.Result{}, err
		}
		put := o.Rules.Put
		if callerOf(ctx).role == tokens.RoleProvisioner {
			put = o.provisioning.put
		}
		return put(ctx, rules.Object{Kind: o.Kind, ID: id, Body: body}, opts)
	})
}

func (o objects[V, P]) rollBack(ctx context.Context, in *rollBackRequest) (*written, error) {
	return o.write(ctx, &in.WriteParams, func(id string, opts store.Options) (store.Result, error) {
		return o.Rules.RollBack(ctx, o.Kind, id, uint64(in.To), opts)
	})
}

func (o objects[V, P]) delete(ctx context.Context, in *WriteParams) (*written, error) {
	return o.write(ctx, in, func(id string, opts store.Options) (store.Result, error) {
		if o.Kind == rules.KindTenant {
			if err := o.ledger.Balances.CheckNoneLeft(ctx, id); err != nil {
				return store.Result{}, err
			}
		}
		return o.Rules.Delete(ctx, o.Kind, id, opts)
	})
}

func (o objects[V, P]) write(ctx context.Context, in *WriteParams, do func(id string, opts store.Options) (store.Result, error)) (*written, error) {
	opts, err := o.forcibleOptions(ctx, in.ForceParams)
	if err != nil {
		return nil, err
	}
	if opts.If, err = in.condition(); err != nil {
		return nil, err
	}
	opts.DryRun, opts.Confirm = in.DryRun, in.Confirm
	result, err := do(o.id(in.ObjectID), opts)
	if err != nil {
		return nil, typedRuleRefusal(err)
	}
	var out *written
	if len(result.Changes) > 0 {
		out = outcome(result)
	} else if out, err = o.unchanged(ctx, o.id(in.ObjectID)); err != nil {
		return nil, err
	}
	receipt := &out.Body
	if receipt.Notices, receipt.Disables = result.Notices, result.Disabled; len(result.Disabled) > 0 {
		receipt.Confirmation = store.Confirmation(result.Disabled)
	}
	if in.DryRun {
		out.Status, out.ETag, receipt.DryRun, receipt.Snapshot, receipt.Propagation = http.StatusOK, "", true, "", ""
	} else if receipt.Mode == rules.Enforce {
		receipt.Notices = append(receipt.Notices, o.causesAfter(ctx, receipt.RuleID)...)
	}
	return out, nil
}

// unchanged is the answer to a write that had nothing to do.
func (o objects[V, P]) unchanged(ctx context.Context, id string) (*written, error) {
	stored, err := o.read(ctx, o.Kind, id)
	if err != nil {
		return nil, err
	}
	states, err := o.states(ctx, stored)
	return &written{http.StatusOK, ETag(stored.Version), receipt(stored, states[0])}, err
}

// outcome is the answer to a write, from its last change. That was just committed, so no node has it yet.
func outcome(result store.Result) *written {
	c := result.Changes[len(result.Changes)-1]
	stored := store.Stored{Object: rules.Object{Kind: c.Kind, ID: c.ID, Body: c.After}, Version: c.Version, Snapshot: result.Snapshot}
	out := &written{http.StatusOK, ETag(c.Version), receipt(stored, stateOf(stored, Pending, result.Stage))}
	if c.Before == nil {
		out.Status = http.StatusCreated
	} else if c.After == nil {
		out.ETag = ""
	}
	return out
}

func receipt(stored store.Stored, state State) Receipt {
	var rule rules.Rule
	if stored.Kind == rules.KindRule {
		_ = json.Unmarshal(stored.Body, &rule) // a deleted rule has no body, and no mode
	}
	return Receipt{State: state, Mode: rule.Mode}
}

func (o objects[V, P]) stale(ctx context.Context, cause *store.StaleError) error {
	const status = http.StatusPreconditionFailed
	answer := &Stale[V]{ErrorModel: huma.ErrorModel{Status: status, Title: http.StatusText(status), Detail: "nothing was changed: " + cause.Error()}}
	if cause.Current.Body != nil {
		v, err := o.current(ctx, cause.Current)
		if err != nil {
			return err
		}
		answer.Current, answer.etag = &v, ETag(cause.Current.Version)
	}
	return answer
}
