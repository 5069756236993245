package server

import (
	"context"
	"os"
	"runtime/debug"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// manyRequests in flight hold about 120 MB.
	manyRequests   = 2000
	leastGCPercent = 20
	lookEvery      = 250 * time.Millisecond
)

// limitGarbage collects sooner while many requests are in flight. By default Go lets garbage grow as large
// as all that is in use, which doubles what open streams take, although they make little of it.
// An operator's own GOGC is left alone.
func limitGarbage(ctx context.Context, inFlight func() int64) {
	if os.Getenv("GOGC") != "" {
		return
	}
	for loop.Pause(ctx, lookEvery, nil) {
		if inFlight() <= manyRequests {
			continue
		}
		usual := debug.SetGCPercent(100)
		for n := inFlight(); n > manyRequests && ctx.Err() == nil; n = inFlight() {
			debug.SetGCPercent(max(int(100*manyRequests/n), leastGCPercent))
			loop.Pause(ctx, lookEvery, nil)
		}
		debug.SetGCPercent(usual)
	}
}
