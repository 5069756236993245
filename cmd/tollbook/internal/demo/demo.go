// Package demo is what `tollbook demo` puts around the real product: three tenants,
// a toy upstream, an access log of the past weeks and live traffic.
package demo

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"math/rand/v2"
	"net/http"
	"text/template"
	"time"
)

// Tenant is one of the demo's callers.
type Tenant struct {
	ID, Name, Plan, Zone string
	Address              string // where it calls from in the log
	// Requests a second: usually, while the service is overloaded, and during the burst.
	calm, overload, burst float64
}

// Tenants go from the highest tier to the lowest.
var Tenants = []Tenant{
	{"contoso", "Contoso", "enterprise", "Europe/Copenhagen", "192.0.2.10", 10, 30, 10},
	{"fabrikam", "Fabrikam", "team", "UTC", "198.51.100.20", 6, 17, 6},
	{"northwind", "Northwind", "free", "America/New_York", "203.0.113.30", 2, 5, 15},
}

// Key is no secret: it opens only the toy upstream.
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

// Config is the config file, with tenants that started on the given day.
func Config(starts time.Time) ([]byte, error) {
	var file bytes.Buffer
	err := template.Must(template.New("").Parse(configText)).Execute(&file, struct {
		Tenants []Tenant
		Starts  string
	}{Tenants, starts.Format(time.DateOnly)})
	return file.Bytes(), err
}

// Log is an access log from the second day of last month, when it has begun in every zone, until an hour ago.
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
func Upstream(w http.ResponseWriter, _ *http.Request) {
	time.Sleep(5*time.Millisecond + rand.N(20*time.Millisecond))
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintln(w, `{"orders":[{"id":1,"item":"tea","quantity":2}]}`)
}
