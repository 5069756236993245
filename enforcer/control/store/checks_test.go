package store_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

func TestEventsKeepWhatAChargeNeeds(t *testing.T) {
	const job = `events: {job: {meters: {s: {json: s}, gb: {json: gb}}, dimensions: {gpu: {json: gpu}}}}`
	const priced = `{currency: USD, charges: [{name: Time, meter: s, by: gpu, unit: "1"}]}`
	onBothEngines(t, func(f fixture) {
		f.apply(job+"\nplans: {pro: {price: "+priced+"}}", from("c"))
		for _, taken := range []string{`s: {json: s}, `, `gpu: {json: gpu}`} {
			_, err := f.try(strings.Replace(job, taken, "", 1)+"\nplans: {pro: {price: "+priced+"}}", from("c"))
			if err == nil || !strings.Contains(err.Error(), "plans.pro.price.0.charges.0") {
				f.Errorf("without %s: %v", taken, err)
			}
		}
		f.apply("events: {job: {}}\nplans: {pro: {price: ["+priced+", {from: 2026-09-01, currency: USD}]}}", from("c"))
	})
}

func refused(err error) bool {
	_, ok := errors.AsType[sqlrows.InvalidError](err)
	return ok
}

func TestWhatTightensAnEnforcedRule(t *testing.T) {
	const (
		everyone = `all: {scope: {tenant: "*"}, limit: {rate: 10, per: 1s}, mode: ENFORCE}, `
		raised   = `vip: {scope: {tenant: contoso}, limit: {rate: 99, per: 1s}, priority: 5, mode: ENFORCE}, `
		above    = `top: {scope: {tenant: contoso}, limit: {rate: 10, per: 1s}, priority: 9, mode: ENFORCE}, `
		monthly  = `cap: {limit: {ceiling: 10, per: month}, mode: ENFORCE}`
	)
	edited := func(rule, from, to string) string { return strings.Replace(rule, from, to, 1) }
	onBothEngines(t, func(f fixture) {
		for _, c := range []struct{ before, after, refusal string }{
			{everyone, edited(everyone, "10", "9"), "tightens its limit"},
			{everyone, edited(everyone, "10, per: 1s", "20, per: 1s, burst: 9"), "tightens its limit"},
			{everyone, edited(everyone, "10, per: 1s", "599, per: 1m"), "tightens its limit"},
			{everyone, edited(everyone, "10, per: 1s", "600, per: 1m"), ""},
			{everyone, edited(everyone, "1s", "1s, meter: bytes"), "tightens its limit"},
			{everyone, edited(everyone, "rate: 10, per: 1s", "concurrency: 999"), "tightens its limit"},
			{everyone, edited(everyone, "mode", "failMode: STATIC, mode"), "failMode"},
			{everyone, edited(everyone, `"*"`, "contoso"), "changes its scope"},
			{everyone, edited(edited(everyone, "10", "1"), "ENFORCE", "SHADOW"), ""},
			{monthly, edited(monthly, "month", "day"), ""},
			{monthly, edited(monthly, "ceiling", "spend"), "tightens its limit"},
			{edited(monthly, "ceiling", "spend"), edited(monthly, "ceiling: 10", "spend: 9.99"), "tightens its limit"},
			{edited(monthly, "ceiling", "spend"), edited(monthly, "ceiling: 10", "spend: 10.01"), ""},
			{edited(monthly, "month", "day"), edited(edited(monthly, "10", "999"), "day", "month"), "tightens its limit"},
			{everyone + raised, everyone, `"vip" would no longer outrank "all"`},
			{everyone + raised, everyone + edited(raised, "ENFORCE", "SHADOW"), "outrank"},
			{everyone + raised, everyone + edited(raised, "priority: 5", "priority: 0"), "outrank"},
			{everyone + raised, edited(everyone, "mode", "priority: 6, mode") + raised, "outrank"},
			{everyone + raised, everyone + edited(raised, "priority: 5", "priority: 1"), ""},
			{everyone + raised, raised, ""},
			{everyone + raised, "", ""},
			{everyone + raised + above, everyone + above, ""},
			{everyone + raised + above, everyone + raised, ""},
			{everyone + raised + above, everyone, "outrank"},
			{edited(everyone, "tenant", "plan") + raised, edited(everyone, "tenant", "plan"), ""},
		} {
			opts := store.Options{Actor: "ada", Now: noon, Prune: true, AsWritten: true}
			f.apply(base+"rules: {"+c.before+"}", opts)
			opts.AsWritten = false
			after := parse(base + "rules: {" + c.after + "}")
			_, err := f.Apply(f.Context(), after, opts)
			if (err != nil) != (c.refusal != "") || err != nil && (!refused(err) || !strings.Contains(err.Error(), c.refusal)) {
				f.Errorf("from {%s} to {%s}: got %v, want %q", c.before, c.after, err, c.refusal)
			}
			if opts.Force, opts.Reason = true, "incident"; err != nil {
				must(f.Apply(f.Context(), after, opts))
				if e := f.audit(audit.Query{Limit: 2}); !strings.Contains(fmt.Sprint(e[0].Action, e[1].Action), "force-") || e[0].Reason != "incident" {
					f.Errorf("forcing {%s} is audited as %+v", c.after, e)
				}
			}
		}
	})
}

