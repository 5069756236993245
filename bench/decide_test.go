// Package bench measures tollbook beside its peers. It is a module of its own,
// so that tollbook's users do not inherit them.
package bench

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/sethvargo/go-limiter"
	"github.com/sethvargo/go-limiter/memorystore"
	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// Both sides get the same keys in the same order, a tenant for each key, limits
// that never refuse, and a clock that costs nothing.
const (
	limit = 1_000_000
	api   = "GET /v1/users"
)

var start = time.Date(2026, 1, 10, 12, 0, 0, 0, time.UTC)

var keys = flag.Int("keys", 10_000, "how many keys the benchmarks use")

func key(i int) string { return fmt.Sprintf("key_%028d", i) }

func run(b *testing.B, allow func(key string, now time.Time) bool) {
	now, order := start, make([]string, *keys)
	for i, k := range rand.New(rand.NewPCG(1, 2)).Perm(*keys) {
		order[i] = key(k)
		// Keys arrive in another order than they were first seen, and in their own
		// memory, or the hardware would prefetch the limiters one after another.
		allow(key(i), now)
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if i == len(order) {
			i = 0
		}
		if now = now.Add(time.Microsecond); !allow(order[i], now) {
			b.Fatal("refused")
		}
	}
}

// newEnforcer has four limits on api, and deals the first n keys out among some tenants.
func newEnforcer(b *testing.B, n, tenants int, perSecond int64) *enforcer.Enforcer {
	one := []rules.Limit{{Rate: perSecond, Per: "1s"}}
	cfg := &rules.Config{
		Plans:    map[string]rules.Plan{"p": {Limits: rules.Limits{Credential: one, Application: one, Tenant: one}}},
		Services: map[string]rules.Service{"s": {Routes: []rules.Route{{API: api}, {API: "/"}}}},
		Rules:    map[string]rules.Rule{"r": {Scope: rules.RuleScope{API: api, Tenant: rules.Each}, Limit: one[0], Mode: rules.Enforce}},
		Tenants:  map[string]rules.Tenant{},
	}
	for t := range tenants {
		credentials := map[string]rules.Credential{}
		for i := t; i < n; i += tenants {
			credentials[fmt.Sprint("c", i/tenants)] = rules.Credential{KeySHA256: fmt.Sprintf("%x", sha256.Sum256([]byte(key(i))))}
		}
		cfg.Tenants[fmt.Sprint("tenant", t)] = rules.Tenant{
			Plan: rules.PlanList{{Plan: "p"}}, Applications: map[string]rules.Application{"a": {Credentials: credentials}},
		}
	}
	snapshot, err := rules.Compile(1, cfg)
	if err != nil {
		b.Fatal(err)
	}
	return enforcer.New(snapshot, enforcer.Options{})
}

// decider is one goroutine's way to ask e.
func decider(e *enforcer.Enforcer) func(key string, now time.Time) bool {
	req := enforcer.Request{Method: "GET", Path: "/v1/users"}
	var d enforcer.Decision
	return func(key string, now time.Time) bool {
		req.Key = key
		e.Decide(&req, now, &d)
		return d.Verdict == schemas.Allow && len(d.Limits) == 4
	}
}

func BenchmarkDecide(b *testing.B) { run(b, decider(newEnforcer(b, *keys, *keys, limit))) }

// BenchmarkHotTenant has every decision meet the same application, tenant and
// route counters. Its time is the wall clock's, over all goroutines' decisions.
func BenchmarkHotTenant(b *testing.B) {
	var hot [16]string
	for i := range hot {
		hot[i] = key(i)
	}
	for _, cores := range []int{1, 2} {
		b.Run(fmt.Sprint("cores=", cores), func(b *testing.B) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(cores))
			e := newEnforcer(b, len(hot), 1, 1000*limit)
			b.ResetTimer()
			b.RunParallel(func(pb *testing.PB) {
				allow := decider(e)
				for i := rand.IntN(len(hot)); pb.Next(); i++ {
					if !allow(hot[i%len(hot)], time.Now()) {
						b.Error("refused")
					}
				}
			})
		})
	}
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

// BenchmarkPeerLimiter does as little as BenchmarkPeerRate, but reads the clock.
// go-limiter is pinned at v1.1.0, because v1.2.0's sync.Map is slower on one core.
func BenchmarkPeerLimiter(b *testing.B) {
	ctx := context.Background()
	var scopes [4]limiter.Store
	for i := range scopes {
		store, err := memorystore.New(&memorystore.Config{Tokens: limit, Interval: time.Second, InitialAlloc: *keys})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _ = store.Close(ctx) })
		scopes[i] = store
	}
	run(b, func(key string, _ time.Time) bool {
		for _, store := range scopes {
			if _, _, _, ok, err := store.Take(ctx, key); !ok || err != nil {
				return false
			}
		}
		return true
	})
}
