// Package producer records decided requests in a spool on local disk, and
// delivers them to Kafka until the warehouse is known to hold them.
//
// A record is in the spool's file when [Producer.Append] returns, so it outlives
// the process, and is synced about 100 ms later, so it outlives a power cut. Only
// what is synced is shipped. Seals total the records, which lets the warehouse
// prove that it holds them all or name what it lacks. No request waits for Kafka
// or the registry.
//
// Delivery is at least once: readers must deduplicate by stream and seq. The
// spool is one copy on one disk, so damage to it is reported, not repaired.
package producer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer/internal/spool"
	"github.com/tollbook/tollbook/schemas"
)

var (
	// ErrClosed is returned by a producer or a backfill that has ended.
	ErrClosed = errors.New("the producer is closed")
	// ErrFull is returned for what the spool has no room for.
	ErrFull = errors.New("the spool is full; check that its disk has room and that Kafka and the warehouse are up, or raise its size")
)

const (
	syncDelay      = 80 * time.Millisecond // leaves the sync itself 20 ms of the 100
	diskRetry      = 500 * time.Millisecond
	registerBudget = time.Second
)

// Producer writes one live stream, and delivers it along with the streams that
// earlier producers left in its directory. It is safe for concurrent use.
type Producer struct {
	courier *courier
	opts    Options
	stream  schemas.Stream
	log     *spool.Log
	live    *delivery

	opened    time.Time
	sealTimes []sealTime // guarded by the courier's mu

	unsynced, rotation loop.Signal
	closed             atomic.Bool

	// Requests without a record, since Open.
	refused, unrecorded, unknown, counted atomic.Uint64
	savedCounts                           uint64 // counted, when the counts were last saved; belongs to maintain

	reporting sync.Mutex // taken before mu
	reports   uint64

	mu      sync.Mutex
	batch   spool.Batch
	tally   spool.Tally
	floorUS int64 // no record may be earlier
	pending bool  // a record or a report awaits its seal
	sealed  struct{ refused, unrecorded, unknown, counted uint64 }

	rewoundFromUS int64 // for the next seal
	flood         floodWatch
	counts        refusalCounts
	countsSeal    uint64 // the last seal that carried counts
}

// Open locks the spool, recovers the streams in it and starts a new one. It does
// not wait for Kafka, and waits at most a second for the registry.
func Open(opts Options) (_ *Producer, err error) {
	c, err := newCourier(&opts, false)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("opening the spool in %s: %w", opts.Dir, err), c.lock.Close())
		}
	}()
	c.spool.Boot, c.spool.Crashed = clock.BootID(), opts.Crashed
	earlier, err := c.spool.Recover(opts.Recovered)
	if err != nil {
		return nil, err
	}
	// The registration must say what the records will.
	origin := schemas.Record{Node: opts.Node, Region: opts.Region, TimeUS: opts.Now().UnixMicro()}
	origin.Clamp()
	p := &Producer{
		courier: c, opts: opts, opened: time.Now(), floorUS: origin.TimeUS, unsynced: loop.NewSignal(), rotation: loop.NewSignal(),
		stream: schemas.Stream{ID: schemas.NewStreamID(), Kind: schemas.Live, Node: origin.Node, Region: origin.Region, FromUS: origin.TimeUS},
		counts: refusalCounts{maxBytes: c.limits.countBytes},
	}
	if p.log, err = c.spool.Create(p.stream, spool.Position{}); err != nil {
		return nil, err
	}
	p.live = c.add(p.log, false)
	for _, log := range earlier {
		c.add(log, true)
	}
	ctx, cancel := context.WithTimeout(context.Background(), registerBudget)
	defer cancel()
	c.registry.note(c.register(ctx, p.live))
	c.start(p.maintain)
	return p, nil
}

// Admit reports whether a request may be served. Under [Refuse] it is false while
// the spool is full or its disk has failed, and the refusal is counted.
func (p *Producer) Admit() bool {
	if p.opts.WhenFull == Serve || !p.courier.full() && !p.closed.Load() {
		return true
	}
	p.refused.Add(1)
	return false
}

// Spare returns how many more bytes can be written before the spool is half full.
// A gateway keeps the other half for its tenants.
func (p *Producer) Spare() int64 { return max(p.courier.limits.short-p.courier.spool.Used(), 0) }

// PaidOnly reports whether the spool is so nearly full that a gateway keeps the rest from its free tier.
func (p *Producer) PaidOnly() bool { return p.courier.spool.Used() >= p.courier.limits.paidOnly }

// Forgo stands in for Admit and Append where a request is to get no record. It
// counts the request as a full spool would, and reports whether it may be served.
func (p *Producer) Forgo() bool {
	if p.opts.WhenFull == Serve {
		p.countUnrecorded()
		return true
	}
	p.refused.Add(1)
	return false
}

