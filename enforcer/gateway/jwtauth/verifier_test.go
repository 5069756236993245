package jwtauth

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/testengines/leaks"
)

func TestMain(m *testing.M) { leaks.Main(m, (*testing.M).Run) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

var (
	noon      = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	inAnHour  = noon.Add(time.Hour)
	secondKey = sync.OnceValue(func() *mockoidc.Keypair { return must(mockoidc.RandomKeypair(2048)) })
	// patient never fetches by itself within a test, and lets a token wait for any fetch.
	patient = timing{refresh: time.Hour, retry: time.Hour, demandGap: time.Hour, wait: time.Hour, timeout: time.Hour}
)

// issuer is mockoidc, with a count of the fetches of its keys and a way to change what they get.
type issuer struct {
	*mockoidc.MockOIDC
	configured []rules.Issuer
	fetches    atomic.Int64
	instead    atomic.Pointer[http.HandlerFunc]
}

func newIssuer(t *testing.T) *issuer {
	i := &issuer{MockOIDC: must(mockoidc.NewServer(nil))}
	must(i.Keypair.KeyID())
	err := i.AddMiddleware(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			handler := next
			if req.URL.Path == mockoidc.JWKSEndpoint {
				if instead := i.instead.Load(); instead != nil {
					handler = instead
				}
				i.fetches.Add(1)
			}
			handler.ServeHTTP(w, req)
		})
	})
	must(i, err)
	must(i, i.Start(must(net.Listen("tcp", "127.0.0.1:0")), nil))
	t.Cleanup(func() { _ = i.Server.Close() })
	i.configured = []rules.Issuer{{Issuer: i.Issuer(), Audience: []string{"api", "old-api"}, TenantClaim: "org"}}
	return i
}

func (i *issuer) answer(handler http.HandlerFunc) { i.instead.Store(&handler) }

func (i *issuer) publish(jwks []byte) {
	i.answer(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(jwks) })
}

// claims are good ones, with these changes. nil removes a claim.
func (i *issuer) claims(changes jwt.MapClaims) jwt.MapClaims {
	c := jwt.MapClaims{"iss": i.Issuer(), "aud": "api", "exp": inAnHour.Unix(), "org": "contoso"}
	maps.Copy(c, changes)
	maps.DeleteFunc(c, func(_ string, value any) bool { return value == nil })
	return c
}

func (i *issuer) token(changes jwt.MapClaims) string {
	return must(i.Keypair.SignJWT(i.claims(changes)))
}

func (i *issuer) signed(method jwt.SigningMethod, kid string, key any) string {
	token := jwt.NewWithClaims(method, i.claims(nil))
	if kid != "" {
		token.Header["kid"] = kid
	}
	return must(token.SignedString(key))
}

func (i *issuer) verifier(t *testing.T, timing timing, dir string) *Verifier {
	v := New(Options{Issuers: func() []rules.Issuer { return i.configured }, Now: func() time.Time { return noon }, Log: slog.New(slog.DiscardHandler), Dir: dir})
	v.timing = timing
	t.Cleanup(v.Close)
	return v
}

// outcome is "ok", or the refusal's policy and detail.
func outcome(v *Verifier, text string) string {
	if v.Cached(v.opts.Issuers(), text) != nil {
		return "ok"
	}
	if _, refusal := v.Verify(text, true); refusal != nil {
		return refusal.Policy + " " + refusal.Detail
	}
	return "ok"
}

func want(t *testing.T, v *Verifier, text, mention string) {
	t.Helper()
	if got := outcome(v, text); mention == "ok" && got != "ok" || !strings.Contains(got, mention) {
		t.Errorf("got %q, want %q", got, mention)
	}
}

