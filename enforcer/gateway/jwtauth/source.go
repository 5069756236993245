package jwtauth

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/time/rate"

	"github.com/tollbook/tollbook/internal/loop"
)

// timing says when an issuer's keys are fetched.
type timing struct {
	refresh   time.Duration // after a fetch that worked
	retry     time.Duration // after one that failed
	demandGap time.Duration // between the fetches that tokens cause, after a burst of demandBurst
	wait      time.Duration // from the start of a fetch, for a token that needs it
	timeout   time.Duration // of a fetch, discovery included
}

// The wait is shorter than the 2 s that the proxies' snippets give a question.
var defaultTiming = timing{refresh: time.Minute, retry: 5 * time.Second, demandGap: 5 * time.Second, wait: 1500 * time.Millisecond, timeout: 10 * time.Second}

const demandBurst = 2

// keySource keeps one issuer's keys up to date, with one fetch at a time.
//
// Every fetch gets all the keys, whichever token caused it. So a flood of unknown
// key ids, which uses up the fetches on demand, still brings a new key within demandGap.
type keySource struct {
	origin keyOrigin
	timing timing
	file   string // "" if the keys are not saved
	log    *slog.Logger
	task   *loop.Task
	keys   atomic.Pointer[keySet] // nil until there are some, and replaced only when they change

	stopped context.Context
	cancel  context.CancelFunc
	demand  *rate.Limiter

	mu      sync.Mutex
	running *fetch      // or nil
	next    *time.Timer // starts the next fetch
}

type fetch struct {
	started time.Time
	done    chan struct{}
}

func startKeySource(ctx context.Context, origin keyOrigin, t timing, dir string, log *slog.Logger) *keySource {
	s := &keySource{
		origin: origin, timing: t, log: log,
		task: loop.NewTask(log, "fetching the keys of "+origin.issuer), demand: rate.NewLimiter(rate.Every(t.demandGap), demandBurst),
	}
	s.stopped, s.cancel = context.WithCancel(ctx)
	if dir != "" {
		s.file = filepath.Join(dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(origin.issuer+"\n"+origin.jwksURL))))
		// A file that is missing or damaged leaves the keys to the first fetch.
		if text, err := os.ReadFile(s.file); err == nil {
			keys, _ := parseKeySet(text)
			s.keys.Store(keys)
		}
	}
	s.fetchOnTime()
	return s
}

// stop ends the fetching, and waits for that.
func (s *keySource) stop() {
	s.cancel()
	s.mu.Lock()
	running := s.running
	if s.next != nil {
		s.next.Stop()
	}
	s.mu.Unlock()
	if running != nil {
		<-running.done
	}
}

func (s *keySource) fetchOnTime() { s.begin(func() bool { return true }) }

// fetchOnDemand joins the running fetch or, if the limit allows, starts one. It reports whether that has yet to end.
func (s *keySource) fetchOnDemand(wait bool) (pending bool) {
	f := s.begin(s.demand.Allow)
	if f == nil || !wait {
		return f != nil
	}
	timer := time.NewTimer(time.Until(f.started.Add(s.timing.wait)))
	defer timer.Stop()
	select {
	case <-f.done:
		return false
	case <-timer.C:
		return true
	}
}

// begin returns the running fetch, or nil. If there is none and allowed says so, it starts one.
func (s *keySource) begin(allowed func() bool) *fetch {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil && s.stopped.Err() == nil && allowed() {
		s.running = &fetch{time.Now(), make(chan struct{})}
		go s.run(s.running)
	}
	return s.running
}

func (s *keySource) run(f *fetch) {
	defer close(f.done)
	err := s.update()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running = nil; s.stopped.Err() != nil {
		return
	}
	due := s.timing.refresh
	if s.task.Report(err); err != nil {
		due = s.timing.retry
	}
	if s.next == nil {
		s.next = time.AfterFunc(due, s.fetchOnTime)
	} else {
		s.next.Reset(due)
	}
}

// update fetches the keys. A set with none replaces the old like any other, since the issuer has withdrawn them.
func (s *keySource) update() error {
	ctx, cancel := context.WithTimeout(s.stopped, s.timing.timeout)
	defer cancel()
	keys, err := s.origin.fetch(ctx)
	if err != nil {
		return err
	}
	if last := s.keys.Load(); last == nil || !bytes.Equal(last.text, keys.text) {
		s.keys.Store(keys)
		s.save(keys)
	}
	if len(keys.keys) == 0 {
		return errors.New("the key set has no key that can sign a token; it needs RSA of 2,048 bits or more, ECDSA or Ed25519")
	}
	return nil
}

func (s *keySource) save(keys *keySet) {
	if s.file == "" {
		return
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(s.file), 0o700), renameio.WriteFile(s.file, keys.text, 0o600)); err != nil {
		_ = os.Remove(s.file) // the older keys may have been withdrawn, so a restart must not find them
		s.log.Warn("an issuer's keys could not be saved, so a restart will need the issuer", "issuer", s.origin.issuer, "error", err)
	}
}
