package e2e

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/loop"
)

// timeUntil is like testengines.Eventually, but looks often enough to time something quick.
func timeUntil(b *testing.B, since time.Time, done func() bool) time.Duration {
	for !done() {
		if time.Sleep(5 * time.Millisecond); time.Since(since) > 20*time.Second {
			b.Fatal("it did not happen within 20 s")
		}
	}
	return time.Since(since)
}

func reportTimes(b *testing.B, name string, times []time.Duration) {
	b.ReportMetric(quantile(times, 0.5).Seconds(), name+"-p50-s")
	b.ReportMetric(quantile(times, 0.99).Seconds(), name+"-p99-s")
}

// keepBusy has another prepaid tenant send about 200 requests a second until stop.
func keepBusy(b *testing.B, admin, url string) (stop func()) {
	newPayer(b, admin, url, "busy").topUp("a", "1000.00", "")
	return loop.Start(func(ctx context.Context) {
		for loop.Pause(ctx, 5*time.Millisecond, nil) {
			_, _ = call(http.DefaultClient, url, "busy") // a restart fails some
		}
	})
}

var probeAndBusy = map[string]string{"probe": "calls", "busy": "tiny"}

// BenchmarkTopUp times a top-up of an empty balance, from before it is sent until each gateway has served a request on it.
func BenchmarkTopUp(b *testing.B) {
	topUp := func(b *testing.B, admin string, urls ...string) {
		defer keepBusy(b, admin, urls[0])()
		var usable []time.Duration
		for b.Loop() {
			began := time.Now()
			newPayer(b, admin, "", "probe").topUp(strconv.Itoa(len(usable)), strconv.Itoa(len(urls)), "")
			var gateways conc.WaitGroup
			for _, url := range urls {
				p := newPayer(b, admin, url, "probe")
				gateways.Go(func() { timeUntil(b, began, func() bool { return p.status() == http.StatusOK }) })
			}
			gateways.Wait()
			usable = append(usable, time.Since(began))
			for _, url := range urls { // so that each has just been told that nothing is left
				if status := newPayer(b, admin, url, "probe").status(); status == http.StatusOK {
					b.Fatal("the balance is overdrawn")
				}
			}
		}
		reportTimes(b, "usable", usable)
	}
	config := moneyConfig(b, probeAndBusy)
	b.Run("embedded", func(b *testing.B) {
		s := oneMachine(b, "--config", config)
		topUp(b, s.gateway.admin, s.url)
	})
	b.Run("external", func(b *testing.B) {
		f := newFleet(b, config)
		urls := []string{f.url}
		for i := range 2 {
			gateway, url := f.newGateway(fmt.Sprint("gw-", i+2))
			gateway.start()
			urls = append(urls, url)
		}
		topUp(b, f.control.admin, urls...)
	})
}

// BenchmarkBalanceShown times a request from its response until the balance that the API shows has paid for it.
func BenchmarkBalanceShown(b *testing.B) {
	s := oneMachine(b, "--config", moneyConfig(b, probeAndBusy))
	defer keepBusy(b, s.gateway.admin, s.url)()
	p := newPayer(b, s.gateway.admin, s.url, "probe")
	p.topUp("a", "1000000.00", "")
	var trails []time.Duration
	for b.Loop() {
		p.served(1, 0)
		want := fmt.Sprintf("%d.00", len(trails)+1)
		trails = append(trails, timeUntil(b, time.Now(), func() bool { return p.balance().Spent == want }))
	}
	reportTimes(b, "trails", trails)
}

// BenchmarkBalanceAfterRestart kills a lone node that has just served requests, and times its start from the launch until
// the gate has served exactly what was left. Every other start has lost its checkpoint, and so must wait for the books.
func BenchmarkBalanceAfterRestart(b *testing.B) {
	s := oneMachine(b, "--config", moneyConfig(b, probeAndBusy))
	defer keepBusy(b, s.gateway.admin, s.url)()
	p := newPayer(b, s.gateway.admin, s.url, "probe")
	var exact []time.Duration
	for b.Loop() {
		p.topUp(strconv.Itoa(len(exact)), "8.00", "")
		p.served(5, 0)
		if s.gateway.kill(); len(exact)%2 == 1 {
			removeCheckpoint(b, s)
		}
		http.DefaultClient.CloseIdleConnections()
		began := time.Now()
		s.gateway.start()
		for range 3 {
			timeUntil(b, began, func() bool { return p.status() == http.StatusOK })
		}
		exact = append(exact, time.Since(began))
		p.served(0, 402)
		p.awaitAvailable("0.00")
	}
	reportTimes(b, "exact", exact)
}
