package rules

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// Endpoint is a compiled route.
type Endpoint struct {
	Service string
	API     string
	Cost    uint64
	Exempt  bool
	// ID is a hash of Service and API.
	ID     ID
	Meters []RouteMeter // by name
	// Capacity is the service's, or nil.
	Capacity *Capacity

	slots            *Quota
	serviceID, apiID ID
	depth            int       // slashes in the pattern
	segments         []string  // of the pattern, with "" for a wildcard
	subtree          bool      // the pattern ends in "/" or "{name...}"
	counted          *Endpoint // an exempt route's stand-in, for paths that only resolve to it
}

// RouteMeter is one of a route's own meters.
type RouteMeter struct {
	Name   string
	Header string // canonical, or empty if only a handler sets the meter
}

// hasMeter reports whether name is one of the route's own meters.
func (e *Endpoint) hasMeter(name string) bool {
	return slices.ContainsFunc(e.Meters, func(m RouteMeter) bool { return m.Name == name })
}

func newEndpoint(service string, capacity *Capacity, r Route) *Endpoint {
	e := &Endpoint{
		Service: service, API: r.API, Cost: 1, Capacity: capacity, serviceID: idOf(service), apiID: idOf(r.API),
		depth: strings.Count(r.API, "/"), subtree: strings.HasSuffix(r.API, "/") || strings.HasSuffix(r.API, "...}"),
	}
	e.ID = e.serviceID.with(e.apiID)
	if r.Cost != nil {
		e.Cost = uint64(*r.Cost)
	}
	if r.Concurrency > 0 {
		e.slots = newQuota(Limit{Concurrency: r.Concurrency}, schemas.ScopeConcurrency, routeSlots, byService|byAPI|byTenant)
		e.slots.id = e.slots.id.with(e.ID)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Meters)) {
		e.Meters = append(e.Meters, RouteMeter{name, http.CanonicalHeaderKey(r.Meters[name].Header)})
	}
	if r.Exempt {
		counted := *e
		e.Exempt, e.Cost, e.counted = true, 0, &counted
	}
	return e
}

// RecordedEndpoint returns an endpoint with the names and meters of a record, for
// [Snapshot.AppendCounters]. The record has its cost.
func RecordedEndpoint(r *schemas.Record) *Endpoint {
	e := newEndpoint(r.Service, nil, Route{API: r.API})
	for name := range r.Meters {
		e.Meters = append(e.Meters, RouteMeter{Name: name})
	}
	return e
}

func (e *Endpoint) takesTheRest() bool { return e.subtree && e.depth == 1 }

// narrows reports whether other is a subtree, and e a more exact route than it.
func (e *Endpoint) narrows(other *Endpoint) bool {
	return other.subtree && (!e.subtree || e.depth > other.depth)
}

// exact reports whether e matches p with nothing left over for a subtree.
func (e *Endpoint) exact(p string) bool {
	return !e.subtree || (strings.HasSuffix(p, "/") && strings.Count(p, "/") == e.depth)
}
