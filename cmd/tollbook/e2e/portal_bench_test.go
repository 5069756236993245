package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/books"
)

// overloads gives t0 a tenth of the month, and every record an id. For 7 minutes
// in each 6 hours half of all requests are shed, and at all times one in 50 is denied.
const overloads = `REPLACE (
	if(cityHash64(time_us, 4) % 10 = 0, 't0', tenant) AS tenant,
	multiIf(intDiv(time_us, 60000000) % 360 BETWEEN 11 AND 17 AND cityHash64(time_us, 5) % 2 = 0, 'shed', cityHash64(time_us, 6) % 50 = 0, 'deny', 'allow') AS verdict,
	transform(verdict, ['shed', 'deny'], ['overload', 'credential'], '') AS scope,
	transform(verdict, ['shed', 'deny'], ['capacity', 'credential'], '') AS policy,
	if(verdict = 'allow', status, 429) AS status,
	concat(lower(hex(cityHash64(stream))), '-', lower(hex(seq))) AS request_id)`

// BenchmarkPortal times a tenant's pages over a whole month, one at a time, from
// the request to the last byte. It takes the flags of [BenchmarkClose].
func BenchmarkPortal(b *testing.B) {
	dir := *closeBooks
	if dir == "" {
		dir = b.TempDir()
	}
	dir = filepath.Join(dir, fmt.Sprintf("portal-%d-%d", *closeTenants, *closeRecords))
	if _, err := os.Stat(dir + ".whole"); err != nil {
		generateMonth(b, dir, overloads)
		check(b, os.WriteFile(dir+".whole", nil, 0o600))
	}
	server := newServer(b, "--data", dir, "--roles", "consumer,control").start()
	defer server.stop()
	const may = "?from=2015-05-01&to=2015-05-31"
	for _, tenant := range [][2]string{{"busiest", "t0"}, {"ordinary", "t1"}} {
		jar, err := cookiejar.New(nil)
		check(b, err)
		browser := &http.Client{Jar: jar}
		load := func(b *testing.B, url, phrase string) time.Duration {
			began := time.Now()
			response, err := browser.Get(url)
			check(b, err)
			defer func() { _ = response.Body.Close() }()
			page, err := io.ReadAll(response.Body)
			if check(b, err); response.StatusCode != http.StatusOK || !strings.Contains(string(page), phrase) {
				b.Fatalf("%s does not say %q:\n%s", url, phrase, page)
			}
			return time.Since(began)
		}
		load(b, runJSON[api.Link](b, "portal", "link", "--tenant", tenant[1], "--server", server.admin).URL, "Sign out")
		idBefore := func(day string) string {
			return runJSON[books.HistoryPage](b, "history", "--tenant", tenant[1], "--to", day, "--limit", "1", "--server", server.admin).Records[0].RequestID
		}
		for _, page := range []struct{ name, path, phrase string }{
			{"usage", "usage" + may, "By route"},
			{"sheds", "refusals" + may + "&verdict=shed", "requests shed"},
			{"refusals", "refusals" + may, "Next page"},
			{"requests", "requests" + may, "Next page"},
			{"shed-requests", "requests" + may + "&verdict=shed", "Next page"},
			{"recent-id", "request" + may + "&id=" + idBefore("2015-05-31"), "Credential"},
			{"old-id", "request" + may + "&id=" + idBefore("2015-05-02"), "Credential"},
			{"estimate", "invoice?period=2015-05", "API calls"},
		} {
			b.Run(tenant[0]+"/"+page.name, func(b *testing.B) {
				var times []time.Duration
				for b.Loop() {
					times = append(times, load(b, server.admin+"/portal/"+page.path, page.phrase))
				}
				slices.Sort(times)
				b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
				b.ReportMetric(times[len(times)-1].Seconds()*1000, "slowest-ms")
			})
		}
	}
}
