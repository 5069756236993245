package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/testengines"
)

// Each stream costs 0.03, which is also what it reserves, so a balance of 1.00 pays for 33.
const (
	streamsPaidFor = 33
	prepaidConfig  = `
services: {llm: {upstream: %s, routes: [{api: POST /v1/chat/completions, usage: openai}]}}
plans: {prepaid: {tier: paid, prepaid: true, price: {currency: USD, charges: [{name: Output, meter: output_tokens, unit: "0.0001"}]}}}
tenants: {prepaid: {plan: prepaid, applications: {web: {credentials: {k: {key_sha256: %x}}}}}}
`
)

// stream asks a gateway for a streamed chat, and returns its status once it has ended, or 0 if it broke off.
func stream(c *http.Client, url string) int {
	request, _ := http.NewRequest(http.MethodPost, url, strings.NewReader(`{"model":"m","stream":true,"max_tokens":300,"messages":[]}`))
	request.Header.Set("X-Api-Key", "prepaid")
	response, err := c.Do(request)
	if err != nil {
		return 0
	}
	defer func() { _ = response.Body.Close() }()
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return 0
	}
	return response.StatusCode
}

// balanceIsShared starts 1,000 streams at once on some gateways, and ends none until all have their answers.
// It then kills a gateway in the middle of a stream, whose reservation must come back.
func (f *faultyFleet) balanceIsShared(urls []string) {
	const streams, path = 1000, "/v1/chat/completions"
	var holding sync.RWMutex // while it is locked, no stream ends
	var begun atomic.Int64
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		begun.Add(1)
		holding.RLock()
		defer holding.RUnlock()
		completeChat(w, r)
	}))
	defer model.Close()
	whileHolding := func(do func()) {
		holding.Lock()
		defer holding.Unlock()
		begun.Store(0)
		do()
	}
	c := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	var served, refused, shed atomic.Int64
	useUp := func(total int64) {
		testengines.Eventually(f.t, "the balance is served, and then refused by every gateway", func() bool {
			empty := 0
			for _, url := range urls {
				status := stream(c, url+path)
				for status == http.StatusOK && served.Add(1) <= total {
					status = stream(c, url+path)
				}
				if status == http.StatusPaymentRequired {
					empty++
				}
			}
			return served.Load() > total || served.Load() == total && empty == len(urls)
		})
		if served.Load() != total {
			f.t.Fatalf("%d streams ran on a balance that pays for %d", served.Load(), total)
		}
	}
	topUp := func(amount string) {
		f.run("balance", "add", "--tenant", "prepaid", "--amount", amount, "--currency", "USD", "--id", "pay-"+amount)
	}

	config := filepath.Join(f.t.TempDir(), "prepaid.yaml")
	check(f.t, os.WriteFile(config, fmt.Appendf(nil, prepaidConfig, model.URL, sha256.Sum256([]byte("prepaid"))), 0o600))
	f.run("apply", config)
	useUp(0)
	topUp("1.00")
	testengines.Eventually(f.t, "the top-up has arrived", func() bool { return stream(c, f.url+path) == http.StatusOK })
	served.Add(1)

	var calls sync.WaitGroup
	whileHolding(func() {
		for i := range streams {
			calls.Go(func() {
				switch status := stream(c, urls[i%len(urls)]+path); status {
				case http.StatusOK:
					served.Add(1)
				case http.StatusServiceUnavailable: // on a busy machine an allocator's answer may come too late
					shed.Add(1)
				default:
					if refused.Add(1); status != http.StatusPaymentRequired {
						f.t.Errorf("a stream got %d", status)
					}
				}
			})
		}
		testengines.Eventually(f.t, "every stream has begun or been refused", func() bool { return begun.Load()+refused.Load()+shed.Load() == streams })
	})
	calls.Wait()
	f.t.Logf("on %d gateways %d streams ran at once, %d got 402 and %d got 503", len(urls), begun.Load(), refused.Load(), shed.Load())
	useUp(streamsPaidFor)

	topUp("0.03")
	whileHolding(func() {
		calls.Go(func() {
			for stream(c, f.url+path) >= http.StatusBadRequest && f.t.Context().Err() == nil {
				time.Sleep(10 * time.Millisecond) // the top-up is on its way
			}
		})
		testengines.Eventually(f.t, "a stream has begun", func() bool { return begun.Load() == 1 })
		f.gateway.kill()
	})
	calls.Wait()
	f.gateway.start()
	useUp(streamsPaidFor + 1)
	testengines.Eventually(f.t, "the books agree", func() bool {
		b := runJSON[billing.BalanceSummary](f.t, f.args("balance", "show", "--tenant", "prepaid")...)
		return b.Spent == "1.02" && b.Available == "0.01"
	})
}
