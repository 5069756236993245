package testengines

import (
	"database/sql"
	"path/filepath"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
)

// Set is a broker, a warehouse and a control store for one test. The topics
// exist, and everything is empty.
type Set struct {
	// Embedded tells the two sets of [Each] apart.
	Embedded bool
	// Kafka is the options for a franz-go client.
	Kafka []kgo.Opt
	// KafkaURL is a value for --kafka. The embedded broker has none.
	KafkaURL string
	// ClickHouse is a DSN.
	ClickHouse string
	// Control is the control store, opened.
	Control *sql.DB
	// ControlDSN is a value for --postgres, or the path of the SQLite file.
	ControlDSN string
}

// Each runs a contract test twice, as the subtests "embedded" and "external".
func Each(t *testing.T, test func(t *testing.T, set Set)) {
	t.Helper()
	t.Run("embedded", func(t *testing.T) { test(t, Embedded(t)) })
	t.Run("external", func(t *testing.T) { test(t, External(t)) })
}

// EachControl is [Each] for a test that needs only the control store. Its
// subtests are "sqlite" and "postgres".
func EachControl(t *testing.T, test func(t *testing.T, db *sql.DB)) {
	t.Helper()
	t.Run("sqlite", func(t *testing.T) { test(t, SQLite(t)) })
	t.Run("postgres", func(t *testing.T) { test(t, PostgresDB(t)) })
}

// Embedded returns the engines of one machine.
func Embedded(t testing.TB) Set {
	t.Helper()
	path := filepath.Join(t.TempDir(), embedded.ControlFile)
	return Set{Embedded: true, Kafka: Broker(t).ClientOptions(), ClickHouse: ClickHouse(t), Control: openSQLite(t, path), ControlDSN: path}
}

// External returns the engines of a fleet. It holds [Kafka] until the test ends.
func External(t testing.TB) Set {
	t.Helper()
	dsn := Postgres(t)
	kafka := Kafka(t)
	_, _, err := engines.EnsureTopics(t.Context(), kafka.ClientOptions(), false)
	must(t, err)
	return Set{Kafka: kafka.ClientOptions(), KafkaURL: kafka.URL, ClickHouse: externalClickHouse(t), Control: openPostgres(t, dsn), ControlDSN: dsn}
}
