package billing

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"

	fastjson "github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/internal/sqlrows"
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
	err := fastjson.Unmarshal([]byte(text.String), b.into)
	newest := formatVersion
	switch any(b.into).(type) {
	case *Account, *accountTerms, *unlisted:
		newest = accountVersion
	}
	if *b.v > newest {
		return fmt.Errorf("it has version %d, newer than this binary's; upgrade tollbook", *b.v)
	}
	return err
}

// lastIDs is the last number given of each kind.
type lastIDs struct {
	pins, invoices, credits int64
	prefixes                prefixes
}

// withWriteLock runs write in a transaction that no other writer of the ledger runs
// beside, and commits it along with the numbers that write took.
func withWriteLock(ctx context.Context, db *sql.DB, write func(*sql.Tx, *lastIDs) error) error {
	return sqlrows.Transact(ctx, db, nil, func(tx *sql.Tx) error {
		var last lastIDs
		// SQLite has no SELECT FOR UPDATE.
		err := tx.QueryRowContext(ctx, `UPDATE billing_head SET id = id RETURNING pins, invoices, credits, invoice_prefix, credit_prefix`).
			Scan(&last.pins, &last.invoices, &last.credits, &last.prefixes.invoice, &last.prefixes.credit)
		if err != nil {
			return fmt.Errorf("control store: %w", err)
		}
		if err := write(tx, &last); err != nil {
			return err
		}
		_, err = sqlrows.Changed(tx.ExecContext(ctx, `UPDATE billing_head SET pins = $1, invoices = $2, credits = $3, invoice_prefix = $4, credit_prefix = $5`,
			last.pins, last.invoices, last.credits, last.prefixes.invoice, last.prefixes.credit))
		return err
	})
}

func encode[T any](value T) string {
	text, _ := json.Marshal(value) // no type of this package can fail
	return string(text)
}
