package jwtauth

import (
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"

	"github.com/tollbook/tollbook/enforcer"
)

const (
	cacheRows = 1 << 14
	cacheWays = 8 // a row fills one line of the processor's cache
	// signatureTail is no longer than any signature.
	signatureTail = 64
)

// tokenCache remembers verified JWTs, since a signature takes a hundred times as long to check as a request takes to decide.
// Losing an entry costs only that time.
type tokenCache struct {
	seed maphash.Seed
	rows [][cacheWays]atomic.Pointer[cachedToken]
}

type cachedToken struct {
	fingerprint fingerprint
	token       *enforcer.Token
	// The entry is good while keys is still the source's set, so that a withdrawn key takes its tokens with it.
	source *keySource
	keys   *keySet
}

// A fingerprint is a fast hash of a whole JWT and one of the end of its signature, under a seed that
// never leaves the process. Whoever lacks the JWT has to guess 128 bits, and whoever alters it 64.
type fingerprint struct{ whole, tail uint64 }

func newTokenCache() *tokenCache {
	return &tokenCache{maphash.MakeSeed(), make([][cacheWays]atomic.Pointer[cachedToken], cacheRows)}
}

// fingerprintOf uses Comparable, which hashes a long string in one pass. maphash.String takes 128 bytes at a time.
func (c *tokenCache) fingerprintOf(text string) fingerprint {
	return fingerprint{maphash.Comparable(c.seed, text), maphash.Comparable(c.seed, text[max(len(text)-signatureTail, 0):])}
}

func (c *tokenCache) find(text string) *enforcer.Token {
	f := c.fingerprintOf(text)
	row := &c.rows[f.whole%cacheRows]
	for i := range uint64(cacheWays) {
		if e := row[(f.tail+i)%cacheWays].Load(); e == nil {
			break
		} else if e.fingerprint == f && e.source.keys.Load() == e.keys {
			return e.token
		}
	}
	return nil
}

// add takes the first place in the row that is free or stale, or else any.
func (c *tokenCache) add(text string, token *enforcer.Token, source *keySource, keys *keySet) {
	f := c.fingerprintOf(text)
	row := &c.rows[f.whole%cacheRows]
	place := &row[rand.N(cacheWays)]
	for i := range uint64(cacheWays) {
		next := &row[(f.tail+i)%cacheWays]
		if e := next.Load(); e == nil || e.fingerprint == f || e.source.keys.Load() != e.keys {
			place = next
			break
		}
	}
	place.Store(&cachedToken{f, token, source, keys})
}
