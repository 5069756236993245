package proof

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// Catalog is the control store's index of the warehouse: which quarter hours have records,
// which generation of each one's rollup is current, and which days are frozen.
type Catalog struct {
	control *sql.DB
	turn    *semaphore.Weighted // spares this process's own callers from polling for a turn
}

// NewCatalog returns what [books.New] needs. Its tables exist once [Open] has run.
func NewCatalog(control *sql.DB) *Catalog { return &Catalog{control, semaphore.NewWeighted(1)} }

// Quarters implements [books.Catalog].
func (c *Catalog) Quarters(ctx context.Context, r books.Range) ([]books.Quarter, error) {
	return quartersIn(ctx, c.control, r)
}

// ChangedSince lists, in order, the quarter hours that have had records since a time. Only their starts and counts of changes are set.
func (c *Catalog) ChangedSince(ctx context.Context, sinceUS int64) ([]books.Quarter, error) {
	return sqlrows.Collect(ctx, c.control, func(q *books.Quarter) []any { return []any{&q.StartUS, &q.Changes} }, `
		SELECT quarter_us, CAST(sum(changes) AS BIGINT) FROM (
			SELECT quarter_us, changes FROM quarters WHERE changed_us >= $1 OR quarter_us IN (SELECT quarter_us FROM quarter_changes)
			UNION ALL SELECT quarter_us, 1 FROM quarter_changes) AS changed
		GROUP BY quarter_us ORDER BY quarter_us`, sinceUS)
}

// FrozenDays implements [books.Catalog].
func (c *Catalog) FrozenDays(ctx context.Context, r books.Range) (frozen []time.Time, err error) {
	startsUS, err := sqlrows.Collect(ctx, c.control, func(us *int64) []any { return []any{us} },
		`SELECT day_us FROM days WHERE day_us >= $1 AND day_us < $2 AND frozen_proof != '' ORDER BY day_us`, books.DayOf(r.FromUS), r.ToUS)
	for _, startUS := range startsUS {
		frozen = append(frozen, time.UnixMicro(startUS).UTC())
	}
	return frozen, err
}

// CountedRefusals implements [books.Catalog].
func (c *Catalog) CountedRefusals(ctx context.Context, within books.Range, tenant string) ([]books.CountedRefusal, error) {
	rows, err := sqlrows.Collect(ctx, c.control, func(r *books.CountedRefusal) []any {
		return []any{&r.Tenant, &r.Application, &r.Credential, &r.Plan, &r.Tier, &r.Service, &r.API, &r.Verdict, &r.Scope, &r.Policy,
			&r.Status, &r.Region, &r.Requests, &r.FirstUS, &r.LastUS}
	}, `SELECT tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, region, requests, first_us, last_us
		FROM counted_refusals JOIN streams ON streams.id = stream
		WHERE quarter_us >= $1 AND quarter_us < $3 AND first_us >= $2 AND first_us < $3 AND (tenant = $4 OR $4 = '')`,
		within.Quarters().FromUS, within.FromUS, within.ToUS, sqlrows.Text(tenant))
	if err != nil {
		return nil, fmt.Errorf("reading counted refusals: %w", err)
	}
	return rows, nil
}

// Activity reads the counts for all time.
func (c *Catalog) Activity(ctx context.Context) (books.Activity, error) {
	quarters, err := quartersIn(ctx, c.control, books.AllTime())
	return books.ActivityOf(quarters), err
}

const quarterColumns = `quarter_us, changes, changed_us, rolled_changes, generation`

func quarterFields(q *books.Quarter) []any {
	return []any{&q.StartUS, &q.Changes, &q.ChangedUS, &q.RolledChanges, &q.Generation}
}

// quartersIn counts in the changes that have not been compacted yet.
func quartersIn(ctx context.Context, db sqlrows.Querier, r books.Range) ([]books.Quarter, error) {
	// One statement reads both tables at one moment. They are merged here, since SQLite would sort a month's rows twice.
	rows, err := sqlrows.Collect(ctx, db, quarterFields, `
		SELECT `+quarterColumns+` FROM quarters WHERE quarter_us >= $1 AND quarter_us < $2
		UNION ALL SELECT quarter_us, 1, changed_us, 0, 0 FROM quarter_changes WHERE quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS)
	slices.SortFunc(rows, func(a, b books.Quarter) int { return cmp.Compare(a.StartUS, b.StartUS) })
	merged := rows[:0]
	for _, q := range rows {
		if len(merged) == 0 || merged[len(merged)-1].StartUS != q.StartUS {
			merged = append(merged, q)
			continue
		}
		sum := &merged[len(merged)-1]
		sum.Changes, sum.ChangedUS = sum.Changes+q.Changes, max(sum.ChangedUS, q.ChangedUS)
		sum.RolledChanges, sum.Generation = max(sum.RolledChanges, q.RolledChanges), max(sum.Generation, q.Generation)
	}
	return merged, err
}

// day is the stored state of one UTC day, which is one partition of the raw table.
type day struct {
	startUS     int64
	frozenProof string // empty unless the day is frozen
}

func daysIn(ctx context.Context, db sqlrows.Querier, r books.Range) (map[int64]day, error) {
	rows, err := sqlrows.Collect(ctx, db, func(d *day) []any { return []any{&d.startUS, &d.frozenProof} },
		`SELECT day_us, frozen_proof FROM days WHERE day_us >= $1 AND day_us < $2`, books.DayOf(r.FromUS), r.ToUS)
	days := make(map[int64]day, len(rows))
	for _, d := range rows {
		days[d.startUS] = d
	}
	return days, err
}
