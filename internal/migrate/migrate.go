// Package migrate brings one package's control-store tables up to date.
//
// Any number of processes may call [Up] at once: they take turns, and each
// migration runs once, in a transaction. Migrations only go forward. The package
// works on SQLite and PostgreSQL and links neither driver.
package migrate

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"regexp"
	"time"

	"github.com/gofrs/flock"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
)

// ErrNewer means that a later release of tollbook has changed the store.
var ErrNewer = errors.New("the control store is newer than this tollbook")

// The name becomes part of a table's name, which PostgreSQL cuts at 63 bytes.
var validName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

// Up applies the migrations that db lacks and notes them in the table
// <name>_migrations. They are goose SQL files such as 00001_streams.sql, at the
// root of migrations or in its "migrations" folder, where go:embed leaves them.
func Up(ctx context.Context, db *sql.DB, name string, migrations fs.FS) error {
	if err := up(ctx, db, name, migrations); err != nil {
		return fmt.Errorf("migrate the %s tables: %w", name, err)
	}
	return nil
}

func up(ctx context.Context, db *sql.DB, name string, migrations fs.FS) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("the name must match %s", validName)
	}
	if _, err := fs.Stat(migrations, "migrations"); err == nil {
		if migrations, err = fs.Sub(migrations, "migrations"); err != nil {
			return err
		}
	}
	dialect, turn, err := identify(ctx, db)
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(dialect, db, migrations,
		goose.WithTableName(name+"_migrations"),
		goose.WithSessionLocker(turn),
		goose.WithDisableGlobalRegistry(true))
	if err != nil {
		return err
	}
	// Status creates the version table under the lock. Up would create it before
	// taking the lock, and the loser of that race sleeps for a second.
	if _, err := provider.Status(ctx); err != nil {
		return err
	}
	if _, err := provider.Up(ctx); err != nil {
		return err
	}
	stored, known, err := provider.GetVersions(ctx)
	if err != nil {
		return err
	}
	if stored > known {
		return fmt.Errorf("%w: it is at version %d and this binary knows up to %d; upgrade tollbook", ErrNewer, stored, known)
	}
	return nil
}

// Exclusive runs work while no other process runs work under the same name. A process that is killed gives up its turn.
func Exclusive(ctx context.Context, db *sql.DB, name string, work func() error) error {
	path, err := SQLiteFile(ctx, db)
	if err != nil {
		return err
	}
	var conn *sql.Conn
	var turn lock.SessionLocker = fileLock{flock.New(path + "-" + name)}
	if path == "" {
		if conn, err = db.Conn(ctx); err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		turn = advisoryLock{advisoryKey ^ int64(crc32.ChecksumIEEE([]byte(name)))}
	}
	if err := turn.SessionLock(ctx, conn); err != nil {
		return err
	}
	err = work()
	// The connection goes back to the pool, so the lock must be given up even if ctx has ended.
	return errors.Join(err, turn.SessionUnlock(context.WithoutCancel(ctx), conn))
}

func identify(ctx context.Context, db *sql.DB) (goose.Dialect, lock.SessionLocker, error) {
	path, err := SQLiteFile(ctx, db)
	if path == "" {
		return goose.DialectPostgres, advisoryLock{advisoryKey}, err
	}
	return goose.DialectSQLite3, fileLock{flock.New(path + "-migrate")}, nil
}

// SQLiteFile returns the path of a SQLite store, or "" for PostgreSQL. It asks
// the database what it is, since naming a driver would link it.
func SQLiteFile(ctx context.Context, db *sql.DB) (string, error) {
	if err := db.PingContext(ctx); err != nil {
		return "", err
	}
	// PostgreSQL goes first: a failed statement would show in its server's log.
	var schema sql.NullString
	postgresErr := db.QueryRowContext(ctx, `SELECT current_schema()`).Scan(&schema)
	if postgresErr == nil {
		return "", nil
	}
	var path string
	if err := db.QueryRowContext(ctx, `SELECT file FROM pragma_database_list WHERE name = 'main'`).Scan(&path); err != nil {
		return "", fmt.Errorf("the store answers neither as PostgreSQL (%w) nor as SQLite (%w)", postgresErr, err)
	}
	if path == "" {
		return "", errors.New("the SQLite store must be a file")
	}
	return path, nil
}

// advisoryLock waits in PostgreSQL's own queue. The locker that comes with goose
// polls, at most once a second.
type advisoryLock struct{ key int64 }

// advisoryKey is "tollbook" in ASCII.
const advisoryKey int64 = 0x746f6c6c626f6f6b

func (l advisoryLock) SessionLock(ctx context.Context, conn *sql.Conn) error {
	_, err := conn.ExecContext(ctx, `SELECT pg_advisory_lock($1)`, l.key)
	return err
}

func (l advisoryLock) SessionUnlock(ctx context.Context, conn *sql.Conn) error {
	_, err := conn.ExecContext(ctx, `SELECT pg_advisory_unlock($1)`, l.key)
	return err
}

// fileLock stands in for advisory locks on SQLite, whose own lock ends with each
// transaction and so cannot cover both reading the version and acting on it.
type fileLock struct{ file *flock.Flock }

func (l fileLock) SessionLock(ctx context.Context, _ *sql.Conn) error {
	_, err := l.file.TryLockContext(ctx, 10*time.Millisecond)
	return err
}

func (l fileLock) SessionUnlock(context.Context, *sql.Conn) error { return l.file.Unlock() }
