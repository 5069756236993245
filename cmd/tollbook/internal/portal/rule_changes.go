package portal

// The forms that change a rule. Each is tried as a dry run first, and what the API says of it is shown before it is made.

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

// ruleChange is one write to a rule.
type ruleChange struct {
	id string
	// version is the one that the form was made from, or 0 if the rule must not exist.
	version        uint64
	method, suffix string
	query          params
	body           []byte
	// done names the change in the URL of the page that follows it.
	done string
	// preview is shown if it has facts, or else only if the change disables another rule.
	preview preview
}

// postedChange starts a change to the rule and version that the form names.
func postedChange(p *page, method, suffix, done string) (ruleChange, error) {
	c := ruleChange{id: p.form("id"), method: method, suffix: suffix, done: done, query: params{"reason": p.field("reason")}}
	var err error
	if c.version, err = strconv.ParseUint(p.form("version"), 10, 62); err != nil {
		return c, pageError{http.StatusBadRequest, "The form does not say which version of the rule it is about."}
	}
	return c, nil
}

func saveRule(p *page) error {
	c, err := postedChange(p, http.MethodPut, "", "edit")
	if err != nil {
		return err
	}
	was := new(rules.Rule)
	if c.version == 0 {
		if c.id, c.done = p.field("id"), "create"; c.id == "" {
			return badField("id", "Give the rule a name.")
		}
	} else if earlier, err := readVersion(p, c.id, c.version); err != nil {
		return err
	} else if earlier != nil {
		was = earlier
	}
	rule, err := typedRule(p, *was)
	if err != nil {
		return err
	}
	if c.version != 0 {
		changes := ruleChanges(*was, rule)
		if len(changes) == 0 { // a write would start its time in shadow again
			return pageError{http.StatusBadRequest, "Nothing differs from version " + fmt.Sprint(c.version) + ", so there is nothing to save."}
		}
		if c.preview = (preview{Title: "Change " + quoted(c.id) + "?", Button: "Change the rule"}); was.Mode == rules.Enforce {
			c.preview.Facts = changes
		}
	}
	c.body, _ = json.Marshal(rule) // it has only strings and numbers
	return c.carryOut(p)
}

func promoteRule(p *page) error {
	c, err := postedChange(p, http.MethodPost, "/promote", "promote")
	if err != nil {
		return err
	}
	c.preview = preview{Title: "Promote " + quoted(c.id) + ", and disable a tighter rule?", Button: "Promote it"}
	return c.carryOut(p)
}

func deleteRule(p *page) error {
	c, err := postedChange(p, http.MethodDelete, "", "delete")
	if err != nil {
		return err
	}
	rule, err := readRule(p, c.id)
	if err != nil {
		return err
	}
	c.preview = preview{Title: "Delete " + quoted(c.id) + "?", Button: "Delete the rule", Danger: true, Facts: ruleFacts(rule.Rule)}
	c.preview.Warnings = []string{"It keeps its page and its versions. If you bring it back, it starts in shadow."}
	return c.carryOut(p)
}

// undoRule makes an earlier version the next one, which also brings back a deleted rule.
func undoRule(p *page) error {
	c, err := postedChange(p, http.MethodPost, "/rollback", "undo")
	if err != nil {
		return err
	}
	to, _ := strconv.ParseUint(p.form("to"), 10, 62) // there is no version 0
	earlier, err := readVersion(p, c.id, to)
	if err != nil {
		return err
	} else if earlier == nil {
		return pageError{http.StatusNotFound, "The rule has no such version to go back to."}
	}
	current, err := readRule(p, c.id)
	if err != nil {
		return err
	}
	c.query["to"] = fmt.Sprint(to)
	c.preview = preview{Title: fmt.Sprintf("Take %s back to version %d?", quoted(c.id), to), Button: fmt.Sprint("Go back to version ", to)}
	wasEnforced := earlier.Mode == rules.Enforce
	if current.Mode != rules.Enforce {
		earlier.Mode = rules.Shadow // only a promotion enforces a rule
	}
	if c.preview.Facts = ruleChanges(current.Rule, *earlier); c.version == 0 {
		c.preview = preview{Title: "Bring back " + quoted(c.id) + "?", Button: "Bring it back in shadow", Facts: ruleFacts(*earlier)}
	} else if len(c.preview.Facts) == 0 {
		c.preview.Facts = facts{{"Changes", "None. The rule is like that version already."}}
	}
	err = c.carryOut(p)
	if _, refused := errors.AsType[tightensError](err); refused && wasEnforced && earlier.Priority == current.Priority {
		return p.redirect(p.To("rule-form", "copy", c.id, "from", fmt.Sprint(to)))
	}
	return err
}

// tightensError is the refusal of a change that only an admin could force.
type tightensError struct{ pageError }

func (e tightensError) Unwrap() error { return e.pageError }

