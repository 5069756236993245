package api

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// KeyRequest asks for a new key.
type KeyRequest struct {
	Name    string       `json:"name,omitempty" maxLength:"256" doc:"The credential's name. One is made up if it is left out. A tenant's own key gets it after that of the credential whose limits it shares, as in web-1~~ci."`
	Expires rules.Expiry `json:"expires,omitzero" required:"false" doc:"When the key stops working: a date in the tenant's time zone, or an RFC 3339 time."`
	Shares  string       `json:"shares,omitempty" maxLength:"256" doc:"For a tenant's own new key: the key of the same application whose limits it shares. By default it is the first."`
}

func (r KeyRequest) in(tenant, application string) store.NewKey {
	return store.NewKey{Tenant: tenant, Application: application, Name: cmp.Or(r.Name, "key-"+strings.ToLower(rand.Text()[:10])), Expires: r.Expires}
}

// DefaultOverlap is how long a key works after it has been rotated, unless the request says.
const DefaultOverlap = rules.Duration(24 * time.Hour)

// RotateRequest asks for a new key in place of another.
type RotateRequest struct {
	KeyRequest
	Overlap *rules.Duration `json:"overlap,omitempty" doc:"How long the old key goes on working, such as 7d or 0s. The default is 24h."`
}

// RotatedKey is a new key, and when the old one stops working.
type RotatedKey struct {
	NewKey
	OldExpires time.Time `json:"old_expires"`
}

// NewKey is the only answer that holds a key.
type NewKey struct {
	Key string `json:"key"`
	State
	Notices []string `json:"notices,omitempty"`
}

// Revocation is the answer to the revocation of a key.
type Revocation struct {
	ID       string   `json:"id"`
	Snapshot string   `json:"snapshot" doc:"A snapshot that no longer has the key."`
	Already  bool     `json:"already" doc:"It had been revoked before."`
	Sharers  []string `json:"sharers,omitempty" doc:"The keys that shared its limits, and are revoked with it. A tenant's own revocation has none."`
}

type keyRequest struct {
	ReasonParam
	Tenant      string `path:"id" maxLength:"256"`
	Application string `path:"application" maxLength:"256"`
	Body        *KeyRequest
}

type rotateRequest struct {
	ReasonParam
	Tenant      string `path:"id" maxLength:"256"`
	Application string `path:"application" maxLength:"256"`
	Credential  string `path:"credential" maxLength:"256"`
	Body        *RotateRequest
}

// KeyList is a tenant's credentials, and what the caller may do with them.
type KeyList struct {
	Keys    []KeyView `json:"keys" doc:"A tenant is shown only its keys, and no networks."`
	More    bool      `json:"more,omitempty" doc:"There are over 1,000, and the rest are left out."`
	OwnKeys int       `json:"own_keys" doc:"How many working keys the plan lets the tenant have, if it may make its own."`
	Refusal string    `json:"refusal,omitempty" doc:"Why the caller may not change them."`
}

// KeyView is a credential.
type KeyView struct {
	ID          string     `json:"id"`
	Application string     `json:"application"`
	Name        string     `json:"name"`
	Shares      string     `json:"shares,omitempty" doc:"The credential whose limits it spends, if not its own."`
	Version     uint64     `json:"version"`
	CIDR        rules.CIDR `json:"cidr,omitzero" required:"false"`
	Expires     time.Time  `json:"expires,omitzero"`
	Expired     bool       `json:"expired,omitempty"`
}

// keyHandlers makes, rotates and revokes API keys: any for staff, and its own for a tenant whose plan allows that.
type keyHandlers struct {
	config  configuration
	tenants tenantDirectory
}

func mountKeys(r *router, b *Backend) {
	h := keyHandlers{configOf(b), tenantsOf(b)}
	handle(r, objectOperation("GET /tenants/{id}/keys", "List a tenant's credentials", tokens.RoleFinance, tokens.RoleTenant), h.list)
	register(r, creation("POST "+applicationPath+"/keys", "Make a credential with a new key, and show the key once", tokens.RoleProvisioner, tokens.RoleTenant), h.create)
	register(r, creation("POST "+credentialPath+"/rotate", "Make a new key, and have this one expire after an overlap", tokens.RoleTenant), h.rotate)
	// A revocation takes no precondition: the key must stop working, however the credential has changed.
	handle(r, objectOperation("POST "+credentialPath+"/revoke", "Revoke a credential's key for good", tokens.RoleTenant), h.revoke)
}

func (h keyHandlers) list(ctx context.Context, in *getRequest) (KeyList, error) {
	st, err := h.tenants.standing(ctx, in.id)
	if err != nil {
		return KeyList{}, err
	}
	list, isTenant := KeyList{Keys: []KeyView{}, OwnKeys: st.Terms.OwnKeys}, callerOf(ctx).role == tokens.RoleTenant
	if isTenant {
		_, err = h.ownKeys(ctx, false)
		if refusal, ok := errors.AsType[huma.StatusError](err); ok && refusal.GetStatus() == http.StatusForbidden {
			list.Refusal = refusal.Error()
		} else if err != nil {
			return list, err
		}
	} else if callerOf(ctx).role != tokens.RoleAdmin {
		list.Refusal = "only an admin can change a tenant's keys"
	}
	credentials, err := h.config.Rules.Credentials(ctx, in.id)
	list.More = len(credentials) >= store.MaxListedCredentials
	for _, c := range credentials {
		v := KeyView{
			ID: c.Stored.ID, Application: c.Application, Name: c.Name, Version: c.Stored.Version, CIDR: c.CIDR,
			Expires: c.Expires.In(st.Zone).UTC(), Expired: !c.Works(st.Zone, h.tenants.now()),
		}
		if shared := rules.CountedAs(c.Name); shared != c.Name {
			v.Shares = shared
		}
		if !isTenant || c.KeySHA256 != "" {
			list.Keys = append(list.Keys, v)
		}
	}
	return list, err
}

