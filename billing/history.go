package billing

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// version is an object from the moment that it was stored. A deletion has no value.
type version[T any] struct {
	storedUS int64
	snapshot uint64
	value    *T
}

// timeline is an object's versions, oldest first.
type timeline[T any] []version[T]

// latest returns the last version that was not a deletion, or nil.
func (t timeline[T]) latest() *T {
	for _, v := range slices.Backward(t) {
		if v.value != nil {
			return v.value
		}
	}
	return nil
}

// before returns the versions that were stored before a moment.
func (t timeline[T]) before(timeUS int64) timeline[T] {
	n, _ := slices.BinarySearchFunc(t, timeUS, func(v version[T], us int64) int { return cmp.Compare(v.storedUS, us) })
	return t[:n]
}

// deletedBefore reports whether the last version is a deletion, made before a moment.
func (t timeline[T]) deletedBefore(timeUS int64) bool {
	return len(t) > 0 && t[len(t)-1].value == nil && t[len(t)-1].storedUS < timeUS
}

// through returns the versions up to the one that a day ended with. Days of the month in which
// the object was first stored have that of its first day, and earlier months the latest.
func (t timeline[T]) through(c *calendar, day int) timeline[T] {
	for _, endUS := range c.startsUS[day+1:] {
		if stored := t.before(endUS); stored.latest() != nil {
			return stored
		}
	}
	return t
}

// on returns the version that a day ended with. See [timeline.through].
func (t timeline[T]) on(c *calendar, day int) *T { return t.through(c, day).latest() }

// configHistory is every version of the configuration that bears on an invoice.
//
// A date in the latest version is an instruction, and holds even for days that
// had passed when it was stored. An edit with no date holds from the day on
// which it was made, so that June's change cannot reprice May.
type configHistory struct {
	snapshot uint64
	// sinceUS is when anything was first configured. Earlier months are backfill.
	sinceUS  int64
	plans    map[string]timeline[rules.Plan]
	tenants  map[string]timeline[rules.Tenant]
	settings timeline[rules.Settings]
	// anonymous and named are the plans that the settings have given to unlisted tenants.
	anonymous, named timeline[string]
	// prepaidTenants have been on a plan that has been prepaid.
	prepaidTenants []string

	// hasBillingDay has the tenants that have had one. pastCloses has the closes of those that have changed it.
	hasBillingDay map[string]bool
	pastCloses    map[string][]pastClose

	locations map[string]*time.Location
	calendars map[calendarKey]*calendar
	// sharedParts lets the tenants that have the same terms, as most do, share one computation and one copy.
	sharedParts map[termsKey][]Part
	stored      []store.Stored // what it was made from, by snapshot
}

func (l *Ledger) configHistory(ctx context.Context) (*configHistory, error) {
	if l.supposed.config != nil {
		return l.supposed.config, nil
	}
	past, err := l.rules.Past(ctx, billedKinds...)
	if err != nil {
		return nil, err
	}
	h, err := newHistory(past)
	if err != nil {
		return nil, err
	}
	return l.withPastCloses(ctx, h)
}

// ownConfig is quicker than [Ledger.configHistory]: a copy of the history that balances keep, with caches that need no lock.
func (l *Ledger) ownConfig(ctx context.Context) (*configHistory, error) {
	config, err := l.Balances.configNow(ctx)
	if err != nil {
		return nil, err
	}
	return config.with(nil)
}

var billedKinds = []rules.Kind{rules.KindPlan, rules.KindTenant, rules.KindSettings}

// caughtUp returns the history with the versions that were stored after a snapshot, which h has all those up to.
// It returns h itself if none of them bears on an invoice, as after a top-up.
func (l *Ledger) caughtUp(ctx context.Context, h *configHistory, snapshot uint64) (*configHistory, error) {
	later, err := l.rules.PastSince(ctx, max(snapshot, h.snapshot), billedKinds...)
	if err != nil || !slices.ContainsFunc(later, func(o store.Stored) bool { return !h.onlyOwnFields(o) }) {
		return h, err
	}
	if h, err = h.with(later); err != nil {
		return nil, err
	}
	return l.withPastCloses(ctx, h)
}

