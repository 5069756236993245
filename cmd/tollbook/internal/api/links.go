package api

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// LinkParams is how long a link is to last.
type LinkParams struct {
	Seconds int64 `query:"seconds" default:"300" minimum:"1" maximum:"86400" doc:"How long the link lasts."`

	origin string // the URL at which the caller reached this server
}

// Resolve is called by huma before the handler.
func (t *LinkParams) Resolve(ctx huma.Context) []error {
	t.origin = "http://" + ctx.Host()
	if ctx.TLS() != nil || ctx.Header("X-Forwarded-Proto") == "https" {
		t.origin = "https://" + ctx.Host()
	}
	return nil
}

type tenantLinkRequest struct {
	Tenant string `path:"id" maxLength:"256"`
	Keys   bool   `query:"keys" doc:"Let whoever opens it change the tenant's keys, if its plan has own_keys. This needs an admin's token or the tenant's own."`
	LinkParams
}

// Link signs in to the portal whoever opens it.
type Link struct {
	URL     string    `json:"url"`
	Expires time.Time `json:"expires"`
}

// linkHandlers makes links that sign in to the portal.
type linkHandlers struct {
	signIn    *signin.Store
	portalURL string
	tenants   tenantDirectory
}

func mountLinks(r *router, b *Backend) {
	h := linkHandlers{b.SignIn, b.PortalURL, tenantsOf(b)}
	created := func(op huma.Operation) huma.Operation {
		op.DefaultStatus = http.StatusCreated
		return op
	}
	register(r, created(operation("POST /links", "Make a link that signs in to the portal as this token", tokens.RoleOwner, tokens.RoleFinance)),
		func(ctx context.Context, in *LinkParams) (*secret[Link], error) {
			return h.link(ctx, in.origin, signin.Identity{}, in.Seconds)
		})
	register(r, created(operation("POST /tenants/{id}/links", "Make a link that signs in to the portal as a tenant", tokens.RoleFinance, tokens.RoleTenant)),
		func(ctx context.Context, in *tenantLinkRequest) (*secret[Link], error) {
			if _, err := h.tenants.standing(ctx, in.Tenant); err != nil {
				return nil, err
			}
			if who := callerOf(ctx); in.Keys && who.role != tokens.RoleAdmin && !who.changesKeys {
				return nil, huma.Error403Forbidden("a link that can change keys needs an admin's token, or the tenant's own")
			}
			return h.link(ctx, cmp.Or(h.portalURL, in.origin), signin.Identity{Tenant: in.Tenant, ChangesKeys: in.Keys}, in.Seconds)
		})
}

func (h linkHandlers) link(ctx context.Context, origin string, who signin.Identity, seconds int64) (*secret[Link], error) {
	if h.signIn == nil {
		return nil, huma.Error409Conflict("no portal is running; start `tollbook serve` first")
	}
	now, life := h.tenants.now(), time.Duration(seconds)*time.Second
	who.Token = callerOf(ctx).name
	path, err := h.signIn.SignLink(ctx, who, now, life)
	return &secret[Link]{"no-store", Link{origin + path, now.Add(life).Truncate(time.Second).UTC()}}, err
}
