package rules

// This file holds what a service says about its upstreams: where they are, how long they may take, and the secrets that they need.

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/internal/strictjson"
)

// MaxUpstreams is the most upstreams that a service may have.
const MaxUpstreams = 64

const maxUpstreamHeaders = 32

// Upstreams are the URLs of the servers that share a service's requests. One is written by itself, and not as a list.
type Upstreams []string

// MarshalJSON implements [json.Marshaler].
func (u Upstreams) MarshalJSON() ([]byte, error) {
	if len(u) == 1 {
		return json.Marshal(u[0])
	}
	return json.Marshal([]string(u))
}

// UnmarshalJSON implements [json.Unmarshaler]. An empty text names no upstream.
func (u *Upstreams) UnmarshalJSON(data []byte) error {
	if string(data) == `""` {
		*u = nil
		return nil
	}
	return (*strictjson.List[string])(u).UnmarshalJSON(data)
}

func (u Upstreams) check(p place) {
	if len(u) > MaxUpstreams {
		p.failf("%d upstreams are too many; a service takes at most %d", len(u), MaxUpstreams)
		return
	}
	for i, text := range u {
		at := p
		if len(u) > 1 {
			at = p.index(i)
		}
		switch parsed, err := url.Parse(text); {
		case err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https":
			at.failf("give an http or https URL, such as http://127.0.0.1:9000")
		case strings.Contains(parsed.Host, ","):
			at.failf("write several upstreams as a list, such as [http://10.0.0.1:9000, http://10.0.0.2:9000]")
		case u[:i].has(text):
			at.failf("this upstream is listed twice; keep one")
		}
	}
}

func (u Upstreams) has(upstream string) bool {
	return slices.ContainsFunc(u, func(other string) bool { return sameUpstream(other, upstream) })
}

func sameUpstream(a, b string) bool {
	return strings.EqualFold(strings.TrimSuffix(a, "/"), strings.TrimSuffix(b, "/"))
}

// sharesUpstream reports whether some server gets the requests of both services. Those that name none go to
// byDefault or, if that is empty, each to one of its own.
func (s *Service) sharesUpstream(other *Service, byDefault string) bool {
	switch {
	case len(s.Upstream) == 0 && len(other.Upstream) == 0:
		return byDefault != ""
	case len(s.Upstream) == 0:
		return other.Upstream.has(byDefault)
	case len(other.Upstream) == 0:
		return s.Upstream.has(byDefault)
	}
	return slices.ContainsFunc(s.Upstream, other.Upstream.has)
}

func (p place) timeout(d *Duration) {
	if d != nil && *d <= 0 {
		p.failf("give a time above 0, such as 30s or 10m")
	}
}

// Secret says where each gateway finds the value of a header for the upstream. Exactly one of Env and File is set.
type Secret struct {
	Env  string `json:"env,omitempty"`  // the name of an environment variable
	File string `json:"file,omitempty"` // an absolute path
	// Prefix is a word that goes before the value, with a space between them, such as Bearer.
	Prefix string `json:"prefix,omitempty"`
}

var (
	variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,255}$`)
	secretPrefix = regexp.MustCompile(`^[-A-Za-z0-9]{0,32} ?$`)
)

// check quotes no value, because it may be the secret itself.
func (s Secret) check(p place) {
	switch {
	case (s.Env == "") == (s.File == ""):
		p.failf("give exactly one of env and file, as in {env: PROVIDER_AUTH}")
	case s.Env != "" && !variableName.MatchString(s.Env):
		p.at("env").failf("give the variable's name, such as PROVIDER_AUTH, with no $, and not its value")
	case s.File != "" && (!path.IsAbs(s.File) || path.Clean(s.File) != s.File || !isText(s.File) || strings.ContainsAny(s.File, `*=\`)):
		p.at("file").failf("give an absolute path with no .., * or =, such as /etc/tollbook/upstream/auth")
	}
	if !secretPrefix.MatchString(s.Prefix) {
		p.at("prefix").failf("give one word, such as Bearer")
	}
}

// connectionHeaders frame a request, or are the gateway's to set.
var connectionHeaders = []string{
	"Connection", "Content-Length", "Host", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "X-Request-Id",
}

func checkUpstreamHeaders(p place, headers map[string]Secret) {
	if len(headers) > maxUpstreamHeaders {
		p.failf("%d headers are too many; a service takes at most %d", len(headers), maxUpstreamHeaders)
		return
	}
	seen := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		at, canonical := p.at(name), http.CanonicalHeaderKey(name)
		switch at.header(name); {
		case slices.Contains(connectionHeaders, canonical) || strings.HasPrefix(canonical, "Tollbook-"):
			at.failf("the gateway sets %.40s itself; choose another header", canonical)
		case seen[canonical]:
			at.failf("%.40s is given twice, since case does not count in a header's name; keep one", canonical)
		}
		seen[canonical] = true
		headers[name].check(at)
	}
}
