package node_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/node"
	"github.com/tollbook/tollbook/internal/clock/clocktest"
)

// twoSnapshots returns a cache with a whole snapshot for the key "first" and a delta to "second".
func twoSnapshots(p *plane) (whole, delta []byte) {
	p.apply(withKeys("first"))
	n := p.open(p.TempDir())
	whole = must(os.ReadFile(cachePath(n.dir)))
	p.push(withKeys("second"))
	n.stop()
	delta, appended := bytes.CutPrefix(must(os.ReadFile(cachePath(n.dir))), whole)
	if !appended {
		p.Fatal("a change rewrote the cache")
	}
	return whole, delta
}

func dirWithCache(t *testing.T, parts ...[]byte) string {
	dir := t.TempDir()
	check(os.Mkdir(filepath.Dir(cachePath(dir)), 0o700))
	check(os.WriteFile(cachePath(dir), bytes.Join(parts, nil), 0o600))
	return dir
}

func TestADeltaThatACrashCutShortIsDropped(t *testing.T) {
	p := newPlane(t)
	whole, delta := twoSnapshots(p)
	for _, tail := range [][]byte{delta[:1], delta[:bytes.IndexByte(delta, '\n')+1], delta[:len(delta)-1], make([]byte, 4096)} {
		p.goDown()
		n := p.open(dirWithCache(t, whole, tail))
		n.want("first", "/", 200)
		p.comeUp()
		eventually(t, "the cache is whole again", func() bool { return string(must(os.ReadFile(cachePath(n.dir)))) == string(whole)+string(delta) })
		n.want("second", "/", 200)
		n.stop()
	}
}

func TestAnUnsoundCacheIsNeverServed(t *testing.T) {
	p := newPlane(t)
	whole, delta := twoSnapshots(p)
	swap := func(text []byte, from, to string) []byte { return bytes.Replace(text, []byte(from), []byte(to), 1) }
	for _, c := range []struct {
		cause    string
		parts    [][]byte
		services []string
	}{
		{"checksum", [][]byte{swap(whole, "1000", "9000"), delta}, nil},
		// Falling back on the snapshot before it would bring back a revoked key.
		{"checksum", [][]byte{whole, swap(delta, "first", "fixst")}, nil},
		{"cut short", [][]byte{whole[:len(whole)/2]}, nil},
		{"no header", [][]byte{[]byte("hello\n")}, nil},
		{"upgrade tollbook", [][]byte{swap(whole, `"v":1`, `"v":2`)}, nil},
		{"other services", [][]byte{whole, delta}, []string{"default"}},
	} {
		var log lines
		opts := p.options(dirWithCache(t, c.parts...), c.services...)
		opts.Logger = slog.New(slog.NewTextHandler(&log, nil))
		p.goDown()
		ctx, cancel := context.WithCancel(t.Context())
		waiting := opts
		waiting.Host = &nodewire.Host{Waiting: func(error) { cancel() }}
		if _, err := node.Open(ctx, waiting); err == nil || !log.has(c.cause) {
			t.Fatalf("%s: opening gave %v and logged %s", c.cause, err, log.text.String())
		}
		cancel()
		p.comeUp()
		n := open(t, opts)
		n.want("second", "/", 200)
		n.stop()
	}
}

func TestTheCacheIsCompactedAndStaysRight(t *testing.T) {
	p := newPlane(t)
	n := p.open(t.TempDir())
	keys := func(round int) (keys []string) {
		for i := range 100 {
			keys = append(keys, fmt.Sprintf("k%d-%d", round, i))
		}
		return keys
	}
	const rounds = 20
	for round := range rounds {
		// Each round has a tenant of its own, which must come before its credentials.
		p.push(strings.ReplaceAll(withKeys(keys(round)...), "contoso", fmt.Sprint("tenant", round)))
	}
	eventually(t, "the cache is compacted", func() bool { return must(os.Stat(cachePath(n.dir))).Size() < p.sentBytes.Load()/4 })
	n.stop()

	in := nodewire.NewReader(bytes.NewReader(must(os.ReadFile(cachePath(n.dir)))))
	rank := 0
	for o, err := range must(in.Next()).Objects {
		if check(err); o.Kind.Rank() < rank || o.Body == nil {
			t.Fatalf("%s %s is out of place in a whole snapshot", o.Kind, o.ID)
		}
		rank = o.Kind.Rank()
	}
	p.goDown()
	n = p.open(n.dir)
	for round := range rounds - 1 {
		n.want(keys(round)[0], "/", 401)
	}
	for _, key := range keys(rounds - 1) {
		n.want(key, "/", 200)
	}
}

func TestACacheThatCannotBeWrittenIsDeletedAndRebuilt(t *testing.T) {
	p := newPlane(t)
	p.apply(withKeys("revoked"))
	m := clocktest.Boot("a", time.Now())
	n := p.alone(t.TempDir(), m)
	temp := filepath.Join(n.dir, "node", "tmp")
	check(os.Remove(temp))
	var many []string
	for i := range 1000 {
		many = append(many, fmt.Sprint("k", i))
	}
	p.push(withKeys(many...)) // enough to call for a compaction, which has nowhere to write
	eventually(t, "the cache is deleted", func() bool { _, err := os.Stat(cachePath(n.dir)); return os.IsNotExist(err) })
	p.push(withKeys("a"))
	p.awaitReport("the failure", func(r nodes.Node) bool { return strings.Contains(r.Problem, "cannot be cached") })
	n.want("a", "/", 200)

	check(os.Mkdir(temp, 0o700))
	m.Run(5 * time.Minute) // the wait before a rebuild
	p.push(withKeys("b"))
	p.awaitReport("the recovery", func(r nodes.Node) bool { return !strings.Contains(r.Problem, "cannot be cached") })
	p.goDown()
	p.open(n.crashed()).want("b", "/", 200)
}
