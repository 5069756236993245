package nodewire_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// FuzzUpdate gives its input a true checksum, so that the objects are read and compiled too.
func FuzzUpdate(f *testing.F) {
	f.Add([]byte(`{"v":1,"snapshot":812,"mark":"M","whole":true,"services":["s"],"region":"eu"}
{"kind":"settings","id":"","body":{"anonymous":{"plan":"p"},"trusted_proxies":["10.0.0.0/8"]}}
{"kind":"plan","id":"p","body":{"limits":{"tenant":[{"rate":5,"per":"1s"},{"ceiling":9,"per":"month"}]}}}
{"kind":"tenant","id":"t","body":{"plan":"p","starts":"2026-03-01"}}
{"kind":"service","id":"s","body":{"routes":[{"api":"GET /a/{id}","cost":2}]}}
{"kind":"rule","id":"gone"}
`))
	empty, err := rules.Compile(0, new(rules.Config))
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, lines []byte) {
		u, got, err := read(fmt.Appendf(bytes.Clone(lines), "{\"crc32c\":%d}\n", crc32.Checksum(lines, crc32.MakeTable(crc32.Castagnoli))))
		if err != nil {
			return
		}
		if snapshot, err := empty.Apply(u.Number, got); err == nil && snapshot.Route("", "GET", "/a/1") == nil {
			t.Fatal("the snapshot has no route for a request")
		}
		var again bytes.Buffer
		u.Objects = nodewire.Listed(got)
		if err := nodewire.Write(&again, u); err != nil {
			t.Fatal(err)
		}
		if v, same, err := read(again.Bytes()); err != nil || v.Version != u.Version || len(same) != len(got) {
			t.Fatalf("%s does not read the same: %v", &again, err)
		}
	})
}
