package api

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
)

// LinkTerms is how long a link is to last.
type LinkTerms struct {
	Seconds int64 `query:"seconds" default:"300" minimum:"1" maximum:"86400" doc:"How long the link lasts."`

	origin string // the URL at which the caller reached this server
}

// Resolve is called by huma before the handler.
func (t *LinkTerms) Resolve(ctx huma.Context) []error {
	t.origin = "http://" + ctx.Host()
	if ctx.TLS() != nil || ctx.Header("X-Forwarded-Proto") == "https" {
		t.origin = "https://" + ctx.Host()
	}
	return nil
}

type tenantLinkRequest struct {
	Tenant string `path:"id" maxLength:"256"`
	LinkTerms
}

// Link signs in to the portal whoever opens it.
type Link struct {
	URL     string    `json:"url"`
	Expires time.Time `json:"expires"`
}

func (r *router) mountLinks() {
	created := func(op huma.Operation) huma.Operation {
		op.DefaultStatus = http.StatusCreated
		return op
	}
	register(r, created(operation("POST /v1/links", "Make a link that signs in to the portal as this token", Owner, Finance)),
		func(ctx context.Context, in *LinkTerms) (*secret[Link], error) {
			return r.link(ctx, in.origin, "", in.Seconds)
		})
	register(r, created(operation("POST /v1/tenants/{id}/links", "Make a link that signs in to the portal as a tenant", Finance, Tenant)),
		func(ctx context.Context, in *tenantLinkRequest) (*secret[Link], error) {
			if _, err := r.standing(ctx, in.Tenant); err != nil {
				return nil, err
			}
			return r.link(ctx, cmp.Or(r.PortalURL, in.origin), in.Tenant, in.Seconds)
		})
}

func (r *router) link(ctx context.Context, origin, tenant string, seconds int64) (*secret[Link], error) {
	if r.SignIn == nil {
		return nil, huma.Error409Conflict("no portal is running; start `tollbook serve` first")
	}
	now, life := r.Now(), time.Duration(seconds)*time.Second
	path, err := r.SignIn.SignLink(ctx, signin.Identity{Token: callerOf(ctx).name, Tenant: tenant}, now, life)
	return &secret[Link]{"no-store", Link{origin + path, now.Add(life).Truncate(time.Second).UTC()}}, err
}
