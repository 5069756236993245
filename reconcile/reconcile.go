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
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
)

// DefaultRows is the length of each list, unless [Options.Rows] gives another.
const DefaultRows = 100

// MaxRows bounds [Options.Rows]. A spreadsheet holds little more.
const MaxRows = 1_000_000

// Options narrows a report. The zero value works.
type Options struct {
	// Tenant keeps one tenant's totals, limits and invoices, and leaves out the
	// rules that tenants share. The proof still covers everyone.
	Tenant string
	// Rows bounds each list of rows. 0 means 100.
	Rows int
	// Wait is how long streams get to deliver what they have already written.
	Wait time.Duration
}

func (o Options) rows() int { return cmp.Or(o.Rows, DefaultRows) }

// Run reconciles r, rounded out to quarter hours, and leaves money aside.
// Bad options are a [books.ErrBadQuery].
func Run(ctx context.Context, warehouse *books.Warehouse, keeper *proof.Keeper, r books.Range, opts Options) (Report, error) {
	report, err := run(ctx, warehouse, keeper, r.Quarters(), r, opts)
	if err != nil {
		return Report{}, err
	}
	report.conclude()
	return report, nil
}

// RunPeriod is [Run] for [billing.PeriodState.Subject], and also ties the period's invoices
// to the records, within each tenant's own bounds. The period need not be closed.
func RunPeriod(ctx context.Context, warehouse *books.Warehouse, keeper *proof.Keeper, ledger *billing.Ledger, p billing.Period, opts Options) (Report, error) {
	for {
		if report, err := runPeriod(ctx, warehouse, keeper, ledger, p, opts); !errors.Is(err, billing.ErrCorrectedMeanwhile) {
			return report, err
		}
	}
}

