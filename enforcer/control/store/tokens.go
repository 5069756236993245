package store

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Role is what a token may do. The API gives the roles their meaning.
type Role string

// The roles.
const (
	RoleAdmin   Role = "admin"
	RoleOwner   Role = "owner"
	RoleFinance Role = "finance"
	RoleNode    Role = "node"
	RoleTenant  Role = "tenant"
)

const (
	kindToken        = "token"
	maxOwnedServices = 100
)

// ErrNameTaken means that a token has, or once had, that name.
var ErrNameTaken = errors.New("the name is taken, and stays so after a revocation; choose another")

// Grant is what a token stands for.
type Grant struct {
	Name     string   `json:"name,omitempty" doc:"The actor in the audit trail. One is made up if it is left out."`
	Role     Role     `json:"role" enum:"admin,owner,finance,node,tenant"`
	Services []string `json:"services,omitempty" doc:"An owner's services."`
	Tenant   string   `json:"tenant,omitempty" doc:"A tenant token's tenant."`
}

// Token is a grant and its dates. The store has only the hash of its secret.
type Token struct {
	Grant
	Created time.Time `json:"created"`
	Revoked time.Time `json:"revoked,omitzero"`
}

var tokenName = regexp.MustCompile(`^[A-Za-z0-9][-\w.@]{0,63}$`)

// builtInActors are those that no stored token stands behind.
var builtInActors = []string{"admin", "node", "serve"}

func (g *Grant) check() error {
	switch {
	case !slices.Contains([]Role{RoleAdmin, RoleOwner, RoleFinance, RoleNode, RoleTenant}, g.Role):
		return refusef("%.40q is not a role; use admin, owner, finance, node or tenant", g.Role)
	case !tokenName.MatchString(g.Name):
		return refusef("%.70q cannot name a token; use up to 64 letters, digits and -_.@, starting with a letter or digit", g.Name)
	case slices.Contains(builtInActors, g.Name):
		return refusef("%q is a built-in actor in the audit trail; choose another name", g.Name)
	case (g.Role == RoleOwner) != (len(g.Services) > 0) || len(g.Services) > maxOwnedServices:
		return refusef("an owner's token names 1 to %d services, and no other role's names any", maxOwnedServices)
	case (g.Role == RoleTenant) != (g.Tenant != ""):
		return Refusal("a tenant's token names its tenant, and no other role's names one")
	}
	names := slices.Clone(g.Services)
	if g.Tenant != "" {
		names = append(names, g.Tenant)
	}
	for _, name := range names {
		if !rules.IsName(name) {
			return refusef(`%.40q is not a name; use 1 to 256 bytes of printable text, other than "*"`, name)
		}
	}
	return nil
}

// CreateToken returns a new token and its secret, which cannot be had again.
func (s *Store) CreateToken(ctx context.Context, grant Grant, opts Options) (token Token, secret string, err error) {
	if grant.Name == "" {
		grant.Name = string(grant.Role) + "-" + strings.ToLower(rand.Text()[:10])
	}
	if err := grant.check(); err != nil {
		return token, "", err
	}
	token, secret = Token{Grant: grant, Created: opts.Now.Truncate(time.Microsecond).UTC()}, tokenPrefix+rand.Text()
	services, _ := json.Marshal(grant.Services) // strings cannot fail
	err = s.inTurn(ctx, func(tx *sql.Tx, _ uint64) error {
		added, err := affects(ctx, tx, `
			INSERT INTO tokens (name, sha256, role, services, tenant, created_us) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (name) DO NOTHING`,
			grant.Name, digestOf(secret), string(grant.Role), string(services), grant.Tenant, opts.Now.UnixMicro())
		if err != nil {
			return err
		} else if !added {
			return ErrNameTaken
		}
		return commitToken(ctx, tx, AuditEntry{Action: Created, ID: grant.Name, After: encode(token)}, opts)
	})
	if err != nil {
		return Token{}, "", fmt.Errorf("create token %q: %w", grant.Name, err)
	}
	return token, secret, nil
}

