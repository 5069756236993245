package rules

import (
	"cmp"
	"strings"

	"github.com/rs/cors"

	"github.com/tollbook/tollbook/schemas"
)

// hosts finds the services that may take a request.
type hosts struct {
	byName map[string][]*service // one each
	// others take every other host: the services that list none or, if all list
	// some, all of them, so that a client cannot escape a limit by sending another host.
	others []*service
}

func newHosts(services []*service) hosts {
	h := hosts{byName: map[string][]*service{}}
	for _, svc := range services {
		for _, host := range svc.source.Hosts {
			h.byName[hostName(host)] = []*service{svc}
		}
		if len(svc.source.Hosts) == 0 {
			h.others = append(h.others, svc)
		}
	}
	if len(h.others) == 0 {
		h.others = services
	}
	return h
}

func hostName(host string) string { return string(appendHostName(nil, host)) }

// appendHostName appends a host in lower case, without its port or trailing dots.
func appendHostName(dst []byte, host string) []byte {
	if colon := strings.LastIndexByte(host, ':'); colon > strings.LastIndexByte(host, ']') {
		host = host[:colon]
	}
	host = strings.TrimRight(host, ".")
	for _, c := range []byte(host[:min(len(host), maxNameBytes+1)]) { // a host that is cut here is still too long to match any name
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		dst = append(dst, c)
	}
	return dst
}

// Route returns the endpoint of a request, whose path is escaped as on the
// wire. A request that matches no route gets one with the API "/".
//
// Where the host leaves several services, one with a route for the path goes
// before one that takes the rest, then the costlier route, then the first name.
// A path that is a pricier route in another case, or without its ;parameters or its
// suffix, gets that route.
func (s *Snapshot) Route(host, method, path string) *Endpoint {
	return s.RouteBehind("", host, method, path)
}

// RouteBehind is [Snapshot.Route] for a gateway that sends all services with no upstream of
// their own to defaultUpstream. If that is empty, each of them is taken to have its own.
//
// A client chooses its host. So where the host's service has only a subtree for the path,
// a pricier and more exact route of another service with the same upstream goes first.
func (s *Snapshot) RouteBehind(defaultUpstream, host, method, path string) *Endpoint {
	candidates := s.hosts.servicesOf(host)
	best, owner := candidates[0].route(method, path), candidates[0]
	for _, svc := range candidates[1:] {
		if e := svc.route(method, path); e.outranks(best) {
			best, owner = e, svc
		}
	}
	if s.firstRelease {
		return best
	}
	strict := best
	for _, svc := range candidates {
		if e := svc.respell(method, path, strict); e != strict {
			best = pricier(best, e)
		}
	}
	if best.subtree && len(candidates) < len(s.services) {
		return s.pricierOnUpstream(owner, defaultUpstream, method, path, best)
	}
	return best
}

func (h *hosts) servicesOf(host string) []*service {
	if len(h.byName) > 0 {
		var name [maxNameBytes + 1]byte
		if only := h.byName[string(appendHostName(name[:0], host))]; only != nil {
			return only
		}
	}
	return h.others
}

// pricierOnUpstream returns the priciest route that narrows subtree among the
// services that share an upstream with the owner, or else subtree.
func (s *Snapshot) pricierOnUpstream(owner *service, defaultUpstream, method, path string, subtree *Endpoint) *Endpoint {
	best := subtree
	for _, svc := range s.services {
		if svc != owner && svc.source.sharesUpstream(&owner.source, defaultUpstream) {
			if e := svc.respell(method, path, svc.route(method, path)); e.narrows(subtree) {
				best = pricier(best, e)
			}
		}
	}
	return best
}

func (e *Endpoint) outranks(other *Endpoint) bool {
	if e.isCatchAll() != other.isCatchAll() {
		return other.isCatchAll()
	}
	return e.Cost > other.Cost
}

// Endpoint is a compiled route.
type Endpoint struct {
	Service string
	API     string
	Cost    uint64
	Exempt  bool
	// ID is a hash of Service and API.
	ID ID
	// Meters and Dimensions are in order of name, and include those that Usage gives.
	Meters, Dimensions []RouteField
	Usage              UsageFormat
	// MaxInputTokens and MaxOutputTokens are the route's, or else the defaults.
	MaxInputTokens, MaxOutputTokens uint64
	// Timeout is the route's own, or nil.
	Timeout *Duration
	// Capacity is the service's, or nil.
	Capacity *Capacity
	// CORS is the service's policy for web pages, or nil if it leaves that to its upstream.
	CORS *cors.Cors

	slots            *Quota
	serviceID, apiID ID
	recorded         bool      // it was made from a record
	depth            int       // slashes in the pattern
	segments         []string  // of the pattern, with "" for a wildcard
	subtree          bool      // the pattern ends in "/" or "{name...}"
	counted          *Endpoint // of an exempt route: a copy that is counted, for paths that match only after cleaning
}

func newEndpoint(service string, capacity *Capacity, r Route) *Endpoint {
	e := &Endpoint{
		Service: service, API: r.API, Cost: 1, Timeout: r.Timeout, Capacity: capacity, serviceID: idOf(service), apiID: idOf(r.API),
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
	if r.readsResponse() {
		e.Usage, e.Meters, e.Dimensions = r.Usage, compileFields(r.Meters, r.Usage, usageMeters), compileFields(r.Dimensions, r.Usage, usageDimensions)
	}
	e.MaxInputTokens, e.MaxOutputTokens = uint64(cmp.Or(r.MaxInputTokens, DefaultMaxInputTokens)), uint64(cmp.Or(r.MaxOutputTokens, DefaultMaxOutputTokens))
	if r.Exempt {
		counted := *e
		e.Exempt, e.Cost, e.counted = true, 0, &counted
	}
	return e
}

// RecordedEndpoint returns an endpoint with the names and meters of a record, for [Snapshot.AppendCounters].
// The record has its cost, and its gate meters say which limits on money it was charged to.
func RecordedEndpoint(r *schemas.Record) *Endpoint {
	e := ReportingEndpoint(r)
	e.recorded = true
	return e
}

// ReportingEndpoint returns an endpoint with the names, meters and dimensions of a record that is yet to be priced.
func ReportingEndpoint(r *schemas.Record) *Endpoint {
	e := newEndpoint(r.Service, nil, Route{API: r.API})
	for name := range r.Meters {
		e.Meters = append(e.Meters, RouteField{Name: name})
	}
	for name := range r.Dimensions {
		e.Dimensions = append(e.Dimensions, RouteField{Name: name})
	}
	return e
}

func (e *Endpoint) isCatchAll() bool { return e.subtree && e.depth == 1 }

// narrows reports whether other is a subtree, and e a more exact route than it.
func (e *Endpoint) narrows(other *Endpoint) bool {
	return other.subtree && (!e.subtree || e.depth > other.depth)
}

// exact reports whether e matches p with nothing left over for a subtree.
func (e *Endpoint) exact(p string) bool {
	return !e.subtree || (strings.HasSuffix(p, "/") && strings.Count(p, "/") == e.depth)
}
