package e2e

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/internal/testengines"
)

// withFewFiles returns a program that runs tollbook with a limit of 1,024 open files.
func withFewFiles(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "few-files")
	check(t, os.WriteFile(path, []byte("#!/bin/sh\nulimit -n 1024 && exec tollbook \"$@\"\n"), 0o700))
	return path
}

func TestIdleConnectionsStopNothingAndAStopUnderLoadDropsNothing(t *testing.T) {
	inParallel(t)
	arrived, release := make(chan struct{}, 1), make(chan struct{})
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/slow" {
			arrived <- struct{}{}
			select {
			case <-release:
			case <-req.Context().Done():
			}
		}
		_, _ = io.WriteString(w, "hello")
	}))
	t.Cleanup(slow.Close)
	listen, data := testengines.FreeAddr(t), []string{"--data", filepath.Join(t.TempDir(), "data")}
	p := newServer(t, append(data, "--listen", listen, "--upstream", slow.URL, "--config", configFile(t, "", 1), "--drain-delay", "1s", "--grace-period", "3m")...)
	s := &site{t: t, url: "http://" + listen, books: data, gateway: p.launchProgram(withFewFiles(t)).awaitReady()}

	var idle []net.Conn
	for _, address := range []string{listen, strings.TrimPrefix(p.admin, "http://")} {
		for range 2000 {
			conn, err := net.Dial("tcp", address)
			check(t, err)
			idle = append(idle, conn)
		}
	}
	p.awaitReady()
	s.wantHistory(s.want(200, 200))
	if evicted := p.scrape("connections_evicted_total"); evicted < 3000 || strings.Contains(p.output(), "too many open files") {
		t.Errorf("%v connections gave way, and the log has:\n%s", evicted, p.output())
	}
	for _, conn := range idle {
		check(t, conn.Close())
	}

	// The callers are a balancer that pays no heed to /readyz, and moves on only when it cannot connect.
	var served atomic.Int64
	var load conc.WaitGroup
	for i := range 8 {
		c := &http.Client{Transport: &http.Transport{DisableKeepAlives: i%2 == 0}}
		load.Go(func() {
			for t.Context().Err() == nil {
				if got, err := call(c, s.url, "k0"); err != nil || got.status != http.StatusOK {
					if !errors.Is(err, syscall.ECONNREFUSED) {
						t.Errorf("a request got %d, %v", got.status, err)
					}
					return
				}
				served.Add(1)
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	var long conc.WaitGroup
	long.Go(func() {
		if got, err := call(&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, s.url+"/slow", "k0"); err != nil || got.status != http.StatusOK {
			t.Errorf("the slow request got %d, %v", got.status, err)
		}
	})
	<-arrived
	testengines.Eventually(t, "the load has begun", func() bool { return served.Load() > 100 })
	check(t, p.cmd.Process.Signal(syscall.SIGTERM))
	load.Wait()
	ready, err := http.Get(p.admin + "/readyz")
	check(t, err)
	if check(t, ready.Body.Close()); ready.StatusCode != http.StatusServiceUnavailable {
		t.Errorf("/readyz says %d", ready.StatusCode)
	}
	close(release)
	long.Wait()
	if <-p.exited; !p.cmd.ProcessState.Success() {
		t.Fatalf("after SIGTERM: %s", p.cmd.ProcessState)
	}
	if proof := s.wantComplete(); proof.Records != uint64(served.Load())+3 || len(proof.Unclean) > 0 {
		t.Errorf("%d requests were served, and the proof is %+v", served.Load()+3, proof)
	}
}
