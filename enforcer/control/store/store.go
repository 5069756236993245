// Package store keeps the configuration in the control store, with every past version.
//
// Each committed change makes the next snapshot number, and is audited and rolled out
// in the same transaction. Every snapshot is valid as a whole, in every region. A new
// store holds [rules.Default] as snapshot 1, and no version is ever forgotten.
//
// No change enforces a rule, or tightens what is enforced, without its time in shadow,
// and none brings back a revoked key. Who may change what is the caller's to decide.
package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Store is the configuration's tables. It is safe for concurrent use.
type Store struct {
	db *controldb.DB
	// cached is a committed snapshot, so that a later one is compiled from only the changes since.
	cached atomic.Pointer[rules.Snapshot]
}

// Open returns the configuration in db, and stores the defaults if db is new.
func Open(ctx context.Context, db *controldb.DB) (*Store, error) {
	s := &Store{db: db}
	if err := s.seed(ctx); err != nil {
		return nil, fmt.Errorf("store the default configuration: %w", err)
	}
	if err := s.deriveApplied(ctx); err != nil {
		return nil, fmt.Errorf("find what config files have written: %w", err)
	}
	return s, nil
}

// seed stores the defaults as ordinary objects, so that no reader has a special
// case for an empty store. Nobody chose them, so they are not audited.
func (s *Store) seed(ctx context.Context) error {
	return s.db.Write(ctx, func(tx *sql.Tx, head uint64) error {
		if head > 0 {
			return nil
		}
		var changes []controldb.Change
		for _, o := range rules.Default().Objects() {
			changes = append(changes, controldb.Change{Kind: o.Kind, ID: o.ID, Version: 1, After: o.Body})
		}
		return writeVersions(ctx, tx, controldb.FirstSnapshot, audit.Author{Now: time.Unix(0, 0)}, changes)
	})
}

// changesSince returns the current snapshot number, and the objects that take
// snapshot since to it; those with no body were deleted. Since 0 gives every
// object that exists. A number that the store has not reached, as after a
// restore from a backup, is [sqlrows.ErrNotFound].
func changesSince(ctx context.Context, q sqlrows.Querier, since uint64) (number uint64, objects []rules.Object, err error) {
	// One statement sees one state of the database, at any isolation level.
	err = sqlrows.Each(ctx, q, `
		SELECT h.snapshot, o.kind, o.id, o.body
		FROM rules_head h LEFT JOIN rules_objects o ON o.snapshot > $1`, []any{int64(since)}, func(rows *sql.Rows) error {
		var kind, id sql.NullString
		var body []byte
		err := rows.Scan(&number, &kind, &id, &body)
		if kind.Valid && (since > 0 || body != nil) {
			objects = append(objects, rules.Object{Kind: rules.Kind(kind.String), ID: id.String, Body: body})
		}
		return err
	})
	if err == nil && since > number {
		err = errNoSnapshot(since, number)
	}
	return number, objects, err
}

func errNoSnapshot(number, head uint64) error {
	return fmt.Errorf("snapshot %d: %w; the control store has 1 to %d", number, sqlrows.ErrNotFound, head)
}

// Snapshot returns the current configuration, compiled. While nothing changes
// it costs one small query and returns the same pointer.
func (s *Store) Snapshot(ctx context.Context) (*rules.Snapshot, error) {
	snapshot, err := s.current(ctx, s.db)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	return snapshot, nil
}

func (s *Store) current(ctx context.Context, q sqlrows.Querier) (*rules.Snapshot, error) {
	cached := s.cached.Load()
	base := cached
	if base == nil {
		base = new(rules.Snapshot)
	} else if head, err := controldb.Head(ctx, q); err != nil || head == base.Number() {
		// Until PostgreSQL has analyzed a growing table, it may read all of it to find that nothing has changed.
		return base, err
	}
	number, objects, err := changesSince(ctx, q, base.Number())
	if errors.Is(err, sqlrows.ErrNotFound) { // the database has been put back to an earlier state
		base = new(rules.Snapshot)
		number, objects, err = changesSince(ctx, q, 0)
	}
	if err != nil || number == base.Number() {
		return base, err
	}
	next, err := compileStored(base, number, objects)
	if err == nil && !next.ChecksKeys() {
		var had bool
		had, err = controldb.HadKeys(ctx, q, number)
		next = next.CheckingKeys(had)
	}
	if err == nil {
		s.cached.CompareAndSwap(cached, next)
	}
	return next, err
}

// compileStored compiles stored objects. Its error does not wrap [rules.Problems],
// which the API would report as a fault in the caller's request.
func compileStored(base *rules.Snapshot, number uint64, objects []rules.Object) (*rules.Snapshot, error) {
	next, err := base.Apply(number, objects)
	if err != nil {
		return nil, fmt.Errorf("stored snapshot %d is not valid for this tollbook; if a newer one wrote it, upgrade: %s", number, err.Error())
	}
	return next, nil
}

// SnapshotAt compiles the configuration as it was at a snapshot number.
func (s *Store) SnapshotAt(ctx context.Context, number uint64) (*rules.Snapshot, error) {
	objects, err := s.objectsAt(ctx, number)
	if err != nil {
		return nil, fmt.Errorf("read an earlier configuration: %w", err)
	}
	return compileStored(new(rules.Snapshot), number, objects)
}

func (s *Store) objectsAt(ctx context.Context, number uint64) ([]rules.Object, error) {
	head, err := controldb.Head(ctx, s.db.DB)
	if err != nil {
		return nil, err
	}
	if number == 0 || number > head {
		return nil, errNoSnapshot(number, head)
	}
	return sqlrows.Collect(ctx, s.db, func(o *rules.Object) []any { return []any{&o.Kind, &o.ID, sqlrows.Raw(&o.Body)} }, `
		SELECT kind, id, body
		FROM (SELECT kind, id, MAX(version) AS version FROM rules_versions WHERE snapshot <= $1 GROUP BY kind, id) AS latest
		JOIN rules_versions USING (kind, id, version)
		WHERE body IS NOT NULL`, int64(number))
}
