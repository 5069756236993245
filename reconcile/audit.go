package reconcile

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
)

// audit ties one period's invoices to the records.
type audit struct {
	books.Range
	tenant    string
	warehouse *books.Warehouse
	keeper    *proof.Keeper
	ledger    *billing.Ledger
	period    billing.Period
	state     *billing.PeriodState
	rows      int
}

// fill adds Billing, Money, the worth of each excess, and the faults that it finds.
func (a *audit) fill(ctx context.Context, r *Report) error {
	present := proof.PinOf(r.Proof)
	m, err := a.moments(ctx, present)
	if err != nil {
		return err
	}
	before := r.Proof.Records
	if a.tenant != "" {
		if before, err = a.count(ctx); err != nil {
			return err
		}
	}
	s, err := a.sum(ctx, m, r)
	if err != nil {
		return err
	}
	// Records may be arriving, so those that were read must lie between a count before and a count after.
	s.Control.Records = before
	if s.raw > before {
		after, err := a.count(ctx)
		if err != nil {
			return err
		}
		s.Control.Records = min(s.raw, after)
	}
	if s.finish(r); a.tenant == "" {
		r.priceLost(s.money)
	}
	return nil
}

// count counts the records without the audit's own query.
func (a *audit) count(ctx context.Context) (uint64, error) {
	if a.tenant == "" {
		proven, err := a.keeper.Prover.Prove(ctx, a.Range, 0)
		return proven.Records, err
	}
	rows, err := a.warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: books.Filter{Range: a.Range, Tenant: a.tenant}})
	if err != nil || len(rows) == 0 {
		return 0, err
	}
	return totalsOf(rows[0]).Records, nil
}

// sum reads every tenant, and reads again if retention dropped a day meanwhile.
func (a *audit) sum(ctx context.Context, m *moments, r *Report) (*statement, error) {
	frozen, err := a.keeper.Catalog.FrozenDays(ctx, a.Range)
	for err == nil {
		s := newStatement(a, m, r.Overshoot.Rows)
		if err := a.readDetails(ctx, s, r.Proof.Waivers); err != nil {
			return nil, err
		}
		if err := a.addTenants(ctx, s, r.Proof.Waivers, frozen); err != nil {
			return nil, err
		}
		was := len(frozen)
		if frozen, err = a.keeper.Catalog.FrozenDays(ctx, a.Range); err == nil && len(frozen) == was {
			return s, nil
		}
	}
	return nil, err
}

// readDetails reads the raw records for the charges that need more than sums, both as they are now and as they were billed.
func (a *audit) readDetails(ctx context.Context, s *statement, waivers []proof.Waiver) (err error) {
	asOf := func(pinnedAt time.Time) billing.DetailReader {
		return func(ctx context.Context, q books.DetailQuery, each func(*books.Detail)) error {
			return a.warehouse.Audit.Details(ctx, q, waivedStreams(waivers), pinnedAt, each)
		}
	}
	if s.details, err = a.state.Details(ctx, a.tenant, nil, asOf(time.Time{})); err != nil || len(s.details)+len(s.moments.Rulings.Exclusions) == 0 {
		return err
	}
	s.billedDetails = map[string]*billing.Details{}
	for id := range s.moments.byPin {
		pin, err := a.ledger.Pin(ctx, id)
		if err != nil {
			return err
		}
		billed, err := a.state.Details(ctx, a.tenant, &pin, asOf(pin.Time))
		if err != nil {
			return err
		}
		maps.Copy(s.billedDetails, billed)
	}
	return nil
}

func waivedStreams(waivers []proof.Waiver) (streams []string) {
	for _, w := range waivers {
		streams = append(streams, w.Stream)
	}
	return streams
}

// tenantsAtOnce is how many tenants' invoices are in memory at a time.
const tenantsAtOnce = 200

