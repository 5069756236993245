package billing

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Void says that an invoice counts for nothing. It is stored beside the invoice, whose bytes stay as they were issued.
type Void struct {
	V        int       `json:"v"`
	ID       string    `json:"id"`
	Reason   string    `json:"reason"`
	VoidedAt time.Time `json:"voided_at"`
	// CreditNotes were against the invoice, and count for nothing either.
	CreditNotes []string `json:"credit_notes"`
	// Reissued says that the period has been priced again. ReplacedBy is still empty if that left nothing to invoice.
	Reissued   bool     `json:"reissued"`
	ReplacedBy []string `json:"replaced_by"`
}

// String says "void", and what replaces the invoice.
func (v *Void) String() string {
	if len(v.ReplacedBy) == 0 {
		return "void"
	}
	return "void, replaced by " + strings.Join(v.ReplacedBy, " and ")
}

// VoidRequest asks for an invoice to be voided, or for a void one to be issued again. ID is the caller's own, and makes a retry safe.
type VoidRequest struct {
	ID, Invoice, Reason, Actor string
	Reissue                    bool
	// Prices may be empty unless the two choices give different amounts.
	Prices Prices
	// Wait is how long streams get to deliver what they have written, before a reissue.
	Wait time.Duration
	// DryRun stores nothing, and needs no ID or reason.
	DryRun bool
}

// VoidResult is what a [VoidRequest] did.
type VoidResult struct {
	Voided string `json:"voided"`
	// Invoices replace it, one for each currency.
	Invoices []Invoice `json:"invoices"`
	// CreditNotes fell with it.
	CreditNotes []CreditNote `json:"credit_notes"`
	// Carried is the lines that wait for the tenant's next invoice.
	Carried []Line `json:"carried"`
	// Committed says that a commitment stands after a void with no reissue, so a true-up may charge the amount again.
	Committed bool `json:"committed,omitempty"`
	// Effect is set only by a dry run, whose new invoices have no numbers.
	Effect *Effect `json:"effect,omitempty"`
}

// Void voids an invoice and, in the same transaction, issues it again if asked to. With no reissue the tenant owes nothing for
// the period in that currency, until a request with another ID asks for one. A retry returns what the first request did.
func (l *Ledger) Void(ctx context.Context, req VoidRequest) (VoidResult, error) {
	if err := checkIDAndReason("void", req.ID, req.Reason, req.DryRun); err != nil {
		return VoidResult{}, err
	} else if req.Prices != "" && (!req.Reissue || req.Prices != PricesDated && req.Prices != PricesLatest) {
		return VoidResult{}, fmt.Errorf("%w: prices are %s or %s, and only a reissue takes them", ErrInvalid, PricesDated, PricesLatest)
	}
	if err := l.Series.checkConfirmed(ctx); err != nil {
		return VoidResult{}, err
	}
	inv, err := l.Invoice(ctx, req.Invoice)
	if err != nil {
		return VoidResult{}, err
	}
	deadline := time.Now().Add(req.Wait)
	v, err := l.tryVoid(ctx, req, &inv, deadline)
	for errors.Is(err, errClosedMeanwhile) || errors.Is(err, proof.ErrOvertaken) {
		v, err = l.tryVoid(ctx, req, &inv, deadline)
	}
	if err != nil {
		return VoidResult{}, fmt.Errorf("voiding %s: %w", inv.Number, err)
	} else if req.DryRun {
		return v.dryResult(ctx)
	}
	if holders, err := l.Balances.Holders(ctx); err != nil || slices.Contains(holders, inv.Tenant) {
		l.Balances.changed(ctx, inv.Tenant)
	}
	return l.voidResult(ctx, inv.Number, req.Reissue)
}

// committed reports whether the invoice counts toward a commitment, or has a true-up.
func (inv *Invoice) committed() bool {
	return inv.Commitment != nil || slices.ContainsFunc(inv.Lines, func(l Line) bool { return l.Kind == price.Commit })
}

func (l *Ledger) voidResult(ctx context.Context, number string, reissued bool) (VoidResult, error) {
	result := VoidResult{Voided: number, Invoices: []Invoice{}}
	inv, err := l.Invoice(ctx, number)
	if err != nil {
		return result, err
	}
	result.Committed = !reissued && inv.committed()
	for i := 0; reissued && i < len(inv.Void.ReplacedBy); i++ {
		reissue, err := l.Invoice(ctx, inv.Void.ReplacedBy[i])
		if err != nil {
			return result, err
		}
		result.Invoices = append(result.Invoices, reissue)
	}
	if result.CreditNotes, err = creditNotes(ctx, l.db, `invoice = $1`, inv.seq()); err != nil {
		return result, err
	}
	result.Carried, err = l.carriedOf(ctx, inv.Tenant)
	return result, err
}

