package rules

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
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
