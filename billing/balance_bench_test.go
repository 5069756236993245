package billing

import (
	"fmt"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

// BenchmarkReadBalances reads prepaid tenants that have called on each of a month's 30 days, and were topped up in the middle of one.
func BenchmarkReadBalances(b *testing.B) {
	const tenants = 1000
	r := newRig(b, testengines.SQLite(b))
	r.set("2016-03-01")
	config, names := balanceConfig, make([]string, tenants)
	var records []schemas.Record
	for i := range names {
		names[i] = fmt.Sprintf("t%04d", i)
		config += "  " + names[i] + ": {plan: prepaid}\n"
		for day := range 30 {
			records = append(records, call(names[i], fmt.Sprintf("2016-03-%02dT10:01:00Z", day+1), 3))
		}
	}
	r.apply(config)
	for i, name := range names {
		r.set(fmt.Sprintf("2016-03-%02dT10:07:00Z", i%30+1))
		r.grant(name, name, "100", "")
	}
	r.record(records...)
	r.set("2016-03-31")
	_, err := r.books.Prover.Prove(r.ctx, books.Range{FromUS: at("2016-03-01").UnixMicro(), ToUS: at("2016-03-31").UnixMicro()}, 0)
	check(b, err)
	for _, n := range []int{1, tenants} {
		b.Run(fmt.Sprint("tenants=", n), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				r.record(call(names[0], "2016-03-31", 1)) // so that the month must be read again
				b.StartTimer()
				_, err := r.Balances.Read(r.ctx, BalanceQuery{Tenants: names[:n]})
				check(b, err)
			}
		})
	}
}
