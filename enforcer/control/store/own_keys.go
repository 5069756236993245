package store

// A tenant's own keys. Each shares the limits of a credential that the seller has made, and expires no later than that.

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// TenantActor goes before a token's name in the actor of a change that a tenant makes to its keys. No token's own name has a space.
const TenantActor = "tenant via "

const (
	// MaxListedCredentials is the most that [Store.Credentials] returns.
	MaxListedCredentials = 1000
	// maxKeysPerHour is how many keys a tenant may make or rotate in an hour. Each is a snapshot that every gateway loads.
	maxKeysPerHour = 20
)

// ErrTooManyKeys means that a tenant must first revoke a key, or wait.
var ErrTooManyKeys = errors.New("no key was made")

// Credential is one of a tenant's credentials.
type Credential struct {
	Tenant, Application, Name string
	rules.Credential
	Stored Stored
}

// Works reports whether it has not expired. zone is its tenant's.
func (c *Credential) Works(zone *time.Location, now time.Time) bool {
	return c.Expires.IsZero() || c.Expires.In(zone).After(now)
}

// ofTenant is the condition that a row is a credential of the tenant whose escaped name is $1.
const ofTenant = `kind = 'credential' AND parent IN (SELECT id FROM rules_objects WHERE kind = 'application' AND parent = $1 AND body IS NOT NULL)`

// Credentials returns a tenant's first [MaxListedCredentials], in the order of their ids.
func (s *Store) Credentials(ctx context.Context, tenant string) ([]Credential, error) {
	return credentialsOf(ctx, s.db, tenant)
}

func credentialsOf(ctx context.Context, q sqlrows.Querier, tenant string) ([]Credential, error) {
	return collectCredentials(ctx, q, selectLatest+ofTenant+` AND body IS NOT NULL ORDER BY id LIMIT $2`, rules.ChildID(tenant), MaxListedCredentials)
}

func collectCredentials(ctx context.Context, q sqlrows.Querier, query string, args ...any) ([]Credential, error) {
	stored, err := sqlrows.Collect(ctx, q, (*Stored).fields, query, args...)
	all := make([]Credential, len(stored))
	for i, o := range stored {
		// A stored credential and its id are valid.
		names, c := strings.Split(o.ID, "/"), &all[i]
		c.Tenant, _ = url.PathUnescape(names[0])
		c.Application, _ = url.PathUnescape(names[1])
		c.Name, _ = url.PathUnescape(names[2])
		c.Credential, _ = rules.Decode[rules.Credential](o.Object)
		c.Stored = o
	}
	return all, err
}

// OwnKey is a key that a tenant asks for.
type OwnKey struct {
	// Name is only the part after [rules.SharesMark]. With no Application, any may be chosen.
	NewKey
	// Shares is the key whose limits it is to share. If it is empty, one is chosen.
	Shares string
	// Replaces makes it a rotation of that key, which then works for Overlap.
	Replaces bool
	Overlap  time.Duration
	// Most is how many working keys the tenant may have. Rotations may take that to twice as many.
	Most int
}

// MakeOwnKey makes a key for a tenant, and deletes those of its own making that have expired. The new credential is the last of the changes.
// If the name is taken, the error is a [StaleError].
func (s *Store) MakeOwnKey(ctx context.Context, k OwnKey, opts Options) (r Rotation, result Result, err error) {
	r.Key = keyPrefix + rand.Text()
	result, err = s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (planned Result, err error) {
		zone, err := zoneOf(ctx, tx, k.Tenant)
		if err != nil {
			return planned, err
		}
		all, err := credentialsOf(ctx, tx, k.Tenant)
		if err != nil {
			return planned, err
		}
		working := slices.DeleteFunc(slices.Clone(all), func(c Credential) bool { return c.KeySHA256 == "" || !c.Works(zone, opts.Now) })
		shared, err := k.chooseShared(ctx, tx, working)
		if err != nil {
			return planned, err
		}
		if err := k.checkRoom(ctx, tx, len(working), len(all), opts.Now); err != nil {
			return planned, err
		}
		made := NewKey{k.Tenant, shared.Application, rules.CountedAs(shared.Name) + rules.SharesMark + k.Name, k.Expires}
		if err := made.expireWith(ctx, tx, shared.Name, zone, opts.Now); err != nil {
			return planned, err
		}
		for _, c := range all {
			if rules.CountedAs(c.Name) != c.Name && !c.Works(zone, opts.Now) {
				planned.Changes = append(planned.Changes, c.Stored.change(nil))
			}
		}
		if k.Replaces {
			var expiring []controldb.Change
			expiring, r.OldExpires = expireAfter(shared.Stored, shared.Credential, zone, opts.Now.Add(k.Overlap))
			planned.Changes = append(planned.Changes, expiring...)
		}
		added, err := addKey(ctx, tx, made, r.Key, opts.Now)
		planned.Changes = append(planned.Changes, added...)
		return planned, err
	})
	if err != nil {
		return Rotation{}, result, err
	}
	return r, result, nil
}