func (p *Producer) countUnrecorded() {
	p.log.MarkIncomplete() // a crash would lose the count
	p.unrecorded.Add(1)
}

// Append records a request that has just ended and was decided at the given
// time. It sets r's version, stream, seq, time, duration, node and region, clamps
// r to the format's bounds, and does not keep it.
//
// While the spool is backed up, a tenant's flood of refusals is only counted, by
// tenant and cause, and r then gets no seq.
//
// A request that cannot be recorded is counted in the next seal. That is an
// error, unless the spool is full under [Serve].
func (p *Producer) Append(r *schemas.Record, decided time.Time) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return ErrClosed
	}
	err := p.record(r, decided.UnixMicro())
	if err == nil {
		return nil
	}
	p.countUnrecorded()
	if p.opts.WhenFull == Serve && p.log.Err() == nil {
		return nil
	}
	return err
}

func (p *Producer) record(r *schemas.Record, decidedUS int64) error {
	c := p.courier
	r.V, r.Stream, r.Seq, r.Node, r.Region = schemas.Version, p.stream.ID, 0, p.stream.Node, p.stream.Region
	r.TimeUS = p.now()
	if decidedUS <= r.TimeUS+schemas.MaxSkewUS { // or else the clock was set back during the request
		r.TimeUS = max(r.TimeUS, decidedUS)
	}
	r.DurationUS = uint64(max(r.TimeUS-decidedUS, 0))
	r.Clamp()
	refusal := r.Tenant != "" && (r.Verdict == schemas.Deny || r.Verdict == schemas.Shed)
	if refusal && p.countsOnly(r) {
		p.counts.add(r)
		p.counted.Add(1)
		return nil
	}
	if p.opts.WhenFull == Serve && c.full() || c.spool.Used() >= c.limits.hard {
		return ErrFull
	}
	if p.tally.Full() {
		if err := p.seal(false); err != nil {
			return err
		}
		r.TimeUS = max(r.TimeUS, p.floorUS)
	}
	r.Seq = p.batch.Position().Seq + 1
	p.batch.AddRecord(r)
	size := int64(p.batch.Len())
	if err := p.write(); err != nil {
		return err
	}
	if refusal && !anonymous(r.Tenant) { // a gateway bounds anonymous callers by itself
		p.flood.recordedBytes += size
	}
	p.tally.Add(r)
	p.floorUS, p.pending = r.TimeUS, true
	return nil
}

// now returns the time for a record or a watermark. It stands still through a small step
// back of the clock. It follows a large one, which the next seal declares. The caller holds mu.
func (p *Producer) now() int64 {
	nowUS := min(max(p.opts.Now().UnixMicro(), 1), schemas.MaxTimeUS-1)
	if nowUS < p.floorUS-schemas.MaxSkewUS {
		p.log.MarkIncomplete() // a crash would lose the declaration
		p.rewoundFromUS, p.floorUS, p.pending = max(p.rewoundFromUS, p.floorUS), nowUS, true
	}
	return max(nowUS, p.floorUS)
}

// write writes the batch, or drops it so that its seq or seal number is used again.
func (p *Producer) write() error {
	rotate, err := p.log.Write(&p.batch)
	if err != nil {
		written, _ := p.log.Progress()
		p.batch.Reset(written)
		p.courier.disk.note(err)
	}
	if rotate || err != nil {
		p.rotation.Raise()
	}
	p.unsynced.Raise()
	return err
}

// CountUnknown counts a refused request of an unknown caller that gets no record.
func (p *Producer) CountUnknown() { p.unknown.Add(1) }

// Report records what the node's counters admitted from fromUS up to toUS. After
// an error nothing was written, and a later report may cover the same time.
func (p *Producer) Report(fromUS, toUS int64, counts []schemas.Count) error {
	p.reporting.Lock()
	defer p.reporting.Unlock()
	parts, err := encodeReport(p.stream.ID, p.reports+1, fromUS, toUS, counts)
	if err != nil {
		return err
	}
	var size int64
	for _, part := range parts {
		size += int64(len(part))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return ErrClosed
	}
	// The second half of the spool, and what room a failing disk has left, are for records.
	if c := p.courier; c.spool.Used()+size >= c.limits.short || c.disk.failing() {
		return ErrFull
	}
	defer p.batch.Shrink()
	for _, part := range parts {
		p.batch.AddReport(part)
	}
	if err := p.write(); err != nil {
		return err
	}
	p.reports++
	p.pending = true
	return nil
}

