package shed

import "math"

// A window closes once it is long enough and has enough answers or, failing
// that, once it is very long and has a few.
const (
	windowUS, windowAnswers         = secondUS / 10, 16
	longWindowUS, longWindowAnswers = secondUS, 4

	idleUS    = 2 * secondUS // with nothing waiting for so long, the overload is over
	maxRoutes = 1 << 14
	probe     = 1.25 // how the limit grows in a window with no queue
)

// queue turns a bound on queueing delay into a limit on the requests that wait
// for an answer.
//
// The service's queue cannot be seen. But a standing queue delays even the
// luckiest request, so the delay is the least, over a window, by which an answer
// was slower than its route's quickest ever (as in CoDel). By Little's law the
// limit is then throughput × (time without the delay + the bound). Neither factor
// depends on the limit while the service is busy, so it is right in one step.
type queue struct {
	waiting load
	limit   float64 // 0 while there is no overload
	floorUS map[uint64]int64
	lastUS  int64 // when a request last came or was answered

	window window
	slow   bool // the last window was over the bound
	// Smoothed over windows:
	demand   load
	answered float64
	// before is the state before the limit was cut. If cuts do not lower the delay from there, they are
	// undone.
	before struct{ waiting, delayUS float64 }
}

type window struct {
	fromUS                        int64
	demand                        load
	answers                       float64
	waitedUS, lateUS, leastLateUS float64 // two sums and a minimum
	shed                          bool
}

func (q *queue) ask(t Tier, nowUS int64) bool {
	if q.window.fromUS == 0 || q.waiting[Free] == 0 && nowUS-q.lastUS > idleUS {
		*q = queue{waiting: q.waiting, floorUS: q.floorUS, window: window{fromUS: nowUS}}
	}
	q.lastUS = nowUS
	q.window.demand.add(t, 1)
	// A queue that lower tiers built up delays higher ones too, so that many of those are waiting. They are
	// shed only if their own demand is more than the service answers.
	if q.limit == 0 || q.waiting.fits(t, q.limit) || t > Free && q.demand[t] <= q.answered {
		return true
	}
	q.window.shed = true
	return false
}

func (q *queue) observe(a Answer, boundUS float64, nowUS int64) {
	floorUS, known := q.floorUS[a.Route]
	if a.Served && (!known || a.WaitedUS < floorUS) {
		if q.floorUS == nil || len(q.floorUS) >= maxRoutes {
			q.floorUS = map[uint64]int64{}
		}
		q.floorUS[a.Route], floorUS = a.WaitedUS, a.WaitedUS
	}
	w, lateUS := &q.window, float64(a.WaitedUS-floorUS)
	if q.lastUS = nowUS; w.fromUS == 0 || !a.Served && lateUS <= boundUS {
		return
	}
	if w.answers == 0 || lateUS < w.leastLateUS {
		w.leastLateUS = lateUS
	}
	w.answers++
	w.waitedUS += float64(a.WaitedUS)
	w.lateUS += lateUS
	if us := nowUS - w.fromUS; us >= windowUS && w.answers >= windowAnswers || us >= longWindowUS && w.answers >= longWindowAnswers {
		q.adjust(boundUS, float64(us))
		q.window = window{fromUS: nowUS}
	}
}

// adjust sets the limit from the window that is closing.
func (q *queue) adjust(boundUS, spanUS float64) {
	w := &q.window
	const kept = 0.75
	for t := range q.demand {
		q.demand[t] = kept*q.demand[t] + w.demand[t]
	}
	q.answered = kept*q.answered + w.answers

	// The quickest of a few answers is slow by chance, the more so the more they vary.
	delayUS := max(w.leastLateUS-4*(w.lateUS/w.answers-w.leastLateUS)/w.answers, 0)
	waiting := w.waitedUS / spanUS
	want := max(waiting+(boundUS-delayUS)*w.answers/spanUS, 1)
	wasSlow := q.slow
	q.slow = delayUS > boundUS
	switch {
	case q.limit == 0:
		if q.slow && wasSlow {
			q.limit = want
		}
	case delayUS < boundUS/4 && !w.shed:
		q.limit = 0
	case delayUS < boundUS/4:
		q.limit = max(math.Ceil(q.limit*probe), want)
	default:
		q.limit = (q.limit + want) / 2
	}

	switch {
	case !q.slow || !wasSlow || waiting > q.before.waiting:
		q.before.waiting, q.before.delayUS = waiting, delayUS
	case waiting < 1 || waiting < q.before.waiting/2 && delayUS > q.before.delayUS*0.9:
		// Half as many requests wait, yet each waits as long as before. So the delay is not a queue: the
		// service has become slower, and shedding does not help.
		q.limit, q.slow = 0, false
		clear(q.floorUS)
	}
}
