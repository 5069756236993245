package store

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const defaultShadowFor = rules.Duration(10 * time.Minute)

// ErrTooEarly means that a rule has not yet been in shadow for shadow_for.
var ErrTooEarly = errors.New("it has not been in shadow long enough")

func shadowFor(settings rules.Settings) rules.Duration {
	if settings.ShadowFor == nil {
		return defaultShadowFor
	}
	return *settings.ShadowFor
}

// mergeRule merges a rule of a file, and returns what to remember of it. Its mode is
// merged apart from its other fields, since only a promotion may enforce it.
func (m *fileMerge) mergeRule(key objectKey, s sides, wait rules.Duration) (merged, said json.RawMessage) {
	written, filed, stored := m.cfg.Rules[key.id].Mode, modeOf(s.said), modeOf(s.stored)
	merged = m.merge(key, sides{withMode(s.said, ""), withMode(s.file, ""), withMode(s.stored, "")})
	mode, remembered := cmp.Or(written, rules.Shadow), written
	switch {
	case merged == nil, m.opts.AsWritten, written == stored:
	case stored != "" && written == "":
		mode = stored
	case stored != "" && written == filed && m.opts.Resolution != Overwrite:
		if mode = stored; stored == rules.Enforce {
			m.notef("rule %q is written as SHADOW but has been promoted since, and stays enforced; write ENFORCE in the file", key.id)
		} else {
			m.notef("rule %q is written as ENFORCE but has been put back in SHADOW since, and stays there until it is promoted", key.id)
		}
	case written == rules.Enforce && wait > 0:
		// The mode has not taken effect, so it is not remembered, and counts as new at the next apply.
		mode, remembered = rules.Shadow, ""
		m.notef("rule %q is written as ENFORCE but is in SHADOW, and refuses nothing; once it has been unchanged for %v, run: tollbook rules promote %[1]q", key.id, wait)
	case stored == rules.Enforce && s.said == nil && m.opts.Resolution == RefuseConflicts:
		m.conflicts = append(m.conflicts, Conflict{key.kind, key.id, "mode", encode(written), encode(stored)})
	}
	if merged != nil {
		merged = withMode(merged, mode)
	}
	return merged, withMode(s.file, remembered)
}

func modeOf(rule json.RawMessage) (mode rules.Mode) {
	_ = json.Unmarshal(fieldsOf(rule)["mode"], &mode) // it fails only if there is no mode
	return mode
}

// withMode returns a rule's body with this mode, or with none for "". An absent rule stays absent if it gets none.
func withMode(rule json.RawMessage, mode rules.Mode) json.RawMessage {
	if rule == nil && mode == "" {
		return nil
	}
	fields := fieldsOf(rule)
	if delete(fields, "mode"); mode != "" {
		fields["mode"] = encode(mode)
	}
	return encode(fields)
}

// Promote enforces a rule whose present version has been in shadow for
// shadow_for; an edit starts that time again. Otherwise the error wraps
// [ErrTooEarly] or [sqlrows.ErrNotFound]. A rule that is enforced already is left as it is.
func (s *Store) Promote(ctx context.Context, id string, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{rules.KindRule, id}, opts, true, func(tx *sql.Tx, old Stored) (Result, error) {
		rule, err := rules.Decode[rules.Rule](old.Object)
		if err != nil || rule.Mode == rules.Enforce {
			return Result{}, err
		}
		settings, err := storedSettings(ctx, tx)
		if err != nil {
			return Result{}, err
		}
		wait := shadowFor(settings)
		if left := old.Time.Add(time.Duration(wait)).Sub(opts.Now); wait > 0 && left > 0 {
			return Result{}, fmt.Errorf("rule %.80q: %w: shadow_for is %v; try again in %v", id, ErrTooEarly, wait, (left + time.Second - 1).Truncate(time.Second))
		}
		rule.Mode = rules.Enforce
		change := old.change(encode(rule))
		change.Action = Promoted
		return Result{Changes: []controldb.Change{change}}, nil
	})
}

// LastInShadow returns the latest version of a rule that was in shadow, and the
// one that followed it. Either is version 0 if there is none.
func (s *Store) LastInShadow(ctx context.Context, id string) (shadowed, next Stored, err error) {
	key := objectKey{rules.KindRule, id}
	// Bodies are written by one encoder, and a quote within a name is escaped.
	if shadowed, err = first(ctx, s.db, selectVersions, key, `body LIKE '%"mode":"SHADOW"%'`); err != nil || shadowed.Version == 0 {
		return shadowed, next, err
	}
	next, err = first(ctx, s.db, selectVersions, key, "version = $3", int64(shadowed.Version+1))
	return shadowed, next, err
}
