package gateway_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

var _ gateway.Recorder = (*producer.Producer)(nil)

type noSpool struct{}

func (noSpool) Admit() bool                             { return true }
func (noSpool) CountUnknown()                           {}
func (noSpool) Append(*schemas.Record, time.Time) error { return nil }

type noClient http.Header

func (c noClient) Header() http.Header       { return http.Header(c) }
func (noClient) Write(p []byte) (int, error) { return len(p), nil }
func (noClient) WriteHeader(int)             {}

// BenchmarkWrap is the middleware's own work on four limits: no spool and no socket.
func BenchmarkWrap(b *testing.B) {
	const limit = "{rate: 1e9, per: 1s}"
	e := newEnforcer(keyed("credential: "+limit+", application: "+limit+", tenant: "+limit) + "rules: {all: {mode: ENFORCE, limit: " + limit + "}}")
	handler := gateway.New(e, noSpool{}, gateway.Options{}).Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	w, req := noClient{}, httptest.NewRequest(http.MethodGet, "/v1/users", nil)
	req.Header.Set("X-Api-Key", "secret")
	b.ReportAllocs()
	for b.Loop() {
		clear(w)
		handler.ServeHTTP(w, req)
	}
	if len(w) != 6 {
		b.Fatalf("the headers are %v", w)
	}
}
