package portal_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
)

var (
	_ = job("an owner takes a rule from its form to deletion and back", ownARule)
	_ = job("an owner writes each kind of limit, and an admin forces a tighter one", writeEachKindOfRule)
	_ = job("an owner steers a rollout, and is told what it has not done", steerARollout)
)

// ownService makes a service with one route and a tenant, both of this name, and signs in as the service's owner.
func (s *site) ownService(b tab, name string) {
	s.call(b.T, "POST /v1/apply?name="+name, fmt.Sprintf(`
services: {%[1]s: {routes: [{api: GET /%[1]s}]}}
tenants: {%[1]s: {plan: free, applications: {app: {credentials: {key: {key_sha256: %[2]s}}}}}}`, name, digest(name)))
	b.signIn(s.Address.Admin, s.token(b.T, fmt.Sprintf(`{"name":"%s-team","role":"owner","services":[%[1]q]}`, name)))
}

// awaitAnswer polls the API, which is quicker than waiting for the records' seals.
func (s *site) awaitAnswer(t *testing.T, path, part string) {
	testengines.Eventually(t, path+" has "+part, func() bool { return strings.Contains(s.call(t, "GET /v1"+path, ""), part) })
}

func (s *site) awaitGateway(t *testing.T, path string) {
	s.awaitAnswer(t, path, `"propagation":"COMPLETE"`)
}

// openRule waits for the records for as long as a slow machine needs.
func (s *site) openRule(b tab, id string) {
	b.open(s.Address.Admin + "/portal/rule?wait=long&id=" + url.QueryEscape(id))
}

