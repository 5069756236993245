package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	// namedInNotice is how many objects a notice names before it only counts.
	namedInNotice = 5
	// countedInNotice is how far it counts, so that a small file costs little in a large store.
	countedInNotice = 1000
)

// Apply makes the store hold cfg, in one snapshot or, if nothing differs, none.
// If the outcome would not be valid, the error wraps [rules.Problems].
//
// Objects that cfg lacks stay, unless opts.Prune is set or they are the
// defaults of a new store. Unless shadow_for is 0 or opts.AsWritten is set, a
// rule is enforced only through [Store.Promote], and tightened only by force.
// Once enforced it stays so, until its mode in cfg is changed to SHADOW.
// Credentials whose keys are revoked are left out, and enforcement stays on or off.
func (s *Store) Apply(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	return s.writeFile(ctx, cfg, opts, func(tx *sql.Tx, head uint64) (Result, error) {
		return planApply(ctx, tx, cfg, opts, pruning{all: opts.Prune || head == seeded})
	})
}

// Follow is [Store.Apply] for a file that is given at every start. While the
// file stays the same it does nothing, so a restart undoes no change that was
// made by other means. When the file has changed it is applied, and what was
// taken out of it is deleted.
func (s *Store) Follow(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	digests := map[objectKey]string{}
	for _, o := range cfg.Objects() {
		sum := sha256.Sum256(o.Body)
		digests[objectKey{o.Kind, o.ID}] = hex.EncodeToString(sum[:])
	}
	return s.writeFile(ctx, cfg, opts, func(tx *sql.Tx, head uint64) (Result, error) {
		before := map[objectKey]string{}
		err := sqlrows.Each(ctx, tx, `SELECT kind, id, digest FROM rules_followed`, nil, func(rows *sql.Rows) error {
			var key objectKey
			var digest string
			err := rows.Scan(&key.kind, &key.id, &digest)
			before[key] = digest
			return err
		})
		if err != nil || maps.Equal(before, digests) {
			return Result{}, err
		}
		if _, err := tx.ExecContext(ctx, `DELETE FROM rules_followed`); err != nil {
			return Result{}, err
		}
		for key, digest := range digests {
			if _, err := tx.ExecContext(ctx, `INSERT INTO rules_followed (kind, id, digest) VALUES ($1, $2, $3)`, string(key.kind), key.id, digest); err != nil {
				return Result{}, err
			}
		}
		return planApply(ctx, tx, cfg, opts, pruning{all: head == seeded, only: before})
	})
}

func (s *Store) writeFile(ctx context.Context, cfg *rules.Config, opts Options, plan func(tx *sql.Tx, head uint64) (Result, error)) (Result, error) {
	opts.noShadow = opts.AsWritten || shadowFor(cfg.Settings) == 0
	result, err := s.write(ctx, opts, plan)
	if err != nil {
		return Result{}, fmt.Errorf("apply the configuration: %w", err)
	}
	return result, nil
}

// pruning says which of the objects that a file lacks are deleted.
type pruning struct {
	all  bool
	only map[objectKey]string // by key; the values do not matter
}

// planApply lists the changes that make the store hold cfg.
func planApply(ctx context.Context, tx *sql.Tx, cfg *rules.Config, opts Options, prune pruning) (result Result, err error) {
	keys := slices.Collect(maps.Keys(prune.only))
	for _, o := range cfg.Objects() {
		keys = append(keys, objectKey{o.Kind, o.ID})
	}
	stored, whole, err := readAtLeast(ctx, tx, keys, prune.all)
	if err != nil {
		return result, err
	}
	wanted, notices, err := settle(ctx, tx, cfg, stored, opts)
	if err != nil {
		return result, err
	}
	var differing []rules.Object
	for _, o := range wanted.Objects() {
		if key := (objectKey{o.Kind, o.ID}); bytes.Equal(stored[key].Body, o.Body) {
			delete(stored, key)
		} else {
			differing = append(differing, o)
		}
	}
	revoked, err := revokedAmong(ctx, tx, differing)
	if err != nil {
		return result, err
	}
	var leftOut, kept []objectKey
	for _, o := range differing {
		key := objectKey{o.Kind, o.ID}
		if old := stored[key]; o.Kind == rules.KindCredential && revoked[o.ID] {
			leftOut = append(leftOut, key)
		} else {
			old.Kind, old.ID = o.Kind, o.ID
			result.Changes = append(result.Changes, old.change(o.Body))
		}
		delete(stored, key)
	}
	maps.DeleteFunc(stored, func(_ objectKey, o Stored) bool { return o.Body == nil })
	for _, key := range slices.SortedFunc(maps.Keys(stored), objectKey.compare) {
		if _, listed := prune.only[key]; listed || prune.all {
			result.Changes = append(result.Changes, stored[key].change(nil))
		} else {
			kept = append(kept, key)
		}
	}
	if len(leftOut) > 0 {
		notices = append(notices, "left out because the key has been revoked, which is final: "+named(leftOut, true)+"; take it out of the file")
	}
	if len(kept) > 0 {
		notices = append(notices, "not in the file but still in force: "+named(kept, whole)+"; apply with --prune to delete what the file lacks")
	}
	result.Notices = notices
	return result, nil
}

