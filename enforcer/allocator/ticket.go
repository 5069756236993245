package allocator

import (
	"math"
	"math/bits"
)

const (
	// ceilingWaitUS is how long a request waits for a ceiling, whatever the budget, unless the standby can serve it.
	ceilingWaitUS = 250 * millisecondUS
	// maxWaiters bounds the requests that wait on a node. Others are decided as if their wait had run out.
	maxWaiters = 4096
	// unknownWaitUS is the advice to a caller whose refusal has no known end.
	unknownWaitUS = secondUS
)

// Mode is what a limit does when it has no room.
type Mode uint8

// The modes.
const (
	Enforced Mode = iota
	Shadow        // the claim is refused, and the request is not
	Counted       // nothing is refused, and nothing waits
)

// Claim is what a request needs of one key.
type Claim struct {
	// Lease may be replaced by another of the same key. Keeping it for the next claim saves a look-up.
	Lease *Lease
	Limit Limit
	Need  int64
	Mode  Mode
	// Static keeps the node's last share while the shard is out of reach. Otherwise all is admitted.
	Static bool

	// Refused is set by [Node.Judge]. Unknown says that the ceiling may have room, and the node could not get it.
	Refused, Unknown bool
	// Take, set before [Node.Commit], spends the tokens. Hold also promises a call of [Node.Finish].
	Take, Hold bool

	// Left is what the fleet has left afterwards, as far as the node knows.
	Left int64
	// LeftUnknown says that the node has no figure, since it has heard none, or nodes spend the limit without asking.
	LeftUnknown bool
	// WaitUS is, for a refusal, how long to wait; and for a rate otherwise, how long until Left rises.
	// It is 0 for a ceiling that is used up.
	WaitUS int64

	source source
	// refilled is the lease's when a rate's tokens were reserved.
	refilled int64
}

// source is where a claim's tokens would come from.
type source uint8

const (
	fromGrant source = iota
	fromDebt
	fromDeferred // a ceiling's debt, which is reported later
	fromChance   // a rate's tokens, of which a sample is reported
	fromAllowance
	fromNowhere // admitted, and charged to nothing
	unknown     // only the shard can say
	lacking
	thinned     // a rate is over its limit, and the request is one of those that are refused by chance
	unavailable // a ceiling may have room, and neither the shard nor the standby gave it
)

// Ticket is one request's claims, which are met all or not at all. It can be reused.
type Ticket struct {
	Claims []Claim
	// Degraded says that some claim was judged while its shard was out of reach.
	Degraded bool

	// While the ticket is pending, judge it again once Woken is closed or at DeadlineUS.
	Woken      <-chan struct{}
	DeadlineUS int64

	waited  bool
	sinceUS int64
	locked  uint32
	// refusals counts the enforced claims that have no room.
	refusals int
}

// Pending reports whether the ticket waits for a shard.
func (t *Ticket) Pending() bool { return t.Woken != nil }

func (n *Node) link(c *Claim) *link { return &n.links[shardOf(c.Lease.key.ID, c.Limit.Kind)] }

