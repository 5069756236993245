// Package loop starts, wakes and stops the goroutines that do a package's background work.
package loop

import (
	"context"
	"time"

	"github.com/sourcegraph/conc/pool"
)

// Run returns when all the loops have. A panic in one ends the others' context, and is then raised here.
func Run(ctx context.Context, loops ...func(context.Context)) {
	running := pool.New().WithContext(ctx).WithCancelOnError()
	for _, loop := range loops {
		running.Go(func(ctx context.Context) error { loop(ctx); return nil })
	}
	_ = running.Wait() // the loops return no error
}

// Start runs the loops until stop, which waits for them. A panic in one ends the process.
func Start(loops ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		Run(ctx, loops...)
		close(stopped)
	}()
	return func() {
		cancel()
		<-stopped
	}
}

// Pause waits for d, or until early is raised, which may be nil. It reports false if ctx has ended.
func Pause(ctx context.Context, d time.Duration, early Signal) bool {
	select {
	case <-ctx.Done():
	case <-early:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// Signal wakes the loop that receives from it. Raising it twice is the same as raising it once.
type Signal chan struct{}

// NewSignal returns one that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never waits.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Lower undoes Raise.
func (s Signal) Lower() {
	select {
	case <-s:
	default:
	}
}
