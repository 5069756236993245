package server

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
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
	s.repeat("halting rejected rollouts", haltEvery, func(ctx context.Context) error { return s.plane.Rollouts.HaltRejected(ctx, time.Now()) })
	s.repeat("advancing rollouts", advanceEvery, func(ctx context.Context) error {
		return s.plane.Rollouts.Advance(ctx, s.warehouse.Traffic, warehousePatience, time.Now())
	})
}

func (s *Server) repeat(name string, every time.Duration, work func(context.Context) error) {
	task := loop.NewTask(s.opts.Logger, name)
	s.watchTasks(task)
	s.background(func(ctx context.Context) error {
		for loop.Pause(ctx, every, nil) {
			if err := work(ctx); ctx.Err() == nil {
				task.Report(err)
			}
		}
		return nil
	})
}