// chooseShared returns the credential whose limits the key shares. A tenant with no working key goes on with the limits
// of the last one that it had, so that revoking them all gives it no new ones. If the seller ended that one, it gets no key.
func (k *OwnKey) chooseShared(ctx context.Context, tx *sql.Tx, working []Credential) (Credential, error) {
	for _, c := range working {
		if c.Application == cmp.Or(k.Application, c.Application) && c.Name == cmp.Or(k.Shares, c.Name) {
			return c, nil
		}
	}
	if k.Shares != "" {
		return Credential{}, fmt.Errorf("working key %.80q: %w", k.Shares, sqlrows.ErrNotFound)
	} else if len(working) > 0 {
		return Credential{}, sqlrows.Invalidf("a new key shares the limits of one that you have, and application %.80q has none; choose an application that has", k.Application)
	}
	// This is the last change to a key of the tenant's or, if it never had one, to a network.
	past, err := collectCredentials(ctx, tx, selectVersions+`(kind, id) IN (SELECT kind, id FROM rules_objects
			WHERE kind = 'credential' AND parent IN (SELECT id FROM rules_objects WHERE kind = 'application' AND parent = $1))
		ORDER BY EXISTS (SELECT 1 FROM rules_versions v WHERE v.kind = rules_versions.kind AND v.id = rules_versions.id AND v.body LIKE '%"key_sha256"%') DESC,
			snapshot DESC, body IS NULL, id LIMIT 1`, rules.ChildID(k.Tenant))
	switch {
	case len(past) == 0:
		return Credential{Application: rules.DefaultName, Name: rules.DefaultName}, err
	case past[0].Stored.Body == nil && !isTenant(past[0].Stored.Actor):
		return Credential{}, sqlrows.InvalidError("this account's provider has ended its last key, so ask there for a new one")
	}
	return past[0], err
}

func (k *OwnKey) checkRoom(ctx context.Context, tx *sql.Tx, working, credentials int, now time.Time) error {
	switch {
	case credentials >= MaxListedCredentials:
		return fmt.Errorf("%w: an account with %d credentials or more cannot make its own", ErrTooManyKeys, MaxListedCredentials)
	case k.Replaces && working >= 2*k.Most:
		return fmt.Errorf("%w: %d keys work, with those that are being replaced, which is the most; revoke an old one first", ErrTooManyKeys, working)
	case !k.Replaces && working >= k.Most:
		return fmt.Errorf("%w: the plan allows %d, and %d work; revoke one first", ErrTooManyKeys, k.Most, working)
	}
	var made int
	err := tx.QueryRowContext(ctx, `SELECT count(DISTINCT snapshot) FROM rules_versions
		WHERE (kind, id) IN (SELECT kind, id FROM rules_objects WHERE `+ofTenant+` AND time_us > $2) AND time_us > $2 AND body IS NOT NULL AND actor LIKE $3`,
		rules.ChildID(k.Tenant), now.Add(-time.Hour).UnixMicro(), TenantActor+"%").Scan(&made)
	if made >= maxKeysPerHour {
		return fmt.Errorf("%w: %d have been made within an hour, which is the most; try again later", ErrTooManyKeys, made)
	}
	return err
}

// expireWith has the key end no later than the seller last said that the shared one, or the one that this is counted as, should.
func (k *NewKey) expireWith(ctx context.Context, tx *sql.Tx, shared string, zone *time.Location, now time.Time) error {
	for _, name := range []string{shared, rules.CountedAs(shared)} {
		id := rules.ChildID(k.Tenant, k.Application, name)
		sellers, err := newest(ctx, tx, selectVersions, objectKey{rules.KindCredential, id}, `body IS NOT NULL AND actor NOT LIKE $3`, TenantActor+"%")
		if err != nil {
			return err
		}
		switch c, _ := rules.Decode[rules.Credential](sellers.Object); { // a stored credential is valid
		case c.Expires.IsZero():
		case !c.Expires.In(zone).After(now):
			return sqlrows.Invalidf("the key %.80q was given only until %s, and a new one could not outlast it; ask for another", name, c.Expires)
		case k.Expires.IsZero() || c.Expires.In(zone).Before(k.Expires.In(zone)):
			k.Expires = c.Expires
		}
	}
	return nil
}
