package store

import (
	"context"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// selectWithLastBody is [selectLatest], but a deletion has the body that it deleted.
const selectWithLastBody = `SELECT kind, id, version, snapshot, time_us, COALESCE(body,
	(SELECT v.body FROM rules_versions v WHERE v.kind = o.kind AND v.id = o.id AND v.version < o.version AND v.body IS NOT NULL ORDER BY v.version DESC LIMIT 1)),
	'', '' FROM rules_objects o WHERE `

// RuleQuery picks a page of rules.
type RuleQuery struct {
	Services []string // all if empty
	Search   string   // a part of the id, in any case
	// Deleted picks the deleted rules instead. Each has the version of its deletion, and the last body that it had.
	Deleted bool
	After   string // the next of the page before
	Limit   int    // 100 if 0, and at most 1,000
}

// ListRules is [Store.List] for rules.
func (s *Store) ListRules(ctx context.Context, q RuleQuery) (found []Stored, next string, err error) {
	var w sqlrows.Where
	w.And("kind =", string(rules.KindRule))
	w.And("id >", q.After)
	sqlrows.In(&w, "parent", q.Services)
	conditions := ` AND body IS NOT NULL`
	if q.Deleted {
		conditions = ` AND body IS NULL`
	}
	if part := strings.ToLower(strings.TrimSpace(q.Search)); part != "" {
		conditions += ` AND REPLACE(LOWER(id), ` + w.Bind(part) + `, '') <> LOWER(id)` // unlike LIKE, this has no wildcards to escape
	}
	return sqlrows.Page(ctx, s.db, (*Stored).fields, func(o Stored) string { return o.ID }, q.Limit, selectWithLastBody+w.SQL()+conditions+` ORDER BY id`, w.Args...)
}

// DeletedRule returns a deleted rule as [RuleQuery] has it, or [sqlrows.ErrNotFound].
func (s *Store) DeletedRule(ctx context.Context, id string) (Stored, error) {
	o, err := newest(ctx, s.db, selectWithLastBody, objectKey{rules.KindRule, id}, "body IS NULL")
	if err == nil && o.Body == nil {
		err = errNoObject(rules.KindRule, id)
	}
	return o, err
}
