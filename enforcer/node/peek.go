package node

import "github.com/tollbook/tollbook/enforcer/rules"

// Peek returns what is left of each of a tenant's counters, on a node that counts alone.
func (n *Node) Peek(counters []rules.Counter, st *rules.Standing) []int64 {
	left, now := make([]int64, len(counters)), n.clock.Now()
	for i, c := range counters {
		left[i] = int64(n.enforcer.Peek(c, st, now))
	}
	return left
}
