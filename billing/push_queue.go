package billing

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/migrate"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// unqueuedAmendments selects the rows that billing_pushes lacks for documents against invoices that it has.
const unqueuedAmendments = `
	SELECT invoice, kind, id FROM (SELECT invoice, 'credit_note' AS kind, id FROM billing_credits UNION ALL SELECT invoice, 'void', '' FROM billing_voids) AS d
	WHERE EXISTS (SELECT 1 FROM billing_pushes p WHERE p.invoice = d.invoice)
		AND NOT EXISTS (SELECT 1 FROM billing_pushes p WHERE p.invoice = d.invoice AND p.kind = d.kind AND p.id = d.id)`

const intoPushes = `INSERT INTO billing_pushes (invoice, kind, id) `

// Queue asks for the documents of q's period and tenant to be sent, and makes those that were waiting due at once.
func (p *Pushes) Queue(ctx context.Context, q Query, actor string) error {
	where, args := q.where()
	invoices := `invoice IN (SELECT seq FROM billing_invoices WHERE ` + where + `)`
	return p.change(ctx, func(tx *sql.Tx) error {
		var added int64
		for _, rows := range []string{`SELECT seq, 'invoice', '' FROM billing_invoices WHERE ` + where, unqueuedAmendments + ` AND ` + invoices} {
			n, err := sqlrows.Changed(tx.ExecContext(ctx, intoPushes+rows+` ON CONFLICT DO NOTHING`, args...))
			if err != nil {
				return err
			}
			added += n
		}
		if _, err := tx.ExecContext(ctx, `UPDATE billing_pushes SET due_us = 0 WHERE state = 'waiting' AND `+invoices, args...); err != nil || added == 0 {
			return err
		}
		asked := struct {
			Tenant    string `json:"tenant,omitempty"`
			Documents int64  `json:"documents"`
		}{q.Tenant, added}
		return audit.Add(ctx, tx, audit.Entry{Time: p.ledger.opts.Now(), Actor: actor, Action: "push", Kind: "period", ID: string(q.Period), After: []byte(encode(asked))})
	})
}

// change runs write in a transaction, beside which nothing else adds to the queue.
func (p *Pushes) change(ctx context.Context, write func(*sql.Tx) error) error {
	err := sqlrows.Transact(ctx, p.ledger.db, nil, func(tx *sql.Tx) error {
		if _, err := tx.ExecContext(ctx, `UPDATE billing_push_state SET id = id`); err != nil {
			return err
		}
		return write(tx)
	})
	if err != nil {
		return fmt.Errorf("changing the queue for Stripe: %w", err)
	}
	return nil
}

// StartAutomatic makes [Pushes.QueueNew] take the invoices that are issued from now on, in any
// process. It reports false, and changes nothing, if that had started already.
func (p *Pushes) StartAutomatic(ctx context.Context) (started bool, err error) {
	n, err := sqlrows.Changed(p.ledger.db.ExecContext(ctx, `UPDATE billing_push_state SET queued_to = (SELECT invoices FROM billing_head) WHERE queued_to IS NULL`))
	return n > 0, err
}

// StopAutomatic undoes [Pushes.StartAutomatic]. What is issued until the next start is never queued unasked.
func (p *Pushes) StopAutomatic(ctx context.Context) error {
	_, err := p.ledger.db.ExecContext(ctx, `UPDATE billing_push_state SET queued_to = NULL WHERE queued_to IS NOT NULL`)
	return err
}

// QueueNew queues the invoices that were issued since [Pushes.StartAutomatic], which it calls
// if need be, and the documents against any queued invoice. It only reads if there are none.
func (p *Pushes) QueueNew(ctx context.Context) error {
	var stopped, behind bool
	err := p.ledger.db.QueryRowContext(ctx, `
		SELECT queued_to IS NULL, coalesce(queued_to, 0) < invoices OR EXISTS (`+unqueuedAmendments+`)
		FROM billing_push_state CROSS JOIN billing_head`).Scan(&stopped, &behind)
	if err == nil && stopped {
		_, err = p.StartAutomatic(ctx)
	}
	if err != nil || !behind {
		return err
	}
	return p.change(ctx, func(tx *sql.Tx) error {
		var last int64
		if err := tx.QueryRowContext(ctx, `SELECT invoices FROM billing_head`).Scan(&last); err != nil {
			return err
		}
		// An invoice that was never queued was collected in some other way, and its reissue would be collected twice.
		_, err := tx.ExecContext(ctx, intoPushes+`
			SELECT seq, 'invoice', '' FROM billing_invoices WHERE seq > (SELECT queued_to FROM billing_push_state) AND seq <= $1
				AND (period, tenant) NOT IN (
					SELECT period, tenant FROM billing_voids v CROSS JOIN billing_invoices
					WHERE seq = v.invoice AND seq <= (SELECT queued_to FROM billing_push_state)
						AND NOT EXISTS (SELECT 1 FROM billing_pushes p WHERE p.invoice = v.invoice))
			ON CONFLICT DO NOTHING`, last)
		if err == nil {
			_, err = tx.ExecContext(ctx, `UPDATE billing_push_state SET queued_to = $1 WHERE queued_to IS NOT NULL`, last)
		}
		if err == nil {
			_, err = tx.ExecContext(ctx, intoPushes+unqueuedAmendments)
		}
		return err
	})
}

