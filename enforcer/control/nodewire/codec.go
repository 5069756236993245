package nodewire

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// An update has one form, over HTTP and in a node's cache. It is lines of JSON,
// so that neither end has to hold a whole snapshot:
//
//	{"v":1,"snapshot":812,"mark":"…","whole":true,"had_keys":true,"services":["directory"],"region":"eu"}
//	{"kind":"plan","id":"team","body":{…}}      one line for each object
//	{"crc32c":1234567890}                       of the lines before, newlines included
const (
	formatVersion = 1
	trailerPrefix = `{"crc32c":`
	trailerFormat = trailerPrefix + "%d}"

	bufferBytes  = 64 << 10
	maxLineBytes = 256 << 20
)

// ContentType is the media type of an update.
const ContentType = "application/x-ndjson"

var (
	// ErrCutShort is the error of an update that ends before its checksum.
	ErrCutShort = errors.New("the snapshot is cut short")
	errDamaged  = errors.New("the snapshot is damaged")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type header struct {
	V int `json:"v"`
	Version
	Whole    bool     `json:"whole,omitempty"`
	HadKeys  bool     `json:"had_keys,omitempty"`
	Services []string `json:"services,omitempty"`
	Region   string   `json:"region,omitempty"`
}

// Writer writes one update. Its first error is kept for Close.
type Writer struct {
	out  *bufio.Writer
	line []byte
	sum  uint32
	err  error
}

// NewWriter starts the update u, and leaves its objects to [Writer.Add].
func NewWriter(out io.Writer, u Update) *Writer {
	w := &Writer{out: bufio.NewWriter(out)}
	if u.Whole {
		w.out = bufio.NewWriterSize(out, bufferBytes)
	}
	w.write(json.Append(nil, header{formatVersion, u.Version, u.Whole, u.HadKeys, u.Services, u.Region}, 0))
	return w
}

// Add writes an object.
func (w *Writer) Add(o rules.Object) { w.write(json.Append(w.line[:0], &o, 0)) }

func (w *Writer) write(line []byte, err error) {
	if w.err == nil && err == nil {
		line = append(line, '\n')
		w.line, w.sum = line, crc32.Update(w.sum, castagnoli, line)
		_, err = w.out.Write(line)
	}
	if w.err == nil {
		w.err = err
	}
}

// Close writes the checksum, without which no reader takes the update.
func (w *Writer) Close() error {
	if w.write(fmt.Appendf(nil, trailerFormat, w.sum), nil); w.err != nil {
		return w.err
	}
	return w.out.Flush()
}

// Write writes u with all its objects.
func Write(out io.Writer, u Update) error {
	w := NewWriter(out, u)
	for o, err := range u.Objects {
		if err != nil {
			return err
		}
		if w.Add(o); w.err != nil {
			break
		}
	}
	return w.Close()
}

// Reader reads updates, one after another.
type Reader struct {
	lines  *bufio.Scanner
	offset int64
	sum    uint32
}

// NewReader returns a reader of in.
func NewReader(in io.Reader) *Reader {
	r := &Reader{lines: bufio.NewScanner(in)}
	r.lines.Buffer(nil, maxLineBytes)
	r.lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if end := bytes.IndexByte(data, '\n') + 1; end > 0 {
			return end, data[:end], nil
		}
		if atEOF && len(data) > 0 {
			return 0, nil, ErrCutShort
		}
		return 0, nil, nil
	})
	return r
}

// Offset is the number of bytes in the lines read so far.
func (r *Reader) Offset() int64 { return r.offset }

// line returns atEnd if the input ends between two lines.
func (r *Reader) line(atEnd error) ([]byte, error) {
	if r.lines.Scan() {
		r.offset += int64(len(r.lines.Bytes()))
		return r.lines.Bytes(), nil
	}
	if err := r.lines.Err(); err != nil {
		return nil, err
	}
	return nil, atEnd
}

// Next returns the next update, or io.EOF. Nothing in it is to be trusted until
// its objects have ended without an error, which must be before Next is called again.
func (r *Reader) Next() (Update, error) {
	line, err := r.line(io.EOF)
	if err != nil {
		return Update{}, err
	}
	var h header
	switch err := json.Unmarshal(line, &h); {
	case h.V > formatVersion:
		return Update{}, fmt.Errorf("the snapshot has format %d, newer than this binary's %d; upgrade tollbook", h.V, formatVersion)
	case err != nil || h.V < 1:
		return Update{}, fmt.Errorf("%w: it has no header", errDamaged)
	}
	r.sum = crc32.Checksum(line, castagnoli)
	return Update{h.Version, h.Whole, h.HadKeys, h.Services, h.Region, r.objects}, nil
}

func (r *Reader) objects(yield func(rules.Object, error) bool) {
	for {
		var o rules.Object
		line, err := r.line(ErrCutShort)
		switch {
		case err != nil:
		case !bytes.HasPrefix(line, []byte(trailerPrefix)):
			if r.sum = crc32.Update(r.sum, castagnoli, line); json.Unmarshal(line, &o) != nil {
				err = fmt.Errorf("%w: the line that ends at byte %d is no object", errDamaged, r.offset)
			}
		case string(line) == fmt.Sprintf(trailerFormat+"\n", r.sum):
			return
		default:
			err = fmt.Errorf("%w: the checksum that ends at byte %d does not match", errDamaged, r.offset)
		}
		if !yield(o, err) || err != nil {
			return
		}
	}
}
