package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// keyPrefix lets a person, or a scanner of leaks, recognize an API key.
const keyPrefix = "tbk_"

func digestOf(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// NewKey says where a new key goes, and how long it lasts.
type NewKey struct {
	Tenant, Application, Name string
	Expires                   rules.Expiry
}

func (k NewKey) applicationID() string { return rules.ChildID(k.Tenant, k.Application) }
func (k NewKey) id() string            { return rules.ChildID(k.Tenant, k.Application, k.Name) }

func (k NewKey) body(key string) []byte {
	return encode(rules.Credential{KeySHA256: digestOf(key), Expires: k.Expires})
}

// checkExpiry refuses a key that would never work. zone is nil if the tenant is not valid, which validation reports.
func (k NewKey) checkExpiry(zone *time.Location, now time.Time) error {
	if zone != nil && !k.Expires.IsZero() && !k.Expires.In(zone).After(now) {
		return sqlrows.Invalidf("the expiry %s has passed, so the key would never work; give a later one", k.Expires)
	}
	return nil
}

// CreateKey makes a credential with a new key, and its application if there is
// none. Only the key's hash is stored. If the name is taken, the error is a [StaleError].
func (s *Store) CreateKey(ctx context.Context, k NewKey, opts Options) (key string, result Result, err error) {
	key = keyPrefix + rand.Text()
	result, err = s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		if opts.OwnTenants {
			if err := checkMaker(ctx, tx, k.Tenant, opts.Actor); err != nil {
				return Result{}, err
			}
		}
		changes, err := addKey(ctx, tx, k, key, opts.Now)
		return Result{Changes: changes}, err
	})
	if err != nil {
		return "", result, err
	}
	return key, result, nil
}

// addKey plans a new credential, which is the last of the changes.
func addKey(ctx context.Context, tx *sql.Tx, k NewKey, key string, now time.Time) (changes []controldb.Change, err error) {
	old, err := latest(ctx, tx, objectKey{rules.KindCredential, k.id()})
	if err != nil {
		return nil, err
	} else if old.Body != nil {
		return nil, &StaleError{old}
	}
	if !k.Expires.IsZero() {
		zone, err := zoneOf(ctx, tx, k.Tenant)
		if err = cmp.Or(err, k.checkExpiry(zone, now)); err != nil {
			return nil, err
		}
	}
	parent, err := latest(ctx, tx, objectKey{rules.KindApplication, k.applicationID()})
	if parent.Body == nil {
		changes = append(changes, parent.change([]byte("{}")))
	}
	return append(changes, old.change(k.body(key))), err
}

// zoneOf returns a tenant's time zone, or UTC if there is no such tenant.
func zoneOf(ctx context.Context, tx *sql.Tx, id string) (*time.Location, error) {
	stored, err := latest(ctx, tx, objectKey{rules.KindTenant, id})
	if err != nil {
		return nil, err
	}
	tenant, err := rules.Decode[rules.Tenant](stored.Object)
	if err != nil {
		return nil, err
	}
	return time.LoadLocation(tenant.Timezone)
}

// Rotation is a new key, and when the one that it replaces stops working.
type Rotation struct {
	Key        string
	OldExpires time.Time
}

// RotateKey makes a new key beside the credential named old, and has that one expire after an overlap,
// in one snapshot. An earlier expiry stays. If the new name is taken, the error is a [StaleError].
func (s *Store) RotateKey(ctx context.Context, old string, k NewKey, overlap time.Duration, opts Options) (r Rotation, result Result, err error) {
	r.Key = keyPrefix + rand.Text()
	result, err = s.edit(ctx, objectKey{rules.KindCredential, rules.ChildID(k.Tenant, k.Application, old)}, opts, true, func(tx *sql.Tx, stored Stored) (planned Result, err error) {
		credential, err := rules.Decode[rules.Credential](stored.Object)
		if err != nil {
			return planned, err
		} else if credential.KeySHA256 == "" {
			return planned, sqlrows.Invalidf("credential %.80q is a network, and has no key to rotate", stored.ID)
		}
		zone, err := zoneOf(ctx, tx, k.Tenant)
		if err != nil {
			return planned, err
		}
		planned.Changes, r.OldExpires = expireAfter(stored, credential, zone, opts.Now.Add(overlap))
		added, err := addKey(ctx, tx, k, r.Key, opts.Now)
		planned.Changes = append(planned.Changes, added...)
		return planned, err
	})
	if err != nil {
		return Rotation{}, result, err
	}
	return r, result, nil
}

// expireAfter plans that a key expires at a time, unless it does before, and returns when it then does.
func expireAfter(stored Stored, c rules.Credential, zone *time.Location, ends time.Time) (changes []controldb.Change, _ time.Time) {
	if c.Expires.IsZero() || ends.Before(c.Expires.In(zone)) {
		c.Expires = rules.ExpiryAt(ends)
		changes = []controldb.Change{stored.change(encode(c))}
	}
	return changes, c.Expires.In(zone).UTC()
}

