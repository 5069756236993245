package api_test

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/internal/testengines"
)

const twoWaves = `{"rollout":{"waves":["eu","us"]}}`

// startRollout creates a rule, and returns its rollout's number.
func (u user) startRollout(rule, service string) string {
	u.Helper()
	return fmt.Sprint(decoded[api.Receipt](u.want(201, "PUT /v1/rules/"+rule, ruleOn(service, 5), create)).Stage.ID)
}

func TestAnOwnerSteersOnlyTheirRollouts(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		admins := twoProcesses(t, db)
		admin, owner := admins[0], admins[1]
		owner.token = admin.granting(`{"name":"ci","role":"owner","services":["directory"]}`).token
		admin.want(200, "PUT /v1/settings", twoWaves, ifMatch(2))
		own, theirs := owner.startRollout("own", "directory"), admin.startRollout("theirs", "mail")
		admin.startRollout("moved", "mail")
		moved := fmt.Sprint(decoded[api.Receipt](admin.want(200, "PUT /v1/rules/moved", ruleOn("directory", 1), ifMatch(1))).Stage.ID)
		for _, id := range []string{theirs, moved} {
			owner.want(403, "GET /v1/rollouts/"+id, "")
			for _, verb := range []string{"/pause", "/resume", "/rollback"} {
				owner.want(403, "POST /v1/rollouts/"+id+verb, "")
			}
		}
		owner.want(403, "GET /v1/rollouts?service=mail", "")
		owner.want(403, "POST /v1/rollouts/"+own+"/rollback?force=true&reason=x", "")
		owner.want(404, "POST /v1/rollouts/1/pause", "")
		first := get[api.RolloutPage](admin, "/v1/rollouts?limit=2")
		rest := get[api.RolloutPage](admin, "/v1/rollouts?after="+first.Next)
		if seen := get[api.RolloutPage](owner, "/v1/rollouts?state=all").Rollouts; len(seen) != 1 || len(first.Rollouts) != 2 || len(rest.Rollouts) != 1 {
			t.Fatalf("the owner sees %v, and the admin %v and %v", seen, first, rest)
		}

		owner.want(200, "POST /v1/rollouts/"+own+"/pause?reason=lunch", "")
		read := owner.want(200, "GET /v1/rules/own", "")
		if rule := decoded[api.RuleView](read); rule.Propagation != api.Pending || rule.Stage.State != rollouts.Paused || rule.Stage.Wave != 1 || rule.Stage.Waves != 2 {
			t.Fatalf("the rule is %s", read.body)
		}
		if entries := get[api.AuditPage](owner, "/v1/audit?kind=rollout").Entries; len(entries) != 1 || entries[0].Actor != "ci" || entries[0].Reason != "lunch" {
			t.Fatalf("the audit trail has %+v", entries)
		}
		owner.want(200, "POST /v1/rollouts/"+own+"/resume", "")

		// Propagation waits for the last wave, and then for its nodes.
		s := must(control.Open(t.Context(), db))
		report := func() {
			err := s.Feed.Next(t.Context(), nodewire.Ask{Region: "us"}, func(u nodewire.Update) error {
				return s.Nodes.Report(t.Context(), nodewire.Report{Stream: "a", Region: "us", Version: u.Version}, time.Now())
			})
			must(0, err)
		}
		want := func(p api.Propagation) {
			t.Helper()
			one, all := get[api.RuleView](owner, "/v1/rules/own"), get[api.Page[api.RuleView]](owner, "/v1/rules").Items
			if one.Propagation != p || all[0].Propagation != p || all[1].Propagation != p {
				t.Fatalf("got %+v and %+v, want %s", one, all, p)
			}
		}
		report()
		want(api.Pending)
		must(0, s.Rollouts.Advance(t.Context(), nil, time.Minute, time.Now().Add(30*time.Minute)))
		want(api.Pending)
		report()
		want(api.Complete)

		if undone := owner.want(200, "POST /v1/rollouts/"+own+"/rollback", "").body; !strings.Contains(undone, `"state":"rolled-back"`) {
			t.Fatalf("got %s", undone)
		}
		owner.want(404, "GET /v1/rules/own", "")
		owner.want(409, "POST /v1/rollouts/"+own+"/resume", "")
		if again := owner.want(201, "PUT /v1/rules/own", read.body, create); decoded[api.Receipt](again).Stage.State != rollouts.Running {
			t.Fatalf("sending back what was read gave %s", again.body)
		}
	})
}

// getARuleInItsWave leaves the driving to the server, whose own node is in no wave.
func getARuleInItsWave(admin user) {
	admin.want(200, "PUT /v1/settings", `{"rollout":{"waves":["eu","us"],"duration":"1s"}}`, "If-Match: *")
	admin.startRollout("staged", "directory")
	admin.awaitPropagation("/v1/rules/staged")
	if rule := get[api.RuleView](admin, "/v1/rules/staged"); rule.Stage.Wave != 2 {
		admin.Fatalf("the rule has propagated at %+v", rule.Stage)
	}
}
