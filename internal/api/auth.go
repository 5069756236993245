package api

import (
	"context"
	"crypto/sha256"
	"net/http"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"
)

const bearer = "bearer"

// Role is what a token may do.
type Role string

// The roles.
const (
	Admin Role = "admin"
	Node  Role = "node"
)

// caller is who holds a request's token.
type caller struct {
	name string
	role Role
}

type callerKey struct{}

func callerOf(ctx context.Context) caller {
	c, _ := ctx.Value(callerKey{}).(caller)
	return c
}

func (b *Backend) authorize(api huma.API) func(huma.Context, func(huma.Context)) {
	// Tokens are looked up by digest, so that timing says nothing about them.
	callers := map[[sha256.Size]byte]caller{sha256.Sum256([]byte(b.AdminToken)): {"admin", Admin}}
	if b.NodeToken != "" {
		callers[sha256.Sum256([]byte(b.NodeToken))] = caller{"node", Node}
	}
	return func(ctx huma.Context, next func(huma.Context)) {
		scheme, token, _ := strings.Cut(ctx.Header("Authorization"), " ")
		c, known := callers[sha256.Sum256([]byte(strings.TrimSpace(token)))]
		switch allowed := ctx.Operation().Security[0][bearer]; {
		case !known || !strings.EqualFold(scheme, bearer):
			ctx.SetHeader("WWW-Authenticate", "Bearer")
			_ = huma.WriteErr(api, ctx, http.StatusUnauthorized, "the bearer token is missing or not known")
		case !slices.Contains(allowed, string(c.role)):
			_ = huma.WriteErr(api, ctx, http.StatusForbidden, "this needs a token with the role "+strings.Join(allowed, " or "))
		default:
			next(huma.WithValue(ctx, callerKey{}, c))
		}
	}
}
