package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/producer"
)

const (
	dialTimeout = 2 * time.Second
	redialAfter = 200 * time.Millisecond
	// ownersWait is how long a start waits to reach every shard, rightWait how long it then waits for
	// its standby, and returnWait how long a stop waits for any of what the node holds to be taken back.
	ownersWait = 5 * time.Second
	rightWait  = time.Second
	returnWait = time.Second
	// longestReturn leaves the rest of a stop to the spool.
	longestReturn = 5 * time.Second
)

// leaseClient connects a node's leases to the allocators.
//
// It keeps a connection to the control plane, which acts as the allocator if there is no other, and to every
// allocator that any of its peers names. Each says which shards it owns, so the node learns of a takeover
// without the control plane.
type leaseClient struct {
	*allocator.Node
	stream, region string
	control, token string
	via            client.Transport
	// dialLocal connects to the allocator in this process, in place of control. It may be nil.
	dialLocal func(ctx context.Context, node, region string) (io.ReadWriteCloser, error)
	state     stateFolder
	standby   *standbyFile // nil for a node that runs for one command
	log       *slog.Logger
	now       func() time.Time

	routes  [allocator.Shards]atomic.Pointer[shardRoute]
	dialers conc.WaitGroup

	mu     sync.Mutex
	peers  map[string]*peer // by URL
	cached []string
}

// shardRoute is the way to a shard's owner.
type shardRoute struct {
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

// countInFleet sets up a node whose limits are counted by the allocators. They know the node by its stream's
// id.
func (n *Node) countInFleet(recording producer.Options, host nodewire.Host) (err error) {
	var standby *standbyFile
	var left allocator.Journaled
	if !host.Unlisted {
		if standby, left, err = openStandby(n.state.path(standbyName), clock.BootID()); err != nil {
			// A full disk must not keep a gateway from starting, any more than from serving.
			n.opts.Logger.Error("ceilings will refuse whenever their allocator is out of reach", "error", err)
		}
	}
	if n.producer, err = producer.Open(recording); err != nil {
		return errors.Join(err, standby.close())
	}
	stream, budget := n.producer.Status().Stream, *cmp.Or(n.opts.WaitBudget, new(allocator.DefaultWaitBudget))
	n.leases = &leaseClient{
		Node: allocator.NewNode(stream, budget), stream: stream, region: n.opts.Region, dialLocal: host.Allocator,
		control: strings.TrimSpace(n.opts.URL), token: cmp.Or(host.AllocatorToken, strings.TrimSpace(n.opts.Token)),
		via: n.via, state: n.state, log: n.opts.Logger, now: n.clock.Now, peers: map[string]*peer{}, standby: standby,
	}
	if standby != nil {
		n.leases.KeepStandby(standby, left, n.clock.Now().UnixMicro())
	}
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{Leases: n.leases.Node})
	if host.Leasing != nil {
		host.Leasing(n.leases.Node)
	}
	return nil
}

