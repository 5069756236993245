package overview

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestACallerInAHurryIsNotHeldUpBySlowWorkNorRepeatsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workers{}
		w.ctx, w.stop = context.WithCancel(t.Context())
		defer w.close()
		m, runs := newMemo[int](w, 1), 0
		var failure error
		work := func(context.Context) (int, error) {
			runs++
			time.Sleep(time.Minute)
			return runs, failure
		}
		want := func(patience, waited time.Duration, value int, old bool) {
			t.Helper()
			q := question{asked: time.Now(), patience: patience}
			time.Sleep(time.Nanosecond) // a real clock moves on by itself
			got := m.get(t.Context(), q, "2015-05", source{}, work)
			if took := time.Since(q.asked).Round(time.Second); took != waited || got.value != value || got.asOf.IsZero() == old {
				t.Errorf("after %s, got %+v", took, got)
			}
		}
		want(time.Second, time.Second, 0, false)
		want(time.Second, 0, 0, false) // the same run has had its patience
		time.Sleep(5 * time.Minute)
		want(time.Second, 0, 1, true)
		time.Sleep(time.Hour)
		want(time.Second, 0, 1, true) // and this one starts a second run
		time.Sleep(2 * time.Minute)
		want(time.Second, 0, 2, true)
		want(0, time.Minute, 3, false)

		failure = errors.New("the warehouse is down")
		if got := m.get(t.Context(), question{asked: time.Now().Add(-time.Nanosecond)}, "2015-05", source{}, work); got.err == nil || got.found {
			t.Errorf("a failure gave %+v", got)
		}
	})
}