// addTenants adds the tenants that have records, and then those that only the ledger knows.
func (a *audit) addTenants(ctx context.Context, s *statement, waivers []proof.Waiver, frozen []time.Time) error {
	waiting := map[string][]books.Reading{}
	add := func(tenants []string) error {
		documents, err := a.state.Documents(ctx, tenants)
		for i := 0; i < len(tenants) && err == nil; i++ {
			err = s.addTenant(tenants[i], waiting[tenants[i]], documents[tenants[i]])
		}
		clear(waiting)
		return err
	}
	err := a.read(ctx, s.moments, waivers, frozen, func(tenant string, readings []books.Reading) error {
		if waiting[tenant] = slices.Clone(readings); len(waiting) < tenantsAtOnce {
			return nil
		}
		return add(slices.Sorted(maps.Keys(waiting)))
	})
	if err == nil {
		err = add(slices.Sorted(maps.Keys(waiting)))
	}
	for tenants := range slices.Chunk(slices.Sorted(maps.Keys(s.unread)), tenantsAtOnce) {
		if err == nil {
			err = add(tenants)
		}
	}
	return err
}

// moments numbers the times at which a period's usage was pinned, from 1, with the present as
// the last. Each record or rollup is then in the books for one run of moments, so one
// query can say what the books held at the close, at each correction and now.
type moments struct {
	// ReadingsQuery has only what describes the moments. The audit fills in the rest.
	books.ReadingsQuery
	byPin map[int64]uint32
	// inForce has, for each moment, the Seq of each exclusion that held then. Moments that have the same share them.
	inForce map[uint32]map[int64]bool
}

// excludedAt returns a test of whether a reading was excluded at any of some moments.
func (m *moments) excludedAt(moments ...uint32) func(*books.Reading) bool {
	return func(r *books.Reading) bool {
		return slices.ContainsFunc(r.ExcludedBy, func(seq int64) bool {
			return slices.ContainsFunc(moments, func(moment uint32) bool { return m.inForce[moment][seq] })
		})
	}
}

// addRollups says that the next moment has these generations.
func (m *moments) addRollups(usage *books.Pin) {
	for _, g := range usage.Generations {
		key := books.GenerationID{QuarterUS: g.QuarterUS, Number: g.Number}
		span, known := m.Generations[key]
		if !known {
			span[0] = m.Now()
		}
		m.Generations[key] = [2]uint32{span[0], m.Now()}
	}
}

// moments reads the pins that the accounts name, one at a time, since each may be large.
func (a *audit) moments(ctx context.Context, present *books.Pin) (*moments, error) {
	m := &moments{byPin: map[int64]uint32{}, inForce: map[uint32]map[int64]bool{}}
	m.Rulings = a.state.Rulings()
	byEntry := map[int64]map[int64]bool{}
	addExclusions := func(last int64) {
		if byEntry[last] == nil {
			byEntry[last] = map[int64]bool{}
			for _, e := range a.state.Exclusions.AsOf(last) {
				byEntry[last][e.Seq] = true
			}
		}
		m.inForce[m.Now()] = byEntry[last]
	}
	m.Generations, m.Reach = map[books.GenerationID][2]uint32{}, map[string][]books.Reach{}
	for _, account := range slices.Concat(a.state.Accounts, a.state.Unlisted) {
		m.byPin[account.Pin], m.byPin[account.BilledPin] = 0, 0
	}
	delete(m.byPin, 0)
	for _, id := range slices.Sorted(maps.Keys(m.byPin)) {
		pin, err := a.ledger.Pin(ctx, id)
		if err != nil {
			return nil, err
		}
		m.byPin[id] = m.Now()
		m.addRollups(pin.Usage)
		addExclusions(pin.Exclusions)
		for stream, seq := range pin.Usage.Streams {
			if before := m.Reach[stream]; len(before) == 0 || before[len(before)-1].Seq < seq {
				m.Reach[stream] = append(before, books.Reach{Seq: seq, Moment: m.Now()})
			}
		}
		m.PinnedMS = append(m.PinnedMS, pin.Time.UnixMilli())
	}
	m.addRollups(present)
	addExclusions(a.state.Exclusions.Last())
	return m, nil
}

