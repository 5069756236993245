package store

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/base32"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// signUpRetries is how long a retry of a sign-up is given its key again.
const signUpRetries = 24 * time.Hour

// ErrSignedUp means that a sign-up's id has been used, and that its answer cannot be given again.
var ErrSignedUp = errors.New("has been used already")

// SignUp asks for a new tenant with its first key.
type SignUp struct {
	// ID is the caller's own name for this sign-up, which a retry repeats.
	ID string
	// Secret is the caller's token. It is not stored, and the key cannot be worked out again without it.
	Secret string
	Key    NewKey
	Tenant rules.Tenant
}

// SignUp makes a tenant as [Store.Provision] does, and its first key, in one snapshot.
// A retry changes nothing, and returns the same key.
func (s *Store) SignUp(ctx context.Context, up SignUp, opts Options) (key string, result Result, err error) {
	if !rules.IsName(up.ID) {
		return "", result, sqlrows.InvalidError("a sign-up needs an id of 1 to 256 bytes of printable text, so that a retry makes nothing twice")
	}
	request := digestOf(fmt.Sprintf("%q %q %s", up.Key.id(), up.Key.Expires, encode(up.Tenant)))
	result, err = s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		var earlier string
		var at time.Time
		salt := rand.Text()
		err := tx.QueryRowContext(ctx, `SELECT request, salt, time_us FROM signups WHERE actor = $1 AND id = $2`, opts.Actor, up.ID).Scan(&earlier, &salt, sqlrows.Time(&at))
		switch key = deriveKey(up.Secret, salt); {
		case errors.Is(err, sql.ErrNoRows):
		case err != nil:
			return Result{}, err
		case earlier != request:
			return Result{}, fmt.Errorf("the sign-up's id %.80q %w, for another request; give each its own", up.ID, ErrSignedUp)
		case opts.Now.Sub(at) > signUpRetries:
			return Result{}, fmt.Errorf("the sign-up's id %.80q %w, over 24 hours ago, so its key is not shown again", up.ID, ErrSignedUp)
		default:
			return Result{}, checkStillHeld(ctx, tx, up, key)
		}
		tenant, err := s.newTenant(ctx, tx, up.Key.Tenant, up.Tenant)
		if err != nil {
			return Result{}, err
		}
		zone, _ := time.LoadLocation(up.Tenant.Timezone) // validation reports one that is unknown
		if err := up.Key.checkExpiry(zone, opts.Now); err != nil {
			return Result{}, err
		}
		// The tenant's name is new, so its application and its credential have no earlier version.
		application := Stored{Object: rules.Object{Kind: rules.KindApplication, ID: up.Key.applicationID()}}
		credential := Stored{Object: rules.Object{Kind: rules.KindCredential, ID: up.Key.id()}}
		_, err = tx.ExecContext(ctx, `INSERT INTO signups (actor, id, request, salt, time_us) VALUES ($1, $2, $3, $4, $5)`, opts.Actor, up.ID, request, salt, opts.Now.UnixMicro())
		return Result{Changes: []controldb.Change{tenant, application.change([]byte("{}")), credential.change(up.Key.body(key))}}, err
	})
	if err != nil {
		return "", result, err
	}
	return key, result, nil
}

// deriveKey returns a key of the same form as a random one.
func deriveKey(secret, salt string) string {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(salt))
	return keyPrefix + base32.StdEncoding.EncodeToString(mac.Sum(nil))[:26]
}

// checkStillHeld keeps a retry from being given a key that no longer works.
func checkStillHeld(ctx context.Context, tx *sql.Tx, up SignUp, key string) error {
	credential, err := latest(ctx, tx, objectKey{rules.KindCredential, up.Key.id()})
	if err == nil && keyID(credential.Object) != digestOf(key)[:keyIDDigits] {
		return fmt.Errorf("the sign-up's id %.80q %w, and its key has since been revoked or cannot be shown to this token", up.ID, ErrSignedUp)
	}
	return err
}
