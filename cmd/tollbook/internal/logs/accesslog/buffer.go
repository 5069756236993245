package accesslog

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"os"

	"github.com/zeebo/xxh3"
)

// Buffer holds the requests of some logs in a scratch file, about 30 bytes each
// beside their client, host, method and path. One goroutine may use it at a time.
type Buffer struct {
	dir     string
	scratch *scratch
	files   []*File
	sort    sortLimits
}

// File is one log in a [Buffer].
type File struct {
	Name string
	Summary
	// FromUS and ToUS bound the requests' TimeUS. ToUS is exclusive.
	FromUS, ToUS int64
	// Flags has every flag that any of its requests has.
	Flags Flags
	// HasForwarded says that a request has forwarded addresses.
	HasForwarded bool
	// Whole is the log that the requests came from: the file itself, unless [File.Filter] made it.
	Whole *File

	buffer *Buffer
	digest uint64 // of the prints, in order
	extent extent
	// marks are the offsets of requests markEvery, 2 × markEvery and so on. A file
	// that is imported every minute is read from as many places as it has claims.
	marks []int64
}

// SameAs reports whether two logs have the same requests, in the same order.
func (f *File) SameAs(other *File) bool {
	return f.Requests == other.Requests && f.digest == other.digest
}

const markEvery = 1 << 13

// NewBuffer returns an empty buffer whose scratch files are in dir.
func NewBuffer(dir string) (*Buffer, error) {
	s, err := newScratch(dir)
	if err != nil {
		return nil, err
	}
	return &Buffer{dir: dir, scratch: s, sort: defaultSortLimits}, nil
}

// Close frees the buffer's disk space.
func (b *Buffer) Close() error { return b.scratch.close() }

// Add reads a log to its end. After an error the buffer holds none of that log.
// It calls progress now and then with the number of lines read from it.
func (b *Buffer) Add(ctx context.Context, name string, src io.Reader, progress func(lines uint64)) (*File, error) {
	r := NewReader(ctx, name, src)
	w := b.newFile(name)
	for r.Next() {
		if err := w.add(r.Entry()); err != nil {
			return nil, err
		}
		if r.sum.Requests%markEvery == 0 {
			progress(r.sum.Lines())
		}
	}
	if err := r.Err(); err != nil {
		return nil, err
	}
	f, err := w.finish()
	if err != nil {
		return nil, err
	}
	f.Summary, f.Whole = r.Summary(), f
	progress(f.Lines())
	b.files = append(b.files, f)
	return f, nil
}

// Filter returns the requests that keep accepts as a file of their own, in the
// same buffer. [Buffer.ByTime] does not repeat them.
func (f *File) Filter(ctx context.Context, keep func(*Entry) bool) (*File, error) {
	w := f.buffer.newFile(f.Name)
	keptLast := false
	for e, err := range f.Entries(ctx, 0, f.Requests) {
		if err != nil {
			return nil, err
		}
		if keptLast = keep(e); keptLast {
			if err := w.add(e); err != nil {
				return nil, err
			}
		}
	}
	w.file.Whole, w.file.OpenEnded = f.Whole, f.OpenEnded && keptLast
	return w.finish()
}

// fileWriter appends one file's requests to a buffer.
type fileWriter struct {
	file    *File
	blocks  *blockWriter
	digest  *xxh3.Hasher
	encoded []byte
}

func (b *Buffer) newFile(name string) *fileWriter {
	return &fileWriter{file: &File{Name: name, buffer: b}, blocks: b.scratch.writer(), digest: xxh3.New()}
}

func (w *fileWriter) add(e *Entry) error {
	f := w.file
	if f.Requests++; f.Requests == 1 {
		f.FromUS = e.TimeUS
	}
	f.FromUS, f.ToUS = min(f.FromUS, e.TimeUS), max(f.ToUS, e.TimeUS+1)
	f.Flags |= e.Flags
	f.HasForwarded = f.HasForwarded || e.Forwarded != ""
	w.encoded = e.appendTo(w.encoded[:0])
	_, _ = w.digest.Write(w.encoded[8:16]) // never fails
	if err := add(w.blocks, w.encoded); err != nil || f.Requests%markEvery != 0 {
		return err
	}
	err := w.blocks.flush()
	f.marks = append(f.marks, w.blocks.scratch.size)
	return err
}

func (w *fileWriter) finish() (_ *File, err error) {
	w.file.digest = w.digest.Sum64()
	w.file.extent, err = w.blocks.finish()
	return w.file, err
}

// Entries yields n of the file's requests in the order of its lines, after
// skipping some. Each step overwrites the entry, but a copy stays valid.
func (f *File) Entries(ctx context.Context, skip, n uint64) iter.Seq2[*Entry, error] {
	return func(yield func(*Entry, error) bool) {
		c := cursor{extent: f.extent}
		mark := min(skip/markEvery, uint64(len(f.marks)))
		if mark > 0 {
			c.from = f.marks[mark-1]
		}
		var e Entry
		for i := mark * markEvery; i < skip+n && c.next(ctx); i++ {
			if i < skip {
				continue
			}
			if e.decode(c.encoded); !yield(&e, nil) {
				return
			}
		}
		if c.err != nil {
			yield(nil, c.err)
		}
	}
}

