package engines_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/testengines"
)

func openPostgres(t *testing.T, dsn string) *sql.DB {
	db, err := engines.OpenPostgres(dsn)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}

// postgresWith returns the DSN of a database that has these defaults, and a table with one row.
func postgresWith(t *testing.T, defaults ...string) string {
	dsn := testengines.Postgres(t)
	db := openPostgres(t, dsn)
	var name string
	must(t, db.QueryRow(`SELECT current_database()`).Scan(&name))
	statements := `CREATE TABLE head AS SELECT 0 AS n`
	for _, setting := range defaults {
		statements += `; ALTER DATABASE ` + name + ` SET ` + setting
	}
	_, err := db.Exec(statements)
	must(t, err)
	return dsn
}

func takeTurn(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	tx, err := db.BeginTx(ctx, nil)
	if err == nil {
		_, err = tx.Exec(`UPDATE head SET n = n + 1`)
	}
	return tx, err
}

func TestPostgresWritersTakeTurnsWhateverTheServersDefaults(t *testing.T) {
	db := openPostgres(t, postgresWith(t, "default_transaction_isolation = serializable", "synchronous_commit = off"))
	first, err := takeTurn(t.Context(), db)
	must(t, err)
	second := make(chan error, 1)
	go func() {
		tx, err := takeTurn(t.Context(), db)
		if err == nil {
			err = tx.Commit()
		}
		second <- err
	}()
	testengines.Eventually(t, "the second writer waits", func() (waits bool) {
		must(t, db.QueryRow(`SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`).Scan(&waits))
		return waits
	})
	must(t, errors.Join(first.Commit(), <-second))

	var got string
	must(t, db.QueryRow(`SELECT concat_ws(' ', n, current_setting('synchronous_commit'), current_setting('idle_in_transaction_session_timeout'),
		current_setting('tcp_keepalives_idle')) FROM head`).Scan(&got))
	if want := "2 on 1min 15"; got != want {
		t.Errorf("the count and the settings are %q, want %q", got, want)
	}
}

func TestAProcessThatFreezesLosesItsLocksOnPostgres(t *testing.T) {
	dsn := postgresWith(t)
	frozen, err := takeTurn(t.Context(), openPostgres(t, dsn+"&idle_in_transaction_session_timeout=1s"))
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	next, err := takeTurn(ctx, openPostgres(t, dsn))
	must(t, err)
	if must(t, next.Commit()); frozen.Commit() == nil {
		t.Error("the frozen transaction has committed too")
	}
}

func TestNoConnectionToAPostgresThatTakesNoWritesIsKept(t *testing.T) {
	db := openPostgres(t, postgresWith(t, "default_transaction_read_only = on"))
	if err := db.Ping(); !errors.Is(err, engines.ErrReadOnly) || db.Stats().OpenConnections != 0 {
		t.Errorf("%d connections, and the error %v", db.Stats().OpenConnections, err)
	}
}
