package metering

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// readAheadBytes of a request's body are read before it is passed on. A body that is
	// no longer keeps its Content-Length, and is known to need editing or not.
	readAheadBytes = 1 << 20
	// maxDecodedBytes bounds what a small compressed request can make the gateway send.
	maxDecodedBytes = 64 << 20
)

// RequestError refuses a request whose usage could not be asked for, or bounded. Detail is for the client.
type RequestError struct {
	Status int
	Detail string
}

func (e *RequestError) Error() string { return e.Detail }

var (
	errRequestEncoding = &RequestError{http.StatusUnsupportedMediaType, "The request's Content-Encoding cannot be read. Use gzip, deflate, br, zstd or none."}
	errRequestCharset  = &RequestError{http.StatusUnsupportedMediaType, "The request's body is not UTF-8. Send JSON in UTF-8."}
	errRequestTooLarge = &RequestError{http.StatusRequestEntityTooLarge, "The request's body is over 64 MiB once decompressed. Send less, or do not compress it."}
)

// PrepareRequest changes a request on a route that reads bodies, so that no client can ask for a response that hides
// its usage. It may read from the body, and replace it. It returns nil unless the request may have been made
// to ask for a stream's usage. An error is a [*RequestError], or comes from reading the body.
func PrepareRequest(route *rules.Endpoint, req *http.Request) (*ChatRequest, error) {
	acceptOnlyReadable(req.Header)
	req.Header.Del("Range") // a part of a body need not have the meters
	if !mayHideUsage(route) || req.ContentLength == 0 || req.Body == nil {
		return nil, nil
	}
	chat := &ChatRequest{isChat: strings.Contains(strings.ToLower(req.URL.Path), "/completions")}
	if err := chat.editBody(req); err != nil {
		return nil, err
	}
	if !chat.mayAddUsage() {
		return nil, nil
	}
	req.Header.Set("Accept-Encoding", identity) // an event cannot be taken out of a compressed stream
	return chat, nil
}

// mayHideUsage reports whether a request's body can ask for an answer without usage.
// It goes by the route's pattern, because a client chooses how its path is spelled.
func mayHideUsage(route *rules.Endpoint) bool {
	return route.Usage == rules.OpenAI && !strings.HasSuffix(route.API, "/embeddings")
}

var storedAnswer = regexp.MustCompile(`/(responses|completions)/[^/]`)

// NoteRequest keeps an answer that OpenAI has stored from being charged each time that it is fetched, usage and all.
func (r *Reading) NoteRequest(req *http.Request) {
	if r.route.Usage != rules.OpenAI || req.Method != http.MethodGet || req.ContentLength != 0 || !storedAnswer.MatchString(req.URL.Path) {
		return
	}
	for _, meter := range r.route.Meters {
		if meter.ByUsage {
			_ = r.SetMeter(meter.Name, "0") // the route lists it, and the response has not begun
		}
	}
}

// charsets finds every charset in a Content-Type, even one that is malformed, as some servers would.
var charsets = regexp.MustCompile(`charset[^=;]*=\s*"?([^";,\s]*)`)

// hasOtherCharset reports whether a server could read the JSON's keys and punctuation as other than ASCII, as in UTF-7 or UTF-16.
func hasOtherCharset(h http.Header, start []byte) bool {
	for _, match := range charsets.FindAllStringSubmatch(strings.ToLower(strings.Join(h["Content-Type"], ";")), -1) {
		if !slices.Contains([]string{"utf-8", "utf8", "us-ascii", "iso-8859-1"}, match[1]) {
			return true
		}
	}
	// Python's decoder takes UTF-16 and UTF-32 unannounced. In those, JSON has a zero among its first four bytes.
	return bytes.IndexByte(start[:min(len(start), 4)], 0) >= 0
}

// readAhead returns the start of a request's decoded body, and the reader of the rest. If the start
// is no longer than readAheadBytes, it is the whole body. The caller must replace the body.
func readAhead(req *http.Request) (rest io.Reader, start []byte, err error) {
	rest = req.Body
	if encodings := Encodings(req.Header); len(encodings) > 0 {
		decoded, err := decode(rest, encodings)
		if errors.Is(err, errEncoding) {
			return nil, nil, errRequestEncoding
		} else if err != nil {
			return nil, nil, err
		}
		rest = &cappedReader{decoded, maxDecodedBytes}
	}
	if start, err = io.ReadAll(io.LimitReader(rest, readAheadBytes+1)); err != nil {
		return nil, nil, err
	}
	if hasOtherCharset(req.Header, start) {
		return nil, nil, errRequestCharset
	}
	req.Header.Del("Content-Encoding")
	req.Header.Del("Expect") // the body has been asked for
	return rest, start, nil
}

// editBody gives the request its edited body, which is not compressed.
func (c *ChatRequest) editBody(req *http.Request) error {
	encodings := Encodings(req.Header)
	source, start, err := readAhead(req)
	if err != nil {
		return err
	}
	if err := c.edit(start); err != nil {
		return err
	}
	if len(start) > readAheadBytes && c.place == afterObject && !c.changed && len(encodings) == 0 {
		c.out = bytes.Buffer{}
		setBody(req, io.MultiReader(bytes.NewReader(start), source), req.ContentLength) // an upload, say, which is no JSON
		return nil
	}
	if len(start) > readAheadBytes {
		setBody(req, &editedBody{chat: c, source: source, piece: make([]byte, 32<<10)}, -1)
		return nil
	}
	if c.end(); c.changed {
		start = c.out.Bytes()
	}
	c.out = bytes.Buffer{}
	replaceBody(req, start)
	return nil
}

func replaceBody(req *http.Request, body []byte) {
	setBody(req, io.MultiReader(bytes.NewReader(body)), int64(len(body))) // a MultiReader lets go of what has been read
}

// setBody replaces a request's body with one of this length, which is -1 if it is not known.
func setBody(req *http.Request, body io.Reader, length int64) {
	req.Body = struct {
		io.Reader
		io.Closer
	}{body, req.Body}
	req.ContentLength, req.TransferEncoding = length, nil
	if req.Header.Del("Content-Length"); length >= 0 {
		req.Header.Set("Content-Length", strconv.FormatInt(length, 10))
	}
}

// editedBody edits the rest of a long body as it is read.
type editedBody struct {
	chat   *ChatRequest
	source io.Reader
	piece  []byte
	err    error
}

func (b *editedBody) Read(p []byte) (int, error) {
	for b.chat.out.Len() == 0 && b.err == nil {
		n, err := b.source.Read(b.piece)
		if b.err = b.chat.edit(b.piece[:n]); b.err == nil {
			b.err = err
		}
		if errors.Is(b.err, io.EOF) {
			b.chat.end()
		}
	}
	if b.chat.out.Len() == 0 {
		b.chat.out = bytes.Buffer{}
		return 0, b.err
	}
	return b.chat.out.Read(p)
}

type cappedReader struct {
	source io.Reader
	left   int
}

func (r *cappedReader) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	if r.left -= n; r.left < 0 {
		return 0, errRequestTooLarge
	}
	return n, err
}