// appendTo encodes e: its time and print in 8 bytes each, then varints and
// counted strings. It refers to no other entry, so sorting can move it as it is.
// The form never outlives the process, and so has no version.
func (e *Entry) appendTo(b []byte) []byte {
	b = binary.LittleEndian.AppendUint64(b, uint64(e.TimeUS))
	b = binary.LittleEndian.AppendUint64(b, uint64(e.Print))
	for _, n := range [...]uint64{e.Line, uint64(e.EndUS - e.TimeUS), e.DurationUS, e.Status, e.Bytes, uint64(e.Flags)} {
		b = binary.AppendUvarint(b, n)
	}
	for _, s := range [...]string{e.Client, e.Forwarded, e.Host, e.Method, e.Path} {
		b = append(binary.AppendUvarint(b, uint64(len(s))), s...)
	}
	return b
}

func (e *Entry) decode(s string) {
	e.TimeUS, e.Print = timeOf(s), Print(binary.LittleEndian.Uint64([]byte(s[8:16])))
	var untilEnd, flags uint64
	e.Line, s = cutUvarint(s[16:])
	untilEnd, s = cutUvarint(s)
	e.EndUS = e.TimeUS + int64(untilEnd)
	e.DurationUS, s = cutUvarint(s)
	e.Status, s = cutUvarint(s)
	e.Bytes, s = cutUvarint(s)
	flags, s = cutUvarint(s)
	e.Flags = Flags(flags)
	e.Client, s = cutCounted(s)
	e.Forwarded, s = cutCounted(s)
	e.Host, s = cutCounted(s)
	e.Method, s = cutCounted(s)
	e.Path, _ = cutCounted(s)
}

func timeOf(encoded string) int64 { return int64(binary.LittleEndian.Uint64([]byte(encoded[:8]))) }

func cutUvarint(s string) (n uint64, rest string) {
	for i := 0; ; i++ {
		if n |= uint64(s[i]&0x7f) << (7 * i); s[i] < 0x80 {
			return n, s[i+1:]
		}
	}
}

func cutCounted(s string) (value, rest string) {
	n, s := cutUvarint(s)
	return s[:n], s[n:]
}

// scratch is a temporary file of blocks. A block is a 4-byte length, an 8-byte
// checksum, and counted entries.
type scratch struct {
	file     *os.File
	size     int64
	unlinked bool
}

const (
	blockBytes  = 64 << 10
	blockHeader = 12
)

func newScratch(dir string) (*scratch, error) {
	f, err := os.CreateTemp(dir, "accesslog-*")
	if err != nil {
		return nil, fmt.Errorf("making a scratch file for the logs: %w", err)
	}
	// Where an open file can be unlinked, even a killed process leaves nothing.
	return &scratch{file: f, unlinked: os.Remove(f.Name()) == nil}, nil
}

func (s *scratch) close() error {
	if err := s.file.Close(); err != nil || s.unlinked {
		return err
	}
	return os.Remove(s.file.Name())
}

// An extent is a run of whole blocks.
type extent struct {
	file     *os.File
	from, to int64
}

// blockWriter appends one extent to a scratch file.
type blockWriter struct {
	scratch *scratch
	from    int64
	block   []byte
}

func (s *scratch) writer() *blockWriter {
	return &blockWriter{scratch: s, from: s.size, block: make([]byte, blockHeader, blockBytes+1024)}
}

func add[T string | []byte](w *blockWriter, encoded T) error {
	w.block = append(binary.AppendUvarint(w.block, uint64(len(encoded))), encoded...)
	if len(w.block) < blockBytes {
		return nil
	}
	return w.flush()
}

func (w *blockWriter) flush() error {
	body := w.block[blockHeader:]
	if len(body) == 0 {
		return nil
	}
	binary.LittleEndian.PutUint32(w.block, uint32(len(body)))
	binary.LittleEndian.PutUint64(w.block[4:], xxh3.Hash(body))
	if _, err := w.scratch.file.WriteAt(w.block, w.scratch.size); err != nil {
		return fmt.Errorf("buffering the logs: %w; free some disk space, or give fewer files at once", err)
	}
	w.scratch.size += int64(len(w.block))
	w.block = w.block[:blockHeader]
	return nil
}

func (w *blockWriter) finish() (extent, error) {
	err := w.flush()
	return extent{w.scratch.file, w.from, w.scratch.size}, err
}

// cursor steps through the encoded entries of an extent.
type cursor struct {
	extent
	buf     []byte
	block   string
	encoded string
	err     error
}

func (c *cursor) next(ctx context.Context) bool {
	if c.block == "" {
		if c.from == c.to {
			return false
		}
		if c.err = ctx.Err(); c.err != nil {
			return false
		}
		if err := c.load(); err != nil {
			c.err = fmt.Errorf("reading the buffered logs back: %w", err)
			return false
		}
	}
	c.encoded, c.block = cutCounted(c.block)
	return true
}

func (c *cursor) load() error {
	var header [blockHeader]byte
	if _, err := c.file.ReadAt(header[:], c.from); err != nil {
		return err
	}
	n := int(min(int64(binary.LittleEndian.Uint32(header[:])), c.to-c.from-blockHeader))
	if cap(c.buf) < n {
		c.buf = make([]byte, n+1024)
	}
	body := c.buf[:n]
	if _, err := c.file.ReadAt(body, c.from+blockHeader); err != nil {
		return err
	}
	if xxh3.Hash(body) != binary.LittleEndian.Uint64(header[4:]) {
		return fmt.Errorf("%s is damaged at offset %d; check the disk", c.file.Name(), c.from)
	}
	c.from, c.block = c.from+blockHeader+int64(n), string(body)
	return nil
}