// RevokeKey deletes a credential, and bars its key from every credential for good. If the
// credential was deleted already, its last key is barred. Revoking it again does nothing.
// Unless a tenant asks, the keys that share its limits are revoked too, even if it had been before.
func (s *Store) RevokeKey(ctx context.Context, id string, opts Options) (Result, error) {
	key := objectKey{rules.KindCredential, id}
	return s.edit(ctx, key, opts, false, func(tx *sql.Tx, old Stored) (Result, error) {
		last, err := newest(ctx, tx, selectVersions, key, "body IS NOT NULL")
		switch {
		case err != nil:
			return Result{}, err
		case last.Body == nil:
			return Result{}, errNoObject(key.kind, id)
		case keyID(last.Object) == "":
			return Result{}, sqlrows.Invalidf("credential %.80q is a network, and has no key to revoke; delete it instead", id)
		}
		revoked, err := revokedAmong(ctx, tx, []rules.Object{last.Object})
		var changes []controldb.Change
		if err == nil && !isTenant(opts.Actor) {
			changes, err = revokeSharers(ctx, tx, id)
		}
		if err != nil || revoked[id] {
			return Result{Changes: changes}, err
		}
		changes = append(changes, controldb.Change{Action: audit.Revoked, Kind: key.kind, ID: id, Version: old.Version + 1, Before: last.Body})
		if old.Body != nil {
			return Result{Changes: changes}, nil
		} else if isTenant(opts.Actor) { // it would then pass for a key that the tenant had ended, and may replace
			return Result{}, errNoObject(key.kind, id)
		}
		// The key may have been given to another credential since, where it would go on working.
		current, err := s.current(ctx, tx)
		if err != nil {
			return Result{}, err
		}
		hash, _ := hex.DecodeString(keyID(last.Object)) // a stored credential is valid
		if holder := current.KeyOwner(hash); holder != nil {
			return Result{}, sqlrows.Invalidf("the key of %.80q now belongs to credential %q; revoke that one", id, rules.ChildID(holder.Tenant, holder.Application, holder.Credential))
		}
		return Result{Changes: changes}, nil
	})
}

// keyIDDigits is how much of a hash nodes compare. Hashes that agree in it are one key.
const keyIDDigits = 32

// keyID returns "" for anything but a credential with a key.
func keyID(o rules.Object) string {
	if o.Kind != rules.KindCredential {
		return ""
	}
	credential, _ := rules.Decode[rules.Credential](o) // validation reports a bad body
	if len(credential.KeySHA256) < keyIDDigits {
		return ""
	}
	return strings.ToLower(credential.KeySHA256[:keyIDDigits])
}

// revokedAmong returns the ids of the credentials whose keys are revoked.
func revokedAmong(ctx context.Context, tx *sql.Tx, objects []rules.Object) (map[string]bool, error) {
	holders, revoked := map[string][]string{}, map[string]bool{}
	for _, o := range objects {
		if key := keyID(o); key != "" {
			holders[key] = append(holders[key], o.ID)
		}
	}
	for keys := range slices.Chunk(slices.Collect(maps.Keys(holders)), keysPerQuery) {
		var w sqlrows.Where
		sqlrows.In(&w, "key_id", keys)
		found, err := sqlrows.Collect(ctx, tx, sqlrows.One[string], `SELECT key_id FROM revoked_keys WHERE `+w.SQL(), w.Args...)
		if err != nil {
			return nil, err
		}
		for _, key := range found {
			for _, id := range holders[key] {
				revoked[id] = true
			}
		}
	}
	return revoked, nil
}

func checkRevoked(ctx context.Context, tx *sql.Tx, objects []rules.Object) error {
	revoked, err := revokedAmong(ctx, tx, objects)
	for id := range revoked {
		return sqlrows.Invalidf("the key of credential %.80q has been revoked, which is final; make a new one with `tollbook keys create`", id)
	}
	return err
}

// firstKeyNotices warn that bearer tokens which were meant for the upstream will be taken for keys.
func firstKeyNotices(current, next *rules.Snapshot) []string {
	identity := next.Settings().Identity
	if current.ChecksKeys() || !next.ChecksKeys() || identity != nil && len(identity.KeyHeaders) > 0 {
		return nil
	}
	if len(next.Issuers()) > 0 { // bearer tokens are tollbook's already
		return []string{"this is the first API key: from now on a request gets 401 if it has an X-Api-Key that is not one of tollbook's keys"}
	}
	return []string{"this is the first API key: from now on a request gets 401 if its X-Api-Key, or else its Authorization: Bearer, " +
		"is not one of tollbook's keys; if callers send bearer tokens meant for the upstream, set identity.key_headers to [X-Api-Key]"}
}
