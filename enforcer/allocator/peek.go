package allocator

import "math"

// Count is a key, and the limit under which it is read.
type Count struct {
	Key   Key
	Limit Limit
}

// Shard returns the shard that keeps the count.
func (c *Count) Shard() ShardID { return shardOf(c.Key.ID, c.Limit.Kind) }

// Peek returns what is left of a count, with what nodes held unspent when they last reported. It changes nothing.
func (s *Shard) Peek(c Count, nowUS int64) int64 {
	kept := s.accounts[c.Key]
	if kept == nil || kept.limit.Kind != c.Limit.Kind {
		kept = s.wakened(c.Key, &c.Limit, nowUS)
	}
	a := *kept
	a.updateLimit(&c.Limit, math.MaxUint64, nowUS)
	a.refill(nowUS)
	return max(a.level+a.out, 0)
}
