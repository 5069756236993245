package gateway_test

import (
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

var tierNames = [...]string{"free", "paid", "enterprise"}

func tiered(capacity string) string {
	return `
trusted_proxies: 127.0.0.1
identity: {tenant_header: X-Tenant}
plans: {free: {}, paid: {tier: paid}, enterprise: {tier: enterprise}}
tenants: {free: {plan: free}, paid: {plan: paid}, enterprise: {plan: enterprise}}
services: {s: {capacity: {` + capacity + `}}}`
}

func TestShedResponsesAndRecordsAgreeOneForOne(t *testing.T) {
	r := newRig(t, tiered("rate: 20, per: 1s")).proxy(hello) // and its clock stands still
	var mu sync.Mutex
	answered, recorded := map[string]int{}, map[string]int{} // retry_after_ms, by tenant and request id
	var wg sync.WaitGroup
	for _, tenant := range tierNames {
		wg.Go(func() {
			for range 60 {
				req := r.request("GET", "/", nil)
				req.Header.Set("X-Tenant", tenant)
				if a := must(r.try(req)); a.StatusCode != http.StatusOK {
					p := r.wantProblem(a, 429)
					if p.Scope != "overload" || !strings.HasSuffix(p.Type, "#temporary-reduced-capacity") || a.Header.Get("Retry-After") == "" {
						t.Errorf("shed with %+v", p)
					}
					mu.Lock()
					answered[tenant+p.RequestID] = p.RetryAfterMS
					mu.Unlock()
				}
			}
		})
	}
	wg.Wait()
	for _, record := range r.all() {
		if record.Verdict == schemas.Shed && record.Status == 429 && !record.Billable() {
			recorded[record.Tenant+record.RequestID] = int(record.RetryAfterMS)
		}
	}
	if len(r.all()) != 180 || len(answered) < 60 || !maps.Equal(answered, recorded) {
		t.Errorf("%d sheds were answered and %d recorded, among %d records", len(answered), len(recorded), len(r.all()))
	}
}

// BenchmarkOverload offers the real proxy three times what its upstream can serve,
// on loopback, for five seconds: half of it free, a third paid and a sixth enterprise.
func BenchmarkOverload(b *testing.B) {
	for _, capacity := range []string{"concurrency: 20", "rate: 200, per: 1s", "queue_delay: 50ms"} {
		b.Run(strings.Split(capacity, ":")[0], func(b *testing.B) {
			for b.Loop() {
				overload(b, capacity)
			}
		})
	}
}

func overload(b *testing.B, capacity string) {
	const workers, serviceTime, length, offeredPerSecond = 20, 100 * time.Millisecond, 5 * time.Second, 600
	working, end := make(chan struct{}, workers), time.Now().Add(length)
	var busy atomic.Int64
	service := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		working <- struct{}{}
		start := time.Now()
		time.Sleep(serviceTime)
		busy.Add(int64(max(min(time.Since(start), end.Sub(start)), 0)))
		<-working
	}))
	defer service.Close()
	g := gateway.New(newEnforcer(tiered(capacity)), new(book), gateway.Options{Log: slog.New(slog.DiscardHandler)})
	front := httptest.NewServer(must(g.Proxy(gateway.ProxyOptions{Upstream: service.URL})))
	defer front.Close()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1000}, Timeout: patience}
	defer client.CloseIdleConnections()

	var asked, served [len(tierNames)]atomic.Int64
	var wg sync.WaitGroup
	random := rand.New(rand.NewPCG(1, 2))
	for at := time.Now(); at.Before(end); at = at.Add(time.Duration(random.ExpFloat64() / offeredPerSecond * float64(time.Second))) {
		time.Sleep(time.Until(at))
		tier := [...]int{0, 0, 0, 1, 1, 2}[random.IntN(6)]
		asked[tier].Add(1)
		wg.Go(func() {
			req := must(http.NewRequestWithContext(b.Context(), "GET", front.URL, nil))
			req.Header.Set("X-Tenant", tierNames[tier])
			if a, err := readAnswer(client.Do(req)); err == nil && a.StatusCode == http.StatusOK {
				served[tier].Add(1)
			}
		})
	}
	wg.Wait()
	for tier, name := range tierNames {
		b.ReportMetric(100*float64(served[tier].Load())/float64(asked[tier].Load()), name+"-%")
	}
	b.ReportMetric(100*float64(busy.Load())/float64(workers*length), "busy-%")
}
