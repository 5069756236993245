package webhook

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// Scans are scanEvery apart, or restFactor times as long as the last one took, which bounds their share of the warehouse.
	scanEvery  = 10 * time.Second
	restFactor = 20
	// scanFor bounds a scan, and so how long a dead process keeps the turn.
	scanFor = 2 * time.Minute
	// lookBack is the age past which a record is no news, so an old log's import is silent.
	lookBack = 24 * time.Hour
	// overlap allows for the consumers' clocks, and for commits that were under way.
	overlap = time.Minute
)

// Gate returns the room that gateways find in each of a tenant's counters, which is negative where it is not known.
type Gate func(ctx context.Context, counters []rules.Counter, st *rules.Standing, now time.Time) ([]int64, error)

// Watch adds an event when a plan's ceiling is 80% used, and when it is used up, until ctx ends.
// gate is nil if no gateway can be running. The processes on a store take turns.
func (o *Outbox) Watch(ctx context.Context, used *books.Ceilings, gate Gate, config *store.Store, log *slog.Logger) {
	var last error
	repeat(ctx, log, "watching the ceilings", func() error {
		if scanned, err := o.takeTurn(ctx, used, gate, config); scanned || err != nil {
			last = err
		}
		return last
	})
}

func (o *Outbox) takeTurn(ctx context.Context, used *books.Ceilings, gate Gate, config *store.Store) (scanned bool, err error) {
	began := o.now()
	var dueUS, sinceUS int64
	if err := o.db.QueryRowContext(ctx, `SELECT scan_due_us, scanned_us FROM webhook_state`).Scan(&dueUS, &sinceUS); err != nil {
		return false, fmt.Errorf("control store: %w", err)
	}
	// A turn that is further off than any rest was set by a clock that was wrong.
	if wait := instant(dueUS).Sub(began); wait > 0 && wait <= restFactor*scanFor {
		return false, nil
	}
	claimUS := began.Add(scanFor).UnixMicro()
	if claimed, err := sqlrows.Changed(o.db.ExecContext(ctx, `UPDATE webhook_state SET scan_due_us = $2 WHERE scan_due_us = $1`, dueUS, claimUS)); claimed == 0 {
		return false, err
	}
	limited, cancel := context.WithTimeout(ctx, scanFor)
	defer cancel()
	s := scan{used: used, gate: gate, config: config, now: began, periods: map[books.Range]map[string][]ceiling{}}
	events, err := s.run(limited, min(sinceUS, began.UnixMicro())-overlap.Microseconds())
	rest := max(scanEvery, o.now().Sub(began))
	if err == nil {
		if err = o.addAll(limited, events); err == nil {
			sinceUS, rest = min(began.UnixMicro(), s.unreadSinceUS), max(rest, restFactor*o.now().Sub(began))
		}
	}
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	_, released := sqlrows.Changed(o.db.ExecContext(ctx, `UPDATE webhook_state SET scan_due_us = $2, scanned_us = $3 WHERE scan_due_us = $1`,
		claimUS, o.now().Add(rest).UnixMicro(), sinceUS))
	return true, cmp.Or(err, released, o.prune(ctx))
}

// addAll commits a little at a time, since SQLite has one writer and the escrow needs it too.
func (o *Outbox) addAll(ctx context.Context, events []event) error {
	slices.SortFunc(events, func(a, b event) int { return cmp.Compare(a.id, b.id) }) // so that two writers cannot deadlock
	for some := range slices.Chunk(events, 200) {
		if err := sqlrows.Transact(ctx, o.db, nil, func(tx *sql.Tx) error { return addEvents(ctx, tx, some) }); err != nil {
			return err
		}
	}
	return nil
}

// scan is one look at the tenants that have called since the last.
type scan struct {
	used   *books.Ceilings
	gate   Gate
	config *store.Store
	now    time.Time
	// periods has the ceilings to look at, by period and then by tenant.
	periods  map[books.Range]map[string][]ceiling
	lockouts map[lockout]uint64 // the latest snapshot of each
	// unreadSinceUS is where the next scan must start, to take in the quarter hours that were too large for this one.
	unreadSinceUS int64
}

type ceiling struct {
	*rules.Quota
	plan     string
	currency string // of a spend limit
}

// holder is who has a count of their own under a ceiling. The names that its scope lacks are empty.
type holder struct {
	Tenant      string `json:"tenant"`
	Application string `json:"application,omitempty"`
	Credential  string `json:"credential,omitempty"`
}

