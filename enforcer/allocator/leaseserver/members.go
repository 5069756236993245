package leaseserver

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	beatEvery = 200 * time.Millisecond
	// deadAfter is how long another's beat must stand still, while this process's own gets through.
	deadAfter    = 3 * time.Second
	storeTimeout = 5 * time.Second
)

// seenBeat is a member's beat, and when it was first seen.
type seenBeat struct {
	beat int64
	at   time.Time
}

// assigner decides which shards the process owns. All members compute the same answer from the same rows.
// While they briefly disagree, the fences decide.
type assigner struct {
	*Server
	owners    conc.WaitGroup
	beats     map[string]seenBeat
	steppedAt time.Time
	joined    bool
}

func (s *Server) assignShards(ctx context.Context) {
	k := &assigner{Server: s}
	for failing := false; ; {
		err := k.step(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			s.opts.Logger.Warn("the allocator cannot reach the control store; it serves on, and ceilings last as long as their escrow", "error", err)
		}
		if failing = err != nil; !loop.Pause(ctx, beatEvery, nil) {
			break
		}
	}
	// The member's row is deleted last, or other members would take its shards before they are saved.
	k.owners.Wait()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
	defer cancel()
	if err := s.store.leave(ctx, s.self.ID); err != nil {
		s.opts.Logger.Warn("the allocator could not say that it has stopped", "error", err)
	}
}

func (k *assigner) step(running context.Context) error {
	ctx, cancel := context.WithTimeout(running, storeTimeout)
	defer cancel()
	if !k.joined {
		if err := k.store.join(ctx, &k.self); err != nil {
			return err
		}
		k.joined = true
	}
	k.self.beat++
	if err := k.store.beat(ctx, &k.self); err != nil {
		return err
	}
	members, shards, err := State(ctx, k.store.db)
	if err != nil {
		return err
	}
	if err := k.markSilentDead(ctx, members); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if !slices.EqualFunc(k.members, members, func(a, b Member) bool { return a.ID == b.ID && a.Alive == b.Alive }) {
		k.changed.Raise()
	}
	k.members = members
	for _, row := range shards {
		at := place{row.Region, row.Shard}
		o, mine := k.owned[at], assignedOwner(members, at) == k.self.ID
		switch {
		case o != nil && (!mine || row.Fence > o.fence):
			o.release()
		case o == nil && (row.Owner == k.self.ID || mine && !isAlive(members, row.Owner)):
			// A shard that could not be released is taken again too, since nobody else would touch it.
			// Going by the clock keeps fences rising even if the store is put back to a backup.
			o = &owned{Server: k.Server, place: at, fence: max(row.Fence+1, uint64(k.nowUS())), saveWanted: loop.NewSignal()}
			var owning context.Context
			owning, o.release = context.WithCancel(running)
			k.owned[at] = o
			k.owners.Go(func() { o.run(owning, row.Fence) })
		}
	}
	return nil
}

// markSilentDead marks the members whose beat has stood still for deadAfter. It counts only time in which the
// store was seen to work. Otherwise the first process to reach the store after an outage would take all the
// others for dead.
func (k *assigner) markSilentDead(ctx context.Context, members []Member) error {
	now, last := time.Now(), k.beats
	if now.Sub(k.steppedAt) > deadAfter/2 {
		last = nil
	}
	k.beats, k.steppedAt = map[string]seenBeat{}, now
	for i := range members {
		m := &members[i]
		seen, known := last[m.ID]
		if !known || seen.beat != m.beat {
			seen = seenBeat{m.beat, now}
		}
		if k.beats[m.ID] = seen; m.Alive && now.Sub(seen.at) >= deadAfter {
			if err := k.store.markDead(ctx, m); err != nil {
				return err
			}
			m.Alive = false
			k.opts.Logger.Warn("an allocator has died", "name", m.Name, "url", m.URL)
		}
	}
	return nil
}

func isAlive(members []Member, id string) bool {
	return slices.ContainsFunc(members, func(m Member) bool { return m.ID == id && m.Alive })
}

// candidates are the allocators of the shard's region, or of any for a global one. Stand-ins count only if there is none.
func candidates(members []Member, at place) []Member {
	var dedicated, standIns []Member
	for _, m := range members {
		if m.StandIn {
			standIns = append(standIns, m)
		} else if at.shard.Global() || m.Region == at.region {
			dedicated = append(dedicated, m)
		}
	}
	if len(dedicated) == 0 {
		dedicated = standIns
	}
	return slices.DeleteFunc(dedicated, func(m Member) bool { return !m.Alive })
}

func assignedOwner(members []Member, at place) string {
	alive := candidates(members, at)
	if len(alive) == 0 {
		return ""
	}
	return alive[int(at.shard)%len(alive)].ID
}

func (s *Server) serving() []*owned {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.owned))
}
