package engines

import (
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"modernc.org/sqlite"
	sqlitelib "modernc.org/sqlite/lib"
)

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
	boundPool(db)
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
