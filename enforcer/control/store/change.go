package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Action is what was done to a thing.
type Action string

// The actions of this package. Others may audit their own.
const (
	Created     Action = "create"
	Updated     Action = "update"
	Deleted     Action = "delete"
	Promoted    Action = "promote"
	RolledBack  Action = "rollback"
	Revoked     Action = "revoke"
	SwitchedOff Action = "enforce-off"
	SwitchedOn  Action = "enforce-on"

	// forced starts the action of a change that took [Options.Force].
	forced Action = "force-"
)

// Options say who makes a change, and how.
type Options struct {
	Actor  string // required
	Reason string
	Now    time.Time // required
	// DryRun validates and reports the change, and stores nothing.
	DryRun bool
	// File is the name by which the store knows a config file from one apply to the next. It may be empty.
	File string
	// Prune makes Apply delete the objects that the file made and now lacks, unless others refer to them.
	Prune bool
	// Resolution says what Apply does with the fields that the API has changed.
	Resolution Resolution
	// Serving is for the file of a server that is starting, and is the store's only node. Follow then
	// prunes what that server's last file had, under any name, and ForwardAuth stands in for the nodes' reports.
	Serving     bool
	ForwardAuth []ForwardAuthNode
	// AsWritten makes Apply give each rule the mode written, with no time in shadow.
	AsWritten bool
	// Force lets a change tighten what is enforced, or need a response that some node never sees. It needs a Reason.
	Force bool
	// If is for a change to one object. If it does not hold, the error is a [StaleError].
	If Condition
	// Permit, if set, can refuse each change. It is called within the transaction.
	Permit func(Change) error

	// noShadow says that the write may enforce new rules at once, and so tighten old ones too.
	noShadow bool
	// atOnce says that the write's rules skip the waves.
	atOnce bool
}

// Change is one new version of an object.
type Change struct {
	Action  Action          `json:"action"`
	Kind    rules.Kind      `json:"kind"`
	ID      string          `json:"id"`
	Version uint64          `json:"version"` // from 1, and counting on through a deletion
	Before  json.RawMessage `json:"before,omitempty"`
	After   json.RawMessage `json:"after,omitempty"`
}

func (c Change) before() rules.Object { return rules.Object{Kind: c.Kind, ID: c.ID, Body: c.Before} }

func (c Change) after() rules.Object { return rules.Object{Kind: c.Kind, ID: c.ID, Body: c.After} }

// Sides returns the object before and after the change. Where it is absent on one side, both are the other.
func (c Change) Sides() (before, after rules.Object) {
	switch {
	case c.Before == nil:
		return c.after(), c.after()
	case c.After == nil:
		return c.before(), c.before()
	}
	return c.before(), c.after()
}

// change returns the step from this version to one with another body, or with none.
func (o Stored) change(body []byte) Change {
	action := Updated
	if o.Body == nil {
		action = Created
	} else if body == nil {
		action = Deleted
	}
	return Change{Action: action, Kind: o.Kind, ID: o.ID, Version: o.Version + 1, Before: o.Body, After: body}
}

// Result is what a write did or, in a dry run, would do.
type Result struct {
	Changes []Change `json:"changes"`
	// Snapshot is the store's number afterwards. A dry run leaves it as it was.
	Snapshot uint64 `json:"snapshot"`
	// Notices tell a person where the store differs from what they asked for.
	Notices []string `json:"notices,omitempty"`
	// Stage is the rollout that the write began, if it did.
	Stage *Stage `json:"stage,omitempty"`

	// skipsShadow says that the new rules need no time in shadow: the settings ask for none, or some region runs them already.
	skipsShadow bool
}

