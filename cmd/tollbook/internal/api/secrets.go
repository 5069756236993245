package api

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const maxSecretRequestBytes = 64 << 10

// NewToken is the only answer that holds a token's secret.
type NewToken struct {
	Secret string `json:"token"`
	tokens.Token
	Notices []string `json:"notices,omitempty"`
}

// KeyRequest asks for a new key.
type KeyRequest struct {
	Name    string       `json:"name,omitempty" maxLength:"256" doc:"The credential's name. One is made up if it is left out."`
	Expires rules.Expiry `json:"expires,omitzero" required:"false" doc:"When the key stops working: a date in the tenant's time zone, or an RFC 3339 time."`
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
	ID       string `json:"id"`
	Snapshot string `json:"snapshot" doc:"A snapshot that no longer has the key."`
	Already  bool   `json:"already" doc:"It had been revoked before."`
}

type tokenRequest struct {
	ReasonParam
	Body tokens.Grant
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

type revokeRequest struct {
	ObjectID
	ReasonParam
}

type secret[T any] struct {
	CacheControl string `header:"Cache-Control"`
	Body         T
}

func creation(pattern, summary string, roles ...tokens.Role) huma.Operation {
	op := operation(pattern, summary, roles...)
	op.DefaultStatus, op.MaxBodyBytes = http.StatusCreated, maxSecretRequestBytes
	return op
}

// secretHandlers makes and revokes API tokens and tenants' keys.
type secretHandlers struct {
	config configuration
}

func mountSecrets(r *router, b *Backend) {
	h := secretHandlers{configOf(b)}
	register(r, creation("POST /tokens", "Make a token, and show it once"), h.createToken)
	handle(r, operation("GET /tokens", "List tokens"), func(ctx context.Context, in *Paging) (page Page[tokens.Token], err error) {
		page.Items, page.Next, err = h.config.Tokens.List(ctx, in.After, in.Limit)
		return page, err
	})
	handle(r, objectOperation("POST /tokens/{id}/revoke", "Revoke a token"), func(ctx context.Context, in *revokeRequest) (tokens.Token, error) {
		return h.config.Tokens.Revoke(ctx, in.id, h.config.options(ctx, in.ReasonParam).Author())
	})
	register(r, creation("POST "+applicationPath+"/keys", "Make a credential with a new key, and show the key once", tokens.RoleProvisioner), h.createKey)
	register(r, creation("POST "+credentialPath+"/rotate", "Make a new key, and have this one expire after an overlap"), h.rotateKey)
	// A revocation takes no precondition: the key must stop working, however the credential has changed.
	handle(r, objectOperation("POST "+credentialPath+"/revoke", "Revoke a credential's key for good"), func(ctx context.Context, in *revokeRequest) (Revocation, error) {
		result, err := h.config.Rules.RevokeKey(ctx, in.id, h.config.options(ctx, in.ReasonParam))
		return Revocation{in.id, snapshotName(result.Snapshot), len(result.Changes) == 0}, err
	})
}

func (h secretHandlers) createToken(ctx context.Context, in *tokenRequest) (*secret[NewToken], error) {
	snapshot, err := h.config.Rules.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	var out NewToken
	if out.Token, out.Secret, err = h.config.Tokens.Create(ctx, in.Body, h.config.options(ctx, in.ReasonParam).Author()); err != nil {
		return nil, err
	}
	// A token may be made before its services or its tenant, so an unknown name is only a notice.
	services := snapshot.Services()
	for _, name := range out.Services {
		if _, known := services[name]; !known {
			out.Notices = append(out.Notices, fmt.Sprintf("there is no service %q yet", name))
		}
	}
	if out.Tenant != "" && snapshot.Standing(rules.NamedPrincipal(out.Tenant, "", ""), h.config.now().UnixMicro()).Terms == nil {
		out.Notices = append(out.Notices, fmt.Sprintf("there is no tenant %q yet", out.Tenant))
	}
	if out.Role == tokens.RoleProvisioner && len(out.Plans) == 0 {
		out.Notices = append(out.Notices, "it may put a new tenant on any plan; to keep it to some, make one that names them")
	}
	for _, plan := range out.Plans {
		if _, err := h.config.Rules.Get(ctx, rules.KindPlan, plan); errors.Is(err, sqlrows.ErrNotFound) {
			out.Notices = append(out.Notices, fmt.Sprintf("there is no plan %q yet", plan))
		}
	}
	return &secret[NewToken]{"no-store", out}, nil
}

func (h secretHandlers) createKey(ctx context.Context, in *keyRequest) (*secret[NewKey], error) {
	key, result, err := h.config.Rules.CreateKey(ctx, cmp.Or(in.Body, &KeyRequest{}).in(in.Tenant, in.Application), h.config.options(ctx, in.ReasonParam))
	if err != nil {
		return nil, keyError(err)
	}
	return &secret[NewKey]{"no-store", NewKey{key, outcome(result).Body.State, result.Notices}}, nil
}

func (h secretHandlers) rotateKey(ctx context.Context, in *rotateRequest) (*secret[RotatedKey], error) {
	request := cmp.Or(in.Body, &RotateRequest{})
	overlap := time.Duration(*cmp.Or(request.Overlap, new(DefaultOverlap)))
	done, result, err := h.config.Rules.RotateKey(ctx, in.Credential, request.in(in.Tenant, in.Application), overlap, h.config.options(ctx, in.ReasonParam))
	if err != nil {
		return nil, keyError(err)
	}
	return &secret[RotatedKey]{"no-store", RotatedKey{NewKey{done.Key, outcome(result).Body.State, result.Notices}, done.OldExpires}}, nil
}

func keyError(err error) error {
	if is[*store.StaleError](err) {
		return huma.Error409Conflict(err.Error() + "; choose another name")
	}
	return err
}
