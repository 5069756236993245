package producer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/internal/loop"
)

const (
	idlePoll        = time.Second
	shortPoll       = 100 * time.Millisecond // while space is short
	awaitedPoll     = 25 * time.Millisecond
	registryTimeout = 3 * time.Second
	registryCalls   = 8 // at once

	checkpointEvery = 10 * time.Second
	checkpointRetry = time.Second
	// openGrace lets Open's caller finish its wiring before BeforeFree is called.
	openGrace = 250 * time.Millisecond
)

// pruner registers the streams, asks the registry how far each is verified, and deletes that much from the
// spool.
type pruner struct {
	*sender
	started      time.Time
	checkpointed time.Time // when BeforeFree last returned
	warned       int64     // the highest level of use that has been logged
}

func (s *pruner) run(ctx context.Context) {
	s.started = time.Now()
	for {
		streams := s.deliveries()
		errs := iter.Mapper[*delivery, error]{MaxGoroutines: registryCalls}.Map(streams, func(d **delivery) error {
			return s.pollVerified(ctx, *d)
		})
		if ctx.Err() != nil {
			return
		}
		s.registry.Report(cmp.Or(errs...))
		s.warn()
		s.free(streams)

		s.mu.Lock()
		for _, d := range streams {
			d.confirmed = d.verified.Seal
		}
		close(s.polled)
		s.polled = make(chan struct{})
		s.mu.Unlock()

		if !loop.Pause(ctx, s.pollInterval(), s.awaited) {
			return
		}
	}
}

func (s *pruner) pollInterval() time.Duration {
	switch {
	case s.waiters.Load() > 0 && !s.registry.Failing():
		return awaitedPoll
	case s.waiters.Load() > 0 || s.lowOnSpace() && !s.registry.Failing():
		return shortPoll
	}
	return min(idlePoll, max(s.opts.ResendAfter/4, awaitedPoll))
}

func (s *pruner) lowOnSpace() bool { return s.spool.Used() >= s.limits.half || s.disk.Failing() }

func (s *sender) register(ctx context.Context, d *delivery) error {
	if d.registered {
		return nil
	}
	if err := s.opts.Registry.Register(ctx, d.log.Stream()); err != nil {
		return fmt.Errorf("registering stream %s: %w", d.log.Stream().ID, err)
	}
	d.registered = true
	return nil
}

// pollVerified asks the registry how far a stream is verified, unless all its seals already are. Only an
// answer can start a resend: while the registry is down, there is no way to see whether a resend helped.
func (s *pruner) pollVerified(ctx context.Context, d *delivery) error {
	ctx, cancel := context.WithTimeout(ctx, registryTimeout)
	defer cancel()
	// A failed registration does not stop the poll. The registry may already know the stream, and refuse only
	// the registration that recovery rebuilt for it.
	registerErr := s.register(ctx, d)
	if _, synced := d.log.Progress(); !d.earlier && synced.Seal <= s.confirmedSeal(d) {
		return registerErr
	}
	id := d.log.Stream().ID
	verified, err := s.opts.Registry.Verified(ctx, id)

	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		d.resend.observe(time.Now(), verified.Seal, d.shipped)
		// A control store that was restored may lack the stream, and then verifies
		// none of it. Registering again is harmless if the cause is another.
		if verified.Seal == 0 && (d.verified.Seal > 0 || d.resend.sending) {
			d.registered = false
		}
		d.verified = verified
	} else {
		err = fmt.Errorf("stream %s: %w", id, err)
	}
	if !d.asked || d.resend.sending {
		s.shippable.Raise()
	}
	d.asked = true
	return cmp.Or(registerErr, err)
}

// warn logs once as the spool passes half, and once as it fills. A backfill is
// expected to fill its spool.
func (s *pruner) warn() {
	used := s.spool.Used()
	log := s.opts.Logger.With("dir", s.opts.Dir, "used_bytes", used, "max_bytes", s.opts.MaxBytes)
	switch {
	case s.spool.Scratch:
	case used >= s.limits.full && s.warned < s.limits.full:
		s.warned = s.limits.full
		fate := "refused"
		if s.opts.WhenFull == Serve {
			fate = "served without a record"
		}
		log.Error("the spool is full and requests are " + fate + "; check Kafka, the consumers and the warehouse")
	case used >= s.limits.half && s.warned < s.limits.half:
		s.warned = s.limits.half
		log.Warn("the spool is half full, and the rest is kept for tenants; check Kafka, the consumers and the warehouse")
	case used < s.limits.half/2 && s.warned > 0:
		s.warned = 0
		log.Info("the spool has room again")
	}
}

// release is what may be deleted of one stream.
type release struct {
	*delivery
	verified uint64
	trusted  uint64 // the last seal that Kafka acknowledged, if space is so short that this is enough
	whole    bool
}

// free deletes what is verified. The choice is made before BeforeFree is called,
// so that its checkpoint includes every record that goes.
func (s *pruner) free(streams []*delivery) {
	var releases []release
	urgent := s.opts.BeforeFree == nil || s.lowOnSpace() || s.closing.Load()
	trustKafka := s.opts.Replicated && (s.spool.Used() >= s.limits.trustKafka || s.disk.Failing())
	for _, d := range streams {
		s.mu.Lock()
		r := release{delivery: d, verified: d.verified.Seal}
		if trustKafka && d.registered {
			r.trusted = d.shipped
		}
		s.mu.Unlock()
		_, synced := d.log.Progress()
		r.whole = synced.Final && r.verified >= synced.Seal
		if r.whole || d.log.Freeable(max(r.verified, r.trusted)) {
			releases, urgent = append(releases, r), urgent || d.earlier
		}
	}
	if len(releases) == 0 || !s.due(urgent) {
		return
	}
	if s.opts.BeforeFree != nil {
		err := s.opts.BeforeFree()
		if s.checkpointed = time.Now(); err != nil {
			s.freeing.Report(err)
			return
		}
	}
	s.freeing.Report(s.release(releases))
}

func (s *pruner) due(urgent bool) bool {
	switch since := time.Since(s.checkpointed); {
	case s.opts.BeforeFree != nil && s.waiters.Load() == 0 && time.Since(s.started) < openGrace:
		return false
	case s.freeing.Failing() && !s.closing.Load():
		return since >= checkpointRetry
	default:
		return urgent || since >= checkpointEvery
	}
}

func (s *pruner) release(releases []release) (err error) {
	for _, r := range releases {
		if !r.whole {
			err = errors.Join(err, r.log.Free(r.verified, 0))
		} else if removeErr := r.log.Remove(); removeErr != nil {
			err = errors.Join(err, removeErr)
		} else {
			s.mu.Lock()
			s.streams = slices.DeleteFunc(s.streams, func(d *delivery) bool { return d == r.delivery })
			s.mu.Unlock()
		}
	}
	// Segments that Kafka has acknowledged but that are not verified are deleted last, and only until there is
	// enough space.
	keep := s.limits.half
	if s.disk.Failing() {
		keep = min(keep, s.spool.Used()-2*s.limits.segment)
	}
	for _, r := range releases {
		err = errors.Join(err, r.log.Free(r.trusted, keep))
	}
	return err
}
