package billing

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"fmt"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules/store"
)

// commit numbers the draft's invoices, and stores them with all that they were made from.
func (l *Ledger) commit(ctx context.Context, tx *sql.Tx, h *head, d *draft, proofs []consumers.Proof, actor string) error {
	if h.pins != d.lastPin {
		return errClosedMeanwhile
	}
	if err := consumers.Recheck(ctx, tx, proofs...); err != nil {
		return err
	}
	w, at := &writer{tx: tx, prepared: map[string]*sql.Stmt{}}, instant(l.opts.Now().UnixMicro())
	newPin := func(p Period, usage *consumers.Pin) int64 {
		h.pins++
		w.pin(ctx, Pin{formatVersion, h.pins, p, at, actor, d.config.snapshot, usage})
		return h.pins
	}
	pin := newPin(d.period, consumers.PinOf(proofs...))
	corrected := map[Period]int64{}
	for _, r := range d.revisions {
		if len(r.applied) > 0 {
			corrected[r.period] = newPin(r.period, r.usage)
		}
		w.revision(ctx, r, corrected[r.period])
	}
	stamp := func(a *Account) { a.Pin, a.BilledPin, a.ClosedAt = pin, pin, at }
	for _, a := range d.closing {
		stamp(a)
		w.account(ctx, a)
	}
	if d.others != nil {
		stamp(d.others.Anonymous)
		stamp(d.others.Named)
		w.exec(ctx, `INSERT INTO billing_others VALUES ($1, $2)`, string(d.period), encode(d.others))
	}
	for i := range d.invoices {
		inv := &d.invoices[i]
		for j := range inv.Lines {
			inv.Lines[j].Pin = corrected[inv.Lines[j].Corrects]
		}
		h.invoices++
		inv.issue(h.invoices, pin, at)
		if w.invoice(ctx, h.invoices, *inv); w.err == nil && l.opts.Issued != nil {
			w.err = l.opts.Issued(ctx, tx, inv)
		}
	}
	if w.err != nil {
		return fmt.Errorf("storing the invoices: %w", w.err)
	}
	return store.AddAudit(ctx, tx, store.AuditEntry{
		Time: at, Actor: actor, Action: "close", Kind: "period", ID: string(d.period), After: []byte(encode(d.summary(pin))),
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

func (d *draft) summary(pin int64) summary {
	s := summary{Tenant: d.tenant, Tenants: len(d.closing), Invoices: len(d.invoices), Pin: pin}
	digests := sha256.New()
	for _, inv := range d.invoices {
		s.First, s.Last = cmp.Or(s.First, inv.Number), inv.Number
		digests.Write([]byte(inv.Digest))
	}
	s.Digest = hex.EncodeToString(digests.Sum(nil))
	return s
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

func (w *writer) pin(ctx context.Context, p Pin) {
	u := p.Usage
	w.exec(ctx, `INSERT INTO billing_pins VALUES ($1, $2, $3, $4, $5, $6)`, p.ID, string(p.Period), u.FromUS, u.ToUS, int64(u.Activity().In(u.Range)), encode(p))
}

func (w *writer) revision(ctx context.Context, r *revision, pin int64) {
	for _, a := range r.applied {
		a.BilledPin = pin
		w.account(ctx, a)
	}
	if r.usage == nil || r.unsettled {
		return
	}
	activity := r.usage.Activity()
	for _, p := range r.pins {
		w.exec(ctx, `UPDATE billing_pins SET settled = $2 WHERE id = $1`, p.id, int64(activity.In(p.Range)))
	}
}
