package loop

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
)

// Task tracks work that is tried over and over. It logs when the work starts to fail and
// when it works again, and not at every attempt in between. It is safe for concurrent use.
type Task struct {
	// Name says what the work is, as in "sending webhooks". Logs and metrics show it.
	Name string
	// Level and Message are those of the line that is logged when the work starts to
	// fail. Change them, if at all, before the first report.
	Level   slog.Level
	Message string

	log     *slog.Logger
	failure atomic.Pointer[error]
}

// NewTask returns a task that is not failing.
func NewTask(log *slog.Logger, name string) *Task {
	return &Task{Name: name, Level: slog.LevelWarn, Message: name + " failed, and will be tried again", log: log}
}

// Report takes the result of one attempt. Do not report an attempt that a shutdown interrupted.
func (t *Task) Report(err error) {
	if err == nil {
		if t.failure.Swap(nil) != nil {
			t.log.Info(t.Name + " works again")
		}
		return
	}
	if t.failure.Swap(new(fmt.Errorf("%s: %w", t.Name, err))) == nil {
		t.log.Log(context.Background(), t.Level, t.Message, "error", err)
	}
}

// Failing reports whether the last attempt failed.
func (t *Task) Failing() bool { return t.failure.Load() != nil }

// Err returns the last attempt's error with the task's name before it, or nil.
func (t *Task) Err() error {
	if err := t.failure.Load(); err != nil {
		return *err
	}
	return nil
}
