package e2e

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

// The fault suite. Its cases share one fleet, and each goes on from where the last left it.
// Nothing here depends on how fast the machine is. BenchmarkFleet has what does.
func TestTenantsStayUpAndCeilingsHoldThroughFaults(t *testing.T) {
	t.Parallel()
	f := newFaultyFleet(t)
	for _, c := range []struct {
		name string
		run  func()
	}{
		{"the control role dies while it stands in for the allocators", f.standInDies},
		{"the only allocator dies", f.onlyAllocatorDies},
		{"a gateway is killed, and starts again", f.gatewayRestarts},
		{"PostgreSQL is down", f.postgresIsDown},
		{"enforcement is switched without PostgreSQL", f.enforcementIsSwitched},
		{"two allocators are killed in turn", f.allocatorsDieInTurn},
		{"one allocator is killed, and the other is stopped", f.controlStandsIn},
		{"the books agree with what clients saw", f.booksAgree},
		{"a live stream is not waived", f.liveStreamIsNotWaived},
		{"what the dead allocators held has come back", func() { f.wantWholeCeiling("quiet"); f.wantWholeCeiling("busy") }},
		{"five gateways share a balance, and then some are lost with their disks", f.gatewaysAreLost},
	} {
		began := time.Now()
		t.Log(c.name)
		c.run()
		t.Logf("that took %.1f s", time.Since(began).Seconds())
	}
}

func (f *faultyFleet) standInDies() {
	f.wantServed("busy", 100, 10, 0, f.urls...)
	f.wantWholeCeiling("spent")
	for _, path := range []string{"/open", "/static"} {
		// A wait that runs out admits on debt, but each gateway only once past the limit.
		if allowed := f.passRate(path, 90); allowed < 15 || allowed > 45 {
			f.t.Errorf("%d requests for %s passed a limit of 30", allowed, path)
		}
	}
	testengines.Eventually(f.t, "nodes lists a hot tenant", func() bool {
		return slices.ContainsFunc(runJSON[api.NodeList](f.t, f.args("nodes")...).HotTenants, func(t books.TenantShare) bool { return t.Tenant == "rated" })
	})

	for _, control := range f.controls {
		control.kill()
	}
	f.wantAllServedFor(sized(3*time.Second, 30*time.Second), "new-1")
	f.awaitShardsDown(32)
	if open, static := f.passRate("/open", 60), f.passRate("/static", 60); open != 60 || static > 15 {
		f.t.Errorf("of 60 requests past their rate, OPEN admitted %d and STATIC %d", open, static)
	}
	startAll(f.controls...)
	f.awaitShardsDown(0)
	for _, gateway := range f.gateways {
		gateway.stop() // which publishes its counts, for the reconciler
	}
	startAll(f.gateways...)
}

func (f *faultyFleet) onlyAllocatorDies() {
	f.runAllocators(1)
	f.wantServed("busy", 10, 10, 0, f.urls...)
	f.allocators[0].kill()
	f.wantAllServedFor(sized(2*time.Second, 30*time.Second), "new-2")
}

// The dead gateway holds spare tokens, which only its records can free.
func (f *faultyFleet) gatewayRestarts() {
	f.runAllocators(2)
	f.wantServed("restarted", 60, 1, 0, f.url)
	f.gateway.kill()
	f.untilRefused(f.urls[1], "restarted")
	f.gateway.start()
	f.wantWholeCeiling("restarted")
}

func (f *faultyFleet) postgresIsDown() {
	f.wantServed("small", 10, 1, 0, f.urls...)
	f.cutPostgres()
	f.wantAllServedFor(sized(3*time.Second, time.Minute), "new-3")
	f.awaitStatus("spent", http.StatusTooManyRequests, f.urls...)

	// The second gateway's token is in the store that is down. Its share must outlive it, and be used only once.
	share, gateway, url := ceilings["small"]/4/len(f.gateways), f.gateways[1], f.urls[1]
	f.wantServed("small", share/2, 1, 0, url)
	gateway.kill()
	gateway.start()
	f.awaitShardsDown(0)
	f.wantServed("small", share-share/2, 1, 0, url)
	_, status := f.untilRefused(url, "small")
	gateway.kill()
	gateway.start()
	again, statusAgain := f.untilRefused(url, "small")
	other, otherStatus := f.untilRefused(f.url, "small")
	if again > 0 || other < share || status != http.StatusServiceUnavailable || statusAgain != status || otherStatus != status {
		f.t.Errorf("past its share a gateway gave %d. Restarted, it served %d and gave %d. The other served %d and gave %d", status, again, statusAgain, other, otherStatus)
	}
	if shed, _ := gateway.metric(`tollbook_decisions_total{scope="outage",tier="paid",verdict="shed"}`); shed != 1 {
		f.t.Errorf("the restarted gateway counts %v refusals for an outage", shed)
	}

	f.toPostgres.Resume()
	f.wantWholeCeiling("small")
}

