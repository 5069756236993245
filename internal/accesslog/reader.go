// Package accesslog reads web servers' access logs, and buffers what it read on
// disk so that it can be read again in file order or in time order.
//
// It reads the common and combined formats, and JSON lines as nginx, Caddy and
// Envoy write them, mixed freely, plain or gzipped. Memory does not grow with
// the file. Every line that is not blank is accounted for: it is a request, one
// of Caddy's own messages, or skipped with a cause.
//
// It keeps no query string, user name, referrer or header, and no cause quotes
// the log. It does not believe forwarding headers, and does not guess time zones.
package accesslog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tollbook/tollbook/schemas"
)

// Limits on a log.
const (
	// maxLineBytes is the longest line that is read. A longer one is skipped.
	maxLineBytes = 256 << 10
	// maxSamples is how many skipped lines of a file are kept with their causes.
	maxSamples = 10
	// maxPreamble is how much unreadable text may come before the first request.
	maxPreamble = 64 << 20
	// maxInflation is how many times its own size a file may unpack to in
	// unreadable text, once that is past maxPreamble.
	maxInflation = 100
)

// Entry is one logged request.
type Entry struct {
	Line  uint64 // in its file, from 1, blank lines included
	Print Print

	TimeUS     int64 // as logged
	EndUS      int64 // later than TimeUS only where the log gives a start and a duration
	DurationUS uint64

	Client string // an address or a host name, without a port
	Host   string // empty where the log has none
	Method string // empty, like Path, where the server could not read the request
	Path   string // as the client spelled it, without the query

	Status uint64
	Bytes  uint64
}

// Print is a fingerprint of a line's text. Its high half covers the line only
// up to its status, which is the least that a readable line holds, so a line
// that was read half written can be recognised once it is whole.
//
// Prints are stored: the function may never change.
type Print uint64

// Stem is the part of the print that a line keeps while it is being written.
func (p Print) Stem() uint32 { return uint32(p >> 32) }

func printOf(line string, stemBytes int) Print {
	const low = 1<<32 - 1
	return Print(xxh3.HashString(line[:stemBytes])&^low | xxh3.HashString(line)&low)
}

// Skip is a line that could not be read.
type Skip struct {
	Line  uint64
	Cause string
}

// Summary accounts for a file's lines. Blank lines are in none of its counts.
type Summary struct {
	Requests uint64
	Other    uint64 // Caddy's messages that are not access lines
	Skipped  uint64
	Samples  []Skip // the first maxSamples skipped lines
	Unsized  uint64 // requests whose JSON does not give the response's size
	// OpenEnded says that the last request is on a last line with no line
	// ending, which its server may still have been writing.
	OpenEnded bool
}

// Lines is the number of lines that are not blank.
func (s *Summary) Lines() uint64 { return s.Requests + s.Other + s.Skipped }

// FileError says that a file as a whole cannot be read as an access log.
type FileError struct {
	Name  string
	Cause string
}

func (e *FileError) Error() string { return "cannot read " + e.Name + ": " + e.Cause }

const expectedFormats = `Expected one request a line, plain or gzipped, in any of these formats:
  common    192.0.2.7 - - [17/May/2026:10:05:03 +0000] "GET /v1/users HTTP/1.1" 200 512
  combined  the same, followed by "referrer" "agent"
  nginx     {"time_iso8601":"2026-05-17T10:05:03+00:00","remote_addr":"192.0.2.7","request":"GET /v1/users HTTP/1.1","status":"200","body_bytes_sent":"512"}
  Caddy     {"ts":1779012303.5,"request":{"client_ip":"192.0.2.7","method":"GET","uri":"/v1/users"},"status":200,"size":512}
  Envoy     {"start_time":"2026-05-17T10:05:03.500Z","downstream_remote_address":"192.0.2.7:4711","method":"GET","path":"/v1/users","response_code":200,"bytes_sent":512}`

// A cause says why a line is not a request. All are constants, so that none can
// carry a secret out of the log.
type cause string

const (
	readable     cause = ""
	notAccess    cause = "a server's message, not an access line"
	causeTooLong cause = "the line is longer than 256 KiB"
	causeCut     cause = "the last line stops short and has no line ending; it may still be being written"
	causeJoined  cause = "a second request follows the first with no line ending between them"
	causeArray   cause = "a JSON array; write one object a line, as jq -c '.[]' does"
	causeBounds  cause = "the time is not between 1970 and 2100"
)

// Reader reads one access log, in the manner of a bufio.Scanner.
type Reader struct {
	ctx  context.Context
	name string
	src  watchedReader
	text io.Reader // src, decompressed and decoded; nil before the first read
	err  error

	buf     []byte
	pending string // read but not yet split; one allocation serves all its lines
	newline byte
	eof     bool
	wasted  int // bytes that were no use, or are still to be parsed
	sawNUL  bool
	line    uint64

	common commonParser
	json   jsonParser
	entry  Entry
	sum    Summary
}

// NewReader returns a reader of src. The name appears in errors. Once ctx is
// done, Next stops before it reads more.
func NewReader(ctx context.Context, name string, src io.Reader) *Reader {
	return &Reader{ctx: ctx, name: name, src: watchedReader{src: src}, newline: '\n'}
}

// Entry returns the request that Next found. Next overwrites it, but a copy
// stays valid.
func (r *Reader) Entry() *Entry { return &r.entry }