func ownARule(s *site, b tab) {
	s.ownService(b, "exports")
	s.awaitGateway(b.T, "/tenants/exports")
	refusedOf := func(id string, n int) int {
		s.awaitGateway(b.T, "/rules/"+id+"?deleted=true")
		return len(s.traffic("exports", "/exports", n))
	}
	b.press("New rule")
	if services := run(b, chromedp.Evaluate[string](`[...document.querySelector("[name=service]").options].map(o => o.value).join()`)); services != "exports" {
		b.Errorf("an owner is offered the services %q", services)
	}
	b.submit("Create in shadow", "id", "guard", "amount", "4", "per", "often", "priority", "1", "reason", "Protect the database")
	b.check("rule-form", "A rate needs a period")
	b.submitTwice("Create in shadow", "per", "1h")
	b.want("Created, in shadow.", "It refuses nothing.", "4 units an hour", "Version 1 Created by exports-team", "Protect the database")
	s.openRule(b, "guard")
	b.want("It has seen no traffic yet")

	refusedOf("guard", 10)
	s.awaitAnswer(b.T, "/rules/guard/impact", `"requests":10,`)
	s.openRule(b, "guard")
	b.check("rule", "It would have refused 6 of 10 requests (60%), from 1 credential.", "exports app / key 6 10")
	if out := s.command(b.T, "rules", "impact", "guard"); !strings.Contains(out, "6 of 10 requests") {
		b.Errorf("the command says %s", out)
	}

	// What was read is what is promoted, or nothing is.
	s.call(b.T, "PUT /v1/rules/guard", strings.Replace(s.call(b.T, "GET /v1/rules/guard", ""), `"priority":1`, `"priority":2`, 1), "If-Match: *")
	b.enterDoesNothing("reason", "Only the crawler is over")
	b.press("Promote version 1")
	b.check("rule-stale", "Nothing was done", "Priority: 1 → 2.")
	b.submitTwice("Promote version 2")
	b.want("Promoted.", "guard enforced", "It refuses requests over its limit.", "Version 3 Promoted by exports-team", "Only the crawler is over")
	refused := refusedOf("guard", 3)
	if got := s.send("exports", "/exports"); refused != 3 || !strings.Contains(got.header.Get("RateLimit-Policy"), `"guard";q=4;w=3600`) {
		b.Fatalf("the gateway refused %d of 3, and then sent %v", refused, got.header)
	}
	s.awaitAnswer(b.T, "/rules/guard/refusals", `"refused":4,`)
	s.openRule(b, "guard")
	b.check("rule-enforced", "It refused 4 requests, from 1 credential.", "exports app / key 4")
	if out := s.command(b.T, "rules", "refusals", "guard"); !strings.Contains(out, "It refused 4 requests") {
		b.Errorf("the command says %s", out)
	}

	s.call(b.T, "PUT /v1/enforcement", `{"enforce":false}`)
	s.openRule(b, "guard")
	s.call(b.T, "PUT /v1/enforcement", `{"enforce":true}`)
	b.want("guard enforcement off", "It refuses nothing.")

	// An owner may loosen it, and is led to the shadow for anything tighter.
	b.press("Edit")
	b.submit("Preview the change", "amount", "3")
	b.want("tightens its limit", "as a new rule of higher priority")
	b.submit("Preview the change", "amount", "5")
	b.want("Limit 4 units an hour → 5 units an hour")
	b.press("Change the rule")
	b.submit("Preview version 3")
	b.want("Nothing was changed, since version 3 could refuse more")
	b.submit("Create in shadow", "id", "generous", "amount", "1,000")
	b.want("guard Gives way once this is promoted")
	b.press("Promote version 1")
	b.check("rule-disables", "disable a tighter rule?", "Disables “guard”, 5 units an hour, on every request")
	if _, err := s.tryCommand(b.T, "rules", "promote", "generous", "--keep-tighter"); err == nil || !strings.Contains(err.Error(), `outranks "guard"`) {
		b.Errorf("the command gave %v", err)
	}
	b.press("Promote it")
	b.press("guard")
	b.check("rule-outranked", "guard outranked", "It refuses nothing.", "generous Replaces this rule")
	if out := s.command(b.T, "rules", "get", "guard"); refusedOf("generous", 10) != 0 || !strings.Contains(out, "It refuses nothing.") {
		b.Errorf("an outranked rule refuses requests, or the command says so: %s", out)
	}

	b.submit("Preview the deletion", "reason", "Replaced")
	b.press("Delete the rule")
	b.press("Rules")
	b.check("rules", "generous enforced 1,000 units an hour")
	b.press("Deleted")
	b.press("guard")
	b.check("rule-deleted", "guard deleted", "Version 5 Deleted by exports-team", "Priority 1 → 2")
	b.submit("Preview version 3")
	b.press("Bring it back in shadow")
	b.want("guard in shadow", "Version 6 Brought back", "4 units an hour")
	b.press("In the audit trail")
	run(b, chromedp.Evaluate[bool](`document.querySelectorAll("details")[3].open = true`))
	b.check("audit", "promote rule guard by exports-team · Only the crawler is over", "Mode in shadow → enforced")
}

func writeEachKindOfRule(s *site, b tab) {
	s.ownService(b, "kinds")
	for kind, c := range map[string]struct {
		fields []string
		want   rules.Limit
	}{
		"rate":        {[]string{"amount", "7", "per", "10m", "burst", "9", "meter", "bytes"}, rules.Limit{Rate: 7, Per: "10m", Burst: 9, Meter: "bytes"}},
		"ceiling":     {[]string{"amount", " 12,000 ", "period", "day", "meter", "requests"}, rules.Limit{Ceiling: 12000, Per: "day", Meter: "requests"}},
		"spend":       {[]string{"amount", "1,200.5", "meter", "left-over"}, rules.Limit{Spend: "1200.5", Per: "month"}},
		"concurrency": {[]string{"amount", "3"}, rules.Limit{Concurrency: 3}},
	} {
		b.open(s.Address.Admin + "/portal/rule-form")
		b.submit("Create in shadow", append(c.fields, "id", "by-"+kind, "kind", kind, "failMode", "STATIC", "priority", "-2",
			"api", "GET /kinds", "plan", "free", "tenant", "kinds", "application", "app", "credential", "*")...)
		want := rules.Rule{
			Scope: rules.RuleScope{Service: "kinds", API: "GET /kinds", Plan: "free", Tenant: "kinds", Application: "app", Credential: "*"},
			Limit: c.want, Mode: rules.Shadow, FailMode: rules.FailStatic, Priority: -2,
		}
		if got := decoded[api.RuleView](s.call(b.T, "GET /v1/rules/by-"+kind, "")).Rule; got != want {
			b.Errorf("the form made %+v, want %+v", got, want)
		}
		b.press("Edit")
		b.press("Save")
		b.want("Nothing differs from version 1")
	}
	b.open(s.Address.Admin + "/portal/rule-form")
	b.submit("Create in shadow", "id", "by-rate", "amount", "1,5")
	b.want("must be a whole number")
	b.submit("Create in shadow", "amount", "1")
	b.want("There is a rule of this name already")

	s.command(b.T, "rules", "promote", "by-rate")
	b.signIn(s.Address.Admin, s.Token)
	b.open(s.Address.Admin + "/portal/rule-form?id=by-rate")
	b.submit("Preview the change", "amount", "6")
	b.want("you can force that, with a reason")
	b.submit("Preview the change", "reason", "Incident 7")
	b.press("Force the change")
	b.press("In the audit trail")
	b.want("force-update rule by-rate by admin · Incident 7")
}

