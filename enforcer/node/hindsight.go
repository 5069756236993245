package node

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// hindsightBudget bounds how long reading old snapshots may delay a start.
const hindsightBudget = 30 * time.Second

// hindsight finds the snapshots that decided the records in a spool. Under
// today's, a record could be charged to a limit that its request never met.
type hindsight struct {
	follower *follower
	recall   func(context.Context, nodewire.Ask, uint64, func(nodewire.Update) error) error
	spent    time.Duration

	snapshot *rules.Snapshot // the last one found
	version  nodewire.Version
}

// at returns a snapshot by its number. Once that has failed, it returns the one in force.
func (h *hindsight) at(ctx context.Context, number uint64) *rules.Snapshot {
	f := h.follower
	if h.recall == nil {
		return f.snapshot
	}
	if number == h.version.Number {
		return h.snapshot
	}
	ctx, cancel := context.WithTimeout(ctx, hindsightBudget-h.spent)
	defer cancel()
	began := time.Now()
	err := h.recall(ctx, nodewire.Ask{Since: h.version, Services: f.services, Region: f.region}, number, h.take)
	if h.spent += time.Since(began); err != nil {
		f.log.Warn("the rules that decided some records cannot be read; the counters take those records under today's", "snapshot", number, "error", err)
		h.recall, h.snapshot = nil, f.snapshot
	}
	return h.snapshot
}

func (h *hindsight) take(u nodewire.Update) (err error) {
	if h.version = u.Version; u.Whole {
		h.snapshot, err = compileWhole(u, func(rules.Object) {})
		return err
	}
	objects, err := appendObjects(nil, u)
	if err == nil {
		h.snapshot, err = h.snapshot.Apply(u.Number, objects)
	}
	return err
}
