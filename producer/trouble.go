package producer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
)

// trouble remembers whether a task that is retried is failing, and logs only
// when that changes.
type trouble struct {
	log   *slog.Logger
	level slog.Level
	task  string
	last  atomic.Pointer[error]
}

func (t *trouble) note(err error) {
	if err == nil {
		if t.last.Swap(nil) != nil {
			t.log.Info(t.task + " works again")
		}
		return
	}
	wrapped := fmt.Errorf("%s: %w", t.task, err)
	if t.last.Swap(&wrapped) == nil {
		t.log.Log(context.Background(), t.level, t.task+" is failing", "error", err)
	}
}

func (t *trouble) failing() bool { return t.last.Load() != nil }

func (t *trouble) err() error {
	if err := t.last.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *courier) troubles() error {
	return errors.Join(c.disk.err(), c.kafka.err(), c.registry.err(), c.freeing.err())
}