func (f *faultyFleet) enforcementIsSwitched() {
	const served, refused = http.StatusOK, http.StatusTooManyRequests
	token := f.newToken("admin", "oncall")
	time.Sleep(2 * tokens.RememberEvery)
	enforce := func(state, reason string) api.Enforcement {
		return runJSON[api.Enforcement](f.t, f.args("enforce", state, "--reason", reason, "--token", token)...)
	}
	f.cutPostgres()
	for _, wrong := range []string{"tbt_guessed", nodeToken} {
		if _, code := tollbook(f.t, f.args("enforce", "off", "--token", wrong)...); code == 0 {
			f.t.Fatalf("%s turned enforcement off", wrong)
		}
	}
	if got := enforce("off", "first"); got.Enforce || !got.Held || len(got.Unreached) > 0 {
		f.t.Errorf("enforce off gave %+v", got)
	}
	f.awaitStatus("spent", served, f.urls...)

	// The second gateway is on its own from here.
	f.controls[1].kill()
	f.gateways[1].kill()
	f.gateways[1].start()
	f.wantServed("spent", 2, 1, 0, f.urls...)
	if got := enforce("on", "second"); !got.Enforce || len(got.Unreached) != 1 {
		f.t.Errorf("enforce on gave %+v", got)
	}
	f.run("enforce", "on", "--local", "--data", f.gateways[1].dataDir(), "--reason", "third")
	f.awaitStatus("spent", refused, f.urls...)

	// Only the control process's disk is sure to have this one.
	enforce("off", "fourth")
	f.control.kill()
	f.toPostgres.Resume()
	startAll(f.controls...)
	if got := runJSON[api.Enforcement](f.t, f.args("enforce", "status")...); got.Enforce || got.Held {
		f.t.Errorf("with the store back, the status is %+v", got)
	}
	f.awaitStatus("spent", served, f.urls...)
	enforce("on", "fifth")
	f.awaitStatus("spent", refused, f.urls...)

	var trail []string
	for _, e := range runJSON[api.AuditPage](f.t, f.args("audit")...).Entries {
		if words := strings.Fields(e.Reason); strings.HasPrefix(string(e.Action), "enforce-") {
			trail = append(trail, fmt.Sprint(words[len(words)-1], " ", e.Actor, " ", e.Action, " ", e.ID))
		}
	}
	want := []string{"fifth oncall enforce-on settings", "first oncall enforce-off settings", "fourth oncall enforce-off settings", "second oncall enforce-on settings", "third edge enforce-on gw-2"}
	if slices.Sort(trail); !slices.Equal(trail, want) {
		f.t.Errorf("the audit trail has %q", trail)
	}
}

func (f *faultyFleet) allocatorsDieInTurn() {
	f.wantServed("quiet", 8, 1, 0, f.urls...)
	f.allocators[0].kill()
	f.awaitOwners(f.allocators[1])
	f.wantServed("quiet", 8, 1, 0, f.urls...)
	if again := f.passRate("/static", 30); again > 15 {
		f.t.Errorf("under its new owner a spent rate admitted %d", again)
	}
	f.allocators[1].kill()
	f.runAllocators(2)
}

func (f *faultyFleet) controlStandsIn() {
	f.allocators[0].kill()
	f.awaitOwners(f.allocators[1])
	f.allocators[1].stop()
	f.awaitOwners(f.controls...)
	f.wantServed("busy", 40, 10_000, 0, f.urls...) // more than the gateways' shares
	if list := runJSON[api.NodeList](f.t, f.args("nodes")...); slices.ContainsFunc(list.Allocators, func(m leaseserver.Member) bool { return m.Alive && !m.StandIn }) {
		f.t.Errorf("nodes lists %+v", list.Allocators)
	}
}

