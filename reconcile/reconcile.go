// Package reconcile sets the records beside the counters that decided them, the
// limits then in force, and the invoices that were made from them.
//
// It answers four questions. Is every record accounted for? Are the invoices
// what the raw records are worth? Did the counters see what the records hold
// (drift)? Did the fleet admit more than a limit allowed (overshoot)? The same
// books give the same figures.
//
// It shares billing's arithmetic and the prices that a close pinned, but none of
// its queries: it checks what was priced, not how. It learns of a limit only from
// counter reports. Time that no report covers is unknown, never zero, and a counter
// that no report mentions is not checked. Its memory grows with a period's
// invoices and with the keys that one tenant has in use, not with the records.
package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers"
)

// Bounds on [Options.Rows].
const (
	DefaultRows = 100
	MaxRows     = 10_000
)

// Options narrows a report. The zero value works.
type Options struct {
	// Tenant keeps one tenant's totals, limits and invoices, and leaves out the
	// rules that tenants share. The proof still covers everyone.
	Tenant string
	// Rows bounds each list of rows. 0 is [DefaultRows].
	Rows int
	// Wait is how long streams get to deliver what they have already written.
	Wait time.Duration
}

func (o Options) rows() int { return cmp.Or(o.Rows, DefaultRows) }

// Run reconciles r, rounded out to quarter hours, and leaves money aside. warehouse
// is the connection that books was opened on. Bad options are a [consumers.ErrBadQuery].
func Run(ctx context.Context, warehouse driver.Conn, books *consumers.Books, r consumers.Range, opts Options) (Report, error) {
	report, err := run(ctx, warehouse, books, r.Quarters(), r, opts)
	if err != nil {
		return Report{}, err
	}
	report.conclude()
	return report, nil
}

// RunPeriod is [Run] for a UTC month, and also ties the period's invoices to the
// records, in each tenant's own time zone. The period need not be closed.
func RunPeriod(ctx context.Context, warehouse driver.Conn, books *consumers.Books, ledger *billing.Ledger, p billing.Period, opts Options) (Report, error) {
	state, err := ledger.PeriodState(ctx, p, opts.Tenant)
	if err != nil {
		return Report{}, fmt.Errorf("reading the ledger: %w", err)
	}
	month := consumers.Range{FromUS: p.Start().UnixMicro(), ToUS: p.Start().AddDate(0, 1, 0).UnixMicro()}
	report, err := run(ctx, warehouse, books, month, state.Range, opts)
	if err != nil {
		return Report{}, err
	}
	a := audit{
		source: source{warehouse: warehouse, Range: state.Range, tenant: opts.Tenant},
		books:  books, ledger: ledger, period: p, state: state, rows: opts.rows(),
	}
	if err := a.fill(ctx, &report); err != nil {
		return Report{}, fmt.Errorf("comparing records with invoices: %w", err)
	}
	numbering, err := ledger.Series.Numbering(ctx)
	if err != nil {
		return Report{}, fmt.Errorf("looking for restores: %w", err)
	}
	report.restoreExceptions(numbering, state.FromUS)
	report.conclude()
	return report, nil
}

// run reports on r, with a proof of proven, which holds it.
func run(ctx context.Context, warehouse driver.Conn, books *consumers.Books, r, proven consumers.Range, opts Options) (Report, error) {
	if opts.Rows < 0 || opts.Rows > MaxRows {
		return Report{}, fmt.Errorf("%w: cannot list %d rows; ask for 1 to %d", consumers.ErrBadQuery, opts.Rows, MaxRows)
	}
	if proven.ToUS < proven.FromUS {
		return Report{}, fmt.Errorf("%w: the range ends before it starts", consumers.ErrBadQuery)
	}
	report := Report{Range: r, Tenant: opts.Tenant, Money: []Money{}}
	if err := report.tieOut(ctx, books, proven.Quarters(), opts.Wait); err != nil {
		return Report{}, fmt.Errorf("accounting for the records: %w", err)
	}
	if err := report.compare(ctx, warehouse, books, opts.rows()); err != nil {
		return Report{}, fmt.Errorf("comparing records with counters: %w", err)
	}
	return report, nil
}

