package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestTheGateFollowsAVoidAndAReissue(t *testing.T) {
	inParallel(t)
	dir := t.TempDir()
	config, log := filepath.Join(dir, "tollbook.yaml"), filepath.Join(dir, "may.log")
	check(t, os.WriteFile(config, []byte(`
plans: {prepaid: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "1.00"}]}}}
tenants: {acme: {plan: prepaid, starts: 2015-05-01, applications: {web: {credentials: {here: {cidr: 127.0.0.0/8}}}}}}
`), 0o600))
	check(t, os.WriteFile(log, []byte(strings.Repeat(`127.0.0.1 - - [10/May/2015:12:00:00 +0000] "GET / HTTP/1.1" 200 1 "-" "-"`+"\n", 100)), 0o600))
	listen, books := testengines.FreeAddr(t), []string{"--data", filepath.Join(dir, "data")}
	gateway := newServer(t, append([]string{"--config", config, "--listen", listen, "--upstream", upstream(t)}, books...)...)
	s := &site{t: t, url: "http://" + listen, books: books, gateway: gateway.start()}
	for _, args := range [][]string{
		{"import", log}, {"balance", "add", "--tenant", "acme", "--amount", "100.00", "--currency", "USD", "--id", "g"}, {"bill", "close", "--period", "2015-05"},
	} {
		if out, code := tollbook(t, s.args(args...)...); code != 0 {
			t.Fatalf("%s exits %d: %s", args, code, out)
		}
	}
	want := func(status int) {
		t.Helper()
		if got, err := call(http.DefaultClient, s.url, ""); err != nil || got.status != status {
			t.Fatalf("a request got %d (%v), want %d", got.status, err, status)
		}
	}
	want(http.StatusPaymentRequired)
	runJSON[billing.VoidResult](t, s.args("bill", "void", "--invoice", "INV-000001", "--reason", "A trial", "--id", "k1")...)
	want(http.StatusOK)
	runJSON[billing.VoidResult](t, s.args("bill", "void", "--invoice", "INV-000001", "--reason", "No trial", "--id", "k2", "--reissue")...)
	want(http.StatusPaymentRequired)
}
