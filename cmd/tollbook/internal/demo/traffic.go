package demo

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"
)

// The traffic repeats. It opens with the overload, so that there is something to see at once.
const (
	cycle              = 5 * time.Minute
	overloadTo         = 15 * time.Second
	burstFrom, burstTo = 20 * time.Second, 25 * time.Second
)

func (t Tenant) rate(elapsed time.Duration) float64 {
	switch at := elapsed % cycle; {
	case at < overloadTo:
		return t.overload
	case at >= burstFrom && at < burstTo:
		return t.burst
	}
	return t.calm
}

// Traffic calls the gateway as every tenant until ctx ends.
func Traffic(ctx context.Context, gatewayURL string) {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}, Timeout: 5 * time.Second}
	defer client.CloseIdleConnections()
	var calls sync.WaitGroup
	defer calls.Wait()
	began := time.Now()
	for i, t := range Tenants {
		calls.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 1))
			for {
				select {
				case <-ctx.Done():
					return
				case <-time.After(time.Duration(random.ExpFloat64() / t.rate(time.Since(began)) * float64(time.Second))):
				}
				method, path := route(random)
				calls.Go(func() { call(client, method, gatewayURL+path, t.Key()) })
			}
		})
	}
}

// call ignores the outcome, which is the books' to tell.
func call(client *http.Client, method, url, key string) {
	request, err := http.NewRequest(method, url, nil)
	if err != nil {
		return
	}
	request.Header.Set("X-Api-Key", key)
	if response, err := client.Do(request); err == nil {
		_, _ = io.Copy(io.Discard, response.Body)
		_ = response.Body.Close()
	}
}
