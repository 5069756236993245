package api

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// MaxObjectBytes bounds the body of one object.
const MaxObjectBytes = 1 << 20

const (
	applicationPath = "/v1/tenants/{id}/applications/{application}"
	credentialPath  = applicationPath + "/credentials/{credential}"
)

// kind is the routes of one kind of object, all of which work alike.
type kind struct {
	rules.Kind
	path             string // of one object
	readers, writers []Role
}

var ruleKind = kind{rules.KindRule, "/v1/rules/{id}", []Role{Owner}, []Role{Owner}}

func (r *router) mountObjects() {
	owner, finance := []Role{Owner}, []Role{Finance}
	mountKind[RuleView](r, ruleKind)
	mountKind[ServiceView](r, kind{rules.KindService, "/v1/services/{id}", owner, owner})
	mountKind[PlanView](r, kind{rules.KindPlan, "/v1/plans/{id}", finance, nil})
	mountKind[TenantView](r, kind{rules.KindTenant, "/v1/tenants/{id}", finance, nil})
	mountKind[ApplicationView](r, kind{rules.KindApplication, applicationPath, nil, nil})
	mountKind[CredentialView](r, kind{rules.KindCredential, credentialPath, nil, nil})
	mountKind[SettingsView](r, kind{rules.KindSettings, "/v1/settings", nil, nil})
}

// Address is the id of the object that a path names. In a list's path, that is the items' parent.
type Address struct{ id string }

// Resolve is called by huma before the handler.
func (a *Address) Resolve(ctx huma.Context) []error {
	switch id, application, credential := ctx.Param("id"), ctx.Param("application"), ctx.Param("credential"); {
	case credential != "":
		a.id = rules.ChildID(id, application, credential)
	case application != "":
		a.id = rules.ChildID(id, application)
	default:
		a.id = id
	}
	return nil
}

// Paging asks for a page of a list.
type Paging struct {
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After string `query:"after" maxLength:"4096" doc:"The next of the page before."`
}

type getRequest struct{ Address }

type listRequest struct {
	Address
	Paging
}

type serviceListRequest struct {
	Paging
	Service string `query:"service" maxLength:"256" doc:"Only the rules whose scope names this service."`
}

