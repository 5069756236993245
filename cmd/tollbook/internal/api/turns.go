package api

import (
	"context"
	"time"
)

const (
	// routineAtOnce is half of the control store's connections. The calls that every
	// node repeats get no more, so that a fleet cannot keep a change waiting.
	routineAtOnce = 8
	turnLength    = 10 * time.Second
)

// turns holds a value for each call that is being served.
type turns chan struct{}

// inTurn serves calls in order of arrival. One that has begun outlives its caller,
// because cancelling a statement closes its connection, and a busy store would get busier.
func inTurn[In, Out any](t turns, serve func(context.Context, *In) (Out, error)) func(context.Context, *In) (Out, error) {
	return func(ctx context.Context, in *In) (out Out, err error) {
		select {
		case t <- struct{}{}:
			defer func() { <-t }()
		case <-ctx.Done():
			return out, ctx.Err()
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), turnLength)
		defer cancel()
		return serve(ctx, in)
	}
}
