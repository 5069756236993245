package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

const maxAuditText = 4096

// AuditEntry says who changed what.
type AuditEntry struct {
	Seq    uint64          `json:"seq"` // from 1, in the order of commits
	Time   time.Time       `json:"time"`
	Actor  string          `json:"actor"`
	Action Action          `json:"action"`
	Kind   string          `json:"kind"` // a rules.Kind, or another package's, such as "stream"
	ID     string          `json:"id"`
	Before json.RawMessage `json:"before,omitempty"`
	After  json.RawMessage `json:"after,omitempty"`
	Reason string          `json:"reason,omitempty"`
	// Snapshot is the number that the change made, or 0 if it made none.
	Snapshot uint64 `json:"snapshot,omitempty"`

	serviceBefore, serviceAfter string
}

func (e *AuditEntry) check() error {
	if e.Actor == "" || e.Time.IsZero() {
		return errors.New("an audited change needs an actor and a time")
	}
	// PostgreSQL refuses bad UTF-8 and NUL, and SQLite would not.
	for _, text := range []string{e.Actor, string(e.Action), e.Kind, e.ID, e.Reason} {
		if len(text) > maxAuditText || !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return refusef("%.40q cannot be audited; use UTF-8 text of at most %d bytes, with no NUL", text, maxAuditText)
		}
	}
	for _, body := range []json.RawMessage{e.Before, e.After} {
		if len(body) > 0 && !json.Valid(body) {
			return errors.New("an audit entry's before and after must be JSON")
		}
	}
	return nil
}

// AddAudit writes an entry as part of the caller's transaction, on a database
// that [Open] has prepared. It chooses the entry's Seq. Other audited changes
// wait from then until tx ends, so call it last.
func AddAudit(ctx context.Context, tx *sql.Tx, entry AuditEntry) error {
	err := entry.check()
	if err == nil {
		err = addAudit(ctx, tx, []AuditEntry{entry})
	}
	if err != nil {
		return fmt.Errorf("audit %s of %s %.80q: %w", entry.Action, entry.Kind, entry.ID, err)
	}
	return nil
}

func addAudit(ctx context.Context, tx *sql.Tx, entries []AuditEntry) error {
	var last int64
	err := tx.QueryRowContext(ctx, `UPDATE rules_head SET audit_seq = audit_seq + $1 RETURNING audit_seq`, len(entries)).Scan(&last)
	if err != nil {
		return err
	}
	insert, err := tx.PrepareContext(ctx, `
		INSERT INTO audit (seq, time_us, actor, action, kind, id, body_before, body_after, reason, snapshot, service_before, service_after)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`)
	if err != nil {
		return err
	}
	defer func() { _ = insert.Close() }() // the transaction's end closes it too
	for i, e := range entries {
		_, err := insert.ExecContext(ctx, last-int64(len(entries)-1-i), e.Time.UnixMicro(), e.Actor, string(e.Action),
			e.Kind, e.ID, nullable(e.Before), nullable(e.After), e.Reason, int64(e.Snapshot), e.serviceBefore, e.serviceAfter)
		if err != nil {
			return err
		}
	}
	return nil
}

// AuditQuery picks a page of entries. A zero field matches all.
type AuditQuery struct {
	Actor, Kind, ID string
	Action          Action
	Services        []string  // keeps what belonged to these services both before and after
	From, To        time.Time // To is exclusive
	Before          uint64    // the next of the page before
	Limit           int       // 100 if 0, and at most 1,000
}

// Audit lists entries, newest first. If there are more, next is the Before that fetches them.
func (s *Store) Audit(ctx context.Context, q AuditQuery) (entries []AuditEntry, next uint64, err error) {
	limit := pageSize(q.Limit)
	w := where{args: []any{limit + 1}}
	and := func(used bool, comparison string, value any) {
		if used {
			w.and(comparison, value)
		}
	}
	if len(q.Services) > 0 {
		w.sql += ` AND service_after <> ''` // the condition of its index
		w.among("service_before", q.Services)
		w.among("service_after", q.Services)
	}
	and(q.Actor != "", "actor =", q.Actor)
	and(q.Kind != "", "kind =", q.Kind)
	and(q.ID != "", "id =", q.ID)
	and(q.Action != "", "action =", string(q.Action))
	and(!q.From.IsZero(), "time_us >=", q.From.UnixMicro())
	and(!q.To.IsZero(), "time_us <", q.To.UnixMicro())
	and(q.Before != 0, "seq <", int64(q.Before))

	err = sqlrows.Each(ctx, s.db, `
		SELECT seq, time_us, actor, action, kind, id, body_before, body_after, reason, snapshot
		FROM audit WHERE TRUE`+w.sql+` ORDER BY seq DESC LIMIT $1`, w.args, func(rows *sql.Rows) error {
		var e AuditEntry
		var timeUS int64
		err := rows.Scan(&e.Seq, &timeUS, &e.Actor, &e.Action, &e.Kind, &e.ID, (*[]byte)(&e.Before), (*[]byte)(&e.After), &e.Reason, &e.Snapshot)
		e.Time = time.UnixMicro(timeUS).UTC()
		entries = append(entries, e)
		return err
	})
	if err != nil {
		return nil, 0, fmt.Errorf("list the audit trail: %w", err)
	}
	if len(entries) > limit {
		return entries[:limit], entries[limit-1].Seq, nil
	}
	return entries, 0, nil
}
