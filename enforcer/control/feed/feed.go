// Package feed sends nodes the configuration: a whole snapshot at first, and then deltas.
//
// Each node gets only its cluster's services and rules, in the versions that have reached
// its region, and its deltas add up to exactly that snapshot. The feed does not compile
// what it sends, so a node may yet reject it.
package feed

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	// watchEvery is how often the snapshot number is polled while any node
	// waits. Polling sees every process's commits, on both engines and through a
	// connection pooler, which LISTEN would not.
	watchEvery = 250 * time.Millisecond
	// A run of this process's own writes reaches nodes one by one until it is freeChanges long, and
	// from then on together, every changeEvery. Each delta costs a commit here and a sync on every node.
	freeChanges = 40
	changeEvery = 50 * time.Millisecond
	// keptMarks is how many snapshots a node may be behind and still get a delta.
	keptMarks = 100_000
	// maxShared bounds the deltas that a feed remembers, counted with their objects.
	maxShared = 4 * maxDeltaObjects
	// maxLongReads keeps most of the pool's connections free while a fleet starts.
	maxLongReads = 4
)

// Feed gives nodes their updates. However many of them wait, it watches the
// store with one query at a time, and reads each delta once for each cluster and region.
// It has no goroutine: one of the waiting callers watches for all of them.
type Feed struct {
	db *controldb.DB
	// watching is held by the caller that polls for all, and polling during each of its queries.
	watching, polling controldb.Semaphore
	longReads         controldb.Semaphore

	mu      sync.Mutex
	head    nodewire.Version
	readAt  time.Time     // when the query for head began
	pacedTo time.Time     // before this, a write waits for others to share its delta
	changed chan struct{} // closed and replaced with head
	deltas  map[deltaKey]*sharedDelta
	shared  int // the size of deltas, toward maxShared
}

type deltaKey struct {
	since, head nodewire.Version
	services    string
	region      string
}

type sharedDelta struct {
	reading controldb.Semaphore
	read    bool
	whole   bool // there is no such delta, or it is too large
	hadKeys bool
	objects []rules.Object
}

// New returns a feed, which all the nodes that a process serves should share.
func New(db *controldb.DB) *Feed {
	return &Feed{
		db: db, watching: make(controldb.Semaphore, 1), polling: make(controldb.Semaphore, 1), longReads: make(controldb.Semaphore, maxLongReads),
		changed: make(chan struct{}), deltas: map[deltaKey]*sharedDelta{},
	}
}

// Next calls take with the update that a node lacks, unless the wait ends with
// none. A whole snapshot is read page by page as take consumes it, and holds no
// connection or transaction in between.
func (f *Feed) Next(ctx context.Context, ask nodewire.Ask, take func(nodewire.Update) error) error {
	head, err := f.await(ctx, ask.Seen, ask.Wait)
	if err != nil {
		return fmt.Errorf("read the snapshot's number: %w", err)
	}
	if head == ask.Seen {
		return nil
	}
	return f.send(ctx, ask, head, take)
}

// Recall is like [Feed.Next], but its update leads to a snapshot that some node has had, however long ago.
func (f *Feed) Recall(ctx context.Context, ask nodewire.Ask, number uint64, take func(nodewire.Update) error) error {
	to := nodewire.Version{Number: number}
	if err := f.db.QueryRowContext(ctx, `SELECT mark FROM rules_marks WHERE snapshot = $1`, int64(number)).Scan(&to.Mark); err != nil {
		return fmt.Errorf("find snapshot %d: %w", number, err)
	}
	return f.send(ctx, ask, to, take)
}

func (f *Feed) send(ctx context.Context, ask nodewire.Ask, head nodewire.Version, take func(nodewire.Update) error) error {
	delta, err := f.delta(ctx, ask, head)
	if err != nil {
		return fmt.Errorf("read the changes since snapshot %d: %w", ask.Since.Number, err)
	}
	update := nodewire.Update{Version: head, Whole: delta.whole, HadKeys: delta.hadKeys, Services: ask.Services, Region: ask.Region, Objects: nodewire.Listed(delta.objects)}
	if delta.whole {
		update.Objects = f.view(head, ask).whole(ctx)
	}
	return take(update)
}

func (f *Feed) latest() (head nodewire.Version, readAt time.Time, changed <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.head, f.readAt, f.changed
}

