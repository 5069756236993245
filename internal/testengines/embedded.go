// Package testengines gives tests real engines: embedded ones, and Apache Kafka
// and PostgreSQL. Each engine starts at first use, is shared by the tests of one
// binary, and dies with it. Each call returns clean state of its own.
//
// A package that uses it needs
//
//	func TestMain(m *testing.M) { testengines.Main(m) }
package testengines

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
)

// Main runs the tests, stops the shared engines and exits.
func Main(m *testing.M) {
	embedded.RunChild()
	os.Exit(Run(m))
}

// Run is [Main] for a TestMain that has more to do. That TestMain must begin
// with [embedded.RunChild].
func Run(m *testing.M) int {
	defer func() {
		shared.Lock()
		defer shared.Unlock()
		for _, stop := range slices.Backward(shared.stops) {
			stop()
		}
	}()
	return m.Run()
}

var shared struct {
	sync.Mutex
	stops []func()
}

// atExit runs stop after the last test, latest first.
func atExit(stop func()) {
	shared.Lock()
	defer shared.Unlock()
	shared.stops = append(shared.stops, stop)
}

// sharedDir returns a new directory that lasts as long as the tests.
func sharedDir(engine string) (string, error) {
	dir, err := os.MkdirTemp("", "tollbook-test-"+engine+"-")
	if err == nil {
		atExit(func() { _ = os.RemoveAll(dir) })
	}
	return dir, err
}

var databases atomic.Int64

func newDatabaseName() string { return fmt.Sprintf("test_%d", databases.Add(1)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var embeddedClickHouse = sync.OnceValues(func() (dsn string, err error) {
	dir, err := sharedDir("clickhouse")
	if err != nil {
		return "", err
	}
	server, err := embedded.StartClickHouse(context.Background(), embedded.Options{Dir: dir, Progress: os.Stderr})
	if err != nil {
		return "", err
	}
	atExit(func() { _ = server.Close() })
	return server.DSN(), nil
})

// ClickHouse returns the DSN of an empty database on the embedded engine.
func ClickHouse(t testing.TB) (dsn string) {
	t.Helper()
	server, err := embeddedClickHouse()
	must(t, err)
	return newClickHouseDatabase(t, server)
}

func newClickHouseDatabase(t testing.TB, server string) (dsn string) {
	t.Helper()
	name := newDatabaseName()
	dsn = strings.TrimSuffix(server, engines.Database) + name
	must(t, engines.EnsureDatabase(t.Context(), dsn))
	t.Cleanup(func() {
		conn, err := engines.OpenClickHouse(dsn)
		must(t, err)
		defer func() { _ = conn.Close() }()
		// Dropping only saves the merges of tables that nobody will read again.
		_ = conn.Exec(context.Background(), "DROP DATABASE "+name)
	})
	return dsn
}

// Broker returns an embedded broker for this test alone, with tollbook's topics.
func Broker(t testing.TB) *embedded.Broker {
	t.Helper()
	broker, err := embedded.StartBroker(t.TempDir())
	must(t, err)
	t.Cleanup(func() { must(t, broker.Close()) })
	return broker
}

// SQLite returns an empty control store in a file.
func SQLite(t testing.TB) *sql.DB {
	t.Helper()
	return openSQLite(t, filepath.Join(t.TempDir(), embedded.ControlFile))
}

func openSQLite(t testing.TB, path string) *sql.DB {
	t.Helper()
	db, err := engines.OpenSQLite(path)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}
