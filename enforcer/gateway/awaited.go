package gateway

import (
	"cmp"
	"container/list"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// OverdueAfter is how long an awaited request keeps its slots. A long stream cannot be told from a
	// request whose outcome was lost, and that must not keep its tenant out.
	OverdueAfter = 2 * time.Minute
	// ReservedFor is how long it keeps its reservations. That is longer, since a long request may yet use them.
	ReservedFor = time.Hour
	// LostAfter is how long an outcome is awaited. One that comes later is not billed.
	LostAfter = 24 * time.Hour
	// maxAwaited bounds the table. When it is full, the oldest overdue request makes room.
	maxAwaited = 100_000
)

// Awaited is a request that another proxy is serving, with all that its amendment needs.
// It can be saved as JSON, for the next process.
type Awaited struct {
	Token   string         `json:"token"`
	Channel Channel        `json:"channel"`
	Request schemas.Record `json:"request"` // its seq is 0 if the spool had no room for it

	// These are as they were at the decision, whatever the rules have become.
	Billable   rules.BillableStatuses `json:"billable,omitempty"`
	Meters     []rules.RouteField     `json:"meters,omitempty"`
	Dimensions []rules.RouteField     `json:"dimensions,omitempty"`
}

// awaitedEntry is a row of an [awaitedTable].
type awaitedEntry struct {
	Awaited
	// exchange has the decision, which holds the slots and reservations. It is nil after
	// [ReservedFor], and if an earlier process decided the request.
	exchange *exchange
	list     *list.List // the one of the table's that it is in
}

// release gives back what the request's decision holds, and charges nothing.
func (e *awaitedEntry) release() {
	if x := e.exchange; x != nil {
		x.decision.Release()
		x.gateway.exchanges.Put(x)
		e.exchange = nil
	}
}

func (e *awaitedEntry) age(now time.Time) time.Duration {
	return now.Sub(time.UnixMicro(e.Request.TimeUS))
}

// OutcomeCounts says what has become of the requests whose outcomes a gateway has awaited.
type OutcomeCounts struct {
	// Awaited are awaited now. Overdue are those of them that are older than [OverdueAfter].
	Awaited, Overdue uint64
	// Received and Lost count from the gateway's start. A lost outcome was given up on, or could not be recorded.
	Received, Lost uint64
	// OverdueInARow have become overdue since an outcome last came.
	OverdueInARow uint64
}

// awaitedTable holds the awaited requests. Each leaves it once, which is why none gets two amendments.
type awaitedTable struct {
	mu      sync.Mutex
	byToken map[string]*list.Element
	// These are of *awaitedEntry, oldest first. The overdue hold no slots, and the released hold nothing.
	recent, overdue, released list.List
	counts                    OutcomeCounts
}

// oldestFirst returns the lists in the order of their requests.
func (t *awaitedTable) oldestFirst() []*list.List {
	return []*list.List{&t.released, &t.overdue, &t.recent}
}

// push puts a request at the end of a list. The caller holds mu.
func (t *awaitedTable) push(to *list.List, e *awaitedEntry) {
	e.list, t.byToken[e.Token] = to, to.PushBack(e)
}

func entryOf(element *list.Element) *awaitedEntry { return element.Value.(*awaitedEntry) }

// hasRoom reports whether a request can be added without giving up on one that is not overdue.
func (t *awaitedTable) hasRoom() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recent.Len() < maxAwaited
}

func (t *awaitedTable) add(e *awaitedEntry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byToken == nil {
		t.byToken = map[string]*list.Element{}
	}
	if oldest := cmp.Or(t.released.Front(), t.overdue.Front()); len(t.byToken) >= maxAwaited && oldest != nil {
		t.remove(oldest).release()
		t.counts.Lost++
	}
	t.push(&t.recent, e)
}

// take removes and returns the request that has a token, or returns nil.
func (t *awaitedTable) take(token string) *awaitedEntry {
	t.mu.Lock()
	defer t.mu.Unlock()
	element := t.byToken[token]
	if element == nil {
		return nil
	}
	t.counts.Received++
	t.counts.OverdueInARow = 0
	return t.remove(element)
}

// remove takes a request out of the table. The caller holds mu.
func (t *awaitedTable) remove(element *list.Element) *awaitedEntry {
	e := entryOf(element)
	delete(t.byToken, e.Token)
	e.list.Remove(element)
	return e
}

func (t *awaitedTable) countLost() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts.Lost++
}

// expire frees the slots of the requests that have become overdue, later their reservations, and at last gives up on them.
func (t *awaitedTable) expire(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.recent.Len() > 0 && entryOf(t.recent.Front()).age(now) >= OverdueAfter {
		e := t.remove(t.recent.Front())
		if e.exchange != nil {
			e.exchange.decision.ReleaseSlots()
		}
		t.push(&t.overdue, e)
		t.counts.OverdueInARow++
	}
	for t.overdue.Len() > 0 && entryOf(t.overdue.Front()).age(now) >= ReservedFor {
		e := t.remove(t.overdue.Front())
		e.release()
		t.push(&t.released, e)
	}
	for t.released.Len() > 0 && entryOf(t.released.Front()).age(now) >= LostAfter {
		t.remove(t.released.Front())
		t.counts.Lost++
	}
}

// has reports whether some request matches. It tries the newest first.
func (t *awaitedTable) has(matches func(*awaitedEntry) bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for element := t.recent.Back(); element != nil; element = element.Prev() {
		if matches(entryOf(element)) {
			return true
		}
	}
	return false
}

// ExpireOutcomes frees the slots and reservations of overdue requests, and gives up on lost outcomes. Each question from
// a proxy does that too. Call it every second or so, for the sake of callers that come another way.
func (g *Gateway) ExpireOutcomes() { g.awaited.expire(g.now()) }

// OutcomeCounts returns the counts as they are now.
func (g *Gateway) OutcomeCounts() OutcomeCounts {
	t := &g.awaited
	t.mu.Lock()
	defer t.mu.Unlock()
	counts := t.counts
	counts.Awaited, counts.Overdue = uint64(len(t.byToken)), uint64(t.overdue.Len()+t.released.Len())
	return counts
}

// AwaitedSince returns when the oldest request that awaits its outcome by a channel was decided, if there is one.
func (g *Gateway) AwaitedSince(channel Channel) (since time.Time, found bool) {
	t := &g.awaited
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, requests := range t.oldestFirst() {
		for element := requests.Front(); element != nil; element = element.Next() {
			if e := entryOf(element); e.Channel == channel {
				return time.UnixMicro(e.Request.TimeUS), true
			}
		}
	}
	return time.Time{}, false
}

// HandOver ends the wait for every outcome, and returns the requests, oldest first, for the next
// process's [Gateway.TakeOver]. Call it after [Gateway.Shutdown].
func (g *Gateway) HandOver() (requests []Awaited) {
	t := &g.awaited
	t.mu.Lock()
	defer t.mu.Unlock()
	requests = slices.Grow(requests, len(t.byToken))
	for _, from := range t.oldestFirst() {
		for from.Len() > 0 {
			e := t.remove(from.Front())
			e.release()
			requests = append(requests, e.Awaited)
		}
	}
	return requests
}

// TakeOver awaits the outcomes that an earlier process handed over. Their requests hold no slots or reservations.
// Give them to one gateway, once, or a request could be billed twice.
func (g *Gateway) TakeOver(requests []Awaited) {
	for _, request := range requests {
		g.awaited.add(&awaitedEntry{Awaited: request})
	}
}
