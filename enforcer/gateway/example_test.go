package gateway_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// printer stands where a service has its *producer.Producer.
type printer struct{}

func (printer) Admit() bool   { return true }
func (printer) CountUnknown() {}
func (printer) Append(r *schemas.Record, _ time.Time) error {
	_, err := fmt.Println("record:", r.Tenant, r.Verdict, r.Status)
	return err
}

func Example() {
	snapshot, err := rules.Compile(1, &rules.Config{
		Settings: rules.Settings{Anonymous: &rules.Anonymous{Plan: "free"}},
		Plans:    map[string]rules.Plan{"free": {Limits: rules.Limits{Tenant: []rules.Limit{{Rate: 1, Per: "1h"}}}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	g := gateway.New(enforcer.New(snapshot, enforcer.Options{}), printer{}, gateway.Options{})
	handler := g.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))

	for range 2 {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println("client:", response.Code, response.Header().Get("Content-Type") == "application/problem+json")
	}
	// Output:
	// record: ip:192.0.2.1 allow 204
	// client: 204 false
	// record: ip:192.0.2.1 deny 429
	// client: 429 true
}
