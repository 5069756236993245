// Package connections shares a process's file descriptors among its connections, and ends
// a listener's connections without losing a request.
//
// A [Budget] keeps some descriptors for files and the stores, some for the health checks, and some
// for addresses that hold few connections. Until those are all that is left, it limits nobody. Then idle
// connections give way to new ones. A request in progress is never ended to make room.
package connections

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// closeUpstreamsEvery bounds how often the idle upstream connections are closed, which is all at once.
	closeUpstreamsEvery = time.Second
	// retryEvery is how often a connection that waits for room looks again. Only a full budget has any.
	retryEvery = 5 * time.Millisecond
	// clientPrefixBits is the size of the IPv6 network that a provider usually gives one customer.
	clientPrefixBits = 56
)

// ErrNoRoom says that a connection was not made, because the process has no descriptor to spare for it.
var ErrNoRoom = errors.New("all the connections that the limit on open files allows are in use; raise it")

// Client returns what counts as one client: an IPv4 address, or the /56 of an IPv6 address.
func Client(addr netip.Addr) netip.Prefix {
	addr = addr.Unmap()
	prefix, _ := addr.Prefix(min(addr.BitLen(), clientPrefixBits)) // it fails only for bits out of range
	return prefix
}

// Budget counts the connections of one process. It is safe for concurrent use.
type Budget struct {
	size int // descriptors for connections
	// The last forHealth of them are for the admin listener. The forOthers before those are not for a client that holds many.
	forHealth, forOthers, many int
	gateway                    atomic.Pointer[Gateway]

	mu              sync.Mutex
	counts          Counts
	holders         map[holderKey]*holder
	accepted        connSet
	closedUpstreams time.Time
}

// Gateway is what a budget needs of the process's gateway.
type Gateway struct {
	// Trusts reports whether a peer is a proxy. It stands for many clients, and so may hold many connections.
	Trusts func(netip.Addr) bool
	// CloseIdleUpstreams closes the connections from [Budget.Dial] that no request is using.
	CloseIdleUpstreams func()
}

// Counts is a budget's state, for metrics.
type Counts struct {
	Limit, Accepted, Dialed int
	// Evicted is how many idle connections gave way, and Refused how many new ones found no room.
	Evicted, Refused uint64
}

// holder is a client, with the connections that it opened and those that were dialed for its requests.
type holder struct {
	count    int
	accepted connSet
}

// holderKey keeps a client's connections to the admin listener apart, so that its streams never fail its health checks.
type holderKey struct {
	client netip.Prefix
	admin  bool
}

// NewBudget returns the budget of a process that may have this many files open.
func NewBudget(files uint64) *Budget {
	limit := int(min(files, 1<<30))
	b := &Budget{size: limit - min(limit/4, 1024), holders: map[holderKey]*holder{}}
	b.forHealth, b.forOthers = min(b.size/24, 64), min(b.size/4, 512)
	b.many = max(b.forOthers/8, 2)
	b.SetGateway(Gateway{Trusts: func(netip.Addr) bool { return false }, CloseIdleUpstreams: func() {}})
	return b
}

// SetGateway tells the budget of a gateway, once that has started.
func (b *Budget) SetGateway(g Gateway) { b.gateway.Store(&g) }

// Counts returns the budget's state.
func (b *Budget) Counts() Counts {
	b.mu.Lock()
	defer b.mu.Unlock()
	counts := b.counts
	counts.Limit = b.size
	return counts
}

// Dial calls dial once there is room for an upstream's connection, and counts that until it is closed. ctx should have the
// values of the request that needs it. If ctx ends first, the error is [ErrNoRoom].
func (b *Budget) Dial(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error) {
	c := &conn{budget: b}
	if client, ok := ctx.Value(connKey{}).(*conn); ok {
		c.key, c.trusted = client.key, client.trusted
	}
	for b.admit(c) != admitted {
		select {
		case <-ctx.Done():
			b.countRefusal()
			return nil, ErrNoRoom
		case <-time.After(retryEvery):
		}
	}
	socket, err := dial()
	if err != nil {
		b.release(c)
		return nil, err
	}
	c.TCPConn = socket.(*net.TCPConn) // upstreams are reached by TCP alone
	return c, nil
}

type admission int

const (
	admitted admission = iota
	mustWait
	overShare // its client holds many connections, and none that could give way
)

// admit counts c, if there is room for it or idle connections can make some.
func (b *Budget) admit(c *conn) admission {
	for {
		result, makeRoom := b.tryAdmit(c)
		if makeRoom == nil {
			return result
		}
		makeRoom()
	}
}

// tryAdmit returns an admission, or else a way to make room, which must run without the lock.
func (b *Budget) tryAdmit(c *conn) (_ admission, makeRoom func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	h := b.holders[c.key]
	holdsMany := h != nil && h.count >= b.many && !c.trusted
	if b.counts.Accepted+b.counts.Dialed < b.limitFor(c, holdsMany) {
		b.add(c)
		return admitted, nil
	}
	// Closing an upstream's idle connection costs no client anything, so those go first.
	if b.counts.Dialed > b.many && time.Since(b.closedUpstreams) >= closeUpstreamsEvery {
		b.closedUpstreams = time.Now()
		return mustWait, b.gateway.Load().CloseIdleUpstreams
	}
	// A client that holds many gives up its own first, so that its flood ends nobody else's handshake.
	var idle *conn
	var soon bool
	if holdsMany {
		idle, soon = h.accepted.takeIdlest(b.forOthers)
	}
	if idle == nil && !soon {
		idle, _ = b.accepted.takeIdlest(0)
	}
	switch {
	case idle != nil:
		b.counts.Evicted++
		return mustWait, func() { _ = idle.Close() } // it fails only if it is closed already
	case holdsMany && !soon:
		return overShare, nil
	}
	return mustWait, nil
}

// limitFor returns how many connections may be open once c is. Upstreams' connections may go
// further than clients', or a budget that is full of clients could serve none of them.
func (b *Budget) limitFor(c *conn, holdsMany bool) int {
	public := b.size - b.forHealth
	switch dialed := c.listener == nil; {
	case holdsMany && dialed:
		return public - b.forOthers*3/4
	case holdsMany:
		return public - b.forOthers
	case c.key.admin:
		return b.size
	case dialed:
		return public
	}
	return public - b.forOthers/4
}

func (b *Budget) add(c *conn) {
	h := b.holders[c.key]
	if h == nil {
		h = new(holder)
		b.holders[c.key] = h
	}
	if h.count++; c.listener == nil {
		b.counts.Dialed++
		return
	}
	b.counts.Accepted++
	c.idleSince.Store(now())
	h.accepted.add(c)
	b.accepted.add(c)
}

func (b *Budget) release(c *conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	h := b.holders[c.key]
	if h.count--; h.count == 0 {
		delete(b.holders, c.key)
	}
	if c.listener == nil {
		b.counts.Dialed--
		return
	}
	b.counts.Accepted--
	delete(h.accepted.members, c)
	delete(b.accepted.members, c)
}

func (b *Budget) countRefusal() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.counts.Refused++
}
