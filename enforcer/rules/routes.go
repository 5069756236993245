package rules

import (
	"cmp"
	"net/http"
	"net/url"
	"path"
	"strings"
)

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

// router finds the route that ServeMux would, in trees of the same shape. ServeMux
// itself allocates, and can only look up an http.Request.
type router struct {
	methods   edges
	anyMethod node
	unmatched *Endpoint
	subtrees  bool // some subtree lies below "/", or some pattern ends in {$}
	capitals  bool // some pattern is not all in lower case
	// literal has the trees' answers for the paths that routes spell out, which spares most requests the walk.
	literal map[string][]answer
}

type answer struct {
	method   string
	endpoint *Endpoint
}

type node struct {
	literals edges
	folded   map[string][]*node // the literals again, by their labels in lower case
	wildcard *node
	here     *Endpoint // the route that ends at this node
	below    *Endpoint // the route for every path below it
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

// add puts a route in the trees. Its pattern must have passed checkPatterns.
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
			n, e.segments = n.wildcard, append(e.segments, "")
		default:
			label := unescape(segment)
			n, e.segments = r.addLiteral(n, label), append(e.segments, label)
		}
	}
	n.here, e.subtree = e, false
}

// addLiteral returns the parent's child with this label, which it makes if there is none.
func (r *router) addLiteral(parent *node, label string) *node {
	if child := parent.literals.find(label); child != nil {
		return child
	}
	if parent.folded == nil {
		parent.folded = map[string][]*node{}
	}
	child, folded := parent.literals.findOrAdd(label), string(appendFolded(nil, label))
	parent.folded[folded] = append(parent.folded[folded], child)
	r.capitals = r.capitals || folded != label
	return child
}

// cacheLiterals fills in r.literal. Call it once all routes have been added.
func (r *router) cacheLiterals(routes []Route) {
	literal := map[string][]answer{}
	for _, route := range routes {
		method, p := splitPattern(route.API)
		method = cmp.Or(method, http.MethodGet)
		if !strings.Contains(p, "{") {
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
		segment, s.path = s.path[1:end], s.path[end:]
		if s.escaped {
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
			return stricterOf(e, other)
		}
	}
	return e
}

// stricterOf picks the route of a path that upstreams read in two ways. The client chose
// the spelling, so that must not get it a cheaper or a vaguer route.
func stricterOf(strict, other *Endpoint) *Endpoint {
	if other.Exempt {
		other = other.counted
	}
	switch {
	case other.isCatchAll() && !strict.Exempt:
		return strict
	case strict.isCatchAll(), other.Cost > strict.Cost, other.Cost == strict.Cost && strict.subtree:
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

// pathOfTarget takes a request target in any form that the wire or a log has.
func pathOfTarget(target string) string {
	p, _, _ := strings.Cut(target, "?")
	if !strings.HasPrefix(p, "/") {
		if _, authority, absolute := strings.Cut(p, "://"); absolute {
			_, p, _ = strings.Cut(authority, "/")
		}
		p = "/" + p
	}
	return p
}

// route returns the route of a target as it is written. [router.respell] tries other spellings.
func (r *router) route(method, target string) *Endpoint {
	for _, a := range r.literal[target] {
		if a.method == method {
			return a.endpoint
		}
	}
	if isSimple(target) {
		return r.lookup(method, spelling{path: target})
	}
	p := pathOfTarget(target)
	s := spelling{path: p, escaped: strings.IndexByte(p, '%') >= 0}
	plain := isClean(p)
	if !plain {
		s.path = clean(p)
	}
	e := r.lenient(method, s)
	if s.escaped {
		// Some servers decode first, so that %2F separates and %2e%2e climbs.
		if decoded := unescape(p); !isClean(decoded) || strings.Count(decoded, "/") != strings.Count(p, "/") {
			e, plain = stricterOf(e, r.lenient(method, spelling{path: clean(decoded)})), false
		}
	}
	if e.Exempt && !plain {
		return e.counted // an upstream that does not clean paths may serve something else
	}
	return e
}
