package store

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"math/big"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// checkEnforced refuses changes that let an enforced rule refuse more requests without
// a time in shadow. Forced, it marks them for the audit trail.
func checkEnforced(ctx context.Context, tx *sql.Tx, changes []controldb.Change, force bool) error {
	changed, err := changedRules(changes)
	if err != nil {
		return err
	}
	var causes []string
	for i, c := range changes {
		if c.Kind != rules.KindRule || len(causes) == namedInNotice {
			continue
		}
		cause, err := tightening(ctx, tx, c, changed)
		switch {
		case err != nil:
			return err
		case cause != "" && force:
			changes[i].Action = forced + c.Action
		case cause != "":
			causes = append(causes, cause)
		}
	}
	if len(causes) == 0 {
		return nil
	}
	return TighteningError(strings.Join(causes, "; "))
}

// TighteningError says how a change would tighten what is enforced. It is also a [sqlrows.InvalidError].
type TighteningError string

// TighteningAdvice ends the text of a [TighteningError].
const TighteningAdvice = " Shadow a rule of higher priority and then promote it, or have an admin force the change with a reason (--force --reason, on `tollbook apply` too)"

func (e TighteningError) Error() string { return string(e) + "." + TighteningAdvice }

func (e TighteningError) Unwrap() error { return sqlrows.InvalidError(e.Error()) }

// changedRules returns the rules as the changes leave them, by id. A deleted rule is the zero Rule.
func changedRules(changes []controldb.Change) (map[string]rules.Rule, error) {
	changed := map[string]rules.Rule{}
	for _, c := range changes {
		if c.Kind == rules.KindRule {
			rule, err := rules.Decode[rules.Rule](c.New())
			if changed[c.ID] = rule; err != nil {
				return nil, err
			}
		}
	}
	return changed, nil
}

// tightening says how a change to a rule tightens what is enforced, if it does.
func tightening(ctx context.Context, tx *sql.Tx, c controldb.Change, changed map[string]rules.Rule) (string, error) {
	was, err := rules.Decode[rules.Rule](c.Old())
	if err != nil || was.Mode != rules.Enforce {
		return "", err
	}
	if is := changed[c.ID]; is.Mode == rules.Enforce {
		switch {
		case is.Scope != was.Scope:
			return fmt.Sprintf("rule %q is enforced, and this changes its scope", c.ID), nil
		case tighter(is.Limit, was.Limit):
			return fmt.Sprintf("rule %q is enforced, and this tightens its limit", c.ID), nil
		case is.FailMode == rules.FailStatic && was.FailMode != rules.FailStatic:
			return fmt.Sprintf("rule %q is enforced, and this tightens its failMode", c.ID), nil
		case is.Priority == was.Priority:
			return "", nil
		}
	}
	rivals, err := rivalsOf(ctx, tx, was.Scope, changed)
	self := rival{c.ID, was, changed[c.ID]}
	for _, other := range rivals {
		for _, pair := range [][2]rival{{self, other}, {other, self}} {
			if uncovered(pair[0], pair[1], rivals) {
				return fmt.Sprintf("rule %q would no longer outrank %q, which is tighter", pair[0].id, pair[1].id), nil
			}
		}
	}
	return "", err
}

// tighter reports whether a may refuse traffic that b admits, which is so if they count different things.
func tighter(a, b rules.Limit) bool {
	switch {
	case cmp.Or(a.Meter, schemas.MeterUnits) != cmp.Or(b.Meter, schemas.MeterUnits):
		return true
	case a.Rate > 0 && b.Rate > 0:
		return cmp.Or(a.Burst, a.Rate) < cmp.Or(b.Burst, b.Rate) || speed(a).Cmp(speed(b)) < 0
	case a.Ceiling > 0 && b.Ceiling > 0, a.Spend != "" && b.Spend != "":
		periods := []rules.Per{rules.Hour, rules.Day, rules.Month}
		return a.CeilingSize() < b.CeilingSize() || slices.Index(periods, a.Per) > slices.Index(periods, b.Per)
	case a.Concurrency > 0 && b.Concurrency > 0:
		return a.Concurrency < b.Concurrency
	}
	return true
}

func speed(l rules.Limit) *big.Rat {
	per, _ := l.Per.Duration() // validated by now
	return big.NewRat(l.Rate, int64(per))
}

// rival is an enforced rule that competes with others by priority, before and after a write.
type rival struct {
	id      string
	was, is rules.Rule
}

// uncovered reports whether a write makes a tighter rule apply, which upper used to outrank.
func uncovered(upper, lower rival, rivals []rival) bool {
	if upper.was.Priority <= lower.was.Priority || lower.is.Mode != rules.Enforce || !tighter(lower.is.Limit, upper.was.Limit) {
		return false
	}
	a, b := upper.was.Scope.Values(), lower.was.Scope.Values()
	stillCovers := func(r rival) bool {
		if r.is.Mode != rules.Enforce || r.is.Priority <= lower.is.Priority {
			return false
		}
		for f, value := range r.is.Scope.Values() {
			if value != rules.Each && value != a[f] && value != b[f] {
				return false
			}
		}
		return true
	}
	return !stillCovers(upper) && !slices.ContainsFunc(rivals, stillCovers)
}

// rivalsOf returns the enforced rules that set the scope's fields and share requests with it.
func rivalsOf(ctx context.Context, q sqlrows.Querier, scope rules.RuleScope, changed map[string]rules.Rule) (rivals []rival, err error) {
	var w sqlrows.Where
	for f, value := range scope.Values() {
		switch column := rules.ScopeFields[f]; value {
		case "":
			w.And(column+" =", "")
		case rules.Each:
			w.And(column+" <>", "")
		default:
			sqlrows.In(&w, column, []string{value, rules.Each})
		}
	}
	// A join would leave SQLite free to go through every rule instead.
	err = sqlrows.Each(ctx, q, `SELECT e.id, (SELECT body FROM rules_objects o WHERE o.kind = 'rule' AND o.id = e.id)
		FROM rules_enforced e WHERE `+w.SQL(), w.Args, func(rows *sql.Rows) error {
		o := rules.Object{Kind: rules.KindRule}
		if err := rows.Scan(&o.ID, sqlrows.Raw(&o.Body)); err != nil {
			return err
		}
		was, err := rules.Decode[rules.Rule](o)
		is, edited := changed[o.ID]
		if !edited {
			is = was
		}
		rivals = append(rivals, rival{o.ID, was, is})
		return err
	})
	// The likeliest to cover another come first.
	slices.SortFunc(rivals, func(a, b rival) int {
		return cmp.Or(cmp.Compare(b.is.Priority, a.is.Priority), cmp.Compare(a.id, b.id))
	})
	return rivals, err
}

// indexEnforced keeps rules_enforced in step with a change to a rule.
func indexEnforced(ctx context.Context, tx *sql.Tx, c controldb.Change) error {
	was, is, err := rules.DecodeBoth[rules.Rule](c.Old(), c.New())
	if err == nil && was.Mode == rules.Enforce {
		_, err = tx.ExecContext(ctx, `DELETE FROM rules_enforced WHERE id = $1`, c.ID)
	}
	if s := is.Scope; err == nil && is.Mode == rules.Enforce {
		_, err = tx.ExecContext(ctx, `
			INSERT INTO rules_enforced (id, service, api, plan, tenant, application, credential) VALUES ($1, $2, $3, $4, $5, $6, $7)`,
			c.ID, s.Service, s.API, s.Plan, s.Tenant, s.Application, s.Credential)
	}
	return err
}
