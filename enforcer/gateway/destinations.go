package gateway

// This file keeps what the proxy knows of each service in step with the configuration.

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// destination is where a service's requests go, and with what.
type destination struct {
	pool    pool
	direct  bool // all of its upstreams are http://
	timeout *rules.Duration
	secrets *secretHeaders // nil if it has none
}

// destinations are a snapshot's, by service.
type destinations struct {
	snapshot  *rules.Snapshot
	byService map[string]*destination
}

func (p *proxy) destinations() map[string]*destination {
	if known := p.known.Load(); known.snapshot == p.gateway.enforcer.Snapshot() {
		return known.byService
	}
	p.updating.Lock()
	defer p.updating.Unlock()
	snapshot, known := p.gateway.enforcer.Snapshot(), p.known.Load()
	if known.snapshot != snapshot {
		next := &destinations{snapshot, map[string]*destination{}}
		for name, service := range snapshot.Services() {
			next.byService[name] = p.newDestination(name, service, known.byService[name])
		}
		p.known.Store(next)
		known = next
	}
	return known.byService
}

// newDestination keeps the health of the upstreams that the service had before. earlier is nil for a new service.
func (p *proxy) newDestination(name string, service rules.Service, earlier *destination) *destination {
	d := &destination{timeout: service.Timeout, direct: true}
	var had []*upstream
	if earlier != nil {
		had = earlier.pool.upstreams
		d.pool.turn.Store(earlier.pool.turn.Load())
	}
	for _, text := range upstreamsOf(service, p.opts.Upstream) {
		address, _ := url.Parse(text) // it has been validated
		u := &upstream{gateway: p.gateway, service: name, url: address}
		if i := slices.IndexFunc(had, func(u *upstream) bool { return *u.url == *address }); i >= 0 {
			u = had[i]
		}
		d.pool.upstreams, d.direct = append(d.pool.upstreams, u), d.direct && address.Scheme == "http"
	}
	if len(service.UpstreamHeaders) > 0 {
		d.secrets = p.newSecretHeaders(name, service)
	}
	return d
}

// admit returns the secrets to send with a request. If the request cannot be sent, it answers it. d may be nil.
func (d *destination) admit(r *response, in *http.Request) (secrets http.Header, ok bool) {
	switch {
	case d == nil || len(d.pool.upstreams) == 0:
		r.refuse(plainProblem(http.StatusBadGateway, "No upstream is configured for this service."))
	case d.secrets == nil, r.preflight:
		return nil, true
	case echoesRequest(in.Method):
		r.refuse(plainProblem(http.StatusMethodNotAllowed, "This service does not take TRACE requests."))
	default:
		if secrets = d.secrets.current(); secrets == nil {
			r.refuse(plainProblem(http.StatusBadGateway, "The gateway cannot read a secret in this service's upstream_headers, so it sent nothing. Its log says which."))
		}
	}
	return secrets, secrets != nil
}

// proxyOf returns a proxy of the gateway's that has an upstream for the service, or nil.
func (g *Gateway) proxyOf(service string) http.Handler {
	for p := range g.reverseProxies.Range {
		if d := p.(*proxy).destinations()[service]; d != nil && len(d.pool.upstreams) > 0 {
			return p.(*proxy)
		}
	}
	return nil
}

func upstreamsOf(service rules.Service, byDefault string) []string {
	if len(service.Upstream) == 0 && byDefault != "" {
		return []string{byDefault}
	}
	return service.Upstream
}

// timeoutOf returns the bound on the wait for a response's header, or 0 for none.
func (p *proxy) timeoutOf(route *rules.Endpoint, d *destination, over protocol) time.Duration {
	switch {
	case route.Timeout != nil:
		return time.Duration(*route.Timeout)
	case d.timeout != nil:
		return time.Duration(*d.timeout)
	case p.opts.ResponseTimeout != 0:
		return p.opts.ResponseTimeout
	case over == overGRPC:
		return 0 // a stream's header may come only with its first message, and a call has its client's deadline
	}
	return defaultResponseTimeout
}

// Upstreams returns the state of each upstream of the gateway's proxy.
func (g *Gateway) Upstreams() (states []UpstreamState) {
	for p := range g.reverseProxies.Range {
		for _, d := range p.(*proxy).destinations() {
			for _, u := range d.pool.upstreams {
				// URLs that differ only in their queries have one name, and a metric cannot be given twice.
				for _, state := range u.states() {
					if !slices.ContainsFunc(states, func(s UpstreamState) bool {
						return s.Service == state.Service && s.URL == state.URL && s.Protocol == state.Protocol
					}) {
						states = append(states, state)
					}
				}
			}
		}
	}
	return states
}

// UpstreamProblem names the upstreams that are dead and the services whose upstream_headers cannot be read, or is nil.
func (g *Gateway) UpstreamProblem() error {
	var problems []error
	for p := range g.reverseProxies.Range {
		destinations := p.(*proxy).destinations()
		for _, name := range slices.Sorted(maps.Keys(destinations)) {
			d := destinations[name]
			if d.secrets != nil && d.secrets.current() == nil {
				problems = append(problems, fmt.Errorf("a secret in the upstream_headers of service %q cannot be read, so its requests get 502", name))
			}
			for _, u := range d.pool.upstreams {
				problems = append(problems, u.problem())
			}
		}
	}
	return errors.Join(problems...)
}

// UpstreamHeadersRead reports, for each service that has upstream_headers, whether the gateway has all of their values.
func (g *Gateway) UpstreamHeadersRead() map[string]bool {
	read := map[string]bool{}
	for p := range g.reverseProxies.Range {
		for name, d := range p.(*proxy).destinations() {
			if d.secrets != nil {
				read[name] = d.secrets.current() != nil
			}
		}
	}
	return read
}
