// Package controldb is the database that the control plane's packages share: its
// migrations, the current snapshot number, and the lock that writers take turns on.
//
// Any number of processes may share one database, on SQLite or PostgreSQL. Only one
// of them writes at a time, so a reader that sees a snapshot number has seen every
// change up to it. The package does not know what the other tables mean.
package controldb

import (
	"context"
	"database/sql"
	"embed"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

//go:embed migrations/*.sql
var migrations embed.FS

// FirstSnapshot is the number of the snapshot that holds a new store's defaults.
const FirstSnapshot = 1

// DB is the control store, with its tables up to date. It is safe for concurrent use.
type DB struct {
	*sql.DB
	// writers queues this process's writers, which would otherwise hold every
	// connection of the pool while they wait for the database's lock.
	writers   Semaphore
	lastWrite atomic.Pointer[write]
}

type write struct {
	ended time.Time
	next  chan struct{} // closed when the next write has ended
}

// Open creates or upgrades the tables in db, which stays the caller's to close.
func Open(ctx context.Context, db *sql.DB) (*DB, error) {
	if err := migrate.Up(ctx, db, "rules", migrations); err != nil {
		return nil, err
	}
	d := &DB{DB: db, writers: make(Semaphore, 1)}
	d.lastWrite.Store(&write{next: make(chan struct{})})
	return d, nil
}

// Write runs work in a transaction that excludes every other writer, and commits
// unless work fails. head is the current snapshot number.
func (d *DB) Write(ctx context.Context, work func(tx *sql.Tx, head uint64) error) error {
	return d.writers.Do(ctx, func() error {
		defer func() { close(d.lastWrite.Swap(&write{time.Now(), make(chan struct{})}).next) }()
		return sqlrows.Transact(ctx, d.DB, nil, func(tx *sql.Tx) error {
			var head uint64
			// The update takes the lock. SQLite has no SELECT FOR UPDATE.
			if err := tx.QueryRowContext(ctx, `UPDATE rules_head SET snapshot = snapshot RETURNING snapshot`).Scan(&head); err != nil {
				return err
			}
			return work(tx, head)
		})
	})
}

// LastWrite returns when this process last ended a [DB.Write], and a channel that
// is closed when it has ended another. It says nothing of other processes.
func (d *DB) LastWrite() (ended time.Time, next <-chan struct{}) {
	last := d.lastWrite.Load()
	return last.ended, last.next
}

// Head returns the current snapshot number.
func Head(ctx context.Context, q sqlrows.Querier) (head uint64, err error) {
	err = sqlrows.Each(ctx, q, `SELECT snapshot FROM rules_head`, nil, func(rows *sql.Rows) error { return rows.Scan(&head) })
	return head, err
}

// SetHead makes a snapshot number the current one, within a [DB.Write].
func SetHead(ctx context.Context, tx *sql.Tx, head uint64) error {
	_, err := tx.ExecContext(ctx, `UPDATE rules_head SET snapshot = $1`, int64(head))
	return err
}

// Semaphore admits as many callers at once as its capacity.
type Semaphore chan struct{}

// Do calls work once there is room, unless ctx ends first.
func (s Semaphore) Do(ctx context.Context, work func() error) error {
	select {
	case s <- struct{}{}:
		defer func() { <-s }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}
