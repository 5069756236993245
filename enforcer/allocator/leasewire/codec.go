// Package leasewire carries the messages of package allocator between processes.
//
// A node opens a connection with an HTTP request, which the allocator upgrades:
//
//	GET /v1/leases?node=STREAM&region=REGION
//	Authorization: Bearer TOKEN
//	Connection: Upgrade
//	Upgrade: tollbook-leases/1
//
// From then on both sides send frames:
//
//	length (4, little-endian) | kind (1) | fields (length − 1)
//
// Fields come in the order of the message's struct. A number is a zigzag varint, a
// key's ID is 16 bytes, and a string or a list starts with its length. Frames of
// an unknown kind and bytes after the last field are skipped, so that either can be added.
// What concerns the standby, the watchlist and recounts comes last in a call or a reply, and is zero if it is absent.
package leasewire

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// The kinds of frame. A node answers each notice with a ping, so that both sides notice silence.
const (
	kindCall byte = 1 + iota
	kindReply
	kindNotice
	kindPing
)

// Bounds that keep the sums of a shard and of a node from overflowing.
const (
	maxCount    = 1 << 60
	maxQuantity = 4 * schemas.MaxQuantity
	maxTimeUS   = 1 << 58
)

var errMalformed = errors.New("a frame is malformed")

// coder writes fields or reads them, so that one function describes each message both ways.
type coder struct {
	reading bool
	buf     []byte
	text    string // buf as a string, of which all the strings read are parts
	err     error
}

func (c *coder) signed(n *int64, least, most int64) {
	if !c.reading {
		c.buf = binary.AppendVarint(c.buf, min(max(*n, least), most))
		return
	}
	var size int
	if *n, size = binary.Varint(c.buf); size <= 0 || *n < least || *n > most {
		*n, c.buf, c.err = least, nil, errMalformed
		return
	}
	c.buf = c.buf[size:]
}

func number[N ~uint8 | ~uint64 | ~int](c *coder, n *N, most int64) {
	wide := int64(*n)
	if c.signed(&wide, 0, most); c.reading {
		*n = N(wide)
	}
}

func (c *coder) flag(b *bool) {
	var n uint8
	if *b {
		n = 1
	}
	if number(c, &n, 1); c.reading {
		*b = n == 1
	}
}

// length codes the length of a string or a list. One that exceeds the bytes that are left is refused, so that
// a small frame cannot make the reader allocate much memory.
func (c *coder) length(n int) int {
	if number(c, &n, maxFrameBytes); c.reading && n > len(c.buf) {
		n, c.buf, c.err = 0, nil, errMalformed
	}
	return n
}

func (c *coder) string(s *string) {
	n := c.length(len(*s))
	if !c.reading {
		c.buf = append(c.buf, *s...)
		return
	}
	at := len(c.text) - len(c.buf)
	*s, c.buf = c.text[at:at+n], c.buf[n:]
}

func list[T any](c *coder, items *[]T, each func(*T)) {
	n := c.length(len(*items))
	if !c.reading {
		for i := range *items {
			each(&(*items)[i])
		}
		return
	}
	for *items = (*items)[:0]; len(*items) < n && c.err == nil; {
		*items = slices.Grow(*items, 1)[:len(*items)+1]
		each(&(*items)[len(*items)-1])
	}
}

func (c *coder) key(k *allocator.Key) {
	c.id(&k.ID)
	c.signed(&k.Period, -maxTimeUS, maxTimeUS)
}

func (c *coder) id(id *rules.ID) {
	switch {
	case !c.reading:
		c.buf = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(c.buf, id.Hi), id.Lo)
	case len(c.buf) < 16:
		c.buf, c.err = nil, errMalformed
	default:
		id.Hi, id.Lo, c.buf = binary.LittleEndian.Uint64(c.buf), binary.LittleEndian.Uint64(c.buf[8:]), c.buf[16:]
	}
}

func (c *coder) amounts(most int64, amounts ...*int64) {
	for _, n := range amounts {
		c.signed(n, 0, most)
	}
}

func (c *coder) envelope(shard *allocator.ShardID, fence, seq *uint64) {
	number(c, shard, allocator.Shards-1)
	number(c, fence, maxCount)
	number(c, seq, maxCount)
}

func (c *coder) call(m *allocator.Call) {
	c.envelope(&m.Shard, &m.Fence, &m.Seq)
	number(c, &m.Snapshot, maxCount)
	list(c, &m.Asks, c.ask)
	list(c, &m.Loads, func(l *allocator.Load) {
		c.string(&l.Service)
		c.amounts(maxCount, &l.Concurrency, &l.PerSecond)
		c.amounts(maxQuantity, &l.Asked[0], &l.Asked[1], &l.Asked[2], &l.Served, &l.InFlight)
	})
	if r := &m.Right; c.ended() {
		*r = allocator.RightAsk{}
	} else {
		c.counters(&r.ID, &r.Version, &r.Heard, &r.Confirmed)
		c.amounts(maxTimeUS, &r.OwingUS)
		number(c, &r.Stage, int64(allocator.Returned))
	}
	if c.ended() {
		m.Watch = allocator.WatchAsk{}
	} else {
		c.watchAsk(m)
	}
	if c.ended() {
		m.ClockUS, m.LatestUS, m.BatchFrom = 0, 0, 0
	} else {
		c.amounts(maxTimeUS, &m.ClockUS, &m.LatestUS)
		c.counters(&m.BatchFrom)
	}
	if c.ended() {
		m.Right.ShelvedUS = 0
	} else {
		c.amounts(maxTimeUS, &m.Right.ShelvedUS)
	}
}

