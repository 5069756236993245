package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestWebhooksAnnounceCeilingsAndInvoices(t *testing.T) {
	secret := base64.StdEncoding.EncodeToString([]byte("a key for this test and no other"))
	verifier, err := standard.NewWebhook(secret)
	check(t, err)
	var mu sync.Mutex
	heard := map[string][]string{} // ids by type
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var event struct{ Type string }
		if err := verifier.Verify(body, r.Header); err != nil || json.Unmarshal(body, &event) != nil {
			t.Errorf("%s: %v", body, err)
		}
		mu.Lock()
		defer mu.Unlock()
		if heard[event.Type] = append(heard[event.Type], r.Header.Get("webhook-id")); event.Type == "invoice.closed" && len(heard[event.Type]) == 1 {
			w.WriteHeader(http.StatusGone)
		}
	}))
	t.Cleanup(receiver.Close)
	t.Setenv("TOLLBOOK_WEBHOOK_URL", receiver.URL)
	t.Setenv("TOLLBOOK_WEBHOOK_SECRET", "whsec_"+secret)
	// A request costs 4, so the ceiling refuses with 8 of its 10 used.
	config := configFile(t, "tenant: {ceiling: 10, per: month}", 1)
	text, err := os.ReadFile(config)
	check(t, err)
	priced := strings.Replace(string(text), "tier: paid", `price: {currency: USD, base: "5"}`, 1) + "services: {s: {routes: [{api: /, cost: 4}]}}\n"
	priced = strings.Replace(priced, "plan: team", "plan: team\n  starts: 2015-05-01", 1)
	check(t, os.WriteFile(config, []byte(priced), 0o600))

	onBothSizes(t, config, func(t *testing.T, s *site) {
		await := func(state webhook.State, n int) {
			testengines.Eventually(t, fmt.Sprint(n, " events are ", state), func() bool {
				return len(runJSON[webhook.Page](t, s.args("webhooks", "list", "--state", string(state))...).Deliveries) == n
			})
		}
		s.want(200, 200, 429)
		for range 2 {
			runJSON[billing.Result](t, s.args("bill", "close", "--period", "2015-05")...)
		}
		await(webhook.Failed, 1)
		if got := runJSON[api.Retried](t, s.args("webhooks", "retry")...); got.Retried != 1 {
			t.Errorf("got %+v", got)
		}
		await(webhook.Delivered, 3)
		for range 2 {
			runJSON[billing.VoidResult](t, s.args("bill", "void", "--invoice", "INV-000001", "--reason", "A trial", "--id", "k")...)
		}
		await(webhook.Delivered, 4)
		mu.Lock()
		defer mu.Unlock()
		if closed := heard["invoice.closed"]; len(closed) != 2 || len(slices.Compact(closed)) != 1 || len(heard["invoice.voided"]) != 1 || len(heard["ceiling.approached"]) != 1 || len(heard["ceiling.reached"]) != 1 {
			t.Errorf("the receiver heard %v", heard)
		}
		if clear(heard); strings.Contains(s.gateway.output(), secret) {
			t.Error("the secret is in the log")
		}
	})
}
