package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/google/renameio/v2"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// The deltas are folded in once they pass both an eighth of the whole snapshot
	// and this size. A change then costs about nine times its own bytes in all.
	minCompactBytes = 64 << 10
	compactShare    = 8
	// rebuildAfter spaces the whole snapshots that a node with a failing disk asks for.
	rebuildAfter = 5 * time.Minute
)

// cache keeps the last good snapshot in one file: a whole update and the deltas
// since, as they came over the wire.
//
// A cache that cannot be written is deleted, because starting from a stale one
// would bring back revoked keys. The node serves on, and says so in its report.
type cache struct {
	state     stateFolder
	services  []string
	region    string
	log       *slog.Logger
	uptime    func() time.Duration
	overgrown loop.Signal

	mu               sync.Mutex
	file             *os.File // nil while there is no cache
	wholeBytes, size int64
	failure          error
	failedAt         time.Duration // by uptime
}

func (c *cache) path() string { return c.state.path(cacheFile) }

// load returns the cached snapshot, or nil.
func (c *cache) load() (*rules.Snapshot, nodewire.Version) {
	file, err := os.OpenFile(c.path(), os.O_RDWR, 0)
	if err == nil {
		var snapshot *rules.Snapshot
		var version nodewire.Version
		if snapshot, version, err = c.read(file); err == nil {
			c.file = file
			c.checkGrowth()
			return snapshot, version
		}
		_ = file.Close() // the error from reading is the one to report
	}
	if !errors.Is(err, fs.ErrNotExist) {
		c.log.Warn("the cached snapshot cannot be used; the node needs a whole one from the control plane", "file", c.path(), "error", err)
	}
	return nil, nodewire.Version{}
}

func (c *cache) read(file *os.File) (*rules.Snapshot, nodewire.Version, error) {
	in := nodewire.NewReader(file)
	whole, err := in.Next()
	if err != nil {
		return nil, whole.Version, err
	}
	if !slices.Equal(whole.Services, c.services) {
		return nil, whole.Version, errors.New("it was kept for other services")
	}
	if whole.Region != c.region {
		return nil, whole.Version, errors.New("it was kept for another region")
	}
	snapshot, err := compileWhole(whole, func(rules.Object) {})
	if err != nil {
		return nil, whole.Version, err
	}
	c.wholeBytes = in.Offset()
	objects, last, end, err := readDeltas(in, whole)
	// A crash during an append leaves part of a delta, which was never reported.
	if c.size = end; errors.Is(err, nodewire.ErrCutShort) {
		err = file.Truncate(end)
	}
	if err == nil {
		snapshot, err = snapshot.Apply(last.Number, objects)
	}
	return snapshot.CheckingKeys(last.HadKeys), last.Version, err
}

// readDeltas reads the deltas that follow the update from. It returns all their objects, the last update read,
// and the offset where that ends. After an error, the results cover the good deltas before it.
func readDeltas(in *nodewire.Reader, from nodewire.Update) (objects []rules.Object, to nodewire.Update, end int64, err error) {
	for to = from; ; {
		end = in.Offset()
		delta, err := in.Next()
		if errors.Is(err, io.EOF) {
			return objects, to, end, nil
		}
		var more []rules.Object
		if err == nil {
			more, err = appendObjects(objects, delta)
		}
		if err != nil {
			return objects, to, end, err
		}
		objects, to = more, delta
	}
}

func (c *cache) append(delta nodewire.Update) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file == nil {
		return
	}
	delta.Services, delta.Region = nil, "" // the whole update at the start of the file has them
	out := io.NewOffsetWriter(c.file, c.size)
	if err := errors.Join(nodewire.Write(out, delta), c.file.Sync()); err != nil {
		c.fail(err)
		return
	}
	written, _ := out.Seek(0, io.SeekCurrent) // an OffsetWriter's Seek does no I/O
	c.size += written
	c.checkGrowth()
}

func (c *cache) checkGrowth() {
	if c.size-c.wholeBytes > max(c.wholeBytes/compactShare, minCompactBytes) {
		c.overgrown.Raise()
	}
}

// fail gives up the cache. The caller holds mu.
func (c *cache) fail(err error) {
	c.closeFile()
	_ = os.Remove(c.path()) // nothing more can be done about a disk that refuses this too
	c.failure, c.failedAt = fmt.Errorf("the snapshot cannot be cached, so a restart will need the control plane: %w", err), c.uptime()
	c.log.Error(c.failure.Error())
}

func (c *cache) closeFile() {
	if c.file != nil {
		_ = c.file.Close() // every write was synced
		c.file = nil
	}
}

func (c *cache) err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure
}

