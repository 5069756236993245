package books

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Arrival sums up the records of one tenant that were received in some time: either its billable ones, or one limit's refusals.
type Arrival struct {
	Tenant string
	// Scope and Policy name the limit that refused, which is the balance or one of the tenant's scope. They are empty for billable records.
	Scope  schemas.Scope
	Policy string
	// Digest changes whenever another record arrives.
	Digest uint64
	// LastUS and Snapshot are the latest of the records.
	LastUS   int64
	Snapshot uint64
}

// Arrivals calls each, in no order, for the records of some quarter hours that were received from sinceUS on. It leaves out
// anonymous tenants, and refusals by a node that could not reach its allocator.
func (c *Ceilings) Arrivals(ctx context.Context, quartersUS []int64, sinceUS int64, each func(Arrival)) error {
	if len(quartersUS) == 0 {
		return nil
	}
	q := c.db.newQuery()
	// A redelivered copy only changes a digest, so this skips the deduplication of distinct_records.
	source := onShards(`
		SELECT tenant, if(verdict = 'deny', scope, '') AS refused_scope, if(verdict = 'deny', policy, '') AS refused_policy,
			sum(fingerprint) AS digest, max(time_us) AS last_us, max(snapshot) AS last_snapshot
		FROM records WHERE ` + q.inQuarters(quartersUS) + q.receivedIn(Range{sinceUS, schemas.MaxTimeUS}) + `
			AND NOT startsWith(tenant, ` + q.text(schemas.AnonymousPrefix) + `)
			AND (billable OR verdict = 'deny' AND scope IN ('balance', 'tenant') AND NOT degraded)
		GROUP BY tenant, refused_scope, refused_policy`)
	return q.each(ctx, `SELECT tenant, toString(refused_scope), toString(refused_policy), sum(digest), max(last_us), max(last_snapshot)
		FROM `+source+` GROUP BY tenant, refused_scope, refused_policy`, func(row driver.Rows) error {
		var a Arrival
		err := row.Scan(&a.Tenant, (*string)(&a.Scope), &a.Policy, &a.Digest, &a.LastUS, &a.Snapshot)
		if err == nil {
			each(a)
		}
		return err
	})
}
