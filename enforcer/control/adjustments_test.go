package control_test

import (
	"context"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

func balanceOf(tenant string, extra int64) allocator.Adjustment {
	return allocator.Adjustment{
		Key:     allocator.Key{ID: rules.ID{Hi: 1<<63 + 5, Lo: 1<<63 + uint64(tenant[0])}},
		Limit:   allocator.BalanceLimit(900, 500),
		Subject: allocator.Subject{Selector: schemas.Selector{Tenant: tenant}, Policy: "balance", Meter: schemas.BalanceMeter("USD")},
		Extra:   extra, Later: []allocator.LaterExtra{{FromUS: 7, Extra: -1}}, Counted: 40, Reached: 500,
	}
}

func (f fixture) put(now time.Time, list ...allocator.Adjustment) {
	f.Helper()
	if stale := must(f.Adjustments.Put(f.Context(), must(f.Adjustments.Version(f.Context())), list, now)); len(stale) > 0 {
		f.Fatalf("%v are stale", stale)
	}
}

func TestAFollowerGetsAllAdjustmentsAndThenTheChanges(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		first := balanceOf("acme", 1e18+1)
		f.put(noon, balanceOf("acme", 3), first)
		calls, other := make(chan []allocator.Adjustment, 2), f.reopened()
		defer loop.Start(func(ctx context.Context) {
			other.Adjustments.Follow(ctx, func(list []allocator.Adjustment) { calls <- list })
		})()
		first.Version = noon.UnixMicro()
		if got := <-calls; !reflect.DeepEqual(got, []allocator.Adjustment{first}) {
			f.Fatalf("at first: %+v", got)
		}
		f.put(noon.Add(-time.Hour), balanceOf("contoso", 4)) // by a process whose clock is behind
		if got := <-calls; len(got) != 1 || got[0].Extra != 4 {
			f.Fatalf("after a change: %+v", got)
		}
		if got := must(f.Adjustments.OfShard(f.Context(), first.Shard())); len(got) != 2 {
			f.Fatalf("of the shard: %+v", got)
		}
	})
}

func TestAnOlderAdjustmentNeverReplacesANewerOne(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		allowance := balanceOf("acme", 9)
		allowance.Period, allowance.Limit = 1, allocator.CeilingLimit(10, noon.UnixMicro(), noon.Add(time.Hour).UnixMicro())
		slow := must(f.Adjustments.Version(f.Context()))
		f.reopened().put(noon, balanceOf("acme", 2))
		list := []allocator.Adjustment{balanceOf("acme", 1), allowance, balanceOf("contoso", 3)}
		if stale := must(f.Adjustments.Put(f.Context(), slow, list, noon)); !slices.Equal(stale, []string{"acme"}) {
			f.Fatalf("stale: %v", stale)
		}
		keys := []allocator.Key{list[0].Key, list[1].Key, list[2].Key}
		if got := must(f.Adjustments.Get(f.Context(), keys)); len(got) != 2 || got[keys[0]].Extra != 2 || got[keys[2]].Extra != 3 {
			f.Fatalf("stored: %+v", got)
		}

		f.put(noon, allowance)
		if got := must(f.Adjustments.Get(f.Context(), keys)); got[keys[1]].Extra != 9 {
			f.Fatalf("after trying again: %+v", got)
		}
		f.put(noon.Add(3*time.Hour), list[0])
		if got := must(f.Adjustments.Get(f.Context(), keys)); len(got) != 2 {
			f.Fatalf("after the allowance has expired: %+v", got)
		}
	})
}
