// Package client calls the admin API. It knows the wire's conventions and none of its routes.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// Client is one server and one token.
type Client struct {
	base  string
	token string
}

// New returns a client of the server at an http or https URL.
func New(server, token string) (*Client, error) {
	u, err := url.Parse(server)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil {
		return nil, errors.New("the server's address must be a URL such as http://127.0.0.1:8081, with no password in it")
	}
	return &Client{strings.TrimSuffix(server, "/"), token}, nil
}

// Problem is a server's refusal.
type Problem struct {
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

// Request is one call. Query values that are empty are left out.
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
		if segments[i] = url.PathEscape(name); name == "." || name == ".." {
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

// upgrading keeps to HTTP/1.1 over TLS too, since HTTP/2 has no upgrade.
var upgrading = &http.Client{Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, TLSNextProto: map[string]func(string, *tls.Conn) http.RoundTripper{}}}

// Do returns the response if it is a success, and otherwise a *[Problem].
func (c *Client) Do(ctx context.Context, r Request) (*http.Response, error) {
	query := url.Values{}
	for name, value := range r.Query {
		if value != "" {
			query.Set(name, value)
		}
	}
	request, err := http.NewRequestWithContext(ctx, r.Method, c.base+r.Path, r.Body)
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
	via := http.DefaultClient
	if r.Header["Upgrade"] != "" {
		via = upgrading
	}
	response, err := via.Do(request)
	if err != nil {
		return nil, fmt.Errorf("calling %s: %w", c.base, errors.Unwrap(err))
	}
	if response.StatusCode < 300 {
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	var problem Problem
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&problem) != nil || problem.Detail == "" {
		problem.Detail = fmt.Sprintf("%s answered %s; is it the --admin address of a tollbook with the control role?", c.base, response.Status)
	}
	problem.Status = response.StatusCode
	return nil, &problem
}

// Call makes a request and decodes its response.
func Call[T any](ctx context.Context, c *Client, r Request) (out T, err error) {
	response, err := c.Do(ctx, r)
	if err != nil {
		return out, err
	}
	defer func() { _ = response.Body.Close() }()
	if err := json.NewDecoder(response.Body).Decode(&out); err != nil {
		return out, fmt.Errorf("reading the answer of %s: %w", c.base, err)
	}
	return out, nil
}

// Get is [Call] for a GET.
func Get[T any](ctx context.Context, c *Client, path string, query map[string]string) (T, error) {
	return Call[T](ctx, c, Request{Method: http.MethodGet, Path: path, Query: query})
}
