package billing

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Pushes is the queue of documents for Stripe, and the record of what became of each. Package stripe does the sending.
type Pushes struct{ ledger *Ledger }

// PushKind is a kind of document.
type PushKind string

// The kinds, in the order in which an invoice's documents are sent.
const (
	PushInvoice PushKind = "invoice"
	PushCredit  PushKind = "credit_note"
	PushVoid    PushKind = "void"
)

// PushState says how far a document has got.
type PushState string

// The states.
const (
	PushNotQueued PushState = "not_queued" // nobody has asked for it to be sent
	PushWaiting   PushState = "waiting"
	PushSent      PushState = "sent"
	PushSkipped   PushState = "skipped" // Stripe has nothing to do for it
)

// Push is one document's way to Stripe.
type Push struct {
	Kind     PushKind  `json:"kind" enum:"invoice,credit_note,void"`
	Number   string    `json:"number" doc:"A void has its invoice's."`
	Invoice  string    `json:"invoice"`
	Tenant   string    `json:"tenant"`
	Period   Period    `json:"period"`
	Currency string    `json:"currency"`
	Amount   string    `json:"amount"`
	State    PushState `json:"state" enum:"not_queued,waiting,sent,skipped"`
	Customer string    `json:"customer,omitempty"`
	StripeID string    `json:"stripe_id,omitempty" doc:"While the document is waiting, that of a draft."`
	Detail   string    `json:"detail,omitempty" doc:"Why it is waiting, or was skipped."`
	// Refusals counts the requests for it that Stripe has turned down.
	Refusals int64 `json:"-"`

	row      pushRow
	failures int64
}

// pushRow is the primary key of billing_pushes.
type pushRow struct {
	invoice int64
	kind    PushKind
	id      string
}

// Name tells a void from its invoice, whose number it has.
func (p *Push) Name() string {
	if p.Kind == PushVoid {
		return "the void of " + p.Number
	}
	return p.Number
}

// Done reports whether nothing is left to send for the document.
func (p *Push) Done() bool { return p.State == PushSent || p.State == PushSkipped }

// Outgoing is an invoice and the documents against it.
type Outgoing struct {
	Invoice Invoice
	Credits []CreditNote
	// Pushes has the invoice's, then one for each of Credits, and last any void's.
	Pushes []Push
}

// outgoing reads the invoices whose seqs a query selects. Those that were edited are marked Altered.
func (p *Pushes) outgoing(ctx context.Context, brief bool, query string, args ...any) ([]Outgoing, error) {
	db := p.ledger.db
	seqs, err := sqlrows.Collect(ctx, db, sqlrows.One[int64], query, args...)
	if len(seqs) == 0 {
		return nil, err
	}
	var bySeq, byInvoice sqlrows.Where
	sqlrows.In(&bySeq, "seq", seqs)
	sqlrows.In(&byInvoice, "invoice", seqs)
	invoices, err := p.ledger.selectInvoices(ctx, brief, `SELECT `+invoiceColumns+` FROM billing_invoices WHERE `+bySeq.SQL()+` ORDER BY seq`, bySeq.Args...)
	if err != nil {
		return nil, err
	}
	stored := map[pushRow]Push{}
	err = sqlrows.Each(ctx, db, `SELECT invoice, kind, id, state, customer, stripe_id, detail, failures, refusals FROM billing_pushes WHERE `+byInvoice.SQL(),
		byInvoice.Args, func(rows *sql.Rows) error {
			var s Push
			err := rows.Scan(&s.row.invoice, &s.row.kind, &s.row.id, &s.State, &s.Customer, &s.StripeID, &s.Detail, &s.failures, &s.Refusals)
			stored[s.row] = s
			return err
		})
	if err != nil {
		return nil, err
	}
	notes, err := creditNotes(ctx, db, byInvoice.SQL(), byInvoice.Args...)
	if err != nil {
		return nil, err
	}
	against := map[string][]CreditNote{}
	for _, n := range notes {
		against[n.Invoice] = append(against[n.Invoice], n)
	}
	found := make([]Outgoing, len(invoices))
	for i, inv := range invoices {
		o := &found[i]
		o.Invoice, o.Credits = inv, against[inv.Number]
		add := func(kind PushKind, id, number, amount string) {
			row := pushRow{seqs[i], kind, id}
			push, queued := stored[row]
			if !queued {
				push = Push{State: PushNotQueued, row: row}
			}
			push.Kind, push.Number, push.Amount = kind, number, amount
			push.Invoice, push.Tenant, push.Period, push.Currency = inv.Number, inv.Tenant, inv.Period, inv.Currency
			o.Pushes = append(o.Pushes, push)
		}
		add(PushInvoice, "", inv.Number, inv.Total)
		for _, n := range o.Credits {
			add(PushCredit, n.ID, n.Number, n.Amount)
		}
		if inv.Void != nil {
			add(PushVoid, "", inv.Number, inv.Total)
		}
	}
	return found, nil
}

