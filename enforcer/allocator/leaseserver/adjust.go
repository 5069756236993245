package leaseserver

import (
	"context"

	"github.com/tollbook/tollbook/enforcer/allocator"
)

// followAdjustments gives each change to the shard that has its ceiling. A shard reads the earlier ones when it is loaded.
func (s *Server) followAdjustments(ctx context.Context) {
	if s.opts.Adjustments == nil {
		return
	}
	s.opts.Adjustments.Follow(ctx, func(changed []allocator.Adjustment) {
		var byShard [allocator.Shards][]allocator.Adjustment
		for _, a := range changed {
			byShard[a.Shard()] = append(byShard[a.Shard()], a)
		}
		for _, o := range s.serving() {
			o.adjust(byShard[o.shard])
		}
	})
}

func (o *owned) adjust(changed []allocator.Adjustment) {
	o.guard.Lock()
	defer o.guard.Unlock()
	if o.state == nil {
		if o.missed == nil {
			o.missed = map[allocator.Key]allocator.Adjustment{}
		}
		for _, a := range changed {
			o.missed[a.Key] = a
		}
		return
	}
	for _, a := range changed {
		o.state.Adjust(a, o.nowUS())
	}
	if o.state.SaveIsLate() {
		o.saveWanted.Raise()
	}
}
