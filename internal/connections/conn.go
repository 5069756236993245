package connections

import (
	"cmp"
	"crypto/tls"
	"net"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// minIdle is how long a connection is safe after it was accepted or last used, so that its request can be read.
	minIdle = 50 * time.Millisecond
	// searchEvery bounds how often a set that has no idle connections is searched for some.
	searchEvery = 20 * time.Millisecond
)

// busy is the idleSince of a connection that has a request in progress, or is a tunnel.
const busy = 0

var started = time.Now()

// now is in nanoseconds, never goes back, and is never [busy].
func now() int64 { return int64(time.Since(started)) + 1 }

// conn is a connection that a budget counts. It keeps all the methods of its socket.
type conn struct {
	*net.TCPConn
	budget   *Budget
	listener *Listener // nil if it was dialed
	key      holderKey
	trusted  bool

	// These are atomic so that a request takes no lock.
	idleSince    atomic.Int64
	used, closed atomic.Bool
}

func (c *conn) Close() error {
	err := c.TCPConn.Close()
	if !c.closed.Swap(true) {
		c.idleSince.Store(busy)
		c.budget.release(c)
	}
	return err
}

// claim reports whether c has stayed idle since then, and has no request waiting to be read. The caller must then close it.
func (c *conn) claim(since int64) bool {
	return !HasUnread(c) && c.idleSince.CompareAndSwap(since, busy)
}

func withoutTLS(c net.Conn) net.Conn {
	if secure, ok := c.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return c
}

// HasUnread reports whether the kernel holds bytes for a connection, or its end.
func HasUnread(c net.Conn) bool {
	socket, ok := withoutTLS(c).(syscall.Conn)
	return ok && isReadable(socket)
}

func isReadable(socket syscall.Conn) (readable bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed socket has nothing to read
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			readable = ready > 0
		})
	}
	return readable
}

// connSet is some accepted connections, under their budget's lock. Requests do not keep it in
// order. It is sorted only when room is needed, and that order serves until it is used up.
type connSet struct {
	members map[*conn]struct{}
	idle    []idleConn // as of the last search, the longest idle first
	// foundNone is the time of the last search that was in vain.
	foundNone time.Time
}

type idleConn struct {
	*conn
	since int64
}

func (s *connSet) add(c *conn) {
	if s.members == nil {
		s.members = map[*conn]struct{}{}
	}
	s.members[c] = struct{}{}
}

// takeIdlest claims the connection that has been idle for longest, or returns nil.
//
// If that one is new, and at least crowd are idle, soon asks the caller to wait until it has had its chance.
// With fewer it gets none: a client could otherwise hold up the listener with one new connection after another.
func (s *connSet) takeIdlest(crowd int) (_ *conn, soon bool) {
	for searched := false; ; s.idle[0], s.idle = (idleConn{}), s.idle[1:] {
		if len(s.idle) == 0 && !searched && time.Since(s.foundNone) >= searchEvery {
			s.search()
			searched = true
		}
		if len(s.idle) == 0 {
			if searched {
				s.foundNone = time.Now()
			}
			return nil, false
		}
		first := s.idle[0]
		young := now()-first.since < int64(minIdle)
		switch {
		case first.idleSince.Load() != first.since, young && first.used.Load():
		case young && len(s.idle) >= crowd:
			return nil, true
		case first.claim(first.since):
			return first.conn, false
		}
	}
}

func (s *connSet) search() {
	for c := range s.members {
		if since := c.idleSince.Load(); since != busy {
			s.idle = append(s.idle, idleConn{c, since})
		}
	}
	slices.SortFunc(s.idle, func(a, b idleConn) int { return cmp.Compare(a.since, b.since) })
}
