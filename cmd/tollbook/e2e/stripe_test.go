package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/reconcile"
)

func TestInvoicesReachStripeOnceThroughAKill(t *testing.T) {
	t.Parallel()
	const key = "sk_test_forThisTestAlone"
	stripe, dir := testengines.Stripe(t), t.TempDir()
	ask := func(method, path string) (answer struct {
		ID   string
		Data []struct {
			ID, Status string
			Total      int64
		}
	}) {
		request, err := http.NewRequestWithContext(t.Context(), method, stripe+path, nil)
		check(t, err)
		request.SetBasicAuth(key, "")
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		defer func() { _ = response.Body.Close() }()
		check(t, json.NewDecoder(response.Body).Decode(&answer))
		return answer
	}
	customer := ask(http.MethodPost, "/v1/customers").ID

	// The victim dies once Stripe has finalised its invoice, before it hears so. localstripe remembers no idempotency key.
	var victim atomic.Pointer[exec.Cmd]
	target, err := url.Parse(stripe)
	check(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ModifyResponse = func(r *http.Response) error {
		if cmd := victim.Load(); cmd != nil && strings.HasSuffix(r.Request.URL.Path, "/finalize") {
			return cmd.Process.Kill()
		}
		return nil
	}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)

	config, keyFile := filepath.Join(dir, "tollbook.yaml"), filepath.Join(dir, "stripe.key")
	check(t, os.WriteFile(keyFile, []byte(key+"\n"), 0o600))
	check(t, os.WriteFile(config, fmt.Appendf(nil, `
plans: {team: {price: {currency: USD, base: "49.00"}}}
tenants:
  contoso: {plan: team, starts: 2018-04-01, external_id: %s, invoicing: {days_to_pay: 0}}
  tailspin: {plan: team, starts: 2018-05-01}
`, customer), 0o600))
	data := []string{"--data", filepath.Join(dir, "data")}
	account := append([]string{"--stripe-url", front.URL, "--stripe-key-file", keyFile}, data...)
	serve := func(flags ...string) *process {
		return newServer(t, append(flags, "--config", config, "--listen", "127.0.0.1:0", "--upstream", upstream(t))...).start()
	}
	on := func(flags []string, args ...string) []string { return append(args, flags...) }

	server := serve(account...)
	for _, period := range []string{"2018-04", "2018-05"} {
		runJSON[billing.Result](t, on(data, "bill", "close", "--period", period)...)
	}
	victim.Store(server.cmd)
	if _, code := tollbook(t, on(data, "bill", "push", "--period", "2018-05")...); code != 1 {
		t.Errorf("with its server killed, the push exits %d", code)
	}
	victim.Store(nil)
	server.kill()

	// With no server running, the command pushes by itself.
	stdout, code := tollbook(t, on(account, "bill", "push", "--period", "2018-05")...)
	sent := ask(http.MethodGet, "/v1/invoices?customer="+customer).Data
	if len(sent) != 1 || sent[0].Status != "open" || sent[0].Total != 4900 {
		t.Fatalf("Stripe has %+v", sent)
	}
	if code != 3 || !strings.Contains(stdout, sent[0].ID) || !strings.Contains(stdout, "tailspin") || !strings.Contains(stdout, "no external_id") {
		t.Errorf("the push exits %d, with:\n%s", code, stdout)
	}
	if _, code := tollbook(t, on(account, "bill", "close", "--period", "2018-06", "--stripe-auto-push")...); code != 3 || len(ask(http.MethodGet, "/v1/invoices?customer="+customer).Data) != 2 {
		t.Errorf("a close that pushes exits %d, or sent nothing", code)
	}

	server = serve(append(account, "--stripe-auto-push")...)
	runJSON[billing.Result](t, on(data, "bill", "close", "--period", "2018-07")...)
	testengines.Eventually(t, "July is pushed, and April is not", func() bool {
		sent = ask(http.MethodGet, "/v1/invoices?customer="+customer).Data
		return len(sent) == 3 && sent[0].Status == "open"
	})
	if got := runJSON[reconcile.Report](t, on(data, "reconcile", "--period", "2018-05")...).Stripe; got == nil || got.Sent != 1 || len(got.Rows) != 1 || got.Rows[0].Tenant != "tailspin" {
		t.Errorf("May's report has %+v", got)
	}
	if got := runJSON[reconcile.Report](t, on(data, "reconcile", "--period", "2018-04")...).Stripe; got != nil {
		t.Errorf("April's report has %+v", got)
	}
	if strings.Contains(server.output(), key) {
		t.Error("the key is in the log")
	}
}
