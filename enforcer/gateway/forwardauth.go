package gateway

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	nginxRequestID = "X-Nginx-Request-Id"
	nginxTenant    = "X-Nginx-Tenant"
	forgedHeader   = "Tollbook-Forged"
	statusHeader   = "Tollbook-Status"
	outcomeHeader  = "Tollbook-Outcome"
	withholdHeader = "Tollbook-Withhold"

	// These keep an answer's header within the snippet's proxy_buffer_size of 32 KiB.
	// nginx takes a larger one for an outage, after the request has been recorded.
	nginxListBytes    = 14 << 10 // RateLimit-Policy and RateLimit together
	nginxProblemBytes = 16 << 10

	// answersKept is how many of nginx's requests are sure to be remembered. Twice as many may be.
	answersKept = 8192
)

// ForwardAuth returns the handler that other proxies ask before they serve a
// request, as [Checker.Check] describes. The request is given in X-Forwarded-Method,
// -Uri, -Host and -For. The path says how to answer.
//
//	/           200 with the limit headers, or else the response for the client
//	/caddy      the same, but the tenant header is ignored
//	/nginx      a refusal is 403, with Tollbook-Status and Tollbook-Problem
//	/nginx/all  the same, for a question with all of the client's headers; X-Nginx-Tenant stands for the tenant header
//
// At /nginx/all, a request with a Tollbook- header of the client's own is refused unless the query has
// drops_identity=on. If it has, the answer says Tollbook-Forged, in case nginx goes on to another location.
//
// A proxy that logs outcomes to a file asks at /outcomes or /caddy/outcomes, and nginx, which
// sends them by syslog, adds outcomes=on to its query. An allowed request's answer then has
// the token to log in Tollbook-Outcome.
//
// An allowed request's answer has [Answer.Identity], and [Answer.Withheld] in Tollbook-Withhold, with commas.
// Traefik can only replace a header with the answer's. With echo_keys in the query, that repeats the key headers that are not withheld.
//
// The query describes the proxy: key_headers=A,B, meter_headers=C,D, any_host and preflights set those fields of the
// [Question]. A client whose own query gets here, as Caddy's may, gains nothing by any of them.
// That is why Caddy announces outcomes by its path.
//
// A question that nginx repeats with the same X-Nginx-Request-Id gets the same
// answer, and is decided and recorded once.
func (g *Gateway) ForwardAuth() http.Handler { return &forwardAuth{checker: g.NewChecker()} }

type forwardAuth struct {
	checker *Checker
	recent  recentAnswers
}

func (f *forwardAuth) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if req.ContentLength != 0 {
		abandonBody(w)
	}
	snapshot, h := f.checker.gateway.enforcer.Snapshot(), req.Header
	q := Question{
		Peer: addressOf(req), Header: h,
		Host: h.Get("X-Forwarded-Host"), Method: h.Get("X-Forwarded-Method"), Target: h.Get("X-Forwarded-Uri"),
	}
	q.Tenant, q.GaveUp = callerOf(snapshot, q.Peer, h).Tenant, func() bool { return hasLeft(req.Context()) }
	path, query := req.URL.Path, req.URL.Query()
	allHeaders := path == "/nginx/all"
	if allHeaders {
		path, q.Tenant = "/nginx", h.Get(nginxTenant)
	}
	q.Preflights = query.Has("preflights")
	if q.AnyHost = query.Has("any_host"); query.Has("key_headers") {
		q.KeyHeaders = strings.Split(query.Get("key_headers"), ",")
	} else if path == "/nginx" {
		q.KeyHeaders = rules.DefaultKeyHeaders()
	}
	if allHeaders {
		// nginx could not keep a key in any other header from the upstream.
		for _, name := range snapshot.KeyHeaders() {
			if !hasHeader(q.KeyHeaders, name) {
				delete(h, name)
			}
		}
		if hasIdentityHeader(h) {
			q.PassesForgery = query.Get("drops_identity") != "on"
			w.Header().Set(forgedHeader, "yes")
		}
	}

	if query.Has("meter_headers") || path == "/nginx" {
		q.LoggedHeaders = strings.Split(query.Get("meter_headers"), ",")
	}
	if local, ok := req.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ok {
		q.AskedAt = local.AddrPort()
	}
	switch {
	case path == "/nginx" && query.Get("outcomes") == "on":
		q.Outcomes = Syslog
	case path == "/outcomes":
		q.Outcomes, path = LogFile, "/"
	case path == "/caddy/outcomes":
		q.Outcomes, path = LogFile, "/caddy"
	}

	var a Answer
	switch {
	case path == "/nginx" && h.Get(nginxRequestID) != "" && IsTrustedProxy(snapshot, q.Peer):
		a = f.recent.once(fingerprint(h.Get(nginxRequestID), keyOf(snapshot, h), &q), func() Answer { return forNginx(f.checker.Check(q), query.Has("with_402")) })
	case path == "/nginx":
		a = forNginx(f.checker.Check(q), query.Has("with_402"))
	case path == "/caddy":
		// Caddy passes on all the client's headers, and before 2.7 can drop them only
		// by name, which a snippet cannot know.
		q.Tenant = ""
		a = f.checker.Check(q)
	case path == "/" || !IsTrustedProxy(snapshot, q.Peer):
		a = f.checker.Check(q)
	default:
		http.Error(w, "Forward-auth is at /nginx for nginx, at /caddy for Caddy, and at / for other proxies.", http.StatusNotFound)
		return
	}
	maps.Copy(w.Header(), a.Header)
	if a.Status == http.StatusNoContent { // a preflight's answer: any 2xx would let the request through
		w.Header().Set(statusHeader, strconv.Itoa(a.Status))
		a.Status = http.StatusForbidden
	}
	maps.Copy(w.Header(), a.Identity)
	if len(a.Withheld) > 0 {
		w.Header().Set(withholdHeader, strings.Join(a.Withheld, ","))
	}
	if a.Status == http.StatusOK && query.Has("echo_keys") {
		// The query does not choose the headers, or a client could have its own Tollbook-Tenant repeated.
		for _, name := range slices.Concat(snapshot.KeyHeaders(), rules.DefaultKeyHeaders()) {
			if !slices.Contains(a.Withheld, name) && !isIdentityHeader(name) {
				w.Header()[name] = h[name]
			}
		}
	}
	if a.OutcomeToken != "" {
		w.Header().Set(outcomeHeader, a.OutcomeToken)
	}
	w.WriteHeader(a.Status)
	_, _ = w.Write(a.Body) // the write fails only if the proxy has hung up
}