// Judge sets each claim's Refused, unless it leaves the ticket pending. If it does
// not, it keeps the claims' shards locked until [Node.Commit].
func (n *Node) Judge(t *Ticket, nowUS int64) {
	n.lock(t)
	t.waited = t.Pending()
	if t.waited {
		n.stopWaiting(t)
	} else {
		t.sinceUS = nowUS
	}
	t.Degraded, t.refusals = false, 0
	refused, unsure := false, false
	for i := range t.Claims {
		c := &t.Claims[i]
		k := n.link(c)
		if !c.Lease.Live() {
			c.Lease = n.adopt(k, c.Lease, &c.Limit, nowUS)
		}
		l := c.Lease
		l.advance(&c.Limit, nowUS)
		if !t.waited {
			l.warm, l.static = since(l.wantedUS, nowUS) < idleUS, c.Static
			if l.suitsSpendingFirst() && !l.isMetOften(c.Need) {
				k.rare++
			}
		}
		c.source, c.WaitUS = n.find(t, k, c, refused, nowUS), 0
		if l.balance() < c.Need && !k.down(nowUS) {
			l.unasked = c.source == fromDeferred || c.source == fromChance || c.source == thinned
		}
		refused = refused || c.source >= lacking && c.Mode == Enforced
		unsure = unsure || c.source == unknown
	}
	if unsure && !refused && n.wait(t, nowUS) {
		n.unlock(t)
		return
	}
	if unsure && t.waited && !refused {
		n.timeouts.Add(1)
	}
	for i := range t.Claims {
		c := &t.Claims[i]
		if c.source == unknown {
			c.source = c.decideUnanswered(t, n.link(c), refused, nowUS)
		}
		if c.Unknown = c.source == unavailable; c.Unknown {
			c.source = lacking
		}
		if c.Refused = c.source >= lacking && c.Mode != Counted; c.Refused && c.Mode == Enforced {
			t.refusals++
		}
	}
}

// find says where a claim's tokens are, without asking.
func (n *Node) find(t *Ticket, k *link, c *Claim, refusedAnyway bool, nowUS int64) source {
	l := c.Lease
	switch {
	case c.Need > c.Limit.Size && c.Limit.Kind != Ceiling: // of a ceiling, the caller is told what is left
		return lacking
	case l.balance() >= c.Need || c.Need == 0:
		return fromGrant
	case k.down(nowUS) || l.full && l.fresh(nowUS):
		t.Degraded = true
		return n.failOver(k, c, nowUS)
	}
	if from := k.findUnasked(t, c, refusedAnyway, nowUS); from != unknown {
		return from
	}
	switch {
	case l.backingOff(c.Need, nowUS), l.isKnownToLack(c.Need, nowUS):
		return lacking
	case l.stalled && c.Need >= l.stalledNeed && c.Mode == Enforced && since(l.sentUS, nowUS) < batchUS:
		t.Degraded = true
		return c.fromStandby(k, nowUS)
	case l.pending && c.Mode == Enforced && l.left() >= c.Need && k.standby.reserve(l, c.Need, nowUS):
		return fromDebt
	}
	return unknown
}

// fromStandby decides a claim on a ceiling that the shard has not answered.
func (c *Claim) fromStandby(k *link, nowUS int64) source {
	switch l := c.Lease; {
	case l.left() < c.Need:
		return lacking
	case k.standby.reserve(l, c.Need, nowUS):
		return fromDebt
	}
	return unavailable
}

// failOver is find with the shard out of reach.
func (n *Node) failOver(k *link, c *Claim, nowUS int64) source {
	l := c.Lease
	switch {
	case c.Limit.Kind == Ceiling && c.Mode == Enforced:
		return c.fromStandby(k, nowUS)
	case c.Limit.Kind == Ceiling:
		return fromDebt
	case !c.Static:
		return fromNowhere
	case c.Limit.Kind == Slots && l.used < int64(math.Ceil(k.share(l)*float64(c.Limit.Size))):
		return fromNowhere
	case c.Limit.Kind == Slots:
		return lacking
	}
	return k.rationFor(c, n.name, nowUS)
}

// decideUnanswered decides a claim that can wait no longer.
func (c *Claim) decideUnanswered(t *Ticket, k *link, refusedAnyway bool, nowUS int64) source {
	l := c.Lease
	switch {
	case refusedAnyway:
		return fromNowhere
	case c.Limit.Kind == Ceiling && c.Mode == Enforced:
		from := c.fromStandby(k, nowUS)
		if from != fromDebt || since(t.sinceUS, nowUS) >= ceilingWaitUS {
			if l.stalled, l.stalledNeed, t.Degraded = t.waited && l.unanswered > 0, 0, true; l.pending {
				l.stalledNeed = c.Need
			}
		}
		return from
	case c.Limit.Kind != Slots && l.left() < c.Need, !k.chance(k.watched(l).Room):
		return lacking
	}
	return fromDebt
}

