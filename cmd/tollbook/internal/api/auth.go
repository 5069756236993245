package api

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const bearer = "bearer"

// caller is who holds a request's token.
type caller struct {
	name     string
	role     tokens.Role
	services []string // an owner's, and empty for every other role
	tenant   string
	plans    []string // a provisioner's
	// changesKeys is that of a tenant's grant.
	changesKeys bool
}

type callerKey struct{}

func callerOf(ctx context.Context) caller {
	c, _ := ctx.Value(callerKey{}).(caller)
	return c
}

// noSuchTenant is also what a tenant is told about any other tenant, so that it cannot learn which exist.
const noSuchTenant = "there is no such tenant"

// authorize returns the middleware that holds every request to its route's roles.
func authorize(r *router, auth Authenticator) func(huma.Context, func(huma.Context)) {
	return func(ctx huma.Context, next func(huma.Context)) {
		refuse := func(status int, why string) { _ = huma.WriteErr(r.api, ctx, status, why) }
		c, err := auth.identify(ctx)
		switch allowed := ctx.Operation().Security[0][bearer]; {
		case errors.Is(err, sqlrows.ErrNotFound):
			ctx.SetHeader("WWW-Authenticate", "Bearer")
			refuse(http.StatusUnauthorized, "the bearer token is missing or not known, or has been revoked")
		case err != nil:
			// Not 401, which would tell a gateway that its token is wrong.
			if ctx.Context().Err() == nil {
				r.logger.Error("a token could not be checked", "error", err)
			}
			refuse(http.StatusServiceUnavailable, "the token cannot be checked while the control store is out of reach; try again")
		case !slices.Contains(allowed, string(c.role)):
			refuse(http.StatusForbidden, "this needs a token with the role "+strings.Join(allowed, " or "))
		case !isText(ctx.URL()):
			refuse(http.StatusBadRequest, "the path and the query must be percent-encoded UTF-8, with no NUL")
		case c.role == tokens.RoleTenant && ctx.Param("id") != c.tenant:
			refuse(http.StatusNotFound, noSuchTenant)
		default:
			next(huma.WithValue(ctx, callerKey{}, c))
		}
	}
}

// As returns a context in which requests need no token, and are held to grant.
// It is for callers in this process that have established the grant themselves.
func As(ctx context.Context, grant tokens.Grant) context.Context {
	return context.WithValue(ctx, callerKey{}, callerWith(grant))
}

func callerWith(grant tokens.Grant) caller {
	return caller{grant.Name, grant.Role, grant.Services, grant.Tenant, grant.Plans, grant.ChangesKeys}
}

func (a Authenticator) identify(ctx huma.Context) (caller, error) {
	if c := callerOf(ctx.Context()); c.role != "" {
		return c, nil
	}
	authenticate := a.Authenticate
	if _, worksInOutage := ctx.Operation().Metadata[outageKey]; worksInOutage {
		authenticate = a.AuthenticateInOutage
	}
	grant, err := authenticate(ctx.Context(), BearerToken(ctx.Header("Authorization")))
	return callerWith(grant), err
}

const outageKey = "outage"

// inOutage marks a route that works without the control store, and so must check tokens without it.
func inOutage(op huma.Operation) huma.Operation {
	op.Metadata = map[string]any{outageKey: true}
	return op
}

// BearerToken returns the token in an Authorization header, or "".
func BearerToken(header string) string {
	if scheme, token, _ := strings.Cut(header, " "); strings.EqualFold(scheme, bearer) {
		return strings.TrimSpace(token)
	}
	return ""
}

// Authenticator checks bearer tokens.
type Authenticator struct {
	// AdminToken and NodeToken are given to the process. Each works beside the stored tokens, if it is set.
	AdminToken, NodeToken string
	Stored                *tokens.Store
}

// Authenticate returns what a token grants, or [sqlrows.ErrNotFound]. It reads the
// store every time, so that a revocation needs no message between processes.
func (a Authenticator) Authenticate(ctx context.Context, token string) (tokens.Grant, error) {
	return a.authenticate(ctx, token, a.Stored.Authenticate)
}

// AuthenticateInOutage also knows the stored tokens of admins and nodes while the store is out of reach.
func (a Authenticator) AuthenticateInOutage(ctx context.Context, token string) (tokens.Grant, error) {
	return a.authenticate(ctx, token, a.Stored.AuthenticateInOutage)
}

func (a Authenticator) authenticate(ctx context.Context, token string, stored func(context.Context, string) (tokens.Grant, error)) (tokens.Grant, error) {
	// Tokens are compared by digest, so that timing says nothing about them.
	switch digest := sha256.Sum256([]byte(token)); {
	case token == "":
		return tokens.Grant{}, sqlrows.ErrNotFound
	case digest == sha256.Sum256([]byte(a.AdminToken)):
		return tokens.Grant{Name: signin.BuiltInAdmin, Role: tokens.RoleAdmin}, nil
	case digest == sha256.Sum256([]byte(a.NodeToken)):
		return tokens.Grant{Name: "node", Role: tokens.RoleNode}, nil
	}
	return stored(ctx, token)
}

// isText reports whether a URL decodes to UTF-8 with no NUL. PostgreSQL would fail on any other parameter.
func isText(u url.URL) bool {
	query, err := url.QueryUnescape(u.RawQuery)
	text := u.Path + "?" + query
	return err == nil && utf8.ValidString(text) && !strings.ContainsRune(text, 0)
}

// checkService refuses an owner a service that is not theirs. "" means an object of no
// single service, which no owner may touch.
func (c caller) checkService(service string) error {
	if c.role != tokens.RoleOwner || slices.Contains(c.services, service) {
		return nil
	}
	return huma.Error403Forbidden(fmt.Sprintf("this token reaches only the services %q, and rules whose scope names one of them", c.services))
}

// servicesToRead returns the services that a query covers: the one that it names, or
// else the caller's own. None means all.
func (c caller) servicesToRead(service string) ([]string, error) {
	if service == "" {
		return c.services, nil
	}
	return []string{service}, c.checkService(service)
}

// permit refuses an owner a change to an object that is outside their services, before it or after.
func (c caller) permit(change controldb.Change) error {
	if c.role != tokens.RoleOwner {
		return nil
	}
	before, after := change.Sides()
	for _, side := range []rules.Object{before, after} {
		if err := c.checkService(side.Service()); err != nil {
			return err
		}
	}
	if change.Kind != rules.KindService {
		return nil
	}
	var was, is rules.Service
	if err := errors.Join(json.Unmarshal(before.Body, &was), json.Unmarshal(after.Body, &is)); err != nil {
		return err
	}
	// Each of these decides which service gets a request, and so could take another's.
	if change.Before == nil || change.After == nil || !slices.Equal(was.Hosts, is.Hosts) || len(is.Hosts) == 0 && !reflect.DeepEqual(was.Routes, is.Routes) {
		return huma.Error403Forbidden("only an admin may create or delete a service, change its hosts, or change the routes of one that has no hosts")
	}
	// Either would let an owner have a gateway's secret sent to a host of their own.
	if !maps.Equal(was.UpstreamHeaders, is.UpstreamHeaders) || len(is.UpstreamHeaders) > 0 && !slices.Equal(was.Upstream, is.Upstream) {
		return huma.Error403Forbidden("only an admin may change a service's upstream_headers, or the upstream of a service that has them")
	}
	return nil
}