// RevokeToken ends a token, in every process at once. To repeat it does nothing.
func (s *Store) RevokeToken(ctx context.Context, name string, opts Options) (token Token, err error) {
	err = s.inTurn(ctx, func(tx *sql.Tx, _ uint64) (err error) {
		if token, err = oneToken(ctx, tx, `name = $1`, name); err != nil || !token.Revoked.IsZero() {
			return err
		}
		if _, err := tx.ExecContext(ctx, `UPDATE tokens SET revoked_us = $1 WHERE name = $2`, opts.Now.UnixMicro(), name); err != nil {
			return err
		}
		before := encode(token)
		token.Revoked = opts.Now.Truncate(time.Microsecond).UTC()
		return commitToken(ctx, tx, AuditEntry{Action: Revoked, ID: name, Before: before, After: encode(token)}, opts)
	})
	if err != nil {
		return Token{}, fmt.Errorf("revoke token %.70q: %w", name, err)
	}
	return token, nil
}

func commitToken(ctx context.Context, tx *sql.Tx, entry AuditEntry, opts Options) error {
	entry.Kind, entry.Time, entry.Actor, entry.Reason = kindToken, opts.Now, opts.Actor, opts.Reason
	if err := AddAudit(ctx, tx, entry); err != nil {
		return err
	}
	return tx.Commit()
}

// Authenticate returns what a secret grants, or [ErrNotFound] if it is unknown or revoked.
func (s *Store) Authenticate(ctx context.Context, secret string) (Grant, error) {
	if !strings.HasPrefix(secret, tokenPrefix) {
		return Grant{}, ErrNotFound
	}
	token, err := oneToken(ctx, s.db, `sha256 = $1 AND revoked_us IS NULL`, digestOf(secret))
	return token.Grant, err
}

// Granted returns what the token of this name grants, or [ErrNotFound] if it is unknown or revoked.
func (s *Store) Granted(ctx context.Context, name string) (Grant, error) {
	token, err := oneToken(ctx, s.db, `name = $1 AND revoked_us IS NULL`, name)
	return token.Grant, err
}

// Tokens lists tokens by name, revoked ones too. If there are more, next is the after that fetches them.
func (s *Store) Tokens(ctx context.Context, after string, limit int) (tokens []Token, next string, err error) {
	limit = pageSize(limit)
	if tokens, err = selectTokens(ctx, s.db, `name > $1 ORDER BY name LIMIT $2`, after, limit+1); len(tokens) > limit {
		return tokens[:limit], tokens[limit-1].Name, nil
	}
	return tokens, "", err
}

func oneToken(ctx context.Context, q sqlrows.Querier, condition, value string) (Token, error) {
	tokens, err := selectTokens(ctx, q, condition, value)
	if err != nil {
		return Token{}, err
	} else if len(tokens) == 0 {
		return Token{}, ErrNotFound
	}
	return tokens[0], nil
}

func selectTokens(ctx context.Context, q sqlrows.Querier, condition string, args ...any) ([]Token, error) {
	tokens := []Token{}
	err := sqlrows.Each(ctx, q, `SELECT name, role, services, tenant, created_us, revoked_us FROM tokens WHERE `+condition, args, func(rows *sql.Rows) error {
		var t Token
		var services []byte
		var createdUS int64
		var revokedUS sql.NullInt64
		err := rows.Scan(&t.Name, &t.Role, &services, &t.Tenant, &createdUS, &revokedUS)
		if err == nil {
			err = json.Unmarshal(services, &t.Services)
		}
		if t.Created = time.UnixMicro(createdUS).UTC(); revokedUS.Valid {
			t.Revoked = time.UnixMicro(revokedUS.Int64).UTC()
		}
		tokens = append(tokens, t)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the tokens: %w", err)
	}
	return tokens, nil
}
