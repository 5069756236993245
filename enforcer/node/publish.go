package node

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/schemas"
)

const (
	publishEvery = 30 * time.Second
	// countBytes is about what an anonymous caller's count takes in the spool.
	countBytes         = 256
	maxAnonymousCounts = 250_000
)

// publishCounts records what the counters saw since the last report. If the spool
// has no room for it, that interval's drift is unknown.
func (n *Node) publishCounts() {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	now := n.clock.Now()
	fromUS := n.publishedUS
	if fromUS > now.UnixMicro()+schemas.MaxSkewUS { // the clock was set back
		fromUS = now.UnixMicro()
	}
	n.publishedUS = max(fromUS, now.UnixMicro())
	counts := n.enforcer.Report(now)
	err := n.checkAnonymous(counts)
	if err == nil {
		err = n.producer.Report(fromUS, n.publishedUS, counts)
	}
	if err != nil {
		n.opts.Logger.Warn("a counter report was dropped", "error", err)
	}
}

// checkAnonymous refuses a report whose counts of anonymous callers would take the spool or memory that
// tenants need. The whole report is dropped, because one without those counts would look like drift.
func (n *Node) checkAnonymous(counts []schemas.Count) error {
	var anonymous int64
	for i := range counts {
		if strings.HasPrefix(counts[i].Tenant, schemas.AnonymousPrefix) {
			anonymous++
		}
	}
	if most := min(n.producer.Spare()/countBytes, maxAnonymousCounts); anonymous > most && n.enforcer.Snapshot().HasTenants() {
		return fmt.Errorf("it has %d counts of anonymous callers, and there is room for %d", anonymous, most)
	}
	return nil
}

func (n *Node) publishOnTime(ctx context.Context) {
	for loop.Pause(ctx, publishEvery, nil) {
		n.publishCounts()
	}
}
