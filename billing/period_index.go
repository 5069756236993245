package billing

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// PeriodIndex lists the months in which anything can be due. It prices nobody, and does not need the warehouse.
type PeriodIndex struct {
	// Months has the newest first.
	Months []IndexedMonth
	// Tenants counts those that the configuration has ever listed, and Snapshot is its version.
	Tenants  int
	Snapshot uint64
	// Restored says that nothing can be issued until the last numbers are confirmed.
	Restored bool

	config   *configHistory
	versions map[Period]PeriodVersion
	restores int64
}

// IndexedMonth is a month of a [PeriodIndex].
type IndexedMonth struct {
	Period Period
	// Billed says that it is this month, or has a configuration, records or a close. Any
	// other month has something due only by a tenant's start date, or as a correction.
	Billed bool
}

// PeriodVersion changes whenever a period gains a close, a correction, a credit note or a void, and after a restore.
type PeriodVersion struct{ pins, credits, voids, restores int64 }

// HasClose reports whether the period has been closed for anyone.
func (v PeriodVersion) HasClose() bool { return v.pins > 0 }

// Name returns a tenant's latest name, or "".
func (x *PeriodIndex) Name(tenant string) string {
	if t := x.config.tenants[tenant].latest(); t != nil {
		return t.Name
	}
	return ""
}

// Version returns that of any period.
func (x *PeriodIndex) Version(p Period) PeriodVersion {
	v := x.versions[p]
	v.restores = x.restores
	return v
}

// IsCurrent reports whether every period still has the version that an index gives.
func (l *Ledger) IsCurrent(ctx context.Context, x *PeriodIndex) (bool, error) {
	now := PeriodIndex{versions: map[Period]PeriodVersion{}}
	if err := now.readVersions(ctx, l.db); err != nil {
		return false, fmt.Errorf("control store: %w", err)
	}
	return now.restores == x.restores && maps.Equal(now.versions, x.versions), nil
}

// PeriodIndex reads the index as it is now.
func (l *Ledger) PeriodIndex(ctx context.Context) (*PeriodIndex, error) {
	config, err := l.Balances.configNow(ctx)
	if err != nil {
		return nil, err
	}
	x := &PeriodIndex{Tenants: len(config.tenants), Snapshot: config.snapshot, config: config, versions: map[Period]PeriodVersion{}}
	if err := x.readVersions(ctx, l.db); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	h, err := l.booksRange(ctx, config)
	if err != nil {
		return nil, err
	}
	closed := map[Period]bool{}
	for p := range x.versions {
		closed[p.Month()] = true
	}
	spans, current, first := config.datedSpans(), periodAt(h.nowUS), h.first().plus(-1)
	for start := range spans {
		first = min(first, start)
	}
	var servedThrough Period
	for month := max(first, periodAt(0)); month.widest().FromUS <= h.nowUS; month = month.plus(1) {
		servedThrough = max(servedThrough, spans[month])
		billed := month == current || closed[month] || month < current && h.bills(month)
		if billed || month > current || month <= servedThrough || closed[month.plus(-1)] || h.mayBeDue(month, len(config.hasBillingDay) > 0) {
			x.Months = append(x.Months, IndexedMonth{month, billed})
		}
	}
	slices.Reverse(x.Months)
	return x, nil
}

func (x *PeriodIndex) readVersions(ctx context.Context, db *sql.DB) error {
	// CROSS JOIN has SQLite start from the small table.
	return sqlrows.Each(ctx, db, `
		SELECT period, count(*), 0, 0 FROM billing_pins GROUP BY period
		UNION ALL SELECT i.period, 0, count(*), 0 FROM billing_credits c CROSS JOIN billing_invoices i WHERE i.seq = c.invoice GROUP BY i.period
		UNION ALL SELECT i.period, 0, 0, count(*) FROM billing_voids v CROSS JOIN billing_invoices i WHERE i.seq = v.invoice GROUP BY i.period
		UNION ALL SELECT '', count(*), count(CASE WHEN confirmed_us = 0 THEN 1 END), 0 FROM billing_restores`, nil, func(rows *sql.Rows) error {
		var p Period
		var counts [3]int64
		if err := rows.Scan(&p, &counts[0], &counts[1], &counts[2]); err != nil {
			return err
		}
		if was := x.versions[p]; p != "" {
			x.versions[p] = PeriodVersion{pins: was.pins + counts[0], credits: was.credits + counts[1], voids: was.voids + counts[2]}
		} else {
			x.restores, x.Restored = counts[0], counts[1] > 0
		}
		return nil
	})
}

// datedSpans returns, for each month in which some tenant `starts`, the last month in which such a tenant is served.
func (h *configHistory) datedSpans() map[Period]Period {
	type span struct{ starts, ends civil.Date }
	dated := map[span]bool{}
	for _, versions := range h.tenants {
		if t := versions.latest(); t != nil && !t.Starts.IsZero() {
			dated[span{t.Starts, t.Ends}] = true
		}
	}
	spans := map[Period]Period{}
	for s := range dated {
		first, last := max(Period(s.starts.String()).Month(), periodAt(0)), periodAt(schemas.MaxTimeUS)
		if !s.ends.IsZero() {
			last = Period(s.ends.String()).Month()
		}
		spans[first] = max(spans[first], last)
	}
	return spans
}
