package portal_test

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xuri/excelize/v2"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/reconcile"
)

// Only this job's tenants pay in francs. Tenant n owes n of them for March 2016, and has no record.
var _ = job("finance closes a month in two steps, finds an invoice and ties out the workbook", func(s *site, b tab) {
	const tenants, total = 120, 120 * 121 / 2
	config := "plans: {alpine: {price: {currency: CHF, base: 1}}}\ntenants:\n"
	for n := 1; n <= tenants; n++ {
		zone := map[bool]string{false: "UTC", true: "America/New_York"}[n == 7]
		config += fmt.Sprintf("  zh-%d: {plan: alpine, name: Zürich Café %d, external_id: cus_ZH%d, timezone: %s, starts: 2016-03-01, ends: 2016-04-01, contract: {base: %d}}\n", n, n, n, zone, n)
	}
	s.call(b.T, "POST /v1/apply?name=alpine", config)
	from := time.Date(2016, 4, 1, 1, 0, 0, 0, time.UTC) // still March in New York
	s.call(b.T, "PUT /v1/streams/alpine", fmt.Sprintf(`{"stream":"alpine","kind":"import","node":"gw-alps","from_us":%d,"to_us":%d}`, from.UnixMicro(), from.Add(time.Hour).UnixMicro()))
	portal, march := s.Address.Admin+"/portal/", s.Address.Admin+"/portal/period?period=2016-03"

	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.open(portal + "periods")
	b.check("periods", "March 2016 open", "7,260.00 CHF", "Zürich Café 7 (zh-7)", "Records from gw-alps are missing")
	b.open(march)
	b.check("period-held-up", "leaves the others open")
	b.submitTwice("Close March 2016", "sure", "on")
	b.open(portal + "periods")
	b.want("March 2016 partly closed", "7,253.00 CHF")
	b.open(march)
	b.press("List their invoices")
	b.check("period-partly-closed", "Zürich Café 7 zh-7 Not issued alpine records missing 7.00 CHF")
	b.wantNo("Close March 2016", "zh-8")
	s.call(b.T, "POST /v1/streams/alpine/waive", `{"reason":"Its disk is gone"}`)
	b.open(march)
	b.submit("Close March 2016", "sure", "on")
	b.want("The period is closed")

	b.submit("Filter", "plan", "alpine")
	b.press("Total")
	b.press("Next page")
	if amounts := regexp.MustCompile(`issued (\d+)\.00 CHF`).FindAllStringSubmatch(b.text(), -1); len(amounts) != 50 || amounts[0][1] != "70" || amounts[49][1] != "21" {
		b.Errorf("the second page by total has %v", amounts)
	}

	b.press("Overview")
	b.submit("Search", "q", " CAFE 120  zurich ")
	b.check("search", "Zürich Café 120 zh-120 cus_ZH120 alpine", "March 2016 120.00 CHF")
	number := decoded[overview.Found](s.command(b.T, "search", "CUS_zh120", "--format", "json")).Documents[0].Number
	s.call(b.T, "POST /v1/invoices/"+number+"/credits", `{"id":"alpine","amount":"20.00","reason":"A late delivery"}`)
	b.submit("Search", "q", strings.ToLower(strings.ReplaceAll(number, "-", " ")))
	b.press(number)
	b.want("Invoice " + number)

	report := decoded[reconcile.Report](s.command(b.T, "reconcile", "--period", "2016-03", "--format", "json"))
	francs := report.Money[slices.IndexFunc(report.Money, func(m reconcile.Money) bool { return m.Currency == "CHF" })]
	b.open(march + "&sort=-credits&plan=alpine")
	b.check("period-closed", "Net, CHF "+human.Money(francs.Net), "7,260.00 invoiced, less 20.00 of credits", number+" alpine issued 120.00 CHF 20.00 100.00 CHF")
	rows := must(must(excelize.OpenReader(strings.NewReader(b.download("Workbook").body))).GetRows("Tenants", excelize.Options{RawCellValue: true}))
	var net float64
	for _, row := range rows[3:] {
		if row[1] == "CHF" {
			net += must(strconv.ParseFloat(row[slices.Index(rows[2], "Net")], 64))
		}
	}
	if net != total-20 || francs.Net != fmt.Sprintf("%.2f", net) {
		b.Errorf("the workbook's rows sum to %v, and the report says %s", net, francs.Net)
	}
	if saved := b.download("Save the report"); strings.Count(saved.body, "<td>zh-") < tenants || !strings.Contains(saved.header.Get("Content-Disposition"), "reconciliation-2016-03.html") {
		b.Errorf("the saved report has %d rows, as %s", strings.Count(saved.body, "<td>zh-"), saved.header.Get("Content-Disposition"))
	}
})

var _ = job("finance sees revenue, and who needs attention", func(s *site, b tab) {
	s.call(b.T, "POST /v1/apply?name=nordic", `
plans:
  fjord: {limits: {tenant: {name: monthly, ceiling: 10, per: month}}, price: {currency: NOK, charges: [{name: Calls, unit: "100"}]}}
  fjell: {price: {currency: NOK, charges: [{name: Calls, unit: "50"}]}}
  kontant: {prepaid: true, price: {currency: NOK, charges: [{name: Calls, unit: "1"}]}}
tenants:
  bergen: {plan: fjord, name: Bergen AS, applications: {web: {credentials: {main: {key_sha256: `+digest("bergen")+`}}}}}
  bodo: {plan: fjord, applications: {web: {credentials: {main: {key_sha256: `+digest("bodo")+`}}}}}
  oslo: {plan: fjell, name: Oslo AS, applications: {web: {credentials: {main: {key_sha256: `+digest("oslo")+`}}}}}
  tromso: {plan: kontant, name: Tromsø AS}`)
	testengines.Eventually(b.T, "the gateway knows the keys", func() bool { return s.send("oslo", "/v1/orders").status == http.StatusOK })
	s.traffic("bodo", "/v1/orders", 6)
	s.traffic("bergen", "/v1/orders", 8)
	left := s.send("bergen", "/v1/orders").header.Get("X-RateLimit-Remaining")
	s.settle(b.T)

	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.want("Overview")
	b.open(s.Address.Admin + "/portal/overview?all=true")
	month := time.Now().UTC().Format("January 2006")
	b.check("overview", "Revenue, NOK", month+" estimate 1,550.00 1,500.00 50.00", "Bergen AS bergen fjord 900.00 bodo fjord 600.00 Oslo AS oslo fjell 50.00",
		"Bergen AS bergen 90% used "+left+" left", "Tromsø AS tromso empty")
	b.wantNo("bodo 60%")
	for command, want := range map[string]string{"bill revenue": ",fjord,NOK,1500.00,true", "tenants attention": "bergen,Bergen AS,near_limit,monthly,0.9," + left + ","} {
		if got := s.command(b.T, append(strings.Fields(command), "--format", "csv")...); !strings.Contains(got, want) {
			b.Errorf("%s printed:\n%s", command, got)
		}
	}
})
