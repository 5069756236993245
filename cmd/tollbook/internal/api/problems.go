package api

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// problem gives an error its status.
func (r *router) problem(ctx context.Context, err error) huma.StatusError {
	if known, ok := errors.AsType[huma.StatusError](err); ok {
		return known
	}
	status := http.StatusInternalServerError
	switch {
	case errors.Is(err, books.ErrBadQuery), errors.Is(err, proof.ErrBadStream), errors.Is(err, logs.ErrNoFiles), errors.Is(err, billing.ErrInvalid):
		status = http.StatusBadRequest
	case errors.Is(err, proof.ErrUnknownStream), errors.Is(err, sqlrows.ErrNotFound), errors.Is(err, billing.ErrNotFound):
		status = http.StatusNotFound
	case is[rules.Problems](err), is[sqlrows.InvalidError](err), is[*accesslog.FileError](err), is[*logs.AmbiguousError](err):
		status = http.StatusUnprocessableEntity
	case errors.Is(err, store.ErrTooEarly), errors.Is(err, tokens.ErrNameTaken), errors.Is(err, billing.ErrConflict), errors.Is(err, rollouts.ErrEnded), is[store.Conflicts](err),
		is[*logs.OverlapError](err), is[*logs.FrozenError](err), is[*logs.UnfinishedError](err):
		status = http.StatusConflict
	case ctx.Err() == nil:
		r.Logger.Error("an API request failed", "error", err)
	}
	if status == http.StatusInternalServerError && callerOf(ctx).role == Tenant { // the cause may name the operator's hosts
		return huma.Error503ServiceUnavailable("the books did not answer; try again, or ask for a shorter range")
	}
	return huma.NewError(status, err.Error())
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

const otherRoutes = "/v1/"

// noSuchRoute gives as problems the 404 and the 405 that mux would give as text.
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
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(problem.GetStatus())
		_ = json.NewEncoder(w).Encode(problem) // a client that has left is past helping
	}
}
