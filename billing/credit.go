package billing

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// CreditNote takes an amount off an invoice, which itself stays as it was.
type CreditNote struct {
	V        int    `json:"v"`
	Number   string `json:"number"`
	ID       string `json:"id"`
	Invoice  string `json:"invoice"`
	Tenant   string `json:"tenant"`
	Period   Period `json:"period"` // the invoice's
	Currency string `json:"currency"`
	// Amount is above 0.
	Amount      string    `json:"amount"`
	AmountMinor int64     `json:"amount_minor"`
	Reason      string    `json:"reason"`
	Actor       string    `json:"actor,omitempty"`
	IssuedAt    time.Time `json:"issued_at"`
	// Key is like [Invoice.Key].
	Key string `json:"key,omitempty"`
	// Void says that its invoice is void, so that it counts for nothing.
	Void bool `json:"void,omitempty"`
}

// CreditRequest asks for a credit note. ID is the caller's own, and makes a retry safe.
type CreditRequest struct {
	ID, Invoice, Amount, Reason, Actor string
}

const maxReasonBytes = 1000

func isReason(text string) bool {
	return len(text) <= maxReasonBytes && utf8.ValidString(text) && !strings.ContainsRune(text, 0)
}

func creditNotes(ctx context.Context, db sqlrows.Querier, where string, args ...any) ([]CreditNote, error) {
	return sqlrows.Collect(ctx, db, func(n *CreditNote) []any { return []any{body[CreditNote]{n, &n.V}, &n.Void} },
		`SELECT body, EXISTS (SELECT 1 FROM billing_voids v WHERE v.invoice = billing_credits.invoice) FROM billing_credits WHERE `+where+` ORDER BY seq`, args...)
}

// Credit issues a credit note, or returns the one that has req.ID already. It is
// [ErrConflict] if that one differs, or if the invoice's credits would pass its total.
func (l *Ledger) Credit(ctx context.Context, req CreditRequest) (CreditNote, error) {
	note, _, err := l.credit(ctx, req, false)
	return note, err
}

// TryCredit is a dry run of [Ledger.Credit], which needs no id or reason. A new note has no number.
func (l *Ledger) TryCredit(ctx context.Context, req CreditRequest) (CreditNote, *Effect, error) {
	return l.credit(ctx, req, true)
}

// checkIDAndReason checks those of a credit or a void. A dry run may leave them out.
func checkIDAndReason(what, id, reason string, dryRun bool) error {
	switch {
	case !rules.IsName(id) && (id != "" || !dryRun):
		return fmt.Errorf("%w: a %s needs an id of 1 to 256 bytes of printable text, such as a ticket's number", ErrInvalid, what)
	case strings.TrimSpace(reason) == "" && !dryRun || !isReason(reason):
		return fmt.Errorf("%w: a %s needs a reason, of at most %d bytes of text", ErrInvalid, what, maxReasonBytes)
	}
	return nil
}

