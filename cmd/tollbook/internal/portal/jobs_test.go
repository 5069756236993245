package portal_test

import (
	"fmt"
	"html"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
)

func findTheEpisode(s *site, b tab) {
	b.open(s.Address.Portal)
	b.check("sign-in", "This is not your API key")
	b.enter("token", "fabrikam")
	b.check("sign-in-refused", "That token cannot sign in here")
	b.enter("token", s.token(b.T, `{"role":"tenant","tenant":"fabrikam"}`))

	episode := fmt.Sprintf("%d requests shed: the service was overloaded and the free tier went first. Not billed.", len(s.shed))
	b.check("usage", "Requests 20", fmt.Sprint("Shed ", len(s.shed)), "GET /v1/reports", episode, "Times are in Asia/Kolkata")
	b.press("Refusals")
	b.press("Shed")
	first := decoded[books.HistoryPage](s.call(b.T, "GET /v1/history?request_id="+s.shed[0], "")).Records[0]
	at := time.UnixMicro(first.TimeUS).In(must(time.LoadLocation("Asia/Kolkata")))
	b.check("refusals", at.Format("2 Jan 2006"), at.Format("15:04"), episode)
	b.press("See the requests")
	b.check("requests", s.shed...)
	if rows := run(b, chromedp.Evaluate[int](`document.querySelectorAll("tbody tr").length`)); rows != len(s.shed) {
		b.Errorf("the episode leads to %d requests, not %d", rows, len(s.shed))
	}
	b.enter("id", " "+s.shed[0]+" ")
	b.check("request", s.shed[0], "shed The service was overloaded and the free tier went first. Not billed.", at.Format("15:04:05"), "Status 429")

	b.press("Refusals")
	b.press("Denied")
	b.check("refusals-empty", "Nothing was denied on these days")
	b.enter("id", "no-such-id")
	b.check("request-empty", "No request has this id")
	b.press("Limits")
	b.check("limits-empty", "No limit applies to this account")
	b.press("Invoices")
	b.check("invoices-empty", "There is nothing to pay", "No invoice has been issued")
	b.press("Sign out")
	b.want("You have signed out")
}

func closeAndExplain(s *site, b tab) {
	month := s.lastMonth.Format("January 2006")
	b.signIn(s.Address.Admin, s.token(b.T, `{"name":"month-end","role":"finance"}`))
	b.open(s.Address.Admin + "/portal/periods")
	b.want(month + " open 0 of 2")
	b.press(month)
	// 49.00, and 110 calls past the free ones at 0.10.
	b.check("period-open", "Proof complete", "exactly the 130 records", "Contoso Ltd contoso Not issued team ready to issue 60.00 USD")
	run(b, chromedp.Evaluate[bool](`document.querySelector("[name=sure]").checked = true`))
	b.enterDoesNothing("sure", "on")
	b.press("Close " + month)
	b.check("period", "The period is closed", "Contoso Ltd contoso INV-000002 team issued 60.00 USD")
	period := run(b, chromedp.Location())
	s.call(b.T, "POST /v1/invoices/INV-000002/credits", `{"id":"ticket-7","amount":"5.00","reason":"An hour's outage"}`)

	b.press("Stripe")
	b.check("stripe", "no Stripe key", "CN-000001 Contoso Ltd contoso 5.00 USD not queued")
	b.press(month)
	b.press("Contoso Ltd")
	b.check("invoice", "Invoice INV-000002", "120 units 11.00", "Total 60.00 USD", "An hour's outage 5.00 USD")
	b.press("API calls")
	b.check("line", "Line INV-000002.2", "GET /v1/orders 120", "shop/shop-servers 120")
	records := strings.Count(b.text(), "allowed GET /v1/orders")
	for range 2 {
		b.press("Next page")
		records += strings.Count(b.text(), "allowed GET /v1/orders")
	}
	if records != 120 || strings.Contains(b.text(), "Next page") {
		b.Errorf("three pages have %d of the line's 120 records", records)
	}

	b.open(period)
	b.press("Reconciliation report")
	b.check("report", "Reconciliation", "60.00")
	b.open(period)
	b.press("Tenants")
	b.check("tenants", "Contoso Ltd contoso team active")
}

