package spool

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/tollbook/tollbook/schemas"
)

// Spool is a directory of streams. Its user keeps other processes out of it.
type Spool struct {
	Dir          string
	SegmentBytes int64
	// Scratch skips syncing and preallocation, for a spool that a crash discards.
	Scratch bool
	Logger  *slog.Logger
	// Boot identifies the machine's present boot. It is empty if that is unknown.
	Boot string
	// Crashed, unless nil, is called by Recover for each stream that it has to end, after its records.
	Crashed func(Crash)

	used atomic.Int64
}

// Used returns the bytes that the streams hold, leaving out unused preallocation.
func (s *Spool) Used() int64 { return s.used.Load() }

func (s *Spool) preallocation() int64 {
	if s.Scratch {
		return 0
	}
	return s.SegmentBytes
}

type segment struct {
	number uint64
	size   int64
	synced int64
	cover  uint64 // the highest cover of its entries
	// retired says that the segment is whole and that its successor is on disk.
	// Until then it may hold the only trace of the stream's position.
	retired bool
}

// Log is one stream's segments. It is safe for concurrent use, and a Write
// never waits for a Sync or a Rotate to reach the disk.
type Log struct {
	spool  *Spool
	dir    string
	stream schemas.Stream

	syncing sync.Mutex // held throughout Sync, Rotate and Close
	mark    *os.File   // holds the last synced position; see publish

	incomplete sync.Once

	mu       sync.Mutex
	file     *os.File   // the last segment; nil once closed
	segments []*segment // empty only once removed
	freed    uint64     // the last segment whose deletion has begun
	written  Position
	synced   Position
	err      error // sticky
}

// Create starts a stream's log at the given position.
func (s *Spool) Create(stream schemas.Stream, at Position) (_ *Log, err error) {
	l := &Log{spool: s, dir: streamDir(s.Dir, stream.ID), stream: stream, written: at, synced: at}
	if err := os.Mkdir(l.dir, 0o700); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			l.Release()
			err = errors.Join(err, os.RemoveAll(l.dir))
		}
	}()
	head := appendFrame(segmentHead(stream), kindMark, at, nil)
	if l.file, err = createSegment(l.dir, 1, head, s.preallocation(), !s.Scratch); err != nil {
		return nil, err
	}
	if !s.Scratch {
		if l.mark, err = os.OpenFile(filepath.Join(l.dir, markName), os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
			return nil, err
		}
		if err := errors.Join(l.writeBootID(), syncDir(s.Dir)); err != nil {
			return nil, err
		}
	}
	l.segments = []*segment{{number: 1, size: int64(len(head))}}
	s.used.Add(int64(len(head)))
	l.publish(l.segments[0], int64(len(head)), at)
	return l, nil
}

// Stream returns the stream's registration.
func (l *Log) Stream() schemas.Stream { return l.stream }

// Progress returns how much is written, and how much of that is synced.
func (l *Log) Progress() (written, synced Position) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.written, l.synced
}

// Err returns the error that stopped the log for good, if one has.
func (l *Log) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

func (l *Log) last() *segment { return l.segments[len(l.segments)-1] }

// Write hands the batch to the kernel and empties it. After an error nothing
// counts as written, the batch is unchanged, and Write may be tried again.
//
// It reports whether a Rotate is due. That is so with a quarter of the segment
// still free, for the writes that come meanwhile; past that the file grows.
func (l *Log) Write(b *Batch) (rotate bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return false, l.err
	}
	if l.file == nil {
		return false, os.ErrClosed
	}
	seg := l.last()
	if _, err := l.file.WriteAt(b.buf, seg.size); err != nil {
		// A partial write may have left whole frames, which recovery must not find. Writing zeros over them
		// fails at the same point, but only after it has erased them.
		_, _ = l.file.WriteAt(make([]byte, len(b.buf)), seg.size)
		return false, fmt.Errorf("writing %s: %w", segmentPath(l.dir, seg.number), errors.Unwrap(err))
	}
	seg.size += int64(len(b.buf))
	seg.cover = max(seg.cover, b.cover)
	l.spool.used.Add(int64(len(b.buf)))
	l.written = b.after
	b.Reset(b.after)
	return l.due(), nil
}

func (l *Log) due() bool { return l.file != nil && l.last().size >= l.spool.SegmentBytes/4*3 }

// RotationDue reports whether the last segment is nearly full.
func (l *Log) RotationDue() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.due()
}

// Sync makes what is written durable, and so readable.
func (l *Log) Sync() error {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	return l.syncLast()
}

func (l *Log) syncLast() error {
	l.mu.Lock()
	if l.err != nil || l.file == nil || l.last().synced == l.last().size {
		defer l.mu.Unlock()
		return l.err
	}
	file, seg, size, at := l.file, l.last(), l.last().size, l.written
	l.mu.Unlock()
	if err := l.fsync(file, seg); err != nil {
		return err
	}
	l.publish(seg, size, at)
	return nil
}

