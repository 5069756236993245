package consumers

import (
	"slices"
	"testing"
	"time"
)

func TestAwaitedLeavesOutWhatHasEndedOrIsWaived(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		want := func(watermarksUS ...int64) {
			t.Helper()
			if got, err := r.Awaited(r.ctx); err != nil || !slices.Equal(got, watermarksUS) {
				t.Errorf("got %v, %v, want %v", got, err, watermarksUS)
			}
		}
		r.deliver(r.hour("ended").messages...)
		r.wantGaps(AllTime())
		w := r.stream("silent")
		want(may17.UnixMicro())
		r.waive("silent")
		want()

		w.addMinutes(3)
		w.seal()
		r.deliver(w.messages...)
		_, err := r.settle(r.ctx)
		check(t, err)
		want(may17.Add(2 * time.Minute).UnixMicro())
	})
}