// write is the one way in which the configuration changes: plan says what is to
// change, and the result is vetted, versioned and audited, or else dropped.
func (s *Store) write(ctx context.Context, opts Options, plan func(tx *sql.Tx, head uint64) (Result, error)) (Result, error) {
	entry := AuditEntry{Time: opts.Now, Actor: opts.Actor, Reason: opts.Reason}
	if err := entry.check(); err != nil {
		return Result{}, err
	}
	if opts.Force && strings.TrimSpace(opts.Reason) == "" {
		return Result{}, Refusal("a forced change needs a reason, for the audit trail")
	}
	var result Result
	err := s.inTurn(ctx, func(tx *sql.Tx, head uint64) (err error) {
		if result, err = plan(tx, head); err != nil {
			return err
		}
		if result.Snapshot = head; len(result.Changes) == 0 {
			result.Changes = []Change{} // a list in JSON, not null
			if opts.DryRun {
				return nil
			}
			return tx.Commit()
		}
		current, err := s.current(ctx, tx)
		if err != nil {
			return err
		}
		opts.noShadow = result.skipsShadow
		next, err := vet(ctx, tx, current, result.Changes, opts)
		if err != nil {
			return err
		}
		if result.Notices = append(result.Notices, firstKeyNotices(current, next)...); opts.DryRun {
			return nil
		}
		if err := writeVersions(ctx, tx, head+1, opts, result.Changes); err != nil {
			return err
		}
		if result.Stage, err = stage(ctx, tx, next, result.Changes, opts); err != nil {
			return err
		}
		entry.Snapshot = head + 1
		if err := addAudit(ctx, tx, entriesOf(entry, result.Changes)); err != nil {
			return err
		}
		if err := tx.Commit(); err != nil {
			return err
		}
		s.cached.CompareAndSwap(current, next)
		result.Snapshot = head + 1
		return nil
	})
	if err != nil {
		return Result{}, err
	}
	return result, nil
}

func objectsOf(changes []Change) []rules.Object {
	objects := make([]rules.Object, len(changes))
	for i, c := range changes {
		objects[i] = c.after()
	}
	return objects
}

func entriesOf(entry AuditEntry, changes []Change) []AuditEntry {
	entries := make([]AuditEntry, len(changes))
	for i, c := range changes {
		entry.Action, entry.Kind, entry.ID, entry.Before, entry.After = c.Action, string(c.Kind), c.ID, c.Before, c.After
		before, after := c.Sides()
		entry.serviceBefore, entry.serviceAfter = ServiceOf(before), ServiceOf(after)
		entries[i] = entry
	}
	return entries
}

func writeVersions(ctx context.Context, tx *sql.Tx, snapshot uint64, opts Options, changes []Change) error {
	upsert, err := tx.PrepareContext(ctx, `
		INSERT INTO rules_objects (kind, id, version, snapshot, time_us, body, parent) VALUES ($1, $2, $3, $4, $5, $6, $7)
		ON CONFLICT (kind, id) DO UPDATE
		SET version = excluded.version, snapshot = excluded.snapshot, time_us = excluded.time_us, body = excluded.body, parent = excluded.parent`)
	if err != nil {
		return err
	}
	defer func() { _ = upsert.Close() }() // the transaction's end closes it too
	for _, c := range changes {
		_, after := c.Sides()
		_, err := upsert.ExecContext(ctx, string(c.Kind), c.ID, int64(c.Version), int64(snapshot), opts.Now.UnixMicro(), nullable(c.After), parentOf(after))
		if err == nil && c.Kind == rules.KindRule {
			err = indexEnforced(ctx, tx, c)
		} else if err == nil && c.Action == Revoked {
			_, err = tx.ExecContext(ctx, `INSERT INTO revoked_keys (key_id) VALUES ($1)`, keyID(c.before()))
		}
		if err != nil {
			return err
		}
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO rules_versions (kind, id, version, snapshot, time_us, body, parent, actor, reason)
		SELECT kind, id, version, snapshot, time_us, body, parent, CAST($2 AS TEXT), CAST($3 AS TEXT) FROM rules_objects WHERE snapshot = $1`,
		int64(snapshot), opts.Actor, opts.Reason)
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `UPDATE rules_head SET snapshot = $1`, int64(snapshot))
	return err
}
