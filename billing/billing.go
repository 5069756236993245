// Package billing closes periods, and keeps their invoices and credit notes, and tenants' prepaid balances.
//
// An invoice is made only from rollups that were proven complete, and is never changed: what arrives later
// is a correction on a later invoice, and a wrong one is voided (void.go) and issued again (reissue.go). Numbers have
// no gaps, and none is given twice, even after a restore. A close is one
// transaction, so any number of processes may run, repeat or abandon one.
// Tax and payment are left to whoever takes the invoices.
//
// A close has five steps, which close.go runs in order:
//
//  1. Draft: find who is still open, between which bounds and at what prices (draft.go, terms.go).
//  2. Prove their records complete, and pin the rollups that were proven.
//  3. Find who is owed corrections to earlier periods (correct.go), and what balances pay (prepaid.go).
//  4. One tenant at a time, sum the rollups into quantities (roster.go), turn those into lines with
//     package price, and number the invoices. They wait in a temporary file (stage.go).
//  5. Commit: insert them all in one transaction (commit.go).
//
// A balance is never stored. It is the grants (grant.go) less the usage, which is priced in stretches
// of time (stretch.go) and drawn from them (draw.go). A close stores what its period drew (drawing.go).
package billing

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/migrate"
)

//go:embed migrations/*.sql
var migrations embed.FS

// Errors that a caller can mend.
var (
	ErrInvalid  = errors.New("bad request")
	ErrNotFound = errors.New("not found")
	ErrConflict = errors.New("conflict")
)

// Options adjusts a ledger. The zero value works.
type Options struct {
	Now    func() time.Time
	Logger *slog.Logger
	// Issued, if set, is called with each batch of new invoices, inside the transaction that
	// closes them. An error undoes the whole close.
	Issued func(context.Context, *sql.Tx, []IssuedInvoice) error
	// Voided is like Issued, for an invoice that has just been voided.
	Voided func(context.Context, *sql.Tx, *Invoice) error
}

// Ledger is the invoices, and the stores that they are made from. It is safe for concurrent use.
type Ledger struct {
	db    *sql.DB
	rules *store.Store
	opts  Options

	usage     *books.Usage
	records   *books.History
	catalog   *proof.Catalog
	prover    *proof.Prover
	retention *proof.Retention

	// Series gives out the numbers of invoices and credit notes.
	Series *Series
	// Balances keeps the grants, and says what is left of them.
	Balances *Balances
	// Exclusions takes usage out of billing.
	Exclusions *Exclusions
	// Pushes is the queue of documents for Stripe.
	Pushes *Pushes

	supposed supposition
}

// Open creates or upgrades the tables in control, the database that keeper and config use.
func Open(ctx context.Context, control *sql.DB, warehouse *books.Warehouse, keeper *proof.Keeper, config *store.Store, opts Options) (*Ledger, error) {
	if opts.Now == nil {
		opts.Now = clock.Now
	}
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	if err := migrate.Up(ctx, control, "billing", migrations); err != nil {
		return nil, err
	}
	l := &Ledger{
		db: control, rules: config, opts: opts, Series: &Series{db: control, rules: config, numbers: warehouse.InvoiceNumbers, opts: opts},
		usage: warehouse.Usage, records: warehouse.History, catalog: keeper.Catalog, prover: keeper.Prover, retention: keeper.Retention,
	}
	l.Balances = &Balances{ledger: l}
	l.Exclusions = &Exclusions{ledger: l, records: warehouse.Records}
	l.retention.Exclusions = l.Exclusions.ever
	l.Pushes = &Pushes{ledger: l}
	if err := l.Series.adoptStore(ctx); err != nil {
		return nil, err
	}
	return l, nil
}

// now is the earlier of this process's clock and the control store's, so that
// one machine that runs ahead cannot end a month.
func (l *Ledger) now(ctx context.Context) (time.Time, error) {
	var text string
	if err := l.db.QueryRowContext(ctx, `SELECT CURRENT_TIMESTAMP`).Scan(&text); err != nil {
		return time.Time{}, fmt.Errorf("reading the control store's clock: %w", err)
	}
	stored, err := time.Parse(time.RFC3339Nano, text)
	if err != nil {
		stored, err = time.Parse(time.DateTime, text) // SQLite's form, in UTC
	}
	return instant(min(stored.UnixMicro(), l.opts.Now().UnixMicro())), err
}

func instant(timeUS int64) time.Time { return time.UnixMicro(timeUS).UTC() }
