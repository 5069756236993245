// Package signin keeps the portal's sessions, and signs the links that begin them.
//
// A session or a link is derived from an API token, and ends when that token is
// revoked or its tenant is deleted. Both work in every process that shares the control store, which
// holds only digests and public keys, so a copy of it cannot sign anyone in.
package signin

import (
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"embed"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

//go:embed migrations
var migrations embed.FS

// SessionLife is how long a session lasts, whether or not it is used.
const SessionLife = 8 * time.Hour

// BuiltInAdmin names the admin token that a process is given, which is not stored.
const BuiltInAdmin = "admin"

// ErrInvalid means that a session or a link is unknown, altered or expired, or that its token has ended.
var ErrInvalid = errors.New("not valid, or no longer")

// Identity is whom a session or a link signs in.
type Identity struct {
	// Token is the name of an API token.
	Token string
	// Tenant, if set, narrows the identity to what that tenant may see. The
	// caller must have checked that the token may see the tenant.
	Tenant string
	// ChangesKeys lets the tenant change its keys. It is not stored: the signature or the session's binding covers it.
	ChangesKeys bool
}

// Store issues sessions and links, and checks them.
type Store struct {
	db         *sql.DB
	tokens     *tokens.Store
	adminToken string

	mu   sync.Mutex
	keys map[string]signingKey // by the name of a token
}

// Open brings the package's tables up to date.
func Open(ctx context.Context, db *sql.DB, tokens *tokens.Store, adminToken string) (*Store, error) {
	return &Store{db: db, tokens: tokens, adminToken: adminToken, keys: map[string]signingKey{}}, migrate.Up(ctx, db, "signin", migrations)
}

// grant returns what an identity may do. It reads the token every time, so that a revocation needs no message between processes.
func (s *Store) grant(ctx context.Context, who Identity) (grant tokens.Grant, err error) {
	if who.Token == BuiltInAdmin {
		grant = tokens.Grant{Name: BuiltInAdmin, Role: tokens.RoleAdmin}
	} else if grant, err = s.tokens.Granted(ctx, who.Token); errors.Is(err, sqlrows.ErrNotFound) {
		return grant, ErrInvalid
	}
	if who.Tenant != "" {
		grant = tokens.Grant{Name: grant.Name, Role: tokens.RoleTenant, Tenant: who.Tenant, ChangesKeys: who.ChangesKeys}
	}
	return grant, err
}

// bind appends a MAC to text. For the built-in admin the MAC covers the admin token itself.
// That token cannot be revoked, so replacing it is what ends its sessions and links.
// It also covers the tenant's generation, so that deleting the tenant ends them for good.
func (s *Store) bind(ctx context.Context, text string, who Identity) ([]byte, error) {
	mac := hmac.New(sha256.New, []byte(text))
	if who.Token == BuiltInAdmin {
		mac.Write([]byte(s.adminToken))
	}
	if who.Tenant != "" {
		generation, err := s.tokens.Generation(ctx, who.Tenant)
		if err != nil {
			return nil, err
		} else if generation > 0 {
			mac.Write(fmt.Appendf(nil, "\x00%d", generation))
		}
	}
	if who.ChangesKeys {
		mac.Write([]byte("\x00keys"))
	}
	return mac.Sum([]byte(text)), nil
}

// grantBound returns the grant of the identity that text was bound to, with or without ChangesKeys, or [ErrInvalid].
func (s *Store) grantBound(ctx context.Context, text string, who Identity, matches func(bound []byte) bool) (tokens.Grant, error) {
	for _, who.ChangesKeys = range []bool{false, true} {
		if bound, err := s.bind(ctx, text, who); err != nil {
			return tokens.Grant{}, fmt.Errorf("check a session or a link: %w", err)
		} else if matches(bound) {
			return s.grant(ctx, who)
		}
	}
	return tokens.Grant{}, ErrInvalid
}

func digest(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// StartSession starts a session, and returns the secret for its cookie.
func (s *Store) StartSession(ctx context.Context, who Identity, now time.Time) (secret string, err error) {
	secret = rand.Text()
	bound, err := s.bind(ctx, secret, who)
	if err == nil {
		_, err = s.db.ExecContext(ctx, `DELETE FROM signin_sessions WHERE expires_us <= $1`, now.UnixMicro())
	}
	if err == nil {
		_, err = s.db.ExecContext(ctx, `INSERT INTO signin_sessions (sha256, token, tenant, binding, expires_us) VALUES ($1, $2, $3, $4, $5)`,
			digest([]byte(secret)), who.Token, who.Tenant, digest(bound), now.Add(SessionLife).UnixMicro())
	}
	if err != nil {
		return "", fmt.Errorf("begin a session: %w", err)
	}
	return secret, nil
}

// CheckSession returns what a session grants, or [ErrInvalid].
func (s *Store) CheckSession(ctx context.Context, secret string, now time.Time) (tokens.Grant, error) {
	var who Identity
	var binding string
	err := s.db.QueryRowContext(ctx, `SELECT token, tenant, binding FROM signin_sessions WHERE sha256 = $1 AND expires_us > $2`,
		digest([]byte(secret)), now.UnixMicro()).Scan(&who.Token, &who.Tenant, &binding)
	if errors.Is(err, sql.ErrNoRows) {
		return tokens.Grant{}, ErrInvalid
	} else if err != nil {
		return tokens.Grant{}, fmt.Errorf("read a session: %w", err)
	}
	return s.grantBound(ctx, secret, who, func(bound []byte) bool { return binding == digest(bound) })
}

// EndSession ends a session, if there is one.
func (s *Store) EndSession(ctx context.Context, secret string) error {
	if _, err := s.db.ExecContext(ctx, `DELETE FROM signin_sessions WHERE sha256 = $1`, digest([]byte(secret))); err != nil {
		return fmt.Errorf("end a session: %w", err)
	}
	return nil
}

const (
	// LinkPath is the path of a link in the portal. The ticket follows it.
	LinkPath = "/portal/enter?ticket="
	// MaxLinkLife is the longest that a link can be made to last.
	MaxLinkLife = 24 * time.Hour
	// keyUse is how long a key is used to sign. Its public half is kept for MaxLinkLife more, to check links.
	keyUse = time.Hour
)

// A ticket is its format's version, a key's id, its expiry in Unix seconds, a
// tenant and a signature. It names no token, since a tenant can read it.
var ticketFormat = regexp.MustCompile(`^(1\.([A-Z2-7]{12})\.(\d{1,12})\.([\w-]{0,400}))\.([\w-]{86})$`)

var encoding = base64.RawURLEncoding.Strict()

type signingKey struct {
	id      string
	private ed25519.PrivateKey
	until   time.Time
}

// SignLink returns a path that signs in whoever opens it, any number of times within
// life. Only the first link of a token in an hour writes to the store.
func (s *Store) SignLink(ctx context.Context, who Identity, now time.Time, life time.Duration) (string, error) {
	if life <= 0 || life > MaxLinkLife {
		return "", fmt.Errorf("a link can last up to %v, and not %v", MaxLinkLife, life)
	}
	key, err := s.key(ctx, who.Token, now)
	if err != nil {
		return "", fmt.Errorf("sign a link: %w", err)
	}
	claim := fmt.Sprintf("1.%s.%d.%s", key.id, now.Add(life).Unix(), encoding.EncodeToString([]byte(who.Tenant)))
	bound, err := s.bind(ctx, claim, who)
	if err != nil {
		return "", fmt.Errorf("sign a link: %w", err)
	}
	return LinkPath + claim + "." + encoding.EncodeToString(ed25519.Sign(key.private, bound)), nil
}

func (s *Store) key(ctx context.Context, token string, now time.Time) (signingKey, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if key := s.keys[token]; now.Before(key.until) {
		return key, nil
	}
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return signingKey{}, err
	}
	key := signingKey{rand.Text()[:12], private, now.Add(keyUse)}
	if _, err := s.db.ExecContext(ctx, `DELETE FROM signin_keys WHERE expires_us <= $1`, now.UnixMicro()); err != nil {
		return key, err
	}
	if _, err := s.db.ExecContext(ctx, `INSERT INTO signin_keys (id, token, public_key, expires_us) VALUES ($1, $2, $3, $4)`,
		key.id, token, encoding.EncodeToString(public), key.until.Add(MaxLinkLife).UnixMicro()); err != nil {
		return key, err
	}
	s.keys[token] = key
	return key, nil
}

// CheckLink returns what a link's ticket grants, or [ErrInvalid].
func (s *Store) CheckLink(ctx context.Context, ticket string, now time.Time) (tokens.Grant, error) {
	parts := ticketFormat.FindStringSubmatch(ticket)
	if parts == nil {
		return tokens.Grant{}, ErrInvalid
	}
	claim, id := parts[1], parts[2]
	expires, badExpiry := strconv.ParseInt(parts[3], 10, 64)
	tenant, badTenant := encoding.DecodeString(parts[4])
	signature, badSignature := encoding.DecodeString(parts[5])
	if errors.Join(badExpiry, badTenant, badSignature) != nil || now.Unix() > expires {
		return tokens.Grant{}, ErrInvalid
	}
	var token, stored string
	err := s.db.QueryRowContext(ctx, `SELECT token, public_key FROM signin_keys WHERE id = $1`, id).Scan(&token, &stored)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return tokens.Grant{}, fmt.Errorf("check a link: %w", err)
	}
	public, err := encoding.DecodeString(stored)
	if err != nil || len(public) != ed25519.PublicKeySize || sqlrows.Text(string(tenant)) != string(tenant) {
		return tokens.Grant{}, ErrInvalid
	}
	return s.grantBound(ctx, claim, Identity{Token: token, Tenant: string(tenant)}, func(bound []byte) bool { return ed25519.Verify(public, bound, signature) })
}
