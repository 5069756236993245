package leaseserver

import (
	"context"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control/adjustments"
	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestAnOwnerHasItsAdjustmentsAtOnceAndPassesOnATopUp(t *testing.T) {
	db := testengines.SQLite(t)
	_, err := controldb.Open(t.Context(), db)
	check(t, err)
	books, balance := adjustments.New(db), allocator.Adjustment{Limit: allocator.BalanceLimit(4e17, 4e17)}
	put := func(extra int64) {
		since, err := books.Version(t.Context())
		check(t, err)
		balance.Extra = extra
		_, err = books.Put(t.Context(), since, []allocator.Adjustment{balance}, time.Now())
		check(t, err)
	}
	put(3e17)

	s, _ := start(t, db, Options{Name: "a", Adjustments: adjustments.New(db)})
	web := httptest.NewServer(s)
	defer web.Close()
	api, err := client.New(web.URL, "node-token")
	check(t, err)
	conn, err := leasewire.Dial(t.Context(), api, "n", "")
	check(t, err)
	left, asked := make(chan int64, 2), false
	defer loop.Start(func(ctx context.Context) {
		_ = conn.Run(ctx, leasewire.Handlers{
			Notice: func(n *allocator.Notice) {
				if fence := n.Fences[balance.Shard()]; fence != 0 && !asked {
					asked = true
					conn.Call(&allocator.Call{Shard: balance.Shard(), Fence: fence, Seq: 1, Asks: []allocator.Ask{{Limit: balance.Limit, Born: 1, Need: 1}}})
				}
			},
			Reply: func(r *allocator.Reply) { left <- r.Grants[0].Others },
		})
	})()
	if got := <-left; got != 3e17 {
		t.Errorf("the first answer has %d left", got)
	}
	put(4e17)
	if got := <-left; got != 4e17 {
		t.Errorf("after the top-up the node is told of %d", got)
	}
}
