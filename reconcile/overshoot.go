package reconcile

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

const secondUS = 1_000_000

// shortWindowsUS all divide a quarter hour, so none sees two quarter hours' limits.
var shortWindowsUS = [...]int64{secondUS, 10 * secondUS, 60 * secondUS}

// admission is what one key was admitted under one snapshot, in a span of time that no window divides.
type admission struct {
	startUS            int64
	snapshot, admitted uint64
	givenBack          uint64 // to a ceiling, by requests that the service failed
}

// longWindow is a key's open window of the limit's own period.
type longWindow struct {
	startUS, lengthUS int64
	admitted          uint64
	limit             schemas.Limit
	// worst is the window as it will be reported, or has no length while the range holds none of its traffic.
	worst Window
}

func (l *longWindow) endUS() int64 { return l.startUS + l.lengthUS }

// looserOf returns a limit that allows whatever either of two versions does.
func looserOf(a, b schemas.Limit) schemas.Limit {
	// Of two equal rates the longer period is kept, so that the order of the versions does not matter.
	if cmp.Or(cmp.Compare(refill(b, secondUS), refill(a, secondUS)), cmp.Compare(b.PerUS, a.PerUS)) > 0 {
		a.Rate, a.PerUS = b.Rate, b.PerUS
	}
	a.Burst, a.Ceiling = max(a.Burst, b.Burst), max(a.Ceiling, b.Ceiling)
	return a
}

func refill(l schemas.Limit, lengthUS int64) float64 {
	if l.PerUS <= 0 {
		return 0
	}
	return float64(l.Rate) * float64(lengthUS) / float64(l.PerUS)
}

// fill is the part of its allowance that the window used. An allowance below
// one unit counts as one, so that the figure stays finite.
func (w *Window) fill() float64 { return float64(w.Admitted) / max(w.Allowed, 1) }

func (w *Window) overshoot() float64 {
	return max(0, float64(w.Admitted)-w.Allowed) / max(w.Allowed, 1)
}

// note keeps an admission until the quarter hour ends, when it is known whether the limit applied to it.
func (k *counter) note(decidedUS int64, snapshot, n, givenBack uint64) {
	step := schemas.QuarterUS
	if k.limit.PerUS > 0 {
		step = gcd(secondUS, k.limit.PerUS)
	}
	startUS := decidedUS - decidedUS%step
	for i := len(k.admissions) - 1; i >= 0 && k.admissions[i].startUS == startUS; i-- {
		if k.admissions[i].snapshot == snapshot {
			k.admissions[i].admitted += n
			k.admissions[i].givenBack += givenBack
			return
		}
	}
	k.admissions = append(k.admissions, admission{startUS, snapshot, n, givenBack})
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// findOvershoot sets the quarter hour's admissions against the limit. It leaves in
// admissions only those to which the limit applied.
func (k *counter) findOvershoot(inForce []uint64, inRange bool) {
	k.admissions = slices.DeleteFunc(k.admissions, func(s admission) bool { return !holds(inForce, s.snapshot) })
	switch {
	case len(k.admissions) == 0:
	case k.limit.PeriodToUS != 0:
		k.addToCeiling(inRange)
	case k.limit.PerUS > 0:
		for _, lengthUS := range shortWindowsUS {
			k.addShortWindows(lengthUS)
		}
		if !slices.Contains(shortWindowsUS[:], k.limit.PerUS) {
			k.addToPeriod()
		}
	}
}

func (k *counter) window(l schemas.Limit, startUS, lengthUS int64, admitted uint64) Window {
	return Window{k.selector, startUS, lengthUS, admitted, float64(l.Burst) + refill(l, lengthUS), k.region}
}

func (k *counter) addShortWindows(lengthUS int64) {
	w := k.window(k.limit, 0, lengthUS, 0)
	for i := 0; i < len(k.admissions); {
		w.StartUS, w.Admitted = k.admissions[i].startUS-k.admissions[i].startUS%lengthUS, 0
		for ; i < len(k.admissions) && k.admissions[i].startUS < w.StartUS+lengthUS; i++ {
			w.Admitted += k.admissions[i].admitted
		}
		k.stats.addWindow(&w, &k.limit)
	}
}

// addToPeriod allows a window that spans quarter hours the most generous of their limits.
func (k *counter) addToPeriod() {
	l := &k.long
	for _, s := range k.admissions {
		if l.lengthUS != k.limit.PerUS || s.startUS >= l.endUS() {
			k.endLong()
			*l = longWindow{startUS: s.startUS - s.startUS%k.limit.PerUS, lengthUS: k.limit.PerUS, limit: k.limit}
		}
		l.admitted += s.admitted
		l.limit = looserOf(l.limit, k.limit)
		l.worst = k.window(l.limit, l.startUS, l.lengthUS, l.admitted)
	}
}

// addToCeiling holds the period's running total against the ceiling of each
// quarter hour that added to it, and keeps the worst. So lowering a ceiling
// below what is spent raises no alarm, and raising it hides no earlier excess.
func (k *counter) addToCeiling(inRange bool) {
	l := &k.long
	l.startUS, l.lengthUS = k.limit.PeriodFromUS, k.limit.PeriodToUS-k.limit.PeriodFromUS
	var givenBack uint64
	for _, s := range k.admissions {
		l.admitted, givenBack = l.admitted+s.admitted, givenBack+s.givenBack
	}
	l.admitted -= min(givenBack, l.admitted)
	if now := (Window{k.selector, l.startUS, l.lengthUS, l.admitted, float64(k.limit.Ceiling), ""}); inRange && now.fill() >= l.worst.fill() {
		l.worst, l.limit = now, k.limit
	}
}

func (k *counter) endLong() {
	if k.long.worst.LengthUS != 0 {
		k.stats.addWindow(&k.long.worst, &k.long.limit)
	}
}

// histogram is a distribution of overshoots, in bounded memory. Values within
// 0.025% of each other share a bin, which stands for the largest of them.
type histogram struct {
	windows uint64
	max     float64
	bins    map[uint64]bin // of values above 0
}

type bin struct {
	windows uint64
	max     float64
}

func (s *histogram) add(overshoot float64) {
	s.windows++
	if overshoot > 0 {
		s.addBin(math.Float64bits(overshoot)>>40, bin{1, overshoot})
	}
}

func (s *histogram) addBin(at uint64, b bin) {
	if s.bins == nil {
		s.bins = map[uint64]bin{}
	}
	s.bins[at] = bin{s.bins[at].windows + b.windows, max(s.bins[at].max, b.max)}
	s.max = max(s.max, b.max)
}

func (s *histogram) merge(other *histogram) {
	s.windows += other.windows
	for at, b := range other.bins {
		s.addBin(at, b)
	}
}

// p99 is the least value that 99% of the windows do not exceed.
func (s *histogram) p99() float64 {
	if len(s.bins) == 0 {
		return 0
	}
	var above uint64
	for _, at := range slices.Backward(slices.Sorted(maps.Keys(s.bins))) {
		above += s.bins[at].windows
		if above > s.windows/100 {
			return s.bins[at].max
		}
	}
	return 0
}