func runPeriod(ctx context.Context, warehouse *books.Warehouse, keeper *proof.Keeper, ledger *billing.Ledger, p billing.Period, opts Options) (Report, error) {
	state, err := ledger.PeriodState(ctx, p, opts.Tenant)
	if err != nil {
		return Report{}, fmt.Errorf("reading the ledger: %w", err)
	}
	report, err := run(ctx, warehouse, keeper, state.Subject, state.Range, opts)
	if err != nil {
		return Report{}, err
	}
	a := audit{
		Range: state.Range, tenant: opts.Tenant, warehouse: warehouse, keeper: keeper,
		ledger: ledger, period: p, state: state, rows: opts.rows(),
	}
	if err := a.fill(ctx, &report); err != nil {
		return Report{}, fmt.Errorf("comparing records with invoices: %w", err)
	}
	if err := a.rollBalances(ctx, &report); err != nil {
		return Report{}, fmt.Errorf("rolling balances forward: %w", err)
	}
	if err := report.listUnpushed(ctx, ledger.Pushes, p, opts.rows()); err != nil {
		return Report{}, fmt.Errorf("looking for what is not pushed to Stripe: %w", err)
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
func run(ctx context.Context, warehouse *books.Warehouse, keeper *proof.Keeper, r, proven books.Range, opts Options) (Report, error) {
	if opts.Rows < 0 || opts.Rows > MaxRows {
		return Report{}, fmt.Errorf("%w: cannot list %d rows; ask for 1 to %d", books.ErrBadQuery, opts.Rows, MaxRows)
	}
	if proven.ToUS < proven.FromUS {
		return Report{}, fmt.Errorf("%w: the range ends before it starts", books.ErrBadQuery)
	}
	report := Report{Range: r, Tenant: opts.Tenant, Money: []Money{}}
	if err := report.tieOut(ctx, warehouse.Usage, keeper.Prover, proven.Quarters(), opts.Wait); err != nil {
		return Report{}, fmt.Errorf("accounting for the records: %w", err)
	}
	if report.listLost(); report.Totals.Awaited > 0 {
		var err error
		if report.MissingOutcomes, err = warehouse.Audit.MissingOutcomes(ctx, r, opts.Tenant); err != nil {
			return Report{}, fmt.Errorf("looking for missing outcomes: %w", err)
		}
	}
	if err := report.compare(ctx, warehouse.Audit, keeper, opts.rows()); err != nil {
		return Report{}, fmt.Errorf("comparing records with counters: %w", err)
	}
	return report, nil
}

// tieOut fills in the proof, the totals and the remainder between them.
func (r *Report) tieOut(ctx context.Context, usage *books.Usage, prover *proof.Prover, proven books.Range, wait time.Duration) (err error) {
	if r.Proof, err = prover.Prove(ctx, proven, wait); err != nil {
		return err
	}
	r.Complete = r.Proof.Complete
	if err := r.total(ctx, usage, proven, ""); err != nil {
		return err
	}
	r.Unexplained = int64(r.Proof.Records - r.Totals.Records)

	// The two counts cannot be taken at one moment, and records may be arriving.
	// But books only grow, so a proof taken between two totals must lie between
	// them. A real remainder is outside every time.
	for try := 0; try < 3 && r.Unexplained != 0; try++ {
		before := r.Totals.Records
		again, err := prover.Prove(ctx, proven, 0)
		if err != nil {
			return err
		}
		if err := r.total(ctx, usage, proven, ""); err != nil {
			return err
		}
		r.Unexplained = int64(again.Records - min(max(again.Records, before), r.Totals.Records))
	}
	if r.Tenant != "" || proven != r.Range {
		err = r.total(ctx, usage, r.Range, r.Tenant)
	}
	return err
}

// total fills in Totals, Days and Tiers.
func (r *Report) total(ctx context.Context, usage *books.Usage, span books.Range, tenant string) error {
	rows, err := usage.Totals(ctx, books.UsageQuery{Filter: books.Filter{Range: span, Tenant: tenant}, By: []string{"day", "tier"}})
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

func totalsOf(u books.UsageRow) Totals {
	return Totals{
		Records:  u.Allow + u.Deny + u.Shed - u.Counted.Deny - u.Counted.Shed + u.Outcomes + u.Billable.Events + u.Copies,
		Billable: u.Billable.Requests + u.Billable.Events, NotBillable: u.Allow - u.Awaited + u.Outcomes - u.Billable.Requests,
		Denied: u.Deny - u.Counted.Deny, Shed: u.Shed - u.Counted.Shed,
		Awaited: u.Awaited, Copies: u.Copies, Events: u.Billable.Events, DifferingCopies: u.DifferingCopies,
		CountedDenied: u.Counted.Deny, CountedShed: u.Counted.Shed,
	}
}

// countsPerSort bounds a sort, whose memory grows with the runs that it has
// spilled. Beyond it, tenants are read in several turns. Only tests change it.
var countsPerSort uint64 = 7_000_000

// compare fills in coverage, drift and overshoot.
func (r *Report) compare(ctx context.Context, queries *books.Audit, keeper *proof.Keeper, rows int) error {
	counters, err := queries.Counters(ctx, r.Range, r.Tenant)
	if err != nil {
		return err
	}
	streams, err := loadStreams(ctx, keeper.Streams, counters)
	if err != nil {
		return err
	}
	if r.Coverage, err = coverage(ctx, counters, streams); err != nil {
		return err
	}
	frozen, err := keeper.Catalog.FrozenDays(ctx, r.Range)
	if err != nil {
		return err
	}
	r.Coverage.Frozen = append([]time.Time{}, frozen...)

	var scans []books.Scan
	for turn, turns := uint64(0), 1+counters.Rows/countsPerSort; counters.HasOwn && turn < turns; turn++ {
		scans = append(scans, books.Scan{Turn: turn, Turns: turns})
	}
	if counters.HasShared {
		scans = append(scans, books.Scan{Shared: true})
	}
	w := newComparison(r.FromUS, streams, frozen, rows)
	for _, scan := range scans {
		scan.Count, scan.Admission = w.count, w.admit
		if err := counters.Scan(ctx, scan); err != nil {
			return err
		}
		w.endGroup()
	}
	w.findings.fill(r)
	return nil
}
