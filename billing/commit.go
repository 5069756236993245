package billing

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"fmt"
	"hash"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/audit"
)

// commit prices and numbers the draft's invoices, and stores them with all that they were made from.
func (d *draft) commit(ctx context.Context, tx *sql.Tx, h *lastIDs, proofs []proof.Proof, actor string) error {
	if h.pins != d.lastPin {
		return errClosedMeanwhile
	}
	if err := proof.Recheck(ctx, tx, proofs...); err != nil {
		return err
	}
	w := &writer{
		tx: tx, head: h, draft: d, actor: actor, at: instant(d.ledger.opts.Now().UnixMicro()), issued: d.ledger.opts.Issued,
		prepared: map[string]*sql.Stmt{}, corrected: map[Period]int64{}, digests: sha256.New(),
		summary: summary{Tenant: d.tenant, Tenants: len(d.usages)},
	}
	w.summary.Pin = w.pin(ctx, d.period, proof.PinOf(proofs...))
	for _, r := range d.revisions {
		w.revision(ctx, r)
	}
	if d.unlisted != nil {
		w.stamp(d.unlisted.Anonymous)
		w.stamp(d.unlisted.Named)
		w.exec(ctx, `INSERT INTO billing_others (period, body) VALUES ($1, $2)`, string(d.period), encode(d.unlisted))
	}
	for _, t := range d.usages {
		account, invoices, err := d.bill(t)
		if err != nil {
			return err
		}
		w.stamp(&account)
		w.account(ctx, &account)
		for i := range invoices {
			w.invoice(ctx, &invoices[i])
		}
	}
	if w.err != nil {
		return fmt.Errorf("storing the invoices: %w", w.err)
	}
	w.summary.Digest = hex.EncodeToString(w.digests.Sum(nil))
	return audit.Add(ctx, tx, audit.Entry{
		Time: w.at, Actor: actor, Action: "close", Kind: "period", ID: string(d.period), After: []byte(encode(w.summary)),
	})
}

// summary is what the audit trail keeps of a close.
type summary struct {
	Tenant   string `json:"tenant,omitempty"`
	Tenants  int    `json:"tenants"`
	Invoices int    `json:"invoices"`
	First    string `json:"first,omitempty"`
	Last     string `json:"last,omitempty"`
	Pin      int64  `json:"pin"`
	// Digest is the SHA-256 of the invoices' digests, one after the other.
	Digest string `json:"digest"`
}

// writer stores one close in its transaction. It prepares each statement once, and keeps the first error.
type writer struct {
	tx     *sql.Tx
	head   *lastIDs
	draft  *draft
	actor  string
	at     time.Time
	issued func(context.Context, *sql.Tx, *Invoice) error // or nil

	prepared  map[string]*sql.Stmt // closed with the transaction
	corrected map[Period]int64     // the pin of each earlier period's corrections
	summary   summary
	digests   hash.Hash
	err       error
}

func (w *writer) exec(ctx context.Context, statement string, args ...any) {
	if w.err == nil && w.prepared[statement] == nil {
		w.prepared[statement], w.err = w.tx.PrepareContext(ctx, statement)
	}
	if w.err == nil {
		_, w.err = w.prepared[statement].ExecContext(ctx, args...)
	}
}

// pin stores a period's usage under the next id, and returns that.
func (w *writer) pin(ctx context.Context, p Period, usage *books.Pin) int64 {
	w.head.pins++
	pin := Pin{formatVersion, w.head.pins, p, w.at, w.actor, w.draft.config.snapshot, usage}
	w.exec(ctx, `INSERT INTO billing_pins (id, period, from_us, to_us, settled, checked_version, body) VALUES ($1, $2, $3, $4, $5, $6, $7)`,
		pin.ID, string(p), usage.FromUS, usage.ToUS, int64(usage.Activity().In(usage.Range)), accountVersion, encode(pin))
	return pin.ID
}

// revision stores an earlier period's corrected accounts and, if none is left, notes that it owes nothing more.
func (w *writer) revision(ctx context.Context, r *revision) {
	if len(r.applied) > 0 {
		w.corrected[r.period] = w.pin(ctx, r.period, r.usage)
	}
	for _, a := range r.applied {
		a.BilledPin = w.corrected[r.period]
		w.account(ctx, a)
	}
	if r.usage == nil || r.partial {
		return
	}
	activity := r.usage.Activity()
	for _, p := range r.pins {
		w.exec(ctx, `UPDATE billing_pins SET settled = $2, checked_version = $3 WHERE id = $1`, p.id, int64(activity.In(p.Range)), accountVersion)
	}
}

// stamp marks an account as closed by this close.
func (w *writer) stamp(a *Account) {
	a.Pin, a.BilledPin, a.ClosedAt = w.summary.Pin, w.summary.Pin, w.at
}

func (w *writer) account(ctx context.Context, a *Account) {
	w.exec(ctx, `INSERT INTO billing_accounts (period, tenant, from_us, to_us, closed_us, body) VALUES ($1, $2, $3, $4, $5, $6)
		ON CONFLICT (period, tenant) DO UPDATE SET body = excluded.body`,
		string(a.Period), a.Tenant, a.From.UnixMicro(), a.To.UnixMicro(), a.ClosedAt.UnixMicro(), encode(a))
}

// invoice makes a provisional invoice final under the next number, and stores it.
func (w *writer) invoice(ctx context.Context, inv *Invoice) {
	for i := range inv.Lines {
		inv.Lines[i].Pin = w.corrected[inv.Lines[i].Corrects]
	}
	w.head.invoices++
	seq := w.head.invoices
	// When the books were first configured tells two ledgers apart, and outlasts a restore.
	inv.Key = shortDigest(strconv.FormatInt(w.draft.config.sinceUS, 10), inv.fingerprint())
	inv.issue(seq, w.summary.Pin, w.at)

	w.exec(ctx, `INSERT INTO billing_invoices (seq, period, tenant, currency, body, digest) VALUES ($1, $2, $3, $4, $5, $6)`,
		seq, string(inv.Period), inv.Tenant, inv.Currency, inv.body(), inv.Digest)
	for _, l := range inv.Lines {
		if l.Corrects != "" {
			w.exec(ctx, `INSERT INTO billing_corrections (corrects, invoice) VALUES ($1, $2)`, string(l.Corrects), seq)
		}
	}
	if w.err == nil && w.issued != nil {
		w.err = w.issued(ctx, w.tx, inv)
	}

	w.summary.Invoices++
	w.summary.First, w.summary.Last = cmp.Or(w.summary.First, inv.Number), inv.Number
	w.digests.Write([]byte(inv.Digest))
}
