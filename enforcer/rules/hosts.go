package rules

import "strings"

// hosts finds the services that may take a request.
type hosts struct {
	byName map[string]*service
	// others take every other host: the services that list none or, if all list
	// some, all of them, so that leaving out the host leaves no limit behind.
	others []*service
}

func newHosts(services []*service) hosts {
	h := hosts{byName: map[string]*service{}}
	for _, svc := range services {
		for _, host := range svc.source.Hosts {
			h.byName[hostName(host)] = svc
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
	for _, c := range []byte(host[:min(len(host), maxNameBytes+1)]) { // cut, it is still longer than any name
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
func (s *Snapshot) Route(host, method, path string) *Endpoint {
	if len(s.hosts.byName) > 0 {
		var name [maxNameBytes + 1]byte
		if svc := s.hosts.byName[string(appendHostName(name[:0], host))]; svc != nil {
			return svc.route(method, path)
		}
	}
	best := s.hosts.others[0].route(method, path)
	for _, svc := range s.hosts.others[1:] {
		if e := svc.route(method, path); e.outranks(best) {
			best = e
		}
	}
	return best
}

func (e *Endpoint) outranks(other *Endpoint) bool {
	if e.takesTheRest() != other.takesTheRest() {
		return other.takesTheRest()
	}
	return e.Cost > other.Cost
}
