// Package sqlrows reads and changes the control store's rows, in the same way on SQLite and PostgreSQL.
package sqlrows

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
)

// Querier is a *sql.DB or a *sql.Tx.
type Querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Each calls scan on each row of a query, until it fails.
func Each(ctx context.Context, db Querier, query string, args []any, scan func(*sql.Rows) error) error {
	rows, err := db.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }() // Err reports what matters
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// Collect scans each row of a query into the fields that into lists for a new T.
func Collect[T any](ctx context.Context, db Querier, into func(*T) []any, query string, args ...any) ([]T, error) {
	all := []T{}
	err := Each(ctx, db, query, args, func(rows *sql.Rows) error {
		var row T
		err := rows.Scan(into(&row)...)
		all = append(all, row)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return all, nil
}

// Changed takes what ExecContext returned, and gives the number of rows that the statement changed.
func Changed(result sql.Result, err error) (int64, error) {
	if err != nil {
		return 0, fmt.Errorf("control store: %w", err)
	}
	return result.RowsAffected()
}

// Transact runs work in a transaction, and commits it unless work fails. opts may be nil.
func Transact(ctx context.Context, db *sql.DB, opts *sql.TxOptions, work func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, opts)
	if err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	defer func() { _ = tx.Rollback() }() // fails only if the transaction has ended
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// Bits scans a BIGINT that stores the bits of a uint64.
func Bits(into *uint64) sql.Scanner { return bits{into} }

type bits struct{ into *uint64 }

func (b bits) Scan(value any) error {
	n, ok := value.(int64)
	if !ok {
		return fmt.Errorf("%T is not a BIGINT", value)
	}
	*b.into = uint64(n)
	return nil
}

// Text drops what SQLite would store and PostgreSQL refuses: NUL, and bytes that are not UTF-8.
func Text(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text, "\x00", ""), "")
}
