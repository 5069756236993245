// Package api is the admin HTTP API. Every command goes through it, and so does
// every gateway that runs apart from the control plane.
package api

import (
	"context"
	"database/sql"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control"
)

// Backend is what the API serves.
type Backend struct {
	Warehouse *books.Warehouse
	Keeper    *proof.Keeper
	Messages  *consumers.Store
	Control   *sql.DB
	control.Plane
	Logs   *logs.Runner
	Ledger *billing.Ledger
	Outbox *webhook.Outbox

	// AdminToken and NodeToken, where set, work beside the tokens in the store.
	AdminToken, NodeToken string
	// Issuer is the seller that exports name. It may be empty.
	Issuer string
	// SignIn signs links to the portal, and is nil where there is none. PortalURL is where tenants reach it, if that is not here.
	SignIn    *signin.Store
	PortalURL string
	// Fleet refuses a config that comes along with a replay or an import.
	Fleet bool
	// Drain waits until this machine's spool is verified. It may be nil.
	Drain func(context.Context) error
	// Closed is told how each close went. It may be nil.
	Closed func(billing.Result, error)
	// Backup returns an archive of the data directory. It is nil with external engines.
	Backup func(context.Context) (io.ReadCloser, error)

	Now    func() time.Time
	Logger *slog.Logger
}

// Mount adds /v1 and /openapi.json to mux.
func Mount(mux *http.ServeMux, b *Backend) huma.API {
	r := newRouter(mux, b)
	r.mountUsage()
	r.mountProof()
	r.mountBilling()
	r.mountNumbering()
	r.mountExports()
	r.mountWebhooks()
	r.mountLogs()
	r.mountConfig()
	r.mountObjects()
	r.mountRules()
	r.mountRollouts()
	r.mountTenants()
	r.mountSelfService()
	r.mountLinks()
	r.mountSecrets()
	r.mountEnforcement()
	r.mountNodes()
	r.mountBackup()
	describeQuoted(r.api.OpenAPI().Components.Schemas)
	return r.api
}

// maxPublicRows is the most rows in a page of [MountPublic], whatever limit is asked for.
const maxPublicRows = 1000

// MountPublic adds only the routes that admit a tenant, with shorter pages.
func MountPublic(mux *http.ServeMux, b *Backend) {
	r := newRouter(mux, b)
	r.public = true
	r.mountBilling()
	r.mountExports()
	r.mountTenants()
	r.mountSelfService()
	r.mountLinks()
	describeQuoted(r.api.OpenAPI().Components.Schemas)
}

// rows is how many rows a page gets, of those asked for.
func (r *router) rows(limit int) int {
	if r.public {
		return min(limit, maxPublicRows)
	}
	return limit
}

func newRouter(mux *http.ServeMux, b *Backend) *router {
	config := huma.DefaultConfig("tollbook", "1")
	config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", nil // the docs page would load scripts from elsewhere
	config.Components.Schemas = huma.NewMapRegistry("#/components/schemas/", schemaName)
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{bearer: {Type: "http", Scheme: "bearer"}}
	config.RejectUnknownQueryParameters = true // a misspelt filter must not widen the answer
	describeConfig(config.Components.Schemas)
	api := humago.New(mux, config)
	api.UseMiddleware(b.authorize(api), takeAsJSON)
	mux.Handle(otherRoutes, noSuchRoute(mux))
	return &router{api: api, Backend: b}
}

// takeAsJSON reads a body as JSON where a route takes nothing else, since curl -d calls every body a form.
func takeAsJSON(ctx huma.Context, next func(huma.Context)) {
	const kind = "application/json"
	if body := ctx.Operation().RequestBody; body != nil && len(body.Content) == 1 && body.Content[kind] != nil {
		req, _ := humago.Unwrap(ctx)
		req.Header.Set("Content-Type", kind)
	}
	next(ctx)
}

type router struct {
	api huma.API
	*Backend
	public bool
}

// operation describes a route such as "GET /v1/usage", open to admins and to these roles.
func operation(pattern, summary string, roles ...Role) huma.Operation {
	method, route, _ := strings.Cut(pattern, " ")
	allowed := []string{string(Admin)}
	for _, role := range roles {
		allowed = append(allowed, string(role))
	}
	return huma.Operation{
		OperationID: huma.GenerateOperationID(method, route, struct{}{}), Method: method, Path: route, Summary: summary,
		Security: []map[string][]string{{bearer: allowed}},
	}
}

type body[T any] struct{ Body T }

// handle serves op with a function that returns the response's JSON body.
func handle[In, Out any](r *router, op huma.Operation, serve func(context.Context, *In) (Out, error)) {
	register(r, op, func(ctx context.Context, in *In) (*body[Out], error) {
		out, err := serve(ctx, in)
		return &body[Out]{out}, err
	})
}

// register serves op with a function that returns the whole response, and gives its errors their statuses.
func register[In, Out any](r *router, op huma.Operation, serve func(context.Context, *In) (*Out, error)) {
	if r.public && !slices.Contains(op.Security[0][bearer], string(Tenant)) {
		return
	}
	huma.Register(r.api, op, func(ctx context.Context, in *In) (*Out, error) {
		out, err := serve(ctx, in)
		if err != nil {
			return nil, r.problem(ctx, err)
		}
		return out, nil
	})
}
