package node

import (
	"time"

	"github.com/tollbook/tollbook/producer"
)

// Status is a node's state at one moment, for metrics. Its decisions are in [gateway.Gateway.Decisions].
type Status struct {
	Spool producer.Status
	// Snapshot is the one in force. Rejected is a later one that is not valid here, or 0.
	Snapshot, Rejected uint64
	// Confirmed is when Snapshot was last known to be the control plane's latest,
	// which it is every 10 s or sooner. Until then it is when the node opened.
	Confirmed time.Time
	// ShedLevels has each service with a capacity. See [enforcer.Enforcer.ShedLevel].
	ShedLevels map[string]float64
}

// Status returns the node's state.
func (n *Node) Status() Status {
	standing := n.follower.currentStanding()
	return Status{
		Spool: n.producer.Status(), Snapshot: standing.version.Number, Rejected: standing.rejected,
		Confirmed: *n.follower.confirmed.Load(), ShedLevels: n.enforcer.ShedLevels(n.clock.Now()),
	}
}
