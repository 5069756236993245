package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/cookiejar"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestTheDemoShedsItsFreeTenantAndCleansUp(t *testing.T) {
	inParallel(t)
	p := newProcess(t, "demo", "--for", "3m", "--format", "json").launch()
	var links struct {
		Admin, Data string
		Tenants     map[string]string
	}
	testengines.Eventually(t, "the demo has printed its links", func() bool {
		_, printed, _ := strings.Cut(p.output(), "{")
		return json.NewDecoder(strings.NewReader("{"+printed)).Decode(&links) == nil
	})
	jar, err := cookiejar.New(nil)
	check(t, err)
	browser := &http.Client{Jar: jar}
	defer browser.CloseIdleConnections()
	open := func(url string) (at, page string) {
		response, err := browser.Get(url)
		check(t, err)
		defer func() { _ = response.Body.Close() }()
		body, err := io.ReadAll(response.Body)
		check(t, err)
		return response.Request.URL.String(), string(body)
	}
	usage, _ := open(links.Tenants["northwind"])
	if _, page := open(links.Admin); !strings.Contains(page, "Live nodes") {
		t.Errorf("the admin's link leads to:\n%s", page)
	}
	testengines.Eventually(t, "the free tenant, still signed in, is told of the overload", func() bool {
		_, page := open(usage)
		return strings.Contains(page, "overloaded")
	})
	token, err := os.ReadFile(filepath.Join(links.Data, "admin.token"))
	check(t, err)
	books := []string{"--data", links.Data, "--token", strings.TrimSpace(string(token))}
	if rows := runJSON[api.UsagePage](t, append([]string{"usage", "--tenant", "contoso"}, books...)...).Rows; rows[0].Shed > 0 {
		t.Errorf("the enterprise tenant was shed: %+v", rows)
	}
	public, _, _ := strings.Cut(usage, "/portal/")
	own := runJSON[api.NewToken](t, append([]string{"tokens", "create", "--role", "tenant", "--tenant", "fabrikam"}, books...)...).Secret
	if rows := runJSON[api.UsagePage](t, "usage", "--tenant", "fabrikam", "--server", public, "--token", own).Rows; len(rows) != 1 {
		t.Errorf("at the public address, a tenant's usage is %+v", rows)
	}
	if out, _ := tollbook(t, append([]string{"bill", "list"}, books...)...); strings.Count(out, "INV-") != 2 {
		t.Errorf("want last month's two invoices, got:\n%s", out)
	}
	if out, _ := tollbook(t, append([]string{"bill", "list", "--tenant", "contoso"}, books...)...); !strings.Contains(out, "Output tokens (large-2)") || strings.Contains(out, "UNPRICED") {
		t.Errorf("want lines by model, and nothing unpriced, got:\n%s", out)
	}
	testengines.Eventually(t, "the model's tokens are metered", func() bool {
		rows := runJSON[api.UsagePage](t, append([]string{"usage", "--api", "POST /v1/chat/completions"}, books...)...).Rows
		return len(rows) > 0 && !rows[0].Billable.Of("output_tokens").IsZero()
	})
	testengines.Eventually(t, "the prepaid tenant spends its top-up", func() bool {
		b := runJSON[billing.BalanceSummary](t, append([]string{"balance", "show", "--tenant", "tailspin"}, books...)...)
		return b.Prepaid && b.Spent != "0.00" && len(b.Grants) > 0 && !strings.HasPrefix(b.Available, "-")
	})
	fabrikam, _ := open(links.Tenants["fabrikam"])
	if _, page := open(fabrikam + "&dimension=user"); !strings.Contains(page, "gigabytes") || !strings.Contains(page, "user-1") {
		t.Errorf("the usage page lacks a meter or a dimension:\n%s", page)
	}
	browser.CloseIdleConnections()
	p.stop()
	if _, err := os.Stat(links.Data); err == nil {
		t.Error("the scratch directory is left")
	}
}