// wantsWhole reports whether it is time to try again after a failure.
func (c *cache) wantsWhole() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure != nil && c.uptime()-c.failedAt >= rebuildAfter
}

// pendingCache is a file with a whole snapshot, which will replace the cache. It keeps its first error.
type pendingCache struct {
	file *renameio.PendingFile
	out  *nodewire.Writer
	size int64
	err  error
}

func (c *cache) newPending(whole nodewire.Update) *pendingCache {
	file, err := c.state.create(c.path())
	if err != nil {
		return &pendingCache{err: err}
	}
	whole.Services, whole.Region = c.services, c.region
	return &pendingCache{file: file, out: nodewire.NewWriter(file, whole)}
}

func (p *pendingCache) add(o rules.Object) {
	if p.err == nil {
		p.out.Add(o)
	}
}

// finish does the slow syncing, which should not hold the cache's lock.
func (p *pendingCache) finish() {
	if p.err == nil {
		p.err = errors.Join(p.out.Close(), p.file.Sync())
	}
	if p.err == nil {
		p.size, p.err = p.file.Seek(0, io.SeekCurrent)
	}
}

func (p *pendingCache) discard() {
	if p.file != nil {
		_ = p.file.Cleanup() // the next start empties the folder
	}
}

func (c *cache) replace(pending *pendingCache) {
	pending.finish()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.adopt(pending, 0); err != nil {
		c.fail(err)
	}
}

// adopt replaces the cache with a finished file, to which deltaBytes of deltas have been added. The caller
// holds mu.
func (c *cache) adopt(pending *pendingCache, deltaBytes int64) (err error) {
	if pending.err != nil {
		return pending.err
	}
	if err := pending.file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	c.closeFile()
	if c.file, err = os.OpenFile(c.path(), os.O_RDWR, 0); err != nil {
		return err
	}
	c.wholeBytes, c.size, c.failure = pending.size, pending.size+deltaBytes, nil
	// Later deltas go to the new file, so its name must outlive a power cut.
	dir, err := os.Open(string(c.state))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// compactWhenDue merges the deltas into the whole snapshot when they have grown large. It has its own
// goroutine, so that no change waits for it.
func (c *cache) compactWhenDue(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.overgrown:
			c.compact(ctx)
		}
	}
}

func (c *cache) compact(ctx context.Context) {
	c.mu.Lock()
	file, wholeBytes, size := c.file, c.wholeBytes, c.size
	c.mu.Unlock()
	if file == nil || size-wholeBytes <= max(wholeBytes/compactShare, minCompactBytes) {
		return
	}
	pending := c.merge(ctx, io.NewSectionReader(file, 0, wholeBytes), io.NewSectionReader(file, wholeBytes, size-wholeBytes))
	defer pending.discard()
	pending.finish()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file != file || ctx.Err() != nil {
		return
	}
	var meanwhile int64
	if pending.err == nil {
		meanwhile, pending.err = io.Copy(pending.file, io.NewSectionReader(file, size, c.size-size))
	}
	if err := c.adopt(pending, meanwhile); err != nil {
		c.fail(err)
	}
}

// merge writes a new cache file from a whole update and its deltas. Only the deltas are held in memory.
func (c *cache) merge(ctx context.Context, whole, deltas io.Reader) *pendingCache {
	old, err := nodewire.NewReader(whole).Next()
	if err != nil {
		return &pendingCache{err: err}
	}
	changes, last, _, err := readDeltas(nodewire.NewReader(deltas), old)
	if err != nil {
		return &pendingCache{err: err}
	}
	type key struct {
		kind rules.Kind
		id   string
	}
	latest := map[key]rules.Object{}
	for _, o := range changes {
		latest[key{o.Kind, o.ID}] = o
	}
	changes = slices.DeleteFunc(slices.Collect(maps.Values(latest)), func(o rules.Object) bool { return o.Body == nil })
	slices.SortFunc(changes, func(a, b rules.Object) int { return a.Kind.Rank() - b.Kind.Rank() })

	pending := c.newPending(nodewire.Update{Version: last.Version, Whole: true, HadKeys: last.HadKeys})
	for o, err := range old.Objects {
		if pending.err = errors.Join(pending.err, err, ctx.Err()); pending.err != nil {
			return pending
		}
		for ; len(changes) > 0 && changes[0].Kind.Rank() <= o.Kind.Rank(); changes = changes[1:] {
			pending.add(changes[0])
		}
		if _, changed := latest[key{o.Kind, o.ID}]; !changed {
			pending.add(o)
		}
	}
	for _, o := range changes {
		pending.add(o)
	}
	return pending
}
