package store

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Condition is what an object must be for a change to it to go ahead. The zero Condition always holds.
type Condition struct {
	Absent  bool
	Present bool
	// Versions, unless nil, lists the versions that the object may be at.
	Versions []uint64
}

func (c Condition) holds(o Stored) bool {
	if o.Body == nil {
		return !c.Present && c.Versions == nil
	}
	return !c.Absent && (c.Versions == nil || slices.Contains(c.Versions, o.Version))
}

// StaleError means that a [Condition] did not hold.
type StaleError struct {
	Current Stored // with no body if the object does not exist
}

func (e *StaleError) Error() string {
	if e.Current.Body == nil {
		return fmt.Sprintf("%s %.80q does not exist", e.Current.Kind, e.Current.ID)
	}
	return fmt.Sprintf("%s %.80q exists, at version %d", e.Current.Kind, e.Current.ID, e.Current.Version)
}

// edit is [Store.write] for one object. It calls plan once opts.Permit and opts.If allow the
// change. It reads no other object, so its cost does not grow with the store.
func (s *Store) edit(ctx context.Context, key objectKey, opts Options, mustExist bool, plan func(tx *sql.Tx, old Stored) (Result, error)) (Result, error) {
	return s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		old, err := latest(ctx, tx, key)
		if err == nil && old.Body != nil && opts.Permit != nil {
			// A StaleError reveals the object, so permission is checked first.
			err = opts.Permit(old.change(old.Body))
		}
		switch {
		case err != nil:
			return Result{}, err
		case mustExist && old.Body == nil:
			return Result{}, errNoObject(key.kind, key.id)
		case !opts.If.holds(old):
			return Result{}, &StaleError{old}
		}
		return plan(tx, old)
	})
}

// Put creates or replaces one object. It makes a version even of the same body,
// so that of several writes under one condition exactly one succeeds.
//
// A rule with no mode keeps the one it has, and only [Store.Promote] enforces one.
func (s *Store) Put(ctx context.Context, o rules.Object, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{o.Kind, o.ID}, opts, false, func(_ *sql.Tx, old Stored) (Result, error) {
		return replace(old, o, false)
	})
}

// RollBack makes an earlier version's body the next version, under the same
// checks as [Store.Put]. A rule that is not enforced now comes back in shadow.
func (s *Store) RollBack(ctx context.Context, kind rules.Kind, id string, version uint64, opts Options) (Result, error) {
	key := objectKey{kind, id}
	return s.edit(ctx, key, opts, false, func(tx *sql.Tx, old Stored) (Result, error) {
		earlier, err := newest(ctx, tx, selectVersions, key, "version = $3", int64(version))
		switch {
		case err != nil:
			return Result{}, err
		case earlier.Version == 0:
			return Result{}, fmt.Errorf("version %d of %w", version, errNoObject(kind, id))
		case earlier.Body == nil:
			return Result{}, sqlrows.Invalidf("version %d of %s %.80q is its deletion; choose another, or delete it", version, kind, id)
		}
		return replace(old, earlier.Object, true)
	})
}

// RollBackRollout gives each of a rollout's rules, everywhere and at once, the body
// that all regions last had. Rules that have been edited since are left alone, and named in a notice.
//
// While some region still runs that body it needs no time in shadow. Once the
// rollout has reached them all, the checks of [Store.RollBack] apply.
func (s *Store) RollBackRollout(ctx context.Context, id uint64, opts Options) (Result, error) {
	return s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		changes, skipped, everywhere, err := rollouts.Revert(ctx, tx, id, opts.Author())
		result := Result{Changes: changes, Notices: skipped.Notices(), skipsShadow: !everywhere, skipsWaves: true}
		for i := 0; i < len(changes) && err == nil; i++ {
			if c := &changes[i]; everywhere && c.After != nil {
				var notices []string
				c.After, notices, err = keepMode(c.Old(), c.New(), true)
				result.Notices = append(result.Notices, notices...)
			}
		}
		return result, err
	})
}

// replace plans a new version of an object. It keeps what only [Store.Promote], [Store.SetEnforcement]
// and [Store.EditTenants] may change: a rule's mode, enforce_off, and a tenant's own_cap and funds.
func replace(old Stored, o rules.Object, rollingBack bool) (result Result, err error) {
	switch o.Kind {
	case rules.KindRule:
		o.Body, result.Notices, err = keepMode(old.Object, o, rollingBack)
	case rules.KindTenant:
		o.Body, result.Notices = keepOwnFields(old.Object, o)
	case rules.KindSettings:
		var was, settings rules.Settings
		if was, settings, err = rules.DecodeBoth[rules.Settings](old.Object, o); settings.EnforceOff != was.EnforceOff {
			result.Notices = []string{"enforce_off stays as it was; only `tollbook enforce` changes it"}
		}
		settings.EnforceOff = was.EnforceOff
		o.Body = encode(settings)
	case rules.KindCredential:
		var credential rules.Credential
		credential, err = rules.Decode[rules.Credential](o)
		credential.KeySHA256 = strings.ToLower(credential.KeySHA256)
		o.Body = encode(credential)
	}
	change := old.change(o.Body)
	if rollingBack {
		change.Action = audit.RolledBack
	}
	result.Changes = []controldb.Change{change}
	return result, err
}

// Delete removes one object, unless others refer to it. A tenant takes its applications, keys and tokens with it.
func (s *Store) Delete(ctx context.Context, kind rules.Kind, id string, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{kind, id}, opts, true, func(tx *sql.Tx, old Stored) (Result, error) {
		if kind == rules.KindTenant {
			return s.deleteTenant(ctx, tx, old)
		}
		result := Result{Changes: []controldb.Change{old.change(nil)}}
		if kind == rules.KindSettings {
			return result, sqlrows.InvalidError("the settings can be emptied but not deleted")
		}
		if keyID(old.Object) != "" {
			result.Notices = []string{"its key is not revoked, so a roll back or `apply --overwrite` can bring it back; `tollbook keys revoke` is final"}
		}
		return result, nil
	})
}

var settingsKey = objectKey{rules.KindSettings, rules.SettingsID}

func storedSettings(ctx context.Context, q sqlrows.Querier) (rules.Settings, error) {
	o, err := latest(ctx, q, settingsKey)
	if err != nil {
		return rules.Settings{}, err
	}
	return rules.Decode[rules.Settings](o.Object)
}
