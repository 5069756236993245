package consumers

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"time"

	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Counted is refusals that came in a flood while a spool was backed up, and have no single records.
type Counted struct {
	Deny uint64 `json:"deny"`
	Shed uint64 `json:"shed"`
}

// addCounted stores the counts of a seal that tx verifies.
func addCounted(ctx context.Context, tx *sql.Tx, stream string, counts []schemas.RefusalCount) error {
	for _, c := range counts {
		args := []any{schemas.QuarterOf(c.FirstUS), stream, fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%#v", c.RefusalKey)))}
		for _, text := range []string{c.Tenant, c.Application, c.Credential, c.Plan, string(c.Tier), c.Service, c.API, string(c.Verdict), string(c.Scope), c.Policy} {
			args = append(args, sqlrows.Text(text))
		}
		_, err := tx.ExecContext(ctx, `
			INSERT INTO counted_refusals AS c (quarter_us, stream, id, tenant, application, credential, plan, tier, service, api,
				verdict, scope, policy, status, requests, first_us, last_us)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)
			ON CONFLICT (quarter_us, stream, id) DO UPDATE SET requests = c.requests + $15, last_us = CASE WHEN c.last_us > $17 THEN c.last_us ELSE $17 END`,
			append(args, int64(c.Status), int64(c.Requests), c.FirstUS, c.LastUS)...)
		if err != nil {
			return fmt.Errorf("storing counted refusals: %w", err)
		}
	}
	return nil
}

// countedTable sends the counts that began in f's range beside a query, and returns
// the table of those that f picks. Its columns are named as in rollups.
func (b *Books) countedTable(ctx context.Context, q *bindings, f Filter) (string, error) {
	type row struct {
		schemas.RefusalCount
		region string
	}
	rows, err := sqlrows.Collect(ctx, b.control, func(r *row) []any {
		return []any{&r.Tenant, &r.Application, &r.Credential, &r.Plan, &r.Tier, &r.Service, &r.API, &r.Verdict, &r.Scope, &r.Policy,
			&r.Status, &r.region, &r.Requests, &r.FirstUS, &r.LastUS}
	}, `SELECT tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, region, requests, first_us, last_us
		FROM counted_refusals JOIN streams ON streams.id = stream
		WHERE quarter_us >= $1 AND quarter_us < $3 AND first_us >= $2 AND first_us < $3 AND (tenant = $4 OR $4 = '')`,
		f.Quarters().FromUS, f.FromUS, f.ToUS, sqlrows.Text(f.Tenant))
	if err != nil {
		return "", fmt.Errorf("reading counted refusals: %w", err)
	}
	table := q.table(len(rows), func(i int) []any {
		r := &rows[i]
		return []any{time.UnixMicro(schemas.QuarterOf(r.FirstUS)), r.Tenant, r.Application, r.Credential, r.Plan, string(r.Tier), r.Service, r.API,
			string(r.Verdict), string(r.Scope), r.Policy, r.Status, r.region, r.Requests, r.FirstUS, r.LastUS}
	}, "quarter DateTime('UTC')", "tenant String", "application String", "credential String", "plan String", "tier String", "service String", "api String",
		"verdict String", "scope String", "policy String", "status UInt16", "region String", "requests UInt64", "first_us Int64", "last_us Int64")
	return `(SELECT * FROM ` + table + ` WHERE TRUE` + f.conditions(q) + `)`, nil
}

// requestSource is usageSource with the counted refusals added, which the column `counted` marks.
func (b *Books) requestSource(ctx context.Context, q *bindings, f Filter) (string, error) {
	records, err := b.usageSource(ctx, q, f)
	if err != nil {
		return "", err
	}
	counts, err := b.countedTable(ctx, q, f)
	return `SELECT *, false AS counted FROM (` + records + `) UNION ALL
		SELECT quarter, tenant, application, credential, plan, tier, service, api, verdict, scope, policy, status, false,
			0, 0, [], [], requests, true FROM ` + counts, err
}
