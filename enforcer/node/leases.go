package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"
	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer"
)

const (
	dialTimeout = 2 * time.Second
	redialAfter = 200 * time.Millisecond
	// ownersWait is how long a start waits to reach every shard, and returnWait how
	// long a stop waits to give back what the node holds.
	ownersWait = 5 * time.Second
	returnWait = time.Second
)

// lessee connects a node's leases to the allocators.
//
// It keeps a connection to the control plane, which stands in where there is no
// allocator, and to every allocator that any of them names. Each says which shards it
// owns, so a takeover reaches the node without the control plane.
type lessee struct {
	*allocator.Node
	stream, region string
	control, token string
	via            client.Transport
	// own connects to the allocator in this process, in place of control. It may be nil.
	own      func(ctx context.Context, node, region string) (io.ReadWriteCloser, error)
	stateDir string
	log      *slog.Logger
	now      func() time.Time

	routes  [allocator.Shards]atomic.Pointer[route]
	dialers conc.WaitGroup

	mu     sync.Mutex
	peers  map[string]*peer // by URL
	cached []string
}

// route is the way to a shard's owner.
type route struct {
	conn  *leasewire.Conn
	fence uint64
}

type peer struct {
	tried     bool
	connected bool
	names     []string // the allocators in its last notice
	failure   error
}

// peersNote lets a node find its allocators when it starts with the control plane down.
type peersNote struct {
	V    int      `json:"v"`
	URLs []string `json:"urls"`
}

// countInFleet leaves what has been spent to the allocators, which know the node by its stream.
func (n *Node) countInFleet(recording producer.Options, host nodewire.Host) (err error) {
	if n.producer, err = producer.Open(recording); err != nil {
		return err
	}
	stream, budget := n.producer.Status().Stream, *cmp.Or(n.opts.WaitBudget, new(allocator.DefaultWaitBudget))
	n.lessee = &lessee{
		Node: allocator.NewNode(stream, budget), stream: stream, region: n.opts.Region, own: host.Allocator,
		control: strings.TrimSpace(n.opts.URL), token: cmp.Or(host.AllocatorToken, strings.TrimSpace(n.opts.Token)),
		via: n.via, stateDir: filepath.Join(n.opts.Dir, stateDir), log: n.opts.Logger, now: n.clock.Now, peers: map[string]*peer{},
	}
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{Leases: n.lessee.Node})
	if host.Leasing != nil {
		host.Leasing(n.lessee.Node)
	}
	return nil
}

func (l *lessee) run(ctx context.Context) {
	defer l.dialers.Wait()
	var note peersNote
	if text, err := os.ReadFile(filepath.Join(l.stateDir, peersFile)); err != nil || json.Unmarshal(text, &note) != nil || note.V != 1 {
		note.URLs = nil
	}
	l.mu.Lock()
	l.cached = note.URLs
	l.meet(ctx, append(slices.Clone(note.URLs), l.control))
	l.mu.Unlock()

	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.Kicks():
		case <-timer.C:
		}
		nowUS := l.now().UnixMicro()
		timer.Reset(time.Duration(min(l.Step(nowUS, l.send)-nowUS, time.Second.Microseconds())) * time.Microsecond)
	}
}

func (l *lessee) send(call *allocator.Call) {
	if r := l.routes[call.Shard].Load(); r != nil {
		r.conn.Call(call)
	}
}

// meet needs mu.
func (l *lessee) meet(ctx context.Context, urls []string) {
	for _, url := range urls {
		if l.peers[url] == nil {
			p := new(peer)
			l.peers[url] = p
			l.dialers.Go(func() { l.keep(ctx, url, p) })
		}
	}
}

// keep stays connected to one allocator, for as long as it may be needed.
func (l *lessee) keep(ctx context.Context, url string, p *peer) {
	for wait := redialAfter; ; wait = min(wait+redialAfter, time.Second) {
		conn, err := l.dial(ctx, url)
		if err == nil {
			err = conn.Run(ctx, leasewire.Handlers{
				Reply:  func(r *allocator.Reply) { l.Hear(r, l.now().UnixMicro()) },
				Notice: func(n *allocator.Notice) { wait = 0; l.heed(ctx, p, conn, n) },
			})
			l.heed(ctx, p, conn, nil)
		}
		if ctx.Err() != nil || !l.failed(url, p, err) || !loop.Pause(ctx, wait/2+rand.N(wait/2+1), nil) {
			return
		}
	}
}

