// Package books holds every query of the warehouse, the ClickHouse database that
// keeps records and their quarter-hour rollups.
//
// Records are delivered at least once, and every total counts an identity once,
// so no redelivery changes it. No value is ever part of a query's text.
//
// An answer is only of what has arrived. Whether that is everything is for package
// proof to say, which also decides when to roll up and what to drop.
package books

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Warehouse is the queries of one ClickHouse database, grouped by job. Pass on only the
// groups that a caller needs. All are safe for concurrent use, by any number of processes.
type Warehouse struct {
	// These answer questions about requests.
	Usage    *Usage
	History  *History
	Traffic  *Traffic
	Ceilings *Ceilings
	Audit    *Audit

	// These write and check the tables.
	Loader         *Loader
	Records        *Records
	Conflicts      *Conflicts
	Rollups        *Rollups
	DeadLetters    *DeadLetters
	InvoiceNumbers *InvoiceNumbers

	conn    driver.Conn
	cluster string
}

// Catalog is what a query must learn from the control store before it reads the warehouse.
// Package proof owns those tables, and implements it.
type Catalog interface {
	// Quarters lists, in order, the quarter hours that start within r and have had records.
	Quarters(ctx context.Context, r Range) ([]Quarter, error)
	// FrozenDays lists, in order, the UTC days that r touches and that have only rollups left.
	FrozenDays(ctx context.Context, r Range) ([]time.Time, error)
	// CountedRefusals lists the counts that began within r, of one tenant or, if that is empty, of all.
	CountedRefusals(ctx context.Context, r Range, tenant string) ([]CountedRefusal, error)
}

// database is what each group of queries works on.
type database struct {
	conn    driver.Conn
	catalog Catalog
}

// New sends no query, so it succeeds while ClickHouse is down. Call [Warehouse.Migrate]
// before the first one. If cluster is not empty, the tables are replicated across it.
func New(conn driver.Conn, cluster string, catalog Catalog) *Warehouse {
	db := database{conn, catalog}
	return &Warehouse{
		Usage: &Usage{db}, History: &History{db}, Traffic: &Traffic{db}, Ceilings: &Ceilings{db}, Audit: &Audit{db},
		Loader: &Loader{db, cluster != ""}, Records: &Records{db}, Conflicts: &Conflicts{db}, Rollups: &Rollups{db},
		DeadLetters: &DeadLetters{db}, InvoiceNumbers: &InvoiceNumbers{db},
		conn: conn, cluster: cluster,
	}
}

// Ping checks that ClickHouse answers.
func (w *Warehouse) Ping(ctx context.Context) error { return w.conn.Ping(ctx) }

// ErrNewerWarehouse means that a later release has migrated the warehouse.
var ErrNewerWarehouse = errors.New("the warehouse is newer than this binary; upgrade tollbook")

// Migrate brings ClickHouse's tables up to this binary's version.
func (w *Warehouse) Migrate(ctx context.Context) error {
	versions, err := schemas.DDL(w.cluster)
	if err != nil {
		return err
	}
	apply := func(version int) error {
		for _, statement := range versions[version] {
			if err := w.conn.Exec(ctx, statement); err != nil {
				return fmt.Errorf("migrating the warehouse to version %d: %w", version, err)
			}
		}
		return nil
	}
	if err := apply(0); err != nil {
		return err
	}
	var applied uint32
	if err := w.conn.QueryRow(ctx, `SELECT max(version) FROM schema_versions`).Scan(&applied); err != nil {
		return fmt.Errorf("reading the warehouse's version: %w", err)
	}
	if known := len(versions) - 1; int(applied) > known {
		return fmt.Errorf("%w: it is at version %d, and this binary knows %d", ErrNewerWarehouse, applied, known)
	}
	for version := int(applied) + 1; version < len(versions); version++ {
		if err := apply(version); err != nil {
			return err
		}
		if err := w.conn.Exec(ctx, `INSERT INTO schema_versions (version) SELECT ?`, version); err != nil {
			return fmt.Errorf("recording warehouse version %d: %w", version, err)
		}
	}
	return nil
}