func (h holder) in(scope schemas.Scope) holder {
	switch scope {
	case schemas.ScopeTenant:
		return holder{Tenant: h.Tenant}
	case schemas.ScopeApplication:
		return holder{Tenant: h.Tenant, Application: h.Application}
	}
	return holder{h.Tenant, h.Application, rules.CountedAs(h.Credential)}
}

type lockout struct {
	holder
	plan, policy string
	untilUS      int64
}

func (s *scan) run(ctx context.Context, sinceUS int64) (events []event, err error) {
	recent := books.Range{FromUS: s.now.Add(-lookBack).UnixMicro(), ToUS: s.now.UnixMicro() + 1}
	calls, err := s.used.Calls(ctx, recent, sinceUS, schemas.AnonymousPrefix)
	if s.unreadSinceUS = calls.UnreadSinceUS; err != nil || len(calls.Callers) == 0 {
		return nil, err
	}
	snapshot, err := s.config.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	for _, c := range calls.Callers {
		s.note(snapshot, c)
	}
	s.lockouts = map[lockout]uint64{}
	for _, l := range calls.Lockouts {
		key := lockout{holder{l.Tenant, l.Application, l.Credential}.in(l.Scope), l.Plan, l.Policy, l.UntilUS}
		s.lockouts[key] = max(s.lockouts[key], l.Snapshot)
	}
	for period, ceilings := range s.periods {
		found, err := s.measure(ctx, snapshot, period, ceilings)
		if err != nil {
			return nil, err
		}
		events = append(events, found...)
	}
	return events, nil
}

// note adds the ceilings whose periods a tenant has called in, as they are now or were at the period's end.
func (s *scan) note(snapshot *rules.Snapshot, c books.Caller) {
	principal := rules.NamedPrincipal(c.Tenant, "", "")
	calendar := snapshot.Standing(principal, s.now.UnixMicro()).Calendar
	if calendar.Zone == nil {
		return
	}
	for _, per := range []rules.Per{rules.Hour, rules.Day, rules.Month} {
		seen := map[books.Range]bool{}
		for _, quarterUS := range c.QuartersUS {
			from, to := calendar.Bounds(per, time.UnixMicro(quarterUS))
			period := books.Range{FromUS: from.UnixMicro(), ToUS: to.UnixMicro()}
			if seen[period] {
				continue
			}
			seen[period] = true
			st := snapshot.Standing(principal, min(s.now.UnixMicro(), period.ToUS-1))
			for _, q := range st.Quotas() {
				if q.Per != per || q.IsMonthlySpend() || q.Counts == rules.Money && st.Tariff == nil {
					continue
				}
				if s.periods[period] == nil {
					s.periods[period] = map[string][]ceiling{}
				}
				found := ceiling{Quota: q, plan: st.Terms.Plan}
				if q.Counts == rules.Money {
					found.currency = st.Tariff.Currency
				}
				s.periods[period][c.Tenant] = append(s.periods[period][c.Tenant], found)
			}
		}
	}
}

// ceilingData has a meter, a ceiling and what is used or, for a spend limit, a currency, the limit and what is spent.
type ceilingData struct {
	holder
	Plan     string        `json:"plan"`
	Scope    schemas.Scope `json:"scope"`
	Policy   string        `json:"policy"`
	Meter    string        `json:"meter,omitempty"`
	Per      rules.Per     `json:"per"`
	From     time.Time     `json:"from"`
	Resets   time.Time     `json:"resets"`
	Ceiling  uint64        `json:"ceiling,omitempty"`
	Used     *uint64       `json:"used,omitempty"`
	Currency string        `json:"currency,omitempty"`
	Spend    string        `json:"spend,omitempty"`
	Spent    string        `json:"spent,omitempty"`
	Percent  int           `json:"percent"`
}

func (c ceiling) data(h holder, period books.Range, used uint64) ceilingData {
	d := ceilingData{holder: h, Plan: c.plan, Scope: c.Each(), Policy: c.Name, Per: c.Per, From: instant(period.FromUS), Resets: instant(period.ToUS)}
	if c.Counts == rules.Money {
		d.Currency, d.Spend, d.Spent = c.currency, price.FormatExact(price.OfTicks(c.Size), c.currency), price.FormatExact(price.OfTicks(used), c.currency)
	} else {
		d.Meter, d.Ceiling, d.Used = cmp.Or(c.Meter, schemas.MeterUnits), c.Size, &used
	}
	return d
}