func (l *Ledger) credit(ctx context.Context, req CreditRequest, dryRun bool) (CreditNote, *Effect, error) {
	if err := checkIDAndReason("credit", req.ID, req.Reason, dryRun); err != nil {
		return CreditNote{}, nil, err
	}
	if err := l.Series.checkConfirmed(ctx); err != nil {
		return CreditNote{}, nil, err
	}
	inv, err := l.Invoice(ctx, req.Invoice)
	if err != nil {
		return CreditNote{}, nil, err
	}
	var minor int64
	amount, err := ReadAmount(req.Amount, inv.Currency)
	if err == nil {
		minor, err = price.Parse(string(amount), inv.Currency)
	}
	if err != nil {
		return CreditNote{}, nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	} else if minor == 0 {
		return CreditNote{}, nil, fmt.Errorf("%w: a credit needs an amount above 0", ErrInvalid)
	}
	note := CreditNote{
		V: formatVersion, ID: req.ID, Invoice: inv.Number, Tenant: inv.Tenant, Period: inv.Period, Currency: inv.Currency,
		Amount: price.Format(minor, inv.Currency), AmountMinor: minor, Reason: req.Reason, Actor: req.Actor, IssuedAt: instant(l.opts.Now().UnixMicro()),
	}
	note.Key = shortDigest(cmp.Or(inv.Key, inv.Digest), note.ID, note.Amount)
	now, err := l.Series.configured(ctx)
	if err != nil {
		return CreditNote{}, nil, err
	}
	effect := &Effect{Tenant: inv.Tenant, Figures: []Figure{}}
	err = l.Series.issue(ctx, func(tx *sql.Tx, h *lastIDs) error {
		leftMinor, err := note.check(ctx, tx, &inv)
		if effect.Repeated = note.Number != ""; err != nil || effect.Repeated {
			return err
		} else if dryRun {
			effect.Figures = []Figure{figureOf(FigureInvoice, inv.Period, leftMinor, leftMinor-minor, inv.Currency)}
			effect.Figures[0].Invoice = inv.Number
			return nil
		}
		return note.issue(ctx, tx, h, inv.seq(), now.credit)
	})
	if err != nil {
		return CreditNote{}, nil, err
	}
	return note, effect, nil
}

// check returns the invoice's net, if that can take the note. If the note has been issued already, n becomes that one.
func (n *CreditNote) check(ctx context.Context, tx *sql.Tx, inv *Invoice) (leftMinor int64, err error) {
	leftMinor, invoice := inv.TotalMinor, inv.seq()
	earlier, err := creditNotes(ctx, tx, `id = $1 OR invoice = $2`, n.ID, invoice)
	if err != nil {
		return 0, err
	}
	for _, e := range earlier {
		leftMinor -= e.AmountMinor
		if e.ID != n.ID {
			continue
		}
		if e.Invoice != n.Invoice || e.AmountMinor != n.AmountMinor || e.Reason != cmp.Or(n.Reason, e.Reason) {
			return 0, fmt.Errorf("%w: id %q is that of %s, for %s %s on %s (%q); another credit needs another id", ErrConflict, n.ID, e.Number, e.Amount, e.Currency, e.Invoice, e.Reason)
		}
		*n = e
		return 0, nil
	}
	voids, err := sqlrows.Collect(ctx, tx, func(v *Void) []any { return []any{body[Void]{v, &v.V}} }, `SELECT body FROM billing_voids WHERE invoice = $1`, invoice)
	if err != nil {
		return 0, err
	} else if len(voids) > 0 {
		return 0, fmt.Errorf("%w: %s is %s, and takes no credit note", ErrConflict, n.Invoice, &voids[0])
	}
	if n.AmountMinor > leftMinor {
		var advice string
		if slices.ContainsFunc(inv.Lines, func(l Line) bool { return l.Kind == price.Prepaid }) {
			advice = "; to give back what the balance paid, add a grant"
		}
		return 0, fmt.Errorf("%w: only %s %s of %s is left to credit%s", ErrConflict, price.Format(max(leftMinor, 0), n.Currency), n.Currency, n.Invoice, advice)
	}
	return leftMinor, nil
}

func (n *CreditNote) issue(ctx context.Context, tx *sql.Tx, h *lastIDs, invoice int64, prefix string) error {
	h.credits++
	n.Number, h.prefixes.credit = numbered(prefix, h.credits), prefix
	if _, err := tx.ExecContext(ctx, `INSERT INTO billing_credits (seq, id, invoice, body) VALUES ($1, $2, $3, $4)`, h.credits, n.ID, invoice, encode(n)); err != nil {
		return fmt.Errorf("storing the credit note: %w", err)
	}
	return audit.Add(ctx, tx, audit.Entry{
		Time: n.IssuedAt, Actor: n.Actor, Action: "credit", Kind: "invoice", ID: n.Invoice, After: []byte(encode(n)), Reason: n.Reason,
	})
}
