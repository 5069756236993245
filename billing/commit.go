package billing

import (
	"context"
	"database/sql"
	"encoding/hex"
	"fmt"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// batchSize is how many invoices or accounts are in memory at a time.
const batchSize = 500

// commit stores the staged invoices with all that they were made from. It prices nothing, because on SQLite every other writer waits for it.
func (s *staged) commit(ctx context.Context, tx *sql.Tx, h *lastIDs, proofs []proof.Proof, actor string) error {
	if h.pins != s.draft.last.pins || h.invoices != s.draft.last.invoices {
		return errClosedMeanwhile
	}
	if err := s.store(ctx, tx, h, proofs, actor); err != nil {
		return err
	}
	s.summary.Digest = hex.EncodeToString(s.digests.Sum(nil))
	return audit.Add(ctx, tx, audit.Entry{
		Time: s.at, Actor: actor, Action: "close", Kind: "period", ID: string(s.draft.period), After: []byte(encode(s.summary)),
	})
}

func (s *staged) store(ctx context.Context, tx *sql.Tx, h *lastIDs, proofs []proof.Proof, actor string) error {
	if err := proof.Recheck(ctx, tx, proofs...); err != nil {
		return err
	}
	err := s.storePeriods(ctx, tx, proof.PinOf(proofs...), actor)
	if err == nil {
		err = s.storeAccounts(ctx, tx)
	}
	if err == nil {
		err = s.storeDrawings(ctx, tx)
	}
	if err == nil {
		err = s.storeInvoices(ctx, tx)
	}
	if err != nil {
		return fmt.Errorf("storing the invoices: %w", err)
	}
	h.pins, h.invoices = s.summary.Pin+int64(len(s.correctionPins)), h.invoices+int64(s.summary.Invoices)
	if s.summary.Invoices > 0 {
		h.prefixes.invoice = prefixOf(s.summary.Last)
	}
	return s.dropCarried(ctx, tx)
}

// storePeriods stores the pins and the unlisted tenants' terms, and notes which earlier periods owe nothing more.
func (s *staged) storePeriods(ctx context.Context, tx *sql.Tx, usage *books.Pin, actor string) (err error) {
	exec := func(statement string, args ...any) {
		if err == nil {
			_, err = tx.ExecContext(ctx, statement, args...)
		}
	}
	storePin := func(id int64, p Period, usage *books.Pin) {
		exec(`INSERT INTO billing_pins (id, period, from_us, to_us, settled, checked_version, checked_exclusions, body) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)`,
			id, string(p), usage.FromUS, usage.ToUS, int64(usage.Activity().In(usage.Range)), accountVersion, s.exclusions,
			encode(Pin{formatVersion, id, p, s.at, actor, s.draft.config.snapshot, usage, s.exclusions}))
	}
	storePin(s.summary.Pin, s.draft.period, usage)
	for _, r := range s.draft.revisions {
		if id, corrected := s.correctionPins[r.period]; corrected {
			storePin(id, r.period, r.usage)
		}
		if r.usage == nil || r.partial {
			continue
		}
		activity := r.usage.Activity()
		for _, p := range r.pins {
			exec(`UPDATE billing_pins SET settled = $2, checked_version = $3, checked_exclusions = $4 WHERE id = $1`,
				p.id, int64(activity.In(p.Range)), accountVersion, s.exclusions)
		}
	}
	if o := s.draft.unlisted; o != nil {
		s.stamp(o.Anonymous)
		s.stamp(o.Named)
		exec(`INSERT INTO billing_others (period, body) VALUES ($1, $2)`, string(s.draft.period), encode(o))
	}
	return err
}

func (s *staged) storeAccounts(ctx context.Context, tx *sql.Tx) error {
	accounts := sqlrows.NewInserter(tx, `billing_accounts (period, tenant, from_us, to_us, closed_us, body)`,
		`ON CONFLICT (period, tenant) DO UPDATE SET body = excluded.body`)
	for batch, err := range s.accounts.Batches(batchSize) {
		if err != nil {
			return err
		}
		var rows [][]any
		for _, a := range batch {
			rows = append(rows, []any{a.Period, a.Tenant, a.FromUS, a.ToUS, a.ClosedUS, a.Body})
		}
		if err := accounts.Insert(ctx, rows); err != nil {
			return err
		}
	}
	return nil
}

func (s *staged) storeDrawings(ctx context.Context, tx *sql.Tx) error {
	drawings := sqlrows.NewInserter(tx, `billing_drawings (tenant, period, pin, body)`, "")
	for batch, err := range s.drawings.Batches(batchSize) {
		if err != nil {
			return err
		}
		var rows [][]any
		for _, d := range batch {
			rows = append(rows, []any{d.Tenant, d.Period, d.Pin, d.Body})
		}
		if err := drawings.Insert(ctx, rows); err != nil {
			return err
		}
	}
	return nil
}

func (s *staged) storeInvoices(ctx context.Context, tx *sql.Tx) error {
	invoices := sqlrows.NewInserter(tx, `billing_invoices (seq, period, tenant, currency, replaces, body, digest)`, "")
	corrections := sqlrows.NewInserter(tx, `billing_corrections (corrects, invoice)`, "")
	for batch, err := range s.invoices.Batches(batchSize) {
		if err != nil {
			return err
		}
		var invoiceRows, correctionRows [][]any
		var issued []IssuedInvoice
		for _, row := range batch {
			inv := row.Issued
			issued = append(issued, inv)
			invoiceRows = append(invoiceRows, []any{row.Seq, string(inv.Period), inv.Tenant, inv.Currency, row.Replaces, row.Body, inv.Digest})
			for _, p := range row.Corrects {
				correctionRows = append(correctionRows, []any{string(p), row.Seq})
			}
		}
		if err = invoices.Insert(ctx, invoiceRows); err == nil {
			err = corrections.Insert(ctx, correctionRows)
		}
		if notify := s.draft.ledger.opts.Issued; err == nil && notify != nil {
			err = notify(ctx, tx, issued)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
