// Package api is the admin HTTP API. Every command goes through it, and so do the
// portal and every gateway that runs apart from the control plane.
//
// It checks each request's token against the route's roles, and gives errors their
// statuses. The rules of the books, of billing and of the configuration are not
// here: a handler parses its request and calls the package that owns them.
//
// Each file of routes has a mount function, listed in [Mount], which takes what its
// handlers need from the [Backend]. The OpenAPI document is made from the handlers'
// types, so the name of a type that is sent as JSON is part of the API. A struct of
// parameters that a request embeds is exported only because huma would otherwise skip it.
package api

import (
	"context"
	"database/sql"
	"io"
	"log/slog"
	"math"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/events"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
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
	Events *events.Intake
	Ledger *billing.Ledger
	Outbox *webhook.Outbox
	// Overview answers for all tenants at once.
	Overview *overview.Reader

	Auth Authenticator
	// Issuer is the seller that exports name. It may be empty.
	Issuer string
	// SignIn signs links to the portal, and is nil where there is none. PortalURL is where tenants reach it, if that is not here.
	SignIn    *signin.Store
	PortalURL string
	// Fleet says that other processes share the control store. A replay, and a config sent with an import, are then refused.
	Fleet bool
	// Gate says what is left of limits. It is nil where no gateway can be running.
	Gate *Gate
	// Drain waits until this machine's spools are verified. It may be nil.
	Drain func(context.Context) error
	// Closed is told how each close went. It may be nil.
	Closed func(billing.Result, error)
	// Push sends the queued documents of a period and a tenant to Stripe. It is nil without a key.
	Push func(context.Context, billing.Query) error
	// Backup returns an archive of the data directory. It is nil with external engines.
	Backup func(context.Context) (io.ReadCloser, error)

	Now    func() time.Time
	Logger *slog.Logger
}

// Mount adds every route, and /openapi.json, to mux.
func Mount(mux *http.ServeMux, b *Backend) huma.API {
	return mount(&router{logger: b.Logger, maxRows: math.MaxInt}, mux, b,
		mountUsage, mountProof, mountBilling, mountStatements, mountTerms, mountComparison, mountOverview, mountBalances, mountExclusions, mountExports, mountPushes, mountWebhooks, mountLogs, mountEvents, mountEventFiles, mountConfig, mountEnforcement, mountObjects,
		mountRules, mountRollouts, mountTenants, mountSuspension, mountSignUps, mountLimits, mountKeys, mountLines, mountCaps, mountLinks, mountSecrets, mountNodes, mountSnapshot, mountShards, mountBackup)
}

// MountPublic adds only the routes that admit a tenant, with shorter pages.
func MountPublic(mux *http.ServeMux, b *Backend) {
	mount(&router{logger: b.Logger, maxRows: 1000, tenantsOnly: true}, mux, b, mountUsage, mountBilling, mountStatements, mountTerms, mountBalances, mountExports, mountTenants, mountLimits, mountKeys, mountLines, mountCaps, mountLinks)
}

func mount(r *router, mux *http.ServeMux, b *Backend, groups ...func(*router, *Backend)) huma.API {
	config := huma.DefaultConfig("tollbook", "1")
	config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", nil // the docs page would load scripts from elsewhere
	config.Components.Schemas = huma.NewMapRegistry("#/components/schemas/", schemaName)
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{bearer: {Type: "http", Scheme: "bearer"}}
	config.RejectUnknownQueryParameters = true // a misspelt filter must not widen the answer
	describeConfig(config.Components.Schemas)
	r.api = humago.New(mux, config)
	r.api.UseMiddleware(authorize(r, b.Auth), takeAsJSON)
	mux.Handle(otherRoutes, noSuchRoute(mux))
	for _, mountGroup := range groups {
		mountGroup(r, b)
	}
	describeQuoted(config.Components.Schemas)
	return r.api
}
