package billing

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/internal/storeid"
)

// Series is the two gapless series of numbers, of invoices and of credit notes. It
// gives no number twice, even after the control store is restored: see restore.go.
type Series struct {
	db      *sql.DB
	rules   *store.Store
	numbers *books.InvoiceNumbers
	opts    Options
	// identity tells the control store from a restored one.
	identity storeid.Reader
}

// NoNumber is the last number of a series in which nothing has been issued.
const NoNumber = "none"

// maxSeq leaves a series room to go on, whatever is confirmed.
const maxSeq = 999_999_999_999

// The audit trail's name for the numbering.
const auditKind, auditID = "ledger", "numbering"

// LastNumbers is the last number of each series.
type LastNumbers struct {
	Invoice    string `json:"invoice" doc:"Such as INV-000012, or none."`
	CreditNote string `json:"credit_note" doc:"Such as CN-000003, or none."`
}

// prefixes go before the digits of the two series. A change of prefix starts no new series.
type prefixes struct{ invoice, credit string }

// configured returns the prefixes of the next numbers.
func (s *Series) configured(ctx context.Context) (p prefixes, err error) {
	snapshot, err := s.rules.Snapshot(ctx)
	if err == nil {
		p.invoice, p.credit = snapshot.Settings().Invoicing.Prefixes()
	}
	return p, err
}

func (p prefixes) last(n books.Numbers) LastNumbers {
	name := func(prefix string, seq int64) string {
		if seq == 0 {
			return NoNumber
		}
		return numbered(prefix, seq)
	}
	return LastNumbers{name(p.invoice, n.Invoices), name(p.credit, n.Credits)}
}

// parse takes any prefix but the other series', since a restore may have lost a change of prefix.
func (n LastNumbers) parse(now prefixes) (seqs books.Numbers, err error) {
	if seqs.Invoices, err = parseLast("invoice", now.invoice, n.Invoice, now.credit, rules.DefaultCreditPrefix); err == nil {
		seqs.Credits, err = parseLast("credit note", now.credit, n.CreditNote, now.invoice, rules.DefaultInvoicePrefix)
	}
	return seqs, err
}

func parseLast(series, prefix, number string, otherPrefixes ...string) (int64, error) {
	if number == NoNumber {
		return 0, nil
	}
	given := prefixOf(number)
	seq, err := strconv.ParseUint(number[len(given):], 10, 64)
	if !rules.IsPrefix(given) || slices.Contains(otherPrefixes, strings.ToUpper(given)) || slices.Contains(otherPrefixes, given) || err != nil || seq > maxSeq {
		return 0, fmt.Errorf("%w: the last %s must be a number such as %s, or %s; it is %.40q", ErrInvalid, series, numbered(prefix, 12), NoNumber, number)
	}
	return int64(seq), nil
}

// Numbering is how far the two series of numbers have got, and what restores have done to them.
type Numbering struct {
	// Confirmed is false from a restore until the last numbers are confirmed. Nothing is issued meanwhile.
	Confirmed bool `json:"confirmed"`
	// Last is what the ledger would go on from.
	Last LastNumbers `json:"last"`
	// Witnessed is the least that can be confirmed: Last, or later numbers that the warehouse saw issued.
	Witnessed LastNumbers `json:"witnessed"`
	// Restores is oldest first.
	Restores []Restore `json:"restores"`
}

// Restore is a moment at which the ledger may have gone back to before numbers that were issued.
type Restore struct {
	// Time is when the restore was made or, if tollbook did not make it, noticed.
	Time        time.Time `json:"time"`
	Cause       string    `json:"cause"`
	ConfirmedAt time.Time `json:"confirmed_at,omitzero"`
	ConfirmedBy string    `json:"confirmed_by,omitempty"`
	// Lost is the numbers that were confirmed as issued, and whose documents the ledger no longer holds.
	Lost []NumberRange `json:"lost"`
}

// NumberRange is consecutive numbers of one series.
type NumberRange struct {
	First string `json:"first"`
	Last  string `json:"last"`
}

// String says when the restore was, and what happened.
func (r Restore) String() string {
	return fmt.Sprintf("%s (%s UTC)", r.Cause, r.Time.Format("2006-01-02 15:04"))
}

// LostNumbers lists Lost in words, or is empty.
func (r Restore) LostNumbers() string {
	var ranges []string
	for _, lost := range r.Lost {
		if ranges = append(ranges, lost.First); lost.Last != lost.First {
			ranges[len(ranges)-1] += " to " + lost.Last
		}
	}
	return strings.Join(ranges, " and ")
}

func (r Restore) refusal() error {
	return fmt.Errorf("%s, so %w before another is given. Look them up in the system that takes your invoices, "+
		"and run: tollbook bill confirm --last-invoice NUMBER --last-credit-note NUMBER", r, ErrRestored)
}

