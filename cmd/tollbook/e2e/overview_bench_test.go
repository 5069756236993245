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
)

// BenchmarkFinancePages times finance's pages once May is closed. It gives the first view, how long until the page
// has every part, and the median of the views after that. It takes the flags of [BenchmarkClose].
func BenchmarkFinancePages(b *testing.B) {
	dir := *closeBooks
	if dir == "" {
		dir = b.TempDir()
	}
	dir = filepath.Join(dir, fmt.Sprintf("closed-%d-%d", *closeTenants, *closeRecords))
	if _, err := os.Stat(dir + ".whole"); err != nil {
		generateMonth(b, dir, "")
		if _, code := tollbook(b, "bill", "close", "--period", "2015-05", "--data", dir); code != 0 {
			b.Fatal("May did not close")
		}
		check(b, os.WriteFile(dir+".whole", nil, 0o600))
	}
	server := newServer(b, "--data", dir, "--roles", "consumer,control").start()
	defer server.stop()
	jar, err := cookiejar.New(nil)
	check(b, err)
	browser := &http.Client{Jar: jar}
	load := func(b *testing.B, url string) (took time.Duration, whole bool) {
		began := time.Now()
		response, err := browser.Get(url)
		check(b, err)
		defer func() { _ = response.Body.Close() }()
		page, err := io.ReadAll(response.Body)
		if check(b, err); response.StatusCode != http.StatusOK || strings.Contains(string(page), "could not be read") {
			b.Fatalf("%s says:\n%.3000s", url, page)
		}
		return time.Since(began), !strings.Contains(string(page), "still being worked out")
	}
	load(b, runJSON[api.Link](b, "portal", "link", "--server", server.admin).URL)
	for _, page := range [][2]string{
		{"tenants", "tenants?sort=-id"}, {"search", "tenants?q=T+77"}, {"overview", "overview"}, {"periods", "periods"},
		{"closed-period", "period?period=2015-05&sort=-total"}, {"open-period", "period?sort=name&period=" + time.Now().UTC().Format("2006-01")},
		{"workbook", "report?period=2015-05&format=xlsx"},
	} {
		b.Run(page[0], func(b *testing.B) {
			url, began := server.admin+"/portal/"+page[1], time.Now()
			first, whole := load(b, url)
			for ; !whole; _, whole = load(b, url) {
				time.Sleep(time.Second)
			}
			untilWhole, times := time.Since(began), []time.Duration{}
			for b.Loop() {
				took, _ := load(b, url)
				times = append(times, took)
			}
			slices.Sort(times)
			b.ReportMetric(first.Seconds()*1000, "first-ms")
			b.ReportMetric(untilWhole.Seconds(), "whole-s")
			b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
		})
	}
}
