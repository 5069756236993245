package gateway

// This file keeps a slow client from holding up a response whose meters come last. The upstream
// would in the end break it off, and the client would have had all but its end for nothing.

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// readAheadAfter is how long, in all, a client may take over a response before the gateway reads ahead of it.
	readAheadAfter = 250 * time.Millisecond
	// So much may be held for one client, and for all of them.
	maxReadAheadEach, maxReadAhead = 16 << 20, 256 << 20
)

// readAheadBody is an upstream's body. It is read only as the client needs it until that proves slow, and then as fast as it comes.
type readAheadBody struct {
	source     io.ReadCloser
	unread     int64         // of the source's declared length; negative if it has none
	allHeld    *atomic.Int64 // the bytes that all of the gateway's bodies hold
	pieceBytes int

	// The time between two reads is the client's. The timer fires when that has used up the patience.
	timer    *time.Timer
	patience time.Duration
	lastRead time.Time
	filling  sync.WaitGroup

	mu            sync.Mutex
	changed       sync.Cond
	reading       bool // from the source, for the client
	ahead, closed bool
	held          bytes.Buffer
	err           error
	// waited is how long the upstream was kept waiting because no more could be held.
	waited time.Duration
}

func newReadAheadBody(res *http.Response, allHeld *atomic.Int64) *readAheadBody {
	b := &readAheadBody{source: res.Body, unread: res.ContentLength, allHeld: allHeld, pieceBytes: bufferBytesFor(res), patience: readAheadAfter, lastRead: time.Now()}
	b.changed.L = &b.mu
	b.timer = time.AfterFunc(b.patience, b.goAhead)
	return b
}

func (b *readAheadBody) Read(p []byte) (n int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ahead {
		return b.readHeld(p)
	}
	b.reading, b.patience = true, b.patience-time.Since(b.lastRead)
	b.mu.Unlock()
	n, err = b.source.Read(p)
	b.mu.Lock()
	if b.reading, b.lastRead, b.unread, b.err = false, time.Now(), b.unread-int64(n), err; err == nil {
		b.timer.Reset(b.patience)
	}
	return n, err
}

func (b *readAheadBody) readHeld(p []byte) (int, error) {
	// The end of a declared length waits for the source's own end, which may still write the response's trailers.
	for b.err == nil && (b.held.Len() == 0 || b.unread == 0) {
		b.changed.Wait()
	}
	if b.held.Len() == 0 {
		return 0, b.err
	}
	n, _ := b.held.Read(p)
	if b.allHeld.Add(-int64(n)); b.held.Len() == 0 && b.held.Cap() > copyBufferBytes {
		b.held = bytes.Buffer{}
	}
	b.changed.Broadcast()
	return n, nil
}

func (b *readAheadBody) goAhead() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.reading && !b.ahead && !b.closed && b.err == nil {
		b.ahead = true
		b.filling.Go(b.fill)
	}
}

func (b *readAheadBody) fill() {
	piece := make([]byte, b.pieceBytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.err == nil && !b.closed {
		if b.held.Len() >= maxReadAheadEach || b.held.Len() > 0 && b.allHeld.Load() >= maxReadAhead {
			began := time.Now()
			b.changed.Wait()
			b.waited += time.Since(began)
			continue
		}
		b.mu.Unlock()
		n, err := b.source.Read(piece)
		b.mu.Lock()
		b.held.Write(piece[:n])
		b.allHeld.Add(int64(n))
		b.unread, b.err = b.unread-int64(n), err
		b.changed.Broadcast()
	}
}

func (b *readAheadBody) Close() error {
	b.timer.Stop()
	b.mu.Lock()
	b.closed = true
	b.changed.Broadcast()
	b.mu.Unlock()
	err := b.source.Close()
	b.filling.Wait()
	b.allHeld.Add(-int64(b.held.Len()))
	b.held = bytes.Buffer{}
	return err
}

// heldUpUpstream reports whether the client kept the upstream waiting for so long that it may be why the response broke off.
func (r *response) heldUpUpstream() bool {
	waited := r.writing
	if r.readAhead != nil {
		waited = r.readAhead.waited
	}
	return r.stall != 0 && waited >= r.stall/6
}
