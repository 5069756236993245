package api

import (
	"context"

	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/audit"
)

type rolloutsRequest struct {
	State   string `query:"state" default:"under-way" enum:"under-way,all,running,paused,halted,complete,superseded,rolled-back" doc:"under-way is running, paused or halted."`
	Service string `query:"service" maxLength:"256"`
	Limit   int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After   int64  `query:"after" minimum:"0" doc:"The next of the page before."`
}

// RolloutID is the rollout that a path names.
type RolloutID struct {
	Rollout int64 `path:"rollout" minimum:"1"`
}

type pauseRequest struct {
	RolloutID
	ReasonParam
}

type rollBackRolloutRequest struct {
	RolloutID
	ForceParams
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

// rolloutHandlers serves rollouts. Its changes take no precondition: a rollout's
// number names one change, and repeating a request is harmless.
type rolloutHandlers struct {
	config configuration
}

func mountRollouts(r *router, b *Backend) {
	h := rolloutHandlers{configOf(b)}
	handle(r, operation("GET /rollouts", "List rollouts, newest first", tokens.RoleOwner), h.list)
	handle(r, operation("GET /rollouts/{rollout}", "Read a rollout", tokens.RoleOwner), h.get)
	pauseOrResume := func(do func(context.Context, uint64, audit.Author) error) func(context.Context, *pauseRequest) (Steered, error) {
		return func(ctx context.Context, in *pauseRequest) (Steered, error) {
			return h.change(ctx, &in.RolloutID, func(id uint64) ([]string, error) {
				return nil, do(ctx, id, h.config.options(ctx, in.ReasonParam).Author())
			})
		}
	}
	handle(r, operation("POST /rollouts/{rollout}/pause", "Keep a rollout from further waves", tokens.RoleOwner), pauseOrResume(h.config.Rollouts.Pause))
	handle(r, operation("POST /rollouts/{rollout}/resume", "Let a paused or halted rollout go on", tokens.RoleOwner), pauseOrResume(h.config.Rollouts.Resume))
	handle(r, operation("POST /rollouts/{rollout}/rollback", "Undo a rollout, everywhere at once", tokens.RoleOwner), func(ctx context.Context, in *rollBackRolloutRequest) (Steered, error) {
		return h.change(ctx, &in.RolloutID, func(id uint64) ([]string, error) {
			opts, err := h.config.forcibleOptions(ctx, in.ForceParams)
			if err != nil {
				return nil, err
			}
			opts.Permit = nil // get has checked the rollout's service, which all of its changes share
			result, err := h.config.Rules.RollBackRollout(ctx, id, opts)
			return result.Notices, typedRuleRefusal(err)
		})
	})
}

func (h rolloutHandlers) list(ctx context.Context, in *rolloutsRequest) (page RolloutPage, err error) {
	q := rollouts.Query{Before: uint64(in.After), Limit: in.Limit}
	if q.Services, err = callerOf(ctx).servicesToRead(in.Service); err != nil {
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
	page.Rollouts, next, err = h.config.Rollouts.List(ctx, q)
	page.Next = cursor(next)
	return page, err
}

// get returns a rollout that the caller may see. Its service never changes, so the check also covers a write that follows.
func (h rolloutHandlers) get(ctx context.Context, in *RolloutID) (rollouts.Rollout, error) {
	found, err := h.config.Rollouts.Get(ctx, uint64(in.Rollout))
	if err != nil {
		return found, err
	}
	return found, callerOf(ctx).checkService(found.Service)
}

func (h rolloutHandlers) change(ctx context.Context, in *RolloutID, do func(id uint64) (notices []string, err error)) (out Steered, err error) {
	if _, err = h.get(ctx, in); err != nil {
		return out, err
	}
	if out.Notices, err = do(uint64(in.Rollout)); err != nil {
		return out, err
	}
	out.Rollout, err = h.get(ctx, in)
	return out, err
}
