package server

import (
	"context"
	"errors"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

var errStarting = errors.New("the server is still starting")

// gate returns what the API asks for the room in limits: the node if that counts alone, and else the allocators.
// It is nil if no gateway can be running. started is closed once the node and the allocator are there.
func (g *gatewayRole) gate(started <-chan struct{}) *api.Gate {
	if g.opts.alone() && !g.opts.has(Gateway) {
		return nil
	}
	source, transport := api.FromGateway, client.NewTransport(g.opts.Trust)
	if !g.opts.alone() {
		source = api.FromAllocators
	}
	return &api.Gate{Source: source, Left: func(ctx context.Context, counters []rules.Counter, st *rules.Standing, now time.Time) ([]int64, error) {
		select {
		case <-started:
		default:
			return nil, errStarting
		}
		if source == api.FromGateway {
			return g.node.Peek(counters, st), nil
		}
		counts := make([]allocator.Count, len(counters))
		for i, c := range counters {
			counts[i] = enforcer.FleetCount(c, st, now)
		}
		return g.allocator.Peek(ctx, counts, transport)
	}}
}
