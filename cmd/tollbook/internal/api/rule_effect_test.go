package api_test

import (
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/testengines"
)

const anyVersion = "If-Match: *"

func tenantRule(tenant string, rate, priority int) string {
	return fmt.Sprintf(`{"scope":{"service":"directory","tenant":%q},"limit":{"rate":%d,"per":"1s"},"priority":%d}`, tenant, rate, priority)
}

// shadow creates a rule, and waits until it may be promoted.
func (u user) shadow(id, rule string) {
	u.Helper()
	u.want(201, "PUT /v1/rules/"+id, rule, create)
	at := get[api.RuleView](u, "/v1/rules/"+id).Effect.PromotableAt
	testengines.Eventually(u, id+" may be promoted", func() bool { return time.Now().After(at) })
}

func (u user) enforce(id, rule string) api.Receipt {
	u.Helper()
	u.shadow(id, rule)
	return decoded[api.Receipt](u.want(200, "POST /v1/rules/"+id+"/promote", "", anyVersion))
}

func (u user) wantEffect(id string, refuses api.Refuses, label, cause string) {
	u.Helper()
	e := get[api.RuleView](u, "/v1/rules/"+id+"?deleted=true").Effect
	if e.Refuses != refuses || e.Label != label || !strings.Contains(strings.Join(e.Causes, " "), cause) {
		u.Fatalf("%s has the effect %+v, want %s, %s, %q", id, e, refuses, label, cause)
	}
}

func TestARulesEffectAllowsForRivalsTheSwitchAndWaves(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		u, plane := twoProcesses(t, db)[0], must(control.Open(t.Context(), db))
		u.enforce("all", tenantRule("*", 10, 1))
		u.wantEffect("all", api.RefusesAll, "enforced", "")
		u.shadow("vip", tenantRule("contoso", 99, 5))
		u.wantEffect("vip", api.RefusesNone, "in shadow", "")
		u.wantEffect("all", api.RefusesAll, "enforced", "")
		u.want(200, "POST /v1/rules/vip/promote", "", anyVersion)
		u.wantEffect("all", api.RefusesSome, "partly outranked", `"vip"`)
		if got := u.enforce("low", tenantRule("fabrikam", 1, 0)); !strings.Contains(fmt.Sprint(got.Notices), "replaces it on every request") {
			t.Errorf("promoting an outranked rule says %q", got.Notices)
		}
		u.wantEffect("low", api.RefusesNone, "outranked", `"all"`)

		u.want(200, "PUT /v1/enforcement", `{"enforce":false}`)
		u.wantEffect("vip", api.RefusesNone, "enforcement off", "Enforcement is off")
		u.want(200, "PUT /v1/enforcement", `{"enforce":true}`)
		must(0, plane.Rules.NoteNodeSwitch(t.Context(), "gw-7", false, audit.Author{Actor: "ada", Now: time.Now().Add(time.Millisecond)}))
		u.wantEffect("vip", api.RefusesSome, "on some gateways", "gw-7")
		testengines.Eventually(t, "the fleet's switch is the later", func() bool {
			return len(decoded[api.Enforcement](u.want(200, "PUT /v1/enforcement", `{"enforce":true}`)).Exceptions) == 0
		})

		u.want(200, "PUT /v1/settings", `{"shadow_for":"1ms","rollout":{"waves":["eu","us"],"refusal_jump_percent":100}}`, anyVersion)
		u.enforce("top", tenantRule("contoso", 50, 9))
		u.wantEffect("top", api.RefusesSome, "in some regions", "1 of 2 waves")
		u.wantEffect("vip", api.RefusesSome, "partly outranked", "in a rollout")
		u.want(200, "DELETE /v1/rules/low", "", anyVersion)
		u.wantEffect("low", api.RefusesSome, "differs by region", "still enforce an earlier version")
		must(0, plane.Rollouts.Advance(t.Context(), nil, time.Minute, time.Now().Add(time.Hour)))
		u.wantEffect("top", api.RefusesAll, "enforced", "")
		u.wantEffect("vip", api.RefusesNone, "outranked", `"top"`)
		u.wantEffect("low", api.RefusesNone, "deleted", "")

		u.want(404, "GET /v1/rules/low", "")
		for query, want := range map[string]string{"deleted=true": "low 1", "search=+VI": "vip 99", "search=%25": "", "deleted=true&service=mail": ""} {
			var got []string
			for _, rule := range get[api.Page[api.RuleView]](u, "/v1/rules?"+query).Items {
				got = append(got, fmt.Sprint(rule.RuleID, " ", rule.Limit.Rate))
			}
			if strings.Join(got, ", ") != want {
				t.Errorf("%s lists %q, want %q", query, got, want)
			}
		}
	})
}