func TestOnlyAGoodTokenPasses(t *testing.T) {
	i := newIssuer(t)
	v, good := i.verifier(t, patient, ""), i.token(nil)
	parts, other := strings.Split(good, "."), strings.Split(i.token(jwt.MapClaims{"org": "fabrikam"}), ".")
	want(t, v, good, "ok") // so that the altered ones meet it in the cache
	for name, c := range map[string]struct{ text, mention string }{
		"several audiences":       {i.token(jwt.MapClaims{"aud": []string{"web", "old-api"}}), "ok"},
		"from a clock ahead":      {i.token(jwt.MapClaims{"nbf": noon.Unix() + 50, "iat": noon.Unix() + 50}), "ok"},
		"fractions and numbers":   {i.token(jwt.MapClaims{"exp": float64(noon.Unix()) + 1.5, "sub": 7, "jti": 8}), "ok"},
		"no kid":                  {i.signed(jwt.SigningMethodRS256, "", i.Keypair.PrivateKey), "ok"},
		"another audience":        {i.token(jwt.MapClaims{"aud": "web"}), "(aud)"},
		"no audience":             {i.token(jwt.MapClaims{"aud": nil}), "(aud)"},
		"another issuer":          {i.token(jwt.MapClaims{"iss": i.Issuer() + "/"}), "(iss)"},
		"no expiry":               {i.token(jwt.MapClaims{"exp": nil}), "(exp)"},
		"just expired":            {i.token(jwt.MapClaims{"exp": noon.Unix()}), "expired-token"},
		"early":                   {i.token(jwt.MapClaims{"nbf": noon.Unix() + 70}), "not valid yet"},
		"no tenant":               {i.token(jwt.MapClaims{"org": nil}), "lacks the claim 'org'"},
		"an empty tenant":         {i.token(jwt.MapClaims{"org": ""}), "lacks the claim 'org'"},
		"two tenants":             {i.token(jwt.MapClaims{"org": []string{"a", "b"}}), "one string or number"},
		"a tenant that is true":   {i.token(jwt.MapClaims{"org": true}), "one string or number"},
		"another's payload":       {parts[0] + "." + other[1] + "." + parts[2], "signature is not valid"},
		"no signature":            {parts[0] + "." + parts[1] + ".", "signature is not valid"},
		"another key":             {i.signed(jwt.SigningMethodRS256, i.Keypair.Kid, secondKey().PrivateKey), "signature is not valid"},
		"not the key's algorithm": {i.signed(jwt.SigningMethodPS256, i.Keypair.Kid, i.Keypair.PrivateKey), "signature is not valid"},
		"an unknown key":          {i.signed(jwt.SigningMethodRS256, "new", secondKey().PrivateKey), "(kid)"},
		"none":                    {i.signed(jwt.SigningMethodNone, i.Keypair.Kid, jwt.UnsafeAllowNoneSignatureType), "(alg)"},
		"HMAC by the public key":  {i.signed(jwt.SigningMethodHS256, i.Keypair.Kid, must(x509.MarshalPKIXPublicKey(i.Keypair.PublicKey))), "(alg)"},
		"garbage":                 {"a.b.c", "well-formed"},
		"too long":                {i.token(jwt.MapClaims{"pad": strings.Repeat("x", maxTokenBytes)}), "longer than"},
	} {
		t.Run(name, func(t *testing.T) { want(t, v, c.text, c.mention) })
	}
}

func TestClaimsAreFoundAsIssuersWriteThem(t *testing.T) {
	i := newIssuer(t)
	v := i.verifier(t, patient, "")
	text := i.token(jwt.MapClaims{
		"https://example.org/org": "namespaced", "https://example.org/claims": jwt.MapClaims{"org.id": "both"}, "": "nameless",
		"a": jwt.MapClaims{"b": jwt.MapClaims{"c": "nested"}}, "big": json.Number("9007199254740993"), "list": []string{"only"}, "azp": "web",
	})
	for claim, tenant := range map[string]string{
		"https://example.org/org": "namespaced", "https://example.org/claims.org.id": "both", "a.b.c": "nested", "big": "9007199254740993", "list": "only",
	} {
		i.configured = []rules.Issuer{{Issuer: i.Issuer(), Audience: []string{"api"}, TenantClaim: claim, ApplicationClaim: "azp"}}
		if v.Follow(); v.Cached(i.configured, text) != nil {
			t.Error("a token stayed cached under other claims")
		}
		if got, refusal := v.Verify(text, true); !reflect.DeepEqual(got, enforcer.NewToken(tenant, "web", "jwt", inAnHour, nil)) {
			t.Errorf("%s gave %+v, %+v", claim, got, refusal)
		}
	}
	if n := i.fetches.Load(); n != 1 {
		t.Errorf("changing the claims made %d fetches", n)
	}
}

