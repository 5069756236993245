package store_test

import (
	"crypto/sha256"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/testengines"
)

// BenchmarkChange times single changes on SQLite, each with its commit:
//
//	go test ./enforcer/control/store -run '^$' -bench Change -benchtime 100x -timeout 30m
func BenchmarkChange(b *testing.B) {
	for _, tenants := range []int{1000, 100_000} {
		b.Run(fmt.Sprintf("%d_rules_%d_credentials", tenants, 10*tenants), func(b *testing.B) {
			ctx, s := b.Context(), must(control.Open(b.Context(), testengines.SQLite(b))).Rules
			must(s.Apply(ctx, largeConfig(tenants), store.Options{Actor: "load", Now: time.Now(), AsWritten: true}))
			n := 0
			timed := func(name string, change func() (store.Result, error)) {
				b.Run(name, func(b *testing.B) {
					for b.Loop() {
						n++
						must(change())
					}
				})
			}
			runtime.GC()
			timed("priority", func() (store.Result, error) {
				body := fmt.Appendf(nil, `{"scope":{"tenant":"t%d"},"limit":{"rate":10,"per":"1s"},"priority":%d}`, n%tenants, n)
				return s.Put(ctx, rules.Object{Kind: rules.KindRule, ID: fmt.Sprint("r", n%tenants), Body: body}, ada)
			})
			must(s.Put(ctx, rules.Object{Kind: rules.KindRule, ID: "all", Body: []byte(`{"scope":{"tenant":"*"},"limit":{"rate":99,"per":"1s"},"priority":999999999}`)}, ada))
			timed("try_a_rule_that_disables_all", func() (store.Result, error) {
				return s.Promote(ctx, "all", store.Options{Actor: "ada", Now: time.Now().Add(time.Hour), DryRun: true})
			})
			timed("key", func() (store.Result, error) {
				_, result, err := s.CreateKey(ctx, store.NewKey{Tenant: fmt.Sprint("t", n%tenants), Application: "web", Name: fmt.Sprint("new", n)}, ada)
				return result, err
			})
			timed("apply", func() (store.Result, error) {
				return s.Apply(ctx, parse(fmt.Sprintf("plans: {team: {limits: {tenant: {rate: %d, per: 1s}}}}", n)), ada)
			})
		})
	}
}

func largeConfig(tenants int) *rules.Config {
	cfg := parse("plans: {team: }")
	cfg.Tenants, cfg.Rules = map[string]rules.Tenant{}, map[string]rules.Rule{}
	for t := range tenants {
		name, credentials := fmt.Sprint("t", t), map[string]rules.Credential{}
		for i := range 10 {
			credentials[fmt.Sprint("k", i)] = rules.Credential{KeySHA256: fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, t, i)))}
		}
		cfg.Tenants[name] = rules.Tenant{Plan: rules.PlanList{{Plan: "team"}}, Applications: map[string]rules.Application{"web": {Credentials: credentials}}}
		cfg.Rules[fmt.Sprint("r", t)] = rules.Rule{Scope: rules.RuleScope{Tenant: name}, Limit: rules.Limit{Rate: 10, Per: "1s"}, Mode: rules.Enforce}
	}
	return cfg
}
