package gateway

import (
	"net/http"
	"strings"
	"sync"
)

const (
	copyBufferBytes = 32 << 10
	// eventBufferBytes is for a stream of events. That holds its buffer for as long as it is open, and seldom fills it.
	eventBufferBytes = 2 << 10
)

var copyBuffers = sync.Pool{New: func() any { return new([copyBufferBytes]byte) }}

// Get implements [httputil.BufferPool] for the body of the upstream's response.
func (p *proxiedRequest) Get() []byte {
	if size := bufferBytesFor(p.response.upstream); size != copyBufferBytes {
		return make([]byte, size)
	}
	return copyBuffers.Get().(*[copyBufferBytes]byte)[:]
}

// Put implements [httputil.BufferPool].
func (*proxiedRequest) Put(buffer []byte) {
	if len(buffer) == copyBufferBytes {
		copyBuffers.Put((*[copyBufferBytes]byte)(buffer))
	}
}

// bufferBytesFor returns the size of the pieces in which to read a response's body.
func bufferBytesFor(res *http.Response) int {
	if res.ContentLength < 0 {
		if kind := res.Header.Get("Content-Type"); strings.HasPrefix(kind, "text/event-stream") || strings.HasPrefix(kind, "application/x-ndjson") {
			return eventBufferBytes
		}
	}
	return copyBufferBytes
}