func (l *leaseClient) run(ctx context.Context) {
	defer l.dialers.Wait()
	var note peersNote
	if !l.state.readNote(peersFile, &note) || note.V != 1 {
		note.URLs = nil
	}
	l.mu.Lock()
	l.cached = note.URLs
	l.addPeers(ctx, append(slices.Clone(note.URLs), l.control))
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

func (l *leaseClient) send(call *allocator.Call) {
	if r := l.routes[call.Shard].Load(); r != nil {
		r.conn.Call(call)
	}
}

// addPeers starts a connection to each allocator that is new. The caller holds mu.
func (l *leaseClient) addPeers(ctx context.Context, urls []string) {
	for _, url := range urls {
		if l.peers[url] == nil {
			p := new(peer)
			l.peers[url] = p
			l.dialers.Go(func() { l.stayConnected(ctx, url, p) })
		}
	}
}

// stayConnected stays connected to one allocator, for as long as it may be needed.
func (l *leaseClient) stayConnected(ctx context.Context, url string, p *peer) {
	for wait := redialAfter; ; wait = min(wait+redialAfter, time.Second) {
		conn, err := l.dial(ctx, url)
		if err == nil {
			err = conn.Run(ctx, leasewire.Handlers{
				Reply:  func(r *allocator.Reply) { l.Hear(r, l.now().UnixMicro()) },
				Notice: func(n *allocator.Notice) { wait = 0; l.applyNotice(ctx, p, conn, n) },
			})
			l.applyNotice(ctx, p, conn, nil)
		}
		if ctx.Err() != nil || !l.failed(url, p, err) || !loop.Pause(ctx, wait/2+rand.N(wait/2+1), nil) {
			return
		}
	}
}

func (l *leaseClient) dial(ctx context.Context, url string) (*leasewire.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if url == l.control && l.dialLocal != nil {
		stream, err := l.dialLocal(ctx, l.stream, l.region)
		return leasewire.NewConn(stream), err
	}
	api, err := l.via.New(url, l.token)
	if err != nil {
		return nil, err
	}
	return leasewire.Dial(ctx, api, l.stream, l.region)
}

// failed notes that a connection has failed, and reports whether to try it again. An allocator is given up
// once other peers are connected and none of them names it.
func (l *leaseClient) failed(url string, p *peer, err error) (again bool) {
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

// applyNotice routes shards by a connection's notice. A nil notice means that the connection has ended.
func (l *leaseClient) applyNotice(ctx context.Context, p *peer, conn *leasewire.Conn, notice *allocator.Notice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.connected = notice != nil; !p.connected {
		notice = new(allocator.Notice)
	}
	nowUS := l.now().UnixMicro()
	for shard := range allocator.ShardID(allocator.Shards) {
		switch fence, r := notice.Fences[shard], l.routes[shard].Load(); {
		case fence != 0 && (r == nil || fence > r.fence || r.conn == conn):
			l.routes[shard].Store(&shardRoute{conn, fence})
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
		l.addPeers(ctx, p.names)
		l.savePeers()
	}
}

// savePeers writes the note of allocators if they have changed. The caller holds mu.
func (l *leaseClient) savePeers() {
	urls := slices.DeleteFunc(slices.Sorted(maps.Keys(l.peers)), func(url string) bool { return url == l.control })
	if !slices.Equal(urls, l.cached) {
		l.cached = urls
		l.dialers.Go(func() { l.state.writeNote(peersFile, peersNote{1, urls}) })
	}
}

func (l *leaseClient) status() allocator.Status { return l.Status(l.now().UnixMicro()) }

// problem says why some limits are decided by their fail mode, if any are.
func (l *leaseClient) problem() error {
	down := l.status().ShardsDown
	if down == 0 {
		return l.standby.problem()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	causes := []error{fmt.Errorf("degraded: %d of %d shards have no allocator within reach", down, allocator.Shards)}
	for _, url := range slices.Sorted(maps.Keys(l.peers)) {
		causes = append(causes, l.peers[url].failure)
	}
	return errors.Join(causes...)
}

// allUnreachable reports whether every known allocator has been tried in vain.
func (l *leaseClient) allUnreachable() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.peers) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(l.peers)), func(p *peer) bool { return p.connected || !p.tried })
}

// awaitOwners waits until the node has reached every shard, so that its first requests are not decided by the
// fail modes.
func (l *leaseClient) awaitOwners(ctx context.Context) {
	poll(ctx, ownersWait, func() bool { return l.status().ShardsDown == 0 || l.allUnreachable() })
	if err := l.problem(); err != nil {
		l.log.Warn("the node starts with limits that follow their failMode, and ceilings that serve only from its standby", "error", err)
	} else if l.standby != nil {
		poll(ctx, rightWait, func() bool { return l.status().Standby > 0 })
	}
}

// leave gives back what the node holds, and reports its debts for as long as they get fewer.
func (l *leaseClient) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, longestReturn)
	defer cancel()
	l.Leave(l.now().UnixMicro())
	for before, owing := math.MaxInt, l.status().Owing; owing > 0 && owing < before; before, owing = owing, l.status().Owing {
		poll(ctx, returnWait, func() bool { return l.status().Owing == 0 })
	}
}

func poll(ctx context.Context, limit time.Duration, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for ctx.Err() == nil && !done() {
		loop.Pause(ctx, 5*time.Millisecond, nil)
	}
}
