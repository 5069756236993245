package billing

// A restore takes the ledger back to before numbers that have been sent out. This
// file notices that, and stops all issuing until someone confirms the last numbers.
//
// There are three signs. `tollbook restore` says so. The warehouse witnesses each
// number before it is committed, and so is ahead of a ledger that has lost one. And
// the control store's identity changes when it is copied, restored or failed over;
// that is harmless only if the warehouse has run throughout and knows no later number.

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/storeid"
)

// ErrRestored means that nothing can be issued until [Series.Confirm] has been called.
var ErrRestored = errors.New("the last issued numbers must be confirmed")

// The causes of a [Restore] that the ledger finds by itself.
const (
	causeBehind   = "the control store was restored or failed over, and lacks numbers that the warehouse saw issued"
	causeReplaced = "the control store was restored, copied or failed over"
	causeDeclared = "a restore was declared by confirming later numbers"
)

// restoreActor stands in the audit trail for whoever restored the store, whom tollbook cannot know.
const restoreActor = "restore"

func (h *lastIDs) numbers() books.Numbers {
	return books.Numbers{Invoices: h.invoices, Credits: h.credits}
}

// adoptStore notes which store a new or newly upgraded ledger is in.
func (s *Series) adoptStore(ctx context.Context) (err error) {
	if s.identity, err = storeid.NewReader(ctx, s.db, "billing_head"); err != nil {
		return err
	}
	identity, err := s.identity(ctx, s.db)
	if err == nil {
		_, err = s.db.ExecContext(ctx, `UPDATE billing_stores SET control = $1 WHERE control = ''`, identity)
	}
	if err != nil {
		return fmt.Errorf("identifying the control store: %w", err)
	}
	return nil
}

