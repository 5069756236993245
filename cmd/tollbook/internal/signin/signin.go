// Package signin keeps the portal's sessions, and signs the links that begin them.
//
// A session or a link stands on an API token, and ends when that token is
// revoked. Both work in every process that shares the control store, which
// holds nothing from which either could be made.
package signin

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"embed"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/migrate"
)

//go:embed migrations
var migrations embed.FS

// SessionLife is how long a session lasts, whether or not it is used.
const SessionLife = 8 * time.Hour

// BuiltInAdmin names the admin token that a process is given, which is not stored.
const BuiltInAdmin = "admin"

// ErrInvalid means that a session or a link is unknown, altered or expired, or that its token has ended.
var ErrInvalid = errors.New("not valid, or no longer")

// Pass is what a session or a link stands for.
type Pass struct {
	// Token is the name of an API token.
	Token string
	// Tenant, if set, keeps the pass to what that tenant may see. The caller
	// vouches that the token may see as much.
	Tenant string
}

// Desk hands out sessions and links, and checks them.
type Desk struct {
	db         *sql.DB
	tokens     *store.Store
	adminToken string

	mu   sync.Mutex
	keys map[string]signingKey // by the name of a token
}

// Open brings the package's tables up to date.
func Open(ctx context.Context, db *sql.DB, tokens *store.Store, adminToken string) (*Desk, error) {
	return &Desk{db: db, tokens: tokens, adminToken: adminToken, keys: map[string]signingKey{}}, migrate.Up(ctx, db, "signin", migrations)
}

// grant reads the store every time, so that a revocation needs no message between processes.
func (d *Desk) grant(ctx context.Context, p Pass) (grant store.Grant, err error) {
	if p.Token == BuiltInAdmin {
		grant = store.Grant{Name: BuiltInAdmin, Role: store.RoleAdmin}
	} else if grant, err = d.tokens.Granted(ctx, p.Token); errors.Is(err, store.ErrNotFound) {
		return grant, ErrInvalid
	}
	if p.Tenant != "" {
		grant = store.Grant{Name: grant.Name, Role: store.RoleTenant, Tenant: p.Tenant}
	}
	return grant, err
}

// bound mixes the built-in admin token into whatever stands on it, since that
// token is not revoked but replaced.
func (d *Desk) bound(text, token string) []byte {
	mac := hmac.New(sha256.New, []byte(text))
	if token == BuiltInAdmin {
		mac.Write([]byte(d.adminToken))
	}
	return mac.Sum([]byte(text))
}

func digest(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// Begin starts a session, and returns the secret for its cookie.
func (d *Desk) Begin(ctx context.Context, p Pass, now time.Time) (secret string, err error) {
	secret = rand.Text()
	if _, err = d.db.ExecContext(ctx, `DELETE FROM signin_sessions WHERE expires_us <= $1`, now.UnixMicro()); err == nil {
		_, err = d.db.ExecContext(ctx, `INSERT INTO signin_sessions (sha256, token, tenant, binding, expires_us) VALUES ($1, $2, $3, $4, $5)`,
			digest([]byte(secret)), p.Token, p.Tenant, digest(d.bound(secret, p.Token)), now.Add(SessionLife).UnixMicro())
	}
	if err != nil {
		return "", fmt.Errorf("begin a session: %w", err)
	}
	return secret, nil
}

// Resume returns what a session grants, or [ErrInvalid].
func (d *Desk) Resume(ctx context.Context, secret string, now time.Time) (store.Grant, error) {
	var p Pass
	var binding string
	err := d.db.QueryRowContext(ctx, `SELECT token, tenant, binding FROM signin_sessions WHERE sha256 = $1 AND expires_us > $2`,
		digest([]byte(secret)), now.UnixMicro()).Scan(&p.Token, &p.Tenant, &binding)
	switch {
	case errors.Is(err, sql.ErrNoRows), err == nil && binding != digest(d.bound(secret, p.Token)):
		return store.Grant{}, ErrInvalid
	case err != nil:
		return store.Grant{}, fmt.Errorf("read a session: %w", err)
	}
	return d.grant(ctx, p)
}

// End ends a session, if there is one.
func (d *Desk) End(ctx context.Context, secret string) error {
	if _, err := d.db.ExecContext(ctx, `DELETE FROM signin_sessions WHERE sha256 = $1`, digest([]byte(secret))); err != nil {
		return fmt.Errorf("end a session: %w", err)
	}
	return nil
}