func (c *coder) watchAsk(m *allocator.Call) {
	c.counters(&m.Watch.Version)
	c.amounts(maxQuantity, &m.Watch.Nodes, &m.Watch.Rare)
	for i := range m.Asks {
		c.amounts(maxQuantity, &m.Asks[i].Met, &m.Asks[i].Usual)
		c.amounts(maxTimeUS, &m.Asks[i].LateUS)
	}
}

// ended reports whether a frame that is being read has no more fields.
func (c *coder) ended() bool { return c.reading && len(c.buf) == 0 }

func (c *coder) counters(counters ...*uint64) {
	for _, n := range counters {
		number(c, n, maxCount)
	}
}

func (c *coder) ask(a *allocator.Ask) {
	c.key(&a.Key)
	number(c, &a.Kind, int64(allocator.Slots))
	if a.Kind == allocator.Ceiling { // it may count money
		c.amounts(maxCount, &a.Size)
	} else {
		c.amounts(maxQuantity, &a.Size)
	}
	c.amounts(maxQuantity, &a.Rate)
	c.amounts(maxTimeUS, &a.PerUS, &a.ExpiresUS)
	if a.Kind == allocator.Rate && (a.Rate == 0 || a.PerUS == 0) {
		c.err = errMalformed
	}
	if a.Subject == nil {
		a.Subject = new(allocator.Subject)
	}
	s := a.Subject
	for _, text := range [...]*string{&s.Tenant, &s.Application, &s.Credential, &s.Plan, &s.Service, &s.API, &s.Policy, &s.Meter} {
		c.string(text)
	}
	c.flag(&s.Unlisted)
	number(c, &a.Born, maxCount)
	c.signed(&a.InFlight, -maxCount, maxCount)
	c.amounts(maxCount, &a.Granted, &a.Used, &a.Returned)
	c.amounts(maxQuantity, &a.Waiting)
	c.signed(&a.Need, 1, maxQuantity)
	c.amounts(maxQuantity, &a.Want, &a.Demand)
	if c.signed(&a.Echo, -1, maxQuantity); c.reading {
		a.Met, a.Usual, a.LateUS = 0, 0, 0
	}
}

func (c *coder) reply(m *allocator.Reply) {
	c.envelope(&m.Shard, &m.Fence, &m.Seq)
	list(c, &m.Grants, func(g *allocator.Grant) {
		c.key(&g.Key)
		c.amounts(maxCount, &g.Granted, &g.Target)
		c.signed(&g.Others, -maxCount, maxCount)
		number(c, &g.Part, maxTimeUS)
		c.amounts(maxTimeUS, &g.BackoffUS, &g.Share)
		if c.flag(&g.Full); c.reading {
			g.Pending, g.UpTo = false, 0
		}
	})
	list(c, &m.Levels, func(l *allocator.Level) {
		c.string(&l.Service)
		c.amounts(maxQuantity, &l.Level)
	})
	if c.ended() {
		m.Right, m.Watchlist, m.RollCall = allocator.RightOffer{}, allocator.Watchlist{}, false
		return
	}
	for i := range m.Grants {
		c.flag(&m.Grants[i].Pending)
		c.amounts(maxCount, &m.Grants[i].UpTo)
	}
	if c.offer(&m.Right); c.ended() {
		m.Watchlist = allocator.Watchlist{}
	} else {
		c.watchlist(&m.Watchlist)
	}
	if c.ended() {
		m.RollCall = false
	} else {
		c.flag(&m.RollCall)
	}
}

func (c *coder) watchlist(w *allocator.Watchlist) {
	c.counters(&w.Version)
	c.flag(&w.SpendFirst)
	c.flag(&w.Partial)
	list(c, &w.Rates, func(r *allocator.WatchedRate) {
		c.id(&r.ID)
		c.signed(&r.Room, 1, maxQuantity)
		c.amounts(maxQuantity, &r.Usual)
		c.flag(&r.AskFirst)
	})
	list(c, &w.Ceilings, func(ceiling *allocator.WatchedCeiling) {
		c.id(&ceiling.ID)
		c.amounts(maxQuantity, &ceiling.LeastSize)
	})
	c.amounts(maxQuantity, &w.LeastSize)
}

func (c *coder) offer(o *allocator.RightOffer) {
	c.counters(&o.Version, &o.After, &o.Through)
	c.amounts(allocator.WholeShare, &o.Fraction)
	c.amounts(maxTimeUS, &o.AgeUS)
	c.flag(&o.More)
	list(c, &o.Withdrawals, func(w *allocator.Withdrawal) {
		c.key(&w.Key)
		c.counters(&w.Number)
		c.amounts(maxCount, &w.UpTo)
		c.amounts(maxTimeUS, &w.ExpiresUS)
	})
}

func (c *coder) notice(m *allocator.Notice) {
	for i := range m.Fences {
		number(c, &m.Fences[i], maxCount)
	}
	c.amounts(maxQuantity, &m.Nodes)
	list(c, &m.Peers, c.string)
}
