package node_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/tollbook/tollbook/enforcer/node"
)

func Example() {
	// Somebody else runs the control plane and Kafka. Here they are started on the spot.
	dir := must(os.MkdirTemp("", "tollbook-example-"))
	defer func() { check(os.RemoveAll(dir)) }()
	fleet := must(startFleet(dir+"/control", `
anonymous: {plan: free}
plans: {free: {limits: {tenant: {rate: 2, per: 1h}}}}`))
	defer fleet.stop()

	ctx := context.Background()
	n, err := node.Open(ctx, node.Options{
		URL: fleet.url, Token: nodeToken, Kafka: fleet.kafka, Dir: dir + "/node",
		WaitBudget: new(time.Second), // optional: this one prefers an exact answer to a quick one
	})
	if err != nil {
		panic(err)
	}
	handler := n.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))

	for range 3 {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println(response.Code, http.StatusText(response.Code))
	}
	fmt.Println("closed:", n.Close(ctx))
	// Output:
	// 204 No Content
	// 204 No Content
	// 429 Too Many Requests
	// closed: <nil>
}
