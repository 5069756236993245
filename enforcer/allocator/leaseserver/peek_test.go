package leaseserver

import (
	"database/sql"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestAnyProcessLearnsWhatIsLeftFromTheOwner(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		control, owner := open(t, db, Options{Name: "control", StandIn: true}), open(t, db, Options{Name: "eu", Region: "eu"})
		port := httptest.NewServer(http.HandlerFunc(owner.ServePeek))
		defer port.Close()
		owner.self.URL = port.URL
		check(t, control.store.beat(t.Context(), &control.self))
		run(t, owner)
		await(t, owner, 16, 16)

		now := time.Now()
		counts := []allocator.Count{
			{Key: allocator.Key{ID: rules.ID{Lo: 1}, Period: 1}, Limit: allocator.CeilingLimit(1000, now.UnixMicro(), now.Add(time.Hour).UnixMicro())},
			{Key: allocator.Key{ID: rules.ID{Lo: 2}}, Limit: allocator.Limit{Kind: allocator.Rate, Size: 50, Rate: 1, PerUS: 24 * time.Hour.Microseconds()}},
		}
		for _, c := range counts { // a node reports that it has used 7
			owner.mu.RLock()
			o := owner.owned[placeOf("eu", c.Shard())]
			owner.mu.RUnlock()
			ask := allocator.Ask{Key: c.Key, Limit: c.Limit, Subject: &allocator.Subject{Policy: "p"}, Born: 1, Used: 7, Need: 1, Echo: -1}
			o.with(func(s *allocator.Shard) {
				s.Serve("node", &allocator.Call{Shard: c.Shard(), Fence: o.fence, Seq: 1, Asks: []allocator.Ask{ask}}, owner.nowUS())
			})
		}
		counts[0].Limit.Size = 2000 // the plan has changed since
		counts = append(counts, allocator.Count{Key: allocator.Key{ID: rules.ID{Lo: 3}}, Limit: allocator.Limit{Kind: allocator.Slots, Size: 4}})
		transport := client.NewTransport(nil)
		defer transport.Close()
		wantLeft := func(asker *Server, want ...int64) {
			t.Helper()
			testengines.Eventually(t, asker.opts.Name+" knows what is left", func() bool {
				left, err := asker.Peek(t.Context(), counts, transport)
				return err == nil && slices.Equal(left, want)
			})
		}
		wantLeft(owner, 1993, 43, 4)
		wantLeft(control, 1993, 43, 4)
		port.Close()
		wantLeft(control, Unknown, Unknown, Unknown)
	})
}