// tieOut fills in the proof, the totals and the remainder between them.
func (r *Report) tieOut(ctx context.Context, books *consumers.Books, proven consumers.Range, wait time.Duration) (err error) {
	if r.Proof, err = books.Prove(ctx, proven, wait); err != nil {
		return err
	}
	r.Complete = r.Proof.Complete
	if err := r.total(ctx, books, proven, ""); err != nil {
		return err
	}
	r.Unexplained = int64(r.Proof.Records - r.Totals.Records)

	// The two counts cannot be taken at one moment, and records may be arriving.
	// But books only grow, so a proof taken between two totals must lie between
	// them. A real remainder is outside every time.
	for try := 0; try < 3 && r.Unexplained != 0; try++ {
		before := r.Totals.Records
		proof, err := books.Prove(ctx, proven, 0)
		if err != nil {
			return err
		}
		if err := r.total(ctx, books, proven, ""); err != nil {
			return err
		}
		r.Unexplained = int64(proof.Records - min(max(proof.Records, before), r.Totals.Records))
	}
	if r.Tenant != "" || proven != r.Range {
		err = r.total(ctx, books, r.Range, r.Tenant)
	}
	return err
}

// total fills in Totals, Days and Tiers.
func (r *Report) total(ctx context.Context, books *consumers.Books, span consumers.Range, tenant string) error {
	rows, err := books.Usage(ctx, consumers.UsageQuery{Filter: consumers.Filter{Range: span, Tenant: tenant}, By: []string{"day", "tier"}})
	r.Totals, r.Days, r.Tiers = Totals{}, []DayTotals{}, []TierTotals{}
	for _, u := range rows {
		t := totalsOf(u)
		r.Totals.add(t)
		if n := len(r.Days); n == 0 || r.Days[n-1].Day != *u.Day {
			r.Days = append(r.Days, DayTotals{Day: *u.Day})
		}
		r.Days[len(r.Days)-1].add(t)
		i := slices.IndexFunc(r.Tiers, func(t TierTotals) bool { return t.Tier == *u.Tier })
		if i < 0 {
			i, r.Tiers = len(r.Tiers), append(r.Tiers, TierTotals{Tier: *u.Tier})
		}
		r.Tiers[i].add(t)
	}
	rank := func(t TierTotals) uint { return uint(slices.Index([]string{"free", "paid", "enterprise"}, t.Tier)) }
	slices.SortStableFunc(r.Tiers, func(a, b TierTotals) int { return cmp.Compare(rank(a), rank(b)) })
	return err
}

func totalsOf(u consumers.UsageRow) Totals {
	return Totals{
		Records:  u.Allow + u.Deny + u.Shed - u.Counted.Deny - u.Counted.Shed,
		Billable: u.Billable.Requests, NotBillable: u.Allow - u.Billable.Requests, Denied: u.Deny - u.Counted.Deny, Shed: u.Shed - u.Counted.Shed,
		CountedDenied: u.Counted.Deny, CountedShed: u.Counted.Shed,
	}
}

// compare fills in coverage, drift and overshoot.
func (r *Report) compare(ctx context.Context, warehouse driver.Conn, books *consumers.Books, rows int) error {
	src := &source{warehouse: warehouse, Range: r.Range, tenant: r.Tenant}
	if err := src.survey(ctx); err != nil {
		return err
	}
	streams, err := src.streams(ctx, books)
	if err != nil {
		return err
	}
	if r.Coverage, err = src.coverage(ctx, streams); err != nil {
		return err
	}
	frozen, err := books.FrozenDays(ctx, r.Range)
	if err != nil {
		return err
	}
	r.Coverage.Frozen = append([]time.Time{}, frozen...)

	w := newWalk(r.FromUS, streams, frozen, rows)
	for turn, turns := uint64(0), 1+src.counts/countsPerSort; src.hasOwn && turn < turns; turn++ {
		if err := src.read(ctx, w, false, turn, turns); err != nil {
			return err
		}
	}
	if src.hasShared {
		if err := src.read(ctx, w, true, 0, 1); err != nil {
			return err
		}
	}
	w.findings.fill(r)
	return nil
}