// settle returns cfg with what a file cannot decide: the rules' modes, and whether enforcement is on.
func settle(ctx context.Context, tx *sql.Tx, cfg *rules.Config, stored map[objectKey]Stored, opts Options) (wanted rules.Config, notices []string, err error) {
	wanted = *cfg
	filedInShadow, err := swapFiledModes(ctx, tx, cfg)
	if err == nil && !opts.AsWritten {
		wanted.Rules, notices, err = settleModes(cfg, stored, filedInShadow)
	}
	if err != nil {
		return wanted, nil, err
	}
	settings, err := decode[rules.Settings](stored[settingsKey].Object)
	if wanted.EnforceOff = settings.EnforceOff; wanted.EnforceOff {
		notices = append(notices, "enforcement is off, and stays so until: tollbook enforce on")
	}
	if dropped := droppedSettings(settings, cfg.Settings); dropped != "" && stored[settingsKey].Snapshot > seeded {
		notices = append(notices, "settings are replaced as a whole, so this file removes: "+dropped)
	}
	return wanted, notices, err
}

// droppedSettings names those whose loss can turn callers away.
func droppedSettings(was, is rules.Settings) string {
	lost := map[string]bool{
		"anonymous":       was.Anonymous != nil && is.Anonymous == nil,
		"identity":        was.Identity != nil && is.Identity == nil,
		"trusted_proxies": len(was.TrustedProxies) > 0 && len(is.TrustedProxies) == 0,
	}
	maps.DeleteFunc(lost, func(_ string, gone bool) bool { return !gone })
	return strings.Join(slices.Sorted(maps.Keys(lost)), ", ")
}

type objectKey struct {
	kind rules.Kind
	id   string
}

func (k objectKey) compare(other objectKey) int {
	if k.kind != other.kind {
		return strings.Compare(string(k.kind), string(other.kind))
	}
	return strings.Compare(k.id, other.id)
}

// readAtLeast returns the latest versions of the objects with these keys and of
// some others or, if asked, of all. whole says that the store has no more.
func readAtLeast(ctx context.Context, tx *sql.Tx, keys []objectKey, all bool) (stored map[objectKey]Stored, whole bool, err error) {
	limit := int64(len(keys) + countedInNotice)
	if all {
		limit = math.MaxInt64
	}
	found, err := selectStored(ctx, tx, `'', '' FROM rules_objects ORDER BY kind, id LIMIT $1`, []any{limit})
	stored, whole = make(map[objectKey]Stored, len(found)), int64(len(found)) < limit
	for _, o := range found {
		stored[objectKey{o.Kind, o.ID}] = o
	}
	for _, key := range keys {
		if _, read := stored[key]; err == nil && !read && !whole {
			stored[key], err = latest(ctx, tx, key)
		}
	}
	return stored, whole, err
}

// named lists the first few objects. all says that keys has every one there is.
func named(keys []objectKey, all bool) string {
	var names []string
	for _, key := range keys[:min(len(keys), namedInNotice)] {
		names = append(names, fmt.Sprintf("%s %q", key.kind, key.id))
	}
	switch more := len(keys) - len(names); {
	case more > 0 && all:
		names = append(names, fmt.Sprintf("and %d more", more))
	case more > 0:
		names = append(names, fmt.Sprintf("and at least %d more", more))
	}
	return strings.Join(names, ", ")
}
