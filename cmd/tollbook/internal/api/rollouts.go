package api

import (
	"context"
	"strconv"

	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/internal/audit"
)

type rolloutsRequest struct {
	State   string `query:"state" default:"under-way" enum:"under-way,all,running,paused,halted,complete,superseded,rolled-back" doc:"under-way is running, paused or halted."`
	Service string `query:"service" maxLength:"256"`
	Limit   int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After   int64  `query:"after" minimum:"0" doc:"The next of the page before."`
}

// RolloutAddress is the rollout that a path names.
type RolloutAddress struct {
	Rollout int64 `path:"rollout" minimum:"1"`
}

type steerRequest struct {
	RolloutAddress
	Because
}

type undoRequest struct {
	RolloutAddress
	Forcible
}

// RolloutPage is rollouts, newest first.
type RolloutPage struct {
	Rollouts []rollouts.Rollout `json:"rollouts"`
	Next     string             `json:"next"`
}

// Steered is a rollout after it was paused, resumed or rolled back.
type Steered struct {
	rollouts.Rollout
	Notices []string `json:"notices,omitempty"`
}

// These take no precondition: a rollout's number names one change, and twice does no harm.
func (r *router) mountRollouts() {
	handle(r, operation("GET /v1/rollouts", "List rollouts, newest first", Owner), r.rollouts)
	handle(r, operation("GET /v1/rollouts/{rollout}", "Read a rollout", Owner), r.rollout)
	steering := func(do func(context.Context, uint64, audit.Author) error) func(context.Context, *steerRequest) (Steered, error) {
		return func(ctx context.Context, in *steerRequest) (Steered, error) {
			return r.steer(ctx, &in.RolloutAddress, func(id uint64) ([]string, error) { return nil, do(ctx, id, r.change(ctx, in.Because).Author()) })
		}
	}
	handle(r, operation("POST /v1/rollouts/{rollout}/pause", "Keep a rollout from further waves", Owner), steering(r.Rollouts.Pause))
	handle(r, operation("POST /v1/rollouts/{rollout}/resume", "Let a paused or halted rollout go on", Owner), steering(r.Rollouts.Resume))
	handle(r, operation("POST /v1/rollouts/{rollout}/rollback", "Undo a rollout, everywhere at once", Owner), func(ctx context.Context, in *undoRequest) (Steered, error) {
		return r.steer(ctx, &in.RolloutAddress, func(id uint64) ([]string, error) {
			opts, err := r.forcibleChange(ctx, in.Forcible)
			if err != nil {
				return nil, err
			}
			opts.Permit = nil // the rollout's service stands for both sides of each of its changes
			result, err := r.Rules.RollBackRollout(ctx, id, opts)
			return result.Notices, err
		})
	})
}

func (r *router) rollouts(ctx context.Context, in *rolloutsRequest) (page RolloutPage, err error) {
	q := rollouts.Query{Before: uint64(in.After), Limit: in.Limit}
	if q.Services, err = callerOf(ctx).narrow(in.Service); err != nil {
		return page, err
	}
	switch in.State {
	case "all":
	case "under-way":
		q.States = []rollouts.State{rollouts.Running, rollouts.Paused, rollouts.Halted}
	default:
		q.States = []rollouts.State{rollouts.State(in.State)}
	}
	var next uint64
	page.Rollouts, next, err = r.Rollouts.List(ctx, q)
	if next != 0 {
		page.Next = strconv.FormatUint(next, 10)
	}
	return page, err
}

// rollout returns one that the caller may see. Its service never changes, so that holds for a later write too.
func (r *router) rollout(ctx context.Context, in *RolloutAddress) (rollouts.Rollout, error) {
	found, err := r.Rollouts.Get(ctx, uint64(in.Rollout))
	if err != nil {
		return found, err
	}
	return found, callerOf(ctx).mayTouch(found.Service)
}

func (r *router) steer(ctx context.Context, in *RolloutAddress, do func(id uint64) (notices []string, err error)) (out Steered, err error) {
	if _, err = r.rollout(ctx, in); err != nil {
		return out, err
	}
	if out.Notices, err = do(uint64(in.Rollout)); err != nil {
		return out, err
	}
	out.Rollout, err = r.rollout(ctx, in)
	return out, err
}
