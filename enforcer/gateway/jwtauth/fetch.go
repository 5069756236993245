package jwtauth

import (
	"context"
	"crypto/rsa"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	maxDocumentBytes = 1 << 20
	maxHeaderBytes   = 64 << 10
	maxRedirects     = 5
	maxKeys          = 100 // a token with no kid is tried with each
	minRSABits       = 2048
)

// keyOrigin says where an issuer's keys are.
type keyOrigin struct {
	issuer  string
	jwksURL string // "" to find it by discovery
}

// client keeps no connection, since fetches are far apart.
var client = &http.Client{
	Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, MaxResponseHeaderBytes: maxHeaderBytes},
	CheckRedirect: func(req *http.Request, via []*http.Request) error {
		if len(via) > maxRedirects {
			return fmt.Errorf("it redirects more than %d times", maxRedirects)
		}
		if err := checkReferral(via[len(via)-1].URL.String(), req.URL.String()); err != nil {
			return fmt.Errorf("it redirects to an address that %w", err)
		}
		return nil
	},
}

// checkReferral says why one address may not send the gateway on to another, or returns nil.
func checkReferral(from, to string) error {
	isPlain := func(address string) bool { return strings.HasPrefix(strings.ToLower(address), "http:") }
	if isPlain(to) && !isPlain(from) {
		return errors.New("leaves https for http")
	}
	return rules.CheckKeyURL(to)
}

func (o keyOrigin) fetch(ctx context.Context) (*keySet, error) {
	address, err := o.jwksURL, error(nil)
	if address == "" {
		if address, err = o.discover(ctx); err != nil {
			return nil, err
		}
	}
	text, err := get(ctx, address)
	if err != nil {
		return nil, err
	}
	keys, err := parseKeySet(text)
	if err != nil {
		return nil, fmt.Errorf("%.200s: %w", address, err)
	}
	return keys, nil
}

// discover returns the address of the keys, by OpenID Connect Discovery.
func (o keyOrigin) discover(ctx context.Context) (string, error) {
	address := strings.TrimSuffix(o.issuer, "/") + "/.well-known/openid-configuration"
	text, err := get(ctx, address)
	if err != nil {
		return "", fmt.Errorf("%w; if the issuer has no discovery, set jwks_url", err)
	}
	var document struct {
		Issuer  string `json:"issuer"`
		JWKSURI string `json:"jwks_uri"`
	}
	if json.Unmarshal(text, &document) != nil || document.JWKSURI == "" {
		return "", fmt.Errorf("%s is not a discovery document with a jwks_uri; set jwks_url", address)
	}
	if document.Issuer != o.issuer {
		return "", fmt.Errorf("the issuer calls itself %.200q; write it exactly so in identity.jwt, or set jwks_url", document.Issuer)
	}
	if err := checkReferral(address, document.JWKSURI); err != nil {
		return "", fmt.Errorf("the jwks_uri of %s %w", address, err)
	}
	return document.JWKSURI, nil
}

func get(ctx context.Context, address string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("User-Agent", "tollbook")
	res, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer func() { _ = res.Body.Close() }()
	if res.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%.200s answered with status %d", address, res.StatusCode)
	}
	text, err := io.ReadAll(io.LimitReader(res.Body, maxDocumentBytes+1))
	if err != nil {
		return nil, fmt.Errorf("reading %.200s: %w", address, err)
	}
	if len(text) > maxDocumentBytes {
		return nil, fmt.Errorf("%.200s answered with more than %d bytes", address, maxDocumentBytes)
	}
	return text, nil
}

// keySet is the keys of a JWK Set that can check a token's signature. It never changes.
type keySet struct {
	keys []jose.JSONWebKey
	text []byte // a JWK Set of those alone, the same in whatever order the issuer lists them
}

// parseKeySet leaves out the keys that it cannot use, as RFC 7517 asks, so that a new kind of key stops no other.
func parseKeySet(text []byte) (*keySet, error) {
	var document struct {
		Keys []json.RawMessage `json:"keys"`
	}
	if json.Unmarshal(text, &document) != nil || document.Keys == nil {
		return nil, errors.New("it is not a JWK Set")
	}
	set, usable := new(keySet), []string(nil)
	for _, raw := range document.Keys {
		var key jose.JSONWebKey
		if key.UnmarshalJSON(raw) != nil || !key.IsPublic() || !key.Valid() || key.Use != "" && key.Use != "sig" {
			continue
		}
		if public, ok := key.Key.(*rsa.PublicKey); !ok || public.N.BitLen() >= minRSABits {
			set.keys, usable = append(set.keys, key), append(usable, string(raw))
		}
	}
	if len(usable) > maxKeys {
		return nil, fmt.Errorf("it has %d keys, and %d is the most", len(usable), maxKeys)
	}
	slices.Sort(usable)
	set.text = []byte(`{"keys":[` + strings.Join(usable, ",") + "]}")
	return set, nil
}
