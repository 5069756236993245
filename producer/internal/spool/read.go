package spool

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
)

// Cursor is a place in a log. The zero Cursor is at the oldest entry.
type Cursor struct {
	segment uint64
	offset  int64
	tracker tracker
}

// Reader reads logs into a buffer of its own.
type Reader struct {
	buf     []byte
	entries []Entry
}

// Read returns the synced messages in about limit bytes of the log from c,
// except those that the given seal covers, and the cursor after them. It logs
// damage and reads on. The cursor stays the same only when there is nothing
// more to read. The entries are good until the next Read.
func (r *Reader) Read(l *Log, c Cursor, seal uint64, limit int) ([]Entry, Cursor, error) {
	seg, c, ok := l.locate(c, seal)
	if !ok {
		return nil, c, nil
	}
	path := segmentPath(l.dir, seg.number)
	for {
		want := int(min(int64(limit), seg.synced-c.offset))
		r.buf = slices.Grow(r.buf[:0], want)[:want]
		n, err := readAt(path, r.buf, c.offset)
		if err != nil {
			return nil, c, err
		}
		if n < want && l.wasFreed(seg.number) {
			c.tracker, c.offset = tracker{}, seg.synced
			return nil, c, nil
		}
		more := n == want && c.offset+int64(n) < seg.synced
		r.entries = r.entries[:0]
		used := c.tracker.scan(r.buf[:n], seg.number, c.offset, more, func(e Entry) {
			if e.cover() > seal {
				r.entries = append(r.entries, e)
			}
		}, l.logDamage)
		switch {
		case !more:
			c.offset = seg.synced
		case used == 0: // one frame is larger than the limit
			limit = headerBytes + maxPayload
			continue
		default:
			c.offset += int64(used)
		}
		return r.entries, c, nil
	}
}

// locate moves c to the first segment that has something left to read.
func (l *Log) locate(c Cursor, seal uint64) (segment, Cursor, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, seg := range l.segments {
		if seg.number < c.segment {
			continue
		}
		if seg.number > c.segment {
			if seg.number > c.segment+1 {
				c.tracker = tracker{} // the segments in between were freed, so the jump is no damage
			}
			c.segment, c.offset = seg.number, 0
		}
		switch whole := i < len(l.segments)-1 && seg.synced == seg.size; {
		case whole && seg.cover <= seal && c.offset < seg.size:
			c.tracker, c.offset = tracker{}, seg.size
		case c.offset < seg.synced:
			return *seg, c, true
		case !whole:
			return segment{}, c, false
		}
	}
	return segment{}, c, false
}

// wasFreed tells a segment that was deleted since locate found it from one that is lost.
func (l *Log) wasFreed(number uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return number <= l.freed
}

// readAt reads a missing or short file as having no more bytes. If they were lost, and not freed, the position
// in the next frame shows that.
func readAt(path string, buf []byte, offset int64) (int, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	n, err := f.ReadAt(buf, offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return n, errors.Join(err, f.Close())
}
