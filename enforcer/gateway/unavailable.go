package gateway

import (
	"sync"
	"time"
)

// unavailableFor is how long a gateway must answer no 503 to count as working again.
const unavailableFor = 30 * time.Second

// unavailability is the latest run of requests that the gateway itself answered with 503.
type unavailability struct {
	mu       sync.Mutex
	requests uint64
	why      string
	last     time.Time
}

func (u *unavailability) add(why string, now time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if now.Sub(u.last).Abs() > unavailableFor {
		u.requests = 0
	}
	u.requests, u.why, u.last = u.requests+1, why, now
}

// Unavailable returns how many requests the gateway has itself answered with 503 since it
// last went 30 s without doing so, and what it told the latest. An upstream's 503 does not count.
func (g *Gateway) Unavailable() (requests uint64, why string) {
	u := &g.unavailable
	u.mu.Lock()
	defer u.mu.Unlock()
	if g.now().Sub(u.last).Abs() > unavailableFor {
		return 0, ""
	}
	return u.requests, u.why
}
