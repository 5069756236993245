package portal_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/producer"
)

func (s *site) health(t *testing.T) api.FleetHealth {
	return decoded[api.FleetHealth](s.call(t, "GET /v1/fleet", ""))
}

// awaitRed waits until the verdict has a red finding of each of these causes, and of no others if there are none.
func (s *site) awaitRed(t *testing.T, causes ...string) {
	t.Helper()
	testengines.Eventually(t, fmt.Sprintf("the red findings have the causes %q", causes), func() bool {
		health := s.health(t)
		lacks := func(cause string) bool {
			return !slices.ContainsFunc(health.Findings, func(f api.Finding) bool { return f.Cause == cause && f.Health == api.Red })
		}
		return health.Verdict == api.Red == (len(causes) > 0) && !slices.ContainsFunc(causes, lacks)
	})
}

var _ = job("an operator reads the fleet's verdict", func(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=fleet", `
plans: {crowd: {tier: free}}
tenants: {busy: {plan: crowd, applications: {web: {credentials: {web-1: {key_sha256: `+digest("busy")+`}}}}}}`)
	var shed int
	testengines.Eventually(b, "a tenant is among the busiest", func() bool {
		if shed < 150 {
			shed += len(s.traffic("busy", "/v1/reports", 50))
		}
		return slices.ContainsFunc(decoded[api.NodeList](s.call(b.T, "GET /v1/nodes", "")).HotTenants, func(t books.TenantShare) bool { return t.Tenant == "busy" })
	})
	s.settle(b.T)
	b.open(must(s.PortalLink(b.Context(), "", time.Minute)))
	b.press("Fleet")
	b.check("fleet", "Working, with", "gw-1 live", "reports sheds free", "Tenants being shed Requests shed", fmt.Sprint("busy ", human.Number(shed)), "Shard 1 up", "gw-1 outcome 0 0 0")
	b.wantNo("hot tenant")

	// One node has gone without a word, and an import has not finished.
	s.call(b.T, "PUT /v1/streams/vanished", fmt.Sprintf(`{"stream":"vanished","kind":"import","node":"gw-7","from_us":%d,"to_us":%d}`, int64(1e15), int64(1e15)+1))
	s.call(b.T, "PUT /v1/nodes/vanished", `{"stream":"vanished","name":"gw-7","snapshot":0,"mark":""}`)
	db := must(engines.OpenSQLite(filepath.Join(s.dir, embedded.ControlFile)))
	b.Cleanup(func() {
		must(db.Exec(`DELETE FROM nodes WHERE stream = 'vanished'`))
		must(0, db.Close())
	})
	must(db.Exec(`UPDATE nodes SET seen_us = seen_us - 60000000 WHERE stream = 'vanished'`))
	printed, err := s.tryCommand(b.T, "fleet", "--format", "json")
	health := decoded[api.FleetHealth](printed)
	if err == nil || health.Verdict != api.Red {
		b.Fatalf("the command ended with %v: %s", err, printed)
	}
	b.press("Refresh")
	b.check("fleet-red", "Something is failing", `Node "gw-7" is gone`, "Stream vanished of node", "tollbook streams waive vanished")
	for _, f := range health.Findings {
		if f.Health == api.Red {
			b.want(f.Detail)
		}
	}
	s.call(b.T, "POST /v1/streams/vanished/waive", `{"reason":"Its disk is gone"}`)
	if health := s.health(b.T); health.Verdict == api.Red {
		b.Errorf("after the waiver the findings are %+v", health.Findings)
	}
})

// smallSpool starts a server whose spool soon fills if nothing is verified, with a way to cut off its warehouse.
func smallSpool(t *testing.T, whenFull producer.FullPolicy) (*site, *testengines.NativeProxy) {
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(upstream.Close)
	cfg, _, err := config.Parse("test", fmt.Appendf(nil, `
plans: {team: {}}
tenants: {contoso: {plan: team, applications: {web: {credentials: {key: {key_sha256: %s}}}}}}`, digest("contoso")))
	dsn, warehouse := testengines.ProxiedClickHouse(t)
	dir := t.TempDir()
	return &site{dir: dir, Server: startServer(t, server.Options{
		Dir: dir, Roles: []server.Role{server.Gateway, server.Consumer, server.Control}, Config: must(cfg, err), Upstream: upstream.URL,
		ClickHouse: dsn, SpoolBytes: 64 << 10, WhenFull: whenFull,
	})}, warehouse
}

// fillSpool sends requests until the gateway has counted some with no record, for this cause.
func (s *site) fillSpool(t *testing.T, cause string) {
	testengines.Eventually(t, "the spool is full", func() bool {
		s.traffic("contoso", "/", 200)
		return !strings.Contains(fetch(http.DefaultClient, http.MethodGet, s.Address.Admin+"/metrics", "").body, `without_record_total{cause="`+cause+`"} 0`)
	})
}

func TestTheFleetIsRedWhileAStoreIsDownOrAGatewayAnswers503(t *testing.T) {
	t.Parallel()
	s, warehouse := smallSpool(t, producer.Refuse)
	admin := withToken(t, s.Address.Admin, s.Token)
	testengines.Eventually(t, "the verdict is green", func() bool { return s.health(t).Verdict == api.Green })
	admin.get(200, "fleet", "All is well")

	warehouse.Refuse()
	s.fillSpool(t, "refused")
	s.awaitRed(t, "warehouse", "spool", "unavailable")
	admin.get(200, "fleet", "Something is failing", "answers 503", "cannot record requests just now", "gw-1")
	warehouse.Resume()

	db := must(engines.OpenSQLite(filepath.Join(s.dir, embedded.ControlFile)))
	t.Cleanup(func() { must(0, db.Close()) })
	must(db.Exec(`ALTER TABLE signin_sessions RENAME TO out_of_reach; ALTER TABLE nodes RENAME TO also_out_of_reach`))
	s.awaitRed(t, "control_store")
	admin.get(503, "fleet", "Something is failing", "The control store does not answer")
	must(db.Exec(`ALTER TABLE also_out_of_reach RENAME TO nodes`))
}

func TestTheFleetIsRedUntilUnrecordedRequestsAreWaived(t *testing.T) {
	t.Parallel()
	s, warehouse := smallSpool(t, producer.Serve)
	warehouse.Refuse()
	s.fillSpool(t, "unrecorded")
	s.awaitRed(t, "unrecorded")
	warehouse.Resume()
	var stream string
	testengines.Eventually(t, "the loss is all that is wrong", func() bool {
		findings := s.health(t).Findings
		stream = decoded[api.NodeList](s.call(t, "GET /v1/nodes", "")).Nodes[0].Stream
		return len(findings) > 0 && !slices.ContainsFunc(findings, func(f api.Finding) bool {
			return f.Cause != "unrecorded" || !strings.Contains(f.Advice, "waive "+stream)
		})
	})
	s.call(t, "POST /v1/streams/"+stream+"/waive", `{"reason":"Served in an outage"}`)
	s.awaitRed(t)
}
