package server

import (
	"context"
	"time"
)

const (
	// A node that rejects a rule takes no revocation until the rule is taken back, so this is short.
	haltEvery    = 500 * time.Millisecond
	advanceEvery = 2 * time.Second
	// warehousePatience is how long one pass over the rollouts may read records.
	warehousePatience = 20 * time.Second
)

// driveRollouts has two loops, so that a slow warehouse never delays a rejection.
func (s *Server) driveRollouts() {
	s.repeat("halting rejected rollouts", haltEvery, func(ctx context.Context) error { return s.rules.HaltRejected(ctx, time.Now()) })
	s.repeat("advancing rollouts", advanceEvery, func(ctx context.Context) error {
		return s.rules.AdvanceRollouts(ctx, s.books, warehousePatience, time.Now())
	})
}

// repeat logs when work starts to fail and when it works again.
func (s *Server) repeat(name string, every time.Duration, work func(context.Context) error) {
	s.background(func(ctx context.Context) error {
		for failing := false; ; {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(every):
			}
			err := work(ctx)
			if err != nil && !failing && ctx.Err() == nil {
				s.opts.Logger.Warn(name+" failed, and will be tried again", "error", err)
			} else if err == nil && failing {
				s.opts.Logger.Info(name + " works again")
			}
			failing = err != nil
		}
	})
}