// voiding is one try at a [VoidRequest]. It holds while the ledger's last numbers are those of its draft.
type voiding struct {
	VoidRequest
	draft   *draft
	invoice Invoice
	account Account
	drawing *Drawing // nil if the period has none
	carried []Line
	// later is the invoices that are not void, and correct the period.
	later []Invoice
	// reissue is set by [voiding.stageReissue].
	reissue *reissue
	// repeated says that the request has been done before.
	repeated bool
}

func (l *Ledger) tryVoid(ctx context.Context, req VoidRequest, inv *Invoice, deadline time.Time) (*voiding, error) {
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	v := &voiding{VoidRequest: req}
	if v.draft, err = l.draft(ctx, config, inv.Period, inv.Tenant); err != nil {
		return nil, err
	}
	if v.invoice, err = l.Invoice(ctx, inv.Number); err != nil {
		return nil, err
	}
	return v, v.run(ctx, deadline)
}

func (v *voiding) run(ctx context.Context, deadline time.Time) (err error) {
	// The ids are read after the invoice, so a twin of this request that has voided it is seen as one.
	if v.repeated, err = v.isRetry(ctx); v.repeated || err != nil {
		return err
	}
	if was := v.invoice.Void; was != nil && was.Reissued {
		return fmt.Errorf("%w: it is %s, and has been issued again already; to change that, void what replaces it", ErrConflict, was)
	} else if was != nil && !v.Reissue {
		return fmt.Errorf("%w: it is void already, under the id %q; add --reissue to issue it again", ErrConflict, was.ID)
	}
	if err := v.read(ctx); err != nil {
		return err
	}
	if v.invoice.Void == nil {
		v.cancel(v.invoice.Currency)
		for _, line := range v.invoice.Lines {
			if line.Corrects != "" && line.Corrects != v.invoice.Period {
				v.carried = append(v.carried, line.carriedOn(v.invoice.Number))
			}
		}
		v.carried = withoutOpposites(v.carried)
	}
	if v.Reissue {
		defer v.discard()
		if err := v.stageReissue(ctx, time.Until(deadline)); err != nil {
			return err
		}
	}
	if v.DryRun {
		return nil
	}
	return v.draft.ledger.Series.issue(ctx, func(tx *sql.Tx, h *lastIDs) error { return v.commit(ctx, tx, h) })
}

// isRetry reports whether the request has been done. It is [ErrConflict] if its id is that of another.
func (v *voiding) isRetry(ctx context.Context) (bool, error) {
	type row struct {
		invoice  int64
		reissued bool
		void     Void
	}
	found, err := sqlrows.Collect(ctx, v.draft.ledger.db, func(r *row) []any { return []any{&r.invoice, &r.reissued, body[Void]{&r.void, &r.void.V}} },
		`SELECT invoice, coalesce(reissue_id = $1, FALSE), body FROM billing_voids WHERE id = $1 OR reissue_id = $1`, v.ID)
	if len(found) == 0 {
		return false, err
	}
	switch was := found[0]; {
	case was.invoice != v.invoice.seq():
		return false, fmt.Errorf("%w: id %q is that of the void of another invoice (%q); this one needs another id", ErrConflict, v.ID, was.void.Reason)
	case v.Reissue && !was.reissued:
		return false, fmt.Errorf("%w: id %q voided it with no reissue; to issue it again, use another id", ErrConflict, v.ID)
	case !v.Reissue && was.reissued:
		return false, fmt.Errorf("%w: id %q issued it again, and it is %s", ErrConflict, v.ID, &was.void)
	case was.void.ID == v.ID && was.void.Reason != cmp.Or(v.Reason, was.void.Reason):
		return false, fmt.Errorf("%w: id %q voided it for another reason (%q)", ErrConflict, v.ID, was.void.Reason)
	}
	return true, nil
}

func (v *voiding) read(ctx context.Context) (err error) {
	l, tenant, period := v.draft.ledger, v.invoice.Tenant, v.invoice.Period
	accounts, err := l.wholeAccounts(ctx, period, []string{tenant})
	if err != nil {
		return err
	}
	if v.account = accounts[tenant]; v.account.Pin == 0 {
		return fmt.Errorf("the control store has lost its account; run `tollbook reconcile --period %s`", period)
	}
	if v.carried, err = l.carriedOf(ctx, tenant); err != nil {
		return err
	}
	if v.later, err = l.Invoices(ctx, Query{Tenant: tenant, Corrects: period, Live: true}); err != nil {
		return err
	}
	return l.eachDrawing(ctx, []string{tenant}, period, func(d *Drawing) { v.drawing = d })
}

// cancel makes the period cost nothing in a currency. What later invoices have charged for it is owed back.
func (v *voiding) cancel(currency string) {
	a := &v.account
	a.Void = append(a.Void, currency)
	a.Billed = slices.DeleteFunc(a.Billed, func(l Line) bool { return l.Currency == currency })
	a.TrueUps = slices.DeleteFunc(a.TrueUps, func(t TrueUp) bool { return t.Currency == currency })
	if v.drawing != nil {
		v.drawing.giveBack(currency)
	}
	v.carried = slices.DeleteFunc(v.carried, func(l Line) bool { return l.Corrects == a.Period && l.Currency == currency })
	for _, line := range takenBack(a, currency, v.later) {
		v.carried = append(v.carried, line.carriedOn(v.invoice.Number))
	}
}

