package consumers

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

func watermark(at time.Time) func(*schemas.Seal) {
	return func(s *schemas.Seal) { s.WatermarkUS = at.UnixMicro() }
}

func TestAWatermarkFromTheFutureProvesNothingOfThePresent(t *testing.T) {
	r := onSQLite(t)
	now, future := may17.Add(time.Hour), may17.AddDate(0, 1, 0)
	r.nowUS.Store(now.UnixMicro())
	w := r.stream("a")
	w.addMinutes(3)
	w.seal()
	w.seal(watermark(future))
	r.deliver(w.messages...)
	r.wantGaps(may, "a silent 4-0")
	r.wantVerified("a", 3)

	w.add(now)
	w.seal(watermark(now.Add(time.Second)), func(s *schemas.Seal) { s.RewoundFromUS = future.UnixMicro() })
	r.deliver(w.messages...)
	r.wantGaps(may)

	check(t, r.Register(r.ctx, schemas.Stream{ID: "b", Kind: schemas.Live, FromUS: future.UnixMicro()}))
	r.wantGaps(may, "b silent 1-0")
}

func TestAWatermarkThatTheBooksBelievedCanBeWithdrawn(t *testing.T) {
	r := onSQLite(t)
	future := time.UnixMicro(r.nowUS.Load())
	w := r.stream("a")
	w.seal(watermark(future))
	r.deliver(w.messages...)
	r.wantGaps(may)
	w.seal(watermark(may17), func(s *schemas.Seal) { s.RewoundFromUS = future.UnixMicro() })
	r.deliver(w.messages...)
	r.wantGaps(may, "a silent 1-0")
}

func TestOnlyAStreamWithEveryAnsweredRequestCanSettleACeiling(t *testing.T) {
	r := onSQLite(t)
	for id, c := range map[string]struct {
		ending func(*schemas.Seal)
		whole  bool
	}{
		"clean":     {func(*schemas.Seal) {}, true},
		"killed":    {func(s *schemas.Seal) { s.Unclean, s.Intact = true, true }, true},
		"power-cut": {func(s *schemas.Seal) { s.Unclean = true }, false},
		"damaged": {func(s *schemas.Seal) {
			s.Unclean, s.ToSeq, s.Damaged = true, 4, []schemas.SeqRange{{FromSeq: 4, ToSeq: 4}}
		}, false},
		"unrecorded": {func(s *schemas.Seal) { s.Unrecorded = 1 }, false},
		"rewound":    {func(s *schemas.Seal) { s.RewoundFromUS = may.ToUS }, false},
		"waived":     {func(*schemas.Seal) {}, false},
	} {
		w := r.stream(id)
		w.addMinutes(3)
		w.seal(final, c.ending)
		r.deliver(w.messages...)
		_, err := r.settle(r.ctx)
		if check(t, err); id == "waived" {
			r.waive(id)
		}
		r.wantVerified(id, w.sealed.Seq)
		if whole, err := r.Whole(r.ctx, id); err != nil || whole != c.whole {
			t.Errorf("%s: whole is %v (%v)", id, whole, err)
		}
	}
}

func TestCountedRefusalsReachTheBooksOnceAndAreNoGap(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		count := func(tenant string, verdict schemas.Verdict, n uint64) schemas.RefusalCount {
			key := schemas.RefusalKey{Tenant: tenant, Verdict: verdict, Scope: schemas.ScopeRoute, Policy: "rule"}
			return schemas.RefusalCount{RefusalKey: key, Requests: n, FirstUS: may17.UnixMicro(), LastUS: may17.UnixMicro() + 1}
		}
		w := r.stream("a")
		w.addMinutes(3)
		for range 2 {
			w.seal(func(s *schemas.Seal) {
				s.Refusals = []schemas.RefusalCount{count("contoso", schemas.Deny, 500), count("o'hobby", schemas.Shed, 7)}
			})
		}
		w.seal(final)
		for range 2 {
			r.deliver(w.messages...)
			r.wantGaps(may)
			if got := r.total(may); got.Allow != 3 || got.Deny != 1000 || got.Shed != 14 || got.Counted != (Counted{1000, 14}) || got.Billable.Requests != 3 {
				t.Fatalf("usage is %+v", got)
			}
		}
		rows, err := r.Usage(r.ctx, UsageQuery{Filter: Filter{Range: may, Verdict: "shed"}, By: []string{"tenant", "hour", "status"}})
		if err != nil || len(rows) != 1 || *rows[0].Tenant != "o'hobby" || *rows[0].Hour != "2015-05-17T10:00+0000" {
			t.Errorf("the sheds are %+v (%v)", rows, err)
		}
		regions, err := r.Refusals(r.ctx, "rule", rules.RuleScope{Tenant: "contoso"}, store.Window{FromUS: may.FromUS, ToUS: may.ToUS, ToSnapshot: 1})
		if err != nil || regions[""] != (store.Refusals{Requests: 1003, Refused: 1000}) {
			t.Errorf("a rollout sees %+v (%v)", regions, err)
		}
	})
}
