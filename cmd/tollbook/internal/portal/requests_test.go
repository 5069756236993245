package portal_test

import (
	"context"
	"encoding/csv"
	"net/http"
	"strings"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/testengines"
)

func (b tab) rows() int {
	b.Helper()
	return run(b, chromedp.Evaluate[int](`document.querySelectorAll("tbody tr").length`))
}

var _ = job("a tenant looks into its refusals and requests", func(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=requests", `
plans: {curious: {}, unfunded: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}}
services: {lookups: {routes: [{api: GET /slow}]}}
tenants:
  curious: {plan: curious, applications: {web: {credentials: {web-1: {key_sha256: `+digest("curious")+`}, office: {cidr: 198.51.100.0/28}}}}}
  unfunded: {plan: unfunded, applications: {web: {credentials: {web-1: {key_sha256: `+digest("unfunded")+`}}}}}`)
	testengines.Eventually(b, "the gateway knows the tenants", func() bool { return s.send("unfunded", "/v1/orders").status == http.StatusPaymentRequired })
	waiting, hangUp := context.WithCancel(b.Context())
	s.upstream.HandleFunc("/slow", func(_ http.ResponseWriter, r *http.Request) {
		hangUp()
		<-r.Context().Done()
	})
	request := must(http.NewRequestWithContext(waiting, http.MethodGet, s.Address.Gateway+"/slow", nil))
	request.Header.Set("X-Api-Key", "curious")
	if response, err := http.DefaultClient.Do(request); err == nil {
		b.Fatalf("the request was answered with %s, and closed with %v", response.Status, response.Body.Close())
	}
	day := time.Date(2012, 6, 4, 0, 0, 0, 0, time.UTC)
	s.importLog(b.T, logLines(3, "198.51.100.1", "/v1/orders", 429, day.Add(9*time.Hour), time.Minute)+logLines(2, "198.51.100.1", "/v1/search", 429, day.Add(9*time.Hour), time.Minute)+
		logLines(4, "198.51.100.1", "/v1/orders", 429, day.Add(6*time.Hour), time.Minute))
	var left books.HistoryPage
	testengines.Eventually(b, "the hang-up is recorded", func() bool {
		left = decoded[books.HistoryPage](s.call(b.T, "GET /v1/history?tenant=curious&service=lookups", ""))
		return len(left.Records) > 0
	})

	b.open(must(s.PortalLink(b.Context(), "curious", time.Minute)))
	run(b, chromedp.EmulateViewport(360, 640))
	run(b, chromedp.Evaluate[chromedp.Void](`document.querySelector("button.menu").focus()`))
	run(b, chromedp.KeyEvent(kb.Enter))
	b.picture("menu-360")
	b.press("Requests")
	b.want("allowed hung up")
	b.submit("Find", "id", left.Records[0].RequestID)
	b.check("request-hung-up", "The client hung up before it had an answer. It was recorded as billable")
	b.wantNo("It was served")

	b.press("Refusals")
	b.submit("Show", "from", "2012-06-05", "to", "2012-06-01")
	if b.check("filter-refused", "The first day is after the last"); b.value("from") != "2012-06-05" {
		b.Errorf("the refused filter has the date %q", b.value("from"))
	}
	b.submit("Show", "from", "2012-06-01", "to", "2012-06-05")
	b.press("See the requests")
	b.submit("Filter", "api", " GET /v1/orders ")
	if b.check("requests-filtered", "09:00:00 to 09:02:00"); b.rows() != 3 {
		b.Errorf("the episode has 3 requests of that route, and the page %d", b.rows())
	}
	b.submit("Find", "id", left.Records[0].RequestID)
	b.want("No request has this id", "The search covered 4 Jun 2012")

	s.importLog(b.T, logLines(api.MaxHistory+1, "198.51.100.1", "/v1/orders", 200, day.Add(12*time.Hour), time.Second))
	b.open(s.Address.Portal + "/portal/requests?from=2012-06-04&to=2012-06-04&verdict=allow")
	if file := must(csv.NewReader(strings.NewReader(b.download("Download CSV").body)).ReadAll()); len(file) != 1+api.MaxHistory+1 || file[1][0] == file[len(file)-1][0] {
		b.Errorf("the download of %d requests has %d rows", api.MaxHistory+1, len(file))
	}

	// Another tab signs in to another account.
	b.press("Requests")
	mine := run(b, chromedp.Evaluate[string](`[...document.links].find(e => e.textContent.startsWith("Download")).href`))
	if file := fetch(http.DefaultClient, http.MethodGet, mine, "", b.cookies()); !strings.Contains(file.header.Get("Content-Disposition"), "curious-requests-") {
		b.Errorf("the download has the headers %v", file.header)
	}
	b.open(must(s.PortalLink(b.Context(), "unfunded", time.Minute)))
	b.press("Refusals")
	b.press(run(b, chromedp.Evaluate[string](`document.querySelector(".episodes a").textContent`)))
	b.want("denied GET /v1/orders")
	b.open(mine)
	b.check("other-account", "That link belongs to another account")
})