func TestARollBackEnforcesNothingByItself(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(withRule(1, "ENFORCE")+"shadow_for: 0s", ada)
		must(f.Put(f.Context(), rules.Object{Kind: rules.KindRule, ID: "cap", Body: []byte(`{"scope":{"tenant":"contoso"},"limit":{"rate":2,"per":"1s"}}`)}, ada))
		f.wantMode(rules.Enforce)
		if _, err := f.RollBack(f.Context(), rules.KindRule, "cap", 1, ada); !refused(err) {
			f.Fatalf("a roll back to a tighter limit: %v", err)
		}
		must(f.Delete(f.Context(), rules.KindRule, "cap", ada))
		f.wantNotice(must(f.RollBack(f.Context(), rules.KindRule, "cap", 1, ada)), "is in SHADOW")
		f.wantMode(rules.Shadow)
	})
}

func TestFollowUndoesNothingThatWasDoneByOtherMeans(t *testing.T) {
	keyed := strings.Replace(base, "cidr: 198.18.7.0/24", "key_sha256: "+strings.Repeat("ab", 32), 1)
	onBothEngines(t, func(f fixture) {
		follow := func(text string) store.Result { return must(f.reopened().Follow(f.Context(), parse(text), ada)) }
		follow(keyed + "rules: {filed: {limit: {rate: 1, per: 1s}}}")
		must(f.Put(f.Context(), rules.Object{Kind: rules.KindPlan, ID: "team", Body: []byte(`{}`)}, ada))
		must(f.Put(f.Context(), rules.Object{Kind: rules.KindPlan, ID: "extra", Body: []byte(`{}`)}, ada))
		must(f.RevokeKey(f.Context(), "contoso/web/office", ada))
		must(f.SetEnforcement(f.Context(), false, ada))
		f.wantChanges(follow(keyed+"rules: {filed: {limit: {rate: 1, per: 1s}}} # the same"), 6)

		changed := follow(keyed + "shadow_for: 1m")
		f.wantChanges(changed, 7, "update settings settings v4", "delete rule filed v2")
		for _, notice := range []string{`revoked, which is final: credential "contoso/web/office"`, "enforcement is off", `left so: plan "team"`} {
			f.wantNotice(changed, notice)
		}
		must(f.RollBack(f.Context(), rules.KindSettings, rules.SettingsID, 2, ada))
		if now := must(f.Snapshot(f.Context())); !now.EnforceOff() || now.Keys() != 0 {
			f.Fatalf("enforce_off is %v, with %d keys", now.EnforceOff(), now.Keys())
		}
	})
}

func TestASmallFileFindsItsObjectsInALargeStore(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		cfg := parse(withRule(1, "SHADOW"))
		for i := range 1100 {
			cfg.Plans[fmt.Sprint("p", i)] = rules.Plan{}
		}
		must(f.Apply(f.Context(), cfg, ada))
		got := f.apply(withRule(2, "SHADOW"), ada)
		f.wantChanges(got, 3, "update rule cap v2")
		f.wantNotice(got, "and at least")
	})
}

func TestBothEnginesTakeAndRefuseTheSameLongNames(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2)) // PostgreSQL compresses an index's rows, and so hides what repeats
	config := func(first rune, kinds, length int) *rules.Config {
		name := func() string {
			letters := make([]rune, length)
			for i := range letters {
				letters[i] = first + rune(random.IntN(kinds))
			}
			return string(letters)
		}
		return parse(fmt.Sprintf("plans: {team: {}}\ntenants: {%s: {plan: team, applications: {%s: {credentials: {%s: {cidr: 198.18.7.0/24}}}}}}", name(), name(), name()))
	}
	onBothEngines(t, func(f fixture) {
		opts := store.Options{Actor: "ada", Now: noon, Prune: true}
		must(f.Apply(f.Context(), config('a', 26, 256), opts))
		must(f.Apply(f.Context(), config('一', 20_000, 57), opts))
		if _, err := f.Apply(f.Context(), config('一', 20_000, 85), opts); !refused(err) {
			f.Errorf("got %v, want a refusal", err)
		}
	})
}
