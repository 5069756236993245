package producer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer/internal/spool"
	"github.com/tollbook/tollbook/schemas"
)

// sender delivers the streams of one spool. Its shipper sends them to Kafka, and its pruner asks the registry
// what is verified and deletes that. Each has its own goroutine, so that a slow broker and a slow registry do
// not hold each other up.
type sender struct {
	opts   Options
	limits limits
	lock   *flock.Flock
	spool  *spool.Spool

	disk, kafka, registry, freeing *loop.Task

	shippable, awaited loop.Signal
	waiters            atomic.Int32
	closing            atomic.Bool
	stop               func()
	stopped            chan struct{}

	mu      sync.Mutex
	streams []*delivery
	polled  chan struct{} // closed and replaced each time that the pruner has polled the registry
}

// delivery is how far one stream has got.
type delivery struct {
	log     *spool.Log
	earlier bool // the stream was left by an earlier process

	registered bool // only the pruner uses it

	// Only the shipper uses these.
	next, resendAt spool.Cursor // where the first sending, and a resend, go on from
	resentBytes    int64
	retryAt        time.Time

	// These are guarded by the sender's mu.
	asked     bool // the registry has answered or failed
	verified  schemas.Verified
	confirmed uint64 // the verified seal, set once the pruner has had its chance to delete up to it
	shipped   uint64 // the last seal that Kafka acknowledged
	resend    resender
}

// newSender completes the options and locks their directory.
func newSender(opts *Options, scratch bool) (*sender, error) {
	if err := opts.applyDefaults(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(opts.Dir, 0o700); err != nil {
		return nil, fmt.Errorf("creating the spool: %w", err)
	}
	lock := flock.New(filepath.Join(opts.Dir, "lock"))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("locking the spool in %s: %w", opts.Dir, err)
	} else if !locked {
		return nil, fmt.Errorf("the spool in %s is in use; stop the process that has it, or give each its own directory", opts.Dir)
	}
	task := func(name string, level slog.Level) *loop.Task {
		t := loop.NewTask(opts.Logger.With("dir", opts.Dir), name)
		t.Level, t.Message = level, name+" is failing"
		return t
	}
	limits := limitsFor(opts.MaxBytes)
	return &sender{
		opts: *opts, limits: limits, lock: lock,
		spool:     &spool.Spool{Dir: opts.Dir, SegmentBytes: limits.segment, Scratch: scratch, Logger: opts.Logger},
		disk:      task("writing to the spool", slog.LevelError),
		kafka:     task("sending to Kafka", slog.LevelWarn),
		registry:  task("asking the stream registry", slog.LevelWarn),
		freeing:   task("freeing the spool", slog.LevelWarn),
		shippable: loop.NewSignal(), awaited: loop.NewSignal(), stopped: make(chan struct{}), polled: make(chan struct{}),
	}, nil
}

// add gives the sender a stream to deliver. Call it before start.
func (s *sender) add(log *spool.Log, earlier bool) *delivery {
	d := &delivery{log: log, earlier: earlier, resend: resender{after: s.opts.ResendAfter}}
	s.streams = append(s.streams, d)
	return d
}

// start runs the shipper, the pruner and any other loops until stop is called. A panic in one ends the
// process, which the spool survives. It would be worse to go on serving while nothing is synced.
func (s *sender) start(others ...func(context.Context)) {
	stop := loop.Start(append(others, (&shipper{sender: s}).run, (&pruner{sender: s}).run)...)
	s.stop = sync.OnceFunc(func() {
		stop()
		close(s.stopped)
	})
}

func (s *sender) full() bool { return s.spool.Used() >= s.limits.full || s.disk.Failing() }

// err joins the errors of the tasks that are failing.
func (s *sender) err() error {
	return errors.Join(s.disk.Err(), s.kafka.Err(), s.registry.Err(), s.freeing.Err())
}

func (s *sender) deliveries() []*delivery {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.streams)
}

func (s *sender) confirmedSeal(d *delivery) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return d.confirmed
}

// await waits until done, which is called with mu held, returns true. Meanwhile the pruner polls the registry
// more often.
func (s *sender) await(ctx context.Context, done func() bool) error {
	s.waiters.Add(1)
	defer s.waiters.Add(-1)
	for first := true; ; first = false {
		s.mu.Lock()
		ok, polled := done(), s.polled
		s.mu.Unlock()
		if ok {
			return nil
		}
		if first {
			s.shippable.Raise()
			s.awaited.Raise()
		}
		select {
		case <-polled:
		case <-s.stopped:
			return ErrClosed
		case <-ctx.Done():
			return errors.Join(ctx.Err(), s.err())
		}
	}
}

// drain waits until every seal that is synced by now is verified.
func (s *sender) drain(ctx context.Context) error {
	streams := s.deliveries()
	seals := make([]uint64, len(streams))
	for i, d := range streams {
		_, synced := d.log.Progress()
		seals[i] = synced.Seal
	}
	for i, d := range streams {
		if err := s.await(ctx, func() bool { return d.confirmed >= seals[i] }); err != nil {
			return fmt.Errorf("stream %s is verified to seal %d of %d: %w", d.log.Stream().ID, s.confirmedSeal(d), seals[i], err)
		}
	}
	return nil
}
