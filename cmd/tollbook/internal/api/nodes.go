package api

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/schemas"
)

type streamRequest struct {
	Stream string `path:"stream" maxLength:"64"`
}

type registerRequest struct {
	Stream string `path:"stream" maxLength:"64"`
	// Fields are only ever added, so a newer gateway may send more of them.
	Body struct {
		_ struct{} `additionalProperties:"true"`
		schemas.Stream
	}
}

type nodeReportRequest struct {
	Stream string `path:"stream" maxLength:"64"`
	Body   struct {
		_ struct{} `additionalProperties:"true"`
		nodewire.Report
	}
}

// NodeList is the nodes, and the snapshot that they should run.
type NodeList struct {
	Snapshot uint64       `json:"snapshot"`
	Nodes    []nodes.Node `json:"nodes"`

	Allocators []leaseserver.Member     `json:"allocators"`
	Shards     []leaseserver.ShardState `json:"shards"`
	HotTenants []books.TenantShare      `json:"hot_tenants"`
	Warnings   []string                 `json:"warnings"`
}

var errOtherStream = huma.Error400BadRequest("the body names another stream than the path")

// StreamReport returns what a node's report says of its streams.
func StreamReport(r nodewire.Report) proof.Report {
	earlier := slices.DeleteFunc(slices.Clone(r.Earlier), func(id string) bool { return !schemas.ValidStreamID(id) })
	return proof.Report{Stream: r.Stream, Earlier: earlier, TimeUS: r.TimeUS, Seq: r.Seq, Unrecorded: r.Unrecorded, Headroom: r.Headroom}
}

func mountNodes(r *router, b *Backend) {
	var hot hotCache
	mountHealth(r, b, &hot)
	handle(r, operation("GET /nodes", "List the nodes, and the snapshot that each runs"), func(ctx context.Context, _ *struct{}) (out NodeList, err error) {
		if err := addFleet(ctx, b, &hot, &out); err != nil {
			return out, err
		}
		// The nodes are read last, since they change fastest.
		out.Snapshot, out.Nodes, err = b.Nodes.List(ctx, b.Now())
		return out, err
	})
	report := operation("PUT /nodes/{stream}", "Report what a node runs", tokens.RoleNode)
	report.MaxBodyBytes = 256 << 10
	handle(r, report, func(ctx context.Context, in *nodeReportRequest) (none struct{}, err error) {
		if in.Body.Stream != in.Stream {
			return none, errOtherStream
		}
		b.Keeper.Reports.Take(StreamReport(in.Body.Report))
		if err = b.Nodes.Report(ctx, in.Body.Report, b.Now()); errors.Is(err, nodes.ErrTooMany) {
			err = huma.Error409Conflict(err.Error())
		}
		return none, err
	})
	handle(r, operation("PUT /streams/{stream}", "Register a stream", tokens.RoleNode), func(ctx context.Context, in *registerRequest) (schemas.Stream, error) {
		if in.Body.ID != in.Stream {
			return schemas.Stream{}, errOtherStream
		}
		return in.Body.Stream, b.Keeper.Streams.Register(ctx, in.Body.Stream)
	})
	handle(r, operation("GET /streams/{stream}/verified", "Ask how far the warehouse holds a stream", tokens.RoleNode),
		func(ctx context.Context, in *streamRequest) (schemas.Verified, error) {
			return b.Keeper.Streams.Verified(ctx, in.Stream)
		})
}

const (
	// A tenant is hot if it sent hotShare of the last minute's requests, and at least hotRequests.
	hotShare    = 0.03
	hotRequests = 100
	// A hot tenant is too small to burden anything below heavyRequests in a minute.
	heavyRequests = 6000
	// A shard is uneven if it gets twice the mean of the asks, at least unevenAsks a second, and half of them for one principal.
	unevenAsks = 100

	// hotTimeout is short, so that the nodes are still listed while the warehouse is down.
	hotTimeout = 2 * time.Second
	// An answer is kept keepPerRead times as long as it took, up to maxKeep.
	keepPerRead = 20
	maxKeep     = 10 * time.Second
)

// HotTenants returns the tenants with over 3% of the last minute's requests.
func HotTenants(ctx context.Context, warehouse *books.Warehouse, now time.Time) ([]books.TenantShare, error) {
	ctx, cancel := context.WithTimeout(ctx, hotTimeout)
	defer cancel()
	hot, err := warehouse.Traffic.Busiest(ctx, books.Range{FromUS: now.Add(-time.Minute).UnixMicro(), ToUS: now.UnixMicro()}, hotShare)
	return slices.DeleteFunc(hot, func(t books.TenantShare) bool { return t.Requests < hotRequests }), err
}

// hotCache spares a slow warehouse, and whoever polls the nodes while a change spreads.
type hotCache struct {
	last atomic.Pointer[hotAnswer]
}

type hotAnswer struct {
	tenants []books.TenantShare
	expires time.Time
}

func (c *hotCache) get(ctx context.Context, b *Backend) ([]books.TenantShare, error) {
	began := time.Now()
	if last := c.last.Load(); last != nil && began.Before(last.expires) {
		return last.tenants, nil
	}
	tenants, err := HotTenants(ctx, b.Warehouse, b.Now())
	if err == nil {
		c.last.Store(&hotAnswer{tenants, time.Now().Add(min(keepPerRead*time.Since(began), maxKeep))})
	}
	return tenants, err
}

// addFleet adds the allocators and their shards, the hot tenants, and warnings about both.
func addFleet(ctx context.Context, b *Backend, hot *hotCache, list *NodeList) (err error) {
	if list.Allocators, list.Shards, err = leaseserver.State(ctx, b.Control); err != nil {
		return err
	}
	unowned, uneven := shardWarnings(list.Allocators, list.Shards)
	list.Warnings = append(append([]string{}, unowned...), uneven...)
	if list.HotTenants, err = hot.get(ctx, b); err != nil {
		list.Warnings = append(list.Warnings, fmt.Sprint("hot tenants are not known: ", err))
	}
	if len(list.Allocators) > 0 { // on one machine, no part bears one tenant's load alone
		for _, t := range heavyTenants(list.HotTenants) {
			list.Warnings = append(list.Warnings, hotWarning(t))
		}
	}
	return nil
}

func heavyTenants(hot []books.TenantShare) []books.TenantShare {
	return slices.DeleteFunc(slices.Clone(hot), func(t books.TenantShare) bool { return t.Requests < heavyRequests })
}

func hotWarning(t books.TenantShare) string {
	return fmt.Sprintf("hot tenant: %q sent %.1f%% of the last minute's requests", t.Tenant, 100*t.Share)
}

func shardWarnings(members []leaseserver.Member, shards []leaseserver.ShardState) (ownerless, uneven []string) {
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
			ownerless = append(ownerless, fmt.Sprintf("%d shards of %s have no live allocator", unowned, name))
		}
		for _, s := range group {
			if s.AsksPerSecond >= max(2*asks/int64(len(group)), unevenAsks) && 2*s.TopAsksPerSecond >= s.AsksPerSecond {
				uneven = append(uneven, fmt.Sprintf("uneven shard: %q makes %d of the %d asks a second to shard %d of %s, where the mean is %d",
					s.Top, s.TopAsksPerSecond, s.AsksPerSecond, s.Shard, name, asks/int64(len(group))))
			}
		}
	}
	return ownerless, uneven
}
