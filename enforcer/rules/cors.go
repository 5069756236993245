package rules

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/rs/cors"

	"github.com/tollbook/tollbook/internal/strictjson"
)

const (
	maxCORSEntries    = 1000 // in each list
	defaultCORSMaxAge = 10 * time.Minute
	anyOrigin         = "*"
)

// CORS says which web pages may call a service. With it the gateway answers browsers' preflights, and the upstream sees none.
type CORS struct {
	// Origins are such as https://app.example.org or https://*.example.org, or "*" for any.
	Origins strictjson.List[string] `json:"origins"`
	// Methods that a page may use. Empty means GET, HEAD, POST, PUT, PATCH and DELETE, and any that a route names.
	Methods strictjson.List[string] `json:"methods,omitempty"`
	// Headers that a page may send. Empty means any.
	Headers strictjson.List[string] `json:"headers,omitempty"`
	// Expose lists the response's headers that a page may read, besides the gateway's own.
	Expose strictjson.List[string] `json:"expose,omitempty"`
	// Credentials lets a page send cookies and client certificates.
	Credentials bool `json:"credentials,omitempty"`
	// MaxAge is how long a browser may remember the answer to a preflight. Nil means 10 minutes.
	MaxAge *Duration `json:"max_age,omitempty"`
}

func (c *CORS) check(p place) {
	if max(len(c.Origins), len(c.Methods), len(c.Headers), len(c.Expose)) > maxCORSEntries {
		p.failf("each list takes at most %d entries", maxCORSEntries)
		return
	}
	if len(c.Origins) == 0 {
		p.at("origins").failf(`list the origins of the pages that may call, such as https://app.example.org, or "*" for any`)
	}
	for i, origin := range c.Origins {
		switch {
		case origin == anyOrigin && c.Credentials:
			p.at("origins").index(i).failf(`"*" with credentials would let any site act with a visitor's cookies; list the origins`)
		case origin != anyOrigin && asBrowsersSend(origin) == "":
			p.at("origins").index(i).failf("%.60q is not an origin; write one in ASCII and with no path, such as https://app.example.org or https://*.example.org", origin)
		}
	}
	for i, method := range c.Methods {
		if !token.MatchString(method) || method == "*" {
			p.at("methods").index(i).failf("%.40q is not a method; write one such as POST, or leave methods out", method)
		}
	}
	for i, name := range c.Headers {
		p.at("headers").index(i).header(name)
	}
	for i, name := range c.Expose {
		p.at("expose").index(i).header(name)
	}
	if c.MaxAge != nil && time.Duration(*c.MaxAge) > day {
		p.at("max_age").failf("give 0s to 24h, which is the longest that any browser remembers a preflight")
	}
}

// asBrowsersSend returns an origin as it stands in the header Origin, or "" if it is none.
// An address that is copied from a browser has a trailing slash, and may have the scheme's own port.
func asBrowsersSend(origin string) string {
	origin = strings.ToLower(strings.TrimSuffix(origin, "/"))
	named := strings.Replace(origin, "://*.", "://any.", 1)
	u, err := url.Parse(named)
	if err != nil || u.Hostname() == "" || named != u.Scheme+"://"+u.Host || strings.ContainsFunc(named, func(r rune) bool { return r == '*' || r > '~' }) {
		return ""
	}
	if port := u.Port(); port == "" || u.Scheme == "https" && port == "443" || u.Scheme == "http" && port == "80" {
		return strings.TrimSuffix(origin, ":"+port)
	}
	return origin
}

// compileCORS returns nil for a service that leaves CORS to its upstream.
func (s *Service) compileCORS() *cors.Cors {
	c := s.CORS
	if c == nil {
		return nil
	}
	opts := cors.Options{AllowedHeaders: c.Headers, ExposedHeaders: c.Expose, AllowCredentials: c.Credentials, MaxAge: int(defaultCORSMaxAge.Seconds())}
	for _, origin := range c.Origins {
		if origin != anyOrigin {
			origin = asBrowsersSend(origin)
		}
		opts.AllowedOrigins = append(opts.AllowedOrigins, origin)
	}
	for _, method := range c.Methods {
		opts.AllowedMethods = append(opts.AllowedMethods, strings.ToUpper(method))
	}
	if len(c.Methods) == 0 {
		opts.AllowedMethods = []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}
		for _, r := range s.Routes {
			if method, _ := splitPattern(r.API); method != "" && !slices.Contains(opts.AllowedMethods, method) {
				opts.AllowedMethods = append(opts.AllowedMethods, method)
			}
		}
	}
	if len(c.Headers) == 0 {
		opts.AllowedHeaders = []string{"*"}
	}
	if c.MaxAge != nil {
		if opts.MaxAge = int(time.Duration(*c.MaxAge).Seconds()); opts.MaxAge == 0 {
			opts.MaxAge = -1 // the library's way to say 0
		}
	}
	return cors.New(opts)
}

// withCORS gives an endpoint its service's policy.
func (e *Endpoint) withCORS(policy *cors.Cors) *Endpoint {
	if e.CORS = policy; e.counted != nil {
		e.counted.CORS = policy
	}
	return e
}