func TestKeysThatCannotSignStopNoOther(t *testing.T) {
	i := newIssuer(t)
	curve, weak := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), must(rsa.GenerateKey(rand.Reader, 1024))
	edwards := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	jwks := must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{
		{KeyID: "curve", Key: curve.Public()}, {KeyID: "edwards", Key: edwards.Public()}, {KeyID: "weak", Key: weak.Public()},
		{KeyID: "shared", Key: []byte(strings.Repeat("k", 32))}, {KeyID: "enc", Key: i.Keypair.PublicKey, Use: "enc"},
	}}))
	i.publish([]byte(strings.Replace(string(jwks), "[", `[{"kty":"FUTURE"},`, 1)))
	v := i.verifier(t, patient, "")
	want(t, v, i.signed(jwt.SigningMethodES256, "curve", curve), "ok")
	want(t, v, i.signed(jwt.SigningMethodEdDSA, "edwards", edwards), "ok")
	want(t, v, i.signed(jwt.SigningMethodRS256, "weak", weak), "(kid)")
	want(t, v, i.signed(jwt.SigningMethodRS256, "enc", i.Keypair.PrivateKey), "(kid)")
	want(t, v, i.signed(jwt.SigningMethodHS256, "shared", []byte(strings.Repeat("k", 32))), "(alg)")
}

func TestANewKeyWorksAtOnce(t *testing.T) {
	i := newIssuer(t)
	v, old := i.verifier(t, patient, ""), i.token(nil)
	want(t, v, old, "ok")
	i.publish(must(secondKey().JWKS()))
	want(t, v, must(secondKey().SignJWT(i.claims(nil))), "ok")
	want(t, v, old, "(kid)")
}

func TestAWithdrawnKeyTakesItsCachedTokensWithIt(t *testing.T) {
	i, often := newIssuer(t), patient
	often.refresh = 5 * time.Millisecond
	v, text := i.verifier(t, often, ""), i.token(nil)
	want(t, v, text, "ok")
	eventually(t, "the keys have been fetched again", func() bool { return i.fetches.Load() > 2 })
	if v.Cached(i.configured, text) == nil {
		t.Error("the same keys emptied the cache")
	}
	i.publish([]byte(`{"keys":[]}`))
	eventually(t, "the token is no longer cached", func() bool { return v.Cached(i.configured, text) == nil })
	want(t, v, text, "(kid)")
	eventually(t, "the empty set is reported", v.Fetches()[0].Failing)
}

func TestAFloodOfUnknownKeysCausesFewFetchesAndHidesNoRotation(t *testing.T) {
	i, limited := newIssuer(t), patient
	limited.demandGap = 200 * time.Millisecond
	v, start := i.verifier(t, limited, ""), time.Now()
	want(t, v, i.token(nil), "ok")
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	flood := func() { want(t, v, i.signed(jwt.SigningMethodEdDSA, rand.Text(), key), "(kid)") }
	for range 500 {
		flood()
	}
	i.publish(must(secondKey().JWKS()))
	rotated := must(secondKey().SignJWT(i.claims(nil)))
	eventually(t, "the new key works", func() bool { flood(); return outcome(v, rotated) == "ok" })
	if n, most := i.fetches.Load(), 1+demandBurst+int64(time.Since(start)/limited.demandGap); n > most {
		t.Errorf("%d fetches, want at most %d", n, most)
	}
}

func TestAKnownKeyDoesNotWaitForAnIssuerThatHangs(t *testing.T) {
	i := newIssuer(t)
	v := i.verifier(t, patient, "")
	want(t, v, i.token(nil), "ok")
	i.answer(func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() })
	if _, refusal := v.Verify(must(secondKey().SignJWT(i.claims(nil))), false); refusal != issuerUnavailable {
		t.Errorf("a key that may be on its way got %+v", refusal)
	}
	eventually(t, "the fetch hangs", func() bool { return i.fetches.Load() == 2 })
	want(t, v, i.token(jwt.MapClaims{"jti": "not cached"}), "ok")
}

