package rules

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// checkPatterns leaves syntax and conflicts to net/http, which defines them.
func checkPatterns(list place, routes []Route) {
	mux := http.NewServeMux()
	for i, r := range routes {
		at := list.index(i).at("api")
		method, p := splitPattern(r.API)
		switch {
		case len(r.API) > maxNameBytes || strings.ContainsFunc(r.API, unprintable) || !strings.HasPrefix(p, "/"):
			at.failf(`%.60q is not a route; write an optional method and a path in at most %d bytes, such as "GET /v1/users/{id}"`, r.API, maxNameBytes)
		case method != strings.ToUpper(method):
			at.failf("methods are case-sensitive; write %s", strings.ToUpper(method))
		case strings.Contains(p, "?") || strings.HasSuffix(p, "/*"):
			at.failf("a route has no query and no *; use {name} for one segment, or end it with / for all below")
		case !isClean(p):
			at.failf("paths are cleaned before they are matched, so no request matches %q; remove //, . and ..", p)
		default:
			if err := register(mux, r.API); err != nil {
				at.failf("%v", err)
			}
		}
	}
}

var registeredAt = regexp.MustCompile(` \(registered at .*?:\d+\)`)

// register turns the panic with which ServeMux refuses a pattern into an error.
func register(mux *http.ServeMux, pattern string) (err error) {
	defer func() {
		if refusal := recover(); refusal != nil {
			err = fmt.Errorf("%s", strings.Join(strings.Fields(registeredAt.ReplaceAllString(fmt.Sprint(refusal), "")), " "))
		}
	}()
	mux.Handle(pattern, http.NotFoundHandler())
	return nil
}

func splitPattern(pattern string) (method, p string) {
	if method, p, ok := strings.Cut(pattern, " "); ok {
		return method, strings.TrimLeft(p, " ")
	}
	return "", pattern
}

func isClean(p string) bool {
	for i := range len(p) - 1 {
		if p[i] == '/' && p[i+1] <= '/' {
			if segment, _, more := strings.Cut(p[i+1:], "/"); segment == "." || segment == ".." || (segment == "" && more) {
				return false
			}
		}
	}
	return true
}

// clean is ServeMux's cleaning, which keeps a trailing slash.
func clean(p string) string {
	cleaned := path.Clean(p)
	if cleaned != "/" && strings.HasSuffix(p, "/") {
		cleaned += "/"
	}
	return cleaned
}

// unescape leaves a malformed escape as it is, as ServeMux does.
func unescape(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		return plain
	}
	return s
}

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
	subtree          bool      // the pattern ends in "/" or "{name...}"
	counted          *Endpoint // an exempt route's stand-in, for paths that only resolve to it
}

// RouteMeter is one of a route's own meters.
type RouteMeter struct {
	Name   string
	Header string // canonical, or empty if only a handler sets the meter
}

