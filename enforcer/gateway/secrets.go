package gateway

// This file reads a service's upstream_headers. No error or log line here has a value in it.
//
// Whoever can change a service chooses both a secret's name and the host that gets it. So a gateway
// reads only the variables and files that its own operator has set aside for upstreams.

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// secretsFreshFor is how long a value is used before it is read again, since a mounted file may be replaced.
	secretsFreshFor = time.Second
	maxSecretBytes  = 16 << 10
)

// DefaultSecrets returns the default of [ProxyOptions.Secrets].
func DefaultSecrets() []string {
	return []string{"PROVIDER_*", "UPSTREAM_*", "/etc/tollbook/upstream/*"}
}

// SecretsOf returns entries for [ProxyOptions.Secrets] that let each secret of these services go to its service's own
// upstreams. Give it only services that the gateway's operator wrote. defaultUpstream is [ProxyOptions.Upstream].
func SecretsOf(services map[string]rules.Service, defaultUpstream string) (entries []string) {
	for _, service := range services {
		for _, secret := range service.UpstreamHeaders {
			for _, upstream := range upstreamsOf(service, defaultUpstream) {
				if address, err := url.Parse(upstream); err == nil {
					entries = append(entries, cmp.Or(secret.Env, secret.File)+"="+address.Host)
				}
			}
		}
	}
	return entries
}

// permits reports whether an entry of [ProxyOptions.Secrets] lets a variable or file go to an upstream.
func permits(entry, source string, upstream *url.URL) bool {
	pattern, host, bound := strings.Cut(entry, "=")
	start, open := strings.CutSuffix(pattern, "*")
	return (source == pattern || open && strings.HasPrefix(source, start)) && (!bound || strings.EqualFold(host, upstream.Host))
}

// secretHeaders are one service's.
type secretHeaders struct {
	gateway *Gateway
	service string
	sources map[string]rules.Secret
	denied  error // why they may not be read at all

	reading sync.Mutex
	last    atomic.Pointer[secretValues]
}

type secretValues struct {
	read   time.Time
	header http.Header // nil unless all could be read
}

func (p *proxy) newSecretHeaders(name string, service rules.Service) *secretHeaders {
	s := &secretHeaders{gateway: p.gateway, service: name, sources: service.UpstreamHeaders}
	for _, secret := range s.sources {
		source := cmp.Or(secret.Env, secret.File)
		for _, upstream := range upstreamsOf(service, p.opts.Upstream) {
			address, _ := url.Parse(upstream) // it has been validated
			if !slices.ContainsFunc(p.opts.Secrets, func(entry string) bool { return permits(entry, source, address) }) {
				s.denied = fmt.Errorf("this gateway may not send %s to %s; if it should, add it to --upstream-secrets", source, address.Host)
			}
		}
	}
	s.current() // so that a fault is logged before any request meets it
	return s
}

// current returns the headers, which the caller must not change, or nil if any is missing.
func (s *secretHeaders) current() http.Header {
	now, last := s.gateway.now(), s.last.Load()
	if last != nil && now.Sub(last.read).Abs() < secretsFreshFor {
		return last.header
	}
	if !s.reading.TryLock() { // the first reading is over before any request can ask
		return last.header
	}
	defer s.reading.Unlock()
	header, err := s.read()
	if err != nil && (last == nil || last.header != nil) {
		s.gateway.log.Error("a service's upstream_headers cannot be read, so its requests get 502", "service", s.service, "error", err)
	}
	s.last.Store(&secretValues{now, header})
	return header
}

func (s *secretHeaders) read() (http.Header, error) {
	if s.denied != nil {
		return nil, s.denied
	}
	header := http.Header{}
	for _, name := range slices.Sorted(maps.Keys(s.sources)) {
		value, err := readSecret(s.sources[name])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		header.Set(name, value)
	}
	return header, nil
}

func readSecret(secret rules.Secret) (value string, err error) {
	source := "the variable " + secret.Env
	if secret.Env != "" {
		value = os.Getenv(secret.Env)
	} else if value, err = readSecretFile(secret.File); err != nil {
		return "", err
	} else {
		source = "the file " + secret.File
	}
	switch trimmed := strings.TrimSpace(value); {
	case trimmed == "":
		return "", fmt.Errorf("%s is not set, or is empty, on this gateway", source)
	case len(value) > maxSecretBytes || !httpguts.ValidHeaderFieldValue(trimmed):
		return "", fmt.Errorf("%s must be one line of at most 16 KiB, with only the header's value", source)
	case secret.Prefix != "":
		return strings.TrimSpace(secret.Prefix) + " " + trimmed, nil
	default:
		return trimmed, nil
	}
}

func readSecretFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxSecretBytes+1))
	return string(text), errors.Join(err, file.Close())
}

// setSecrets puts the secrets in h, in place of whatever an upstream could take for them.
func setSecrets(h, secrets http.Header) {
	for name, value := range secrets {
		for other := range h {
			if len(other) == len(name) && strings.EqualFold(withDashes(other), withDashes(name)) {
				delete(h, other)
			}
		}
		h[name] = value
	}
}

// echoesRequest reports whether a method asks a server to answer with the request's own headers.
func echoesRequest(method string) bool {
	return strings.EqualFold(method, http.MethodTrace) || strings.EqualFold(method, "TRACK")
}