// NoteRestore records that the control store was restored from a backup at some
// time. Noting it again changes nothing.
func (s *Series) NoteRestore(ctx context.Context, backup string, at time.Time) error {
	return withWriteLock(ctx, s.db, func(tx *sql.Tx, h *lastIDs) error {
		var noted bool
		err := tx.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM billing_restores WHERE time_us = $1)`, at.UnixMicro()).Scan(&noted)
		if err != nil || noted {
			return err
		}
		identity, err := s.identity(ctx, tx)
		if err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, `UPDATE billing_stores SET control = $1`, identity); err != nil {
			return err
		}
		return addRestore(ctx, tx, h, fmt.Sprintf("the books were restored from the backup %.200q", backup), at)
	})
}

// addRestore stops all issuing.
func addRestore(ctx context.Context, tx *sql.Tx, h *lastIDs, cause string, at time.Time) error {
	_, err := tx.ExecContext(ctx, `
		INSERT INTO billing_restores (seq, time_us, cause, held_invoices, held_credits, last_invoices, last_credits, confirmed_us, confirmed_by)
		VALUES ((SELECT coalesce(max(seq), 0) + 1 FROM billing_restores), $1, $2, $3, $4, $3, $4, 0, '')`, at.UnixMicro(), cause, h.invoices, h.credits)
	if err != nil {
		return fmt.Errorf("recording a restore: %w", err)
	}
	return auditRestore(ctx, tx, h, cause, at)
}

func auditRestore(ctx context.Context, tx *sql.Tx, h *lastIDs, cause string, at time.Time) error {
	return audit.Add(ctx, tx, audit.Entry{
		Time: at, Actor: restoreActor, Action: "restore", Kind: auditKind, ID: auditID, After: []byte(encode(h.prefixes.last(h.numbers()))), Reason: cause,
	})
}

// evidence is what the two stores say about whether the ledger has gone back.
type evidence struct {
	witness  books.Witness
	held     books.Numbers
	prefixes prefixes
	identity string
	// replaced says that the control store is not the one that was last checked.
	replaced bool
	// unbroken says that the warehouse is the same, and has run since that check.
	unbroken bool
	// unconfirmed says that a restore has been recorded, and awaits confirmation.
	unconfirmed bool
}

// gather reads the warehouse first. Without the write lock, a close that commits
// between the two reads then puts the ledger ahead, which is no sign of a restore.
func (s *Series) gather(ctx context.Context, db storeid.Querier) (e evidence, err error) {
	if e.witness, err = s.numbers.Witness(ctx); err != nil {
		return e, err
	}
	if e.identity, err = s.identity(ctx, db); err != nil {
		return e, fmt.Errorf("identifying the control store: %w", err)
	}
	var control, warehouse string
	var checkedUS int64
	err = db.QueryRowContext(ctx, `
		SELECT invoices, credits, invoice_prefix, credit_prefix, control, warehouse, checked_us, EXISTS (SELECT 1 FROM billing_restores WHERE confirmed_us = 0)
		FROM billing_head, billing_stores`).Scan(&e.held.Invoices, &e.held.Credits, &e.prefixes.invoice, &e.prefixes.credit, &control, &warehouse, &checkedUS, &e.unconfirmed)
	if err != nil {
		return e, fmt.Errorf("control store: %w", err)
	}
	e.replaced = e.identity != control
	e.unbroken = warehouse != "" && warehouse == e.witness.Table && e.witness.StartedUS <= checkedUS
	return e, nil
}

// newRestore returns the cause of a restore that has not been recorded yet, or "".
func (e *evidence) newRestore() string {
	switch {
	case e.witness.Issued.After(e.held) && !e.unconfirmed:
		return causeBehind
	case e.replaced && (!e.unbroken || e.witness.Reserved.Max(e.witness.Issued).After(e.held)):
		return causeReplaced
	}
	return ""
}

// checkStores runs under the write lock. It records any restore that it finds, and
// which stores it saw. If all is well, it brings the warehouse's witness up to date.
func (s *Series) checkStores(ctx context.Context, tx *sql.Tx, h *lastIDs) (e evidence, err error) {
	if e, err = s.gather(ctx, tx); err != nil {
		return e, err
	}
	if cause := e.newRestore(); cause != "" {
		s.opts.Logger.Warn(cause + "; nothing is issued until `tollbook bill confirm` has the last numbers")
		e.unconfirmed, err = true, addRestore(ctx, tx, h, cause, s.opts.Now())
	} else if e.replaced {
		err = auditRestore(ctx, tx, h, causeReplaced+"; the warehouse shows that no number was lost", s.opts.Now())
	}
	if err != nil {
		return e, err
	}
	_, err = tx.ExecContext(ctx, `UPDATE billing_stores SET control = $1, warehouse = $2, checked_us = $3`, e.identity, e.witness.Table, e.witness.NowUS)
	if err != nil || e.unconfirmed {
		return e, err
	}
	// A writer that died before its commit leaves numbers reserved that were never issued.
	if e.witness.Reserved != e.held {
		err = s.numbers.Store(ctx, e.held, false)
	}
	if err == nil && e.witness.Issued != e.held {
		err = s.numbers.Store(ctx, e.held, true)
	}
	return e, err
}

// watchStores is [Series.checkStores] in a transaction of its own.
func (s *Series) watchStores(ctx context.Context) error {
	return withWriteLock(ctx, s.db, func(tx *sql.Tx, h *lastIDs) error {
		_, err := s.checkStores(ctx, tx, h)
		return err
	})
}

// issue is [withWriteLock] for a writer that takes numbers. It is [ErrRestored] while a restore is unconfirmed.
func (s *Series) issue(ctx context.Context, write func(*sql.Tx, *lastIDs) error) error {
	var restores []Restore
	err := s.witnessed(ctx, func(tx *sql.Tx, h *lastIDs, e evidence) (err error) {
		if !e.unconfirmed {
			return write(tx, h)
		}
		restores, err = loadRestores(ctx, tx)
		return err // the transaction commits, since it may have found the restore
	})
	if err != nil || restores == nil {
		return err
	}
	return restores[len(restores)-1].refusal()
}

// witnessed checks the stores and runs write under one write lock, and tells the warehouse of the numbers that write took.
func (s *Series) witnessed(ctx context.Context, write func(*sql.Tx, *lastIDs, evidence) error) error {
	var before, after books.Numbers
	err := withWriteLock(ctx, s.db, func(tx *sql.Tx, h *lastIDs) error {
		e, err := s.checkStores(ctx, tx, h)
		if err == nil {
			err = write(tx, h, e)
		}
		if before, after = e.held, h.numbers(); err != nil || after == before {
			return err
		}
		return s.numbers.Store(ctx, after, false)
	})
	if err != nil || after == before {
		return err
	}
	// The numbers are issued, whether or not the caller still waits. If this fails, the next check makes up for it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	if err := s.numbers.Store(ctx, after, true); err != nil {
		s.opts.Logger.Warn("the warehouse was not told of the numbers just issued", "error", err)
	}
	return nil
}
