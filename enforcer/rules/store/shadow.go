package store

import (
	"context"
	"database/sql"
	"encoding/json"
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
func settleModes(cfg *rules.Config, stored map[objectKey]row, filedInShadow map[string]bool) (settled map[string]rules.Rule, notices []string, err error) {
	settled, wait := maps.Clone(cfg.Rules), shadowFor(cfg.Settings)
	for _, id := range slices.Sorted(maps.Keys(settled)) {
		var old rules.Rule
		if body := stored[objectKey{rules.KindRule, id}].body; body != nil {
			if err := json.Unmarshal(body, &old); err != nil {
				return nil, nil, fmt.Errorf("read the stored rule %q: %w", id, err)
			}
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
// those that were when they were last applied.
func swapFiledModes(ctx context.Context, tx *sql.Tx, cfg *rules.Config) (map[string]bool, error) {
	filed := map[string]bool{}
	err := eachRow(ctx, tx, `SELECT id FROM rules_filed_in_shadow`, nil, func(rows *sql.Rows) error {
		var id string
		err := rows.Scan(&id)
		filed[id] = true
		return err
	})
	for id, rule := range cfg.Rules {
		switch inShadow := rule.Mode == rules.Shadow; {
		case err != nil:
			return nil, err
		case inShadow && !filed[id]:
			_, err = tx.ExecContext(ctx, `INSERT INTO rules_filed_in_shadow (id) VALUES ($1)`, id)
		case !inShadow && filed[id]:
			_, err = tx.ExecContext(ctx, `DELETE FROM rules_filed_in_shadow WHERE id = $1`, id)
		}
	}
	return filed, err
}

// Promote enforces a rule whose present version has been in shadow for
// shadow_for; an edit starts that time again. Otherwise the error wraps
// [ErrTooEarly] or [ErrNotFound]. A rule that is enforced already is left as it is.
func (s *Store) Promote(ctx context.Context, id string, opts Options) (Result, error) {
	result, err := s.write(ctx, opts, func(tx *sql.Tx, _ uint64) (Result, error) {
		key := objectKey{rules.KindRule, id}
		var rule rules.Rule
		old, err := readRow(ctx, tx, key, &rule)
		if err != nil || rule.Mode == rules.Enforce {
			return Result{}, err
		}
		var settings rules.Settings
		if _, err := readRow(ctx, tx, objectKey{rules.KindSettings, rules.SettingsID}, &settings); err != nil {
			return Result{}, err
		}
		wait := shadowFor(settings)
		if left := time.UnixMicro(old.timeUS).Add(time.Duration(wait)).Sub(opts.Now); wait > 0 && left > 0 {
			return Result{}, fmt.Errorf("%w: shadow_for is %v; try again in %v", ErrTooEarly, wait, (left + time.Second - 1).Truncate(time.Second))
		}
		rule.Mode = rules.Enforce
		body, err := json.Marshal(rule)
		change := old.change(key, body)
		change.Action = Promoted
		return Result{Changes: []Change{change}}, err
	})
	if err != nil {
		return Result{}, fmt.Errorf("promote rule %.80q: %w", id, err)
	}
	return result, nil
}

func readRow[T rules.Rule | rules.Settings](ctx context.Context, tx *sql.Tx, key objectKey, into *T) (row, error) {
	var r row
	err := tx.QueryRowContext(ctx, `SELECT version, time_us, body FROM rules_objects WHERE kind = $1 AND id = $2 AND body IS NOT NULL`,
		string(key.kind), key.id).Scan(&r.version, &r.timeUS, &r.body)
	if errors.Is(err, sql.ErrNoRows) {
		return r, ErrNotFound
	} else if err != nil {
		return r, err
	}
	return r, json.Unmarshal(r.body, into)
}