func isRaw(r *books.Reading) bool    { return r.Raw }
func isRolled(r *books.Reading) bool { return r.Rolled }

// read gives each tenant's readings to each. The slice is valid only during the call.
func (a *audit) read(ctx context.Context, m *moments, waivers []proof.Waiver, frozen []time.Time, each func(string, []books.Reading) error) error {
	q := m.ReadingsQuery
	q.Range, q.Tenant, q.Frozen, q.Cuts = a.Range, a.tenant, frozen, map[string][]int64{}
	for _, account := range a.state.Unlisted {
		q.OtherCuts = append(q.OtherCuts, account.Cuts()...)
	}
	for _, account := range a.state.Accounts {
		q.Cuts[account.Tenant] = account.Cuts()
	}
	q.Waived = waivedStreams(waivers)
	var readings []books.Reading
	err := a.warehouse.Audit.Readings(ctx, &q, func(r books.Reading) (err error) {
		if len(readings) > 0 && readings[0].Tenant != r.Tenant {
			err = each(readings[0].Tenant, readings)
			readings = readings[:0]
		}
		readings = append(readings, r)
		return err
	})
	if err != nil || len(readings) == 0 {
		return err
	}
	return each(readings[0].Tenant, readings)
}

func readingTotals(r *books.Reading) Totals {
	return Totals{Records: r.Records, Billable: r.Requests + r.Events, NotBillable: r.NotBillable, Denied: r.Denied, Shed: r.Shed, Awaited: r.Awaited, Copies: r.Copies, Events: r.Events}
}

// view is a tenant's usage at one moment, with one reading for each stretch and route or type of event.
type view []books.Reading

// viewOf sums the readings that keep picks, of those held at a moment. They are in the order of stretch and route.
// Those that are excluded count among Records, and not as billable.
func viewOf(readings []books.Reading, moment uint32, keep, excluded func(*books.Reading) bool) (v view) {
	for _, r := range readings {
		if moment < r.First || r.Last < moment || !keep(&r) {
			continue
		}
		if n := len(v); n == 0 || v[n-1].FromUS != r.FromUS || v[n-1].API != r.API || v[n-1].Event != r.Event {
			v = append(v, books.Reading{Metered: books.Metered{Tenant: r.Tenant, FromUS: r.FromUS, API: r.API, Event: r.Event}})
		}
		sum := &v[len(v)-1]
		sum.Records, sum.Denied, sum.Shed, sum.NotBillable = sum.Records+r.Records, sum.Denied+r.Denied, sum.Shed+r.Shed, sum.NotBillable+r.NotBillable
		sum.Known, sum.Awaited, sum.Copies = sum.Known || r.Known, sum.Awaited+r.Awaited, sum.Copies+r.Copies
		if !excluded(&r) {
			sum.Add(&r.Billable)
		}
	}
	return v
}

func (v view) equal(other view) bool {
	return slices.EqualFunc(v, other, func(a, b books.Reading) bool {
		return a.FromUS == b.FromUS && a.API == b.API && a.Event == b.Event && readingTotals(&a) == readingTotals(&b) && a.Known == b.Known &&
			a.Units == b.Units && a.Bytes == b.Bytes && maps.Equal(a.Meters, b.Meters) && maps.Equal(a.Gate, b.Gate) && maps.Equal(a.Unread, b.Unread)
	})
}

func (v view) totals() (sum Totals) {
	for i := range v {
		sum.add(readingTotals(&v[i]))
	}
	return sum
}

// usage is the view as an account prices it.
func (v view) usage(details *billing.Details) billing.Usage {
	usage := billing.Usage{Details: details}
	for i := range v {
		if v[i].Known {
			usage.Sums = append(usage.Sums, v[i].Metered)
		}
	}
	return usage
}
