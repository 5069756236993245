package store_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

const (
	allSettings = "trusted_proxies: 10.0.0.0/8\nidentity: {tenant_header: X-Tenant}\nretention: {records_after_close: 120d}\n"
	storedAll   = `{"trusted_proxies":["10.0.0.0/8"],"identity":{"tenant_header":"X-Tenant"},"retention":{"records_after_close":"120d"}}`
	threePlans  = "plans: {free: {}, team: {}, gold: {}}\n"
)

func from(file string) store.Options {
	opts := ada
	opts.File = file
	return opts
}

func pruning(file string) store.Options {
	opts := from(file)
	opts.Prune = true
	return opts
}

func resolving(resolution store.Resolution) store.Options {
	opts := ada
	opts.Resolution = resolution
	return opts
}

// try applies a file that may refer to what only the store has.
func (f fixture) try(text string, opts store.Options) (store.Result, error) {
	return f.Apply(f.Context(), must(config.ParsePart("test", []byte(text))).Config, opts)
}

func (f fixture) put(kind rules.Kind, id, body string) {
	must(f.Put(f.Context(), rules.Object{Kind: kind, ID: id, Body: []byte(body)}, ada))
}

// wantBody takes "" for an object that must not exist.
func (f fixture) wantBody(kind rules.Kind, id, want string) {
	f.Helper()
	if got, err := f.Get(f.Context(), kind, id); string(got.Body) != want || (err != nil) != (want == "") {
		f.Fatalf("%s %q is\n%s (%v), want\n%s", kind, id, got.Body, err, want)
	}
}

func (f fixture) wantSettings(want string) {
	f.Helper()
	f.wantBody(rules.KindSettings, rules.SettingsID, want)
}

func (f fixture) wantConflict(err error, want string) {
	f.Helper()
	if _, ok := errors.AsType[store.Conflicts](err); !ok || !strings.Contains(err.Error(), want) {
		f.Fatalf("got %v, want a conflict with %q", err, want)
	}
}

func TestAFileOfOnePlanLeavesTheSettingsAlone(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		for _, names := range [][2]string{{"tollbook.yaml", "plan.yaml"}, {"", ""}, {"tollbook.yaml", "tollbook.yaml"}} {
			f.apply(allSettings+base, from(names[0]))
			for _, plan := range []string{"plans: {extra: {tier: paid}}", "plans: {team: {tier: paid}}", "plans: {team: {tier: paid}}"} {
				f.apply(plan, from(names[1]))
				f.wantSettings(storedAll)
			}
		}
		must(f.try("identity: {key_headers: X-Key}", from("identity.yaml")))
		f.wantSettings(strings.Replace(storedAll, `"tenant_header"`, `"key_headers":["X-Key"],"tenant_header"`, 1))
	})
}

func TestASettingGoesWhenItsOwnFileDropsIt(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply("anonymous: {plan: team}"+base, from("tollbook.yaml"))
		f.apply("retention: {records_after_close: 9d}", from("retention.yaml"))
		f.apply("shadow_for: 1m\ntrusted_proxies: 10.0.0.1\nretention: {records_after_close: 9d}", from("ops.yaml"))
		f.wantNotice(f.apply(base, from("tollbook.yaml")), `removed: setting "anonymous"`)
		f.apply("shadow_for: 1m", from("ops.yaml"))
		f.wantSettings(`{"shadow_for":"1m","retention":{"records_after_close":"9d"}}`)
	})
}

