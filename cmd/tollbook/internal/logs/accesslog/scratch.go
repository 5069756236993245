package accesslog

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"

	"github.com/zeebo/xxh3"
)

// scratch is a temporary file of blocks. A block is a 4-byte length, an 8-byte
// checksum, and counted entries.
type scratch struct {
	file *os.File
	size int64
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
	_ = os.Remove(f.Name()) // the open file stays usable, and even a killed process leaves nothing
	return &scratch{file: f}, nil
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

func addEntry[T string | []byte](w *blockWriter, encoded T) error {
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
