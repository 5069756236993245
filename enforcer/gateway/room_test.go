package gateway_test

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/internal/connections"
)

func TestNoRoomForAConnectionIsNeitherBilledNorBlamedOnTheUpstream(t *testing.T) {
	r := newRig(t, roomy).proxyTo(gateway.ProxyOptions{Upstream: upstream(t, hello), DialTimeout: time.Millisecond, DialWhenRoom: connections.NewBudget(0).Dial})
	r.wantProblem(r.get("/"), 503, "Retry-After: 1")
	if record, state := r.onlyRecord(503), r.gateway.Upstreams()[0]; record.Billable() || state.Dead || state.Failures > 0 {
		t.Errorf("the record is %+v, and the upstream %+v", record, state)
	}
}
