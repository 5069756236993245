package node

import (
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
)

// Enforcer lets a benchmark time decisions alone, and a test see the snapshot.
func (n *Node) Enforcer() *enforcer.Enforcer { return n.enforcer }

// PublishCounts writes the counter report now.
func (n *Node) PublishCounts() { n.publishCounts() }

// SetClock gives a node a clock of its own.
func (o *Options) SetClock(c *clock.Clock) { o.clock = c }

// FollowRewind does now what the node does within a second of its clock being set back.
func (n *Node) FollowRewind() { n.followRewind() }

// SkipRebuildWait ends the wait that follows a failure to write the cache.
func (n *Node) SkipRebuildWait() {
	c := n.follower.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failedAt = time.Time{}
}

// StartLoops lets a test start a loop that panics.
var StartLoops = loop.Start