func TestDisablingATighterRuleIsSaidFirstAndCanNeedConfirming(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		u := twoProcesses(t, db)[0]
		disables := func(request, body string) (ids []string, confirmation string) {
			t.Helper()
			got := decoded[api.Receipt](u.want(200, request, body, anyVersion))
			for _, d := range got.Disables {
				ids = append(ids, d.ID)
			}
			return ids, got.Confirmation
		}
		u.enforce("one", tenantRule("contoso", 10, 1))
		u.shadow("loose", tenantRule("*", 99, 5))
		ids, confirmation := disables("POST /v1/rules/loose/promote?dry_run=true", "")
		if !slices.Equal(ids, []string{"one"}) {
			t.Fatalf("the dry run disables %q", ids)
		}
		u.want(422, "POST /v1/rules/loose/promote?dry_run=", "", anyVersion)
		u.want(409, "POST /v1/rules/loose/promote?confirm=none", "", anyVersion)
		u.enforce("two", tenantRule("fabrikam", 10, 1))
		u.want(409, "POST /v1/rules/loose/promote?confirm="+confirmation, "", anyVersion)
		u.wantEffect("loose", api.RefusesNone, "in shadow", "")
		_, confirmation = disables("POST /v1/rules/loose/promote?dry_run=true", "")
		u.want(200, "POST /v1/rules/loose/promote?confirm="+confirmation, "", anyVersion)

		// What was disabled already is not said again, and a tighter rule disables nothing.
		u.want(200, "PUT /v1/rules/loose?confirm=none", tenantRule("*", 100, 5), anyVersion)
		if got := u.enforce("tight", tenantRule("*", 50, 9)); len(got.Disables)+len(got.Notices) > 0 {
			t.Errorf("a tighter rule gave %+v", got)
		}
		for _, c := range []struct{ id, rule, want string }{{"tight", tenantRule("*", 200, 9), "loose"}, {"tight", tenantRule("*", 50, 3), "tight"}} {
			if ids, _ := disables("PUT /v1/rules/"+c.id+"?dry_run=true", c.rule); !slices.Equal(ids, []string{c.want}) {
				t.Errorf("%s disables %q, want %s", c.rule, ids, c.want)
			}
		}
		// A program that knows nothing of confirming goes ahead, and is told.
		if got := u.want(200, "PUT /v1/rules/tight", tenantRule("*", 200, 9), anyVersion); !strings.Contains(got.body, "no longer applies to any request") {
			t.Errorf("got %s", got.body)
		}
	})
}

func TestARollbackNamesTheRuleThatItSkipped(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		u := twoProcesses(t, db)[0]
		u.want(200, "PUT /v1/settings", twoWaves, anyVersion)
		u.want(200, "POST /v1/apply?name=two", "rules: {a: "+ruleOn("mail", 1)+", b: "+ruleOn("mail", 1)+"}")
		path := fmt.Sprint("/v1/rollouts/", get[api.RuleView](u, "/v1/rules/a").Stage.ID)
		u.want(200, "PUT /v1/rules/b", ruleOn("mail", 2), anyVersion)
		got := decoded[api.Steered](u.want(200, "POST "+path+"/rollback", ""))
		u.want(201, "PUT /v1/rules/a", ruleOn("mail", 3), create)
		if later := get[rollouts.Rollout](u, path); fmt.Sprint(got.Skipped, later.Skipped) != "[b] [b]" || !strings.Contains(fmt.Sprint(got.Notices), `"b"`) {
			t.Errorf("the rollback gave %+v, and later %+v", got, later)
		}
	})
}
