package api

import (
	"context"
	"errors"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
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

func (r *router) mountNodes() {
	handle(r, operation("GET /v1/nodes", "List the nodes, and the snapshot that each runs"), func(ctx context.Context, _ *struct{}) (out NodeList, err error) {
		if out.Snapshot, out.Nodes, err = r.Nodes.List(ctx, r.Now()); err != nil {
			return out, err
		}
		return out, r.addFleet(ctx, &out)
	})
	report := operation("PUT /v1/nodes/{stream}", "Report what a node runs", Node)
	report.MaxBodyBytes = 256 << 10
	routine := make(turns, routineAtOnce)
	handle(r, report, inTurn(routine, func(ctx context.Context, in *nodeReportRequest) (none struct{}, err error) {
		if in.Body.Stream != in.Stream {
			return none, errOtherStream
		}
		if err = r.Nodes.Report(ctx, in.Body.Report, r.Now()); errors.Is(err, nodes.ErrTooMany) {
			err = huma.Error409Conflict(err.Error())
		}
		return none, err
	}))
	r.mountSnapshot()
	handle(r, operation("PUT /v1/streams/{stream}", "Register a stream", Node), func(ctx context.Context, in *registerRequest) (schemas.Stream, error) {
		if in.Body.ID != in.Stream {
			return schemas.Stream{}, errOtherStream
		}
		return in.Body.Stream, r.Keeper.Streams.Register(ctx, in.Body.Stream)
	})
	handle(r, operation("GET /v1/streams/{stream}/verified", "Ask how far the warehouse holds a stream", Node),
		inTurn(routine, func(ctx context.Context, in *streamRequest) (schemas.Verified, error) {
			return r.Keeper.Streams.Verified(ctx, in.Stream)
		}))
}
