package billing

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Query picks invoices. An empty field matches all.
type Query struct {
	Period Period
	Tenant string
	// Corrects keeps the invoices that carry a correction for this period.
	Corrects Period
	// Live leaves out the invoices that are void.
	Live bool
	// After is a number. Only later invoices are listed, and at most Limit of them unless it is 0.
	After string
	Limit int
	// Brief leaves out each invoice's parts, and its lines other than corrections. That is far quicker for a list of totals.
	Brief bool
}

func (q Query) where() (sql string, args []any) {
	if sql = `TRUE`; q.Live {
		sql = `seq NOT IN (SELECT invoice FROM billing_voids)`
	}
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

const invoiceColumns = `body, digest, (SELECT v.body FROM billing_voids v WHERE v.invoice = seq)`

// selectInvoices runs a query for invoiceColumns. A digest is checked against
// the stored bytes, and so holds whatever fields [Invoice] has gained since.
func (l *Ledger) selectInvoices(ctx context.Context, brief bool, query string, args ...any) ([]Invoice, error) {
	type row struct {
		body, digest string
		void         sql.NullString
	}
	rows, err := sqlrows.Collect(ctx, l.db, func(r *row) []any { return []any{&r.body, &r.digest, &r.void} }, query, args...)
	if err != nil {
		return nil, err
	}
	// Decoding is most of what a page of invoices costs, so a long page is decoded on several cores.
	const perGoroutine = 250
	invoices := make([]Invoice, len(rows))
	var decoding errgroup.Group
	for first := 0; first < len(rows); first += perGoroutine {
		decoding.Go(func() (err error) {
			for i := first; i < min(first+perGoroutine, len(rows)) && err == nil; i++ {
				inv := &invoices[i]
				err = inv.decode(rows[i].body, brief)
				inv.Digest, inv.Altered = rows[i].digest, rows[i].digest != digestOf(rows[i].body)
				if inv.Void = nil; err == nil && rows[i].void.Valid {
					inv.Void = &Void{}
					err = body[Void]{inv.Void, &inv.Void.V}.Scan(rows[i].void.String)
				}
			}
			return err
		})
	}
	if err := decoding.Wait(); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return invoices, nil
}

// decode reads a stored body. See [Query.Brief].
func (inv *Invoice) decode(stored string, brief bool) error {
	whole := body[Invoice]{inv, &inv.V}
	if !brief {
		return whole.Scan(stored)
	}
	type line struct{ Corrects Period }
	type briefInvoice struct {
		*Invoice
		Lines []line     `json:"lines"`
		Parts []struct{} `json:"parts"`
	}
	short := briefInvoice{Invoice: inv}
	err := body[briefInvoice]{&short, &inv.V}.Scan(stored)
	if inv.Lines = []Line{}; err == nil && slices.ContainsFunc(short.Lines, func(l line) bool { return l.Corrects != "" }) {
		err = whole.Scan(stored)
	}
	inv.Lines, inv.Parts = slices.DeleteFunc(inv.Lines, func(l Line) bool { return l.Corrects == "" }), []Part{}
	return err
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
	sql, args, err := q.page(invoiceColumns)
	if err != nil {
		return nil, err
	}
	return intact(l.selectInvoices(ctx, q.Brief, sql, args...))
}

// EachInvoice is [Ledger.Invoices] for any number of invoices. It holds a batch at a time, and no
// connection while each runs. It ignores q.Limit, and stops at the first error.
func (l *Ledger) EachInvoice(ctx context.Context, q Query, each func(*Invoice) error) error {
	for q.Limit = batchSize; ; {
		batch, err := l.Invoices(ctx, q)
		for i := 0; i < len(batch) && err == nil; i++ {
			err = each(&batch[i])
		}
		if err != nil || len(batch) < batchSize {
			return err
		}
		q.After = batch[len(batch)-1].Number
	}
}

// Invoice returns the invoice of a number, or [ErrNotFound]. It fails if that is not as it was issued.
func (l *Ledger) Invoice(ctx context.Context, number string) (Invoice, error) {
	seq, err := invoiceSeq(number)
	if err != nil {
		return Invoice{}, err
	}
	found, err := intact(l.selectInvoices(ctx, false, `SELECT `+invoiceColumns+` FROM billing_invoices WHERE seq = $1`, seq))
	// The prefix must be the invoice's own, or a credit note's number would find the invoice with the same digits.
	if prefix := prefixOf(number); len(found) == 0 || prefix != "" && !strings.EqualFold(prefix, prefixOf(found[0].Number)) {
		return Invoice{}, cmp.Or(err, fmt.Errorf("invoice %s: %w", numbered(prefix, seq), ErrNotFound))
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
	// Exclusions is the last entry of the log of exclusions that the close knew of.
	Exclusions int64 `json:"exclusions,omitempty"`
}
