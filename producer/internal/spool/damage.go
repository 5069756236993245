package spool

import (
	"log/slog"

	"github.com/tollbook/tollbook/schemas"
)

// damage is a stretch of a log that cannot be read.
type damage struct {
	segment uint64
	offset  int64
	// from and to are the stream's positions before and after the stretch. They are equal if it held no record
	// or seal, or if it is at the start of the log, where nothing shows what it held.
	from, to Position
	// torn says that the stretch is the tail of the log, and was never synced.
	torn bool
}

func (d damage) seqs() schemas.SeqRange {
	return schemas.SeqRange{FromSeq: d.from.Seq + 1, ToSeq: d.to.Seq}
}

func (l *Log) logDamage(d damage) {
	log := l.spool.Logger.With("stream", l.stream.ID, "segment", segmentPath(l.dir, d.segment), "offset", d.offset)
	var lost []slog.Attr
	if seqs := d.seqs(); seqs.FromSeq <= seqs.ToSeq {
		lost = append(lost, slog.Uint64("from_seq", seqs.FromSeq), slog.Uint64("to_seq", seqs.ToSeq))
	}
	if d.from.Seal < d.to.Seal {
		lost = append(lost, slog.Uint64("from_seal", d.from.Seal+1), slog.Uint64("to_seal", d.to.Seal))
	}
	switch span := slog.GroupAttrs("", lost...); {
	case d.torn:
		log.Warn("the spool ends in a write that a crash cut short", span)
	case len(lost) == 0:
		log.Warn("the spool is damaged, with no record or seal known to be lost; check the disk")
	default:
		log.Error("the spool is damaged; check the disk, and run tollbook verify to see whether the books lack what it held", span)
	}
}

// tracker follows a stream's position from frame to frame, so that a jump shows which records and seals are
// missing.
type tracker struct {
	at    Position
	known bool // false until the first frame that has a position

	// Where the unreadable bytes since the last good frame began, if broken.
	broken  bool
	segment uint64
	offset  int64
}

func (t *tracker) markBroken(segment uint64, offset int64) {
	if !t.broken {
		t.broken, t.segment, t.offset = true, segment, offset
	}
}

// scan visits the messages in data, which is a segment's bytes from offset on. It returns where the last good
// frame ends. If more says that the segment continues after data, it returns where the next read must start.
func (t *tracker) scan(data []byte, segment uint64, offset int64, more bool, visit func(Entry), report func(damage)) int {
	end := 0
	if offset == 0 {
		if intact, _ := checkPreamble(data); intact {
			end = preambleBytes
		}
	}
	for {
		e, at, size := nextFrame(data, end, more)
		// Zeros after the last frame are preallocation.
		if at > end && (size > 0 || len(trimZeros(data[end:at])) > 0) {
			t.markBroken(segment, offset+int64(end))
		}
		if size == 0 {
			if more {
				return at
			}
			return end
		}
		end = at + size
		if e.Kind == kindStream {
			continue
		}
		before := e.before()
		if !t.known {
			t.at, t.known = before, true
		}
		if before.behind(t.at) { // a seal's second copy
			before = t.at
			e.Kind, e.After = kindMark, t.at
		}
		if t.at.behind(before) {
			t.markBroken(segment, offset+int64(at))
		}
		if t.broken {
			report(damage{segment: t.segment, offset: t.offset, from: t.at, to: before})
		}
		t.at, t.broken = e.After, false
		if e.Kind != kindMark {
			visit(e)
		}
	}
}

func trimZeros(b []byte) []byte {
	for len(b) > 0 && b[len(b)-1] == 0 {
		b = b[:len(b)-1]
	}
	return b
}
