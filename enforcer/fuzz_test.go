package enforcer

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"testing"
	"time"
)

// FuzzCheckpoint gives its input a true checksum. Whatever is loaded must decide within
// the limits, and save a checkpoint that loads.
func FuzzCheckpoint(f *testing.F) {
	var saved bytes.Buffer
	old := newClient(fiveAndHundred, "")
	old.send(3, t0, 0)
	if err := old.Save(&saved, t0); err != nil {
		f.Fatal(err)
	}
	f.Add(saved.Bytes()[:saved.Len()-4])
	f.Fuzz(func(t *testing.T, data []byte) {
		c := newClient(fiveAndHundred, "")
		if c.Load(bytes.NewReader(binary.LittleEndian.AppendUint32(bytes.Clone(data), crc32.Checksum(data, castagnoli)))) != nil {
			return
		}
		now := t0.Add(time.Second)
		if allowed := c.send(10, now, 0); allowed > 5 {
			t.Fatalf("%d requests passed a burst of 5", allowed)
		}
		var again bytes.Buffer
		equal(t, "save", c.Save(&again, now), nil)
		equal(t, "the next start", newClient(fiveAndHundred, "").Load(&again), nil)
	})
}
