package rules

import (
	"cmp"
	"flag"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestLookupAgreesWithServeMux(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pick := func(from ...string) string { return rapid.SampledFrom(from).Draw(t, "part") }
		mux, r := http.NewServeMux(), router{unmatched: newEndpoint("s", nil, Route{API: "/"})}
		var routes []Route
		for range 10 {
			pattern := pick("", "GET ", "HEAD ", "POST ") + pick("", "/a", "/{x}") + pick("", "/a", "/b", "/{y}") + pick("/a", "/b", "/", "/{$}", "/{z...}")
			if register(mux, pattern) == nil {
				r.add(newEndpoint("s", nil, Route{API: pattern}))
				routes = append(routes, Route{API: pattern})
			}
		}
		r.cacheLiterals(routes)
		for range 50 {
			method, p := pick("GET", "HEAD", "POST", "PUT"), ""
			for range rapid.IntRange(1, 4).Draw(t, "depth") {
				p += pick("/a", "/b", "/c", "/%61", "/", "/.", "/..", "/a%2Fb")
			}
			_, want := mux.Handler(httptest.NewRequest(method, "http://h"+p, nil))
			got := r.lookup(method, spelling{path: clean(p), escaped: true})
			if got.API != cmp.Or(want, "/") {
				t.Fatalf("%s %s: got %q, ServeMux has %q", method, p, got.API, want)
			}
			if plain := !strings.HasSuffix(p, "/") && !strings.Contains(p, "%2F"); plain && r.route(method, p) != got {
				t.Fatalf("%s %s: route and lookup differ", method, p)
			}
		}
	})
}

// TestMain gives the properties a fixed seed, which -rapid.seed overrides.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	m.Run()
}
