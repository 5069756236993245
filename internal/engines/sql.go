package engines

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"modernc.org/sqlite"
	sqlitelib "modernc.org/sqlite/lib"
)

// PoolSize is the most connections that a process has to the control store.
const PoolSize = 16

// sizePool keeps idle connections for a minute, since each new connection costs PostgreSQL a process and a password check.
func sizePool(db *sql.DB) {
	db.SetMaxOpenConns(PoolSize)
	db.SetMaxIdleConns(PoolSize)
	db.SetConnMaxIdleTime(time.Minute)
	db.SetConnMaxLifetime(time.Hour)
}

const sqliteBusyTimeout = 30 * time.Second

// OpenSQLite opens the control store in the file at path, creating it if needed.
//
// A commit is on disk when it returns. A transaction that is not read-only takes
// the write lock as it begins, so it waits its turn instead of failing halfway.
func OpenSQLite(path string) (*sql.DB, error) {
	db, err := openSQLite(path)
	if err != nil {
		return nil, fmt.Errorf("open the control store %s: %w", path, err)
	}
	return db, nil
}

func openSQLite(path string) (*sql.DB, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	// SQLite would make the file readable by all. An existing file is not opened
	// here, because closing it would drop this process's SQLite locks on it.
	file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		err = file.Close()
	}
	if err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	options := url.Values{
		"_txlock": {"immediate"},
		"_pragma": {
			fmt.Sprintf("busy_timeout(%d)", sqliteBusyTimeout.Milliseconds()),
			"journal_mode(WAL)", "synchronous(FULL)", "foreign_keys(ON)",
		},
	}
	db, err := sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path, RawQuery: options.Encode()}).String())
	if err != nil {
		return nil, err
	}
	sizePool(db)
	// Turning a new file to WAL does not honour the busy timeout.
	for deadline := time.Now().Add(sqliteBusyTimeout); ; time.Sleep(5 * time.Millisecond) {
		if err = db.Ping(); err == nil {
			return db, nil
		}
		cause, ok := errors.AsType[*sqlite.Error](err)
		if !ok || cause.Code()&0xff != sqlitelib.SQLITE_BUSY || time.Now().After(deadline) {
			return nil, errors.Join(err, db.Close())
		}
	}
}

// ErrReadOnly means that the server is a standby, or takes no writes for another reason.
var ErrReadOnly = pgconn.ErrReadOnlyConnection

// sessionSettings is run on each new connection. Startup parameters would be simpler, but a pooler refuses those that it does not know.
const sessionSettings = `
	-- Writers take turns on a row. At a stricter level, each one that had to wait would fail.
	SET default_transaction_isolation = 'read committed';

	-- A spool is freed, and an invoice sent, on the strength of a commit.
	SELECT set_config('synchronous_commit', 'on', FALSE) WHERE current_setting('synchronous_commit') = 'off';

	-- Left alone, a process that has frozen keeps its locks for ever, and one that has
	-- lost its machine for two hours. The connection string can choose other times.
	SELECT set_config(name, value, FALSE) FROM pg_settings JOIN (VALUES
		('idle_in_transaction_session_timeout', '1min'),
		('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'), ('tcp_user_timeout', '30s')
	) AS ours (name, value) USING (name) WHERE source <> 'client'`

// OpenPostgres returns a pool for a connection string in either of libpq's
// forms. It connects at first use, so it succeeds while PostgreSQL is down.
//
// Whatever the server's defaults, a commit is on its disk when it returns, and
// a transaction is read committed unless it asks for more.
func OpenPostgres(dsn string) (*sql.DB, error) {
	if dsn = strings.TrimSpace(dsn); dsn == "" {
		return nil, errors.New("the PostgreSQL address is empty")
	}
	config, err := pgx.ParseConfig(dsn)
	if missing, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("the PostgreSQL address: %w", missing)
	} else if err != nil {
		// pgx quotes the string, and can only guess where a malformed one has its password.
		return nil, errors.New("the PostgreSQL address is not of the form postgres://user:password@host:port/database?sslmode=verify-full; " +
			"check its options, and percent-encode any of / ? # @ % in the password")
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, 15*time.Second)
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "tollbook")
	config.DialFunc = (&net.Dialer{Timeout: config.ConnectTimeout, Control: setUserTimeout}).DialContext
	// After a failover the first host may be a standby, and the pool would keep its connections for an hour.
	if config.ValidateConnect == nil {
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	config.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error {
		ctx, cancel := context.WithTimeout(ctx, config.ConnectTimeout)
		defer cancel()
		return conn.Exec(ctx, sessionSettings).Close()
	}
	db := stdlib.OpenDB(*config)
	sizePool(db)
	return db, nil
}
