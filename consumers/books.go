// Package consumers keeps the books: it moves records from Kafka to ClickHouse,
// rolls them up by quarter hour, proves them complete, and answers questions
// about them.
//
// Delivery is at least once, and every read counts an identity once, so no
// redelivery changes a total. Records and rollups live in the warehouse. What
// the streams say they wrote lives apart, in the control store, and the proof
// sets one against the other. A figure is exact when [Books.Prove] says that
// its range is complete; until then it is only what has arrived.
package consumers

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/schemas"
)

//go:embed migrations/*.sql
var migrations embed.FS

// Options adjusts how the books are kept. The zero value works.
type Options struct {
	// Cluster names the ClickHouse cluster to create replicated tables on.
	Cluster string
	// Unmigrated leaves [Books.MigrateWarehouse] to the caller, so that Open
	// succeeds while ClickHouse is down.
	Unmigrated bool
	Now        func() time.Time
	Logger     *slog.Logger
}

// Books is the warehouse and its registry. It is safe for concurrent use, and
// any number of processes may open the same stores.
type Books struct {
	warehouse driver.Conn
	cluster   string
	control   *sql.DB
	now       func() time.Time
	log       *slog.Logger

	// arrived wakes Keep when a consumer in this process has stored something.
	arrived chan struct{}
	// paused is held for reading by whatever moves the books forward.
	paused sync.RWMutex
	// rolling keeps two callers from computing the same generation at once.
	rolling sync.Mutex

	settling sync.Mutex
	stuck    map[string]attempt // by stream; guarded by settling

	stored    atomic.Uint64
	reporting sync.Mutex
	failing   map[string]bool // by chore; guarded by reporting
}

// Open migrates both stores and returns the books that they hold.
func Open(ctx context.Context, warehouse driver.Conn, control *sql.DB, opts Options) (*Books, error) {
	b := &Books{
		warehouse: warehouse, cluster: opts.Cluster, control: control, now: opts.Now, log: opts.Logger,
		arrived: make(chan struct{}, 1), stuck: map[string]attempt{}, failing: map[string]bool{},
	}
	if b.now == nil {
		b.now = clock.Now
	}
	if b.log == nil {
		b.log = slog.Default()
	}
	files, err := fs.Sub(migrations, "migrations")
	if err != nil {
		return nil, err
	}
	if err := migrate.Up(ctx, control, "consumers", files); err != nil {
		return nil, err
	}
	if opts.Unmigrated {
		return b, nil
	}
	return b, b.MigrateWarehouse(ctx)
}

// ErrNewerWarehouse means that a later release has migrated the warehouse.
var ErrNewerWarehouse = errors.New("the warehouse is newer than this binary; upgrade tollbook")

// MigrateWarehouse brings ClickHouse's tables up to this binary's version.
func (b *Books) MigrateWarehouse(ctx context.Context) error {
	versions, err := schemas.DDL(b.cluster)
	if err != nil {
		return err
	}
	apply := func(version int) error {
		for _, statement := range versions[version] {
			if err := b.warehouse.Exec(ctx, statement); err != nil {
				return fmt.Errorf("migrating the warehouse to version %d: %w", version, err)
			}
		}
		return nil
	}
	if err := apply(0); err != nil {
		return err
	}
	var applied uint32
	if err := b.warehouse.QueryRow(ctx, `SELECT max(version) FROM schema_versions`).Scan(&applied); err != nil {
		return fmt.Errorf("reading the warehouse's version: %w", err)
	}
	if known := len(versions) - 1; int(applied) > known {
		return fmt.Errorf("%w: it is at version %d, and this binary knows %d", ErrNewerWarehouse, applied, known)
	}
	for version := int(applied) + 1; version < len(versions); version++ {
		if err := apply(version); err != nil {
			return err
		}
		if err := b.warehouse.Exec(ctx, `INSERT INTO schema_versions (version) SELECT ?`, version); err != nil {
			return fmt.Errorf("recording warehouse version %d: %w", version, err)
		}
	}
	return nil
}

// Pause stops this process from storing messages and verifying seals until
// resume is called. Spools free nothing new meanwhile, so a backup can copy
// them and both stores as they stood at one moment.
func (b *Books) Pause() (resume func()) {
	b.paused.Lock()
	return b.paused.Unlock
}