func TestEachFileKeepsItsOwnTypesOfEvent(t *testing.T) {
	const job, seat = `"job":{"meters":{"seconds":{"json":"s"}}}`, `"seat.added":{}`
	onBothEngines(t, func(f fixture) {
		f.apply("shadow_for: 1m\nevents: {job: {meters: {seconds: {json: s}}}}"+base, from("tollbook.yaml"))
		f.apply("events: {seat.added: {}, old: {}}", from("seats.yaml"))
		f.wantNotice(f.apply("events: {seat.added: {}}", from("seats.yaml")), `still in force: setting "events.old"`)
		f.apply("events: {seat.added: {}}", pruning("seats.yaml"))
		f.wantSettings(`{"shadow_for":"1m","events":{` + job + `,` + seat + `}}`)

		f.put(rules.KindSettings, rules.SettingsID, `{"shadow_for":"1m","events":{"api":{},`+job+`,`+seat+`}}`)
		f.apply("events: {job: {dimensions: {gpu: {json: gpu}}}}", from("gpu.yaml"))
		f.apply("shadow_for: 1m"+base, pruning("tollbook.yaml"))
		f.wantSettings(`{"shadow_for":"1m","events":{"api":{},"job":{"meters":{"seconds":{"json":"s"}},"dimensions":{"gpu":{"json":"gpu"}}},` + seat + `}}`)
	})
}

func TestTheDefaultAnonymousPlanEndsWithTheFirstFile(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.put(rules.KindTenant, "early", `{"plan":"default"}`)
		f.apply(base, pruning("tollbook.yaml"))
		f.wantSettings(`{}`)
		f.wantBody(rules.KindPlan, "default", `{"tier":"free"}`)
	})
}

func TestWhatTheAPISetSurvivesTheFileAndAConflictIsNamed(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(threePlans+"tenants: {contoso: {plan: free, name: Contoso}}", ada)
		f.put(rules.KindTenant, "contoso", `{"plan":"team","name":"Contoso","external_id":"cus_1"}`)
		again := f.apply(threePlans+"tenants: {contoso: {plan: free, name: Contoso}}", ada)
		f.wantChanges(again, 3)
		f.wantNotice(again, `left so: tenant "contoso"`)

		f.apply(threePlans+"tenants: {contoso: {plan: free, timezone: Asia/Tokyo}}", ada)
		merged := `{"plan":[{"plan":"team"}],"timezone":"Asia/Tokyo","external_id":"cus_1"}`
		f.wantBody(rules.KindTenant, "contoso", merged)

		conflicting, dry := "plans: {free: {tier: paid}}\ntenants: {contoso: {plan: gold, timezone: Asia/Tokyo}}", ada
		dry.DryRun = true
		for _, opts := range []store.Options{dry, ada, ada} {
			_, err := f.try(conflicting, opts)
			f.wantConflict(err, `tenant "contoso", plan: the file says [{"plan":"gold"}], and the API has set [{"plan":"team"}]`)
			f.wantBody(rules.KindTenant, "contoso", merged)
			f.wantBody(rules.KindPlan, "free", `{}`)
		}
		must(f.try(conflicting, resolving(store.ForceConflicts)))
		f.wantBody(rules.KindTenant, "contoso", strings.Replace(merged, "team", "gold", 1))
	})
}

