package envoy

import (
	"unicode/utf8"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// The way from a RateLimitRequest to its entries' values.
const (
	descriptorsField protowire.Number = 2
	entriesField     protowire.Number = 1
	valueField       protowire.Number = 2
)

// codec is protobuf, but takes a descriptor's value that is not UTF-8.
//
// Envoy copies a client's header into a string field whatever its bytes, and Go's
// decoder refuses such a message. Any client could thus make the call fail, and
// an Envoy that fails open would then serve it unchecked.
type codec struct{}

func (codec) Name() string { return "proto" }

func (codec) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }

func (codec) Unmarshal(data []byte, v any) error {
	if _, ours := v.(*rls.RateLimitRequest); ours {
		mend(data, descriptorsField, entriesField, valueField)
	}
	return proto.Unmarshal(data, v.(proto.Message))
}

// mend replaces invalid UTF-8, in place, in the strings at a path of field numbers. It leaves a malformed
// message for the decoder to report.
func mend(data []byte, path ...protowire.Number) {
	for len(path) == 0 && len(data) > 0 {
		r, size := utf8.DecodeRune(data)
		if r == utf8.RuneError && size == 1 {
			data[0] = '^' // one byte, which means nothing in a path or a header
		}
		data = data[size:]
	}
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return
		}
		if number == path[0] && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(data)
			inner, _ := protowire.ConsumeBytes(data[tag:])
			mend(inner, path[1:]...)
		}
		data = data[size:]
	}
}
