package schemas

import (
	"reflect"
	"slices"
	"testing"
)

func plainRecord() Record {
	r := fullRecord()
	r.Shadow, r.Meters = nil, nil
	return r
}

// checkShortcut fails if decodePlain takes a message that the JSON decoder refuses or reads otherwise.
func checkShortcut(t *testing.T, msg []byte) (taken bool) {
	var short, long Record
	if !short.decodePlain(msg) {
		return false
	}
	if err := parse(msg, &long, &long.V); err != nil || !reflect.DeepEqual(short, long) {
		t.Fatalf("%q: the shortcut read %+v, and the decoder %+v (%v)", msg, short, long, err)
	}
	return true
}

func TestTheShortcutAgreesWithTheDecoderAfterAnyEditOfAByte(t *testing.T) {
	r := plainRecord()
	msg := r.AppendJSON(nil)
	if !checkShortcut(t, msg) || !checkShortcut(t, (&Record{V: 1}).AppendJSON(nil)) {
		t.Fatal("the shortcut does not take what the encoder writes")
	}
	for i := range msg {
		checkShortcut(t, msg[:i])
		checkShortcut(t, slices.Concat(msg[:i], msg[i+1:]))
		checkShortcut(t, slices.Concat(msg[:i], []byte("123"), msg[i:]))
		for c := range 256 {
			checkShortcut(t, slices.Concat(msg[:i], []byte{byte(c)}, msg[i:]))
			checkShortcut(t, slices.Concat(msg[:i], []byte{byte(c)}, msg[i+1:]))
		}
	}
}

func BenchmarkDecode(b *testing.B) {
	for name, r := range map[string]Record{"plain": plainRecord(), "lists": fullRecord()} {
		msg := r.AppendJSON(nil)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := r.Decode(msg); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