// ownKeys returns how many keys the calling tenant may have, or a 403 if it may not change them. making is false for a revocation.
func (h keyHandlers) ownKeys(ctx context.Context, making bool) (int, error) {
	who := callerOf(ctx)
	st, err := h.tenants.standing(ctx, who.tenant)
	if err != nil {
		return 0, err
	}
	configured, err := h.tenants.configured(ctx, who.tenant)
	switch {
	case err != nil:
		return 0, err
	case st.Terms.OwnKeys == 0 || len(configured.Plan) == 0:
		return 0, huma.Error403Forbidden("this account's keys are managed by its provider, so ask there for a change")
	case !who.changesKeys:
		return 0, huma.Error403Forbidden("the link that you signed in with can show keys, and cannot change them")
	case making && (st.Suspended || !st.Active):
		return 0, huma.Error403Forbidden("an account that is suspended, or is not served today, cannot make keys")
	}
	return st.Terms.OwnKeys, nil
}

func (h keyHandlers) options(ctx context.Context, why ReasonParam) store.Options {
	opts := h.config.options(ctx, why)
	if callerOf(ctx).role == tokens.RoleTenant {
		opts.Actor = store.TenantActor + opts.Actor
	}
	return opts
}

func (h keyHandlers) makeOwn(ctx context.Context, k store.OwnKey, why ReasonParam) (done store.Rotation, result store.Result, err error) {
	if k.Most, err = h.ownKeys(ctx, true); err != nil {
		return done, result, err
	}
	done, result, err = h.config.Rules.MakeOwnKey(ctx, k, h.options(ctx, why))
	result.Notices = nil // they are about the seller's configuration
	return done, result, err
}

func (h keyHandlers) create(ctx context.Context, in *keyRequest) (_ *secret[NewKey], err error) {
	request := cmp.Or(in.Body, &KeyRequest{})
	var done store.Rotation
	var result store.Result
	switch k := request.in(in.Tenant, in.Application); {
	case callerOf(ctx).role == tokens.RoleTenant:
		if k.Application == rules.DefaultName && request.Shares == "" { // it is what a client sends that was given none
			k.Application = ""
		}
		done, result, err = h.makeOwn(ctx, store.OwnKey{NewKey: k, Shares: request.Shares}, in.ReasonParam)
	case request.Shares != "":
		k.Name = rules.CountedAs(request.Shares) + rules.SharesMark + k.Name
		fallthrough
	default:
		done.Key, result, err = h.config.Rules.CreateKey(ctx, k, h.options(ctx, in.ReasonParam))
	}
	if err != nil {
		return nil, keyError(err)
	}
	return &secret[NewKey]{"no-store", NewKey{done.Key, outcome(result).Body.State, result.Notices}}, nil
}

func (h keyHandlers) rotate(ctx context.Context, in *rotateRequest) (_ *secret[RotatedKey], err error) {
	request := cmp.Or(in.Body, &RotateRequest{})
	k, overlap := request.in(in.Tenant, in.Application), time.Duration(*cmp.Or(request.Overlap, new(DefaultOverlap)))
	var done store.Rotation
	var result store.Result
	switch {
	case request.Shares != "":
		err = huma.Error422UnprocessableEntity("a rotation takes no shares, since the new key follows the old one")
	case callerOf(ctx).role == tokens.RoleTenant:
		done, result, err = h.makeOwn(ctx, store.OwnKey{NewKey: k, Shares: in.Credential, Replaces: true, Overlap: overlap}, in.ReasonParam)
	default:
		if shared := rules.CountedAs(in.Credential); shared != in.Credential && rules.CountedAs(k.Name) == k.Name {
			k.Name = shared + rules.SharesMark + k.Name
		}
		done, result, err = h.config.Rules.RotateKey(ctx, in.Credential, k, overlap, h.options(ctx, in.ReasonParam))
	}
	if err != nil {
		return nil, keyError(err)
	}
	return &secret[RotatedKey]{"no-store", RotatedKey{NewKey{done.Key, outcome(result).Body.State, result.Notices}, done.OldExpires}}, nil
}

func (h keyHandlers) revoke(ctx context.Context, in *revokeRequest) (Revocation, error) {
	isTenant := callerOf(ctx).role == tokens.RoleTenant
	if isTenant {
		if _, err := h.ownKeys(ctx, false); err != nil {
			return Revocation{}, err
		}
	}
	result, err := h.config.Rules.RevokeKey(ctx, in.id, h.options(ctx, in.ReasonParam))
	if isTenant && (is[sqlrows.InvalidError](err) || errors.Is(err, sqlrows.ErrNotFound)) { // the cause may name a network, or another tenant's credential
		err = huma.Error404NotFound("there is no such key")
	}
	done := Revocation{ID: in.id, Snapshot: snapshotName(result.Snapshot), Already: true}
	for _, c := range result.Changes {
		if c.ID == in.id {
			done.Already = false
		} else {
			done.Sharers = append(done.Sharers, c.ID)
		}
	}
	return done, err
}

func keyError(err error) error {
	switch {
	case is[*store.StaleError](err):
		return huma.Error409Conflict(err.Error() + "; choose another name")
	case errors.Is(err, store.ErrTooManyKeys):
		return huma.Error409Conflict(err.Error())
	}
	return err
}