func (l *lessee) dial(ctx context.Context, url string) (*leasewire.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if url == l.control && l.own != nil {
		stream, err := l.own(ctx, l.stream, l.region)
		return leasewire.NewConn(stream), err
	}
	api, err := l.via.New(url, l.token)
	if err != nil {
		return nil, err
	}
	return leasewire.Dial(ctx, api, l.stream, l.region)
}

// failed reports whether the allocator is worth trying again: it is named by another, or there is no other to ask.
func (l *lessee) failed(url string, p *peer, err error) (again bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.failure == nil && url != l.control {
		l.log.Warn("an allocator is out of reach", "url", url, "error", err)
	}
	p.tried, p.failure = true, fmt.Errorf("the allocator at %s: %w", url, err)
	asked, named := false, false
	for _, other := range l.peers {
		asked, named = asked || other.connected, named || other.connected && slices.Contains(other.names, url)
	}
	if again = url == l.control || named || !asked; !again {
		delete(l.peers, url)
	}
	return again
}

// heed follows a connection's notice, or its end if that is nil.
func (l *lessee) heed(ctx context.Context, p *peer, conn *leasewire.Conn, notice *allocator.Notice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.connected = notice != nil; !p.connected {
		notice = new(allocator.Notice)
	}
	nowUS := l.now().UnixMicro()
	for shard := range allocator.ShardID(allocator.Shards) {
		switch fence, r := notice.Fences[shard], l.routes[shard].Load(); {
		case fence != 0 && (r == nil || fence > r.fence || r.conn == conn):
			l.routes[shard].Store(&route{conn, fence})
			if !l.SetOwner(shard, fence, notice.Nodes, nowUS) {
				l.routes[shard].Store(r)
			}
		case fence == 0 && r != nil && r.conn == conn:
			l.routes[shard].Store(nil)
			l.LoseOwner(shard, r.fence, nowUS)
		}
	}
	if p.connected {
		p.tried, p.failure, p.names = true, nil, slices.Clone(notice.Peers)
		l.meet(ctx, p.names)
		l.notePeers()
	}
}

// notePeers needs mu. Without the note, a start merely needs the control plane.
func (l *lessee) notePeers() {
	urls := slices.DeleteFunc(slices.Sorted(maps.Keys(l.peers)), func(url string) bool { return url == l.control })
	if !slices.Equal(urls, l.cached) {
		l.cached = urls
		text, _ := json.Marshal(peersNote{1, urls}) // strings cannot fail
		l.dialers.Go(func() {
			_ = renameio.WriteFile(filepath.Join(l.stateDir, peersFile), text, 0o600, renameio.WithTempDir(filepath.Join(l.stateDir, tempDir)))
		})
	}
}

func (l *lessee) status() allocator.Status { return l.Status(l.now().UnixMicro()) }

// problem says why some limits are decided by their fail mode, if any are.
func (l *lessee) problem() error {
	down := l.status().ShardsDown
	if down == 0 {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	causes := []error{fmt.Errorf("degraded: %d of %d shards have no allocator within reach", down, allocator.Shards)}
	for _, url := range slices.Sorted(maps.Keys(l.peers)) {
		causes = append(causes, l.peers[url].failure)
	}
	return errors.Join(causes...)
}

// hopeless reports whether every known allocator has been tried in vain.
func (l *lessee) hopeless() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.peers) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(l.peers)), func(p *peer) bool { return p.connected || !p.tried })
}

// awaitOwners keeps the node's first requests from being decided by the fail modes.
func (l *lessee) awaitOwners(ctx context.Context) {
	poll(ctx, ownersWait, func() bool { return l.status().ShardsDown == 0 || l.hopeless() })
	if err := l.problem(); err != nil {
		l.log.Warn("the node starts with limits that follow their failMode, and ceilings that refuse", "error", err)
	}
}

// leave gives back what the node holds.
func (l *lessee) leave(ctx context.Context) {
	l.Leave(l.now().UnixMicro())
	poll(ctx, returnWait, func() bool { return l.status().Owing == 0 })
}

func poll(ctx context.Context, limit time.Duration, done func() bool) {
	for deadline := time.Now().Add(limit); !done() && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
}
