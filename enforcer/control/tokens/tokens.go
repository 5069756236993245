// Package tokens keeps the API's tokens.
//
// Only a secret's hash is stored. Every check reads the database, so a revocation
// holds in all processes that can reach it at once. A name is never used twice, so it always means the
// same token in the audit trail. What each role may do is for the API to say.
package tokens

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Role is what a token may do.
type Role string

// The roles.
const (
	RoleAdmin   Role = "admin"
	RoleOwner   Role = "owner"
	RoleFinance Role = "finance"
	RoleIngest  Role = "ingest"
	RoleNode    Role = "node"
	RoleTenant  Role = "tenant"
	// RoleProvisioner makes new tenants and their keys, as a sign-up page must.
	RoleProvisioner Role = "provisioner"
)

const (
	// secretPrefix lets a person, or a scanner of leaks, recognize a token.
	secretPrefix     = "tbt_"
	auditKind        = "token"
	maxOwnedServices = 100
	maxPlans         = 100
)

// ErrNameTaken means that a token has, or once had, that name.
var ErrNameTaken = errors.New("the name is taken, and stays so after a revocation; choose another")

// Grant is who a token's holder is, and what they may reach.
type Grant struct {
	Name     string   `json:"name,omitempty" doc:"The actor in the audit trail. One is made up if it is left out."`
	Role     Role     `json:"role" enum:"admin,owner,finance,ingest,node,tenant,provisioner"`
	Services []string `json:"services,omitempty" doc:"An owner's services."`
	Tenant   string   `json:"tenant,omitempty" doc:"A tenant token's tenant."`
	Plans    []string `json:"plans,omitempty" doc:"The plans that a provisioner may give. With none it may give any."`
	// ChangesKeys says that a tenant may change its keys, if its plan allows. Its token may, and a link only if it was made to.
	ChangesKeys bool `json:"-"`
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][-\w.@]{0,63}$`)

// builtInActors appear in the audit trail without a stored token.
var builtInActors = []string{"admin", "node", "serve"}

func (g *Grant) check() error {
	switch {
	case !slices.Contains([]Role{RoleAdmin, RoleOwner, RoleFinance, RoleIngest, RoleNode, RoleTenant, RoleProvisioner}, g.Role):
		return sqlrows.Invalidf("%.40q is not a role; use admin, owner, finance, ingest, node, tenant or provisioner", g.Role)
	case !validName.MatchString(g.Name):
		return sqlrows.Invalidf("%.70q cannot name a token; use up to 64 letters, digits and -_.@, starting with a letter or digit", g.Name)
	case slices.Contains(builtInActors, g.Name):
		return sqlrows.Invalidf("%q is a built-in actor in the audit trail; choose another name", g.Name)
	case (g.Role == RoleOwner) != (len(g.Services) > 0) || len(g.Services) > maxOwnedServices:
		return sqlrows.Invalidf("an owner's token names 1 to %d services, and no other role's names any", maxOwnedServices)
	case (g.Role == RoleTenant) != (g.Tenant != ""):
		return sqlrows.InvalidError("a tenant's token names its tenant, and no other role's names one")
	case len(g.Plans) > 0 && g.Role != RoleProvisioner || len(g.Plans) > maxPlans:
		return sqlrows.Invalidf("a provisioner's token names up to %d plans, and no other role's names any", maxPlans)
	}
	names := slices.Concat(g.Services, g.Plans)
	if g.Tenant != "" {
		names = []string{g.Tenant}
	}
	for _, name := range names {
		if !rules.IsName(name) {
			return sqlrows.Invalidf(`%.40q is not a name; use 1 to 256 bytes of printable text, other than "*"`, name)
		}
	}
	return nil
}

// Token is a grant and its dates.
type Token struct {
	Grant
	Created time.Time `json:"created"`
	Revoked time.Time `json:"revoked,omitzero"`
}

const selectTokens = `SELECT name, role, services, tenant, plans, created_us, revoked_us FROM tokens WHERE `

func (t *Token) fields() []any {
	return []any{&t.Name, &t.Role, sqlrows.JSON(&t.Services), &t.Tenant, sqlrows.JSON(&t.Plans), sqlrows.Time(&t.Created), sqlrows.Time(&t.Revoked)}
}

func (t *Token) encode() json.RawMessage {
	body, _ := json.Marshal(t) // strings and times cannot fail
	return body
}

func hashOf(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

// Store is the table of tokens. It is safe for concurrent use.
type Store struct {
	db     *controldb.DB
	memory atomic.Pointer[memory]
}

// New returns the tokens in db.
func New(db *controldb.DB) *Store {
	s := &Store{db: db}
	s.memory.Store(new(memory))
	return s
}

// Create returns a new token and its secret, which cannot be read again.
func (s *Store) Create(ctx context.Context, grant Grant, by audit.Author) (token Token, secret string, err error) {
	if grant.Name == "" {
		grant.Name = string(grant.Role) + "-" + strings.ToLower(rand.Text()[:10])
	}
	if err := grant.check(); err != nil {
		return token, "", err
	}
	token, secret = Token{Grant: grant, Created: by.Now.Truncate(time.Microsecond).UTC()}, secretPrefix+rand.Text()
	services, _ := json.Marshal(grant.Services) // strings cannot fail
	plans, _ := json.Marshal(grant.Plans)
	err = s.db.Write(ctx, func(tx *sql.Tx, _ uint64) error {
		added, err := sqlrows.Changed(tx.ExecContext(ctx, `
			INSERT INTO tokens (name, sha256, role, services, tenant, plans, created_us) VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (name) DO NOTHING`,
			grant.Name, hashOf(secret), string(grant.Role), string(services), grant.Tenant, string(plans), by.Now.UnixMicro()))
		if err != nil {
			return err
		} else if added == 0 {
			return ErrNameTaken
		}
		entry := by.Did(audit.Created, auditKind, grant.Name)
		entry.After = token.encode()
		return audit.Add(ctx, tx, entry)
	})
	if err != nil {
		return Token{}, "", fmt.Errorf("create token %q: %w", grant.Name, err)
	}
	return token, secret, nil
}

// Revoke ends a token. Revoking it again does nothing.
func (s *Store) Revoke(ctx context.Context, name string, by audit.Author) (token Token, err error) {
	err = s.db.Write(ctx, func(tx *sql.Tx, _ uint64) (err error) {
		if token, err = find(ctx, tx, `name = $1`, name); err != nil || !token.Revoked.IsZero() {
			return err
		}
		return revoke(ctx, tx, &token, by)
	})
	if err != nil {
		return Token{}, fmt.Errorf("revoke token %.70q: %w", name, err)
	}
	return token, nil
}

func revoke(ctx context.Context, tx *sql.Tx, token *Token, by audit.Author) error {
	if _, err := tx.ExecContext(ctx, `UPDATE tokens SET revoked_us = $1 WHERE name = $2`, by.Now.UnixMicro(), token.Name); err != nil {
		return err
	}
	entry := by.Did(audit.Revoked, auditKind, token.Name)
	entry.Before = token.encode()
	token.Revoked = by.Now.Truncate(time.Microsecond).UTC()
	entry.After = token.encode()
	return audit.Add(ctx, tx, entry)
}

// Authenticate returns what a secret grants, or [sqlrows.ErrNotFound] if it is unknown or revoked.
func (s *Store) Authenticate(ctx context.Context, secret string) (Grant, error) {
	if !strings.HasPrefix(secret, secretPrefix) {
		return Grant{}, sqlrows.ErrNotFound
	}
	token, err := find(ctx, s.db, `sha256 = $1 AND revoked_us IS NULL`, hashOf(secret))
	token.ChangesKeys = token.Role == RoleTenant
	return token.Grant, err
}

// Granted returns what the token of this name grants, or [sqlrows.ErrNotFound] if it is unknown or revoked.
func (s *Store) Granted(ctx context.Context, name string) (Grant, error) {
	token, err := find(ctx, s.db, `name = $1 AND revoked_us IS NULL`, name)
	return token.Grant, err
}

// List returns tokens by name, revoked ones too. If there are more, next is the after that fetches them.
func (s *Store) List(ctx context.Context, after string, limit int) (tokens []Token, next string, err error) {
	return sqlrows.Page(ctx, s.db, (*Token).fields, func(t Token) string { return t.Name }, limit, selectTokens+`name > $1 ORDER BY name`, after)
}

func find(ctx context.Context, q sqlrows.Querier, condition, value string) (Token, error) {
	found, err := sqlrows.Collect(ctx, q, (*Token).fields, selectTokens+condition, value)
	if err != nil {
		return Token{}, err
	} else if len(found) == 0 {
		return Token{}, sqlrows.ErrNotFound
	}
	return found[0], nil
}
