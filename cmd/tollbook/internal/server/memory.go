package server

import (
	"context"
	"os"
	"runtime/debug"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// manyRequests in flight hold about 200 MB.
	manyRequests   = 3000
	leastGCPercent = 30
)

// limitGarbage collects sooner while many requests are in flight. By default Go lets garbage grow as large
// as all that is in use, which doubles what open streams take, although they make little of it.
// An operator's own GOGC is left alone.
func limitGarbage(ctx context.Context, inFlight func() int64) {
	if os.Getenv("GOGC") != "" {
		return
	}
	for loop.Pause(ctx, 250*time.Millisecond, nil) {
		if inFlight() <= manyRequests {
			continue
		}
		usual := debug.SetGCPercent(100)
		for n := inFlight(); n > manyRequests && ctx.Err() == nil; n = inFlight() {
			debug.SetGCPercent(max(int(100*manyRequests/n), leastGCPercent))
			loop.Pause(ctx, time.Second, nil)
		}
		debug.SetGCPercent(usual)
	}
}