func TestListsMergeByTheirItemsAndValuesThatGoTogetherDoNotMix(t *testing.T) {
	const usd = `{"currency":"USD","base":"1"}`
	cases := []struct {
		kind                      rules.Kind
		said, api, file, want, at string // want is the outcome, forced if there is a conflict at some field
	}{
		{kind: rules.KindPlan,
			said: `{"limits":{"tenant":[{"name":"a","rate":1,"per":"1s"},{"name":"b","rate":2,"per":"1s"}]}}`,
			api:  `{"limits":{"tenant":[{"name":"a","rate":1,"per":"1s","failMode":"STATIC"},{"name":"b","rate":2,"per":"1s"},{"name":"c","rate":3,"per":"1s"}]}}`,
			file: `{"limits":{"tenant":[{"name":"a","rate":9,"per":"1s"}]}}`,
			want: `{"limits":{"tenant":[{"name":"a","rate":9,"per":"1s","failMode":"STATIC"},{"name":"c","rate":3,"per":"1s"}]}}`},
		{kind: rules.KindPlan, at: "limits.tenant: ",
			said: `{"limits":{"tenant":[{"rate":1,"per":"1s"}]}}`, api: `{"limits":{"tenant":[{"rate":1,"per":"1s","burst":5}]}}`,
			file: `{"limits":{"tenant":[{"ceiling":9,"per":"day"}]}}`, want: `{"limits":{"tenant":[{"ceiling":9,"per":"day"}]}}`},
		{kind: rules.KindPlan,
			said: `{"price":[` + usd + `]}`, api: `{"price":[` + usd + `,{"from":"2026-05-01","currency":"USD"}]}`,
			file: `{"price":[` + usd + `,{"from":"2026-07-01","currency":"USD"}]}`,
			want: `{"price":[` + usd + `,{"from":"2026-05-01","currency":"USD"},{"from":"2026-07-01","currency":"USD"}]}`},
		{kind: rules.KindPlan, at: "price: ",
			said: `{"price":[` + usd + `]}`, api: `{"price":[{"currency":"USD","base":"2"}]}`,
			file: `{"price":[{"currency":"JPY","base":"1"}]}`, want: `{"price":[{"currency":"JPY","base":"1"}]}`},
		{kind: rules.KindTenant, at: "plan: ",
			said: `{"plan":"free"}`, api: `{"plan":[{"plan":"free"},{"plan":"gold","from":"2026-05-01"}]}`,
			file: `{"plan":"team"}`, want: `{"plan":[{"plan":"team"}]}`},
		{kind: rules.KindTenant, at: "name: the file drops it",
			said: `{"plan":"free","name":"A"}`, api: `{"plan":"free","name":"B"}`, file: `{"plan":"free"}`, want: `{"plan":[{"plan":"free"}]}`},
		{kind: rules.KindService,
			said: `{"routes":[{"api":"/a"},{"api":"/b"}]}`, api: `{"routes":[{"api":"/a","concurrency":2},{"api":"/b"},{"api":"/c"}]}`,
			file: `{"routes":[{"api":"/a","cost":5}]}`, want: `{"routes":[{"api":"/a","cost":5,"concurrency":2},{"api":"/c"}]}`},
		{kind: rules.KindService, at: "routes[/a]: ",
			said: `{"routes":[{"api":"/a"}]}`, api: `{"routes":[{"api":"/a","cost":2}]}`,
			file: `{"routes":[{"api":"/a","exempt":true}]}`, want: `{"routes":[{"api":"/a","exempt":true}]}`},
		{kind: rules.KindRule,
			said: `{"limit":{"rate":1,"per":"1s"}}`, api: `{"limit":{"rate":1,"per":"1s"},"priority":7}`,
			file: `{"limit":{"rate":2,"per":"1s"}}`, want: `{"scope":{},"limit":{"rate":2,"per":"1s"},"mode":"SHADOW","priority":7}`},
	}
	onBothEngines(t, func(f fixture) {
		f.apply(threePlans, ada)
		for i, c := range cases {
			id := fmt.Sprint("o", i)
			file := func(body string) string { return fmt.Sprintf("%ss: {%s: %s}", c.kind, id, body) }
			must(f.try(file(c.said), ada))
			f.put(c.kind, id, c.api)
			if _, err := f.try(file(c.file), ada); c.at != "" {
				f.wantConflict(err, c.at)
				must(f.try(file(c.file), resolving(store.ForceConflicts)))
			} else if err != nil {
				f.Fatal(err)
			}
			f.wantBody(c.kind, id, c.want)
			if again := must(f.try(file(c.file), ada)); len(again.Changes) > 0 {
				f.Errorf("applying %s again changes %v", c.file, again.Changes)
			}
		}
	})
}