// forNginx restates a refusal for auth_request, which reads no body, and turns
// any status but 2xx, 401 and 403 into 500. A snippet that does not say with_402 would drop that status and its body, so it gets 429.
func forNginx(a Answer, with402 bool) Answer {
	policy, state := ownNames[1].sent, ownNames[2].sent
	if lists := slices.Concat(a.Header[policy], a.Header[state]); len(strings.Join(lists, "")) > nginxListBytes {
		delete(a.Header, policy)
		delete(a.Header, state)
	}
	if a.Status == http.StatusOK {
		return a
	}
	if p := new(problem); len(a.Body) > nginxProblemBytes && json.Unmarshal(a.Body, p) == nil {
		p.ViolatedPolicies = p.ViolatedPolicies[:min(len(p.ViolatedPolicies), 1)]
		a.Body, _ = json.Marshal(p) // strings and integers cannot fail
	}
	if a.Status == http.StatusPaymentRequired && !with402 {
		a.Status = http.StatusTooManyRequests
	}
	a.Header.Set(statusHeader, strconv.Itoa(a.Status))
	a.Header.Set("Tollbook-Problem", string(bytes.TrimSpace(a.Body)))
	// nginx closes the connection after an answer with a body, which it never reads. The 403 for an untrusted
	// peer keeps its body, since that peer may be a person with curl.
	if a.Status != http.StatusForbidden {
		a.Status, a.Body = http.StatusForbidden, nil
		a.Header.Del("Content-Length")
		a.Header.Del("Content-Type")
	}
	return a
}

// fingerprint identifies one of nginx's requests. It covers the caller and the
// target, so that a reused id can never borrow another's answer, and leaves out the
// method, which error_page changes to GET. It is a hash so that no key is kept.
func fingerprint(id, key string, q *Question) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q", []string{
		id, q.Peer.String(), key, q.Header.Get(authorization), q.Header.Get(forwardedFor), q.Tenant, q.Host, q.Target,
	}))
}

// recentAnswers remembers answers in two generations, and forgets the older when the newer is full.
type recentAnswers struct {
	mu           sync.Mutex
	newer, older map[[sha256.Size]byte]func() Answer
}

// once returns the answer remembered under key, waiting for it if need be, or else calls answer.
// An answer that came too late is forgotten, so that nginx's next try is decided.
func (r *recentAnswers) once(key [sha256.Size]byte, answer func() Answer) Answer {
	r.mu.Lock()
	known := r.newer[key]
	if known == nil {
		known = r.older[key]
	}
	if known == nil {
		if r.newer == nil || len(r.newer) == answersKept {
			r.older, r.newer = r.newer, map[[sha256.Size]byte]func() Answer{}
		}
		known = sync.OnceValue(answer)
		r.newer[key] = known
	}
	r.mu.Unlock()
	a := known()
	if a.late {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.newer, key)
		delete(r.older, key)
	}
	return a
}
