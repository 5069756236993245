// Package store keeps the configuration in the control store, on SQLite or
// PostgreSQL, with every past version and an audit trail.
//
// Each committed change, and each step of a rollout, makes the next snapshot
// number. A change's audit entries are written in the same transaction.
// Every snapshot is valid as a whole, in every region. Any number of processes
// may share one database: writers take turns, and a reader that sees a number
// has seen all changes up to it. A new store holds [rules.Default] as snapshot 1.
//
// No change enforces a rule, or tightens what is enforced, without its time in
// shadow, and none brings back a revoked key. The package keeps the API's tokens
// but leaves it to its caller who may change what. It never forgets a version.
package store

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

//go:embed migrations/*.sql
var migrations embed.FS

// ErrNotFound means that the store has no such object, version, token or snapshot.
var ErrNotFound = errors.New("not found")

// Store is the configuration's tables. It is safe for concurrent use.
type Store struct {
	db *sql.DB
	// writing queues this process's writers, who would otherwise wait for the
	// database's lock on every connection of the pool.
	writing turns
	// cached is some committed snapshot, so that the next costs only its changes.
	cached atomic.Pointer[rules.Snapshot]
	// lastTurn lets this process's feeds see its changes without waiting for their next look.
	lastTurn atomic.Pointer[turn]
}

// turn is the end of one writer's turn.
type turn struct {
	ended time.Time
	next  chan struct{} // closed when another has ended
}

// Open creates or upgrades the tables in db, which stays the caller's to close.
func Open(ctx context.Context, db *sql.DB) (*Store, error) {
	if err := migrate.Up(ctx, db, "rules", migrations); err != nil {
		return nil, err
	}
	s := &Store{db: db, writing: make(turns, 1)}
	s.lastTurn.Store(&turn{next: make(chan struct{})})
	if err := s.seed(ctx); err != nil {
		return nil, fmt.Errorf("store the default configuration: %w", err)
	}
	if err := s.deriveFiled(ctx); err != nil {
		return nil, fmt.Errorf("find what config files have written: %w", err)
	}
	return s, nil
}

// seed stores the defaults as ordinary objects, so that no reader has a special
// case for an empty store. Nobody chose them, so they are not audited.
func (s *Store) seed(ctx context.Context) error {
	return s.inTurn(ctx, func(tx *sql.Tx, head uint64) error {
		if head > 0 {
			return nil
		}
		var changes []Change
		for _, o := range rules.Default().Objects() {
			changes = append(changes, Change{Kind: o.Kind, ID: o.ID, Version: 1, After: o.Body})
		}
		if err := writeVersions(ctx, tx, seeded, Options{Now: time.Unix(0, 0)}, changes); err != nil {
			return err
		}
		return tx.Commit()
	})
}

// seeded is the number of the snapshot that holds the defaults.
const seeded = 1

// inTurn calls write in a transaction that no other writer runs beside, with
// the current snapshot number. Unless write commits, nothing is changed.
func (s *Store) inTurn(ctx context.Context, write func(tx *sql.Tx, head uint64) error) error {
	return s.writing.do(ctx, func() error {
		defer func() { close(s.lastTurn.Swap(&turn{time.Now(), make(chan struct{})}).next) }()
		tx, err := s.db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }() // fails only if the transaction has ended
		var head uint64
		// SQLite has no SELECT FOR UPDATE.
		if err := tx.QueryRowContext(ctx, `UPDATE rules_head SET snapshot = snapshot RETURNING snapshot`).Scan(&head); err != nil {
			return err
		}
		return write(tx, head)
	})
}

// changesSince returns the current snapshot number, and the objects that take
// snapshot since to it; those with no body were deleted. Since 0 gives every
// object that exists. A number that the store has not reached, as after a
// restore from a backup, is [ErrNotFound].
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
	return fmt.Errorf("snapshot %d: %w; the control store has 1 to %d", number, ErrNotFound, head)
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
	}
	number, objects, err := changesSince(ctx, q, base.Number())
	if errors.Is(err, ErrNotFound) { // the database has been put back to an earlier state
		base = new(rules.Snapshot)
		number, objects, err = changesSince(ctx, q, 0)
	}
	if err != nil || number == base.Number() {
		return base, err
	}
	next, err := compileStored(base, number, objects)
	if err == nil && !next.ChecksKeys() {
		var had bool
		had, err = hadKeys(ctx, q, number)
		next = next.CheckingKeys(had)
	}
	if err == nil {
		s.cached.CompareAndSwap(cached, next)
	}
	return next, err
}

// compileStored keeps [rules.Problems] out of the error's chain, where they
// would pass for a fault in what the caller sent.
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

func (s *Store) objectsAt(ctx context.Context, number uint64) (objects []rules.Object, err error) {
	var head uint64
	if err := s.db.QueryRowContext(ctx, `SELECT snapshot FROM rules_head`).Scan(&head); err != nil {
		return nil, err
	}
	if number == 0 || number > head {
		return nil, errNoSnapshot(number, head)
	}
	err = sqlrows.Each(ctx, s.db, `
		SELECT kind, id, body
		FROM (SELECT kind, id, MAX(version) AS version FROM rules_versions WHERE snapshot <= $1 GROUP BY kind, id) AS latest
		JOIN rules_versions USING (kind, id, version)
		WHERE body IS NOT NULL`, []any{int64(number)}, func(rows *sql.Rows) error {
		var o rules.Object
		err := rows.Scan(&o.Kind, &o.ID, (*[]byte)(&o.Body))
		objects = append(objects, o)
		return err
	})
	return objects, err
}
