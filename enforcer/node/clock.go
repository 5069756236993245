package node

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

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

func (n *Node) clockPath() string { return filepath.Join(n.opts.Dir, stateDir, clockFile) }

func (n *Node) resumeClock() {
	var note clockNote
	if text, err := os.ReadFile(n.clockPath()); err == nil && json.Unmarshal(text, &note) == nil && note.V == 1 {
		n.clock.Resume(note.State)
	}
	n.clock.Now() // so that the note has the beginning of a step
	n.saveClock()
}

// saveClock may fail: without the note, a start merely believes the wall clock.
func (n *Node) saveClock() clock.State {
	state := n.clock.State()
	text, _ := json.Marshal(clockNote{1, state}) // a string and integers cannot fail
	_ = renameio.WriteFile(n.clockPath(), text, 0o600, renameio.WithTempDir(filepath.Join(n.opts.Dir, stateDir, tempDir)))
	return state
}

// watchClock logs the wall clock's steps, and rewinds the counters when one back is followed.
func (n *Node) watchClock(ctx context.Context) {
	saved := n.clock.State()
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
		if n.enforcer.Rewind(n.clock.Now()); n.lessee == nil {
			n.checkpoint() // one from the future would seem to hold the records that follow
		}
	}
}
