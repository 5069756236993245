package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/testengines"
)

// invoiceList is the JSON of `bill`, read without the types that wrote it.
type invoiceList struct {
	Invoices []struct {
		Number, Tenant, Period, Total, Digest string
		Lines                                 []struct{ Kind, Amount, Corrects string }
	}
}

func (l invoiceList) totals() map[string]string {
	totals := map[string]string{}
	for _, inv := range l.Invoices {
		totals[inv.Tenant] = inv.Total
	}
	return totals
}

func writeFile(t testing.TB, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

const realLogConfig = `
anonymous: {plan: web}
plans:
  web:
    price:
      currency: USD
      minimum: "0.60"
      charges:
        - {name: Requests, meter: requests, model: graduated, tiers: [{up_to: 5, unit: "0"}, {up_to: 50, unit: "0.015"}, {unit: "0.007"}]}
        - {name: Slides, api: /presentations/, unit: "0.125", included: 2}
        - {name: Egress, meter: bytes, model: package, size: 1000000, amount: "0.09"}
  flat: {price: {currency: USD, base: "62", charges: [{name: Requests, meter: requests, unit: "0.01"}]}}
tenants:
  office:
    plan: [{plan: web}, {plan: flat, from: 2015-05-19}]
    timezone: Asia/Kathmandu
    applications: {web: {credentials: {lan: {cidr: 198.18.1.0/24}}}}
  idle: {plan: flat, starts: 2015-01-01}
services:
  site: {routes: [{api: /presentations/}, {api: /}]}
`

// centsFromLog prices May 2015 under realLogConfig, with integers and none of tollbook's code.
func centsFromLog(t *testing.T, log string) map[string]int {
	type usage struct{ requests, slides, bytes int }
	web, flatRequests := map[string]usage{}, 0
	planChange := time.Date(2015, 5, 18, 18, 15, 0, 0, time.UTC) // midnight in Kathmandu
	lines := regexp.MustCompile(`(?m)^(\S+) \S+ \S+ \[(.+?)\] "\S+ (\S+) .*?" (\d{3}) (\S+)`).FindAllStringSubmatch(log, -1)
	if len(lines) != strings.Count(log, "\n") {
		t.Fatalf("only %d lines were read", len(lines))
	}
	for _, m := range lines {
		when, err := time.Parse("02/Jan/2006:15:04:05 -0700", m[2])
		check(t, err)
		tenant := "ip:" + m[1]
		if strings.HasPrefix(m[1], "198.18.1.") {
			tenant = "office"
		}
		u := web[tenant]
		switch size, _ := strconv.Atoi(m[5]); { // "-" is 0
		case m[4] >= "500", m[4] == "401", m[4] == "403":
		case tenant == "office" && !when.Before(planChange):
			flatRequests++
		case strings.HasPrefix(m[3]+"/", "/presentations/"): // the route takes the path with no slash too
			u = usage{u.requests + 1, u.slides + 1, u.bytes + size}
		default:
			u = usage{u.requests + 1, u.slides, u.bytes + size}
		}
		web[tenant] = u
	}
	cents := map[string]int{"idle": 6200}
	for tenant, u := range web {
		free, cheaperAfter, included, minimum := 5, 50, 2, 60
		if tenant == "office" { // 18 days of 31, and then 13
			free, cheaperAfter, included, minimum = 3, 29, 1, 35
			cents[tenant] = 2600 + flatRequests
		}
		requestMills := 15*max(0, min(u.requests, cheaperAfter)-free) + 7*max(0, u.requests-cheaperAfter)
		cents[tenant] += max(minimum, (requestMills+5)/10+(125*max(0, u.slides-included)+5)/10+9*((u.bytes+999_999)/1_000_000))
	}
	return cents
}

func dollars(cents int) string { return fmt.Sprintf("%d.%02d", cents/100, cents%100) }

func TestInvoicesOfTheRealLogEqualACalculationFromIt(t *testing.T) {
	inParallel(t)
	const path = "../../../../shared/logs/web-2015.log"
	log, err := os.ReadFile(path)
	if err != nil {
		t.Skipf("web-2015.log is absent: %v", err)
	}
	dir := t.TempDir()
	runJSON[struct{}](t, "import", path, "--config", writeFile(t, "tollbook.yaml", realLogConfig), "--data", dir)
	may, want := runJSON[invoiceList](t, "bill", "close", "--period", "2015-05", "--data", dir), centsFromLog(t, string(log))
	if len(may.Invoices) != len(want) || len(want) < 1000 {
		t.Fatalf("there are %d invoices, want %d", len(may.Invoices), len(want))
	}
	for tenant, total := range may.totals() {
		if total != dollars(want[tenant]) {
			t.Errorf("%s is invoiced %s, want %s", tenant, total, dollars(want[tenant]))
		}
	}
	runJSON[struct{}](t, "reconcile", "--period", "2015-05", "--data", dir)

	const caller = "ip:198.18.0.1"
	late := strings.Repeat(`198.18.0.1 - - [25/May/2015:10:00:00 +0000] "GET /presentations/a.png HTTP/1.1" 200 400000`+"\n", 40)
	runJSON[struct{}](t, "import", writeFile(t, "late.log", late), "--data", dir)
	correction := dollars(centsFromLog(t, string(log)+late)[caller] - want[caller])
	june := runJSON[invoiceList](t, "bill", "close", "--period", "2015-06", "--data", dir)
	var corrections []string
	for _, inv := range june.Invoices {
		for _, l := range inv.Lines {
			if l.Kind == "correction" {
				corrections = append(corrections, inv.Tenant, l.Amount, l.Corrects)
			}
		}
	}
	if got := strings.Join(corrections, " "); got != caller+" "+correction+" 2015-05" ||
		!maps.Equal(june.totals(), map[string]string{"idle": "62.00", "office": "62.00", caller: correction}) {
		t.Errorf("June has the corrections %q and the totals %v; want one of %s", got, june.totals(), correction)
	}
	if after := runJSON[invoiceList](t, "bill", "list", "--period", "2015-05", "--data", dir); fmt.Sprint(after) != fmt.Sprint(may) {
		t.Error("May's invoices have changed")
	}
	runJSON[struct{}](t, "reconcile", "--period", "2015-05", "--data", dir)
}

func TestAServerDropsRecordsOnceTheirRetentionHasPassed(t *testing.T) {
	inParallel(t)
	const config = `{anonymous: {plan: p}, plans: {p: {price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}}, retention: {records_after_close: 1ms}}`
	log := `192.0.2.1 - - [10/May/2015:09:00:00 +0000] "GET / HTTP/1.1" 200 10
192.0.2.1 - - [10/Jun/2015:09:00:00 +0000] "GET / HTTP/1.1" 200 10
`
	dir := t.TempDir()
	runJSON[struct{}](t, "import", writeFile(t, "access.log", log), "--config", writeFile(t, "tollbook.yaml", config), "--data", dir)
	runJSON[struct{}](t, "bill", "close", "--period", "2015-05", "--data", dir)
	time.Sleep(time.Second) // SQLite's clock counts whole seconds, and retention looks once an hour
	server := newServer(t, "--data", dir, "--listen", testengines.FreeAddr(t), "--upstream", upstream(t)).start()
	testengines.Eventually(t, "retention has run", func() bool { return strings.Contains(server.output(), "retention dropped raw records") })

	history := runJSON[struct{ Records []struct{ Seq int } }](t, "history", "--data", dir)
	proof := runJSON[struct{ Records int }](t, "verify", "--period", "2015-05", "--data", dir)
	line := runJSON[struct{ Quantity int }](t, "bill", "explain", "INV-000001.1", "--data", dir)
	if fmt.Sprint(history, proof, line) != "{[{2}]} {1} {1}" {
		t.Errorf("the history, May's proof and its line are %+v, %+v and %+v", history, proof, line)
	}
	runJSON[struct{}](t, "reconcile", "--period", "2015-05", "--data", dir)
}