// seal writes the next seal. The caller holds mu.
func (p *Producer) seal(final bool) error {
	refused, unrecorded, unknown := p.refused.Load(), p.unrecorded.Load(), p.unknown.Load()
	p.floorUS = p.now()
	seal := p.tally.Seal(p.batch.Position())
	seal.WatermarkUS, seal.RewoundFromUS, seal.Final, seal.Counted = p.floorUS, p.rewoundFromUS, final, p.sealed.counted
	if final || p.countsMayGo() {
		seal.Refusals, seal.Counted = p.counts.counts, p.counted.Load()
	}
	seal.Refused, seal.Unrecorded, seal.Unknown = refused-p.sealed.refused, unrecorded-p.sealed.unrecorded, unknown-p.sealed.unknown
	p.batch.AddSeal(p.stream.ID, seal)
	if err := p.write(); err != nil {
		return err
	}
	p.tally.Reset()
	p.pending, p.rewoundFromUS = false, 0
	if len(seal.Refusals) > 0 {
		p.counts.reset()
		p.countsSeal, p.sealed.counted = seal.Number, seal.Counted
	}
	p.sealed.refused, p.sealed.unrecorded, p.sealed.unknown = refused, unrecorded, unknown
	return nil
}

// sealOnTime seals unless that would only add to a spool that is out of room.
// Records always get their seal, because without it they could never be freed.
func (p *Producer) sealOnTime() {
	p.mu.Lock()
	defer p.mu.Unlock()
	used, limits := p.courier.spool.Used(), p.courier.limits
	gap := p.unrecorded.Load() > p.sealed.unrecorded
	if !p.closed.Load() && (p.pending || used < limits.brim || gap && used < limits.hard) {
		_ = p.seal(false) // write has reported it, and the next seal covers the same records
	}
}

// maintain does the slow work on the disk, so that no request has to.
func (p *Producer) maintain(ctx context.Context) {
	seals := time.NewTicker(p.opts.SealEvery)
	defer seals.Stop()
	var syncDue, retryDue <-chan time.Time
	for {
		// While a timer runs its signal is left raised, which makes raising it cheap.
		unsynced, rotation := p.unsynced, p.rotation
		if syncDue != nil {
			unsynced = nil
		}
		if retryDue != nil {
			rotation = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-unsynced:
			syncDue = time.After(syncDelay)
		case <-syncDue:
			syncDue = nil
			_ = p.sync() // sync has reported it
		case <-seals.C:
			p.sealOnTime()
			p.noteSeal()
			_ = p.sync() // likewise
			p.saveCounts()
		case <-retryDue:
			retryDue = nil
			p.rotation.Raise()
		case <-rotation:
			if !p.rotate() {
				retryDue = time.After(diskRetry)
			}
		}
	}
}

func (p *Producer) sync() error {
	p.unsynced.Lower()
	err := p.log.Sync()
	if err != nil {
		p.courier.disk.note(err)
	}
	p.courier.shippable.Raise()
	return err
}

// rotate reports whether the disk is sound. A new segment is also how a disk
// that was full shows that it has room again.
func (p *Producer) rotate() bool {
	if !p.log.RotationDue() && !p.courier.disk.failing() {
		return true
	}
	err := p.log.Rotate()
	p.courier.disk.note(err)
	p.courier.shippable.Raise()
	return err == nil
}

// Drain seals the stream, and waits until that seal and all earlier streams in
// the spool are verified. Recording goes on meanwhile.
func (p *Producer) Drain(ctx context.Context) error {
	counted := p.counted.Load()
	err := p.sealAndDrain(ctx)
	p.mu.Lock()
	heldBack := p.sealed.counted < counted
	p.mu.Unlock()
	if err == nil && heldBack { // those counts were waiting for a seal that is now verified
		err = p.sealAndDrain(ctx)
	}
	return err
}

func (p *Producer) sealAndDrain(ctx context.Context) error {
	p.mu.Lock()
	err := ErrClosed
	if !p.closed.Load() {
		err = p.seal(false)
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}
	if err := p.sync(); err != nil {
		return err
	}
	return p.courier.drain(ctx)
}

// Close writes the final seal, delivers until everything is verified or ctx
// ends, and unlocks the spool. What is not verified by then stays in the spool
// for the next [Open], and is no error. Closing again does nothing.
func (p *Producer) Close(ctx context.Context) error {
	p.mu.Lock()
	if p.closed.Swap(true) {
		p.mu.Unlock()
		return nil
	}
	p.courier.closing.Store(true)
	err := p.seal(true)
	p.mu.Unlock()
	if closeErr := p.log.Close(); err == nil {
		err = closeErr
	}
	if left := p.courier.drain(ctx); left != nil {
		p.opts.Logger.Info("the spool keeps what is not verified yet for the next start", "dir", p.opts.Dir, "cause", left)
	}
	p.courier.stop()
	return errors.Join(err, p.courier.lock.Close())
}
