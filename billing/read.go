package billing

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/consumers"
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

func invoiceColumns(inv *Invoice) []any { return []any{body[Invoice]{inv, &inv.V}, &inv.Digest} }

// Invoices lists invoices as they are stored, by number. [Invoice.Intact] checks each.
func (l *Ledger) Invoices(ctx context.Context, q Query) ([]Invoice, error) {
	sql, args, err := q.page(`body, digest`)
	if err != nil {
		return nil, err
	}
	return sqlrows.Collect(ctx, l.db, invoiceColumns, sql, args...)
}

// Invoice returns the invoice of a number, or [ErrNotFound].
func (l *Ledger) Invoice(ctx context.Context, number string) (Invoice, error) {
	seq, err := invoiceSeq(number)
	if err != nil {
		return Invoice{}, err
	}
	found, err := sqlrows.Collect(ctx, l.db, invoiceColumns, `SELECT body, digest FROM billing_invoices WHERE seq = $1`, seq)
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
	Snapshot uint64         `json:"snapshot"`
	Usage    *consumers.Pin `json:"usage"`
}
