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

// courier takes the streams of one spool to the warehouse. One goroutine ships
// them to Kafka (ship.go), and another learns what is verified and frees it
// (settle.go), so neither a slow broker nor a slow registry holds up the other.
type courier struct {
	opts   Options
	limits limits
	lock   *flock.Flock
	spool  *spool.Spool

	disk, kafka, registry, freeing trouble

	shippable, awaited loop.Signal
	waiters            atomic.Int32
	closing            atomic.Bool
	stop               func()
	stopped            chan struct{}

	mu      sync.Mutex
	streams []*delivery
	round   chan struct{} // closed and replaced each time that the streams are settled
}

// delivery is how far one stream has got.
type delivery struct {
	log     *spool.Log
	earlier bool // left by another process

	registered bool // belongs to the goroutine that settles

	// These belong to the goroutine that ships.
	next, again spool.Cursor // of the first sending, and of a resend
	againBytes  int64
	retryAt     time.Time

	// These are guarded by the courier's mu.
	asked    bool // the registry has answered or failed
	verified schemas.Verified
	settled  uint64 // the verified seal, once freeing has had its turn
	shipped  uint64 // the last seal that Kafka acknowledged
	resend   resender
}

// newCourier completes the options and locks their directory.
func newCourier(opts *Options, scratch bool) (*courier, error) {
	if err := opts.complete(); err != nil {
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
	limits, log := limitsFor(opts.MaxBytes), opts.Logger.With("dir", opts.Dir)
	return &courier{
		opts: *opts, limits: limits, lock: lock,
		spool:     &spool.Spool{Dir: opts.Dir, SegmentBytes: limits.segment, Scratch: scratch, Logger: opts.Logger},
		disk:      trouble{log: log, level: slog.LevelError, task: "writing to the spool"},
		kafka:     trouble{log: log, level: slog.LevelWarn, task: "sending to Kafka"},
		registry:  trouble{log: log, level: slog.LevelWarn, task: "asking the stream registry"},
		freeing:   trouble{log: log, level: slog.LevelWarn, task: "freeing the spool"},
		shippable: loop.NewSignal(), awaited: loop.NewSignal(), stopped: make(chan struct{}), round: make(chan struct{}),
	}, nil
}

// add takes on a stream, before start.
func (c *courier) add(log *spool.Log, earlier bool) *delivery {
	d := &delivery{log: log, earlier: earlier, resend: resender{after: c.opts.ResendAfter}}
	c.streams = append(c.streams, d)
	return d
}

// start runs the courier's loops, and any others, until stop. A panic in one is a crash,
// which the spool survives. Serving on with nothing being synced would be worse.
func (c *courier) start(others ...func(context.Context)) {
	stop := loop.Start(append(others, (&shipper{courier: c}).run, (&settler{courier: c}).run)...)
	c.stop = sync.OnceFunc(func() {
		stop()
		close(c.stopped)
	})
}

func (c *courier) full() bool { return c.spool.Used() >= c.limits.full || c.disk.failing() }

func (c *courier) deliveries() []*delivery {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.streams)
}

func (c *courier) settled(d *delivery) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return d.settled
}

// await has the registry polled quickly until done, which is called with mu held.
func (c *courier) await(ctx context.Context, done func() bool) error {
	c.waiters.Add(1)
	defer c.waiters.Add(-1)
	for first := true; ; first = false {
		c.mu.Lock()
		ok, round := done(), c.round
		c.mu.Unlock()
		if ok {
			return nil
		}
		if first {
			c.shippable.Raise()
			c.awaited.Raise()
		}
		select {
		case <-round:
		case <-c.stopped:
			return ErrClosed
		case <-ctx.Done():
			return errors.Join(ctx.Err(), c.troubles())
		}
	}
}

// drain waits until every seal that is synced by now is verified.
func (c *courier) drain(ctx context.Context) error {
	streams := c.deliveries()
	seals := make([]uint64, len(streams))
	for i, d := range streams {
		_, synced := d.log.Progress()
		seals[i] = synced.Seal
	}
	for i, d := range streams {
		if err := c.await(ctx, func() bool { return d.settled >= seals[i] }); err != nil {
			return fmt.Errorf("stream %s is verified to seal %d of %d: %w", d.log.Stream().ID, c.settled(d), seals[i], err)
		}
	}
	return nil
}
