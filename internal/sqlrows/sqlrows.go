// Package sqlrows reads and changes the control store's rows, in the same way on
// SQLite and PostgreSQL. It knows no table, and links neither driver.
package sqlrows

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
)

// ErrNotFound means that the control store does not have what was asked for.
var ErrNotFound = errors.New("not found")

// InvalidError is a write that the control store's rules do not allow. It is the caller's to correct.
type InvalidError string

func (e InvalidError) Error() string { return string(e) }

// Invalidf formats an [InvalidError].
func Invalidf(format string, args ...any) error { return InvalidError(fmt.Sprintf(format, args...)) }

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

// One is the into of [Collect] for a query with one column.
func One[T any](column *T) []any { return []any{column} }

const (
	defaultPage = 100
	maxPage     = 1000
)

// Page is [Collect] for the first limit rows of an ordered query: 100 if limit is 0, and at
// most 1,000. If more rows follow, next is the key of the last one returned.
func Page[T, K any](ctx context.Context, db Querier, into func(*T) []any, key func(T) K, limit int, query string, args ...any) (page []T, next K, err error) {
	if limit = min(limit, maxPage); limit <= 0 {
		limit = defaultPage
	}
	page, err = Collect(ctx, db, into, fmt.Sprintf("%s LIMIT $%d", query, len(args)+1), append(args, limit+1)...)
	if len(page) > limit {
		return page[:limit], key(page[limit-1]), nil
	}
	return page, next, err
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

// Where builds a condition from only the comparisons that a query needs, so that the
// planner can pick an index. The zero Where matches every row.
type Where struct {
	comparisons []string
	Args        []any // the values of its parameters
}

// SQL returns the condition.
func (w *Where) SQL() string {
	return strings.Join(append([]string{"TRUE"}, w.comparisons...), " AND ")
}

// Bind adds a parameter, and returns its placeholder.
func (w *Where) Bind(value any) string {
	w.Args = append(w.Args, value)
	return fmt.Sprintf("$%d", len(w.Args))
}

// And compares with a value, as in And("id >", after).
func (w *Where) And(comparison string, value any) {
	w.comparisons = append(w.comparisons, comparison+" "+w.Bind(value))
}

// AndIf is [Where.And] for an optional filter.
func (w *Where) AndIf(used bool, comparison string, value any) {
	if used {
		w.And(comparison, value)
	}
}

// In requires a column to have one of some values. With no values it requires nothing.
func In[T ~string | ~int64](w *Where, column string, values []T) {
	if len(values) == 0 {
		return
	}
	placeholders := make([]string, len(values))
	for i, value := range values {
		placeholders[i] = w.Bind(value)
	}
	w.comparisons = append(w.comparisons, column+" IN ("+strings.Join(placeholders, ", ")+")")
}
