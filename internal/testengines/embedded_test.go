package testengines

import (
	"testing"

	"github.com/tollbook/tollbook/internal/engines"
)

func TestMain(m *testing.M) { Main(m) }

func TestEachClickHouseDatabaseIsEmpty(t *testing.T) {
	for range 2 {
		conn, err := engines.OpenClickHouse(ClickHouse(t))
		must(t, err)
		must(t, conn.Exec(t.Context(), "CREATE TABLE once (n UInt64) ENGINE = MergeTree ORDER BY n"))
		must(t, conn.Exec(t.Context(), "INSERT INTO once VALUES (1)"))
		must(t, conn.Close())
	}
	Broker(t)
	SQLite(t)
}