// carryOut makes the change, once the visitor has confirmed whatever it has to say.
func (c ruleChange) carryOut(p *page) error {
	c.query["dry_run"] = "true"
	tried, err := c.send(p)
	if client.HasType(err, api.ProblemTightens) {
		cause := sentence(strings.TrimSuffix(err.Error(), store.TighteningAdvice))
		if p.Who.Role != tokens.RoleAdmin {
			return tightensError{pageError{http.StatusUnprocessableEntity, cause + " That could refuse callers with no time in shadow. Try it in shadow as a new rule of higher priority, or ask an admin to force it."}}
		} else if c.query["reason"] == "" {
			return badField("reason", cause+" As an admin you can force that, with a reason.")
		}
		c.query["force"], c.preview.Button, c.preview.Danger = "true", "Force the change", true
		c.preview.Facts = append(c.preview.Facts, fact{"Needs force", cause + " Nobody has seen in shadow whom that would refuse."})
		tried, err = c.send(p)
	}
	if err != nil {
		return c.refusal(p, err)
	}
	c.preview.Facts = append(c.preview.Facts, disabledFacts(tried.Disables)...)
	if len(c.preview.Facts) > 0 {
		for _, notice := range tried.Notices {
			c.preview.Warnings = append(c.preview.Warnings, sentence(notice))
		}
		if err := p.confirmed(c.preview); err != nil {
			return err
		}
	}
	c.query["dry_run"], c.query["confirm"] = "", cmp.Or(tried.Confirmation, store.NothingDisabled)
	made, err := c.send(p)
	if err != nil {
		return c.refusal(p, err)
	}
	return p.redirect(p.To("rule", "id", c.id, "done", c.done, "version", fmt.Sprint(made.Version)))
}

func (c ruleChange) send(p *page) (api.Receipt, error) {
	header := map[string]string{"If-Match": api.ETag(c.version)}
	if c.version == 0 {
		header = map[string]string{"If-None-Match": "*"}
	}
	return client.Call[api.Receipt](p.ctx, p.site.client, client.Request{
		Method: c.method, Path: rulePath(c.id) + c.suffix, Query: c.query, Header: header, Body: bytes.NewReader(c.body),
	})
}

func disabledFacts(disabled []store.Disabled) (list facts) {
	const named = 20
	for i, d := range disabled {
		if i == named {
			return append(list, fact{"Also disabled", human.Count(len(disabled)-named, "more rule")})
		}
		where := "on every request"
		if !d.Wholly {
			where = "for " + strings.Join(scopeText(d.Shared), ", ")
		}
		list = append(list, fact{fmt.Sprint("Disables (", i+1, ")"), fmt.Sprintf("%s, %s, %s", quoted(d.ID), limitText(d.Limit), where)})
	}
	if len(list) == 1 {
		list[0].Label = "Disables"
	}
	return list
}

// problemAt matches the path with which the API starts what is wrong with a rule, after the rule's own.
var problemAt = regexp.MustCompile(`^(?:\.(?:scope|limit))?(?:\.(\w+))?: (.*)`)

// refusal puts the API's refusal in the form's own terms.
func (c ruleChange) refusal(p *page, err error) error {
	if status := statusOf(err); status == http.StatusPreconditionFailed || status == http.StatusNotFound && c.version != 0 {
		return c.stale(p)
	}
	if rest, ofRule := strings.CutPrefix(err.Error(), "rules."+c.id); ofRule && c.method == http.MethodPut {
		if at := problemAt.FindStringSubmatch(rest); at != nil {
			field := cmp.Or(at[1], "id")
			if field == p.form("kind") {
				field = "amount"
			}
			return badField(field, sentence(at[2]))
		}
	}
	return err
}

// stale says what has become of the rule since the form was made. If that is what the form asked for, it is no error.
func (c ruleChange) stale(p *page) error {
	if c.done == "create" {
		return badField("id", "There is a rule of this name already. Choose another, or edit that one.")
	}
	now, err := readRule(p, c.id)
	if err != nil {
		return err
	}
	promoted := c.done == "promote" && !now.Effect.Deleted && now.Mode == rules.Enforce && now.Version == c.version+1
	if promoted || c.done == "delete" && now.Effect.Deleted {
		return p.redirect(p.To("rule", "id", c.id, "done", "already-"+c.done, "version", fmt.Sprint(now.Version)))
	}
	text := fmt.Sprintf("Nothing was done, since the rule has changed after you opened the page. It is now at version %d.", now.Version)
	if now.Effect.Deleted {
		text = "Nothing was done, since the rule was deleted after you opened the page."
	} else if was, _ := readVersion(p, c.id, c.version); was != nil { // the refusal stands without the details
		for _, change := range ruleChanges(*was, now.Rule) {
			text += " " + change.Label + ": " + change.Value + "."
		}
	}
	return pageError{http.StatusConflict, text}
}
