package gateway

import (
	"sync/atomic"
	"time"
)

const (
	// A connection that fails after less idle time than this says nothing about a limit.
	shortestIdleLimit = time.Millisecond
	// idleLimitKept bounds the harm of a wrong guess, which is more connections being made.
	idleLimitKept = 10 * time.Minute
)

// idleLimit is a guess at how long an upstream keeps an idle connection.
//
// A request that arrives just as the upstream closes one meets a reset, and cannot be sent again. A client that calls at
// about that interval would meet it time after time. So after one such failure, connections of about that age are not used.
type idleLimit struct{ last atomic.Pointer[idleFailure] }

type idleFailure struct {
	idle time.Duration
	at   time.Time
}

// learn notes that a connection failed when it was used after so long.
func (l *idleLimit) learn(idle time.Duration) {
	if idle >= shortestIdleLimit {
		l.last.Store(&idleFailure{idle, time.Now()})
	}
}

// isNear reports whether a connection that has been idle for so long may be about to close. One
// that is still open far past the guess has shown that the guess does not hold for it.
func (l *idleLimit) isNear(idle time.Duration) bool {
	f := l.last.Load()
	return f != nil && idle >= f.idle/2 && idle <= 2*f.idle && time.Since(f.at) < idleLimitKept
}
