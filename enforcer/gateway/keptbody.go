package gateway

import (
	"errors"
	"io"
	"net/http"
	"sync"
)

// maxKeptBytes of a body are kept until the response starts. A closed connection shows well before that much is written to it.
const maxKeptBytes = 128 << 10

var errBodyGone = errors.New("the request's body cannot be sent again")

// keptBody is a request's body that can be read again from its start, for another try.
type keptBody struct {
	source   *watchedBody
	in       *http.Request
	deadline *headerDeadline

	mu        sync.Mutex
	reader    *bodyReader // the only one that may read; nil once it is closed
	kept      []byte      // all that has been read from the source
	forgotten bool        // kept is no longer that, so there can be no other try
	waiting   bool        // for the source
	err       error       // with which the source ended
}

// bodyReader is one try's view of a [keptBody].
type bodyReader struct {
	*keptBody
	earlier []byte // what is left of the bytes that earlier tries read
}

// fromStart returns a reader of the whole body, in place of any earlier one.
func (b *keptBody) fromStart() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.forgotten || b.waiting {
		return nil, errBodyGone
	}
	b.reader = &bodyReader{b, b.kept}
	return b.reader, nil
}

// forget frees what was kept, once there will be no other try.
func (b *keptBody) forget() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.forgotten, b.kept = true, nil
}

// failed reports whether the client broke off its body, or sent a bad one.
func (b *keptBody) failed() bool { return b.source.failed.Load() }

func (r *bodyReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.reader != r:
		return 0, http.ErrBodyReadAfterClose
	case len(r.earlier) > 0:
		n := copy(p, r.earlier)
		r.earlier = r.earlier[n:]
		return n, nil
	case r.err != nil:
		return 0, r.err
	}
	r.waiting = true
	r.mu.Unlock()
	r.deadline.setPaused(true)
	n, err := r.source.Read(p)
	r.deadline.setPaused(false)
	r.mu.Lock()
	r.waiting, r.err = false, err
	if r.forgotten = r.forgotten || len(r.kept)+n > maxKeptBytes; r.forgotten {
		r.kept = nil
	} else {
		r.kept = append(r.kept, p[:n]...)
	}
	return n, err
}

// Close leaves the source open for another try, unless a read is waiting for it. An HTTP/2 transport
// waits for that read in turn, so a quiet client would never learn that the upstream has ended the stream.
func (r *bodyReader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reader != r {
		return nil
	}
	if r.reader = nil; !r.waiting {
		return nil
	}
	r.forgotten = true
	err := r.source.Close()
	if r.in.ProtoMajor == 2 { // closing an HTTP/1 body would wait for the read
		err = errors.Join(err, r.in.Body.Close())
	}
	return err
}
