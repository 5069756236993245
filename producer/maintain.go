package producer

import (
	"context"
	"time"
)

// seal writes the next seal. The caller holds mu.
func (p *Producer) seal(final bool) error {
	refused, unrecorded, unknown := p.refused.Load(), p.unrecorded.Load(), p.unknown.Load()
	p.floorUS = p.now()
	seal := p.totals.Seal(p.batch.Position())
	seal.WatermarkUS, seal.RewoundFromUS, seal.Final, seal.Counted = p.floorUS, p.rewoundFromUS, final, p.sealed.counted
	if final || p.maySealCounts() {
		seal.Refusals, seal.Counted = p.counts.counts, p.counted.Load()
	}
	seal.Refused, seal.Unrecorded, seal.Unknown = refused-p.sealed.refused, unrecorded-p.sealed.unrecorded, unknown-p.sealed.unknown
	p.batch.AddSeal(p.stream.ID, seal)
	if err := p.write(); err != nil {
		return err
	}
	p.totals.Reset()
	p.pending, p.rewoundFromUS = false, 0
	if len(seal.Refusals) > 0 {
		p.counts.reset()
		p.countsSeal, p.sealed.counted = seal.Number, seal.Counted
	}
	p.sealed.refused, p.sealed.unrecorded, p.sealed.unknown = refused, unrecorded, unknown
	return nil
}

// sealOnTime writes the periodic seal. In a spool that is out of room it skips a seal that has nothing to say.
// Records always get their seal, because without it they could never be freed.
func (p *Producer) sealOnTime() {
	p.mu.Lock()
	defer p.mu.Unlock()
	used, limits := p.sender.spool.Used(), p.sender.limits
	gap := p.unrecorded.Load() > p.sealed.unrecorded
	if !p.closed.Load() && (p.pending || used < limits.noIdleSeals || gap && used < limits.hard) {
		_ = p.seal(false) // write has reported it, and the next seal covers the same records
	}
}

// maintain seals, syncs and rotates the spool in the background, so that no request waits for the disk.
func (p *Producer) maintain(ctx context.Context) {
	seals := time.NewTicker(p.opts.SealEvery)
	defer seals.Stop()
	var syncDue, retryDue <-chan time.Time
	for {
		// A signal is not received while its timer runs. It then stays raised, and raising it again costs a
		// request almost nothing.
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
			p.recordSealTime()
			_ = p.sync() // sync has reported it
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
		p.sender.disk.Report(err)
	}
	p.sender.shippable.Raise()
	return err
}

// rotate starts a new segment if one is due, and reports whether the disk works. After a failure it always
// tries, because creating a segment is how it learns that a full disk has room again.
func (p *Producer) rotate() bool {
	if !p.log.RotationDue() && !p.sender.disk.Failing() {
		return true
	}
	err := p.log.Rotate()
	p.sender.disk.Report(err)
	p.sender.shippable.Raise()
	return err == nil
}
