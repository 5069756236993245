package consumers

import (
	"context"
	"maps"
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

// chore logs when repeated work starts to fail and when it works again, and not
// at every attempt in between.
type chore struct {
	books   *Books
	name    string
	failing bool
}

func newChore(b *Books, name string) *chore {
	b.noteChore(name, false)
	return &chore{books: b, name: name}
}

func (c *chore) report(ctx context.Context, err error) {
	switch {
	case ctx.Err() != nil:
		return
	case err != nil && !c.failing:
		c.books.log.Warn(c.name+" failed, and will be tried again", "error", err)
	case err == nil && c.failing:
		c.books.log.Info(c.name + " works again")
	}
	c.failing = err != nil
	c.books.noteChore(c.name, c.failing)
}

func (b *Books) noteChore(name string, failing bool) {
	b.reporting.Lock()
	defer b.reporting.Unlock()
	b.failing[name] = failing
}
