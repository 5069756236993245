// Package jwtauth verifies callers' JWTs with the public keys of the configured issuers.
//
// A token passes only with a signature by a key that its issuer publishes, one of the issuer's
// audiences, and an exp that has not come. Keys are fetched in the background, and stay in use while
// their issuer is down. A token of a known key never waits for a fetch, and tokens of unknown keys cause few.
// No token is kept or logged, and no refusal quotes one.
package jwtauth

import (
	"context"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
)

// Options configure a [Verifier]. All but Dir are required.
type Options struct {
	// Issuers returns the issuers in force, as [rules.Snapshot.Issuers] does.
	Issuers func() []rules.Issuer
	// Now is the clock that a token's times are compared with.
	Now func() time.Time
	Log *slog.Logger
	// Dir, unless it is "", keeps the keys for a restart while their issuer is down.
	Dir string
}

// Verifier is safe for concurrent use.
type Verifier struct {
	opts   Options
	timing timing
	closed context.Context
	close  context.CancelFunc

	inForce  atomic.Pointer[issuerSet]
	changing sync.Mutex // held to replace inForce
}

// issuerSet is one version of identity.jwt, with the tokens that have been verified under it.
type issuerSet struct {
	configured []rules.Issuer
	sources    []*keySource // one for each of those
	cache      *tokenCache  // nil if there are none
}

// isOf compares addresses, which is enough to see that the settings have not changed.
func (s *issuerSet) isOf(issuers []rules.Issuer) bool {
	return len(s.configured) == len(issuers) && (len(issuers) == 0 || &s.configured[0] == &issuers[0])
}

// New returns a verifier that fetches nothing until the first call of Follow or Verify.
func New(opts Options) *Verifier {
	v := &Verifier{opts: opts, timing: defaultTiming}
	v.closed, v.close = context.WithCancel(context.Background())
	v.inForce.Store(new(issuerSet))
	return v
}

// Follow starts fetching the keys of new issuers, and stops for those that are gone. It does not wait for them.
func (v *Verifier) Follow() { v.follow() }

func (v *Verifier) follow() *issuerSet {
	v.changing.Lock()
	defer v.changing.Unlock()
	last, issuers := v.inForce.Load(), v.opts.Issuers()
	if last.isOf(issuers) {
		return last
	}
	unused := map[keyOrigin]*keySource{}
	for _, source := range last.sources {
		unused[source.origin] = source
	}
	next := &issuerSet{configured: issuers}
	for _, issuer := range issuers {
		origin := keyOrigin{issuer.Issuer, issuer.JWKSURL}
		source := unused[origin]
		if delete(unused, origin); source == nil {
			source = startKeySource(v.closed, origin, v.timing, v.opts.Dir, v.opts.Log)
		}
		next.sources = append(next.sources, source)
	}
	for _, source := range unused {
		source.stop()
	}
	if reflect.DeepEqual(last.configured, issuers) {
		next.cache = last.cache
	} else if len(issuers) > 0 {
		next.cache = newTokenCache()
	}
	v.inForce.Store(next)
	return next
}

// Close stops all fetching, and waits until it has stopped. The keys that have been fetched stay in use.
func (v *Verifier) Close() {
	v.changing.Lock()
	defer v.changing.Unlock()
	v.close()
	for _, source := range v.inForce.Load().sources {
		source.stop()
	}
}

// Fetches returns a task for each issuer, which is failing while its keys cannot be fetched.
func (v *Verifier) Fetches() (tasks []*loop.Task) {
	for _, source := range v.inForce.Load().sources {
		tasks = append(tasks, source.task)
	}
	return tasks
}

// Cached returns the token of a JWT that has been verified under these issuers and their present keys, or nil.
// It takes no lock and reads no clock: the enforcer refuses a token that has expired since.
func (v *Verifier) Cached(issuers []rules.Issuer, text string) *enforcer.Token {
	if set := v.inForce.Load(); len(text) >= minTokenBytes && len(issuers) > 0 && set.isOf(issuers) {
		return set.cache.find(text)
	}
	return nil
}

// Verify checks a JWT, and caches it if it is good. If none of its issuer's keys has signed it,
// they may be fetched again. With wait, it then waits up to 1.5 s for them.
func (v *Verifier) Verify(text string, wait bool) (*enforcer.Token, *Refusal) {
	set := v.inForce.Load()
	if !set.isOf(v.opts.Issuers()) {
		set = v.follow()
	}
	jwt, refusal := parse(text)
	if refusal != nil {
		return nil, refusal
	}
	for i := range set.configured {
		if issuer, source := &set.configured[i], set.sources[i]; issuer.Issuer == jwt.registered.Issuer {
			keys, refusal := checkSignature(jwt, source, wait)
			if refusal != nil {
				return nil, refusal
			}
			token, refusal := jwt.token(issuer, v.opts.Now())
			if refusal == nil {
				set.cache.add(text, token, source, keys)
			}
			return token, refusal
		}
	}
	return nil, invalid("The token's issuer (iss) is not one that this API accepts.")
}

// checkSignature returns the key set that has the JWT's signer.
func checkSignature(jwt *parsedJWT, source *keySource, wait bool) (*keySet, *Refusal) {
	keys := source.keys.Load()
	refusal := jwt.signedBy(keys)
	if refusal == nil {
		return keys, nil
	}
	pending := source.fetchOnDemand(wait)
	if newer := source.keys.Load(); newer != keys {
		return newer, jwt.signedBy(newer)
	} else if pending {
		return nil, issuerUnavailable
	}
	return nil, refusal
}
