package consumers

import (
	"context"
	"fmt"
	"maps"

	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Status is what this process has done for the books.
type Status struct {
	// Stored counts the messages that Consume has stored, copies included.
	Stored uint64
	// Failing says, of each task that Consume and Keep repeat, whether its last attempt failed.
	Failing map[string]bool
}

// Status reads neither store.
func (b *Books) Status() Status {
	b.reporting.Lock()
	defer b.reporting.Unlock()
	return Status{b.stored.Load(), maps.Clone(b.failing)}
}

func (b *Books) noteChore(name string, failing bool) {
	b.reporting.Lock()
	defer b.reporting.Unlock()
	b.failing[name] = failing
}

// Awaited returns the watermarks of the gateways' streams that a proof of the
// present would wait for: those that have not ended, unless their silence is waived.
func (b *Books) Awaited(ctx context.Context) (watermarksUS []int64, err error) {
	watermarksUS, err = sqlrows.Collect(ctx, b.control, func(us *int64) []any { return []any{us} }, `
		SELECT watermark_us FROM streams WHERE NOT ended AND to_us = 0
		AND NOT EXISTS (SELECT 1 FROM waivers WHERE stream = id AND through_seal >= verified_seal)`)
	if err != nil {
		return nil, fmt.Errorf("reading the streams' watermarks: %w", err)
	}
	return watermarksUS, nil
}

// CountDeadLetters returns how many messages cannot be decoded, and how many came for a frozen day.
func (b *Books) CountDeadLetters(ctx context.Context) (undecodable, quarantined uint64, err error) {
	return b.countDeadLetters(ctx, AllTime())
}