// Summary accounts for the lines read so far.
func (r *Reader) Summary() Summary { return r.sum }

// Err returns what stopped Next early: a [*FileError], or the source's own error.
func (r *Reader) Err() error { return r.err }

// Next advances to the next request. It returns false at the end or on an error.
func (r *Reader) Next() bool {
	for r.err == nil {
		line, ended, ok := r.nextLine()
		if !ok {
			if r.err == nil && r.sum.Requests == 0 {
				r.err = r.unreadable("it has no readable line")
			}
			break
		}
		if line = trim(line); line == "" {
			continue
		}
		switch why := r.parse(line, ended); why {
		case readable:
			r.sum.Requests++
			r.wasted -= len(line)
			r.sum.OpenEnded = !ended
			return true
		case notAccess:
			r.sum.Other++
			r.wasted -= len(line)
		default:
			r.skip(why)
		}
	}
	return false
}

func (r *Reader) parse(line string, ended bool) cause {
	e := &r.entry
	*e = Entry{Line: r.line}
	var why cause
	if line[0] == '{' {
		why = r.json.parse(line, e)
	} else {
		why = r.common.parse(line, ended, e)
	}
	switch {
	case why == causeFormat && (line == "[" || strings.HasPrefix(line, "[{")):
		return causeArray
	case why != readable:
		return why
	case e.TimeUS <= 0 || e.EndUS >= schemas.MaxTimeUS:
		return causeBounds
	case line[0] == '{' && r.json.unsized:
		r.sum.Unsized++
	case line[0] != '{' && r.common.joined:
		r.skip(causeJoined)
	}
	return readable
}

func (r *Reader) skip(why cause) {
	r.sum.Skipped++
	if len(r.sum.Samples) < maxSamples {
		r.sum.Samples = append(r.sum.Samples, Skip{Line: r.line, Cause: string(why)})
	}
}

// trim drops white space, the NULs that truncating an open log leaves, and the
// byte-order mark that joining two files leaves.
func trim(line string) string {
	for line != "" && line[0] <= ' ' {
		line = line[1:]
	}
	for line != "" && line[len(line)-1] <= ' ' {
		line = line[:len(line)-1]
	}
	return strings.TrimPrefix(line, "\ufeff")
}

// nextLine returns the next line within the limit, and whether it had an ending.
func (r *Reader) nextLine() (line string, ended, ok bool) {
	tooLong := false
	for r.err == nil {
		line, rest, ended := cutByte(r.pending, r.newline)
		if !ended && !r.eof {
			if len(line) > maxLineBytes+1 {
				tooLong, r.pending = true, ""
			}
			r.err = r.fill()
			continue
		}
		if !ended && line == "" && !tooLong {
			break
		}
		r.pending = rest
		r.line++
		if !tooLong && len(strings.TrimSuffix(line, "\r")) <= maxLineBytes {
			return line, ended, true
		}
		r.skip(causeTooLong)
		tooLong = false
	}
	return "", false, false
}

// fill reads on from the unfinished line in pending.
func (r *Reader) fill() error {
	first := r.text == nil
	if first {
		text, err := openText(r.name, &r.src)
		if err != nil {
			return err
		}
		r.text, r.buf = text, make([]byte, maxLineBytes+len("\r\n"))
	}
	if r.sum.Requests == 0 && (r.sawNUL || r.wasted > maxPreamble) {
		return r.unreadable(fmt.Sprintf("its first %d MiB have no readable line", maxPreamble>>20))
	}
	if r.wasted > maxPreamble && r.wasted/maxInflation > r.src.bytes {
		return &FileError{Name: r.name, Cause: fmt.Sprintf("it unpacks to over %d times its size in text that is no log, as a gzip bomb does; "+
			"if you trust it, unpack it first", maxInflation)}
	}
	// Not io.ReadFull: it would report a short last read just as gzip and
	// net/http report a stream that was cut off.
	kept := copy(r.buf, r.pending)
	n := kept
	for n < len(r.buf) && !r.eof {
		if err := r.ctx.Err(); err != nil {
			return err
		}
		m, err := r.text.Read(r.buf[n:])
		n += m
		if r.eof = errors.Is(err, io.EOF); err != nil && !r.eof {
			return err
		}
	}
	block := r.buf[:n]
	if first && bytes.IndexByte(block, '\n') < 0 && bytes.IndexByte(block, '\r') >= 0 {
		r.newline = '\r'
	}
	if r.wasted += n - kept; r.sum.Requests == 0 {
		r.sawNUL = bytes.IndexByte(block, 0) >= 0
	}
	r.pending = string(block)
	return nil
}

func (r *Reader) unreadable(what string) error {
	switch {
	case r.sawNUL:
		what = "it is binary, or UTF-16 with no byte-order mark"
	case len(r.sum.Samples) > 0:
		what += fmt.Sprintf(" (line %d: %s)", r.sum.Samples[0].Line, r.sum.Samples[0].Cause)
	case r.sum.Other > 0:
		what += ", only Caddy's own messages; its log directive turns access lines on"
	case r.eof:
		what = "it is empty; leave it out"
	}
	return &FileError{Name: r.name, Cause: what + ".\n" + expectedFormats}
}

// cutByte is strings.Cut for one byte, which is measurably faster.
func cutByte(s string, sep byte) (before, after string, found bool) {
	if i := strings.IndexByte(s, sep); i >= 0 {
		return s[:i], s[i+1:], true
	}
	return s, "", false
}