// wait leaves the ticket pending, if one of its claims may still wait.
//
// The request counts as waiting on all its leases, so that tokens from one
// shard are not returned while another shard has yet to answer.
func (n *Node) wait(t *Ticket, nowUS int64) bool {
	var on *link
	forUS, waitedUS := int64(math.MaxInt64), since(t.sinceUS, nowUS)
	for i := range t.Claims {
		c, allowedUS := &t.Claims[i], n.budgetUS
		// A node that has not heard what is left would give the caller a wrong figure, so it waits for that too.
		if l := c.Lease; c.Limit.Kind == Ceiling && c.Mode == Enforced && (l.heardFence == 0 || !n.link(c).standby.covers(l, c.Need, nowUS)) {
			allowedUS = max(allowedUS, ceilingWaitUS)
		}
		if c.source == unknown && c.Mode != Counted && waitedUS < allowedUS && allowedUS < forUS {
			on, forUS = n.link(c), allowedUS
		}
	}
	if on == nil || n.waiters.Load() >= maxWaiters {
		return false
	}
	for i := range t.Claims {
		c := &t.Claims[i]
		c.Lease.waiting += c.Need
		if c.source == unknown {
			n.requestTokens(c, nowUS)
		}
	}
	if on.answered == nil {
		on.answered = make(chan struct{})
	}
	n.waiters.Add(1)
	if !t.waited {
		n.waits.Add(1)
	}
	t.Woken, t.DeadlineUS = on.answered, t.sinceUS+forUS
	return true
}

// requestTokens queues an ask for a claim's tokens.
func (n *Node) requestTokens(c *Claim, nowUS int64) {
	if l := c.Lease; l.need == 0 || c.Need < l.need {
		l.need = c.Need
	}
	n.sendSoon(n.link(c), c.Lease, nowUS)
}

func (n *Node) stopWaiting(t *Ticket) {
	t.Woken = nil
	n.waiters.Add(-1)
	for i := range t.Claims {
		t.Claims[i].Lease.waiting -= t.Claims[i].Need
	}
}

// Abandon ends the wait of a pending ticket that will not be judged again.
func (n *Node) Abandon(t *Ticket) {
	n.lock(t)
	defer n.unlock(t)
	n.stopWaiting(t)
}

// Commit spends the claims that have Take set, describes them all, and ends what [Node.Judge] began.
func (n *Node) Commit(t *Ticket, nowUS int64) {
	defer n.unlock(t)
	n.decisions.Add(1)
	if t.Degraded {
		n.degraded.Add(1)
	}
	for i := range t.Claims {
		c := &t.Claims[i]
		k, l := n.link(c), c.Lease
		// A request that another scope refused is no demand on this one.
		if c.Take || c.source >= lacking {
			l.want(c.Need, nowUS)
		}
		if c.Limit.Kind == Rate && !l.unasked && !k.down(nowUS) && (c.Take || c.source == lacking && t.refusals <= 1) {
			l.met = min(l.met+c.Need, maxDebt)
		}
		if c.Take {
			c.take(k)
		}
		low := c.Take && l.target > 0 && l.balance()-l.waiting <= l.target/4 && !l.backingOff(c.Need, nowUS)
		switch {
		case c.source == fromDebt && c.Take, low && c.source == fromGrant:
			n.requestTokens(c, nowUS)
		case c.Take && l.unasked && c.source != fromGrant && !k.down(nowUS):
			n.reportUnasked(k, c, nowUS)
		case t.waited && (l.trim() || l.met > 0 && k.list.SpendFirst):
			n.sendSoon(k, l, nowUS)
		}
		c.describe(k, nowUS)
	}
}

