package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Action is what was done to a thing.
type Action string

// The actions of this package. Others may audit their own.
const (
	Created  Action = "create"
	Updated  Action = "update"
	Deleted  Action = "delete"
	Promoted Action = "promote"
)

// Options say who makes a change, and how.
type Options struct {
	Actor  string // required
	Reason string
	Now    time.Time // required
	// DryRun validates and reports the change, and stores nothing.
	DryRun bool
	// Prune makes Apply delete the objects that the configuration lacks.
	Prune bool
	// AsWritten makes Apply give each rule the mode written, with no time in shadow.
	AsWritten bool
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

// Result is what a write did or, in a dry run, would do.
type Result struct {
	Changes []Change `json:"changes"`
	// Snapshot is the store's number afterwards. A dry run leaves it as it was.
	Snapshot uint64 `json:"snapshot"`
	// Notices tell a person where the store differs from what they asked for.
	Notices []string `json:"notices,omitempty"`
}

// write is the one way in which the configuration changes: plan says what is to
// change, and the result is validated, versioned and audited, or else dropped.
func (s *Store) write(ctx context.Context, opts Options, plan func(tx *sql.Tx, head uint64) (Result, error)) (Result, error) {
	entry := AuditEntry{Time: opts.Now, Actor: opts.Actor, Reason: opts.Reason}
	if err := entry.check(); err != nil {
		return Result{}, err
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
		entry.Snapshot = head + 1
		objects, entries := make([]rules.Object, len(result.Changes)), make([]AuditEntry, len(result.Changes))
		for i, c := range result.Changes {
			objects[i] = rules.Object{Kind: c.Kind, ID: c.ID, Body: c.After}
			entry.Action, entry.Kind, entry.ID, entry.Before, entry.After = c.Action, string(c.Kind), c.ID, c.Before, c.After
			entries[i] = entry
		}
		current, err := s.current(ctx, tx)
		if err != nil {
			return err
		}
		next, err := current.Apply(head+1, objects)
		if err != nil || opts.DryRun {
			return err
		}
		if err := writeVersions(ctx, tx, head+1, opts.Now.UnixMicro(), result.Changes); err != nil {
			return err
		}
		if err := addAudit(ctx, tx, entries); err != nil {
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

func writeVersions(ctx context.Context, tx *sql.Tx, snapshot uint64, timeUS int64, changes []Change) error {
	upsert, err := tx.PrepareContext(ctx, `
		INSERT INTO rules_objects (kind, id, version, snapshot, time_us, body) VALUES ($1, $2, $3, $4, $5, $6)
		ON CONFLICT (kind, id) DO UPDATE
		SET version = excluded.version, snapshot = excluded.snapshot, time_us = excluded.time_us, body = excluded.body`)
	if err != nil {
		return err
	}
	defer func() { _ = upsert.Close() }() // the transaction's end closes it too
	for _, c := range changes {
		if _, err := upsert.ExecContext(ctx, string(c.Kind), c.ID, int64(c.Version), int64(snapshot), timeUS, nullable(c.After)); err != nil {
			return err
		}
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO rules_versions (kind, id, version, snapshot, time_us, body)
		SELECT kind, id, version, snapshot, time_us, body FROM rules_objects WHERE snapshot = $1`, int64(snapshot))
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `UPDATE rules_head SET snapshot = $1`, int64(snapshot))
	return err
}
