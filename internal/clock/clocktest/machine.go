// Package clocktest gives tests a machine whose clocks they can move.
package clocktest

import (
	"sync/atomic"
	"time"

	"github.com/tollbook/tollbook/internal/clock"
)

// Machine has clocks that stand still unless they are moved. It is safe for concurrent use.
type Machine struct {
	boot                    string
	wall, monotonic, uptime atomic.Int64
}

// Boot starts a machine with its wall clock at a time.
func Boot(id string, wall time.Time) *Machine {
	m := &Machine{boot: id}
	m.wall.Store(wall.UnixNano())
	return m
}

// Clock returns the clock of a process that starts now.
func (m *Machine) Clock() *clock.Clock {
	return clock.New(clock.Source{
		Boot: m.boot,
		Read: func() (time.Time, time.Duration) {
			return time.Unix(0, m.wall.Load()), time.Duration(m.monotonic.Load())
		},
		Uptime: func() time.Duration { return time.Duration(m.uptime.Load()) },
	})
}

// Step moves the wall clock alone.
func (m *Machine) Step(d time.Duration) { m.wall.Add(int64(d)) }

// Suspend lets time pass that the monotonic clock does not count.
func (m *Machine) Suspend(d time.Duration) {
	m.uptime.Add(int64(d))
	m.Step(d)
}

// Run lets time pass.
func (m *Machine) Run(d time.Duration) {
	m.monotonic.Add(int64(d))
	m.Suspend(d)
}
