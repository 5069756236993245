// Package reconcile sets the records beside the counters that decided them and
// the limits then in force.
//
// It answers three questions. Is every record accounted for? Did the counters
// see what the records hold (drift)? Did the fleet admit more than a limit
// allowed (overshoot)? The same books give the same figures.
//
// It learns of a limit only from counter reports. Time that no report covers
// is unknown, never zero, and a counter that no report mentions is not checked.
// Its memory grows with the keys that one tenant has in use at one time, not
// with the number of tenants or records.
package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
)

// Bounds on [Options.Rows].
const (
	DefaultRows = 100
	MaxRows     = 10_000
)

// Options narrows a report. The zero value works.
type Options struct {
	// Tenant keeps one tenant's totals and limits, and leaves out the rules that
	// tenants share. The proof still covers everyone.
	Tenant string
	// Rows bounds each list of rows. 0 is [DefaultRows].
	Rows int
	// Wait is how long streams get to deliver what they have already written.
	Wait time.Duration
}

// Run reconciles r, rounded out to quarter hours. warehouse is the connection
// that books was opened on. Bad options are a [consumers.ErrBadQuery].
func Run(ctx context.Context, warehouse driver.Conn, books *consumers.Books, r consumers.Range, opts Options) (Report, error) {
	if opts.Rows < 0 || opts.Rows > MaxRows {
		return Report{}, fmt.Errorf("%w: cannot list %d rows; ask for 1 to %d", consumers.ErrBadQuery, opts.Rows, MaxRows)
	}
	if r.ToUS < r.FromUS {
		return Report{}, fmt.Errorf("%w: the range ends before it starts", consumers.ErrBadQuery)
	}
	report := Report{Range: r.Quarters(), Tenant: opts.Tenant, Money: []Money{}}
	if err := report.tieOut(ctx, books, opts.Wait); err != nil {
		return Report{}, fmt.Errorf("accounting for the records: %w", err)
	}
	if err := report.compare(ctx, warehouse, books, cmp.Or(opts.Rows, DefaultRows)); err != nil {
		return Report{}, fmt.Errorf("comparing records with counters: %w", err)
	}
	return report, nil
}

// tieOut fills in the proof, the totals and the remainder between them.
func (r *Report) tieOut(ctx context.Context, books *consumers.Books, wait time.Duration) (err error) {
	if r.Proof, err = books.Prove(ctx, r.Range, wait); err != nil {
		return err
	}
	r.Complete = r.Proof.Complete
	if r.Totals, err = totalsOf(ctx, books, r.Range, ""); err != nil {
		return err
	}
	r.Unexplained = int64(r.Proof.Records - r.Totals.Records)

	// The two counts cannot be taken at one moment, and records may be arriving.
	// But books only grow, so a proof taken between two totals must lie between
	// them. A real remainder is outside every time.
	for try := 0; try < 3 && r.Unexplained != 0; try++ {
		before := r.Totals.Records
		proof, err := books.Prove(ctx, r.Range, 0)
		if err != nil {
			return err
		}
		if r.Totals, err = totalsOf(ctx, books, r.Range, ""); err != nil {
			return err
		}
		r.Unexplained = int64(proof.Records - min(max(proof.Records, before), r.Totals.Records))
	}
	if r.Tenant != "" {
		r.Totals, err = totalsOf(ctx, books, r.Range, r.Tenant)
	}
	return err
}

func totalsOf(ctx context.Context, books *consumers.Books, r consumers.Range, tenant string) (Totals, error) {
	rows, err := books.Usage(ctx, consumers.UsageQuery{Filter: consumers.Filter{Range: r, Tenant: tenant}})
	if err != nil || len(rows) == 0 {
		return Totals{}, err
	}
	u := rows[0]
	return Totals{
		Records:  u.Allow + u.Deny + u.Shed,
		Billable: u.Billable.Requests, NotBillable: u.Allow - u.Billable.Requests, Denied: u.Deny, Shed: u.Shed,
	}, nil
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
