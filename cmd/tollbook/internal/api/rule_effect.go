package api

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/human"
)

// Refuses is how much of the traffic over its limit a rule refuses.
type Refuses string

// The values of [Refuses].
const (
	RefusesAll  Refuses = "all"
	RefusesSome Refuses = "some"
	RefusesNone Refuses = "none"
)

// rivalsListed is the most rivals that an effect lists on each side.
const rivalsListed = 20

// RuleEffect is what a rule does now, which its mode alone does not say.
type RuleEffect struct {
	Refuses Refuses  `json:"refuses" enum:"all,some,none" doc:"How many of the requests over its limit it refuses."`
	Label   string   `json:"label" doc:"The same in a few words, with the main cause."`
	Causes  []string `json:"causes,omitempty" doc:"Each thing besides its mode that bears on what it refuses, as a sentence."`
	Deleted bool     `json:"deleted,omitempty"`

	OutrankedBy  []store.Rival `json:"outranked_by,omitempty" doc:"The first 20 enforced rules that replace it on some requests."`
	Outranks     []store.Rival `json:"outranks,omitempty" doc:"The first 20 that it replaces, or will once it is promoted."`
	PromotableAt time.Time     `json:"promotable_at,omitzero" doc:"When a shadow rule has been in shadow for long enough."`
}

// Verdict says in a sentence what the rule refuses.
func (e RuleEffect) Verdict() string {
	return map[Refuses]string{
		RefusesAll: "It refuses requests over its limit.", RefusesSome: "It refuses only some of the requests over its limit.", RefusesNone: "It refuses nothing.",
	}[e.Refuses]
}

// circumstances is what the effects of all rules depend on, read once for a page of them.
type circumstances struct {
	rules       *store.Store
	settings    rules.Settings
	enforcement Enforcement
	earlier     map[string][]rules.Rule // the versions that later waves still run
}

func (c configuration) circumstances(ctx context.Context) (now circumstances, err error) {
	snapshot, err := c.Rules.Snapshot(ctx)
	if err != nil {
		return now, err
	}
	now.rules, now.settings = c.Rules, snapshot.Settings()
	if now.enforcement, err = c.enforcement(ctx, c.Switches.State(ctx)); err != nil {
		return now, err
	}
	now.earlier, err = c.Rollouts.Earlier(ctx)
	return now, err
}

// effectOf works out what a rule's latest version does. Each step can only narrow the one before, but for the earlier versions that other waves run.
func (now circumstances) effectOf(ctx context.Context, stored store.Stored, v RuleView, deleted bool) (*RuleEffect, error) {
	e := &RuleEffect{Refuses: RefusesNone, Label: "deleted", Deleted: deleted}
	if !deleted {
		above, below, err := now.rules.Rivals(ctx, v.RuleID, v.Rule, now.earlier)
		if err != nil {
			return nil, err
		}
		if e.Refuses, e.Label = RefusesAll, "enforced"; v.Mode != rules.Enforce {
			e.Refuses, e.Label, e.PromotableAt = RefusesNone, "in shadow", store.PromotableAt(now.settings, stored).UTC()
		}
		now.noteRivals(e, above)
		e.OutrankedBy, e.Outranks = above[:min(len(above), rivalsListed)], below[:min(len(below), rivalsListed)]
	}
	now.noteWaves(e, v)
	now.noteSwitch(e)
	return e, nil
}

// narrow lowers what a rule refuses, unless that is as low already.
func (e *RuleEffect) narrow(to Refuses, label string) {
	if e.Refuses != RefusesNone && e.Refuses != to {
		e.Refuses, e.Label = to, label
	}
}

func (e *RuleEffect) because(format string, args ...any) {
	e.Causes = append(e.Causes, fmt.Sprintf(format, args...))
}

func (now circumstances) noteRivals(e *RuleEffect, above []store.Rival) {
	everywhere := func(r store.Rival) bool {
		_, inWaves := now.earlier[r.ID]
		return r.Wholly && !inWaves
	}
	if i := slices.IndexFunc(above, everywhere); i >= 0 {
		e.narrow(RefusesNone, "outranked")
		e.because("Rule %q has a higher priority, and replaces it on every request.", above[i].ID)
	} else if len(above) > 0 {
		e.narrow(RefusesSome, "partly outranked")
		switch {
		case len(above) > 1:
			e.because("Rule %q and %s have a higher priority, and replace it on their requests.", above[0].ID, human.Count(len(above)-1, "other"))
		case above[0].Wholly:
			e.because("Rule %q has a higher priority and is in a rollout, so it replaces this one in some regions or in all.", above[0].ID)
		default:
			e.because("Rule %q has a higher priority, and replaces it on some requests.", above[0].ID)
		}
	}
}

func (now circumstances) noteWaves(e *RuleEffect, v RuleView) {
	earlier, inWaves := now.earlier[v.RuleID]
	if !inWaves || v.Stage == nil {
		return
	}
	reached := fmt.Sprintf("Rollout %d is %s, and has brought this change to %d of %d waves.", v.Stage.ID, v.Stage.State, v.Stage.Wave, v.Stage.Waves)
	switch {
	case slices.ContainsFunc(earlier, func(r rules.Rule) bool { return r.Mode == rules.Enforce }):
		e.because("%s Other regions still enforce an earlier version.", reached)
		if e.Refuses == RefusesAll || e.Deleted || v.Mode != rules.Enforce {
			e.Refuses, e.Label = RefusesSome, "differs by region"
		}
	case v.Stage.Wave == 0:
		e.because("%s No region enforces the rule.", reached)
		e.narrow(RefusesNone, "in no region")
	case v.Mode == rules.Enforce && !e.Deleted:
		e.because("%s Other regions do not enforce the rule.", reached)
		e.narrow(RefusesSome, "in some regions")
	default:
		e.because("%s", reached)
	}
}

func (now circumstances) noteSwitch(e *RuleEffect) {
	switched := now.enforcement.Exceptions
	nodes := strings.Join(switched[:min(len(switched), rivalsListed)], ", ")
	switch on := now.enforcement.Enforce; {
	case e.Deleted && e.Refuses == RefusesNone:
	case !on && len(switched) == 0:
		e.narrow(RefusesNone, "enforcement off")
		e.because("Enforcement is off, so no rule refuses anything until an admin turns it on.")
	case !on:
		e.narrow(RefusesSome, "on some gateways")
		e.because("Enforcement is off, but for the gateways that were switched on by themselves: %s.", nodes)
	case len(switched) > 0:
		e.narrow(RefusesSome, "on some gateways")
		e.because("Enforcement is off on the gateways that were switched by themselves: %s.", nodes)
	}
}
