package migrate_test

import (
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

const (
	create = "CREATE TABLE runs (n BIGINT);"
	insert = "INSERT INTO runs VALUES (1);" // would succeed twice, so it shows a double run
)

func migrations(folder string, statements ...string) fstest.MapFS {
	files := fstest.MapFS{}
	for i, statement := range statements {
		files[fmt.Sprintf("%s%05d_step.sql", folder, i+1)] = &fstest.MapFile{Data: []byte("-- +goose Up\n" + statement)}
	}
	return files
}

func wantRuns(t *testing.T, db *sql.DB, want int) {
	t.Helper()
	var got int
	if err := db.QueryRow("SELECT count(*) FROM runs").Scan(&got); err != nil || got != want {
		t.Errorf("%d inserts ran, want %d; error %v", got, want, err)
	}
}

func TestManyStartingAtOnceRunEachMigrationOnce(t *testing.T) {
	race := func(t *testing.T, open func(string) (*sql.DB, error), dsn string) {
		starts := pool.NewWithResults[*sql.DB]().WithErrors()
		for range 8 {
			starts.Go(func() (*sql.DB, error) {
				db, err := open(dsn) // a pool of its own, as a process has
				if err != nil {
					return nil, err
				}
				t.Cleanup(func() { _ = db.Close() })
				return db, migrate.Up(t.Context(), db, "books", migrations("", create, insert, insert))
			})
		}
		dbs, err := starts.Wait()
		if err != nil {
			t.Fatal(err)
		}
		wantRuns(t, dbs[0], 2)
	}
	t.Run("sqlite", func(t *testing.T) { race(t, engines.OpenSQLite, filepath.Join(t.TempDir(), "control.db")) })
	t.Run("postgres", func(t *testing.T) { race(t, engines.OpenPostgres, testengines.Postgres(t)) })
}

func TestVersionsOnlyGoForwardAndBelongToOneOwner(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		up := func(name string, statements ...string) error {
			return migrate.Up(t.Context(), db, name, migrations("migrations/", statements...))
		}
		if err := errors.Join(up("books", create), up("books", create, insert), up("rules", insert)); err != nil {
			t.Fatal(err)
		}
		wantRuns(t, db, 2)
		if err := up("books", create); !errors.Is(err, migrate.ErrNewer) || !strings.Contains(err.Error(), "upgrade tollbook") {
			t.Errorf("an older binary got %v", err)
		}
		if err := up("books", create, insert, insert+"\nINSERT INTO missing VALUES (1);"); err == nil {
			t.Error("a failing migration passed")
		}
		wantRuns(t, db, 2)
		if err := up("two words", insert); err == nil {
			t.Error("a name that is no identifier passed")
		}
	})
}
