package webhook

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// State is how far an event's delivery has got.
type State string

// The states.
const (
	Pending   State = "pending"
	Delivered State = "delivered"
	Failed    State = "failed"
)

// Delivery is an event, and what has come of it.
type Delivery struct {
	ID        string    `json:"id"`
	Type      string    `json:"type"`
	Tenant    string    `json:"tenant"`
	CreatedAt time.Time `json:"created_at"`
	State     State     `json:"state" enum:"pending,delivered,failed"`
	// Attempts counts from the last manual retry.
	Attempts int `json:"attempts"`
	// TriedAt and Result are those of the last attempt that ended.
	TriedAt time.Time       `json:"tried_at,omitzero"`
	Result  string          `json:"result,omitempty"`
	NextAt  time.Time       `json:"next_at,omitzero"`
	Body    json.RawMessage `json:"body"`

	createdUS, triedUS, dueUS int64
}

func instant(timeUS int64) time.Time {
	if timeUS == 0 {
		return time.Time{}
	}
	return time.UnixMicro(timeUS).UTC()
}

func (o *Outbox) load(ctx context.Context, where string, args ...any) ([]Delivery, error) {
	all, err := sqlrows.Collect(ctx, o.db, func(d *Delivery) []any {
		return []any{&d.ID, &d.Type, &d.Tenant, &d.createdUS, &d.State, &d.Attempts, &d.triedUS, &d.Result, &d.dueUS, (*[]byte)(&d.Body)}
	}, `SELECT id, type, tenant, created_us, state, attempts, tried_us, result, due_us, body FROM webhook_events WHERE `+where, args...)
	for i := range all {
		d := &all[i]
		d.CreatedAt, d.TriedAt = instant(d.createdUS), instant(d.triedUS)
		if d.State == Pending {
			d.NextAt = instant(max(d.dueUS, d.createdUS))
		}
	}
	return all, err
}

// Query picks a page of deliveries. An empty field matches all.
type Query struct {
	State  State
	Tenant string
	After  string // the Next of the page before
	Limit  int
}

// Page is deliveries, newest first.
type Page struct {
	Deliveries []Delivery `json:"deliveries"`
	Next       string     `json:"next,omitempty"`
}

// List returns a page of at most q.Limit deliveries, which must be at least 1.
func (o *Outbox) List(ctx context.Context, q Query) (page Page, err error) {
	where, args := `TRUE`, []any{q.Limit + 1}
	for _, c := range [][2]string{
		{`state = $%d`, string(q.State)}, {`tenant = $%d`, q.Tenant},
		{`(created_us, id) < (SELECT created_us, id FROM webhook_events WHERE id = $%d)`, q.After},
	} {
		if c[1] != "" {
			args = append(args, c[1])
			where += ` AND ` + fmt.Sprintf(c[0], len(args))
		}
	}
	page.Deliveries, err = o.load(ctx, where+` ORDER BY created_us DESC, id DESC LIMIT $1`, args...)
	if len(page.Deliveries) > q.Limit {
		page.Deliveries, page.Next = page.Deliveries[:q.Limit], page.Deliveries[q.Limit-1].ID
	}
	return page, err
}

// Count returns how many events are in a state.
func (o *Outbox) Count(ctx context.Context, state State) (n int64, err error) {
	err = o.db.QueryRowContext(ctx, `SELECT count(*) FROM webhook_events WHERE state = $1`, string(state)).Scan(&n)
	return n, err
}

// Retry makes an event due now with all its attempts ahead of it, whatever its
// state. With no id it does so for every failed event. It returns how many.
func (o *Outbox) Retry(ctx context.Context, id, actor string) (n int64, err error) {
	where, which := `id = $1`, id
	if id == "" {
		where, which = `state = $1`, string(Failed)
	}
	err = sqlrows.Transact(ctx, o.db, nil, func(tx *sql.Tx) error {
		n, err = sqlrows.Changed(tx.ExecContext(ctx, `UPDATE webhook_events SET state = 'pending', attempts = 0, due_us = 0 WHERE `+where, which))
		switch {
		case err == nil && n > 0:
			return audit.Add(ctx, tx, audit.Entry{Time: o.now(), Actor: actor, Action: "retry", Kind: "webhook", ID: which})
		case err == nil && id != "":
			return fmt.Errorf("event %.80q: %w", id, sqlrows.ErrNotFound)
		}
		return err
	})
	return n, err
}

// keepFor is longer than any ceiling's period, so no event is forgotten while it could be found again.
const keepFor = 90 * 24 * time.Hour

// prune forgets old events that were delivered. The others stay until they are.
func (o *Outbox) prune(ctx context.Context) error {
	_, err := sqlrows.Changed(o.db.ExecContext(ctx, `DELETE FROM webhook_events WHERE state = 'delivered' AND due_us < $1`, o.now().Add(-keepFor).UnixMicro()))
	return err
}
