package gateway

import (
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
	if res := p.response.upstream; res.ContentLength < 0 && isEventStream(res.Header["Content-Type"]) {
		return make([]byte, eventBufferBytes)
	}
	return copyBuffers.Get().(*[copyBufferBytes]byte)[:]
}

// Put implements [httputil.BufferPool].
func (*proxiedRequest) Put(buffer []byte) {
	if len(buffer) == copyBufferBytes {
		copyBuffers.Put((*[copyBufferBytes]byte)(buffer))
	}
}

func isEventStream(contentType []string) bool {
	return len(contentType) > 0 && (strings.HasPrefix(contentType[0], "text/event-stream") || strings.HasPrefix(contentType[0], "application/x-ndjson"))
}
