package billing

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Query picks invoices. An empty field matches all.
type Query struct {
	Period Period
	Tenant string
	// Corrects keeps the invoices that carry a correction for this period.
	Corrects Period
	// After is a number. Only later invoices are listed, and at most Limit of them unless it is 0.
	After string
	Limit int
}

func (q Query) where() (sql string, args []any) {
	sql = `TRUE`
	for _, c := range [][2]string{
		{`period = %s`, string(q.Period)}, {`tenant = %s`, q.Tenant},
		{`seq IN (SELECT invoice FROM billing_corrections WHERE corrects = %s)`, string(q.Corrects)},
	} {
		if c[1] != "" {
			args = append(args, c[1])
			sql += ` AND ` + fmt.Sprintf(c[0], "$"+strconv.Itoa(len(args)))
		}
	}
	return sql, args
}

// page is the query for the invoices' seqs and these further columns, in order.
func (q Query) page(columns string) (sql string, args []any, err error) {
	var after int64
	if q.After != "" {
		if after, err = invoiceSeq(q.After); err != nil {
			return "", nil, err
		}
	}
	where, args := q.where()
	sql = fmt.Sprintf(`SELECT %s FROM billing_invoices WHERE %s AND seq > %d ORDER BY seq`, columns, where, after)
	if q.Limit > 0 {
		sql += ` LIMIT ` + strconv.Itoa(q.Limit)
	}
	return sql, args, nil
}

// selectInvoices runs a query for bodies and digests. A digest is checked against
// the stored bytes, and so holds whatever fields [Invoice] has gained since.
func (l *Ledger) selectInvoices(ctx context.Context, query string, args ...any) ([]Invoice, error) {
	invoices := []Invoice{}
	err := sqlrows.Each(ctx, l.db, query, args, func(rows *sql.Rows) error {
		var inv Invoice
		var stored, digest string
		if err := rows.Scan(&stored, &digest); err != nil {
			return err
		}
		err := body[Invoice]{&inv, &inv.V}.Scan(stored)
		inv.Digest, inv.Altered = digest, digest != digestOf(stored)
		invoices = append(invoices, inv)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return invoices, nil
}

// intact fails if an invoice has been altered.
func intact(invoices []Invoice, err error) ([]Invoice, error) {
	if i := slices.IndexFunc(invoices, func(inv Invoice) bool { return inv.Altered }); i >= 0 {
		return nil, fmt.Errorf("%s no longer has the digest that it was issued with; run `tollbook reconcile --period %s`", invoices[i].Number, invoices[i].Period)
	}
	return invoices, err
}

// Invoices lists invoices by number. It fails if one is not as it was issued.
func (l *Ledger) Invoices(ctx context.Context, q Query) ([]Invoice, error) {
	return intact(l.storedInvoices(ctx, q))
}

func (l *Ledger) storedInvoices(ctx context.Context, q Query) ([]Invoice, error) {
	sql, args, err := q.page(`body, digest`)
	if err != nil {
		return nil, err
	}
	return l.selectInvoices(ctx, sql, args...)
}

// Invoice returns the invoice of a number, or [ErrNotFound]. It fails if that is not as it was issued.
func (l *Ledger) Invoice(ctx context.Context, number string) (Invoice, error) {
	seq, err := invoiceSeq(number)
	if err != nil {
		return Invoice{}, err
	}
	found, err := intact(l.selectInvoices(ctx, `SELECT body, digest FROM billing_invoices WHERE seq = $1`, seq))
	if len(found) == 0 {
		return Invoice{}, cmp.Or(err, fmt.Errorf("invoice %s: %w", numbered(invoicePrefix, seq), ErrNotFound))
	}
	return found[0], nil
}

// CreditNotes lists the credit notes against the invoices that q picks, by number.
func (l *Ledger) CreditNotes(ctx context.Context, q Query) ([]CreditNote, error) {
	sql, args, err := q.page(`seq`)
	if err != nil {
		return nil, err
	}
	return creditNotes(ctx, l.db, `invoice IN (`+sql+`)`, args...)
}

// Pin returns the pin that an invoice, a correction or an account names.
func (l *Ledger) Pin(ctx context.Context, id int64) (Pin, error) {
	found, err := sqlrows.Collect(ctx, l.db, func(p *Pin) []any { return []any{body[Pin]{p, &p.V}} }, `SELECT body FROM billing_pins WHERE id = $1`, id)
	if len(found) == 0 {
		return Pin{}, cmp.Or(err, fmt.Errorf("the control store has lost pin %d", id))
	}
	return found[0], nil
}

// Pin is the usage that a close, or a correction, was made from.
type Pin struct {
	V      int       `json:"v"`
	ID     int64     `json:"id"`
	Period Period    `json:"period"`
	Time   time.Time `json:"time"`
	Actor  string    `json:"actor"`
	// Snapshot is the last version of the configuration that the close knew of.
	Snapshot uint64     `json:"snapshot"`
	Usage    *books.Pin `json:"usage"`
}

// closedPeriod is what has been closed of a period.
type closedPeriod struct {
	period Period
	// accounts has only bounds and times, unless it was loaded in full.
	accounts map[string]*Account
	unlisted *unlisted // nil while they are open
}

// closedPeriod reads one tenant's account, or everyone's.
func (l *Ledger) closedPeriod(ctx context.Context, p Period, tenant string, full bool) (*closedPeriod, error) {
	// The unlisted tenants are read first, so that every account that closed before them is seen too.
	rest, err := sqlrows.Collect(ctx, l.db, func(o *unlisted) []any { return []any{body[unlisted]{o, &o.V}} }, `SELECT body FROM billing_others WHERE period = $1`, string(p))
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
	m := &closedPeriod{period: p, accounts: make(map[string]*Account, len(rows))}
	for i := range rows {
		r := &rows[i]
		r.From, r.To, r.ClosedAt = instant(r.fromUS), instant(r.toUS), instant(r.closedUS)
		m.accounts[r.Tenant] = &r.Account
	}
	if len(rest) > 0 {
		m.unlisted = &rest[0]
	}
	return m, err
}

// closed returns a tenant's account, or nil if its period is open.
func (m *closedPeriod) closed(tenant string) *Account {
	if a := m.accounts[tenant]; a != nil || m.unlisted == nil || m.unlisted.Except[tenant] {
		return a
	}
	return m.unlisted.account(tenant)
}

func (m *closedPeriod) has(tenant string) bool { return m.accounts[tenant] != nil }

// IsClosed reports whether a period is closed for a tenant or, given none, for any.
func (l *Ledger) IsClosed(ctx context.Context, p Period, tenant string) (bool, error) {
	m, err := l.closedPeriod(ctx, p, tenant, false)
	if err != nil {
		return false, err
	}
	return len(m.accounts) > 0 || m.closed(tenant) != nil, nil
}
