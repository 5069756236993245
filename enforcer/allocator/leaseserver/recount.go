package leaseserver

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	reviewEvery = 2 * time.Second
	// hurriedReviewEvery is the pace while a recount is under way.
	hurriedReviewEvery = 500 * time.Millisecond
	// recordsTimeout bounds one pass over the records.
	recordsTimeout = 10 * time.Minute
)

// Records is what the warehouse and its proof know of the nodes' requests.
type Records interface {
	// Streams lists those that [allocator.Shard.Review] needs, and the heirs of the watched ones.
	Streams(ctx context.Context, watched []string) ([]allocator.Stream, error)
	// Count answers each question.
	Count(ctx context.Context, questions []allocator.Question) ([]int64, error)
	// Charges returns what the records of a time spent of a shard's ceilings: those of some streams or, with none, of all.
	Charges(ctx context.Context, shard allocator.ShardID, streams []string, fromUS, toUS int64) ([]allocator.Charge, error)
	// Rediscover makes the others see the records of a time that a restored store knows nothing of.
	Rediscover(ctx context.Context, fromUS, toUS int64) error
}

// recount takes the global shards to the records and back.
func (s *Server) recount(ctx context.Context) {
	for pause := reviewEvery; loop.Pause(ctx, pause, nil); {
		shards := slices.DeleteFunc(s.serving(), func(o *owned) bool { return !o.shard.Global() || !o.open.Load() })
		if pause = reviewEvery; len(shards) == 0 {
			continue
		}
		pass, cancel := context.WithTimeout(ctx, recordsTimeout)
		// After a failover that lost nothing, the next saves say so to later owners.
		_, err := s.readIdentity(pass)
		if err == nil && s.opts.Records != nil {
			err = s.review(pass, shards)
		}
		if cancel(); ctx.Err() == nil {
			s.Recounting.Report(err)
		}
		for _, o := range shards {
			o.with(func(shard *allocator.Shard) {
				if err == nil && shard.Recounting() {
					pause = hurriedReviewEvery
				}
			})
		}
	}
}

func (s *Server) review(ctx context.Context, shards []*owned) error {
	var watched []string
	for _, o := range shards {
		o.with(func(shard *allocator.Shard) { watched = append(watched, shard.Watched()...) })
	}
	slices.Sort(watched)
	streams, err := s.opts.Records.Streams(ctx, slices.Compact(watched))
	if err != nil {
		return err
	}
	released, err := s.store.released(ctx)
	if err != nil {
		return err
	}
	// All the shards' questions go to the warehouse together. Those of shards[i] end at ends[i].
	var questions []allocator.Question
	ends := make([]int, len(shards))
	for i, o := range shards {
		if err := errors.Join(o.followGap(ctx, streams), o.settle(ctx, streams, released)); err != nil {
			return err
		}
		o.with(func(shard *allocator.Shard) { questions = append(questions, shard.Review(streams, s.nowUS())...) })
		ends[i] = len(questions)
	}
	if len(questions) == 0 {
		return nil
	}
	answers, err := s.opts.Records.Count(ctx, questions)
	if err != nil {
		return err
	}
	from := 0
	for i, o := range shards {
		if own := answers[from:ends[i]]; len(own) > 0 {
			o.with(func(shard *allocator.Shard) { shard.Answer(own, s.nowUS()) })
		}
		from = ends[i]
	}
	return nil
}

// settle frees what is due of the shard's silent rights.
func (o *owned) settle(ctx context.Context, streams []allocator.Stream, released []string) error {
	var due []allocator.Settlement
	o.with(func(s *allocator.Shard) { due = s.Settlements(streams, released, o.nowUS()) })
	for _, d := range due {
		charges, err := o.opts.Records.Charges(ctx, o.shard, d.Streams, d.SinceUS, d.ToUS)
		if err != nil {
			return err
		}
		var earlier []allocator.Charge
		if d.ShelvedUS != 0 {
			if earlier, err = o.opts.Records.Charges(ctx, o.shard, d.Streams, d.ShelvedUS, d.SinceUS); err != nil {
				return err
			}
		}
		o.with(func(s *allocator.Shard) { s.Settle(d, earlier, charges, o.nowUS()) })
	}
	return nil
}