type versionsRequest struct {
	Address
	Limit int   `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After int64 `query:"after" minimum:"0" doc:"The next of the page before."`
}

// Write is what every change to one object has.
type Write struct {
	Address
	Conditional
	Forcible
}

type putRequest struct {
	Write
	// The body is JSON whatever the request calls it, and the store validates it.
	RawBody []byte
}

type rollBackRequest struct {
	Write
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
	*router
	kind
}

func mountKind[V any, P view[V]](r *router, k kind) {
	o, noun := objects[V, P]{r, k}, string(k.Kind)
	register(r, addressed("GET "+k.path, "Read "+noun, k.readers...), o.get)
	handle(r, addressed("GET "+k.path+"/versions", "List "+noun+" versions, newest first", k.readers...), o.versions)
	mountWrite(o, "PUT "+k.path, "Create or replace "+noun, o.put)
	mountWrite(o, "POST "+k.path+"/rollback", "Roll back "+noun, o.rollBack)
	if k.Kind == rules.KindSettings {
		return
	}
	mountWrite(o, "DELETE "+k.path, "Delete "+noun, o.delete)
	list := addressed("GET "+k.path[:strings.LastIndexByte(k.path, '/')], "List "+noun+"s", k.readers...)
	if k.Kind == rules.KindRule {
		handle(r, list, o.listByService)
	} else {
		handle(r, list, o.list)
	}
}

// mountWrite serves a conditional change, and answers a stale one with the object as it is.
func mountWrite[In, V any, P view[V]](o objects[V, P], pattern, summary string, write func(context.Context, *In) (*written, error)) {
	op := addressed(pattern, summary, o.writers...)
	op.MaxBodyBytes = MaxObjectBytes
	register(o.router, op, func(ctx context.Context, in *In) (*written, error) {
		out, err := write(ctx, in)
		if stale, ok := errors.AsType[*store.StaleError](err); ok {
			err = o.stale(ctx, stale)
		}
		return out, err
	})
	describeWrite[V](o.api.OpenAPI(), op)
}

// id supplies the one id that no path has.
func (o objects[V, P]) id(a Address) string {
	if o.Kind == rules.KindSettings {
		return rules.SettingsID
	}
	return a.id
}

func (r *router) propagation(ctx context.Context, o store.Stored) (Propagation, error) {
	if done, err := r.Nodes.PropagatedTo(ctx, o.Service(), o.Snapshot, r.Now()); err != nil || !done {
		return Pending, err
	}
	return Complete, nil
}

// states says how far each of some versions has got.
func (r *router) states(ctx context.Context, versions ...store.Stored) ([]State, error) {
	var ruleVersions []rollouts.Version
	for _, o := range versions {
		if o.Kind == rules.KindRule {
			ruleVersions = append(ruleVersions, rollouts.Version{Rule: o.ID, Snapshot: o.Snapshot})
		}
	}
	stages, err := r.Rollouts.Stages(ctx, ruleVersions)
	states := make([]State, len(versions))
	// A snapshot that has reached a service's nodes answers for all before it.
	reached := map[string]uint64{}
	for i := 0; i < len(versions) && err == nil; i++ {
		awaited, propagation := versions[i], Complete
		stage := stages[rollouts.Version{Rule: awaited.ID, Snapshot: awaited.Snapshot}]
		if stage != nil {
			awaited.Snapshot = stage.Everywhere()
		}
		if service := awaited.Service(); awaited.Snapshot == 0 {
			propagation = Pending
		} else if awaited.Snapshot > reached[service] {
			propagation, err = r.propagation(ctx, awaited)
			if propagation == Complete {
				reached[service] = awaited.Snapshot
			}
		}
		states[i] = stateOf(versions[i], propagation, stage)
	}
	return states, err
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

// read returns an object that the caller may see.
func (r *router) read(ctx context.Context, kind rules.Kind, id string) (store.Stored, error) {
	stored, err := r.Rules.Get(ctx, kind, id)
	if err != nil {
		return stored, err
	}
	return stored, callerOf(ctx).mayTouch(stored.Service())
}

func (o objects[V, P]) get(ctx context.Context, in *getRequest) (*tagged[V], error) {
	stored, err := o.read(ctx, o.Kind, o.id(in.Address))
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
	// An empty list under a misspelt name would look like an answer.
	if _, err := o.Rules.Get(ctx, parentKind, in.id); err != nil {
		return page, err
	}
	return o.page(ctx, in.Paging, []string{parent})
}

func (o objects[V, P]) listByService(ctx context.Context, in *serviceListRequest) (page Page[V], err error) {
	services, err := callerOf(ctx).narrow(in.Service)
	if err != nil {
		return page, err
	}
	return o.page(ctx, in.Paging, services)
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
		Kind: o.Kind, ID: o.id(in.Address), Parents: callerOf(ctx).services, Before: uint64(in.After), Limit: in.Limit,
	})
	page.Versions = make([]Version[V], len(found))
	if next != 0 {
		page.Next = strconv.FormatUint(next, 10)
	}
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
	return o.write(ctx, &in.Write, func(id string, opts store.Options) (store.Result, error) {
		body, err := storedForm[V, P](in.RawBody)
		if err != nil {
			return store.Result{}, err
		}
		return o.Rules.Put(ctx, rules.Object{Kind: o.Kind, ID: id, Body: body}, opts)
	})
}

func (o objects[V, P]) rollBack(ctx context.Context, in *rollBackRequest) (*written, error) {
	return o.write(ctx, &in.Write, func(id string, opts store.Options) (store.Result, error) {
		return o.Rules.RollBack(ctx, o.Kind, id, uint64(in.To), opts)
	})
}

func (o objects[V, P]) delete(ctx context.Context, in *Write) (*written, error) {
	return o.write(ctx, in, func(id string, opts store.Options) (store.Result, error) {
		return o.Rules.Delete(ctx, o.Kind, id, opts)
	})
}

func (o objects[V, P]) write(ctx context.Context, in *Write, do func(id string, opts store.Options) (store.Result, error)) (*written, error) {
	opts, err := o.forcibleChange(ctx, in.Forcible)
	if err != nil {
		return nil, err
	}
	if opts.If, err = in.condition(); err != nil {
		return nil, err
	}
	result, err := do(o.id(in.Address), opts)
	if err != nil {
		return nil, err
	}
	if len(result.Changes) > 0 {
		return outcome(result), nil
	}
	stored, err := o.read(ctx, o.Kind, o.id(in.Address))
	if err != nil {
		return nil, err
	}
	states, err := o.states(ctx, stored)
	return &written{http.StatusOK, ETag(stored.Version), receipt(stored, states[0])}, err
}

// outcome answers for a result's last change. At its commit no node has it.
func outcome(result store.Result) *written {
	c := result.Changes[len(result.Changes)-1]
	stored := store.Stored{Object: rules.Object{Kind: c.Kind, ID: c.ID, Body: c.After}, Version: c.Version, Snapshot: result.Snapshot}
	out := &written{http.StatusOK, ETag(c.Version), receipt(stored, stateOf(stored, Pending, result.Stage))}
	out.Body.Notices = result.Notices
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
