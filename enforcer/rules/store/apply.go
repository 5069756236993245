package store

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// namedInNotice is how many objects a notice names before it only counts.
const namedInNotice = 5

// Apply makes the store hold cfg, in one snapshot or, if nothing differs, none.
// If the outcome would not be valid, the error wraps [rules.Problems].
//
// Objects that cfg lacks stay, unless opts.Prune is set or they are the
// defaults of a new store. Unless shadow_for is 0 or opts.AsWritten is set, a
// rule is enforced only through [Store.Promote]. Once enforced it stays so,
// until its mode in cfg is changed to SHADOW.
func (s *Store) Apply(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	result, err := s.write(ctx, opts, func(tx *sql.Tx, head uint64) (Result, error) {
		return planApply(ctx, tx, cfg, opts, func(objectKey) bool { return opts.Prune || head == seeded })
	})
	if err != nil {
		return Result{}, fmt.Errorf("apply the configuration: %w", err)
	}
	return result, nil
}

// planApply lists the changes that make the store hold cfg. prune says which of
// the objects that cfg lacks are deleted.
func planApply(ctx context.Context, tx *sql.Tx, cfg *rules.Config, opts Options, prune func(objectKey) bool) (Result, error) {
	stored, err := readRows(ctx, tx)
	if err != nil {
		return Result{}, err
	}
	filedInShadow, err := swapFiledModes(ctx, tx, cfg)
	if err != nil {
		return Result{}, err
	}
	var result Result
	wanted := *cfg
	if !opts.AsWritten {
		if wanted.Rules, result.Notices, err = settleModes(cfg, stored, filedInShadow); err != nil {
			return Result{}, err
		}
	}
	for _, o := range wanted.Objects() {
		key := objectKey{o.Kind, o.ID}
		if old := stored[key]; !bytes.Equal(old.body, o.Body) {
			result.Changes = append(result.Changes, old.change(key, o.Body))
		}
		delete(stored, key)
	}
	maps.DeleteFunc(stored, func(_ objectKey, r row) bool { return r.body == nil })
	var kept []objectKey
	for _, key := range slices.SortedFunc(maps.Keys(stored), objectKey.compare) {
		if prune(key) {
			result.Changes = append(result.Changes, stored[key].change(key, nil))
		} else {
			kept = append(kept, key)
		}
	}
	if len(kept) > 0 {
		result.Notices = append(result.Notices, keptNotice(kept))
	}
	return result, nil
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

// row is an object's latest version. The zero row is an object that never was.
type row struct {
	version uint64
	timeUS  int64
	body    []byte // nil if deleted
}

func (r row) change(key objectKey, body []byte) Change {
	action := Updated
	if r.body == nil {
		action = Created
	} else if body == nil {
		action = Deleted
	}
	return Change{Action: action, Kind: key.kind, ID: key.id, Version: r.version + 1, Before: r.body, After: body}
}

func readRows(ctx context.Context, tx *sql.Tx) (map[objectKey]row, error) {
	stored := map[objectKey]row{}
	return stored, eachRow(ctx, tx, `SELECT kind, id, version, time_us, body FROM rules_objects`, nil, func(rows *sql.Rows) error {
		var key objectKey
		var r row
		err := rows.Scan(&key.kind, &key.id, &r.version, &r.timeUS, &r.body)
		stored[key] = r
		return err
	})
}

func keptNotice(keys []objectKey) string {
	var names []string
	for _, key := range keys[:min(len(keys), namedInNotice)] {
		names = append(names, fmt.Sprintf("%s %q", key.kind, key.id))
	}
	if more := len(keys) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return "not in the file but still in force: " + strings.Join(names, ", ") + "; apply with --prune to delete what the file lacks"
}
