package embedded

import (
	"context"
	"time"

	"github.com/sourcegraph/conc"
)

// background runs loop until stop is called. Stop waits for it, and raises its
// panic if it had one.
func background(loop func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var group conc.WaitGroup
	group.Go(func() {
		defer cancel()
		loop(ctx)
	})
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
