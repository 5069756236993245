package node_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/audit"
)

func TestNodesInTwoRegionsGetARuleInTurn(t *testing.T) {
	const waves = "rollout: {waves: [eu, us], refusal_jump_percent: 100}\n"
	const rule = "rules: {cap: {scope: {tenant: '*'}, limit: {rate: 50, per: 1s}, mode: ENFORCE}}\n"
	p := newPlane(t)
	p.apply(waves + withKeys("a", "b"))
	in := func(region, dir string) *running {
		opts := p.options(dir)
		opts.Region = region
		return open(t, opts)
	}
	eu, us := in("eu", t.TempDir()), in("us", t.TempDir())
	want := func(n *running, capped bool) {
		t.Helper()
		if header := fmt.Sprint(n.respond("a", "/").Header()); strings.Contains(header, `"cap"`) != capped {
			t.Fatalf("the node answers with %s", header)
		}
	}
	id := p.push(waves + withKeys("a", "b") + rule)
	want(eu, true)
	want(us, false)
	// The first wave's cache must not carry the rule into another region.
	want(in("us", eu.crashed()), false)

	// As if the second wave ran a release that cannot read the rule.
	replace := func(from, to string) {
		must(p.db.Exec(`UPDATE rules_versions SET body = replace(body, $1, $2) WHERE id = 'cap'`, from, to))
	}
	advance := func() {
		check(p.Rollouts.Advance(t.Context(), p.warehouse.Traffic, time.Minute, time.Now().Add(30*time.Minute)))
	}
	replace(`"limit"`, `"novelty":1,"limit"`)
	advance()
	revoked := must(p.Rules.RevokeKey(t.Context(), "contoso/web/b", store.Options{Actor: "test", Now: time.Now()})).Snapshot
	p.awaitReport("the rejection", func(n nodes.Node) bool { return n.Rejected == revoked })
	check(p.Rollouts.HaltRejected(t.Context(), time.Now()))
	p.awaitPropagation(revoked + 1)
	if r := must(p.Rollouts.Get(t.Context(), id)); r.State != rollouts.Halted || r.Wave != 1 || !strings.Contains(r.Cause, "novelty") {
		t.Fatalf("the rollout is %+v", r)
	}
	us.want("b", "/", 401)
	want(us, false)

	replace(`"novelty":1,`, ``)
	check(p.Rollouts.Resume(t.Context(), id, audit.Author{Actor: "test", Now: time.Now()}))
	advance()
	p.awaitPropagation(revoked + 2)
	want(eu, true)
	want(us, true)
}