func steerARollout(s *site, b tab) {
	s.ownService(b, "waves")
	settings := s.call(b.T, "GET /v1/settings", "")
	s.call(b.T, "PUT /v1/settings", strings.Replace(settings, "{", `{"rollout":{"waves":["eu","us"]},`, 1), "If-Match: *")
	defer s.call(b.T, "PUT /v1/settings", settings, "If-Match: *")
	const rule = `{"scope":{"service":"waves"},"limit":{"rate":1,"per":"1h"}}`
	s.call(b.T, "POST /v1/apply?name=staged", "rules: {first: "+rule+", second: "+rule+"}")
	rollout := decoded[api.RuleView](s.call(b.T, "GET /v1/rules/first", "")).Stage.ID

	// This gateway is in no region, and so goes with the last wave.
	testengines.Eventually(b.T, "the gateway has the snapshot", func() bool {
		return decoded[api.NodeList](s.call(b.T, "GET /v1/nodes", "")).Nodes[0].Snapshot >= rollout
	})
	s.traffic("waves", "/waves", 5)
	s.awaitAnswer(b.T, "/rules/first/impact", `"unreached":5,`)
	s.openRule(b, "first")
	b.check("rule-in-waves", "It has seen no traffic yet", "5 requests in regions that its rollout had not reached", "Wave 1 of 2")

	b.press("Rollouts")
	b.enterDoesNothing("reason", "Looks wrong")
	b.press("Pause")
	b.check("rollouts", "is paused.", "first second")
	s.call(b.T, "PUT /v1/rules/second", rule, "If-Match: *")
	b.submitTwice("Roll back")
	b.check("rollouts-skipped", "is rolled back in part", "because of a later edit: second.")
	b.submit("Roll back")
	b.want("is rolled back, for all regions at once.")
	if rules := s.call(b.T, "GET /v1/rules?service=waves", ""); strings.Contains(rules, "ruleId") {
		b.Errorf("a rule outlived its rollback: %s", rules)
	}
}

func TestARuleCanBeReadAndPromotedWhileClickHouseHangsOrFails(t *testing.T) {
	dsn, proxy := testengines.ProxiedClickHouse(t)
	cfg, _, err := config.Parse("test", []byte("{shadow_for: 1ms, rules: {cap: {limit: {rate: 4, per: 1h}}}}"))
	s := startServer(t, server.Options{Dir: t.TempDir(), ClickHouse: dsn, Roles: []server.Role{server.Consumer, server.Control}, Config: must(cfg, err)})
	v := withToken(t, s.Address.Admin, s.Token)
	const unread = "cannot be shown now"

	proxy.Inject(testengines.Fault{Match: "distinct_records", Hangs: true})
	v.get(http.StatusOK, "rules", "4 units an hour")
	v.get(http.StatusOK, "rule?id=cap", "4 units an hour", unread, "Promote version 1")

	proxy.Inject(testengines.Fault{Match: "distinct_records"})
	for _, want := range []string{"Promoted.", "had been promoted already"} {
		v.post(http.StatusOK, "promote", url.Values{"csrf": {v.csrf()}, "id": {"cap"}, "version": {"1"}}, want, "Whom it refuses now", unread)
	}
}
