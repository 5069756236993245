// Package demo is what `tollbook demo` puts around the real product: four tenants,
// a toy upstream with a model, an access log and events of the past weeks, and live traffic.
package demo

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"text/template"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
)

// Tenant is one of the demo's callers.
type Tenant struct {
	ID, Name, Plan, Zone string
	Address              string // its client address in the log
	// Requests a second: usually, while the service is overloaded, and during the burst.
	calm, overload, burst float64
}

// Tenants go from the highest tier to the lowest.
var Tenants = []Tenant{
	{"contoso", "Contoso", "enterprise", "Europe/Copenhagen", "192.0.2.10", 10, 30, 10},
	{"fabrikam", "Fabrikam", "team", "UTC", "198.51.100.20", 6, 17, 6},
	{"northwind", "Northwind", "free", "America/New_York", "203.0.113.30", 2, 5, 15},
}

// Key is the tenant's API key. It need not be secret, since it gives access only to the toy upstream.
func (t Tenant) Key() string { return "demo-" + t.ID }

// KeySHA256 is the key as the config holds it.
func (t Tenant) KeySHA256() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(t.Key()))) }

//go:embed tollbook.yaml
var configText string

// LastMonth is the start of the UTC month before now's.
func LastMonth(now time.Time) time.Time {
	year, month, _ := now.UTC().Date()
	return time.Date(year, month-1, 1, 0, 0, 0, 0, time.UTC)
}

// Config is the config file, with [Tenants] that started last month.
func Config(now time.Time) ([]byte, error) {
	var file bytes.Buffer
	err := template.Must(template.New("").Parse(configText)).Execute(&file, struct {
		Tenants              []Tenant
		Prepaid              Tenant
		LastMonth, ThisMonth string
	}{Tenants, Prepaid, LastMonth(now).Format(time.DateOnly), LastMonth(now).AddDate(0, 1, 0).Format(time.DateOnly)})
	return file.Bytes(), err
}

// Log is an access log that ends an hour ago. It starts on the second day of last month,
// by when that month has begun in every time zone.
func Log(now time.Time) []byte {
	var log bytes.Buffer
	random := rand.New(rand.NewPCG(1, 2))
	from, to := LastMonth(now).AddDate(0, 0, 1), now.Add(-time.Hour)
	for _, t := range Tenants {
		for range int(1000 * t.calm) {
			at := from.Add(time.Duration(random.Int64N(int64(to.Sub(from)))))
			method, path := route(random)
			fmt.Fprintf(&log, "%s - - [%s] \"%s %s HTTP/1.1\" 200 %d\n", t.Address, at.Format("02/Jan/2006:15:04:05 -0700"), method, path, 200+random.IntN(4000))
		}
	}
	return log.Bytes()
}

func route(random *rand.Rand) (method, path string) {
	switch n := random.IntN(100); {
	case n < 3:
		return http.MethodPost, "/v1/exports"
	case n < 35:
		return http.MethodGet, "/v1/search"
	}
	return http.MethodGet, "/v1/orders"
}

// Upstream stands in for an API.
func Upstream(w http.ResponseWriter, r *http.Request) {
	time.Sleep(5*time.Millisecond + rand.N(20*time.Millisecond))
	if r.URL.Path == chatPath {
		completeChat(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintln(w, `{"orders":[{"id":1,"item":"tea","quantity":2}]}`)
}

// The traffic repeats. It opens with the overload, so that there is something to see at once.
const (
	cycle              = 5 * time.Minute
	overloadTo         = 15 * time.Second
	burstFrom, burstTo = 20 * time.Second, 25 * time.Second
)

func (t Tenant) rate(elapsed time.Duration) float64 {
	switch at := elapsed % cycle; {
	case at < overloadTo:
		return t.overload
	case at >= burstFrom && at < burstTo:
		return t.burst
	}
	return t.calm
}

// Traffic calls the gateway as every tenant until ctx ends.
func Traffic(ctx context.Context, gatewayURL string) {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}, Timeout: 5 * time.Second}
	defer client.CloseIdleConnections()
	var calls sync.WaitGroup
	defer calls.Wait()
	began := time.Now()
	for i, t := range Tenants {
		calls.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 1))
			// Exponential gaps make the requests a Poisson process.
			for loop.Pause(ctx, time.Duration(random.ExpFloat64()/t.rate(time.Since(began))*float64(time.Second)), nil) {
				method, path := route(random)
				var body string
				if random.IntN(8) == 0 {
					method, path, body = http.MethodPost, chatPath, chatRequest(random)
				}
				calls.Go(func() { call(client, method, gatewayURL+path, t.Key(), body) })
			}
		})
	}
}

// call ignores the response, since the demo shows what happened in the portal.
func call(client *http.Client, method, url, key, body string) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return
	}
	request.Header.Set("X-Api-Key", key)
	if response, err := client.Do(request); err == nil {
		_, _ = io.Copy(io.Discard, response.Body)
		_ = response.Body.Close()
	}
}
