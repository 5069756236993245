package allocator

// A request reserves the most that it may use of a rate on a meter, and gives back the rest when it ends. Meanwhile the bucket
// refills, and may fill the very room that the reservation made. That part is not given back, or it would be a second burst.

// Refunds is the account of a bucket's open reservations.
type Refunds struct {
	// Reserved is their sum. refundable is the part of that for which the bucket has had room throughout.
	Reserved, refundable int64
	// refilled counts all that has stopped being refundable. Only differences are used, so it may wrap.
	refilled int64
}

// Reserve opens a reservation, and returns the mark to keep for [Refunds.Settle].
func (r *Refunds) Reserve(tokens int64) (mark int64) {
	r.Reserved, r.refundable = r.Reserved+tokens, r.refundable+tokens
	return r.refilled
}

// Limit takes how far the bucket is from full. Call it after each refill.
func (r *Refunds) Limit(room int64) {
	if over := r.refundable - room; over > 0 {
		r.refundable, r.refilled = r.refundable-over, r.refilled+over
	}
}

// Settle ends a reservation, and returns what its request is to be charged in all.
func (r *Refunds) Settle(reserved, mark, used int64) int64 {
	if used < reserved {
		refund := max(min(reserved-used, reserved-(r.refilled-mark), r.refundable), 0)
		used, r.refundable = reserved-refund, r.refundable-refund
	}
	r.Reserved -= reserved
	r.refundable = min(r.refundable, r.Reserved)
	return used
}

func (l *Lease) limitRefunds() { l.refunds.Limit(l.limit.Size - l.left()) }

// settle is [Refunds.Settle] for a claim on a rate.
func (l *Lease) settle(c *Claim, used, nowUS int64) int64 {
	if used < c.Need {
		if nowUS > l.others.atUS {
			l.others.refill(&l.limit, l.limit.Size-max(l.balance(), 0), nowUS)
		}
		l.limitRefunds()
		l.met = max(l.met-(c.Need-used), 0)
	}
	return l.refunds.Settle(c.Need, c.refilled, used)
}
