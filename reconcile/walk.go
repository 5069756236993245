package reconcile

import (
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

// walk takes counts and records in the order of a [books.Scan] and turns them
// into findings. It does no I/O, and holds only one group's keys: those counted
// in the current quarter hour, and those with a longer window still open.
type walk struct {
	fromUS   int64 // what comes before it only fills ceilings
	streams  map[string]*stream
	frozen   map[int64]bool // by the start of the day
	findings *findings

	group     uint64
	quarterUS int64
	keys      map[string]*key // by identity
	counted   []*key          // in this quarter hour
	waiting   []*key          // for a window to end
	sweepAt   int             // the length of waiting at which ended windows are looked for
	index     index
	spare     []*key
	tallies   map[Subject]*tally
	subjects  []*tally
}

// key is one counter, across all the streams that share it.
type key struct {
	identity string
	regional bool // as all but ceilings are
	region   string
	selector schemas.Selector
	tally    *tally
	waits    bool

	// Of the current quarter hour:
	limit schemas.Limit // the most generous that was reported
	cells []cell
	slots []slot

	long longWindow
}

func newWalk(fromUS int64, streams map[string]*stream, frozen []time.Time, rows int) *walk {
	w := &walk{
		fromUS: fromUS, streams: streams, frozen: map[int64]bool{}, findings: newFindings(rows, streams),
		keys: map[string]*key{}, tallies: map[Subject]*tally{},
	}
	for _, day := range frozen {
		w.frozen[day.UnixMicro()] = true
	}
	return w
}

func (w *walk) moveTo(group uint64, quarterUS int64) {
	if group != w.group {
		w.endGroup()
	} else if quarterUS != w.quarterUS {
		w.endQuarter()
	}
	w.group, w.quarterUS = group, quarterUS
}

func (w *walk) count(group uint64, c *books.ReportedCount) {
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
		k = w.newKey(c)
		if regional {
			k.regional, k.region = true, st.Region
		}
	}
	if len(k.cells) == 0 {
		k.limit, w.counted = c.Limit, append(w.counted, k)
	} else {
		k.limit = generous(k.limit, c.Limit)
	}
	k.tally.sawCount(c, st, w.quarterUS)
	cell := k.cell(st)
	cell.reported, cell.counted, cell.refused = true, cell.counted+c.Admitted, cell.refused || c.Refused > 0
	if w.quarterUS >= w.fromUS {
		k.tally.Refused += c.Refused
	}
}

func (w *walk) newKey(c *books.ReportedCount) *key {
	subject := Subject{c.Tenant, c.Scope, c.Policy}
	t := w.tallies[subject]
	if t == nil {
		t = w.findings.newTally(subject)
		w.tallies[subject], w.subjects = t, append(w.subjects, t)
	}
	// Keys come and go by the million, so they and their slices are used again.
	var k *key
	if n := len(w.spare) - 1; n >= 0 {
		k, w.spare = w.spare[n], w.spare[:n]
	} else {
		k = new(key)
	}
	*k = key{identity: c.Identity, selector: c.Selector, tally: t, cells: k.cells, slots: k.slots}
	w.keys[c.Identity] = k
	return k
}

func (w *walk) admit(group uint64, a *books.Admission) {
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
		if n := a.Amount(k.limit.Meter); n > 0 && (!k.regional || k.region == st.Region) {
			k.cell(st).record(n, a.Snapshot, covered, nearEdge)
			k.note(a.DecidedUS, a.Snapshot, n)
			if a.Degraded {
				k.tally.degraded.add(w.quarterUS)
			}
		}
	}
}

func (w *walk) endQuarter() {
	inRange := w.quarterUS >= w.fromUS
	var buffer [8]uint64
	for _, k := range w.counted {
		inForce := k.settle(w.quarterUS, buffer[:0])
		k.judge(inForce, inRange)
		if inRange {
			k.tally.addQuarter(k, w.quarterUS)
		}
		k.cells, k.slots = k.cells[:0], k.slots[:0]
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
		w.waiting = slices.DeleteFunc(w.waiting, func(k *key) bool {
			ended := k.long.endUS() <= w.quarterUS+schemas.QuarterUS
			if ended {
				w.release(k)
			}
			return ended
		})
		w.sweepAt = max(2*len(w.waiting), 64)
	}
}

func (w *walk) release(k *key) {
	k.endLong()
	delete(w.keys, k.identity)
	w.spare = append(w.spare, k)
}

func (w *walk) endGroup() {
	w.endQuarter()
	for _, k := range w.waiting {
		w.release(k)
	}
	// Clearing a map costs as much as it ever held, so entries are deleted instead.
	for _, t := range w.subjects {
		delete(w.tallies, t.Subject)
		w.findings.add(t)
	}
	w.waiting, w.subjects, w.sweepAt = w.waiting[:0], w.subjects[:0], 0
}