// onlyOwnFields reports whether a version changes a tenant's OwnCap or Funds and nothing else. Neither bears on an invoice.
func (h *configHistory) onlyOwnFields(o store.Stored) bool {
	versions := h.tenants[o.ID]
	if o.Kind != rules.KindTenant || o.Body == nil || len(versions) == 0 || versions[len(versions)-1].value == nil {
		return false
	}
	was := *versions.latest()
	is, err := rules.Decode[rules.Tenant](o.Object)
	changed := is.OwnCap != was.OwnCap || !maps.Equal(is.Funds, was.Funds)
	is.OwnCap, is.Funds = was.OwnCap, was.Funds
	return err == nil && changed && reflect.DeepEqual(is, was)
}

// asOf returns the history as it was at a snapshot.
func (h *configHistory) asOf(snapshot uint64) (*configHistory, error) {
	n, _ := slices.BinarySearchFunc(h.stored, snapshot+1, func(o store.Stored, s uint64) int { return cmp.Compare(o.Snapshot, s) })
	return newHistory(h.stored[:n])
}

func newHistory(past []store.Stored) (*configHistory, error) {
	empty := configHistory{sinceUS: math.MaxInt64, plans: map[string]timeline[rules.Plan]{}, tenants: map[string]timeline[rules.Tenant]{}}
	return empty.with(past)
}

// with returns a copy that has later versions too.
func (h *configHistory) with(later []store.Stored) (_ *configHistory, err error) {
	h = &configHistory{
		snapshot: h.snapshot, sinceUS: h.sinceUS, plans: maps.Clone(h.plans), tenants: maps.Clone(h.tenants), settings: h.settings,
		pastCloses: h.pastCloses, locations: map[string]*time.Location{},
		calendars: map[calendarKey]*calendar{}, sharedParts: map[termsKey][]Part{}, stored: slices.Concat(h.stored, later),
	}
	for _, o := range later {
		if h.snapshot = o.Snapshot; h.onlyOwnFields(o) {
			continue
		}
		if !o.BuiltIn() {
			h.sinceUS = min(h.sinceUS, o.Time.UnixMicro())
		}
		switch o.Kind {
		case rules.KindPlan:
			h.plans[o.ID], err = extend(h.plans[o.ID], o)
		case rules.KindTenant:
			h.tenants[o.ID], err = extend(h.tenants[o.ID], o)
		default:
			h.settings, err = extend(h.settings, o)
		}
		if err != nil {
			return nil, fmt.Errorf("reading version %d of %s %.80q: %w", o.Version, o.Kind, o.ID, err)
		}
	}
	for _, v := range h.settings {
		if s := v.value; s != nil && s.Anonymous != nil {
			h.anonymous = append(h.anonymous, version[string]{v.storedUS, v.snapshot, &s.Anonymous.Plan})
		}
		if namesTenants(v.value) {
			h.named = append(h.named, version[string]{v.storedUS, v.snapshot, &v.value.Identity.DefaultPlan})
		}
	}
	h.findPrepaidTenants()
	h.findBillingDays()
	return h, nil
}

func namesTenants(s *rules.Settings) bool {
	return s != nil && s.Identity != nil && s.Identity.DefaultPlan != ""
}

func extend[T any](t timeline[T], o store.Stored) (timeline[T], error) {
	v := version[T]{storedUS: o.Time.UnixMicro(), snapshot: o.Snapshot}
	if o.Body != nil {
		if err := json.Unmarshal(o.Body, &v.value); err != nil {
			return nil, err
		}
	}
	switch {
	case len(t) == 1 && t[0].storedUS == 0:
		t = nil // a built-in default, which nobody chose for the months before
	case len(t) > 0:
		v.storedUS = max(v.storedUS, t[len(t)-1].storedUS) // writers' clocks may differ
	}
	return append(slices.Clip(t), v), nil // an earlier history may share t
}
