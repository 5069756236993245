package engines

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
)

// OpenPostgres returns a pool for a connection string in either of libpq's
// forms. It connects at first use, so it succeeds while PostgreSQL is down.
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
	db := stdlib.OpenDB(*config)
	boundPool(db)
	return db, nil
}
