package reconcile

import (
	"cmp"
	"math"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// target is the overshoot that a fleet promises to stay within, at p99.
const target = 0.02

// limitStats gathers the figures of one tenant's limit.
type limitStats struct {
	OvershootRow
	inRange   bool
	worst     Window
	histogram histogram
	// excess is summed apart for each of the short windows, and last for the limit's own period.
	excess [len(shortWindowsUS) + 1]float64

	drift     DriftRow
	uncertain uint64
	circumstances
}

// addQuarter takes a key's quarter hour, once its drift and overshoot have been found.
func (t *limitStats) addQuarter(k *counter, quarterUS int64) {
	t.inRange, t.drift.Meter = true, max(t.drift.Meter, k.limit.Meter)
	if t.worst.LengthUS == 0 && compareLimits(&k.limit, &t.Limit) > 0 {
		t.Limit = k.limit
	}
	for _, s := range k.admissions {
		t.Admitted += s.admitted
	}
	for i := range k.counts {
		c := &k.counts[i]
		difference := max(c.counted, c.recorded) - min(c.counted, c.recorded)
		if c.inconclusive && difference > 0 {
			t.uncertain += difference
			continue
		}
		t.drift.Counted += c.counted
		t.drift.Recorded += c.recorded
		t.drift.Absolute += difference
		t.sawDrift(difference, c.stream, quarterUS)
	}
}

func (t *limitStats) addWindow(w *Window, l *schemas.Limit) {
	t.histogram.add(w.overshoot())
	if over := float64(w.Admitted) - w.Allowed; over > 0 {
		length := slices.Index(shortWindowsUS[:], w.LengthUS)
		t.excess[(length+len(t.excess))%len(t.excess)] += over
	}
	order := cmp.Compare(w.fill(), t.worst.fill())
	if order == 0 {
		// Keys come in no fixed order, so every tie must be broken for the report to be repeatable.
		order = cmp.Or(cmp.Compare(t.worst.StartUS, w.StartUS), cmp.Compare(t.worst.LengthUS, w.LengthUS))
		if order == 0 {
			order = cmp.Or(compareSelectors(&t.worst.Key, &w.Key), cmp.Compare(t.worst.Region, w.Region), compareLimits(l, &t.Limit))
		}
	}
	if order > 0 {
		t.worst, t.Limit = *w, *l
	}
}

func compareSelectors(a, b *schemas.Selector) int {
	return slices.Compare([]string{a.Application, a.Credential, a.Plan, a.Service, a.API}, []string{b.Application, b.Credential, b.Plan, b.Service, b.API})
}

func compareLimits(a, b *schemas.Limit) int {
	return cmp.Or(cmp.Compare(a.PeriodToUS, b.PeriodToUS), cmp.Compare(a.PeriodFromUS, b.PeriodFromUS), cmp.Compare(a.Ceiling, b.Ceiling),
		cmp.Compare(a.Burst, b.Burst), cmp.Compare(a.Rate, b.Rate), cmp.Compare(a.PerUS, b.PerUS), cmp.Compare(a.Meter, b.Meter))
}

func compareSubjects(a, b *Subject) int {
	return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Scope, b.Scope), cmp.Compare(a.Policy, b.Policy))
}

// findings sums the figures of all limits, and keeps the rows that a report lists.
type findings struct {
	lostUS           []int64 // when nodes were lost
	drift, uncertain uint64
	overTarget       uint64
	histogram        histogram
	driftRows        topRows[DriftRow]
	overshootRows    topRows[OvershootRow]
	spare            []*limitStats
}

func newFindings(rows int, streams map[string]*stream) *findings {
	return &findings{
		lostUS: losses(streams),
		driftRows: topRows[DriftRow]{keep: rows, compare: func(a, b *DriftRow) int {
			return cmp.Or(cmp.Compare(b.Absolute, a.Absolute), compareSubjects(&a.Subject, &b.Subject))
		}},
		overshootRows: topRows[OvershootRow]{keep: rows, compare: func(a, b *OvershootRow) int {
			if order := cmp.Or(cmp.Compare(b.Max, a.Max), cmp.Compare(b.Refused, a.Refused), cmp.Compare(b.Admitted, a.Admitted)); order != 0 {
				return order
			}
			return compareSubjects(&a.Subject, &b.Subject)
		}},
	}
}

func (f *findings) newStats(s Subject) (t *limitStats) {
	if n := len(f.spare) - 1; n >= 0 {
		t, f.spare = f.spare[n], f.spare[:n]
	} else {
		t = new(limitStats)
	}
	*t = limitStats{OvershootRow: OvershootRow{Subject: s}}
	return t
}

// add takes finished stats, which must not be used again.
func (f *findings) add(t *limitStats) {
	f.spare = append(f.spare, t)
	if !t.inRange {
		return
	}
	f.drift += t.drift.Absolute
	f.uncertain += t.uncertain
	if t.drift.Absolute > 0 {
		t.drift.Subject, t.drift.Drift = t.Subject, int64(t.drift.Counted-t.drift.Recorded)
		t.drift.Cause = t.driftCause()
		f.driftRows.offer(&t.drift)
	}
	f.histogram.merge(&t.histogram)
	t.Max = t.histogram.max
	if t.Max > 0 {
		t.Excess, t.Cause = uint64(math.Ceil(slices.Max(t.excess[:]))), t.overshootCause(f.lostUS)
		// A response may report more of a meter than was reserved, so a metered ceiling is no harder than a rate.
		if hard := t.Limit.PeriodToUS != 0 && t.Limit.Meter == ""; hard || t.histogram.p99() > target {
			t.OverTarget = true
			f.overTarget++
		}
	}
	if row := f.overshootRows.offer(&t.OvershootRow); row != nil && t.worst.LengthUS != 0 {
		worst := t.worst
		row.P99, row.Worst = t.histogram.p99(), &worst
	}
}

func (f *findings) fill(r *Report) {
	if f.overshootRows.offered > 0 {
		r.Drift = new(f.drift)
	}
	r.DriftRows, r.DriftTotalRows = f.driftRows.list(), f.driftRows.offered
	r.Coverage.Uncertain = f.uncertain
	r.Overshoot = Overshoot{
		P99: f.histogram.p99(), Max: f.histogram.max, Windows: f.histogram.windows, Target: target, OverTarget: f.overTarget,
		Rows: f.overshootRows.list(), TotalRows: f.overshootRows.offered,
	}
}

// topRows keeps the first rows, in the order of compare, of any number offered.
type topRows[Row DriftRow | OvershootRow | AccountRow | BalanceRow] struct {
	keep    int
	compare func(a, b *Row) int
	offered uint64
	rows    []*Row
	cutoff  *Row // no row after it can be among the first
}

// offer returns the copy of row that it keeps for now, or nil.
func (l *topRows[Row]) offer(row *Row) *Row {
	l.offered++
	if l.cutoff != nil && l.compare(row, l.cutoff) > 0 {
		return nil
	}
	if len(l.rows) == 2*l.keep {
		l.trim()
		l.cutoff = l.rows[l.keep-1]
	}
	kept := *row
	l.rows = append(l.rows, &kept)
	return &kept
}

func (l *topRows[Row]) trim() {
	slices.SortFunc(l.rows, l.compare)
	l.rows = l.rows[:min(len(l.rows), l.keep)]
}

func (l *topRows[Row]) list() []Row {
	l.trim()
	rows := make([]Row, len(l.rows))
	for i, row := range l.rows {
		rows[i] = *row
	}
	return rows
}
