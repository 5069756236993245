package signin

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
)

const (
	// LinkPath is where the portal takes a link. The ticket follows it.
	LinkPath = "/portal/enter?ticket="
	// MaxLinkLife is the longest that a link can be made to last.
	MaxLinkLife = 24 * time.Hour
	// keyUse is how long a key signs. It is kept for MaxLinkLife more.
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

// Link returns a path that signs in whoever opens it, any number of times within
// life. Only the first link of a token in an hour writes to the store.
func (d *Desk) Link(ctx context.Context, p Pass, now time.Time, life time.Duration) (string, error) {
	if life <= 0 || life > MaxLinkLife {
		return "", fmt.Errorf("a link can last up to %v, and not %v", MaxLinkLife, life)
	}
	key, err := d.key(ctx, p.Token, now)
	if err != nil {
		return "", fmt.Errorf("sign a link: %w", err)
	}
	claim := fmt.Sprintf("1.%s.%d.%s", key.id, now.Add(life).Unix(), encoding.EncodeToString([]byte(p.Tenant)))
	return LinkPath + claim + "." + encoding.EncodeToString(ed25519.Sign(key.private, d.bound(claim, p.Token))), nil
}

func (d *Desk) key(ctx context.Context, token string, now time.Time) (signingKey, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if key := d.keys[token]; now.Before(key.until) {
		return key, nil
	}
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return signingKey{}, err
	}
	key := signingKey{rand.Text()[:12], private, now.Add(keyUse)}
	if _, err := d.db.ExecContext(ctx, `DELETE FROM signin_keys WHERE expires_us <= $1`, now.UnixMicro()); err != nil {
		return key, err
	}
	if _, err := d.db.ExecContext(ctx, `INSERT INTO signin_keys (id, token, public_key, expires_us) VALUES ($1, $2, $3, $4)`,
		key.id, token, encoding.EncodeToString(public), key.until.Add(MaxLinkLife).UnixMicro()); err != nil {
		return key, err
	}
	d.keys[token] = key
	return key, nil
}

// Check returns what a link's ticket grants, or [ErrInvalid].
func (d *Desk) Check(ctx context.Context, ticket string, now time.Time) (store.Grant, error) {
	parts := ticketFormat.FindStringSubmatch(ticket)
	if parts == nil {
		return store.Grant{}, ErrInvalid
	}
	claim, id := parts[1], parts[2]
	expires, badExpiry := strconv.ParseInt(parts[3], 10, 64)
	tenant, badTenant := encoding.DecodeString(parts[4])
	signature, badSignature := encoding.DecodeString(parts[5])
	if errors.Join(badExpiry, badTenant, badSignature) != nil || now.Unix() > expires {
		return store.Grant{}, ErrInvalid
	}
	var token, stored string
	err := d.db.QueryRowContext(ctx, `SELECT token, public_key FROM signin_keys WHERE id = $1`, id).Scan(&token, &stored)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return store.Grant{}, fmt.Errorf("check a link: %w", err)
	}
	public, err := encoding.DecodeString(stored)
	if err != nil || len(public) != ed25519.PublicKeySize || !ed25519.Verify(public, d.bound(claim, token), signature) {
		return store.Grant{}, ErrInvalid
	}
	return d.grant(ctx, Pass{token, string(tenant)})
}