// UseMode says whether the key is a live one. The first live key forgets what test keys have queued and sent,
// which would otherwise pass for collected. After that a test key is [ErrConflict].
func (p *Pushes) UseMode(ctx context.Context, live bool) error {
	var wasLive bool
	switch err := p.ledger.db.QueryRowContext(ctx, `SELECT live FROM billing_push_state`).Scan(&wasLive); {
	case err != nil || live == wasLive:
		return err
	case wasLive:
		return fmt.Errorf("%w: these books are pushed to Stripe with a live key, and this is a test key", ErrConflict)
	}
	return p.change(ctx, func(tx *sql.Tx) error {
		n, err := sqlrows.Changed(tx.ExecContext(ctx, `
			UPDATE billing_push_state SET live = TRUE, queued_to = CASE WHEN queued_to IS NOT NULL THEN (SELECT invoices FROM billing_head) END WHERE NOT live`))
		if n > 0 {
			_, err = tx.ExecContext(ctx, `DELETE FROM billing_pushes`)
		}
		return err
	})
}

// pushBatch is how many invoices a process sends before another may have a turn.
const pushBatch = 40

// EachDue passes send the invoices of q's period and tenant that have a document due, by number and a batch at a time.
// Only one process on the store is within send at any time, unless its connection fails. One that dies gives up its turn at once.
func (p *Pushes) EachDue(ctx context.Context, q Query, send func([]Outgoing) error) error {
	where, args := q.where()
	for after := int64(0); ; {
		due := fmt.Sprintf(`
			SELECT DISTINCT invoice FROM billing_pushes CROSS JOIN billing_invoices
			WHERE seq = invoice AND state = 'waiting' AND due_us <= %d AND invoice > %d AND %s ORDER BY invoice LIMIT %d`,
			p.ledger.opts.Now().UnixMicro(), after, where, pushBatch)
		if seqs, err := sqlrows.Collect(ctx, p.ledger.db, sqlrows.One[int64], due, args...); len(seqs) == 0 {
			return err
		}
		err := migrate.Exclusive(ctx, p.ledger.db, "push", func() error {
			batch, err := p.outgoing(ctx, false, due, args...) // the process that had the turn may have sent some
			if len(batch) == 0 {
				return err
			}
			after = batch[len(batch)-1].Pushes[0].row.invoice
			return send(batch)
		})
		if err != nil {
			return err
		}
	}
}

// PushSummary counts the documents that have been queued.
type PushSummary struct {
	Sent    int64 `json:"sent"`
	Skipped int64 `json:"skipped"`
	Waiting int64 `json:"waiting"`
	// FirstWaiting is the waiting documents of the first few invoices that have any.
	FirstWaiting []Push `json:"first_waiting"`
}

// Summary covers the queued documents of q's period and tenant.
func (p *Pushes) Summary(ctx context.Context, q Query) (PushSummary, error) {
	where, args := q.where()
	from := ` FROM billing_pushes CROSS JOIN billing_invoices WHERE seq = invoice AND ` + where
	s := PushSummary{FirstWaiting: []Push{}}
	err := p.ledger.db.QueryRowContext(ctx, `
		SELECT count(*) FILTER (WHERE state = 'sent'), count(*) FILTER (WHERE state = 'skipped'), count(*) FILTER (WHERE state = 'waiting')`+from,
		args...).Scan(&s.Sent, &s.Skipped, &s.Waiting)
	if err != nil {
		return s, err
	}
	found, err := p.outgoing(ctx, true, `SELECT DISTINCT invoice`+from+` AND state = 'waiting' ORDER BY invoice LIMIT 10`, args...)
	for _, o := range found {
		for _, push := range o.Pushes {
			if push.State == PushWaiting {
				s.FirstWaiting = append(s.FirstWaiting, push)
			}
		}
	}
	return s, err
}

// Waiting counts the waiting documents of all periods.
func (p *Pushes) Waiting(ctx context.Context) (n int64, err error) {
	err = p.ledger.db.QueryRowContext(ctx, `SELECT count(*) FROM billing_pushes WHERE state = 'waiting'`).Scan(&n)
	return n, err
}