// giveBack undoes all that the period drew in a currency. It keeps what gateways counted.
func (d *Drawing) giveBack(currency string) {
	for i := range d.Stretches {
		if s := &d.Stretches[i]; s.Currency == currency {
			s.Cost, s.Invoiced, s.Paid = schemas.Quantity{}, schemas.Quantity{}, nil
		}
	}
	d.Stretches = slices.DeleteFunc(d.Stretches, func(s Stretch) bool { return s.Cost.IsZero() && s.Gate == nil })
	delete(d.PaidMinor, currency)
}

// IsVoid reports whether the period's invoice in a currency is void, and has not been issued again.
func (a *Account) IsVoid(currency string) bool { return slices.Contains(a.Void, currency) }

// lessVoid takes the void currencies out of some costs.
func (a *Account) lessVoid(costs map[string]schemas.Quantity, err error) (map[string]schemas.Quantity, error) {
	maps.DeleteFunc(costs, func(currency string, _ schemas.Quantity) bool { return a.IsVoid(currency) })
	return costs, err
}

func (v *voiding) commit(ctx context.Context, tx *sql.Tx, h *lastIDs) (err error) {
	if h.pins != v.draft.last.pins || h.invoices != v.draft.last.invoices {
		return errClosedMeanwhile
	}
	inv, opts := v.invoice, v.draft.ledger.opts
	at, action := instant(opts.Now().UnixMicro()), audit.Action("reissue")
	if inv.Void == nil {
		inv.Void, action = &Void{V: formatVersion, ID: v.ID, Reason: v.Reason, VoidedAt: at, CreditNotes: []string{}, ReplacedBy: []string{}}, "void"
		notes, err := creditNotes(ctx, tx, `invoice = $1`, inv.seq())
		if err != nil {
			return err
		}
		for _, n := range notes {
			inv.Void.CreditNotes = append(inv.Void.CreditNotes, n.Number)
		}
	}
	if v.reissue == nil {
		err = v.storeCancelled(ctx, tx, h)
	} else {
		inv.Void.Reissued, inv.Void.ReplacedBy = true, v.reissue.numbers
		err = v.reissue.store(ctx, tx, h, v.reissue.proofs, v.Actor)
	}
	if err == nil {
		err = storeCarried(ctx, tx, inv.Tenant, v.carried)
	}
	if err == nil {
		_, err = tx.ExecContext(ctx, `
			INSERT INTO billing_voids (invoice, id, reissue_id, body) VALUES ($1, $2, $3, $4)
			ON CONFLICT (invoice) DO UPDATE SET reissue_id = excluded.reissue_id, body = excluded.body`,
			inv.seq(), inv.Void.ID, sql.NullString{String: v.ID, Valid: v.Reissue}, encode(inv.Void))
	}
	if err == nil && v.invoice.Void == nil && opts.Voided != nil {
		err = opts.Voided(ctx, tx, &inv)
	}
	if err != nil {
		return err
	}
	done := struct {
		*Void
		RequestID string `json:"request_id"`
		Prices    Prices `json:"prices,omitempty"`
	}{inv.Void, v.ID, v.Prices}
	return audit.Add(ctx, tx, audit.Entry{Time: at, Actor: v.Actor, Action: action, Kind: "invoice", ID: inv.Number, After: []byte(encode(done)), Reason: v.Reason})
}

// storeCancelled stores the account and the drawing of a void with no reissue.
func (v *voiding) storeCancelled(ctx context.Context, tx *sql.Tx, h *lastIDs) error {
	a := &v.account
	// No usage is pinned, but whoever has read the ledger tells by this number that it has changed.
	h.pins++
	_, err := tx.ExecContext(ctx, `UPDATE billing_accounts SET body = $1 WHERE period = $2 AND tenant = $3`, encode(a), string(a.Period), a.Tenant)
	if err == nil && v.drawing != nil {
		_, err = tx.ExecContext(ctx, `UPDATE billing_drawings SET body = $1 WHERE tenant = $2 AND period = $3 AND pin = $4`,
			encode(v.drawing), a.Tenant, string(a.Period), v.drawing.Pin)
	}
	return err
}

// countVoids returns a number that rises with each void and each reissue.
func (l *Ledger) countVoids(ctx context.Context) (n int64, err error) {
	if err := l.db.QueryRowContext(ctx, `SELECT count(*) + count(reissue_id) FROM billing_voids`).Scan(&n); err != nil {
		return 0, fmt.Errorf("control store: %w", err)
	}
	return n, nil
}
