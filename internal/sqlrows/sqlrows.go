// Package sqlrows reads the rows of a control-store query.
package sqlrows

import (
	"context"
	"database/sql"
	"fmt"
)

// Querier is a *sql.DB or a *sql.Tx.
type Querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Collect scans each row of a query into the fields that into lists for a new T.
func Collect[T any](ctx context.Context, db Querier, into func(*T) []any, query string, args ...any) ([]T, error) {
	rows, err := db.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	defer func() { _ = rows.Close() }()
	all := []T{}
	for rows.Next() {
		var row T
		if err := rows.Scan(into(&row)...); err != nil {
			return nil, fmt.Errorf("control store: %w", err)
		}
		all = append(all, row)
	}
	if err := rows.Err(); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return all, nil
}
