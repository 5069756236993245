package store

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// The audit trail's actions that only this package writes.
const (
	Promoted    audit.Action = "promote"
	switchedOff audit.Action = "enforce-off"
	switchedOn  audit.Action = "enforce-on"
	suspended   audit.Action = "suspend"
	resumed     audit.Action = "resume"

	// forced starts the action of a change that needed [Options.Force].
	forced audit.Action = "force-"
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
	ForwardAuth []nodes.ForwardAuth
	// AsWritten makes Apply give each rule the mode written, with no time in shadow.
	AsWritten bool
	// Force lets a change tighten what is enforced, or need a response that some node never sees. It needs a Reason.
	Force bool
	// Confirm, if set, lets a looser rule disable tighter ones only if it is their [Confirmation]. Otherwise the error is an [UnconfirmedError].
	Confirm string
	// If is for a change to one object. If it does not hold, the error is a [StaleError].
	If Condition
	// OwnTenants keeps CreateKey to the tenants that Actor has made. For any other the error is [ErrNotMaker].
	OwnTenants bool
	// Permit, if set, can refuse each change. It is called within the transaction.
	Permit func(controldb.Change) error
}

// Author returns who makes the change, for the audit trail.
func (o Options) Author() audit.Author {
	return audit.Author{Actor: o.Actor, Reason: o.Reason, Now: o.Now}
}

// change returns the step from this version to one with another body, or with none.
func (o Stored) change(body []byte) controldb.Change {
	action := audit.Updated
	if o.Body == nil {
		action = audit.Created
	} else if body == nil {
		action = audit.Deleted
	}
	return controldb.Change{Action: action, Kind: o.Kind, ID: o.ID, Version: o.Version + 1, Before: o.Body, After: body}
}

// Result is what a write did or, in a dry run, would do.
type Result struct {
	Changes []controldb.Change `json:"changes"`
	// Snapshot is the store's number afterwards. A dry run leaves it as it was.
	Snapshot uint64 `json:"snapshot"`
	// Notices tell a person where the store differs from what they asked for.
	Notices []string `json:"notices,omitempty"`
	// Stage is the rollout that the write began, if it did.
	Stage *rollouts.Stage `json:"stage,omitempty"`
	// Disabled is the enforced rules that looser ones replace from now on. The notices name the first few.
	Disabled []Disabled `json:"-"`

	// skipsShadow says that the new rules need no time in shadow: the settings ask for none, or some region runs them already.
	skipsShadow bool
	// skipsWaves says that the rules go to every region at once.
	skipsWaves bool
}

// errDryRun rolls back the transaction of a dry run.
var errDryRun = errors.New("dry run")

// write is the one way in which the configuration changes. plan says what is to change,
// and that is then validated, stored, rolled out and audited in one transaction.
func (s *Store) write(ctx context.Context, opts Options, plan func(tx *sql.Tx, head uint64) (Result, error)) (Result, error) {
	if err := opts.Author().Check(); err != nil {
		return Result{}, err
	}
	if opts.Force && strings.TrimSpace(opts.Reason) == "" {
		return Result{}, sqlrows.InvalidError("a forced change needs a reason, for the audit trail")
	}
	var result Result
	var current, next *rules.Snapshot
	err := s.db.Write(ctx, func(tx *sql.Tx, head uint64) (err error) {
		if result, err = plan(tx, head); err != nil {
			return err
		}
		if !isTenant(opts.Actor) {
			if err := endSharers(ctx, tx, &result); err != nil {
				return err
			}
		}
		if result.Snapshot = head; len(result.Changes) == 0 {
			result.Changes = []controldb.Change{} // a list in JSON, not null
		} else {
			if current, err = s.current(ctx, tx); err != nil {
				return err
			}
			noteBillingDays(result.Changes, opts.Now)
			if next, err = validate(ctx, tx, current, result, opts); err != nil {
				return err
			}
			if err := checkDisabled(ctx, tx, next, &result, opts); err != nil {
				return err
			}
			notices, err := endTenantAccess(ctx, tx, result.Changes, opts.Author())
			if err != nil {
				return err
			}
			result.Notices = slices.Concat(result.Notices, notices, firstKeyNotices(current, next))
		}
		switch {
		case opts.DryRun:
			return errDryRun
		case next == nil:
			return nil // plan may still have stored what a file said
		}
		result.Snapshot = head + 1
		if err := writeVersions(ctx, tx, result.Snapshot, opts.Author(), result.Changes); err != nil {
			return err
		}
		if result.Stage, err = rollouts.Begin(ctx, tx, next, result.Changes, opts.Author(), result.skipsWaves); err != nil {
			return err
		}
		return audit.AddAll(ctx, tx, auditEntries(result, opts.Author()))
	})
	if err != nil && !errors.Is(err, errDryRun) {
		return Result{}, err
	}
	if err == nil && next != nil {
		s.cached.CompareAndSwap(current, next)
	}
	return result, nil
}

func objectsOf(changes []controldb.Change) []rules.Object {
	objects := make([]rules.Object, len(changes))
	for i, c := range changes {
		objects[i] = c.New()
	}
	return objects
}

func auditEntries(result Result, by audit.Author) []audit.Entry {
	entries := make([]audit.Entry, len(result.Changes))
	for i, c := range result.Changes {
		entry := by.Did(c.Action, string(c.Kind), c.ID)
		entry.Before, entry.After, entry.Snapshot = c.Before, c.After, result.Snapshot
		before, after := c.Sides()
		entry.ServiceBefore, entry.ServiceAfter = before.Service(), after.Service()
		entries[i] = entry
	}
	return entries
}

func writeVersions(ctx context.Context, tx *sql.Tx, snapshot uint64, by audit.Author, changes []controldb.Change) error {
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
		_, err := upsert.ExecContext(ctx, string(c.Kind), c.ID, int64(c.Version), int64(snapshot), by.Now.UnixMicro(), sqlrows.NullText(c.After), parentOf(after))
		if err == nil && c.Kind == rules.KindRule {
			err = indexEnforced(ctx, tx, c)
		} else if err == nil && c.Action == audit.Revoked {
			_, err = tx.ExecContext(ctx, `INSERT INTO revoked_keys (key_id) VALUES ($1)`, keyID(c.Old()))
		}
		if err != nil {
			return err
		}
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO rules_versions (kind, id, version, snapshot, time_us, body, parent, actor, reason)
		SELECT kind, id, version, snapshot, time_us, body, parent, CAST($2 AS TEXT), CAST($3 AS TEXT) FROM rules_objects WHERE snapshot = $1`,
		int64(snapshot), by.Actor, by.Reason)
	if err != nil {
		return err
	}
	return controldb.SetHead(ctx, tx, snapshot)
}
