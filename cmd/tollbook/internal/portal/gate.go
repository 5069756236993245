package portal

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
)

// What the public listener of one process allows.
const (
	requestsPerSecond = 5
	requestBurst      = 60
	// A caller's share of the places is small, so that one cannot keep the others waiting.
	placesPerCaller = 2
	places          = 8
	// answerWithin includes the wait for a place.
	answerWithin = 10 * time.Second
	maxCallers   = 20_000
)

var errBusy = trouble{http.StatusTooManyRequests, "More was asked for in a short time than the portal allows."}

// gate bounds what the public can ask of the books.
type gate struct {
	places chan struct{}

	mu      sync.Mutex
	callers map[callerID]*caller
}

// callerID is a tenant or, for a request that has not shown itself to be one's, a network.
// Tenants behind one proxy therefore do not share a limit.
type callerID struct {
	tenant  string
	network netip.Prefix
}

type caller struct {
	rate   *rate.Limiter
	places chan struct{}
}

func newGate() *gate {
	return &gate{places: make(chan struct{}, places), callers: map[callerID]*caller{}}
}

func (g *gate) caller(r *http.Request, tenant string) *caller {
	id := callerID{tenant: tenant}
	if peer, err := netip.ParseAddrPort(r.RemoteAddr); tenant == "" && err == nil {
		address := peer.Addr().Unmap()
		id.network, _ = address.Prefix(min(address.BitLen(), 64)) // the length fits the address
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.callers[id] == nil {
		if len(g.callers) >= maxCallers {
			// Half go, in the map's random order. One that is forgotten gains a burst, and no more.
			maps.DeleteFunc(g.callers, func(callerID, *caller) bool { return len(g.callers) > maxCallers/2 })
		}
		g.callers[id] = &caller{rate.NewLimiter(requestsPerSecond, requestBurst), make(chan struct{}, placesPerCaller)}
	}
	return g.callers[id]
}

// enter waits for a place, and returns a context that ends when the request's time is up.
// A request of no tenant runs no query, and so takes no place.
func (g *gate) enter(w http.ResponseWriter, r *http.Request, tenant string) (_ context.Context, leave func(), _ error) {
	c := g.caller(r, tenant)
	ctx, cancel := context.WithTimeout(r.Context(), answerWithin)
	var held []chan struct{}
	leave = func() {
		for _, place := range held {
			<-place
		}
		cancel()
	}
	admitted := c.rate.Allow()
	for _, place := range []chan struct{}{c.places, g.places} {
		if !admitted || tenant == "" {
			break
		}
		select {
		case place <- struct{}{}:
			held = append(held, place)
		case <-ctx.Done():
			admitted = false
		}
	}
	if !admitted {
		leave()
		w.Header().Set("Retry-After", "2")
		return nil, nil, errBusy
	}
	return ctx, leave, nil
}

// impatient keeps a client that sends or reads slowly from holding a place.
func impatient(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		connection, deadline := http.NewResponseController(w), time.Now().Add(2*answerWithin)
		_, _ = connection.SetReadDeadline(deadline), connection.SetWriteDeadline(deadline) // these fail only where there is no connection
		next.ServeHTTP(w, r)
	}
}

// guardAPI lets tenants' tokens through the gate. Any other token is answered as an unknown one is.
func (s *site) guardAPI(routes http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		refuse := func(status int, why string) {
			w.Header().Set("Content-Type", "application/problem+json")
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(huma.NewError(status, why)) // a client that has left is past helping
		}
		grant, err := s.Authenticate(r.Context(), api.BearerToken(r.Header.Get("Authorization")))
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			refuse(http.StatusServiceUnavailable, "the token cannot be checked just now; try again")
			return
		}
		ctx, leave, err := s.gate.enter(w, r, grant.Tenant)
		if err != nil {
			refuse(http.StatusTooManyRequests, "too many requests; wait for as long as Retry-After says")
			return
		}
		defer leave()
		if grant.Role != api.Tenant {
			w.Header().Set("WWW-Authenticate", "Bearer")
			refuse(http.StatusUnauthorized, "this address takes a tenant's bearer token, and that is missing or not known, or has been revoked")
			return
		}
		routes.ServeHTTP(w, r.WithContext(api.As(ctx, grant)))
	}
}
