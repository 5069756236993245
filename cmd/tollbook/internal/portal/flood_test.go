package portal_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"testing"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/reconcile"
)

var countedMetric = regexp.MustCompile(`tollbook_requests_without_record_total{cause="counted"} (\d+)`)

// countedRefusals is how many refusals the gateway has counted with no record.
func (s *site) countedRefusals() uint64 {
	metrics := fetch(http.DefaultClient, http.MethodGet, s.Address.Admin+"/metrics", "").body
	return must(strconv.ParseUint(countedMetric.FindStringSubmatch(metrics)[1], 10, 64))
}

func TestRefusalsThatWereOnlyCountedReachTheTenantAndFinance(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(upstream.Close)
	cfg, _, err := config.Parse("test", fmt.Appendf(nil, `
plans: {free: {limits: {credential: {rate: 1, per: 24h}}}}
tenants: {fabrikam: {plan: free, applications: {web: {credentials: {key: {key_sha256: %s}}}}}}`, digest("fabrikam")))
	opts := server.Options{
		Dir: t.TempDir(), Roles: []server.Role{server.Gateway, server.Consumer, server.Control}, Config: must(cfg, err), Upstream: upstream.URL, SpoolBytes: 64 << 10,
	}
	s := &site{Server: startServer(t, opts)}

	// So small a spool backs up between two seals.
	var refused uint64
	for s.countedRefusals() < 2 {
		if refused += uint64(len(s.traffic("fabrikam", "/", 50))); refused > 20_000 {
			t.Fatal("every refusal was recorded")
		}
	}
	counted := s.countedRefusals()

	report := decoded[reconcile.Report](s.call(t, "GET /v1/reconcile?wait_ms=60000", ""))
	want := reconcile.Totals{Records: 1 + refused - counted, Billable: 1, Denied: refused - counted, CountedDenied: counted}
	if report.Totals != want || !report.TiesOut() {
		t.Errorf("the totals are %+v, want %+v; they tie out: %v", report.Totals, want, report.TiesOut())
	}
	s.as(t, "fabrikam").get(200, "refusals?", fmt.Sprint(counted, " of them came in a flood"), "Not billed")
}
