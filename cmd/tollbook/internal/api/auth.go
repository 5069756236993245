package api

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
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

// Role is what a token may do.
type Role = tokens.Role

// The roles. A route that admits Owner must itself keep to the caller's
// services. One that admits Tenant names the tenant in {id}, which is checked for it.
const (
	Admin   = tokens.RoleAdmin
	Owner   = tokens.RoleOwner
	Finance = tokens.RoleFinance
	Node    = tokens.RoleNode
	Tenant  = tokens.RoleTenant
)

// caller is who holds a request's token.
type caller struct {
	name     string
	role     Role
	services []string // an owner's, and empty for every other role
	tenant   string
}

type callerKey struct{}

func callerOf(ctx context.Context) caller {
	c, _ := ctx.Value(callerKey{}).(caller)
	return c
}

// noSuchTenant is also the answer about another's tenant, so it says nothing of which it is.
const noSuchTenant = "there is no such tenant"

func (b *Backend) authorize(api huma.API) func(huma.Context, func(huma.Context)) {
	return func(ctx huma.Context, next func(huma.Context)) {
		refuse := func(status int, why string) { _ = huma.WriteErr(api, ctx, status, why) }
		c, err := b.identify(ctx)
		switch allowed := ctx.Operation().Security[0][bearer]; {
		case errors.Is(err, sqlrows.ErrNotFound):
			ctx.SetHeader("WWW-Authenticate", "Bearer")
			refuse(http.StatusUnauthorized, "the bearer token is missing or not known, or has been revoked")
		case err != nil:
			// Not 401, which would tell a gateway that its token is wrong.
			if ctx.Context().Err() == nil {
				b.Logger.Error("a token could not be checked", "error", err)
			}
			refuse(http.StatusServiceUnavailable, "the token cannot be checked while the control store is out of reach; try again")
		case !slices.Contains(allowed, string(c.role)):
			refuse(http.StatusForbidden, "this needs a token with the role "+strings.Join(allowed, " or "))
		case !isText(ctx.URL()):
			refuse(http.StatusBadRequest, "the path and the query must be percent-encoded UTF-8, with no NUL")
		case c.role == Tenant && ctx.Param("id") != c.tenant:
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
	return caller{grant.Name, grant.Role, grant.Services, grant.Tenant}
}

func (b *Backend) identify(ctx huma.Context) (caller, error) {
	if c := callerOf(ctx.Context()); c.role != "" {
		return c, nil
	}
	grant, err := b.Authenticate(ctx.Context(), BearerToken(ctx.Header("Authorization")))
	return callerWith(grant), err
}

// BearerToken returns the token in an Authorization header, or "".
func BearerToken(header string) string {
	if scheme, token, _ := strings.Cut(header, " "); strings.EqualFold(scheme, bearer) {
		return strings.TrimSpace(token)
	}
	return ""
}

// Authenticate returns what a token grants, or [sqlrows.ErrNotFound]. It reads the
// store every time, so that a revocation needs no message between processes.
func (b *Backend) Authenticate(ctx context.Context, token string) (tokens.Grant, error) {
	// Tokens are compared by digest, so that timing says nothing about them.
	switch digest := sha256.Sum256([]byte(token)); {
	case token == "":
		return tokens.Grant{}, sqlrows.ErrNotFound
	case digest == sha256.Sum256([]byte(b.AdminToken)):
		return tokens.Grant{Name: signin.BuiltInAdmin, Role: Admin}, nil
	case digest == sha256.Sum256([]byte(b.NodeToken)):
		return tokens.Grant{Name: "node", Role: Node}, nil
	}
	return b.Tokens.Authenticate(ctx, token)
}

// isText keeps from the control store what PostgreSQL would fail on.
func isText(u url.URL) bool {
	query, err := url.QueryUnescape(u.RawQuery)
	text := u.Path + "?" + query
	return err == nil && utf8.ValidString(text) && !strings.ContainsRune(text, 0)
}

// mayTouch refuses an owner a service that is not theirs. "" stands for no one service.
func (c caller) mayTouch(service string) error {
	if c.role != Owner || slices.Contains(c.services, service) {
		return nil
	}
	return huma.Error403Forbidden(fmt.Sprintf("this token reaches only the services %q, and rules whose scope names one of them", c.services))
}

// narrow returns the services that a query is to be kept to, or none for all.
func (c caller) narrow(service string) ([]string, error) {
	if service == "" {
		return c.services, nil
	}
	return []string{service}, c.mayTouch(service)
}

// permit holds an owner to their services, on both sides of a change.
func (c caller) permit(change controldb.Change) error {
	if c.role != Owner {
		return nil
	}
	before, after := change.Sides()
	for _, side := range []rules.Object{before, after} {
		if err := c.mayTouch(side.Service()); err != nil {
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
	return nil
}
