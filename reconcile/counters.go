package reconcile

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// comparison takes counts and records in the order of a [books.Scan] and turns them
// into findings. It does no I/O, and holds only one group's keys: those counted
// in the current quarter hour, and those with a longer window still open.
type comparison struct {
	fromUS   int64 // what comes before it only fills ceilings
	streams  map[string]*stream
	frozen   map[int64]bool // by the start of the day
	findings *findings

	group     uint64
	quarterUS int64
	keys      map[string]*counter // by identity
	counted   []*counter          // in this quarter hour
	waiting   []*counter          // for a window to end
	sweepAt   int                 // the length of waiting at which ended windows are looked for
	index     index
	spare     []*counter
	stats     map[Subject]*limitStats
	subjects  []*limitStats
}

// counter is one limit's count for one key, across all the streams that share it.
type counter struct {
	identity string
	regional bool // as all but ceilings are
	region   string
	selector schemas.Selector
	stats    *limitStats
	waits    bool

	// Of the current quarter hour:
	limit      schemas.Limit // the most generous that was reported
	counts     []streamCount
	admissions []admission

	long longWindow
}

func newComparison(fromUS int64, streams map[string]*stream, frozen []time.Time, rows int) *comparison {
	w := &comparison{
		fromUS: fromUS, streams: streams, frozen: map[int64]bool{}, findings: newFindings(rows, streams),
		keys: map[string]*counter{}, stats: map[Subject]*limitStats{},
	}
	for _, day := range frozen {
		w.frozen[day.UnixMicro()] = true
	}
	return w
}

func (w *comparison) moveTo(group uint64, quarterUS int64) {
	if group != w.group {
		w.endGroup()
	} else if quarterUS != w.quarterUS {
		w.endQuarter()
	}
	w.group, w.quarterUS = group, quarterUS
}

func (w *comparison) count(group uint64, c *books.ReportedCount) {
	w.moveTo(group, c.QuarterUS)
	st := w.streams[c.Stream]
	if st == nil || !st.has(c.Report) || w.frozen[books.DayOf(w.quarterUS)] {
		return
	}
	regional := c.PeriodToUS == 0
	if regional && st.Region != "" {
		c.Identity += st.Region
	}
	k := w.keys[c.Identity]
	if k == nil {
		k = w.newCounter(c)
		if regional {
			k.regional, k.region = true, st.Region
		}
	}
	if len(k.counts) == 0 {
		k.limit, w.counted = c.Limit, append(w.counted, k)
	} else {
		k.limit = looserOf(k.limit, c.Limit)
	}
	k.stats.sawCount(c, st, w.quarterUS)
	cell := k.countOf(st)
	cell.reported, cell.counted, cell.refused = true, cell.counted+c.Admitted, cell.refused || c.Refused > 0
	if w.quarterUS >= w.fromUS {
		k.stats.Refused += c.Refused
	}
}

func (w *comparison) newCounter(c *books.ReportedCount) *counter {
	subject := Subject{c.Tenant, c.Scope, c.Policy}
	t := w.stats[subject]
	if t == nil {
		t = w.findings.newStats(subject)
		w.stats[subject], w.subjects = t, append(w.subjects, t)
	}
	// Keys come and go by the million, so they and their slices are used again.
	var k *counter
	if n := len(w.spare) - 1; n >= 0 {
		k, w.spare = w.spare[n], w.spare[:n]
	} else {
		k = new(counter)
	}
	*k = counter{identity: c.Identity, selector: c.Selector, stats: t, counts: k.counts, admissions: k.admissions}
	w.keys[c.Identity] = k
	return k
}

func (w *comparison) admit(group uint64, a *books.Admission) {
	w.moveTo(group, schemas.QuarterOf(a.DecidedUS))
	if len(w.counted) == 0 {
		return
	}
	st := w.streams[a.Stream]
	if st == nil || st.Kind == schemas.Import {
		return
	}
	covered, nearEdge := st.covers(a.DecidedUS)
	for _, k := range w.index.matching(w.counted, &a.Selector) {
		n, givenBack := a.Amount(k.limit.Meter), a.GivenBack(k.limit.Meter)
		if n+givenBack == 0 || k.regional && k.region != st.Region {
			continue
		}
		if k.note(a.DecidedUS, a.Snapshot, n, givenBack); n > 0 {
			k.countOf(st).record(n, a.Snapshot, covered, nearEdge)
		}
		if a.Degraded {
			k.stats.degraded.add(w.quarterUS)
		}
	}
}

