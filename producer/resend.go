package producer

import "time"

const (
	minResendBytes   = 256 << 10
	maxResendBytes   = 256 << 20
	maxResendBackoff = 3 // doublings of ResendAfter
)

// resender decides when a stream is sent again, and how much of it. It has no
// clock and does no I/O.
//
// Verification stalls in the same way whether Kafka lost the messages or the
// warehouse is down, so the first resend is a probe: a small window of whole
// seals, repeated ever more rarely. If verification then moves to the end of the
// window and no further, Kafka did lose them, and larger windows follow at once.
type resender struct {
	after time.Duration

	verified uint64
	since    time.Time // of the last progress or resend; zero while nothing is awaited
	backoff  int

	sending bool
	window  int64  // bytes, rounded up to a seal
	suspect uint64 // the last seal shipped when the stall was noticed
	reached uint64 // the seal that the last window ended with
}

// observe takes the registry's answer, and starts a window if one is due.
func (r *resender) observe(now time.Time, verified, shipped uint64) {
	progress := verified != r.verified
	if progress {
		r.verified, r.since, r.backoff = verified, now, 0
	}
	switch {
	case verified >= shipped:
		r.since = time.Time{}
	case r.sending:
	case r.since.IsZero():
		r.since = now
	case progress && verified == r.reached && verified < r.suspect:
		r.sending, r.window = true, min(r.window*8, maxResendBytes)
	case now.Sub(r.since) >= r.after<<r.backoff:
		r.sending, r.window, r.suspect = true, minResendBytes, shipped
		r.backoff = min(r.backoff+1, maxResendBackoff)
	}
}

// covers reports whether the resend can stop at this seal, having sent this many bytes.
func (r *resender) covers(seal uint64, bytes int64) bool {
	return seal >= r.suspect || bytes >= r.window
}

// sent ends the window, which Kafka has acknowledged up to the given seal.
func (r *resender) sent(now time.Time, seal uint64) {
	r.sending, r.reached, r.since = false, seal, now
}

// reconnected resets the backoff, because a broker that was away may have come back without its data.
func (r *resender) reconnected() { r.backoff = 0 }
