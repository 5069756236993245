package billing

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// formatVersion is that of every JSON body in the tables.
const formatVersion = 1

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
	if *b.v > formatVersion {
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

// writer runs statements in a transaction, prepares each once, and keeps the first error.
type writer struct {
	tx       *sql.Tx
	prepared map[string]*sql.Stmt // closed with the transaction
	err      error
}

func (w *writer) exec(ctx context.Context, statement string, args ...any) {
	if w.err == nil && w.prepared[statement] == nil {
		w.prepared[statement], w.err = w.tx.PrepareContext(ctx, statement)
	}
	if w.err == nil {
		_, w.err = w.prepared[statement].ExecContext(ctx, args...)
	}
}

func (w *writer) account(ctx context.Context, a *Account) {
	w.exec(ctx, `INSERT INTO billing_accounts VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (period, tenant) DO UPDATE SET body = excluded.body`,
		string(a.Period), a.Tenant, a.From.UnixMicro(), a.To.UnixMicro(), a.ClosedAt.UnixMicro(), encode(a))
}

func (w *writer) invoice(ctx context.Context, seq int64, inv Invoice) {
	digest := inv.Digest
	inv.Digest = ""
	w.exec(ctx, `INSERT INTO billing_invoices VALUES ($1, $2, $3, $4, $5, $6)`, seq, string(inv.Period), inv.Tenant, inv.Currency, encode(inv), digest)
	for _, l := range inv.Lines {
		if l.Corrects != "" {
			w.exec(ctx, `INSERT INTO billing_corrections VALUES ($1, $2)`, string(l.Corrects), seq)
		}
	}
}

// Pin is the usage that a close, or a correction, was made from.
type Pin struct {
	V      int       `json:"v"`
	ID     int64     `json:"id"`
	Period Period    `json:"period"`
	Time   time.Time `json:"time"`
	Actor  string    `json:"actor"`
	// Snapshot is the last version of the configuration that the close knew of.
	Snapshot uint64         `json:"snapshot"`
	Usage    *consumers.Pin `json:"usage"`
}

func (w *writer) pin(ctx context.Context, p Pin) {
	u := p.Usage
	w.exec(ctx, `INSERT INTO billing_pins VALUES ($1, $2, $3, $4, $5, $6)`, p.ID, string(p.Period), u.FromUS, u.ToUS, int64(u.Activity().In(u.Range)), encode(p))
}

// month is what has been closed of a period.
type month struct {
	period Period
	// accounts has only bounds and times, unless it was loaded in full.
	accounts map[string]*Account
	others   *others // nil while they are open
}

// month reads one tenant's account, or everyone's.
func (l *Ledger) month(ctx context.Context, p Period, tenant string, full bool) (*month, error) {
	// The others come first: every account that closed before them is then seen too.
	rest, err := sqlrows.Collect(ctx, l.db, func(o *others) []any { return []any{body[others]{o, &o.V}} }, `SELECT body FROM billing_others WHERE period = $1`, string(p))
	if err != nil {
		return nil, err
	}
	type row struct {
		Account
		fromUS, toUS, closedUS int64
	}
	column := `'{}'`
	if full {
		column = `body`
	}
	where, args := Query{Period: p, Tenant: tenant}.where()
	rows, err := sqlrows.Collect(ctx, l.db, func(r *row) []any {
		return []any{&r.Tenant, &r.fromUS, &r.toUS, &r.closedUS, body[Account]{&r.Account, &r.V}}
	}, `SELECT tenant, from_us, to_us, closed_us, `+column+` FROM billing_accounts WHERE `+where, args...)
	m := &month{period: p, accounts: make(map[string]*Account, len(rows))}
	for i := range rows {
		r := &rows[i]
		r.From, r.To, r.ClosedAt = instant(r.fromUS), instant(r.toUS), instant(r.closedUS)
		m.accounts[r.Tenant] = &r.Account
	}
	if len(rest) > 0 {
		m.others = &rest[0]
	}
	return m, err
}

// closed returns a tenant's account, or nil if its period is open.
func (m *month) closed(tenant string) *Account {
	if a := m.accounts[tenant]; a != nil || m.others == nil || m.others.Except[tenant] {
		return a
	}
	return m.others.account(tenant)
}

func (m *month) has(tenant string) bool { return m.accounts[tenant] != nil }
