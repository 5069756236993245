// Package audit writes and reads the audit trail: who changed what, when and why.
//
// An entry is written in the transaction of the change that it describes, so both
// are stored or neither is. Entries are numbered without gaps in the order of their
// commits, and are never altered. The package does not create its tables, which are
// part of the configuration's migrations, and does not decide who may read them.
package audit

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

const maxTextBytes = 4096

// Action is what was done to a thing.
type Action string

// The actions that several kinds of thing share. A package may audit others of its own.
const (
	Created    Action = "create"
	Updated    Action = "update"
	Deleted    Action = "delete"
	Revoked    Action = "revoke"
	RolledBack Action = "rollback"
)

// Entry is one change.
type Entry struct {
	Seq    uint64          `json:"seq"` // from 1, in the order of commits
	Time   time.Time       `json:"time"`
	Actor  string          `json:"actor"`
	Action Action          `json:"action"`
	Kind   string          `json:"kind"` // such as "rule", "token" or "stream"
	ID     string          `json:"id"`
	Before json.RawMessage `json:"before,omitempty"`
	After  json.RawMessage `json:"after,omitempty"`
	Reason string          `json:"reason,omitempty"`
	// Snapshot is the number that the change made, or 0 if it made none.
	Snapshot uint64 `json:"snapshot,omitempty"`

	// ServiceBefore and ServiceAfter are the service that the thing belonged to on each
	// side of the change, if any. They are for [Query.Services], and are not read back.
	ServiceBefore string `json:"-"`
	ServiceAfter  string `json:"-"`
}

// Author is who makes a change, why and when.
type Author struct {
	Actor  string // required
	Reason string
	Now    time.Time // required
}

// Did returns the entry for something that the author did.
func (a Author) Did(action Action, kind, id string) Entry {
	return Entry{Time: a.Now, Actor: a.Actor, Reason: a.Reason, Action: action, Kind: kind, ID: id}
}

// Check returns an error if the author cannot be written in the trail.
func (a Author) Check() error { return a.Did("", "", "").check() }

func (e Entry) check() error {
	if e.Actor == "" || e.Time.IsZero() {
		return errors.New("an audited change needs an actor and a time")
	}
	for _, text := range []string{e.Actor, string(e.Action), e.Kind, e.ID, e.Reason} {
		if len(text) > maxTextBytes || sqlrows.Text(text) != text {
			return sqlrows.Invalidf("%.40q cannot be audited; use UTF-8 text of at most %d bytes, with no NUL", text, maxTextBytes)
		}
	}
	for _, body := range []json.RawMessage{e.Before, e.After} {
		if len(body) > 0 && !json.Valid(body) {
			return errors.New("an audit entry's before and after must be JSON")
		}
	}
	return nil
}

// Add checks an entry and writes it in the caller's transaction, with the next Seq.
// Other audited changes wait from then until tx ends, so call it last.
func Add(ctx context.Context, tx *sql.Tx, entry Entry) error {
	err := entry.check()
	if err == nil {
		err = AddAll(ctx, tx, []Entry{entry})
	}
	if err != nil {
		return fmt.Errorf("audit %s of %s %.80q: %w", entry.Action, entry.Kind, entry.ID, err)
	}
	return nil
}

// AddAll is [Add] for many entries, whose author and contents the caller has checked.
func AddAll(ctx context.Context, tx *sql.Tx, entries []Entry) error {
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
			e.Kind, e.ID, sqlrows.NullText(e.Before), sqlrows.NullText(e.After), e.Reason, int64(e.Snapshot), e.ServiceBefore, e.ServiceAfter)
		if err != nil {
			return err
		}
	}
	return nil
}

// Query picks a page of entries. A zero field matches all.
type Query struct {
	Actor, Kind, ID string
	Action          Action
	Services        []string  // keeps what belonged to these services both before and after
	From, To        time.Time // To is exclusive
	Before          uint64    // the next that the previous page returned
	Limit           int       // 100 if 0, and at most 1,000
}

// List returns entries, newest first. If there are more, next is the Before that fetches them.
func List(ctx context.Context, db *sql.DB, q Query) (entries []Entry, next uint64, err error) {
	var w sqlrows.Where
	sqlrows.In(&w, "service_before", q.Services)
	sqlrows.In(&w, "service_after", q.Services)
	w.AndIf(q.Actor != "", "actor =", q.Actor)
	w.AndIf(q.Kind != "", "kind =", q.Kind)
	w.AndIf(q.ID != "", "id =", q.ID)
	w.AndIf(q.Action != "", "action =", string(q.Action))
	w.AndIf(!q.From.IsZero(), "time_us >=", q.From.UnixMicro())
	w.AndIf(!q.To.IsZero(), "time_us <", q.To.UnixMicro())
	w.AndIf(q.Before != 0, "seq <", int64(q.Before))
	condition := w.SQL()
	if len(q.Services) > 0 {
		condition += ` AND service_after <> ''` // lets the planner use the partial index audit_by_service
	}
	fields := func(e *Entry) []any {
		return []any{&e.Seq, sqlrows.Time(&e.Time), &e.Actor, &e.Action, &e.Kind, &e.ID, sqlrows.Raw(&e.Before), sqlrows.Raw(&e.After), &e.Reason, &e.Snapshot}
	}
	return sqlrows.Page(ctx, db, fields, func(e Entry) uint64 { return e.Seq }, q.Limit, `
		SELECT seq, time_us, actor, action, kind, id, body_before, body_after, reason, snapshot
		FROM audit WHERE `+condition+` ORDER BY seq DESC`, w.Args...)
}