func (c *Claim) take(k *link) {
	l := c.Lease
	if c.source == lacking && c.Limit.Kind != Rate { // the mode is Counted, which admits without room
		c.source = fromDebt
	}
	if l.lateUS == 0 && (c.source == fromAllowance && !l.full || c.source == fromDebt && !k.connected) {
		l.lateUS = k.silentUS
	}
	if c.Hold {
		l.open++
	}
	if c.Hold && c.Limit.Kind == Ceiling {
		l.inFlight += c.Need
	}
	if c.Hold && c.Limit.Kind == Rate {
		c.refilled = l.refunds.Reserve(c.Need)
	}
	c.spend(c.Need)
}

// spend charges n tokens, which may be fewer than none, to the claim's source.
func (c *Claim) spend(n int64) {
	switch l := c.Lease; {
	case c.source <= fromDeferred && c.Limit.Kind == Ceiling:
		l.used = min(l.used+n, maxAmount)
	case c.source <= fromDeferred || c.Limit.Kind == Slots:
		l.used = max(min(l.used+n, l.granted-l.returned+maxDebt, maxAmount), 0)
	default:
		if c.source == fromAllowance {
			l.allowance, l.late = l.allowance-float64(n), min(l.late+n, maxDebt)
		}
		l.others.level = max(l.others.level-n, min(l.others.level, 0))
	}
}

func (c *Claim) describe(k *link, nowUS int64) {
	l := c.Lease
	left := l.left()
	unheard := c.Limit.Kind == Ceiling && l.heardFence == 0 && !c.Refused
	c.Left, c.LeftUnknown = max(left, 0), unheard || k.leftIsUnknown(c, nowUS)
	if c.Limit.Kind == Rate {
		level := max(left, 0) + 1
		if c.Refused {
			level = c.Need
		}
		if level <= c.Limit.Size {
			c.WaitUS = l.others.untilUS(&c.Limit, level-l.balance())
		}
	}
	if !c.Refused {
		return
	}
	c.Left = min(c.Left, c.Need-1)
	switch {
	case c.Limit.Kind == Rate && l.rationed && k.down(nowUS):
		c.WaitUS = l.rationWaitUS(c.Need)
	case c.source == thinned:
		c.WaitUS = thinnedWaitUS
	case c.Limit.Kind == Rate:
		c.WaitUS = max(c.WaitUS, l.backoffUS-since(l.heardUS, nowUS), 1)
	case c.Limit.Kind == Slots || left >= c.Need:
		c.WaitUS = unknownWaitUS
	}
}

// Finish ends a claim that was taken with Hold: it frees a slot, or settles a reservation for what the request used.
// nowUS is the time of the request's record.
func (n *Node) Finish(c *Claim, quantity, nowUS int64) {
	k, l := n.link(c), c.Lease
	k.mu.Lock()
	defer k.mu.Unlock()
	l.open--
	if c.Limit.Kind == Ceiling {
		l.inFlight, k.latestUS = l.inFlight-c.Need, max(k.latestUS, nowUS)
		if quantity == c.Need {
			return
		}
	}
	if c.Limit.Kind == Rate {
		quantity = l.settle(c, quantity, nowUS)
	}
	c.spend(quantity - c.Need)
	k.standby.updateDebt(l, nowUS)
	if quantity > c.Need {
		l.want(quantity-c.Need, l.wantedUS)
	}
	if l.trim() || l.balance() < 0 && c.Limit.Kind != Slots {
		n.sendSoon(k, l, nowUS)
	}
}

// lock takes the ticket's links in rising order, so never in a cycle.
func (n *Node) lock(t *Ticket) {
	t.locked = 0
	for i := range t.Claims {
		t.locked |= 1 << n.link(&t.Claims[i]).id
	}
	for set := t.locked; set != 0; set &= set - 1 {
		n.links[bits.TrailingZeros32(set)].mu.Lock()
	}
}

func (n *Node) unlock(t *Ticket) {
	for ; t.locked != 0; t.locked &= t.locked - 1 {
		n.links[bits.TrailingZeros32(t.locked)].mu.Unlock()
	}
}