func followACorrection(s *site, b tab) {
	// Books that began years later would refuse to close May.
	s.importLog(b.T, logLines(1, "192.0.2.65", "/v1/orders", 200, time.Date(2015, 5, 2, 10, 0, 0, 0, time.UTC), time.Minute))
	s.call(b.T, "POST /v1/periods/2015-05/close?tenant=contoso", "")
	s.importLog(b.T, logLines(30, "192.0.2.1", "/v1/orders", 200, time.Date(2015, 5, 17, 10, 0, 0, 0, time.UTC), time.Minute))
	s.call(b.T, "POST /v1/periods/2015-06/close?tenant=contoso", "")
	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.open(s.Address.Admin + "/portal/invoice?tenant=contoso&period=2015-06")
	b.check("invoice-corrected", "Total 51.00 USD")
	b.load(chromedp.Click(chromedp.CSS("tbody tr:last-child a")))
	b.check("correction", "Change in usage 30 requests", "API calls 0.00 2.00")
	b.press("API calls")
	b.want("17 May 2015, 12:29:00 allowed")

	from := time.Date(2014, 3, 10, 0, 0, 0, 0, time.UTC)
	s.call(b.T, "PUT /v1/streams/lost", fmt.Sprintf(`{"stream":"lost","kind":"import","node":"gw-9","from_us":%d,"to_us":%d}`, from.UnixMicro(), from.Add(time.Hour).UnixMicro()))
	b.open(s.Address.Admin + "/portal/period?period=2014-03")
	b.check("period-incomplete", "Proof incomplete", "silent gw-9 lost", "tollbook streams waive")
	s.call(b.T, "POST /v1/streams/lost/waive", `{"reason":"Its disk is gone"}`)

	s.call(b.T, "PUT /v1/streams/scaled-in", fmt.Sprintf(`{"stream":"scaled-in","kind":"live","node":"gw-8","from_us":%d}`, from.UnixMicro()))
	b.open(s.Address.Admin + "/portal/lost?period=2014-03")
	b.check("lost", "gw-8 scaled-in 10 Mar 2014, 00:00:00 10 Mar 2014, 00:00:07 estimated 0 Takes no estimate", "A bound assumes")
	s.call(b.T, "POST /v1/waivers", `{"reason":"Scaled in"}`)
	b.open(s.Address.Admin + "/portal/lost?period=2014-03")
	b.want("estimated 0 admin: Scaled in")
}

// elsewhere serves a page from another site than the portal's.
func elsewhere(b tab, page string) string {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { must(fmt.Fprint(w, "<!DOCTYPE html>", page)) }))
	b.Cleanup(func() {
		other.CloseClientConnections()
		other.Close()
	})
	return strings.Replace(other.URL, "127.0.0.1", "localhost", 1)
}

func followALink(s *site, b tab) {
	link := decoded[api.Link](s.call(b.T, "POST /v1/tenants/contoso/links", ""))
	b.open(elsewhere(b, `<a href="`+html.EscapeString(link.URL)+`">My usage</a>`))
	b.press("My usage")
	if at := run(b, chromedp.Location()); at != s.Address.Portal+"/portal/usage?tenant=contoso" {
		b.Fatalf("the link ends at %s", at)
	}
	b.press("7 days")
	b.want("Requests 10", "Requests by day")
	b.open(s.Address.Portal + "/portal/usage?from=" + s.period() + "-01&to=" + s.period() + "-28")
	b.check("usage-month", "Contoso Ltd", "Requests 127", "7 requests denied")
	b.press("Limits")
	b.check("limits", "1,000 units each month", "990 left", "shop / shop-key 490 left", "100 requests at a time")
	b.press("Invoices")
	b.check("invoices", "so far", "49.00 USD", "INV-000002", "60.00 USD", "CN-000001")
	b.press("See its lines")
	b.check("estimate", "Estimate", "10 units")
	b.press("API calls")
	b.want("allowed GET /v1/search")
	b.press("Invoices")
	b.press(s.lastMonth.Format("January 2006"))
	b.press("Printable invoice")
	b.check("printable", "Example Ltd", "INV-000002")
}

func showHostileNames(s *site, b tab) {
	b.open(must(s.PortalLink(b.Context(), "", time.Minute)))
	b.press("Rules")
	b.press(hostile)
	b.want(hostile + " in shadow")
	s.openRule(b, hostile)
	b.check("hostile-rule", hostile+" "+hostile+" / "+hostile+" 2 3")
	b.press("Edit")
	b.submit("Save", "priority", "1")
	b.check("hostile-versions", "Saved.", "service "+hostile+", tenant "+hostile)
	b.press("Audit")
	b.check("hostile-audit", "plan "+hostile)
	b.press("Tenants")
	b.press(hostile)
	b.check("hostile-usage", "plan "+hostile, "GET /<b>bold "+hostile)
	b.press("GET /<b>bold")
	b.check("hostile-requests", "service "+hostile, hostile+" / "+hostile)
	b.enter("id", hostile)
	b.check("hostile-request", "Request "+hostile)
	b.press("Limits")
	b.check("hostile-limits", hostile+" / "+hostile+" 47 left")
	b.press("Invoices")
	b.press(s.lastMonth.Format("January 2006"))
	b.check("hostile-invoice", "Plan "+hostile)
	b.press(hostile)
	b.check("hostile-line", hostile+" Line INV-000001.1")
	b.open(s.Address.Admin + "/portal/rule?id=" + url.QueryEscape(hostile+"<b>"))
	b.check("hostile-error", "Not found", "<script>alert(1)</script>")
}

func forgeAForm(s *site, b tab) {
	b.open(must(s.PortalLink(b.Context(), "", time.Minute)))
	// Even with the session's own form token, which another site could not read.
	csrf := run(b, chromedp.Evaluate[string](`document.querySelector("[name=csrf]").value`))
	b.open(elsewhere(b, `<form method="post" action="`+s.Address.Admin+`/portal/sign-out"><input name="csrf" value="`+csrf+`"><button>Go</button></form>`))
	b.press("Go")
	b.want("That form came from another site")
	b.open(s.Address.Admin)
	b.want("Live nodes")
}
