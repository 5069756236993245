// Package webhook tells one endpoint about closed and voided invoices, filling ceilings and falling balances.
//
// An event is a row in the control store before it is sent, and its id follows
// from what happened, so finding it twice makes one event. Delivery is at least
// once and in no order. Any number of processes may run on one store.
package webhook

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"embed"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

//go:embed migrations/*.sql
var migrations embed.FS

// The types of event.
const (
	invoiceClosed     = "invoice.closed"
	invoiceVoided     = "invoice.voided"
	ceilingApproached = "ceiling.approached"
	ceilingReached    = "ceiling.reached"
	balanceLow        = "balance.low"
	balanceExhausted  = "balance.exhausted"
)

// Outbox is the events and the state of their delivery. It is safe for concurrent use.
type Outbox struct {
	db  *sql.DB
	now func() time.Time
}

// Open creates or upgrades the tables in control, which also holds the audit trail.
func Open(ctx context.Context, control *sql.DB, now func() time.Time) (*Outbox, error) {
	return &Outbox{control, now}, migrate.Up(ctx, control, "webhook", migrations)
}

// Enable makes every process on the store keep events from now on, even one that
// has no endpoint, such as a command that starts a server of its own.
func (o *Outbox) Enable(ctx context.Context) error {
	if _, err := o.db.ExecContext(ctx, `INSERT INTO webhook_state (id, scan_due_us, scanned_us) VALUES (1, 0, 0) ON CONFLICT DO NOTHING`); err != nil {
		return fmt.Errorf("turning webhooks on: %w", err)
	}
	return nil
}

// payload is a request's body.
type payload[T any] struct {
	V         int       `json:"v"`
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"`
	Data      T         `json:"data"`
}

// event is what the outbox keeps.
type event struct {
	id, kind, tenant, body string
	at                     time.Time
}

// newEvent names an event by its type and its identity, which is stored in ids and so can never change form.
func newEvent[T any](kind, tenant string, at time.Time, data T, identity ...string) event {
	sum := sha256.Sum256([]byte(kind + "\x00" + strings.Join(identity, "\x00")))
	body, _ := json.Marshal(payload[T]{1, kind, at.UTC(), data}) // no type of this package can fail
	return event{fmt.Sprintf("msg_%x", sum[:16]), kind, tenant, string(body), at}
}

func isEnabled(ctx context.Context, db sqlrows.Querier) (bool, error) {
	rows, err := sqlrows.Collect(ctx, db, sqlrows.One[int64], `SELECT id FROM webhook_state`)
	return len(rows) > 0, err
}

// addEvents keeps the events that are new, unless webhooks have never been turned on.
func addEvents(ctx context.Context, tx *sql.Tx, events []event) error {
	enabled, err := isEnabled(ctx, tx)
	if enabled {
		rows := make([][]any, len(events))
		for i, e := range events {
			rows[i] = []any{e.id, e.kind, e.tenant, e.at.UnixMicro(), e.body}
		}
		err = sqlrows.NewInserter(tx, `webhook_events (id, type, tenant, created_us, body)`, `ON CONFLICT DO NOTHING`).Insert(ctx, rows)
	}
	if err != nil {
		return fmt.Errorf("adding events to the outbox: %w", err)
	}
	return nil
}

type invoiceData struct {
	Number        string         `json:"number"`
	Tenant        string         `json:"tenant"`
	ExternalID    string         `json:"external_id,omitempty"`
	Period        billing.Period `json:"period"`
	Currency      string         `json:"currency"`
	Total         string         `json:"total"`
	TotalMinor    int64          `json:"total_minor"`
	Digest        string         `json:"digest"`
	DueDate       string         `json:"due_date,omitempty"`
	PurchaseOrder string         `json:"purchase_order,omitempty"`
	Replaces      string         `json:"replaces,omitempty"`
}

type voidData struct {
	invoiceData
	Reason      string   `json:"reason"`
	CreditNotes []string `json:"credit_notes"`
	ReplacedBy  []string `json:"replaced_by"`
}

// InvoiceVoided is for [billing.Options.Voided].
func InvoiceVoided(ctx context.Context, tx *sql.Tx, inv *billing.Invoice) error {
	data := voidData{
		invoiceData{inv.Number, inv.Tenant, inv.ExternalID, inv.Period, inv.Currency, inv.Total, inv.TotalMinor, inv.Digest, "", inv.PurchaseOrder, inv.Replaces},
		inv.Void.Reason, inv.Void.CreditNotes, inv.Void.ReplacedBy,
	}
	return addEvents(ctx, tx, []event{newEvent(invoiceVoided, inv.Tenant, inv.Void.VoidedAt, data, inv.Number, inv.Digest)})
}

// InvoicesClosed is for [billing.Options.Issued]: an event exists if and only if its invoice does.
func InvoicesClosed(ctx context.Context, tx *sql.Tx, invoices []billing.IssuedInvoice) error {
	events := make([]event, len(invoices))
	for i, inv := range invoices {
		data := invoiceData{inv.Number, inv.Tenant, inv.ExternalID, inv.Period, inv.Currency, inv.Total, inv.TotalMinor, inv.Digest, inv.DueDate, inv.PurchaseOrder, inv.Replaces}
		events[i] = newEvent(invoiceClosed, inv.Tenant, inv.IssuedAt, data, inv.Number, inv.Digest)
	}
	return addEvents(ctx, tx, events)
}
