package allocator

// A request reserves the most that it may use of a rate on a meter, and gives back the rest when it ends. Meanwhile the bucket
// refills, and may fill the very room that the reservation made. That part is not given back, or it would be a second burst.

// refunds is a lease's account of its open reservations of a rate.
type refunds struct {
	reserved int64
	// refundable is the part of that for which the bucket has had room throughout.
	refundable int64
	// refilled counts all that has stopped being refundable. Only differences are used, so it may wrap.
	refilled int64
}

// reserve returns what to keep for [Lease.settle].
func (r *refunds) reserve(tokens int64) (refilled int64) {
	r.reserved, r.refundable = r.reserved+tokens, r.refundable+tokens
	return r.refilled
}

func (l *Lease) limitRefunds() {
	if over := l.refundable - (l.limit.Size - l.left()); over > 0 {
		l.refundable, l.refilled = l.refundable-over, l.refilled+over
	}
}

// settle ends a reservation of a rate, and returns what the request is to be charged in all.
func (l *Lease) settle(c *Claim, used, nowUS int64) int64 {
	if used < c.Need {
		if nowUS > l.others.atUS {
			l.others.refill(&l.limit, l.limit.Size-max(l.balance(), 0), nowUS)
		}
		l.limitRefunds()
		l.met = max(l.met-(c.Need-used), 0)
		refund := max(min(c.Need-used, c.Need-(l.refilled-c.refilled), l.refundable), 0)
		used, l.refundable = c.Need-refund, l.refundable-refund
	}
	l.reserved -= c.Need
	l.refundable = min(l.refundable, l.reserved)
	return used
}
