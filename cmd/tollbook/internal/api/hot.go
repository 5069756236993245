package api

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
)

const (
	// A tenant is hot with this share of the last minute's requests, if they are enough to tell.
	hotShare    = 0.03
	hotRequests = 100
	// A shard is uneven with twice the mean of the asks, if they are enough to tell and half are one principal's.
	unevenAsks = 100

	// hotTimeout keeps a warehouse that is down from hiding the nodes.
	hotTimeout = 2 * time.Second
)

// HotTenants returns the tenants with over 3% of the last minute's requests.
func (b *Backend) HotTenants(ctx context.Context) ([]books.TenantShare, error) {
	ctx, cancel := context.WithTimeout(ctx, hotTimeout)
	defer cancel()
	now := b.Now()
	hot, err := b.Warehouse.Traffic.Busiest(ctx, books.Range{FromUS: now.Add(-time.Minute).UnixMicro(), ToUS: now.UnixMicro()}, hotShare)
	return slices.DeleteFunc(hot, func(t books.TenantShare) bool { return t.Requests < hotRequests }), err
}

// addFleet adds the allocators, and what is hot.
func (r *router) addFleet(ctx context.Context, list *NodeList) (err error) {
	if list.Allocators, list.Shards, err = leaseserver.State(ctx, r.Control); err != nil {
		return err
	}
	list.Warnings = shardWarnings(list.Allocators, list.Shards)
	if list.HotTenants, err = r.HotTenants(ctx); err != nil {
		list.Warnings = append(list.Warnings, fmt.Sprint("hot tenants are not known: ", err))
	}
	for _, t := range list.HotTenants {
		list.Warnings = append(list.Warnings, fmt.Sprintf("hot tenant: %q sent %.1f%% of the last minute's requests", t.Tenant, 100*t.Share))
	}
	return nil
}

func shardWarnings(members []leaseserver.Member, shards []leaseserver.ShardState) []string {
	warnings := []string{}
	for group := range slices.Chunk(shards, allocator.RegionShards) {
		name := fmt.Sprintf("region %q", group[0].Region)
		if group[0].Shard.Global() {
			name = "the ceilings"
		}
		var asks, unowned int64
		for _, s := range group {
			asks += s.AsksPerSecond
			if !slices.ContainsFunc(members, func(m leaseserver.Member) bool { return m.ID == s.Owner && m.Alive }) {
				unowned++
			}
		}
		if unowned > 0 && len(members) > 0 {
			warnings = append(warnings, fmt.Sprintf("%d shards of %s have no live allocator", unowned, name))
		}
		for _, s := range group {
			if s.AsksPerSecond >= max(2*asks/int64(len(group)), unevenAsks) && 2*s.TopAsksPerSecond >= s.AsksPerSecond {
				warnings = append(warnings, fmt.Sprintf("uneven shard: %q makes %d of the %d asks a second to shard %d of %s, where the mean is %d",
					s.Top, s.TopAsksPerSecond, s.AsksPerSecond, s.Shard, name, asks/int64(len(group))))
			}
		}
	}
	return warnings
}