func TestWhatTheAPIDeletedRevokedOrRolledBackStaysSo(t *testing.T) {
	keyed := func(digit string) string {
		return strings.Replace(base, "cidr: 198.18.7.0/24", "key_sha256: "+strings.Repeat(digit, 64), 1)
	}
	const id = "contoso/web/office"
	onBothEngines(t, func(f fixture) {
		f.apply(keyed("a"), ada)
		must(f.Delete(f.Context(), rules.KindCredential, id, ada))
		f.wantChanges(f.apply(keyed("a"), ada), 3)
		_, err := f.try(keyed("b"), ada)
		f.wantConflict(err, "the API has removed it")
		f.wantChanges(f.apply(keyed("a"), resolving(store.Overwrite)), 4, "create credential "+id+" v3")

		must(f.RevokeKey(f.Context(), id, ada))
		f.wantNotice(f.apply(keyed("a"), resolving(store.Overwrite)), "revoked, which is final")
		f.wantChanges(f.apply(keyed("b"), ada), 6, "create credential "+id+" v5")

		ruled := func(rule string) string { return keyed("b") + "shadow_for: 0s\nrules: {cap: {" + rule + "}}" }
		f.apply(ruled("limit: {rate: 9, per: 1s}, mode: ENFORCE"), ada)
		f.apply(ruled("limit: {rate: 1, per: 1s}, mode: ENFORCE"), ada)
		must(f.RollBack(f.Context(), rules.KindRule, "cap", 1, ada))
		f.wantChanges(f.apply(ruled("limit: {rate: 1, per: 1s}, mode: ENFORCE"), ada), 9)
		f.put(rules.KindRule, "cap", `{"limit":{"rate":9,"per":"1s"},"mode":"SHADOW"}`)
		f.wantNotice(f.apply(ruled("limit: {rate: 1, per: 1s}, mode: ENFORCE"), ada), "put back in SHADOW")
		f.wantMode(rules.Shadow)
	})
}

func TestPartialFilesReferToEachOtherAndPruneOnlyTheirOwn(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(allSettings+"plans: {team: {tier: paid}}", from("plans.yaml"))
		must(f.try("tenants: {a: {plan: team}, b: {plan: team}}", from("tenants.yaml")))
		must(f.try("plans: {team: {}}\ntenants: {a: {applications: {web: {}}}}", from("apps.yaml")))
		f.wantChanges(must(f.try("tenants: {a: {plan: team}}", pruning("tenants.yaml"))), 5, "delete tenant b v2")
		f.wantSettings(storedAll)
		f.wantBody(rules.KindPlan, "team", `{"tier":"paid"}`)
		f.wantBody(rules.KindApplication, "a/web", `{}`)
	})
}

func TestAFileThatChangesPartOfAnotherLeavesTheRest(t *testing.T) {
	const whole = allSettings + `
plans: {free: {}, gold: {}, team: {tier: paid, price: {currency: USD, base: "49"}}}
tenants: {contoso: {plan: team, timezone: Asia/Tokyo, external_id: cus_1}, fabrikam: {plan: free}}`
	const part = "plans: {team: {limits: {tenant: {rate: 5, per: 1s}}}}\ntenants: {contoso: {plan: gold}}"
	onBothEngines(t, func(f fixture) {
		f.apply(whole, from("tollbook.yaml"))
		got := must(f.try(part, pruning("part.yaml")))
		f.wantChanges(got, 3, "update plan team v2", "update tenant contoso v2")
		f.wantNotice(got, `other fields stay: plan "team", tenant "contoso"`)
		f.wantChanges(must(f.try(part, pruning("part.yaml"))), 3)
		f.wantSettings(storedAll)
		f.wantBody(rules.KindPlan, "team", `{"tier":"paid","limits":{"tenant":[{"rate":5,"per":"1s"}]},"price":[{"currency":"USD","base":"49"}]}`)
		f.wantBody(rules.KindTenant, "contoso", `{"plan":[{"plan":"gold"}],"timezone":"Asia/Tokyo","external_id":"cus_1"}`)

		// A renamed copy of the whole file does drop what it lacks.
		f.apply(whole, from("tollbook.yaml"))
		f.apply(strings.Replace(whole, ", external_id: cus_1", "", 1), from("renamed.yaml"))
		f.wantBody(rules.KindTenant, "contoso", `{"plan":[{"plan":"team"}],"timezone":"Asia/Tokyo"}`)
	})
}

func TestAnUnnamedFileOfOneSettingLeavesTheOthersAlone(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(allSettings+base, ada)
		f.apply("shadow_for: 1m", ada)
		f.wantSettings(`{"shadow_for":"1m",` + storedAll[1:])
		f.wantNotice(f.apply(allSettings+base, ada), `removed: setting "shadow_for"`)
	})
}

