package store

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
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

// PromotableAt returns when a version of a rule will have been in shadow for long enough.
func PromotableAt(settings rules.Settings, version Stored) time.Time {
	return version.Time.Add(time.Duration(shadowFor(settings)))
}

// Promote enforces a rule whose present version has been in shadow for
// shadow_for; an edit starts that time again. Otherwise the error wraps
// [ErrTooEarly] or [sqlrows.ErrNotFound]. A rule that is enforced already is left as it is.
func (s *Store) Promote(ctx context.Context, id string, opts Options) (Result, error) {
	return s.edit(ctx, objectKey{rules.KindRule, id}, opts, true, func(tx *sql.Tx, old Stored) (Result, error) {
		rule, err := rules.Decode[rules.Rule](old.Object)
		if err != nil || rule.Mode == rules.Enforce {
			return Result{Notices: []string{fmt.Sprintf("rule %q was enforced already", id)}}, err
		}
		settings, err := storedSettings(ctx, tx)
		if err != nil {
			return Result{}, err
		}
		wait := shadowFor(settings)
		if left := PromotableAt(settings, old).Sub(opts.Now); wait > 0 && left > 0 {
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
	if shadowed, err = newest(ctx, s.db, selectVersions, key, `body LIKE '%"mode":"SHADOW"%'`); err != nil || shadowed.Version == 0 {
		return shadowed, next, err
	}
	next, err = newest(ctx, s.db, selectVersions, key, "version = $3", int64(shadowed.Version+1))
	return shadowed, next, err
}

// keepMode returns the body to store for a rule, so that no write but a promotion enforces it.
func keepMode(old, o rules.Object, rollingBack bool) (body []byte, notices []string, err error) {
	was, rule, err := rules.DecodeBoth[rules.Rule](old, o)
	if err != nil {
		return nil, nil, err
	}
	switch rule.Mode = cmp.Or(rule.Mode, was.Mode, rules.Shadow); {
	case rule.Mode == rules.Shadow && was.Mode == rules.Enforce:
		notices = []string{fmt.Sprintf("rule %q is back in SHADOW; wherever this version has arrived, it refuses nothing until it is promoted again", o.ID)}
	case rule.Mode != rules.Enforce || was.Mode == rules.Enforce:
	case rollingBack:
		rule.Mode, notices = rules.Shadow, []string{fmt.Sprintf("rule %q was enforced in that version, but is in SHADOW until it is promoted again", o.ID)}
	default:
		return nil, nil, sqlrows.Invalidf("rule %.80q is enforced only by promotion; write it with mode SHADOW, see its impact, and then promote it", o.ID)
	}
	return encode(rule), notices, nil
}
