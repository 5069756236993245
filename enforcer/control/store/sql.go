package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	defaultPage = 100
	maxPage     = 1000
)

func pageSize(asked int) int {
	if asked <= 0 {
		return defaultPage
	}
	return min(asked, maxPage)
}

// turns is a lock, or several, whose wait ends with a context.
type turns chan struct{}

func (t turns) do(ctx context.Context, work func() error) error {
	select {
	case t <- struct{}{}:
		defer func() { <-t }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// affects runs a statement, and reports whether it changed any row.
func affects(ctx context.Context, tx *sql.Tx, statement string, args ...any) (bool, error) {
	n, err := sqlrows.Changed(tx.ExecContext(ctx, statement, args...))
	return n > 0, err
}

// nullable binds JSON as text; as bytes, SQLite would store a blob.
func nullable(body json.RawMessage) sql.NullString {
	return sql.NullString{String: string(body), Valid: len(body) > 0}
}

// where collects the conditions that a query uses and no others, so that the
// planner can pick an index. Its text starts with AND.
type where struct {
	sql  string
	args []any
}

func (w *where) bind(value any) string {
	w.args = append(w.args, value)
	return fmt.Sprintf("$%d", len(w.args))
}

func (w *where) and(comparison string, value any) {
	w.sql += " AND " + comparison + " " + w.bind(value)
}

// among adds nothing for no values.
func (w *where) among(column string, values []string) {
	if len(values) == 0 {
		return
	}
	parameters := make([]string, len(values))
	for i, value := range values {
		parameters[i] = w.bind(value)
	}
	w.sql += " AND " + column + " IN (" + strings.Join(parameters, ", ") + ")"
}
