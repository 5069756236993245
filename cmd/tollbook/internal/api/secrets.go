package api

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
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
	Name string `json:"name,omitempty" maxLength:"256" doc:"The credential's name. One is made up if it is left out."`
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
	Because
	Body tokens.Grant
}

type keyRequest struct {
	Because
	Tenant      string `path:"id" maxLength:"256"`
	Application string `path:"application" maxLength:"256"`
	Body        *KeyRequest
}

type revokeRequest struct {
	Address
	Because
}

type secret[T any] struct {
	CacheControl string `header:"Cache-Control"`
	Body         T
}

func creation(pattern, summary string) huma.Operation {
	op := operation(pattern, summary)
	op.DefaultStatus, op.MaxBodyBytes = http.StatusCreated, maxSecretRequestBytes
	return op
}

func (r *router) mountSecrets() {
	register(r, creation("POST /v1/tokens", "Make a token, and show it once"), r.createToken)
	handle(r, operation("GET /v1/tokens", "List tokens"), func(ctx context.Context, in *Paging) (page Page[tokens.Token], err error) {
		page.Items, page.Next, err = r.Tokens.List(ctx, in.After, in.Limit)
		return page, err
	})
	handle(r, addressed("POST /v1/tokens/{id}/revoke", "Revoke a token"), func(ctx context.Context, in *revokeRequest) (tokens.Token, error) {
		return r.Tokens.Revoke(ctx, in.id, r.change(ctx, in.Because).Author())
	})
	register(r, creation("POST "+applicationPath+"/keys", "Make a credential with a new key, and show the key once"), r.createKey)
	// A revocation takes no precondition: whatever the credential has become, it is to stop.
	handle(r, addressed("POST "+credentialPath+"/revoke", "Revoke a credential's key for good"), func(ctx context.Context, in *revokeRequest) (Revocation, error) {
		result, err := r.Rules.RevokeKey(ctx, in.id, r.change(ctx, in.Because))
		return Revocation{in.id, snapshotName(result.Snapshot), len(result.Changes) == 0}, err
	})
}

func (r *router) createToken(ctx context.Context, in *tokenRequest) (*secret[NewToken], error) {
	snapshot, err := r.Rules.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	var out NewToken
	if out.Token, out.Secret, err = r.Tokens.Create(ctx, in.Body, r.change(ctx, in.Because).Author()); err != nil {
		return nil, err
	}
	// A token may come before what it names, so a name that is unknown is only pointed out.
	services := snapshot.Services()
	for _, name := range out.Services {
		if _, known := services[name]; !known {
			out.Notices = append(out.Notices, fmt.Sprintf("there is no service %q yet", name))
		}
	}
	if out.Tenant != "" && snapshot.Standing(rules.NamedPrincipal(out.Tenant, "", ""), r.Now().UnixMicro()).Terms == nil {
		out.Notices = append(out.Notices, fmt.Sprintf("there is no tenant %q yet", out.Tenant))
	}
	return &secret[NewToken]{"no-store", out}, nil
}

func (r *router) createKey(ctx context.Context, in *keyRequest) (*secret[NewKey], error) {
	name := cmp.Or(cmp.Or(in.Body, &KeyRequest{}).Name, "key-"+strings.ToLower(rand.Text()[:10]))
	key, result, err := r.Rules.CreateKey(ctx, in.Tenant, in.Application, name, r.change(ctx, in.Because))
	if is[*store.StaleError](err) {
		return nil, huma.Error409Conflict(err.Error() + "; choose another name")
	} else if err != nil {
		return nil, err
	}
	return &secret[NewKey]{"no-store", NewKey{key, outcome(result).Body.State, result.Notices}}, nil
}
