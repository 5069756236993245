package embedded

import (
	"context"
	"time"

	"github.com/sourcegraph/conc"
)

// background runs loop until stop is called, which waits for it.
func background(loop func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var group conc.WaitGroup
	group.Go(func() { loop(ctx) })
	// conc holds a panic until Wait. Waiting from the start ends the process at
	// once, where it would otherwise run on with nothing watching its engines.
	go group.Wait()
	return func() {
		cancel()
		group.Wait()
	}
}

// pause waits for d, and reports whether ctx is still live.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
