package api

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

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

type tokenRequest struct {
	ReasonParam
	Body tokens.Grant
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

// secretHandlers makes and revokes API tokens.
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
