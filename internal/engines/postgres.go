package engines

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
)

// ErrReadOnly means that the server is a standby, or takes no writes for another reason.
var ErrReadOnly = pgconn.ErrReadOnlyConnection

// sessionSettings are statements, since a pooler refuses a connection that starts with settings it does not know.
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
	config.DialFunc = (&net.Dialer{Timeout: config.ConnectTimeout, Control: giveUpOnSilence}).DialContext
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
	boundPool(db)
	return db, nil
}
