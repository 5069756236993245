package spending_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const limits = `
shadow_for: 0s
plans: {team: {limits: {tenant: [{name: month, ceiling: 1000, per: month}, {name: tokens, ceiling: 1000, per: hour, meter: tokens}, {name: rate, rate: 5, per: 1s}]}}}
tenants: {contoso: {plan: team}, fabrikam: {plan: team}}
services: {s: {routes: [{api: /chat, meters: {tokens: {header: X-Tokens}}}, {api: /}]}}
rules: {shared: {scope: {api: /chat}, limit: {ceiling: 1000, per: day, meter: requests}, mode: ENFORCE}}`

func TestRecordsBecomeStreamsCountsAndCharges(t *testing.T) {
	consumerstest.OnBothStores(t, func(t *testing.T, r *consumerstest.Rig) {
		began := consumerstest.May17
		now := began.Add(3 * time.Hour)
		plane := must(control.Open(r.Ctx, r.Control))
		cfg, _, err := config.Parse("test.yaml", []byte(limits))
		must(plane.Rules.Apply(r.Ctx, must(cfg, err), store.Options{Actor: "test", Now: began, AsWritten: true}))
		records := spending.Records{Proof: r.Streams, Intake: r.Intake, Ceilings: r.Ceilings, Nodes: plane.Nodes, Rules: plane.Rules, Now: func() time.Time { return now }}

		chat := func(r *schemas.Record) {
			r.Service, r.API, r.Meters = "s", "/chat", map[string]schemas.Quantity{"tokens": {Whole: 6, Fraction: 1}}
		}
		a, b := r.Stream("a"), r.Stream("b")
		a.Add(began, chat)
		a.Add(began.Add(time.Minute), func(r *schemas.Record) { r.Status = 503 }) // it gave back what it took
		a.Add(began.Add(2*time.Minute), func(r *schemas.Record) {
			r.Verdict, r.Scope, r.Policy, r.Status = schemas.Deny, schemas.ScopeTenant, "rate", 429
		})
		a.Add(began.Add(time.Hour), chat)
		a.Seal(consumerstest.Final)
		b.Add(began, chat, func(r *schemas.Record) { r.Tenant = "fabrikam" })
		b.Add(began.Add(2 * time.Hour))
		b.Seal(consumerstest.Final)
		r.Deliver(slices.Concat(a.Messages, b.Messages, a.Messages[:1])...)
		r.WantGaps(consumerstest.May)
		r.Stream("c")

		for heir, earlier := range map[string]string{"b": "a", "c": "b"} {
			must(0, plane.Nodes.Report(r.Ctx, nodewire.Report{Stream: heir, Replaces: earlier}, now))
		}
		var heirs []string
		for _, s := range must(records.Streams(r.Ctx, []string{"a"})) {
			heirs = append(heirs, s.ID+s.Heir)
		}
		if slices.Sort(heirs); !slices.Equal(heirs, []string{"ab", "bc", "c"}) {
			t.Errorf("the streams and their heirs are %q", heirs)
		}

		// A store that was restored to before all this lists none of the quarter hours.
		must(r.Control.Exec(`DELETE FROM quarter_changes`))
		must(r.Control.Exec(`DELETE FROM quarters`))
		must(0, records.Rediscover(r.Ctx, began.UnixMicro(), now.UnixMicro()))

		for streams, want := range map[string]string{
			"":  "[month contoso 4 month fabrikam 2 shared  3 tokens contoso 7 tokens contoso 7 tokens fabrikam 7]",
			"a": "[month contoso 4 shared  2 tokens contoso 7 tokens contoso 7]",
		} {
			var got []string
			var questions []allocator.Question
			var amounts []int64
			toUS := began.Add(90 * time.Minute).UnixMicro()
			for shard := allocator.ShardID(allocator.RegionShards); shard < allocator.Shards; shard++ {
				for _, c := range must(records.Charges(r.Ctx, shard, slices.DeleteFunc([]string{streams}, func(s string) bool { return s == "" }), began.UnixMicro(), toUS)) {
					if got = append(got, fmt.Sprint(c.Subject.Policy, " ", c.Subject.Tenant, " ", c.Amount)); streams == "" && c.Subject.Policy != "tokens" {
						questions, amounts = append(questions, allocator.Question{Subject: c.Subject, FromUS: began.UnixMicro(), ToUS: toUS}), append(amounts, c.Amount)
					}
				}
			}
			if slices.Sort(got); fmt.Sprint(got) != want {
				t.Errorf("the charges of streams %q are %q", streams, got)
			}
			if counts := must(records.Count(r.Ctx, questions)); !slices.Equal(counts, amounts) {
				t.Errorf("%+v are counted as %v, and charged as %v", questions, counts, amounts)
			}
		}
	})
}
