package enforcer

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Setting a snapshot empties the cache, so the second enforcer never decides from it.
func TestTheCacheChangesNoDecision(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 1))
		someRules := func() *rules.Snapshot {
			return compile(t, planned(fmt.Sprintf("credential: {rate: %d, per: 3s, burst: %d}, application: {rate: 70, per: 1m}, tenant: {ceiling: %d, per: day}",
				1+random.IntN(2), 20+random.IntN(2), 300+random.IntN(2)), chat))
		}
		inForce := someRules()
		quick, slow := New(inForce, Options{}), New(inForce, Options{})
		now := time.Date(2026, 1, 10, 23, 50, 0, 0, time.UTC)
		var got, want Decision
		for i := range 600 {
			now = now.Add(time.Duration(random.Int64N(int64(7*time.Second))) - 2*time.Second)
			switch random.IntN(60) {
			case 0:
				inForce = someRules()
				quick.SetSnapshot(inForce)
			case 1:
				equal(t, "report", fmt.Sprint(quick.Report(now)), fmt.Sprint(slow.Report(now)))
			}
			slow.SetSnapshot(inForce)
			req := Request{Key: "k", Method: "GET", Path: []string{"/", "/", "/", "/", "/big", "/chat"}[random.IntN(6)]}
			quick.Decide(&req, now, &got)
			slow.Decide(&req, now, &want)
			at := fmt.Sprintf("seed %d, request %d", seed, i)
			equal(t, at, got.Limits, want.Limits)
			equal(t, at, end(&got, now, now, 1), end(&want, now, now, 1))
		}
	}
}
