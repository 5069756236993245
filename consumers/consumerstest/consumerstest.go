// Package consumerstest gives tests a warehouse, its proof and a consumer, on real engines.
package consumerstest

import (
	"context"
	"database/sql"
	"log/slog"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/loop"
)

// Books is everything between Kafka and an answer, wired as a server wires it.
type Books struct {
	*books.Warehouse
	*proof.Keeper
	Store *consumers.Store
	// Conn lets a test read and tamper with the tables.
	Conn driver.Conn
}

// Open migrates both stores. now may be nil.
func Open(t testing.TB, dsn string, control *sql.DB, now func() time.Time) *Books {
	t.Helper()
	conn, err := engines.OpenClickHouse(dsn)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	warehouse := books.New(conn, "", proof.NewCatalog(control))
	check(t, warehouse.Migrate(t.Context()))
	keeper, err := proof.Open(t.Context(), control, warehouse, proof.Options{Now: now, Logger: log})
	check(t, err)
	return &Books{warehouse, keeper, consumers.NewStore(warehouse, keeper.Intake, consumers.Options{Now: now, Logger: log}), conn}
}

// Start consumes from Kafka, verifies seals and rolls up, until the test ends.
func (b *Books) Start(t testing.TB, kafka []kgo.Opt) {
	t.Cleanup(loop.Start(b.Run, func(ctx context.Context) {
		consumers.NewConsumer(b.Store).Run(ctx, kafka, func(context.Context) error { return nil })
	}))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