// counter is one holder's count under a ceiling.
type counter struct {
	holder
	ceiling
}

func (s *scan) measure(ctx context.Context, snapshot *rules.Snapshot, period books.Range, ceilings map[string][]ceiling) (events []event, err error) {
	used := map[counter]uint64{}
	err = s.used.Allowed(ctx, period, slices.Collect(maps.Keys(ceilings)), func(a books.Allowed) {
		for _, c := range ceilings[a.Tenant] {
			used[counter{holder{a.Tenant, a.Application, a.Credential}.in(c.Each()), c}] += a.Totals.Taken(c.Meter)
		}
	})
	if err == nil && s.gate != nil && s.now.UnixMicro() < period.ToUS {
		err = s.lowerToGate(ctx, snapshot, used)
	}
	if err != nil {
		return nil, err
	}
	for c, n := range used {
		data := c.data(c.holder, period, n)
		reached := n >= c.Size
		// A costly route, or tokens lost with a node, can end a ceiling short of its number.
		if refusedIn, refused := s.lockouts[lockout{c.holder, c.plan, c.Name, period.ToUS}]; refused && !reached {
			if reached, err = unchangedSince(ctx, s.config, refusedIn, c.Tenant, c.plan); err != nil {
				return nil, err
			}
		}
		events = append(events, data.events(n, c.Size, reached, s.now)...)
	}
	return events, nil
}

// lowerToGate takes what gateways have not counted out of the counts that would make an event: imports, and usage from
// before the ceiling applied. It never raises one, since the gate also counts what requests in flight may give back.
func (s *scan) lowerToGate(ctx context.Context, snapshot *rules.Snapshot, used map[counter]uint64) error {
	near := map[string][]*rules.Principal{}
	for c, n := range used {
		if approaches(n, c.Size) {
			near[c.Tenant] = append(near[c.Tenant], rules.NamedPrincipal(c.Tenant, c.Application, c.Credential))
		}
	}
	type key struct {
		holder
		*rules.Quota
	}
	counted := map[key]uint64{}
	for _, callers := range near {
		st := snapshot.Standing(callers[0], s.now.UnixMicro())
		applying, _ := snapshot.Applying(callers, &st) // a count that is left out stays as the records have it
		counters := make([]rules.Counter, len(applying))
		for i, a := range applying {
			counters[i] = a.Counter
		}
		left, err := s.gate(ctx, counters, &st, s.now)
		if err != nil {
			return err
		}
		for i, a := range applying {
			if left[i] >= 0 {
				counted[key{holder{a.Tenant, a.Application, a.Credential}, a.Quota}] = a.Quota.Size - min(uint64(left[i]), a.Quota.Size)
			}
		}
	}
	for c, n := range used {
		if atGate, known := counted[key{c.holder, c.Quota}]; known {
			used[c] = min(n, atGate)
		}
	}
	return nil
}

func approaches(used, size uint64) bool { return used >= size-size/5 }

// unchangedSince keeps a refusal by an old ceiling from counting against one that was raised.
func unchangedSince(ctx context.Context, config *store.Store, snapshot uint64, tenant, plan string) (bool, error) {
	for kind, id := range map[rules.Kind]string{rules.KindTenant: tenant, rules.KindPlan: plan} {
		stored, err := config.Get(ctx, kind, id)
		if err != nil && !errors.Is(err, sqlrows.ErrNotFound) || stored.Snapshot > snapshot {
			return false, err
		}
	}
	return true, nil
}

// events returns one for each threshold that has been crossed.
func (d ceilingData) events(used, size uint64, reached bool, at time.Time) (events []event) {
	if approaches(used, size) {
		events = append(events, d.event(ceilingApproached, 80, at))
	}
	if reached {
		events = append(events, d.event(ceilingReached, 100, at))
	}
	return events
}

// event leaves the names of the plan and the limit out of the id, as the enforcer does out of a counter's.
func (d ceilingData) event(kind string, percent int, at time.Time) event {
	d.Percent = percent
	return newEvent(kind, d.Tenant, instant(at.UnixMicro()), d,
		d.Tenant, d.Application, d.Credential, string(d.Scope), d.Meter, string(d.Per), d.From.Format(time.RFC3339), cmp.Or(d.Spend, strconv.FormatUint(d.Ceiling, 10)))
}