func (w *comparison) endQuarter() {
	inRange := w.quarterUS >= w.fromUS
	var buffer [8]uint64
	for _, k := range w.counted {
		inForce := k.findDrift(w.quarterUS, buffer[:0])
		k.findOvershoot(inForce, inRange)
		if inRange {
			k.stats.addQuarter(k, w.quarterUS)
		}
		k.counts, k.admissions = k.counts[:0], k.admissions[:0]
		switch {
		case k.waits:
		case k.long.endUS() > w.quarterUS+schemas.QuarterUS:
			k.waits, w.waiting = true, append(w.waiting, k)
		default:
			w.release(k)
		}
	}
	w.counted, w.index.keys = w.counted[:0], nil
	if len(w.waiting) > w.sweepAt {
		w.waiting = slices.DeleteFunc(w.waiting, func(k *counter) bool {
			ended := k.long.endUS() <= w.quarterUS+schemas.QuarterUS
			if ended {
				w.release(k)
			}
			return ended
		})
		w.sweepAt = max(2*len(w.waiting), 64)
	}
}

func (w *comparison) release(k *counter) {
	k.endLong()
	delete(w.keys, k.identity)
	w.spare = append(w.spare, k)
}

func (w *comparison) endGroup() {
	w.endQuarter()
	for _, k := range w.waiting {
		w.release(k)
	}
	// Clearing a map costs as much as it ever held, so entries are deleted instead.
	for _, t := range w.subjects {
		delete(w.stats, t.Subject)
		w.findings.add(t)
	}
	w.waiting, w.subjects, w.sweepAt = w.waiting[:0], w.subjects[:0], 0
}

// index finds the keys whose selectors match a record.
type index struct {
	keys   map[schemas.Selector][]*counter // nil until it is worth building
	shapes []shape
	found  []*counter
}

// shape says which fields of a selector are set.
type shape [6]bool

func fieldsOf(s *schemas.Selector) [6]*string {
	return [...]*string{&s.Tenant, &s.Application, &s.Credential, &s.Plan, &s.Service, &s.API}
}

func matches(s, record *schemas.Selector) bool {
	is := func(want, got string) bool { return want == "" || want == got }
	return is(s.Credential, record.Credential) && is(s.API, record.API) && is(s.Application, record.Application) &&
		is(s.Tenant, record.Tenant) && is(s.Plan, record.Plan) && is(s.Service, record.Service)
}

// matching returns those of keys that count the record. The result is valid until the next call.
func (x *index) matching(keys []*counter, record *schemas.Selector) []*counter {
	x.found = x.found[:0]
	if len(keys) <= 16 {
		for _, k := range keys {
			if matches(&k.selector, record) {
				x.found = append(x.found, k)
			}
		}
		return x.found
	}
	if x.keys == nil {
		x.build(keys)
	}
	for _, set := range x.shapes {
		probe, fits := *record, true
		for i, field := range fieldsOf(&probe) {
			if !set[i] {
				*field = ""
			} else if *field == "" {
				fits = false // it would find the keys of another shape a second time
			}
		}
		if fits {
			x.found = append(x.found, x.keys[probe]...)
		}
	}
	return x.found
}

func (x *index) build(keys []*counter) {
	x.keys, x.shapes = make(map[schemas.Selector][]*counter, len(keys)), x.shapes[:0]
	for _, k := range keys {
		x.keys[k.selector] = append(x.keys[k.selector], k)
		var set shape
		for i, field := range fieldsOf(&k.selector) {
			set[i] = *field != ""
		}
		if !slices.Contains(x.shapes, set) {
			x.shapes = append(x.shapes, set)
		}
	}
}
