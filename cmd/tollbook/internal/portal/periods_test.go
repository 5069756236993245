package portal_test

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/reconcile"
)

const newYorkConfig = `
plans: {team: {price: {currency: USD, base: "4905.50"}}}
tenants: {contoso: {plan: team, starts: 2015-04-01, timezone: America/New_York}}
`

// booksIn starts a server with no gateway on a data directory.
func booksIn(t *testing.T, dir string) *site {
	cfg, _, err := config.Parse("test", []byte(newYorkConfig))
	return &site{Server: startServer(t, server.Options{Dir: dir, Roles: []server.Role{server.Consumer, server.Control}, Config: must(cfg, err)})}
}

func TestAPeriodsProofCoversEachTenantsOwnMonth(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	s.call(t, "POST /v1/periods/2015-04/close", "")
	// It is June in UTC, and still May in New York.
	from := time.Date(2015, 6, 1, 1, 0, 0, 0, time.UTC)
	s.call(t, "PUT /v1/streams/lost", fmt.Sprintf(`{"stream":"lost","kind":"import","node":"gw-9","from_us":%d,"to_us":%d}`, from.UnixMicro(), from.Add(time.Hour).UnixMicro()))

	withToken(t, s.Address.Admin, s.Token).get(200, "period?period=2015-05", `Proof <span class="tag bad">incomplete`, "gw-9")
	for _, c := range []struct {
		query    string
		complete bool
		to       string
	}{
		{"period=2015-05", false, "2015-06-01 04:00:00"},
		{"period=2015-04", true, "2015-05-01 04:00:00"}, // closed
		{"from=2015-05-01&to=2015-06-01", true, "2015-06-01 00:00:00"},
	} {
		proof := decoded[proof.Proof](s.call(t, "GET /v1/verify?wait_ms=0&"+c.query, ""))
		if to := time.UnixMicro(proof.ToUS).UTC().Format(time.DateTime); proof.Complete != c.complete || to != c.to {
			t.Errorf("%s: complete is %v up to %s, want %v up to %s", c.query, proof.Complete, to, c.complete, c.to)
		}
	}
}

func TestOnlyAMonthThatHasEndedIsCalledComplete(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	finance := withToken(t, s.Address.Admin, s.Token)
	finance.get(200, "period?period=2015-05", `Proof <span class="tag good">complete<`)
	finance.get(200, "period?period="+time.Now().UTC().Format("2006-01"), `Proof <span class="tag">complete so far<`)
}

// closeForm returns the form of May's page, filled in.
func closeForm(finance visitor, total string) url.Values {
	page := finance.get(200, "period?period=2015-05", total).body
	preview := regexp.MustCompile(`name="preview" value="(\w+)"`).FindStringSubmatch(page)[1]
	return url.Values{"csrf": {finance.csrf()}, "period": {"2015-05"}, "sure": {"on"}, "preview": {preview}}
}

func TestThePortalClosesOnlyAtTheAmountsThatItShowed(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	finance := withToken(t, s.Address.Admin, s.token(t, `{"role":"finance"}`))
	stale := closeForm(finance, "4,905.50")
	plan := fetch(http.DefaultClient, http.MethodGet, s.Address.Admin+"/v1/plans/team", "", "Authorization: Bearer "+s.Token)
	s.call(t, "PUT /v1/plans/team", `{"price":{"currency":"USD","base":"49005.50"}}`, "If-Match: "+plan.header.Get("ETag"))
	finance.post(200, "close", stale, "Your close issued nothing", "49,005.50", "Not issued")
	stale.Del("preview")
	finance.post(200, "close", stale, "Your close issued nothing", "Not issued")
	if got := fetch(http.DefaultClient, http.MethodPost, s.Address.Admin+"/v1/periods/2015-05/close?preview=", "", "Authorization: Bearer "+s.Token); got.status != 422 {
		t.Errorf("an empty preview got %d: %s", got.status, got.body)
	}

	fresh := closeForm(finance, "49,005.50")
	for range 2 {
		finance.post(200, "close", fresh, "The period is closed", "INV-000001", "49,005.50")
	}
}

func TestAPeriodIsItsTenantsOwnWhereverItIsNamed(t *testing.T) {
	t.Parallel()
	s := booksIn(t, t.TempDir())
	s.call(t, "PUT /v1/tenants/signed", `{"plan":"team","starts":"2015-05-10","billing_day":15}`, "If-None-Match: *")
	s.call(t, "PUT /v1/tenants/signed/applications/web", `{}`, "If-None-Match: *")
	s.call(t, "PUT /v1/tenants/signed/applications/web/credentials/office", `{"cidr":"198.18.7.0/24"}`, "If-None-Match: *")
	// One call a day, from 12 May to 20 June.
	s.importLog(t, logLines(40, "198.18.7.1", "/", 200, time.Date(2015, 5, 12, 12, 0, 0, 0, time.UTC), 24*time.Hour))
	for period, calls := range map[string]uint64{"2015-05": 3, "2015-05-15": 31, "2015-06": 6} {
		s.call(t, "POST /v1/periods/"+period+"/close", "")
		if rows := decoded[api.UsagePage](s.call(t, "GET /v1/usage?tenant=signed&period="+period, "")).Rows; len(rows) != 1 || rows[0].Allow != calls {
			t.Errorf("the usage of %s is %+v, want %d calls", period, rows, calls)
		}
		for _, tenant := range []string{"", "&tenant=signed"} {
			r := decoded[reconcile.Report](s.call(t, "GET /v1/reconcile?period="+period+tenant, ""))
			if len(r.Exceptions) > 0 || !r.Billing.Closed || tenant != "" && r.Totals.Billable != calls {
				t.Errorf("the report of %s%s has %d billable records, and %+v", period, tenant, r.Totals.Billable, r.Exceptions)
			}
		}
	}
	staff := withToken(t, s.Address.Admin, s.Token)
	staff.get(200, "period?period=2015-05", "a second period", "period=2015-05-15")
	staff.get(200, "period?period=2015-05-15", "15 May 2015", "signed")
	staff.get(200, "invoices?tenant=signed", "This period is 15 ", "10 May to 14 May 2015", "817.58")
	staff.get(200, "invoice?tenant=signed&period=2015-05-15", "15 May to 14 Jun 2015")
}
