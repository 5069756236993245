package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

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

// settleModes returns cfg's rules with the modes that they are to have, and a
// notice for each mode that is not the one written.
func settleModes(cfg *rules.Config, stored map[objectKey]Stored, filedInShadow map[string]bool) (settled map[string]rules.Rule, notices []string, err error) {
	settled, wait := maps.Clone(cfg.Rules), shadowFor(cfg.Settings)
	for _, id := range slices.Sorted(maps.Keys(settled)) {
		old, err := decode[rules.Rule](stored[objectKey{rules.KindRule, id}].Object)
		if err != nil {
			return nil, nil, err
		}
		rule, enforced := settled[id], old.Mode == rules.Enforce
		switch {
		case rule.Mode == rules.Enforce && !enforced && wait > 0:
			rule.Mode = rules.Shadow
			notices = append(notices, fmt.Sprintf(
				"rule %q is written as ENFORCE but is in SHADOW, and refuses nothing; once it has been unchanged for %v, run: tollbook rules promote %[1]q", id, wait))
		case rule.Mode == "" && enforced:
			rule.Mode = rules.Enforce
		case rule.Mode == rules.Shadow && enforced && filedInShadow[id]:
			rule.Mode = rules.Enforce
			notices = append(notices, fmt.Sprintf("rule %q is written as SHADOW but has been promoted since, and stays enforced; write ENFORCE in the file", id))
		}
		settled[id] = rule
	}
	return settled, notices, nil
}

// swapFiledModes notes which of cfg's rules are written as SHADOW, and returns
// those of them that also were when they were last applied.
func swapFiledModes(ctx context.Context, tx *sql.Tx, cfg *rules.Config) (map[string]bool, error) {
	filed := map[string]bool{}
	for id, rule := range cfg.Rules {
		statement := `DELETE FROM rules_filed_in_shadow WHERE id = $1`
		if rule.Mode == rules.Shadow {
			statement = `INSERT INTO rules_filed_in_shadow (id) VALUES ($1) ON CONFLICT DO NOTHING`
		}
		changed, err := affects(ctx, tx, statement, id)
		if err != nil {
			return nil, err
		}
		filed[id] = rule.Mode == rules.Shadow && !changed
	}
	return filed, nil
}

// Promote enforces a rule whose present version has been in shadow for
// shadow_for; an edit starts that time again. Otherwise the error wraps
// [ErrTooEarly] or [ErrNotFound]. A rule that is enforced already is left as it is.
func (s *Store) Promote(ctx context.Context, id string, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{rules.KindRule, id}, opts, true, func(tx *sql.Tx, old Stored) (Result, error) {
		rule, err := decode[rules.Rule](old.Object)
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
		return Result{Changes: []Change{change}}, nil
	})
}

// LastInShadow returns the latest version of a rule that was in shadow, and the
// one that followed it. Either is version 0 if there is none.
func (s *Store) LastInShadow(ctx context.Context, id string) (shadowed, next Stored, err error) {
	key := objectKey{rules.KindRule, id}
	// Bodies are written by one encoder, and a quote within a name is escaped.
	if shadowed, err = first(ctx, s.db, "rules_versions", key, `body LIKE '%"mode":"SHADOW"%'`); err != nil || shadowed.Version == 0 {
		return shadowed, next, err
	}
	next, err = first(ctx, s.db, "rules_versions", key, "version = $3", int64(shadowed.Version+1))
	return shadowed, next, err
}
