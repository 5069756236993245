package gateway_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/gateway"
)

func TestAGatewayTellsOfItsOwn503sUntilTheyHaveStopped(t *testing.T) {
	r := newRig(t, keyed("tenant: {name: monthly, ceiling: 1000, per: month}"))
	r.want(r.proxy(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }).get("/"), 503)
	if requests, _ := r.gateway.Unavailable(); requests != 0 {
		t.Errorf("the upstream's 503 counts as %d of the gateway's", requests)
	}

	cutOff, start := enforcer.New(r.enforcer.Snapshot(), enforcer.Options{Leases: allocator.NewNode("cut-off", 0)}), time.Now()
	r = &rig{T: t, book: new(book)}
	r.gateway = gateway.New(cutOff, r.book, gateway.Options{Now: func() time.Time { return start.Add(time.Duration(r.elapsed.Load())) }})
	r.proxy(hello).wantProblem(r.get("/"), 503)
	r.advance(30 * time.Second)
	if requests, why := r.gateway.Unavailable(); requests != 1 || !strings.Contains(why, "'monthly'") {
		t.Errorf("it tells of %d requests: %s", requests, why)
	}
	r.advance(time.Second)
	if requests, _ := r.gateway.Unavailable(); requests != 0 {
		t.Errorf("it still tells of %d requests", requests)
	}
}
