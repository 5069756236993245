package billing

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
)

// The versions of the JSON bodies in the tables.
const (
	formatVersion = 1
	// accountVersion is that of accounts. Those of partsApartVersion were invoiced with each
	// part of the month priced on its own, which could double flat fees and shrink allowances.
	accountVersion    = 2
	partsApartVersion = 1
)

// body scans a JSON column into a value, whose version field is v.
type body[T any] struct {
	into *T
	v    *int
}

func (b body[T]) Scan(value any) error {
	var text sql.NullString
	if err := text.Scan(value); err != nil {
		return err
	}
	err := json.Unmarshal([]byte(text.String), b.into)
	newest := formatVersion
	switch any(b.into).(type) {
	case *Account, *others:
		newest = accountVersion
	}
	if *b.v > newest {
		return fmt.Errorf("it has version %d, newer than this binary's; upgrade tollbook", *b.v)
	}
	return err
}

// head is the last number given of each kind.
type head struct{ pins, invoices, credits int64 }

// inTurn runs write in a transaction that no other writer of the ledger runs
// beside, and commits it along with the numbers that write took.
func (l *Ledger) inTurn(ctx context.Context, write func(*sql.Tx, *head) error) error {
	tx, err := l.db.BeginTx(ctx, nil)
	if err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	defer func() { _ = tx.Rollback() }()
	var h head
	// SQLite has no SELECT FOR UPDATE.
	err = tx.QueryRowContext(ctx, `UPDATE billing_head SET id = id RETURNING pins, invoices, credits`).Scan(&h.pins, &h.invoices, &h.credits)
	if err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	if err := write(tx, &h); err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, `UPDATE billing_head SET pins = $1, invoices = $2, credits = $3`, h.pins, h.invoices, h.credits); err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	return tx.Commit()
}

func encode[T any](value T) string {
	text, _ := json.Marshal(value) // no type of this package can fail
	return string(text)
}