func loadRestores(ctx context.Context, db sqlrows.Querier) ([]Restore, error) {
	restores := []Restore{}
	err := sqlrows.Each(ctx, db, `
		SELECT time_us, cause, held_invoices, held_credits, last_invoices, last_credits, confirmed_us, confirmed_by, invoice_prefix, credit_prefix
		FROM billing_restores ORDER BY seq`, nil, func(rows *sql.Rows) error {
		r := Restore{Lost: []NumberRange{}}
		var timeUS, confirmedUS int64
		var held, last books.Numbers
		var p prefixes
		if err := rows.Scan(&timeUS, &r.Cause, &held.Invoices, &held.Credits, &last.Invoices, &last.Credits, &confirmedUS, &r.ConfirmedBy, &p.invoice, &p.credit); err != nil {
			return err
		}
		if r.Time = instant(timeUS); confirmedUS != 0 {
			r.ConfirmedAt = instant(confirmedUS)
		}
		if last.Invoices > held.Invoices {
			r.Lost = append(r.Lost, NumberRange{numbered(p.invoice, held.Invoices+1), numbered(p.invoice, last.Invoices)})
		}
		if last.Credits > held.Credits {
			r.Lost = append(r.Lost, NumberRange{numbered(p.credit, held.Credits+1), numbered(p.credit, last.Credits)})
		}
		restores = append(restores, r)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	return restores, nil
}

// Numbering looks for a restore, and returns the state of the numbers. It waits for other writers only if it finds one.
func (s *Series) Numbering(ctx context.Context) (Numbering, error) {
	e, err := s.gather(ctx, s.db)
	if err == nil && (e.replaced || e.newRestore() != "") {
		err = s.watchStores(ctx)
	}
	if err != nil {
		return Numbering{}, err
	}
	restores, err := loadRestores(ctx, s.db)
	return Numbering{
		Confirmed: len(restores) == 0 || !restores[len(restores)-1].ConfirmedAt.IsZero(),
		Last:      e.prefixes.last(e.held), Witnessed: e.prefixes.last(e.held.Max(e.witness.Issued)), Restores: restores,
	}, err
}

// checkConfirmed gives [ErrRestored] before any work is done, or any other error hides it.
func (s *Series) checkConfirmed(ctx context.Context) error {
	n, err := s.Numbering(ctx)
	if err != nil || n.Confirmed {
		return err
	}
	return n.Restores[len(n.Restores)-1].refusal()
}

// Confirm takes the last numbers that were issued before a restore, and lets
// numbering go on after them. It also serves for a restore that went unnoticed.
// Numbers before those known to be issued are [ErrConflict].
func (s *Series) Confirm(ctx context.Context, last LastNumbers, actor string) (Numbering, error) {
	now, err := s.configured(ctx)
	if err != nil {
		return Numbering{}, err
	}
	seqs, err := last.parse(now)
	if err != nil {
		return Numbering{}, err
	}
	if _, err := s.Numbering(ctx); err != nil { // a restore that this finds is kept, even if the numbers are refused
		return Numbering{}, err
	}
	err = s.witnessed(ctx, func(tx *sql.Tx, h *lastIDs, e evidence) error {
		if known := e.held.Max(e.witness.Issued); known.After(seqs) {
			least := e.prefixes.last(known)
			return fmt.Errorf("%w: the last invoice is known to be at least %s, and the last credit note %s; confirm those or later ones", ErrConflict, least.Invoice, least.CreditNote)
		}
		if !e.unconfirmed {
			if seqs == e.held {
				return nil // a retry
			}
			if err := addRestore(ctx, tx, h, causeDeclared, s.opts.Now()); err != nil {
				return err
			}
		}
		return confirm(ctx, tx, h, seqs, prefixes{prefixOf(last.Invoice), prefixOf(last.CreditNote)}, actor, s.opts.Now())
	})
	if err != nil {
		return Numbering{}, err
	}
	return s.Numbering(ctx)
}

// confirm moves both series on to seqs. The numbers that it passes over count as lost in the latest restore.
func confirm(ctx context.Context, tx *sql.Tx, h *lastIDs, seqs books.Numbers, given prefixes, actor string, at time.Time) error {
	before := h.prefixes.last(h.numbers())
	if seqs.Invoices > h.invoices {
		h.prefixes.invoice = given.invoice
	}
	if seqs.Credits > h.credits {
		h.prefixes.credit = given.credit
	}
	_, err := tx.ExecContext(ctx, `
		UPDATE billing_restores SET held_invoices = $1, held_credits = $2, last_invoices = $3, last_credits = $4, invoice_prefix = $5, credit_prefix = $6
		WHERE seq = (SELECT max(seq) FROM billing_restores)`, h.invoices, h.credits, seqs.Invoices, seqs.Credits, h.prefixes.invoice, h.prefixes.credit)
	if err == nil {
		_, err = tx.ExecContext(ctx, `UPDATE billing_restores SET confirmed_us = $1, confirmed_by = $2 WHERE confirmed_us = 0`, at.UnixMicro(), actor)
	}
	if err != nil {
		return fmt.Errorf("storing the confirmed numbers: %w", err)
	}
	h.invoices, h.credits = seqs.Invoices, seqs.Credits
	return audit.Add(ctx, tx, audit.Entry{
		Time: at, Actor: actor, Action: "confirm", Kind: auditKind, ID: auditID, Before: []byte(encode(before)), After: []byte(encode(h.prefixes.last(seqs))),
	})
}
