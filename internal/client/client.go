// Package client calls the admin API. It knows what all routes share, which is the
// prefix, the bearer token and the form of an error, and knows none of the routes. It never retries.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// Prefix is the API's version, with which the path of every route begins. A [Request]'s path leaves it out.
const Prefix = "/v1"

// Client calls one server with one token.
type Client struct {
	base  string
	token string
	via   *http.Client
}

// Transport is a pool of connections, and the certificate authorities that it trusts.
type Transport struct{ via *http.Client }

// NewTransport returns a transport that trusts the system's authorities if config is nil.
//
// It uses only HTTP/1.1. HTTP/2 has no Upgrade, which leases need, and would send the next call over
// the connection on which the last one stalled.
func NewTransport(config *tls.Config) Transport {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	config = config.Clone()
	if config != nil {
		config.NextProtos = nil
	}
	return Transport{&http.Client{Transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: 30 * time.Second}).DialContext, Protocols: &protocols,
		TLSClientConfig: config, TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: 90 * time.Second,
		MaxIdleConnsPerHost: 4096, // the default is two, and a node has a poll, a report and a call for each stream under way
	}}}
}

// Close closes the connections that are not in use, which would otherwise stay for 90 s.
func (t Transport) Close() { t.via.CloseIdleConnections() }

var system = NewTransport(nil)

// New is [Transport.New] with the system's authorities.
func New(server, token string) (*Client, error) { return system.New(server, token) }

// New returns a client of the server at an http or https URL.
func (t Transport) New(server, token string) (*Client, error) {
	u, err := url.Parse(server)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil {
		return nil, errors.New("the server's address must be a URL such as http://127.0.0.1:8081, with no password in it")
	}
	return &Client{strings.TrimSuffix(server, "/"), token, t.via}, nil
}

// Problem is an error that the server answered with, in the form of RFC 9457.
type Problem struct {
	Type   string `json:"type"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
	Errors []struct {
		Location string `json:"location"`
		Message  string `json:"message"`
	} `json:"errors"`
}

func (p *Problem) Error() string {
	var causes []string
	for _, e := range p.Errors {
		if _, field, ok := strings.Cut(e.Location, "."); ok {
			e.Message = field + ": " + e.Message
		}
		causes = append(causes, e.Message)
	}
	if len(causes) == 0 {
		return p.Detail
	}
	return strings.Join(causes, "; ")
}

// HasType reports whether err is a [Problem] of this type.
func HasType(err error, problemType string) bool {
	p, ok := errors.AsType[*Problem](err)
	return ok && p.Type == problemType
}

// Request is one call. Its Path, such as "/usage", follows [Prefix]. Query values that are empty are left out.
type Request struct {
	Method, Path string
	Query        map[string]string
	Header       map[string]string
	Body         io.Reader
}

// Path fills each %s in a pattern with a name, escaped so that it stays one segment.
func Path(pattern string, names ...string) string {
	segments := make([]any, len(names))
	for i, name := range names {
		segments[i] = url.PathEscape(name)
		if name == "." || name == ".." {
			segments[i] = strings.Repeat("%2E", len(name))
		}
	}
	return fmt.Sprintf(pattern, segments...)
}

// JSON returns v as a request's body.
func JSON[T any](v T) io.Reader {
	text, _ := json.Marshal(v) // callers pass plain structs
	return bytes.NewReader(text)
}

// Do returns the response if it is a success, and otherwise a *[Problem].
func (c *Client) Do(ctx context.Context, r Request) (*http.Response, error) {
	query := url.Values{}
	for name, value := range r.Query {
		if value != "" {
			query.Set(name, value)
		}
	}
	request, err := http.NewRequestWithContext(ctx, r.Method, c.base+Prefix+r.Path, r.Body)
	if err != nil {
		return nil, err
	}
	request.URL.RawQuery = query.Encode()
	request.Header.Set("Authorization", "Bearer "+c.token)
	if r.Body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	for name, value := range r.Header {
		request.Header.Set(name, value)
	}
	response, err := c.via.Do(request)
	if unknown, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return nil, fmt.Errorf("calling %s: %w; name that authority with --tls-ca", c.base, unknown)
	}
	if err != nil {
		return nil, fmt.Errorf("calling %s: %w", c.base, errors.Unwrap(err))
	}
	if response.StatusCode < 300 {
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	var problem struct {
		Problem
		RequestID string `json:"request_id"` // only a gateway's problems have one
	}
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&problem) != nil || problem.Detail == "" || problem.RequestID != "" {
		problem.Detail = fmt.Sprintf("%s answered %s; %s", c.base, response.Status, wrongServer)
		if response.StatusCode == http.StatusBadRequest && response.TLS == nil {
			problem.Detail += " If it has TLS, write https://"
		}
	}
	problem.Status = response.StatusCode
	return nil, &problem.Problem
}

const wrongServer = "is it the --admin address of a tollbook with the control role?"

// Call makes a request and decodes its response.
func Call[T any](ctx context.Context, c *Client, r Request) (out T, err error) {
	response, err := c.Do(ctx, r)
	if err != nil {
		return out, err
	}
	defer func() { _ = response.Body.Close() }()
	err = json.NewDecoder(response.Body).Decode(&out)
	if _, notJSON := errors.AsType[*json.SyntaxError](err); notJSON {
		return out, fmt.Errorf("%s did not answer with JSON; %s", c.base, wrongServer)
	} else if err != nil {
		return out, fmt.Errorf("reading the answer of %s: %w", c.base, err)
	}
	return out, nil
}

// Get is [Call] for a GET.
func Get[T any](ctx context.Context, c *Client, path string, query map[string]string) (T, error) {
	return Call[T](ctx, c, Request{Method: http.MethodGet, Path: path, Query: query})
}

// Through returns a client that sends its calls to transport, with no token.
func Through(transport http.RoundTripper) *Client {
	return &Client{base: "http://tollbook.invalid", via: &http.Client{Transport: transport}}
}
