package server

import (
	"context"
	"log/slog"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tollbook/tollbook/internal/loop"
)

func TestASilentEngineHoldsUpNoScrape(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked float64
		var silence time.Duration
		v := &cachedQuery{task: loop.NewTask(slog.New(slog.DiscardHandler), "reading"), ask: func(_ context.Context, send sender) error {
			asked++
			time.Sleep(silence)
			send(gauge, "asked", "", asked, nil)
			return nil
		}}
		scrape := func(want map[string]float64) {
			t.Helper()
			got, began := map[string]float64{}, time.Now()
			v.read(func(_ prometheus.ValueType, name, _ string, value float64, _ labels) { got[name] = value })
			if !maps.Equal(got, want) || time.Since(began) > queryTimeout {
				t.Errorf("got %v after %v, want %v", got, time.Since(began), want)
			}
		}
		for range 2 {
			scrape(map[string]float64{"task_failing": 0, "asked": 1})
		}
		silence = time.Minute
		for range 2 {
			time.Sleep(queryCacheFor)
			scrape(map[string]float64{"task_failing": 1})
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		silence = 0
		scrape(map[string]float64{"task_failing": 0, "asked": 3})
	})
}
