package jwtauth

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	minTokenBytes = 100 // the shortest signature alone takes 86
	maxTokenBytes = 16 << 10
	// clockSkew is how far an issuer's clock may be ahead, so that a token is good the moment that it is made.
	clockSkew = time.Minute
	// latestExpiry is the year 9999 in Unix seconds. A later exp could overflow in microseconds.
	latestExpiry = 253402300799
)

// algorithms leaves out none and HMAC: with the one anybody could sign, and with the other anybody who has the public key.
var algorithms = []jose.SignatureAlgorithm{
	jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
}

// Refusal says why a JWT identifies nobody.
type Refusal struct {
	// Policy is [enforcer.PolicyInvalidToken], [enforcer.PolicyExpiredToken] or [enforcer.PolicyIssuerUnavailable].
	Policy string
	// Detail tells the client what is wrong with an invalid token.
	Detail string
}

func invalid(detail string) *Refusal { return &Refusal{enforcer.PolicyInvalidToken, detail} }

var (
	expired           = &Refusal{Policy: enforcer.PolicyExpiredToken}
	issuerUnavailable = &Refusal{Policy: enforcer.PolicyIssuerUnavailable}
)

// parsedJWT is well formed. Nothing in it is to be believed before signedBy has passed it.
type parsedJWT struct {
	*jwt.JSONWebToken
	// registered stands for jwt.Claims, which would refuse a token whose sub or jti is a number.
	registered struct {
		Issuer    string           `json:"iss"`
		Audience  jwt.Audience     `json:"aud"`
		Expiry    *jwt.NumericDate `json:"exp"`
		NotBefore *jwt.NumericDate `json:"nbf"`
		IssuedAt  *jwt.NumericDate `json:"iat"`
	}
	claims claims
}

func parse(text string) (*parsedJWT, *Refusal) {
	if len(text) > maxTokenBytes {
		return nil, invalid(fmt.Sprintf("The token is longer than %d bytes.", maxTokenBytes))
	}
	signed, err := jwt.ParseSigned(text, algorithms)
	if _, ok := errors.AsType[*jose.ErrUnexpectedSignatureAlgorithm](err); ok {
		return nil, invalid("The token's algorithm (alg) is not accepted. It must be signed with RSA, ECDSA or Ed25519.")
	}
	p := &parsedJWT{JSONWebToken: signed}
	if err != nil || signed.UnsafeClaimsWithoutVerification(&p.registered, &p.claims) != nil {
		return nil, invalid("The bearer token is not a well-formed, signed JWT.")
	}
	return p, nil
}

// signedBy returns nil if one of the keys has signed the JWT. keys is nil if they have never been fetched.
func (p *parsedJWT) signedBy(keys *keySet) *Refusal {
	if keys == nil {
		return issuerUnavailable
	}
	header, detail := &p.Headers[0], "The token is signed with a key (kid) that its issuer does not publish."
	for i := range keys.keys {
		key := &keys.keys[i]
		if header.KeyID != "" && key.KeyID != "" && header.KeyID != key.KeyID {
			continue
		}
		if (key.Algorithm == "" || key.Algorithm == header.Algorithm) && p.Claims(key.Key) == nil {
			return nil
		}
		detail = "The token's signature is not valid."
	}
	return invalid(detail)
}

// token checks the audience and the times, and reads the caller's names.
func (p *parsedJWT) token(issuer *rules.Issuer, now time.Time) (*enforcer.Token, *Refusal) {
	r := &p.registered
	if r.Expiry == nil {
		return nil, invalid("The token has no expiry (exp).")
	}
	expiry := min(*r.Expiry, latestExpiry)
	err := jwt.Claims{Issuer: r.Issuer, Audience: r.Audience, Expiry: &expiry, NotBefore: r.NotBefore, IssuedAt: r.IssuedAt}.
		ValidateWithLeeway(jwt.Expected{Issuer: issuer.Issuer, AnyAudience: jwt.Audience(issuer.Audience), Time: now}, clockSkew)
	switch {
	case errors.Is(err, jwt.ErrInvalidAudience):
		return nil, invalid("The token's audience (aud) is not this API.")
	case !now.Before(expiry.Time()): // the leeway is not for exp
		return nil, expired
	case err != nil:
		return nil, invalid("The token is not valid yet (nbf or iat).")
	}
	var names [3]string
	for i, claim := range [...]string{issuer.TenantClaim, issuer.ApplicationClaim, issuer.CredentialClaim} {
		var ok bool
		if names[i], ok = nameIn(p.claims.find(claim)); !ok {
			return nil, invalid(fmt.Sprintf("The token's claim '%s' must hold one string or number.", claim))
		}
	}
	if names[0] == "" {
		return nil, invalid(fmt.Sprintf("The token lacks the claim '%s', which names the account.", issuer.TenantClaim))
	}
	// A user who could call itself ann~~x would otherwise spend ann's limits, as a tenant's own key does.
	credential := strings.ReplaceAll(cmp.Or(names[2], rules.TokenName), rules.SharesMark, "%7E%7E")
	return enforcer.NewToken(names[0], cmp.Or(names[1], rules.TokenName), credential, expiry.Time(), issuer.Tenants), nil
}

// claims is a JWT's payload, or an object in it.
type claims map[string]json.RawMessage

// find returns the value at a path, or nil. A dot may be part of a name, as in https://example.org/org, or lead into an object.
func (c claims) find(path string) json.RawMessage {
	if value, ok := c[path]; ok && path != "" {
		return value
	}
	for i := range len(path) {
		var inner claims
		if path[i] == '.' && json.Unmarshal(c[path[:i]], &inner) == nil {
			if value := inner.find(path[i+1:]); value != nil {
				return value
			}
		}
	}
	return nil
}

// nameIn returns a string, a number as it is written, or the only element of a list. It returns "" for no value.
func nameIn(value json.RawMessage) (name string, ok bool) {
	var list []json.RawMessage
	if value == nil || json.Unmarshal(value, &list) == nil && len(list) == 0 {
		return "", true
	}
	if len(list) == 1 {
		value = list[0]
	}
	if json.Unmarshal(value, &name) == nil {
		return name, true
	}
	var number json.Number
	err := json.Unmarshal(value, &number)
	return number.String(), err == nil
}