func TestKeysOutliveTheirIssuerAndARestart(t *testing.T) {
	i, dir, often := newIssuer(t), t.TempDir(), patient
	often.refresh = 5 * time.Millisecond
	v := i.verifier(t, often, dir)
	want(t, v, i.token(nil), "ok")
	_ = i.Server.Close()
	eventually(t, "the outage is reported", v.Fetches()[0].Failing)
	want(t, v, i.token(jwt.MapClaims{"jti": "not cached"}), "ok")
	v.Close()
	want(t, i.verifier(t, patient, dir), i.token(nil), "ok")
	want(t, i.verifier(t, patient, t.TempDir()), i.token(nil), "issuer-unavailable")
}

func TestAFetchThatFailsSaysWhyAndIsTriedAgain(t *testing.T) {
	for mention, handler := range map[string]http.HandlerFunc{
		"status 500":        func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) },
		"not a JWK Set":     func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"error":"busy"}`) },
		"more than 1048576": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 2*maxDocumentBytes)) },
		"redirects more":    func(w http.ResponseWriter, req *http.Request) { http.Redirect(w, req, req.URL.Path, http.StatusFound) },
		"deadline exceeded": func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() },
	} {
		t.Run(mention, func(t *testing.T) {
			i, eager := newIssuer(t), patient
			if eager.retry = 5 * time.Millisecond; mention == "deadline exceeded" {
				eager.timeout = 300 * time.Millisecond
			}
			i.answer(handler)
			v := i.verifier(t, eager, "")
			want(t, v, i.token(nil), "issuer-unavailable")
			if err := v.Fetches()[0].Err(); !strings.Contains(fmt.Sprint(err), mention) {
				t.Errorf("the error is %v", err)
			}
			i.instead.Store(nil)
			eventually(t, "a fetch works", func() bool { return !v.Fetches()[0].Failing() })
			want(t, v, i.token(nil), "ok")
		})
	}
}

func TestDiscoveryMustNameTheIssuerUnlessTheKeysAreGiven(t *testing.T) {
	i := newIssuer(t)
	alias := httptest.NewServer(http.HandlerFunc(i.Discovery))
	defer alias.Close()
	i.configured[0].Issuer = alias.URL
	v, text := i.verifier(t, patient, ""), i.token(jwt.MapClaims{"iss": alias.URL})
	want(t, v, text, "issuer-unavailable")
	if err := v.Fetches()[0].Err(); !strings.Contains(fmt.Sprint(err), "calls itself") {
		t.Errorf("the error is %v", err)
	}
	i.configured = []rules.Issuer{{Issuer: alias.URL, JWKSURL: i.JWKSEndpoint(), Audience: []string{"api"}, TenantClaim: "org"}}
	want(t, v, text, "ok")
}

func TestAnIssuerCannotReferToKeysThatCouldBeChangedOnTheWay(t *testing.T) {
	for _, c := range []struct {
		from, to string
		allowed  bool
	}{
		{"https://id.test/", "https://keys.test/", true},
		{"http://127.0.0.1/", "http://127.0.0.1/keys", true},
		{"https://id.test/", "HTTP://127.0.0.1/keys", false},
		{"http://127.0.0.1/", "http://keys.test/", false},
		{"https://id.test/", "file:///keys", false},
	} {
		if err := checkReferral(c.from, c.to); (err == nil) != c.allowed {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAFullCacheNeverGivesAnotherCallersToken(t *testing.T) {
	cache, source := newTokenCache(), new(keySource)
	tokens := make([]enforcer.Token, 2*cacheRows*cacheWays)
	for i := range tokens {
		cache.add(fmt.Sprint(i), &tokens[i], source, nil)
	}
	kept := 0
	for i := range tokens {
		if token := cache.find(fmt.Sprint(i)); token == &tokens[i] {
			kept++
		} else if token != nil {
			t.Fatalf("text %d has another's token", i)
		}
	}
	if kept > len(tokens)/2 || kept < len(tokens)*2/5 {
		t.Errorf("%d of %d are kept", kept, len(tokens))
	}
}
