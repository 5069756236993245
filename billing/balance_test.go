package billing

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
)

// balanceConfig has acme on a prepaid plan, and globex on one that is invoiced. A unit costs 1.00 on both.
const balanceConfig = `
services:
  api: {upstream: "http://127.0.0.1:1", routes: [{api: GET /v1/users}]}
plans:
  prepaid: {prepaid: true, price: {currency: USD, base: "20.00", charges: [{name: Calls, unit: "1.00"}]}}
  invoiced: {price: {currency: USD, base: "20.00", charges: [{name: Calls, unit: "1.00"}]}}
tenants:
  acme: {plan: prepaid}
  globex: {plan: invoiced}
`

func (r *rig) grant(tenant, id, amount, expires string) {
	r.t.Helper()
	_, _, err := r.Balances.Add(r.ctx, GrantRequest{ID: id, Tenant: tenant, Amount: amount, Currency: "USD", Expires: expires, Actor: "finance"})
	check(r.t, err)
}

// wantBalance compares what is shown, written as "granted - spent - expired - revoked = available", and holds the keeper's reading to the same.
func (r *rig) wantBalance(tenant, want string) BalanceSummary {
	r.t.Helper()
	s, err := r.Balances.Show(r.ctx, tenant, "")
	check(r.t, err)
	if got := fmt.Sprintf("%s - %s - %s - %s = %s", s.Granted, s.Spent, s.Expired, s.Revoked, s.Available); got != want {
		r.t.Fatalf("%s has %s, want %s", tenant, got, want)
	}
	positions, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: []string{tenant}})
	check(r.t, err)
	if got := positions[0].Balance(s.Currency).Available().Format(s.Currency); got != s.Available {
		r.t.Fatalf("without its history %s has %s, and with it %s", tenant, got, s.Available)
	}
	return s
}

func TestGrantsCountOnceAndBadOnesAreRefused(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.apply(strings.Replace(balanceConfig, "acme: {plan: prepaid}", "acme: {plan: prepaid, timezone: Asia/Tokyo}", 1))
		good := GrantRequest{ID: "pay-1", Tenant: "acme", Amount: "10", Currency: "usd", Expires: "2016-03-15", Actor: "finance"}
		var racing sync.WaitGroup
		added := make(chan bool, 8)
		for i := range cap(added) {
			racing.Go(func() {
				req := good
				req.ID = fmt.Sprint("pay-", i%2)
				g, isNew, err := r.Balances.Add(r.ctx, req)
				if added <- isNew; err != nil || !g.ExpiresAt.Equal(at("2016-03-14T15:00:00Z")) {
					t.Errorf("adding gave %+v, %v", g, err)
				}
			})
		}
		racing.Wait()
		close(added)
		var firsts, audited int
		for isNew := range added {
			if isNew {
				firsts++
			}
		}
		if firsts != 2 {
			t.Errorf("%d of the racing calls added a grant, want 2", firsts)
		}
		for want, edit := range map[string]func(*GrantRequest){
			"another grant needs another id": func(g *GrantRequest) { g.ID, g.Amount = "pay-1", "11" },
			`of 10.00 USD to "acme"`:         func(g *GrantRequest) { g.ID, g.Tenant = "pay-1", "globex" },
			"is priced in USD":               func(g *GrantRequest) { g.Currency = "EUR" },
			"ISO 4217":                       func(g *GrantRequest) { g.Currency = "dollars" },
			"above 0":                        func(g *GrantRequest) { g.Amount = "0.00" },
			"at most 8 decimals":             func(g *GrantRequest) { g.Amount = "0.999999999" },
			"is not an amount":               func(g *GrantRequest) { g.Amount = "-1" },
			"at most 5000000000":             func(g *GrantRequest) { g.Amount = "4999999981" },
			"is not an expiry":               func(g *GrantRequest) { g.Expires = "15/03/2016" },
			"configuration lists":            func(g *GrantRequest) { g.Tenant = "acne" },
			"needs an id":                    func(g *GrantRequest) { g.ID = "" },
		} {
			req := good
			req.ID = "pay-2"
			edit(&req)
			if _, _, err := r.Balances.Add(r.ctx, req); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%+v gave %v, want %q", req, err, want)
			}
		}
		first := r.wantBalance("acme", "20.00 - 0.00 - 0.00 - 0.00 = 20.00").Grants[0].ID

		// The usage is cut at the very moment at which the grant is taken back.
		r.set("2016-01-20T10:07:00Z")
		r.record(call("acme", "2016-01-20T10:06:59Z", 3), call("acme", "2016-01-20T10:07:00Z", 2))
		for range 2 {
			taken, err := r.Balances.Revoke(r.ctx, RevokeRequest{ID: first, Tenant: "acme", Actor: "finance"})
			if check(t, err); taken.Grant.Revoked != "7.00" || !taken.Grant.RevokedAt.Equal(at("2016-01-20T10:07:00Z")) {
				t.Errorf("took back %+v", taken)
			}
			r.set("2016-01-21")
		}
		r.wantBalance("acme", "20.00 - 5.00 - 0.00 - 7.00 = 8.00")
		if _, err := r.Balances.Revoke(r.ctx, RevokeRequest{ID: "pay-1", Tenant: "globex"}); !errors.Is(err, ErrNotFound) {
			t.Errorf("taking back another tenant's grant gave %v", err)
		}
		check(t, r.db.QueryRowContext(r.ctx, `SELECT count(*) FROM audit WHERE kind = 'balance'`).Scan(&audited))
		if audited != 3 {
			t.Errorf("the audit trail has %d entries for balances, want 3", audited)
		}
	})
}
