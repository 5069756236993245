package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/cookiejar"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestTheDemoShedsItsFreeTenantAndCleansUp(t *testing.T) {
	t.Parallel()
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
	if rows := ask[api.UsagePage](t, append([]string{"usage", "--tenant", "contoso"}, books...)...).Rows; rows[0].Shed > 0 {
		t.Errorf("the enterprise tenant was shed: %+v", rows)
	}
	public, _, _ := strings.Cut(usage, "/portal/")
	own := ask[api.NewToken](t, append([]string{"tokens", "create", "--role", "tenant", "--tenant", "fabrikam"}, books...)...).Secret
	if rows := ask[api.UsagePage](t, "usage", "--tenant", "fabrikam", "--server", public, "--token", own).Rows; len(rows) != 1 {
		t.Errorf("at the public address, a tenant's usage is %+v", rows)
	}
	if out, _ := tollbook(t, append([]string{"bill", "list"}, books...)...); strings.Count(out, "INV-") != 2 {
		t.Errorf("want last month's two invoices, got:\n%s", out)
	}
	browser.CloseIdleConnections()
	p.stop()
	if _, err := os.Stat(links.Data); err == nil {
		t.Error("the scratch directory is left")
	}
}

// The README's commands run in a shell as written, but on free ports and with more patience.
func TestTheReadmeProtectsAnAPI(t *testing.T) {
	t.Parallel()
	testengines.Need(t, "curl")
	dir, gateway, admin := t.TempDir(), testengines.FreeAddr(t), testengines.FreeAddr(t)
	deploy, err := filepath.Abs("../../../deploy")
	check(t, err)
	check(t, os.Symlink(deploy, filepath.Join(dir, "deploy")))
	_, readme, _ := strings.Cut(manual(t)["../../../README.md"], "## Protect your API")
	blocks := fenced(strings.NewReplacer("http://127.0.0.1:9000", upstream(t), "127.0.0.1:8080", gateway, "sleep 1 ", "sleep 5 ").Replace(readme), "sh")

	// The first block stays in the foreground, as in a terminal of its own.
	script := "(" + strings.Replace(blocks[0], "tollbook serve", "exec tollbook serve", 1) + `) &
trap "kill $!; wait" EXIT
curl -sf --retry 120 --retry-delay 1 --retry-all-errors http://$TOLLBOOK_ADMIN/readyz
` + strings.Join(blocks[1:], "")
	shell := exec.Command("bash", "-ec", script)
	shell.Dir, shell.Env = dir, append(os.Environ(), "TOLLBOOK_LISTEN="+gateway, "TOLLBOOK_ADMIN="+admin)
	out, err := shell.CombinedOutput()
	for _, want := range []string{`(200 ){5}`, `429 `, `HTTP/1.1 200`, `Complete: 9 records`, `contoso +1 `, `49\.00`, `1,859 requests`} {
		if err != nil || !regexp.MustCompile(want).Match(out) {
			t.Fatalf("want %s, got %v:\n%s", want, err, out)
		}
	}
}
