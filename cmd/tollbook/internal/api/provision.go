package api

// Sign-ups, and what else a provisioner's token may do.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// firstKeyName names the credential that a sign-up makes.
const firstKeyName = "key-1"

// SignUpRequest asks for a new tenant with its first key.
type SignUpRequest struct {
	ID          string       `json:"id" maxLength:"256" doc:"The caller's own, and one for each sign-up. A retry with it makes nothing, and gets the same key."`
	Tenant      string       `json:"tenant" maxLength:"256" doc:"The new tenant's id."`
	Plan        string       `json:"plan" maxLength:"256"`
	Name        string       `json:"name,omitempty" maxLength:"256"`
	ExternalID  string       `json:"external_id,omitempty" maxLength:"256"`
	Timezone    string       `json:"timezone,omitempty" maxLength:"256"`
	Application string       `json:"application,omitempty" maxLength:"256" doc:"That of the key. It is default if left out."`
	Expires     rules.Expiry `json:"expires,omitzero" required:"false" doc:"When the key stops working: a date in the tenant's time zone, or an RFC 3339 time."`
}

// SignedUp is a new tenant, and its key.
type SignedUp struct {
	Tenant     string   `json:"tenant"`
	Credential string   `json:"credential" doc:"The id of the key's credential."`
	Key        string   `json:"key"`
	Snapshot   string   `json:"snapshot" doc:"A snapshot that has the key."`
	Already    bool     `json:"already" doc:"This was a retry."`
	Notices    []string `json:"notices,omitempty"`
}

type signUpRequest struct {
	ReasonParam
	Authorization string `header:"Authorization" hidden:"true"`
	Body          SignUpRequest
}

// provisioning makes tenants on the terms that a sign-up may choose.
type provisioning struct {
	config    configuration
	warehouse *books.Warehouse
}

func provisioningOf(b *Backend) provisioning { return provisioning{configOf(b), b.Warehouse} }

func mountSignUps(r *router, b *Backend) {
	register(r, creation("POST /signups", "Make a tenant with its first key, once for each id", tokens.RoleProvisioner), provisioningOf(b).signUp)
}

func (p provisioning) signUp(ctx context.Context, in *signUpRequest) (*secret[SignedUp], error) {
	req := in.Body
	up := store.SignUp{
		ID: req.ID, Secret: BearerToken(in.Authorization),
		Tenant: rules.Tenant{Plan: rules.PlanList{{Plan: req.Plan}}, Name: req.Name, ExternalID: req.ExternalID, Timezone: req.Timezone},
		Key:    store.NewKey{Tenant: req.Tenant, Application: cmp.Or(req.Application, rules.DefaultName), Name: firstKeyName, Expires: req.Expires},
	}
	if err := p.check(ctx, req.Tenant, up.Tenant); err != nil {
		return nil, err
	}
	key, result, err := p.config.Rules.SignUp(ctx, up, p.config.options(ctx, in.ReasonParam))
	return &secret[SignedUp]{"no-store", SignedUp{
		req.Tenant, rules.ChildID(req.Tenant, up.Key.Application, firstKeyName), key, snapshotName(result.Snapshot), len(result.Changes) == 0, result.Notices,
	}}, err
}

// put is a provisioner's PUT of a tenant. No answer shows a tenant that exists.
func (p provisioning) put(ctx context.Context, o rules.Object, opts store.Options) (store.Result, error) {
	if !opts.If.Absent {
		return store.Result{}, huma.Error403Forbidden("a provisioner only makes new tenants; send If-None-Match: *")
	}
	tenant, err := rules.Decode[rules.Tenant](o)
	if err == nil {
		err = p.check(ctx, o.ID, tenant)
	}
	if err != nil {
		return store.Result{}, err
	}
	result, err := p.config.Rules.Provision(ctx, o.ID, tenant, opts)
	if errors.Is(err, store.ErrTaken) {
		if _, lookup := p.config.Rules.Get(ctx, rules.KindTenant, o.ID); lookup == nil {
			err = huma.NewError(http.StatusPreconditionFailed, "nothing was changed: "+err.Error())
		}
	}
	return result, err
}

// check refuses the terms that a sign-up may not choose. It lists what is allowed, so that a field which tenants gain later is refused.
func (p provisioning) check(ctx context.Context, id string, tenant rules.Tenant) error {
	allowed := rules.Tenant{Name: tenant.Name, ExternalID: tenant.ExternalID, Timezone: tenant.Timezone}
	if len(tenant.Plan) > 0 {
		allowed.Plan = rules.PlanList{{Plan: tenant.Plan[0].Plan}}
	}
	if !reflect.DeepEqual(tenant, allowed) {
		return huma.Error403Forbidden("a provisioner may set only name, external_id, timezone and one plan with no date; other terms need an admin")
	}
	if plans := callerOf(ctx).plans; len(plans) > 0 && len(tenant.Plan) > 0 && !slices.Contains(plans, tenant.Plan[0].Plan) {
		return huma.Error403Forbidden(fmt.Sprintf("this token may give only the plans %q", plans))
	}
	return p.checkUnlisted(ctx, id, tenant.ExternalID)
}

// checkUnlisted refuses the name of a tenant that is not listed, and is served on identity.default_plan. Only the books know those.
func (p provisioning) checkUnlisted(ctx context.Context, id, externalID string) error {
	snapshot, err := p.config.Rules.Snapshot(ctx)
	if err != nil {
		return err
	}
	if identity := snapshot.Settings().Identity; identity == nil || identity.DefaultPlan == "" || !rules.IsName(id) {
		return nil
	}
	// For a listed tenant the store says whether this is a retry.
	if _, err := p.config.Rules.Get(ctx, rules.KindTenant, id); !errors.Is(err, sqlrows.ErrNotFound) {
		return err
	}
	for _, name := range slices.DeleteFunc([]string{id, externalID}, func(name string) bool { return name == "" }) {
		rows, err := p.warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: books.Filter{Range: books.AllTime(), Tenant: name}, By: []string{"tenant"}})
		if err != nil {
			return err
		} else if len(rows) > 0 {
			return fmt.Errorf("the name %.80q %w", name, store.ErrTaken)
		}
	}
	return nil
}
