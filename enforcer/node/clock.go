package node

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	watchClockEvery = time.Second
	saveClockEvery  = time.Minute
)

// clockNote lets a node that restarts while the wall clock is wrong carry on with the right time.
type clockNote struct {
	V int `json:"v"`
	clock.State
}

func (n *Node) resumeClock() clock.State {
	var note clockNote
	if n.state.readNote(clockFile, &note) && note.V == 1 {
		n.clock.Resume(note.State)
	}
	n.clock.Now() // reading the clock makes it notice a step, so that the note says when the step began
	return n.saveClock()
}

// saveClock writes the clock's note. Without the note, the next start believes the wall clock.
func (n *Node) saveClock() clock.State {
	state := n.clock.State()
	n.state.writeNote(clockFile, clockNote{1, state})
	return state
}

// watchClock logs the wall clock's steps since the state saved, and rewinds the counters when one back is followed.
func (n *Node) watchClock(ctx context.Context, saved clock.State) {
	for loop.Pause(ctx, watchClockEvery, nil) {
		n.followRewind()
		s := n.clock.State()
		if s.OffsetUS != saved.OffsetUS {
			n.opts.Logger.Warn("the system clock's step has lasted, and is now followed", "step", time.Duration(s.OffsetUS-saved.OffsetUS)*time.Microsecond)
		} else if s.StepUS != saved.StepUS && s.StepUS != s.OffsetUS {
			n.opts.Logger.Warn("the system clock has stepped; the node keeps its own time until the step has lasted", "step", time.Duration(s.StepUS-s.OffsetUS)*time.Microsecond)
		}
		if s.OffsetUS != saved.OffsetUS || s.StepUS != saved.StepUS || s.UptimeUS-saved.UptimeUS >= saveClockEvery.Microseconds() {
			saved = n.saveClock()
		}
	}
}

func (n *Node) followRewind() {
	n.clock.Now() // an idle node notices a step too
	if rewinds := n.clock.Rewinds(); n.rewinds.Swap(rewinds) != rewinds {
		if n.enforcer.Rewind(n.clock.Now()); n.leases == nil {
			n.checkpoint() // a checkpoint dated in the future would seem to include the records that follow it
		}
	}
}
