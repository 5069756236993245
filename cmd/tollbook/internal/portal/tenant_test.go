package portal_test

import (
	"encoding/csv"
	"fmt"
	"math/big"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

// makerConfig has the tenant maker, on a plan that is given.
func makerConfig(plan string) string {
	return strings.NewReplacer("PLAN", plan, "KEY", digest("maker")).Replace(`
plans:
  maker-open: {price: &price {currency: USD, base: "20", charges: [{name: Builds, api: POST /v1/builds, unit: "0.01"}, {name: Lookups, meter: requests, api: GET /v1/parts, unit: "0.25"}]}}
  maker:
    own_keys: 2
    limits: {credential: {name: per-key, rate: 40, per: 24h}, tenant: {name: monthly, ceiling: 900, per: month}}
    price: *price
tenants: {maker: {plan: PLAN, name: Maker & Co, applications: {web: {credentials: {web-1: {key_sha256: KEY}, office: {cidr: 198.18.9.0/24}}}}}}
services: {workshop: {routes: [{api: POST /v1/builds, cost: 3}, {api: GET /v1/parts, dimensions: {shelf: {header: X-Shelf}}}]}}
rules:
  maker-parts: {scope: {service: workshop, api: GET /v1/parts, tenant: "*"}, limit: {ceiling: 6, per: month}}
  maker-key: {scope: {service: workshop, tenant: maker, application: web, credential: web-1}, limit: {ceiling: 6, per: month}}
  maker-all: {scope: {service: workshop}, limit: {ceiling: 5000, per: month}}`)
}

// columnSum adds up a column of a CSV file, and counts its rows.
func columnSum(file, column string) (sum string, count int) {
	rows, total := must(csv.NewReader(strings.NewReader(file)).ReadAll()), new(big.Rat)
	for _, row := range rows[1:] {
		n, _ := new(big.Rat).SetString(row[slices.Index(rows[0], column)])
		total.Add(total, n)
	}
	return total.FloatString(2), len(rows) - 1
}

var _ = job("a tenant checks its limits, its bill and its keys", func(s *site, b tab) {
	s.upstream.HandleFunc("/v1/parts", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Shelf", "=top") })
	s.call(b.T, "POST /v1/apply?name=maker", makerConfig("maker-open"))
	now := time.Now().UTC()
	month := time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, time.UTC)
	// More than a page of the download, and than the next plan's ceiling. No gateway has counted them.
	s.importLog(b.T, strings.Repeat(strings.Replace(logLines(1, "198.18.9.1", "/v1/builds", 200, month, 0), "GET", "POST", 1), 10_001))
	s.call(b.T, "POST /v1/apply?name=maker", makerConfig("maker"))
	for _, rule := range []string{"maker-parts", "maker-key", "maker-all"} {
		s.call(b.T, "POST /v1/rules/"+rule+"/promote", "", "If-Match: *")
	}
	testengines.Eventually(b, "the gateway has the rules", func() bool {
		return decoded[api.State](s.call(b.T, "GET /v1/rules/maker-all", "")).Propagation == api.Complete
	})
	s.traffic("maker", "/v1/parts", 3)
	header := s.send("maker", "/v1/parts").header.Get("RateLimit")
	s.settle(b.T)

	b.open(decoded[api.Link](s.call(b.T, "POST /v1/tenants/maker/links", "")).URL)
	seeTheLimitsOfTheHeader(s, b, header)
	addUpTheBill(s, b, month.Format("2006-01"))
	changeOwnKeys(s, b)
	for _, rule := range []string{"maker-parts", "maker-key", "maker-all"} { // they reach every tenant
		s.call(b.T, "DELETE /v1/rules/"+rule, "", "If-Match: *")
	}
})

func seeTheLimitsOfTheHeader(s *site, b tab, header string) {
	left := map[string]string{}
	for _, member := range regexp.MustCompile(`"([\w-]+)";r=(\d+)`).FindAllStringSubmatch(header, -1) {
		left[member[1]] = member[2]
	}
	if fmt.Sprint(left) != "map[maker-all:4996 maker-key:2 maker-parts:2 monthly:896 per-key:36]" {
		b.Fatalf("the header is %s", header)
	}
	rows := must(csv.NewReader(strings.NewReader(s.command(b.T, "tenants", "limits", "maker", "--format", "csv"))).ReadAll())
	for name, remaining := range left {
		if !slices.ContainsFunc(rows, func(row []string) bool { return row[1] == name && row[6] == remaining }) {
			b.Errorf("the command does not give %s the header's %s: %q", name, remaining, rows)
		}
	}
	b.press("Limits")
	b.check("tenant-limits", "896 left", "web / web-1 36 left", "6 units each month", "2 left", "Shared with other accounts")
	b.wantNo("4,996")
	s.command(b.T, "enforce", "off", "--reason", "test")
	b.press("Limits")
	s.command(b.T, "enforce", "on", "--reason", "test")
	b.want("Limits are not being enforced")
}

func addUpTheBill(s *site, b tab, period string) {
	b.press("Spend")
	b.check("tenant-spend", "So far 321.03", "Usage 301.03", "Total, with usage 321.03")
	b.press("By key")
	b.want("web/office 300.03", "web/web-1 1.00")
	b.press("By shelf")
	b.want("No shelf 300.03", "=top 1.00")
	file := b.download("Download CSV").body
	if sum, _ := columnSum(file, "amount"); sum != "321.03" || !strings.Contains(file, "'=top") ||
		file != s.command(b.T, "tenants", "spend", "maker", "--period", period, "--by", "dimension.shelf", "--format", "csv") {
		b.Errorf("the spend is not the command's, or does not come to 321.03:\n%s", file)
	}

	b.press("See the estimate")
	b.press("Builds")
	b.check("tenant-line", "Quantity 30,003", "POST /v1/builds 30,003")
	builds := b.download("Download CSV")
	if sum, rows := columnSum(builds.body, "quantity"); sum != "30003.00" || rows != 10_001 {
		b.Errorf("%d rows come to %s", rows, sum)
	}
	id := regexp.MustCompile(`maker-(.+)\.csv`).FindStringSubmatch(builds.header.Get("Content-Disposition"))[1]
	if s.command(b.T, "bill", "explain", id, "--tenant", "maker", "--all", "--format", "csv") != builds.body {
		b.Error("the command's file is not the page's")
	}
	b.press("Spend")
	b.press("See the estimate")
	b.press("Lookups")
	b.press("web/web-1")
	b.check("tenant-line-narrowed", "Only web/web-1 · 4 requests")
	if sum, rows := columnSum(b.download("Download CSV").body, "quantity"); sum != "4.00" || rows != 4 {
		b.Errorf("%d rows come to %s", rows, sum)
	}
}

func changeOwnKeys(s *site, b tab) {
	b.press("Keys")
	b.check("tenant-keys-shown", "web-1", "can show keys, and cannot change them")
	b.wantNo("office", "Make the key")
	post := func(token, route string) int {
		return fetch(http.DefaultClient, http.MethodPost, s.Address.Admin+"/v1/tenants/"+route, "", "Authorization: Bearer "+token).status
	}
	token := s.token(b.T, `{"name":"makers-own","role":"tenant","tenant":"maker"}`)
	if got := [...]int{
		post(s.token(b.T, `{"role":"finance"}`), "maker/links?keys=true"), post(s.token(b.T, `{"role":"tenant","tenant":"fabrikam"}`), "fabrikam/applications/mobile/keys"),
		post(token, "maker/applications/web/credentials/office/revoke"), post(token, "maker/applications/web/credentials/office/rotate"), post(token, "maker/applications/other/keys"),
	}; got != [...]int{403, 403, 404, 404, 422} {
		b.Errorf("what must be refused got %v", got)
	}

	b.open(strings.TrimSpace(s.command(b.T, "portal", "link", "--tenant", "maker", "--keys")))
	b.press("Keys")
	newKey := func() string { return regexp.MustCompile(`tbk_[A-Z2-7]{26}`).FindString(b.text()) }
	b.submitTwice("Make the key", "name", "ci")
	b.check("tenant-keys", "2 working keys, of the 2", "web-1~~ci web Shared with web-1")
	made := newKey()
	b.submit("Make the key", "name", "third")
	b.want("the plan allows 2")
	b.submit("Rotate the key", "credential", "web/web-1", "name", "next", "overlap", "0s")
	rotated := newKey()
	for i, key := range []string{made, rotated} {
		var got answer
		testengines.Eventually(b, "the new key works", func() bool {
			got = s.send(key, "/v1/parts")
			return got.status != http.StatusUnauthorized
		})
		if header := got.header.Get("RateLimit"); !strings.Contains(header, fmt.Sprintf(`"per-key";r=%d;`, 35-i)) {
			b.Errorf("a new key has limits of its own: %s", header)
		}
	}
	b.press("Limits")
	b.want("Nothing is left of: 6 units each month", "6 units each month, for web / web-1", "web / web-1 34 left")

	s.call(b.T, "POST /v1/apply?name=maker", makerConfig("maker"))
	s.command(b.T, "keys", "revoke", "maker/web/web-1~~next", "--token", token)
	b.press("Keys")
	b.press("Revoke")
	b.check("tenant-keys-revoke", "Revoke the key web-1?")
	b.press("Revoke the key")
	b.want("The key is revoked", "1 working key")
	testengines.Eventually(b, "the revoked key is refused", func() bool { return s.send(rotated, "/v1/parts").status == http.StatusUnauthorized })
	if listed := s.command(b.T, "keys", "list", "--tenant", "maker", "--token", token); !strings.Contains(listed, "web-1~~ci") || strings.Contains(listed, "office") {
		b.Errorf("the tenant's keys are:\n%s", listed)
	}
	if audit := s.call(b.T, "GET /v1/audit?kind=credential", ""); !strings.Contains(audit, `"tenant via makers-own"`) || !strings.Contains(audit, `"tenant via admin"`) {
		b.Errorf("the audit trail lacks the tenant's changes: %s", audit)
	}

	if said := s.command(b.T, "keys", "revoke", "maker/web/web-1"); !strings.Contains(said, "now revoked too: maker/web/web-1~~ci") {
		b.Errorf("the seller's revocation says: %s", said)
	}
	testengines.Eventually(b, "the key that was made from it is refused", func() bool { return s.send(made, "/v1/parts").status == http.StatusUnauthorized })
	b.press("Keys")
	b.submit("Make the key", "name", "back")
	b.want("has ended its last key")
}