// HasMeter reports whether name is one of the route's own meters.
func (e *Endpoint) HasMeter(name string) bool {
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
		e.slots = newQuota(Limit{Concurrency: r.Concurrency}, schemas.ScopeConcurrency, RouteSlots, byService|byAPI|byTenant)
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

func (e *Endpoint) takesTheRest() bool { return e.subtree && e.depth == 1 }

// exact reports whether e matches p with nothing left over for a subtree.
func (e *Endpoint) exact(p string) bool {
	return !e.subtree || (strings.HasSuffix(p, "/") && strings.Count(p, "/") == e.depth)
}

// router finds the route that ServeMux would, which allocates and has no
// look-up apart from an http.Request. Its trees have the same shape as ServeMux's.
type router struct {
	methods   edges
	anyMethod node
	unmatched *Endpoint
	subtrees  bool // some subtree lies below "/", or some pattern ends in {$}
	// literal has the trees' answers for the paths that routes spell out, which spares most requests the walk.
	literal map[string][]answer
}

type answer struct {
	method   string
	endpoint *Endpoint
}

type node struct {
	literals edges
	wildcard *node
	here     *Endpoint
	below    *Endpoint
}

// edges are a node's children. A few are faster to scan than to hash.
type edges struct {
	few  []edge
	many map[string]*node
}

type edge struct {
	label string
	to    *node
}

func (es *edges) find(label string) *node {
	if len(es.few) > 8 {
		return es.many[label]
	}
	for _, e := range es.few {
		if e.label == label {
			return e.to
		}
	}
	return nil
}

func (es *edges) findOrAdd(label string) *node {
	if es.many == nil {
		es.many = map[string]*node{}
	}
	if es.many[label] == nil {
		es.many[label] = &node{}
		es.few = append(es.few, edge{label, es.many[label]})
	}
	return es.many[label]
}

// add takes a pattern that checkPatterns accepted.
func (r *router) add(e *Endpoint) {
	method, p := splitPattern(e.API)
	n := &r.anyMethod
	if method != "" {
		n = r.methods.findOrAdd(method)
	}
	for segment := range strings.SplitSeq(p[1:], "/") {
		switch {
		case segment == "" || strings.HasSuffix(segment, "...}") && segment[0] == '{':
			n.below, r.subtrees = e, r.subtrees || e.depth > 1
			return
		case segment == "{$}":
			n, r.subtrees = n.literals.findOrAdd("/"), true
		case segment[0] == '{':
			if n.wildcard == nil {
				n.wildcard = &node{}
			}
			n = n.wildcard
		default:
			n = n.literals.findOrAdd(unescape(segment))
		}
	}
	n.here, e.subtree = e, false
}

// answerLiterals follows the last add.
func (r *router) answerLiterals(routes []Route) {
	literal := map[string][]answer{}
	for _, route := range routes {
		method, p := splitPattern(route.API)
		if method = cmp.Or(method, http.MethodGet); !strings.Contains(p, "{") {
			literal[p] = append(literal[p], answer{method, r.route(method, p)})
		}
	}
	r.literal = literal
}

// spelling is a clean path, and how to read it.
type spelling struct {
	path    string
	escaped bool // it has percent-escapes
	slash   bool // read it as if a slash followed
}

func (n *node) match(s spelling) *Endpoint {
	if n == nil {
		return nil
	}
	segment := "/"
	switch {
	case s.path == "" && !s.slash:
		return n.here
	case s.path == "" || s.path == "/":
		s = spelling{}
	default:
		end := 1
		for end < len(s.path) && s.path[end] != '/' {
			end++
		}
		if segment, s.path = s.path[1:end], s.path[end:]; s.escaped {
			segment = unescape(segment)
		}
	}
	if e := n.literals.find(segment).match(s); e != nil {
		return e
	}
	if segment != "/" {
		if e := n.wildcard.match(s); e != nil {
			return e
		}
	}
	return n.below
}

func (r *router) match(method string, s spelling) *Endpoint {
	if e := r.methods.find(method).match(s); e != nil {
		return e
	}
	if method == http.MethodHead {
		if e := r.methods.find(http.MethodGet).match(s); e != nil {
			return e
		}
	}
	if e := r.anyMethod.match(s); e != nil {
		return e
	}
	return r.unmatched
}

// lookup is ServeMux's answer for a clean path, or where it would redirect to.
func (r *router) lookup(method string, s spelling) *Endpoint {
	e := r.match(method, s)
	if e.subtree && r.subtrees && !strings.HasSuffix(s.path, "/") {
		s.slash = true
		if root := r.match(method, s); !root.subtree || root.depth == strings.Count(s.path, "/")+1 {
			return root
		}
	}
	return e
}

// lenient is lookup, but reads /v1/users/ as /v1/users, as many servers do,
// unless a route is written for the former.
func (r *router) lenient(method string, s spelling) *Endpoint {
	e := r.lookup(method, s)
	if len(s.path) > 1 && strings.HasSuffix(s.path, "/") && !e.exact(s.path) {
		s.path = s.path[:len(s.path)-1]
		if other := r.match(method, s); !other.subtree {
			return choose(e, other)
		}
	}
	return e
}

// choose settles a path that upstreams read in two ways. The caller picked the
// spelling, so it must not buy a cheaper or a vaguer route.
func choose(strict, other *Endpoint) *Endpoint {
	if other.Exempt {
		other = other.counted
	}
	switch {
	case other.takesTheRest() && !strict.Exempt:
		return strict
	case strict.takesTheRest(), other.Cost > strict.Cost, other.Cost == strict.Cost && strict.subtree:
		return other
	}
	return strict
}

// isSimple reports whether a target is a path that can be read in only one way, as most are.
func isSimple(target string) bool {
	last := byte(0)
	for _, c := range []byte(target) {
		if c == '?' || c == '%' || last == '/' && (c == '/' || c == '.') {
			return false
		}
		last = c
	}
	return last != '/' && target != "" && target[0] == '/'
}

// route takes a request target in any form that the wire or a log has.
func (r *router) route(method, target string) *Endpoint {
	for _, a := range r.literal[target] {
		if a.method == method {
			return a.endpoint
		}
	}
	if isSimple(target) {
		return r.lookup(method, spelling{path: target})
	}
	p, _, _ := strings.Cut(target, "?")
	if !strings.HasPrefix(p, "/") {
		if _, authority, absolute := strings.Cut(p, "://"); absolute {
			_, p, _ = strings.Cut(authority, "/")
		}
		p = "/" + p
	}
	s := spelling{path: p, escaped: strings.IndexByte(p, '%') >= 0}
	plain := isClean(p)
	if !plain {
		s.path = clean(p)
	}
	e := r.lenient(method, s)
	if s.escaped {
		// Some servers decode first, so that %2F separates and %2e%2e climbs.
		if decoded := unescape(p); !isClean(decoded) || strings.Count(decoded, "/") != strings.Count(p, "/") {
			e, plain = choose(e, r.lenient(method, spelling{path: clean(decoded)})), false
		}
	}
	if e.Exempt && !plain {
		return e.counted // an upstream that does not clean paths may serve something else
	}
	return e
}
