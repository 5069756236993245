package api

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/textfile"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// router registers routes on one listener's API. It knows nothing of what they do.
type router struct {
	api    huma.API
	logger *slog.Logger
	// tenantsOnly leaves out the routes that admit no tenant.
	tenantsOnly bool
	// maxRows is the most records or totals in a page, whatever limit is asked for.
	maxRows int
}

// takeAsJSON reads a body as JSON where a route takes nothing else, since curl -d labels every body as a form.
func takeAsJSON(ctx huma.Context, next func(huma.Context)) {
	const kind = "application/json"
	if body := ctx.Operation().RequestBody; body != nil && len(body.Content) == 1 && body.Content[kind] != nil {
		req, _ := humago.Unwrap(ctx)
		req.Header.Set("Content-Type", kind)
	}
	next(ctx)
}

// operation describes a route such as "GET /usage", open to admins and to these roles.
//
// The handler of a route that admits owners must itself keep to the caller's services. A
// route that admits tenants must name the tenant in {id}, which [authorize] checks.
func operation(pattern, summary string, roles ...tokens.Role) huma.Operation {
	method, route, _ := strings.Cut(pattern, " ")
	route = client.Prefix + route
	allowed := []string{string(tokens.RoleAdmin)}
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
	if r.tenantsOnly && !slices.Contains(op.Security[0][bearer], string(tokens.RoleTenant)) {
		return
	}
	huma.Register(r.api, op, func(ctx context.Context, in *In) (*Out, error) {
		out, err := serve(ctx, in)
		if is[huma.HeadersError](err) { // it has its status, and problem would drop its headers
			return nil, err
		} else if err != nil {
			return nil, r.problem(ctx, err)
		}
		return out, nil
	})
}

var pathParameter = regexp.MustCompile(`\{(\w+)\}`)

// objectOperation is [operation] for a route whose request embeds an [ObjectID]. That
// reads the path by itself, so huma has to be told of the path's parameters.
func objectOperation(pattern, summary string, roles ...tokens.Role) huma.Operation {
	op := operation(pattern, summary, roles...)
	for _, match := range pathParameter.FindAllStringSubmatch(op.Path, -1) {
		if match[1] == "line" || match[1] == "grant" || match[1] == "period" {
			continue // a field of the request declares it
		}
		op.Parameters = append(op.Parameters, &huma.Param{
			Name: match[1], In: "path", Required: true, Description: "A name of at most 256 bytes.", Schema: &huma.Schema{Type: huma.TypeString},
		})
	}
	return op
}

// problem gives an error its HTTP status, and logs one that is the server's own fault.
func (r *router) problem(ctx context.Context, err error) huma.StatusError {
	if known, ok := errors.AsType[huma.StatusError](err); ok {
		return known
	}
	status := http.StatusInternalServerError
	switch {
	case errors.Is(err, books.ErrBadQuery), errors.Is(err, proof.ErrBadStream), errors.Is(err, logs.ErrNoFiles), errors.Is(err, billing.ErrInvalid):
		status = http.StatusBadRequest
	case errors.Is(err, store.ErrNotMaker):
		status = http.StatusForbidden
	case errors.Is(err, proof.ErrUnknownStream), errors.Is(err, sqlrows.ErrNotFound), errors.Is(err, billing.ErrNotFound):
		status = http.StatusNotFound
	case is[rules.Problems](err), is[sqlrows.InvalidError](err), is[*textfile.Error](err), is[*logs.AmbiguousError](err):
		status = http.StatusUnprocessableEntity
	case errors.Is(err, store.ErrTooEarly), errors.Is(err, tokens.ErrNameTaken), errors.Is(err, billing.ErrConflict), errors.Is(err, rollouts.ErrEnded), is[store.Conflicts](err),
		errors.Is(err, store.ErrTaken), errors.Is(err, store.ErrSignedUp), errors.Is(err, proof.ErrRunning), is[*logs.OverlapError](err), is[*logs.FrozenError](err), is[*logs.UnfinishedError](err):
		status = http.StatusConflict
	case ctx.Err() == nil:
		r.logger.Error("an API request failed", "error", err)
	}
	if status == http.StatusInternalServerError && callerOf(ctx).role == tokens.RoleTenant { // the cause may name the operator's hosts
		return huma.Error503ServiceUnavailable("the books did not answer; try again, or ask for a shorter range")
	} else if status == http.StatusInternalServerError && callerOf(ctx).role == tokens.RoleProvisioner { // a sign-up page may pass it on
		return huma.Error503ServiceUnavailable("the request could not be completed; try again")
	}
	return huma.NewError(status, err.Error())
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// otherRoutes is the pattern that matches whatever no route does.
const otherRoutes = client.Prefix + "/"

// noSuchRoute answers 404 or 405 in the form of the API's other errors. mux would answer in plain text.
func noSuchRoute(mux *http.ServeMux) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		allowed := slices.DeleteFunc([]string{http.MethodGet, http.MethodHead, http.MethodPut, http.MethodPost, http.MethodDelete}, func(method string) bool {
			_, pattern := mux.Handler(&http.Request{Method: method, Host: req.Host, URL: req.URL})
			return pattern == otherRoutes
		})
		problem := huma.Error404NotFound("there is no such route, or a name in the path is empty; /openapi.json lists the routes")
		if methods := strings.Join(allowed, ", "); methods != "" {
			w.Header().Set("Allow", methods)
			problem = huma.Error405MethodNotAllowed("this path takes " + methods)
		}
		WriteProblem(w, problem)
	}
}

// WriteProblem answers with an error, from a handler that huma does not call.
func WriteProblem(w http.ResponseWriter, problem huma.StatusError) {
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(problem.GetStatus())
	_ = json.NewEncoder(w).Encode(problem) // this fails only if the client has gone
}