func (f *faultyFleet) booksAgree() {
	f.wantComplete()
	for _, row := range runJSON[api.UsagePage](f.t, f.args("usage", "--by", "tenant")...).Rows {
		if tenant := row.Get("tenant"); row.Billable.Units != uint64(f.used[tenant]) || row.Shed != uint64(len(f.shed[tenant])) {
			f.t.Errorf("%s was served %d and got 503 %d times, and its usage is %+v", tenant, f.used[tenant], len(f.shed[tenant]), row)
		}
	}
	id := f.shed["small"][0].requestID
	r := runJSON[books.HistoryPage](f.t, f.args("history", "--request-id", id)...).Records[0]
	if r.Verdict != schemas.Shed || r.Scope != schemas.ScopeOutage || r.Policy != "monthly" || r.Status != http.StatusServiceUnavailable || !r.Degraded {
		f.t.Errorf("the record of a 503 is %+v", r)
	}
	if page := f.portal("--tenant", "small"); !strings.Contains(page, "an outage on our side kept us from checking the limit") {
		f.t.Errorf("the tenant's page is:\n%s", page)
	}
	if page := f.portal(); !strings.Contains(page, "got 503, because a limit could not be checked") {
		f.t.Errorf("the admin's page is:\n%s", page)
	}

	report := runJSON[reconcile.Report](f.t, f.args("reconcile")...)
	// The clock may split any short window. In the limit's own, at least 75 passed an allowance of 60.
	overshot := slices.ContainsFunc(report.Overshoot.Rows, func(row reconcile.OvershootRow) bool { return row.Policy == "open" && row.Max >= 0.25 })
	if report.Drift == nil || *report.Drift != 0 || !overshot {
		f.t.Errorf("reconcile gave the drift %+v and the overshoot %+v", report.DriftRows, report.Overshoot)
	}
}

func (f *faultyFleet) liveStreamIsNotWaived() {
	got, err := call(http.DefaultClient, f.url+"/1", "new-1")
	check(f.t, err)
	f.wantComplete()
	stream := runJSON[books.HistoryPage](f.t, f.args("history", "--request-id", got.requestID)...).Records[0].Stream
	if _, code := tollbook(f.t, f.args("streams", "waive", stream, "--reason", "by mistake")...); code == 0 {
		f.t.Error("a live stream was waived")
	}
	if entries := runJSON[api.AuditPage](f.t, f.args("audit", "--kind", "stream")...).Entries; len(entries) > 0 {
		f.t.Errorf("the audit trail has %+v", entries)
	}
}

// Each lost gateway holds a right to the standby, and those that were busy hold tokens too.
func (f *faultyFleet) gatewaysAreLost() {
	const each = 10
	var lost []*process
	var urls []string
	for i := range sized(3, 11) {
		gateway, url := f.newGateway(fmt.Sprint("lost-", i))
		lost, urls = append(lost, gateway), append(urls, url)
	}
	startAll(lost...)
	f.balanceIsShared(slices.Concat(f.urls, urls)) // while there are five gateways
	f.wantServed("scaled", each*len(lost), 1, 0, urls...)
	for _, gateway := range lost {
		gateway.kill()
		check(f.t, os.RemoveAll(gateway.dataDir()))
	}
	ceiling := ceilings["scaled"]
	f.wantServed("scaled", ceiling/4, 1, 0, f.urls...)
	for _, stream := range runJSON[api.StreamList](f.t, f.args("streams", "list")...).Streams {
		if strings.HasPrefix(stream.Node, "lost-") {
			f.run("streams", "waive", stream.ID, "--reason", "its disk is gone")
		}
	}

	var limit api.TenantLimit
	testengines.Eventually(f.t, "the tenant is refused, and told that nothing is left", func() bool {
		for _, url := range f.urls {
			if _, status := f.untilRefused(url, "scaled"); status != http.StatusTooManyRequests {
				return false
			}
		}
		limit = runJSON[api.TenantLimits](f.t, f.args("tenants", "limits", "scaled")...).Limits[0]
		return limit.Remaining != nil && limit.Remaining.IsZero()
	})
	// A gateway may have served all that it held at its last report, which is a small multiple of what it had just used.
	unusable := ceiling - f.used["scaled"]
	if f.t.Logf("%d of %d could not be used", unusable, ceiling); unusable > (3*each+2)*len(lost) || limit.Used.Whole != uint64(ceiling) {
		f.t.Errorf("%d were served, and the tenant is told of %d", f.used["scaled"], limit.Used.Whole)
	}
	f.wantComplete()
}