func TestARenamedFilePrunesWhatItHasDropped(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply(withRule(1, ""), from("v1.yaml"))
		f.wantNotice(f.apply(base, from("v2.yaml")), `still in force: rule "cap"`)
		f.wantChanges(f.apply(base, pruning("v3.yaml")), 3, "delete rule cap v2")
	})
}

func TestPruneDeletesOnlyWhatAFileMade(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		tenants := 5000
		if testing.Short() || strings.HasSuffix(f.Name(), "postgres") { // each write is a round trip and a commit
			tenants = 20
		}
		f.apply(threePlans+"tenants: {filed: {plan: free}}", ada)
		for i := range tenants {
			f.put(rules.KindTenant, fmt.Sprint("t", i), `{"plan":"team"}`)
			if _, _, err := f.CreateKey(f.Context(), store.NewKey{Tenant: fmt.Sprint("t", i), Application: "web", Name: "key"}, ada); err != nil {
				f.Fatal(err)
			}
		}
		f.wantChanges(f.apply("plans: {team: {}}", pruning("")), uint64(2*tenants+3), "delete plan free v2", "delete plan gold v2", "delete tenant filed v2")
		if _, objects := f.changes(0); len(objects) != 3*tenants+2 {
			f.Fatalf("%d objects are left", len(objects))
		}
	})
}

func TestPruneKeepsWhatTheAPIBuiltOnAndSaysWhy(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		f.apply("trusted_proxies: 10.0.0.1"+base+"services: {mail: {routes: [{api: /send}]}}", ada)
		f.put(rules.KindPlan, "adopted", `{}`)
		f.apply("plans: {adopted: {}, remade: {}, unused: {}}", ada)
		must(f.Delete(f.Context(), rules.KindPlan, "remade", ada))
		f.put(rules.KindPlan, "remade", `{}`)
		f.put(rules.KindRule, "sends", `{"scope":{"api":"/send"},"limit":{"rate":1,"per":"1s"}}`)
		f.put(rules.KindCredential, "contoso/web/home", `{"cidr":"198.18.8.0/24"}`)
		f.put(rules.KindSettings, rules.SettingsID, `{"trusted_proxies":["10.0.0.1/32"],"identity":{"tenant_header":"X-T"}}`)

		got := f.apply("shadow_for: 1m", pruning(""))
		f.wantChanges(got, 10, "update settings settings v4", "delete plan unused v2", "delete credential contoso/web/office v2")
		f.wantNotice(got, `no file made them: plan "adopted", plan "remade"`)
		f.wantNotice(got, `refer to them: plan "team", tenant "contoso", application "contoso/web", service "mail"`)
		f.wantNotice(got, "identity needs it")

		must(f.Delete(f.Context(), rules.KindCredential, "contoso/web/home", ada))
		f.wantChanges(f.apply("shadow_for: 1m", pruning("")), 12, "delete plan team v2", "delete tenant contoso v2", "delete application contoso/web v2")
	})
}

func TestARestartUndoesNothingAndStopsAtAConflict(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		serve := func(name, text string) (store.Result, error) {
			opts := from(name)
			opts.Serving = true
			return f.reopened().Follow(f.Context(), parse(text), opts)
		}
		file := func(plan string) string { return threePlans + "tenants: {contoso: {plan: " + plan + "}}\n" }
		must(serve("a.yaml", file("free")+"anonymous: {plan: free}"))
		f.put(rules.KindTenant, "contoso", `{"plan":"team"}`)
		f.apply("plans: {gold: {tier: paid}, extra: {}}", from("other.yaml"))
		must(f.Follow(f.Context(), parse("plans: {imported: {}}"), from("import.yaml")))
		f.wantChanges(must(serve("a.yaml", file("free")+"anonymous: {plan: free}")), 5)

		_, err := serve("a.yaml", file("gold"))
		f.wantConflict(err, `tenant "contoso", plan`)
		f.wantChanges(must(serve("a.yaml", file("team"))), 6, "update settings settings v3")
		f.wantChanges(must(serve("renamed.yaml", threePlans)), 7, "delete tenant contoso v3")
	})
}
