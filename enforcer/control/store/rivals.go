package store

// Which rules replace which by priority, now and after a write.

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Rival is an enforced rule that outranks another, or is outranked by it.
type Rival struct {
	ID      string          `json:"ruleId"`
	Service string          `json:"service,omitempty" doc:"The service that its scope names, if that is one."`
	Limit   rules.Limit     `json:"limit"`
	Shared  rules.RuleScope `json:"shared" doc:"The requests that are in the scope of both rules."`
	Patchy  bool            `json:"patchy,omitempty" doc:"The upper rule meets only those of them that have its meter, or a price."`
	Wholly  bool            `json:"wholly,omitempty" doc:"The lower rule is left with no request."`
}

func newRival(id string, rule rules.Rule, o rules.Outranking) Rival {
	r := Rival{ID: id, Limit: rule.Limit, Shared: o.Shared, Patchy: o.Patchy, Wholly: o.Wholly}
	if rules.NamesOne(rule.Scope.Service) {
		r.Service = rule.Scope.Service
	}
	return r
}

// Rivals returns the enforced rules that outrank a rule, and those that it outranks when it is enforced.
// earlier has, by id, the versions that some regions still run in place of the stored ones. They can outrank it too.
func (s *Store) Rivals(ctx context.Context, id string, rule rules.Rule, earlier map[string][]rules.Rule) (above, below []Rival, err error) {
	snapshot, err := s.Snapshot(ctx)
	if err != nil {
		return nil, nil, err
	}
	found, err := rivalsOf(ctx, s.db, rule.Scope, nil)
	rule.Mode = rules.Enforce
	listed := map[string]bool{id: true}
	for _, other := range found {
		if other.id == id || other.is.Priority == rule.Priority {
			continue
		}
		if o, outranks := snapshot.Outranks(other.is, rule); outranks {
			above, listed[other.id] = append(above, newRival(other.id, other.is, o)), true
		} else if o, outranks := snapshot.Outranks(rule, other.is); outranks {
			below = append(below, newRival(other.id, other.is, o))
		}
	}
	stored := len(above)
	for other, versions := range earlier {
		for _, version := range versions {
			if o, outranks := snapshot.Outranks(version, rule); outranks && !listed[other] {
				above, listed[other] = append(above, newRival(other, version, o)), true
			}
		}
	}
	slices.SortFunc(above[stored:], func(a, b Rival) int { return strings.Compare(a.ID, b.ID) })
	return above, below, err
}

// Disabled is an enforced rule that a write lets a looser one replace.
type Disabled struct {
	Rival
	By string `json:"by" doc:"The id of the looser rule."`
}

func (d Disabled) String() string {
	where := "any request"
	if !d.Wholly {
		where = "the requests that they share"
	}
	return fmt.Sprintf("rule %q outranks %q, which may be tighter and then no longer applies to %s", d.By, d.ID, where)
}

// NothingDisabled is the [Confirmation] of a write that disables no rule.
const NothingDisabled = "none"

// Confirmation names the rules that a write disables, for [Options.Confirm].
func Confirmation(disabled []Disabled) string {
	if len(disabled) == 0 {
		return NothingDisabled
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(encode(disabled)))
}

// UnconfirmedError means that a write would disable other rules than [Options.Confirm] names.
type UnconfirmedError struct{ Disabled []Disabled }

func (e *UnconfirmedError) Error() string {
	return "nothing was changed, since this was not confirmed: " + strings.Join(disabledNotices(e.Disabled), "; ")
}

func disabledNotices(disabled []Disabled) (notices []string) {
	for _, d := range disabled[:min(len(disabled), namedInNotice)] {
		notices = append(notices, d.String())
	}
	if more := len(disabled) - len(notices); more > 0 {
		notices = append(notices, fmt.Sprintf("the same holds for %d more rules", more))
	}
	return notices
}

// checkDisabled finds the rules that a planned write disables, holds them against opts.Confirm, and adds them to the result.
func checkDisabled(ctx context.Context, tx *sql.Tx, next *rules.Snapshot, result *Result, opts Options) error {
	if result.skipsShadow {
		return nil
	}
	changed, err := changedRules(result.Changes)
	for i := 0; i < len(result.Changes) && err == nil; i++ {
		if c := result.Changes[i]; c.Kind == rules.KindRule && changed[c.ID].Mode == rules.Enforce {
			var disabled []Disabled
			disabled, err = disabledBy(ctx, tx, next, c, changed)
			result.Disabled = append(result.Disabled, disabled...)
		}
	}
	if err == nil && opts.Confirm != "" && len(result.Disabled) > 0 && opts.Confirm != Confirmation(result.Disabled) {
		return &UnconfirmedError{result.Disabled}
	}
	result.Notices = append(result.Notices, disabledNotices(result.Disabled)...)
	return err
}

// disabledBy lists the rules that a looser one replaces from this change on. The changed rule may be either of the two.
func disabledBy(ctx context.Context, tx *sql.Tx, next *rules.Snapshot, c controldb.Change, changed map[string]rules.Rule) (disabled []Disabled, err error) {
	self := rival{id: c.ID, is: changed[c.ID]}
	if self.was, err = rules.Decode[rules.Rule](c.Old()); err != nil {
		return nil, err
	}
	rivals, err := rivalsOf(ctx, tx, self.is.Scope, changed)
	byScope := map[rules.RuleScope][]rival{}
	for _, r := range rivals {
		byScope[r.was.Scope] = append(byScope[r.was.Scope], r)
	}
	note := func(upper, lower rival) {
		if lower.was.Mode != rules.Enforce || lower.is.Mode != rules.Enforce || !tighter(lower.is.Limit, upper.is.Limit) {
			return
		}
		o, outranks := next.Outranks(upper.is, lower.is)
		if !outranks {
			return
		}
		// Nothing is lost where the lower rule was out of play already. If the upper
		// rule itself kept it so, that counts only if it was the looser then too.
		onShared := lower.was
		onShared.Scope = o.Shared
		keptOut := func(r rival) bool {
			before, outranked := next.Outranks(r.was, onShared)
			if r.id == upper.id {
				return outranked && tighter(lower.was.Limit, r.was.Limit)
			}
			return outranked && before.Wholly
		}
		if !slices.ContainsFunc(scopesCovering(o.Shared), func(s rules.RuleScope) bool { return slices.ContainsFunc(byScope[s], keptOut) }) {
			disabled = append(disabled, Disabled{newRival(lower.id, lower.is, o), upper.id})
		}
	}
	for _, other := range rivals {
		_, alsoChanged := changed[other.id]
		if other.is.Priority < self.is.Priority {
			note(self, other)
		} else if other.is.Priority > self.is.Priority && !alsoChanged { // else its own change notes it
			note(other, self)
		}
	}
	return disabled, err
}

// scopesCovering returns a scope, and each that differs from it only in having [rules.Each] for some names.
func scopesCovering(scope rules.RuleScope) []rules.RuleScope {
	covering := []rules.RuleScope{scope}
	for f, value := range scope.Values() {
		for i, n := 0, len(covering); i < n && rules.NamesOne(value); i++ {
			wider := covering[i]
			*[...]*string{&wider.Service, &wider.API, &wider.Plan, &wider.Tenant, &wider.Application, &wider.Credential}[f] = rules.Each
			covering = append(covering, wider)
		}
	}
	return covering
}