// fsync syncs a segment. A failure stops the log for good, because the kernel may have dropped the pages that
// it could not write, and would then report success the next time.
func (l *Log) fsync(file *os.File, seg *segment) error {
	if l.spool.Scratch {
		return nil
	}
	err := file.Sync()
	if err == nil {
		return nil
	}
	l.MarkIncomplete()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = fmt.Errorf("syncing %s: %w; nothing more can be recorded, so check the disk and restart",
		segmentPath(l.dir, seg.number), errors.Unwrap(err))
	return l.err
}

// publish lets readers have a segment up to size, which is synced.
//
// It first writes the position to the mark file. With that, recovery can tell a damaged tail, which was synced
// and may have been shipped, from a torn one, which was neither. The mark is only a lower bound, so it is not
// synced and its errors are ignored.
func (l *Log) publish(seg *segment, size int64, at Position) {
	if l.mark != nil {
		_, _ = l.mark.WriteAt(appendFrame(nil, kindMark, at, nil), 0)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	seg.synced, l.synced = size, at
}

// Rotate moves writing to a new segment, and syncs. If the segment cannot be
// made, writing stays where it was and Rotate may be tried again.
func (l *Log) Rotate() error {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	l.mu.Lock()
	if l.err != nil || l.file == nil {
		defer l.mu.Unlock()
		return l.err
	}
	oldFile, old := l.file, l.last()
	l.mu.Unlock()

	head, next := segmentHead(l.stream), &segment{number: old.number + 1}
	file, err := createSegment(l.dir, next.number, head, l.spool.preallocation(), !l.spool.Scratch)
	if err != nil {
		return fmt.Errorf("creating %s: %w", segmentPath(l.dir, next.number), err)
	}
	l.mu.Lock()
	at := l.written
	if _, err := file.WriteAt(appendFrame(nil, kindMark, at, nil), int64(len(head))); err != nil {
		l.mu.Unlock()
		return errors.Join(err, file.Close(), removeFile(segmentPath(l.dir, next.number)))
	}
	next.size = int64(len(head) + headerBytes)
	l.spool.used.Add(next.size)
	l.file, l.segments = file, append(l.segments, next)
	l.mu.Unlock()

	_ = oldFile.Truncate(old.size) // zeros left behind only waste space
	err = l.fsync(oldFile, old)
	_ = oldFile.Close() // any write error has been reported by the sync
	if err != nil {
		return err
	}
	l.publish(old, old.size, at)
	if err := l.syncLast(); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	old.retired = true
	return nil
}

// Close syncs and ends writing, which must have stopped. The log stays readable.
func (l *Log) Close() error {
	l.syncing.Lock()
	l.mu.Lock()
	if l.file != nil {
		_ = l.file.Truncate(l.last().size) // as in Rotate
	}
	l.mu.Unlock()
	err := l.syncLast()
	l.syncing.Unlock()
	l.Release()
	return err
}

// Release closes the files without syncing them, as a crash would.
func (l *Log) Release() {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	_, _ = l.file.Close(), l.mark.Close() // either may be nil, which Close allows
	l.file, l.mark = nil, nil
}

// Freeable reports whether the oldest segment holds nothing after the given seal.
func (l *Log) Freeable(seal uint64) bool { return l.freeable(seal) != nil }

func (l *Log) freeable(seal uint64) *segment {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Recovery needs the records after the last synced seal, so they stay even if the caller names a later
	// seal.
	if len(l.segments) == 0 || !l.segments[0].retired || l.segments[0].cover > min(seal, l.synced.Seal) {
		return nil
	}
	return l.segments[0]
}

// Free deletes the oldest segments that hold nothing after the given seal, for as
// long as the spool uses more than keep bytes. The last segment always stays.
// Only one goroutine may call Free and Remove.
func (l *Log) Free(seal uint64, keep int64) error {
	for seg := l.freeable(seal); seg != nil && l.spool.Used() > keep; seg = l.freeable(seal) {
		if err := l.dropOldest(seg); err != nil {
			return err
		}
	}
	return nil
}

func (l *Log) dropOldest(seg *segment) error {
	l.mu.Lock()
	l.freed = seg.number
	l.mu.Unlock()
	if err := removeFile(segmentPath(l.dir, seg.number)); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.segments = l.segments[1:]
	l.spool.used.Add(-seg.size)
	return nil
}

// Remove deletes the stream, which must have written its final seal.
func (l *Log) Remove() error {
	l.Release()
	l.mu.Lock()
	segments := l.segments
	l.mu.Unlock()
	for i, seg := range segments {
		// The final seal goes last, even if power fails: records found without
		// it would be sealed a second time.
		if i == len(segments)-1 && !l.spool.Scratch {
			if err := syncDir(l.dir); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
		if err := l.dropOldest(seg); err != nil {
			return err
		}
	}
	return os.RemoveAll(l.dir)
}
