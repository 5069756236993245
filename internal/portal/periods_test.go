package portal_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/internal/config"
	"github.com/tollbook/tollbook/internal/server"
)

const newYorkConfig = `
plans: {team: {price: {currency: USD, base: "4905.50"}}}
tenants: {contoso: {plan: team, timezone: America/New_York}}
`

// booksIn starts a server with no gateway on a data directory.
func booksIn(t *testing.T, dir string) *site {
	cfg, _, err := config.Parse("test", []byte(newYorkConfig))
	return &site{Server: startServer(t, server.Options{Dir: dir, Roles: []server.Role{server.Consumer, server.Control}, Config: must(cfg, err)})}
}

func TestAPeriodsProofCoversEachTenantsOwnMonth(t *testing.T) {
	s := booksIn(t, t.TempDir())
	s.call(t, "POST /v1/periods/2015-04/close", "")
	// It is June in UTC, and still May in New York.
	from := time.Date(2015, 6, 1, 1, 0, 0, 0, time.UTC)
	s.call(t, "PUT /v1/streams/lost", fmt.Sprintf(`{"stream":"lost","kind":"import","node":"gw-9","from_us":%d,"to_us":%d}`, from.UnixMicro(), from.Add(time.Hour).UnixMicro()))

	withToken(t, s.Address.Admin, s.Token).get(200, "period?period=2015-05", `Proof <span class="tag bad">incomplete`, "gw-9")
	for _, c := range []struct {
		query    string
		complete bool
		to       string
	}{
		{"period=2015-05", false, "2015-06-01 04:00:00"},
		{"period=2015-04", true, "2015-05-01 04:00:00"}, // closed
		{"from=2015-05-01&to=2015-06-01", true, "2015-06-01 00:00:00"},
	} {
		proof := decoded[consumers.Proof](s.call(t, "GET /v1/verify?wait_ms=0&"+c.query, ""))
		if to := time.UnixMicro(proof.ToUS).UTC().Format(time.DateTime); proof.Complete != c.complete || to != c.to {
			t.Errorf("%s: complete is %v up to %s, want %v up to %s", c.query, proof.Complete, to, c.complete, c.to)
		}
	}
}
