package api

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/store"
	"github.com/tollbook/tollbook/schemas"
)

type snapshotRequest struct {
	Since uint64 `query:"since" doc:"The snapshot that the node runs, or 0 for everything."`
}

type snapshotChanges struct {
	Number  uint64         `json:"number"`
	Objects []rules.Object `json:"objects"`
}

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

// NodeList is the nodes, and the snapshot that they should run.
type NodeList struct {
	Snapshot uint64       `json:"snapshot"`
	Nodes    []store.Node `json:"nodes"`
}

func (r *router) mountNodes() {
	handle(r, operation("GET /v1/nodes", "List the nodes, and the snapshot that each runs"), func(ctx context.Context, _ *struct{}) (out NodeList, err error) {
		out.Snapshot, out.Nodes, err = r.Rules.Nodes(ctx, r.Now())
		return out, err
	})
	handle(r, operation("GET /v1/snapshot", "Fetch what has changed since a snapshot", Node),
		func(ctx context.Context, in *snapshotRequest) (out snapshotChanges, err error) {
			out.Number, out.Objects, err = r.Rules.Changes(ctx, in.Since)
			return out, err
		})
	handle(r, operation("PUT /v1/streams/{stream}", "Register a stream", Node), func(ctx context.Context, in *registerRequest) (schemas.Stream, error) {
		if in.Body.ID != in.Stream {
			return schemas.Stream{}, huma.Error400BadRequest("the body names another stream than the path")
		}
		return in.Body.Stream, r.Books.Register(ctx, in.Body.Stream)
	})
	handle(r, operation("GET /v1/streams/{stream}/verified", "Ask how far the warehouse holds a stream", Node),
		func(ctx context.Context, in *streamRequest) (schemas.Verified, error) {
			return r.Books.Verified(ctx, in.Stream)
		})
}
