package portal

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// What the public listener of one process allows.
const (
	requestsPerSecond = 5
	requestBurst      = 60
	// A slot is the right to have a request running. One caller gets few, so that it cannot keep the others waiting.
	slotsPerCaller = 2
	totalSlots     = 8
	// answerTimeout includes the wait for a slot.
	answerTimeout = 10 * time.Second
	// These are for each page of a download.
	pageReadTimeout = time.Minute
	pageSendTimeout = 5 * time.Minute
	maxCallers      = 20_000
)

var errBusy = pageError{http.StatusTooManyRequests, "More was asked for in a short time than the portal allows."}

// throttle limits the rate and the concurrency of requests to the public listener, since each may query the warehouse.
type throttle struct {
	slots *semaphore.Weighted

	mu      sync.Mutex
	callers map[callerID]*caller
}

// callerID is a tenant or, for a request with no valid tenant's token, the client's network.
// Tenants behind one proxy therefore do not share a limit.
type callerID struct {
	tenant  string
	network netip.Prefix
}

type caller struct {
	rate  *rate.Limiter
	slots *semaphore.Weighted
}

func newThrottle() *throttle {
	return &throttle{slots: semaphore.NewWeighted(totalSlots), callers: map[callerID]*caller{}}
}

func (t *throttle) caller(r *http.Request, tenant string) *caller {
	id := callerID{tenant: tenant}
	if peer, err := netip.ParseAddrPort(r.RemoteAddr); tenant == "" && err == nil {
		address := peer.Addr().Unmap()
		id.network, _ = address.Prefix(min(address.BitLen(), 64)) // the length fits the address
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.callers[id] == nil {
		if len(t.callers) >= maxCallers {
			// Forget a random half of the callers. All that a forgotten caller gains is one new burst.
			maps.DeleteFunc(t.callers, func(callerID, *caller) bool { return len(t.callers) > maxCallers/2 })
		}
		t.callers[id] = &caller{rate.NewLimiter(requestsPerSecond, requestBurst), semaphore.NewWeighted(slotsPerCaller)}
	}
	return t.callers[id]
}

// acquire waits for one of the caller's slots and one of the process's, and returns a context that
// ends when the request's time is up. A request of no tenant runs no query, and so takes no slot.
func (t *throttle) acquire(w http.ResponseWriter, r *http.Request, tenant string) (_ context.Context, release func(), _ error) {
	c := t.caller(r, tenant)
	ctx, cancel := context.WithTimeout(r.Context(), answerTimeout)
	allowed := c.rate.Allow()
	if allowed && tenant == "" {
		return ctx, cancel, nil
	}
	if allowed && c.slots.Acquire(ctx, 1) == nil {
		if t.slots.Acquire(ctx, 1) == nil {
			leave := sync.OnceFunc(func() { t.slots.Release(1) })
			return api.WithTurns(ctx, t.turns(w, r, leave)), func() {
				leave()
				c.slots.Release(1)
				cancel()
			}, nil
		}
		c.slots.Release(1)
	}
	cancel()
	w.Header().Set("Retry-After", "2")
	return nil, nil, errBusy
}

// turns lets a download last as long as its pages keep coming. It keeps its caller's slot, and has one of the
// process's only while it reads a page, so that a slow client holds up no other tenant. leave frees the one that it began with.
func (t *throttle) turns(w http.ResponseWriter, r *http.Request, leave func()) api.Turn {
	return func(ctx context.Context) (context.Context, func(), error) {
		leave()
		connection, deadline := http.NewResponseController(w), time.Now().Add(pageReadTimeout+pageSendTimeout)
		_, _ = connection.SetReadDeadline(deadline), connection.SetWriteDeadline(deadline) // these fail only where there is no connection
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pageReadTimeout)
		stop := context.AfterFunc(r.Context(), cancel)
		err := t.slots.Acquire(ctx, 1)
		done := func() {
			stop()
			cancel()
		}
		if err != nil {
			done()
			return nil, nil, err
		}
		return ctx, func() {
			t.slots.Release(1)
			done()
		}, nil
	}
}

// withDeadlines keeps a client that sends or reads slowly from holding a slot.
func withDeadlines(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		connection, deadline := http.NewResponseController(w), time.Now().Add(2*answerTimeout)
		_, _ = connection.SetReadDeadline(deadline), connection.SetWriteDeadline(deadline) // these fail only where there is no connection
		next.ServeHTTP(w, r)
	}
}

// throttleAPI serves the API to tenants' tokens, within the throttle. Any other token gets the same answer as an unknown one.
func (s *site) throttleAPI(routes http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		refuse := func(status int, why string) { api.WriteProblem(w, huma.NewError(status, why)) }
		grant, err := s.Auth.Authenticate(r.Context(), api.BearerToken(r.Header.Get("Authorization")))
		if err != nil && !errors.Is(err, sqlrows.ErrNotFound) {
			refuse(http.StatusServiceUnavailable, "the token cannot be checked just now; try again")
			return
		}
		ctx, release, err := s.throttle.acquire(w, r, grant.Tenant)
		if err != nil {
			refuse(http.StatusTooManyRequests, "too many requests; wait for as long as Retry-After says")
			return
		}
		defer release()
		if grant.Role != tokens.RoleTenant {
			w.Header().Set("WWW-Authenticate", "Bearer")
			refuse(http.StatusUnauthorized, "this address takes a tenant's bearer token, and that is missing or not known, or has been revoked")
			return
		}
		routes.ServeHTTP(w, r.WithContext(api.As(ctx, grant)))
	}
}
