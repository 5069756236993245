package api_test

import (
	"flag"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/testengines"
)

var signUps = flag.Int("sign-ups", 5000, "how many tenants BenchmarkSignUps makes")

// BenchmarkSignUps makes tenants through the API, each with a key, until the gateway has the last. Their plan is
// prepaid, so the adjuster reads every one's balance meanwhile. Use -benchtime 1x.
func BenchmarkSignUps(b *testing.B) {
	ways := map[string]func(admin, token, tenant string) answer{
		"one_call": func(admin, token, tenant string) answer {
			return send("POST", admin+"/v1/signups", token, fmt.Sprintf(`{"id":%q,"tenant":%[1]q,"external_id":"cus_%[1]s","plan":"prepaid"}`, tenant))
		},
		"two_calls": func(admin, token, tenant string) answer {
			send("PUT", admin+"/v1/tenants/"+tenant, token, `{"plan":"prepaid","external_id":"cus_`+tenant+`"}`, create)
			return send("POST", admin+"/v1/tenants/"+tenant+"/applications/web/keys", token, "")
		},
	}
	http.DefaultTransport.(*http.Transport).MaxIdleConnsPerHost = 16
	for _, engine := range []string{"sqlite", "postgres"} {
		for _, way := range []string{"one_call", "two_calls"} {
			for _, callers := range []int{1, 16} {
				b.Run(fmt.Sprintf("%s/%s/%d_at_once", engine, way, callers), func(b *testing.B) {
					opts := server.Options{Dir: b.TempDir()}
					if engine == "postgres" {
						opts.Postgres, opts.Kafka, opts.ClickHouse = testengines.Postgres(b), testengines.Kafka(b).URL, testengines.ClickHouse(b)
					}
					benchmarkSignUps(b, startServer(b, opts), callers, ways[way])
				})
			}
		}
	}
}

func benchmarkSignUps(b *testing.B, s *server.Server, callers int, signUp func(admin, token, tenant string) answer) {
	send("PUT", s.Address.Admin+"/v1/plans/prepaid", adminToken, `{"prepaid":true,"price":{"currency":"USD","charges":[{"name":"Calls","unit":"0.01"}]}}`, create)
	token := decoded[api.NewToken](send("POST", s.Address.Admin+"/v1/tokens", adminToken, `{"role":"provisioner"}`)).Secret
	var made atomic.Int64
	fifth := func() time.Duration {
		began, last := time.Now(), made.Load()+int64(*signUps/5)
		keys := make([]string, callers)
		var group sync.WaitGroup
		for i := range keys {
			group.Go(func() {
				for n := made.Add(1); n <= last; n = made.Add(1) {
					got := signUp(s.Address.Admin, token, fmt.Sprint("t", n))
					if keys[i] = decoded[api.SignedUp](got).Key; got.status != http.StatusCreated {
						b.Errorf("tenant %d: %v", n, got)
						return
					}
				}
			})
		}
		group.Wait()
		made.Store(last)
		for _, key := range keys {
			testengines.Eventually(b, "the gateway has the key", func() bool {
				return key == "" || send("GET", s.Address.Gateway+"/v1/users", key, "").status != http.StatusUnauthorized
			})
		}
		return time.Since(began)
	}
	for b.Loop() {
		for i := range 5 {
			b.ReportMetric(fifth().Seconds(), fmt.Sprintf("s/fifth-%d", i+1))
		}
	}
}
