// Package warehouserows reads the rows of a ClickHouse query.
package warehouserows

import (
	"context"
	"fmt"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// Each runs a query and calls each on every row. A query can fail after its
// first rows, so they are an answer only if Each returns nil.
func Each(ctx context.Context, warehouse driver.Conn, query string, each func(driver.Rows) error) error {
	// The driver's Close reads a query to its end, unless it is cancelled first.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	rows, err := warehouse.Query(ctx, query)
	if err != nil {
		return fmt.Errorf("warehouse: %w", err)
	}
	for rows.Next() {
		if err := each(rows); err != nil {
			cancel()
			_ = rows.Close() // it reports the cancellation
			return err
		}
	}
	if err := rows.Close(); err != nil {
		return fmt.Errorf("warehouse: %w", err)
	}
	return nil
}