// await returns the current version as soon as it differs from seen, or when the wait is over.
func (f *Feed) await(ctx context.Context, seen nodewire.Version, wait time.Duration) (nodewire.Version, error) {
	arrived := time.Now()
	head, _, changed := f.latest()
	// The node may have its version from a process that is ahead of this one. Poll
	// first, or an out-of-date head would take the node back.
	if head != seen || head.Number == 0 || wait <= 0 {
		if err := f.poll(ctx, arrived); err != nil {
			return head, err
		}
		if head, _, changed = f.latest(); head != seen || wait <= 0 {
			return head, nil
		}
	}
	over := time.After(wait)
	var err error
	select {
	case f.watching <- struct{}{}:
		defer func() { <-f.watching }()
		err = f.watch(ctx, changed, over)
	case <-changed:
	case <-over:
	case <-ctx.Done():
		err = ctx.Err()
	}
	head, _, _ = f.latest()
	return head, err
}

func (f *Feed) watch(ctx context.Context, changed <-chan struct{}, over <-chan time.Time) error {
	for {
		_, readAt, _ := f.latest()
		due := readAt.Add(watchEvery)
		// This process's own writes need not wait for the next poll.
		written, nextWrite := f.db.LastWrite()
		if written.After(readAt) {
			f.mu.Lock()
			due = later(written, f.pacedTo)
			f.mu.Unlock()
		}
		select {
		case <-time.After(time.Until(due)):
			if err := f.poll(ctx, due); err != nil {
				return err
			}
		case <-nextWrite:
		case <-changed:
			return nil
		case <-over:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// poll reads the head, unless a query that began after the given time has done so.
func (f *Feed) poll(ctx context.Context, after time.Time) error {
	return f.polling.Do(ctx, func() error {
		if _, readAt, _ := f.latest(); readAt.After(after) {
			return nil
		}
		began := time.Now()
		head, err := markedHead(ctx, f.db.DB)
		if err != nil {
			return err
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.readAt = began; head != f.head {
			close(f.changed)
			f.head, f.changed, f.shared = head, make(chan struct{}), 0
			clear(f.deltas)
			if !began.Before(f.pacedTo) { // a node that arrives does not wait, and must not put the others back
				f.pacedTo = later(f.pacedTo, began.Add(-freeChanges*changeEvery)).Add(changeEvery)
			}
		}
		return nil
	})
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// markedHead returns the current version, and gives it its random mark if no process has yet.
func markedHead(ctx context.Context, db *sql.DB) (head nodewire.Version, err error) {
	err = db.QueryRowContext(ctx, `SELECT h.snapshot, COALESCE(m.mark, '') FROM rules_head h LEFT JOIN rules_marks m ON m.snapshot = h.snapshot`).
		Scan(&head.Number, &head.Mark)
	if err != nil || head.Mark != "" {
		return head, err
	}
	err = sqlrows.Transact(ctx, db, nil, func(tx *sql.Tx) error {
		// The update changes nothing, and returns the mark of a process that came first.
		// SQLite needs the WHERE to tell this ON from a join's.
		err := tx.QueryRowContext(ctx, `
			INSERT INTO rules_marks (snapshot, mark) SELECT snapshot, CAST($1 AS TEXT) FROM rules_head WHERE TRUE
			ON CONFLICT (snapshot) DO UPDATE SET mark = rules_marks.mark RETURNING snapshot, mark`, rand.Text()).Scan(&head.Number, &head.Mark)
		if err == nil {
			_, err = tx.ExecContext(ctx, `DELETE FROM rules_marks WHERE snapshot < $1`, int64(head.Number)-keptMarks)
		}
		return err
	})
	return head, err
}

// delta reads the changes between two versions, once for all the nodes that need the same ones.
func (f *Feed) delta(ctx context.Context, ask nodewire.Ask, head nodewire.Version) (*sharedDelta, error) {
	key := deltaKey{ask.Since, head, strings.Join(ask.Services, "\n"), ask.Region}
	f.mu.Lock()
	if f.shared > maxShared {
		f.shared = 0
		clear(f.deltas)
	}
	d := f.deltas[key]
	if d == nil {
		d = &sharedDelta{reading: make(controldb.Semaphore, 1)}
		f.deltas[key] = d
		f.shared += 1 + len(ask.Services)
	}
	f.mu.Unlock()
	return d, d.reading.Do(ctx, func() (err error) {
		if d.read {
			return nil
		}
		if d.objects, d.whole, err = f.view(head, ask).since(ctx, ask.Since); err != nil {
			return err
		}
		if d.hadKeys, err = controldb.HadKeys(ctx, f.db, head.Number); err != nil {
			return err
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		d.read = true
		f.shared += len(d.objects)
		return nil
	})
}