// PushPage is the documents of some invoices, each invoice followed by those against it.
type PushPage struct {
	// InUse says that the period's documents are expected at Stripe. See [Pushes.InUse].
	InUse     bool   `json:"in_use" doc:"Whether this period or an earlier one has been queued for Stripe."`
	Documents []Push `json:"documents"`
	Next      string `json:"next,omitempty"`
}

// List returns the documents of up to q.Limit invoices, which must be above 0.
func (p *Pushes) List(ctx context.Context, q Query) (PushPage, error) {
	page, limit := PushPage{Documents: []Push{}}, q.Limit
	q.Limit++
	query, args, err := q.page(`seq`)
	if err != nil {
		return page, err
	}
	found, err := p.outgoing(ctx, true, query, args...)
	if err != nil {
		return page, err
	}
	if len(found) > limit {
		found, page.Next = found[:limit], found[limit-1].Invoice.Number
	}
	for _, o := range found {
		page.Documents = append(page.Documents, o.Pushes...)
	}
	page.InUse, err = p.InUse(ctx, q.Period)
	return page, err
}

// InUse reports whether an invoice of the period, or of an earlier one, has been queued or is about to be.
// Periods before those were collected in some other way. With no period it asks about all.
func (p *Pushes) InUse(ctx context.Context, period Period) (used bool, err error) {
	var w sqlrows.Where
	w.AndIf(period != "", "period <=", string(period))
	err = p.ledger.db.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT 1 FROM billing_pushes CROSS JOIN billing_invoices WHERE seq = invoice AND `+w.SQL()+`)
			OR EXISTS (SELECT 1 FROM billing_push_state CROSS JOIN billing_invoices WHERE seq > queued_to AND `+w.SQL()+`)`, w.Args...).Scan(&used)
	return used, err
}

// Customers returns who an invoice's tenant may be at Stripe, best first: its external_id at issue, and its present one.
func (p *Pushes) Customers(ctx context.Context, inv *Invoice) ([]string, error) {
	var tenant rules.Tenant
	if !strings.HasPrefix(inv.Tenant, schemas.AnonymousPrefix) {
		stored, err := p.ledger.rules.Get(ctx, rules.KindTenant, inv.Tenant)
		if err == nil {
			err = json.Unmarshal(stored.Body, &tenant)
		}
		if err != nil && !errors.Is(err, sqlrows.ErrNotFound) {
			return nil, err
		}
	}
	return slices.DeleteFunc(slices.Compact([]string{inv.ExternalID, tenant.ExternalID}), func(id string) bool { return id == "" }), nil
}

// ErrOvertaken means that another process has moved a document on since it was read.
var ErrOvertaken = errors.New("another process is sending it")

// Advance stores a waiting document's next state. It is [ErrOvertaken] unless the store still has
// the document as push has it, so of two processes that each made a draft, only one goes on.
func (p *Pushes) Advance(ctx context.Context, push *Push, state PushState, customer, stripeID, detail string) error {
	n, err := sqlrows.Changed(p.ledger.db.ExecContext(ctx, `
		UPDATE billing_pushes SET state = $1, customer = $2, stripe_id = $3, detail = $4
		WHERE invoice = $5 AND kind = $6 AND id = $7 AND state = 'waiting' AND stripe_id = $8`,
		string(state), customer, stripeID, detail, push.row.invoice, string(push.row.kind), push.row.id, push.StripeID))
	if err != nil {
		return fmt.Errorf("noting the push of %s: %w", push.Number, err)
	} else if n == 0 {
		return ErrOvertaken
	}
	push.State, push.Customer, push.StripeID, push.Detail = state, customer, stripeID, detail
	return nil
}

// The wait after a failure doubles, between these bounds.
const (
	firstPushWait = 5 * time.Second
	lastPushWait  = time.Hour
)

// Postpone notes why a document was not sent, with its Refusals. The invoice's other documents wait with it.
func (p *Pushes) Postpone(ctx context.Context, push *Push, why string) error {
	due := p.ledger.opts.Now().Add(min(firstPushWait<<min(push.failures, 20), lastPushWait))
	return sqlrows.Transact(ctx, p.ledger.db, nil, func(tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, `UPDATE billing_pushes SET due_us = $1, detail = $2 WHERE invoice = $3 AND state = 'waiting'`,
			due.UnixMicro(), "it follows "+push.Name(), push.row.invoice)
		if err == nil {
			_, err = tx.ExecContext(ctx, `
				UPDATE billing_pushes SET detail = $1, failures = failures + 1, refusals = $2
				WHERE invoice = $3 AND kind = $4 AND id = $5 AND state = 'waiting'`,
				sqlrows.Text(why), push.Refusals, push.row.invoice, string(push.row.kind), push.row.id)
		}
		return err
	})
}
