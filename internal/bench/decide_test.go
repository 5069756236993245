// Package bench measures tollbook beside its peers. It is a module of its own,
// so that tollbook's users do not inherit them.
package bench

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Both sides get the same keys in the same order, a tenant for each key, limits
// that never refuse, and a clock that costs nothing.
const (
	keys  = 10_000
	limit = 1_000_000
	api   = "GET /v1/users"
)

func key(i int) string { return fmt.Sprintf("key_%028d", i) }

func run(b *testing.B, allow func(key string, now time.Time) bool) {
	now, order := time.Date(2026, 1, 10, 12, 0, 0, 0, time.UTC), make([]string, keys)
	for i, k := range rand.New(rand.NewPCG(1, 2)).Perm(keys) {
		order[i] = key(k)
		// Keys arrive in another order than they were first seen, and in their own
		// memory, or the hardware would prefetch the limiters one after another.
		allow(key(i), now)
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if now = now.Add(time.Microsecond); !allow(order[i%keys], now) {
			b.Fatal("refused")
		}
	}
}

func BenchmarkDecide(b *testing.B) {
	one := []rules.Limit{{Rate: limit, Per: "1s"}}
	cfg := &rules.Config{
		Plans:    map[string]rules.Plan{"p": {Limits: rules.Limits{Credential: one, Application: one, Tenant: one}}},
		Services: map[string]rules.Service{"s": {Routes: []rules.Route{{API: api}, {API: "/"}}}},
		Rules:    map[string]rules.Rule{"r": {Scope: rules.RuleScope{API: api, Tenant: rules.Each}, Limit: one[0], Mode: rules.Enforce}},
		Tenants:  map[string]rules.Tenant{},
	}
	for i := range keys {
		credentials := map[string]rules.Credential{"c": {KeySHA256: fmt.Sprintf("%x", sha256.Sum256([]byte(key(i))))}}
		cfg.Tenants[fmt.Sprint("tenant", i)] = rules.Tenant{
			Plan: rules.PlanList{{Plan: "p"}}, Applications: map[string]rules.Application{"a": {Credentials: credentials}},
		}
	}
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		b.Fatal(err)
	}
	e, req := enforcer.New(snapshot, enforcer.Options{}), enforcer.Request{Method: "GET", Path: "/v1/users"}
	var d enforcer.Decision
	run(b, func(key string, now time.Time) bool {
		req.Key = key
		e.Decide(&req, now, &d)
		return d.Verdict == schemas.Allow && len(d.Limits) == 4
	})
}

// keyed is the usual way to key x/time/rate: a map under a lock.
type keyed struct {
	mu       sync.Mutex
	limiters map[string]*rate.Limiter
}

func (k *keyed) allow(key string, now time.Time) bool {
	k.mu.Lock()
	l := k.limiters[key]
	if l == nil {
		l = rate.NewLimiter(limit, limit)
		k.limiters[key] = l
	}
	k.mu.Unlock()
	return l.AllowN(now, 1)
}

// BenchmarkPeerRate does less than Decide: it hashes no key, matches no route,
// computes no headers and is not all or nothing.
func BenchmarkPeerRate(b *testing.B) {
	var scopes [4]keyed
	for i := range scopes {
		scopes[i].limiters = map[string]*rate.Limiter{}
	}
	run(b, func(key string, now time.Time) bool {
		return scopes[0].allow(key, now) && scopes[1].allow(key, now) && scopes[2].allow(key, now) && scopes[3].allow(key, now)
	})
}
