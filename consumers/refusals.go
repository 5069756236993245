package consumers

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Refusing returns the names of the limits that have refused any request between two times.
func (b *Books) Refusing(ctx context.Context, fromUS, toUS int64) (map[string]bool, error) {
	var q bindings
	names := map[string]bool{}
	// A redelivery adds no name, so this need not pay for counted_records.
	err := b.ask(ctx, &q, `SELECT DISTINCT policy FROM records WHERE `+q.between(Range{fromUS, toUS})+` AND verdict = 'deny'`, func(row driver.Rows) error {
		var name string
		err := row.Scan(&name)
		names[name] = true
		return err
	})
	return names, err
}

// Refusals counts by region the requests in a rule's scope, and those that it refused.
func (b *Books) Refusals(ctx context.Context, rule string, scope rules.RuleScope, within store.Window) (map[string]store.Refusals, error) {
	var q bindings
	named := [][2]string{
		{"service", scope.Service}, {"api", scope.API}, {"plan", scope.Plan},
		{"tenant", scope.Tenant}, {"application", scope.Application}, {"credential", scope.Credential},
	}
	for i := range named {
		if named[i][1] == rules.Each {
			named[i][1] = ""
		}
	}
	regions := map[string]store.Refusals{}
	// A count has no snapshot, so it is taken if it overlaps the window's time.
	counts, err := b.countedTable(ctx, &q, Filter{Range: Range{within.FromUS, within.ToUS}.Quarters()})
	if err != nil {
		return nil, err
	}
	inScope := ` AND scope != 'auth'` + equalities(&q, named)
	err = b.ask(ctx, &q, `
		SELECT region, sum(requests), sumIf(requests, verdict = 'deny' AND policy = `+q.text(rule)+`) FROM (
			SELECT region, verdict, policy, toUInt64(1) AS requests FROM counted_records
			WHERE `+q.between(Range{within.FromUS, within.ToUS})+` AND snapshot >= `+q.uint(within.FromSnapshot)+` AND snapshot < `+q.uint(within.ToSnapshot)+inScope+`
			UNION ALL SELECT region, verdict, policy, requests FROM `+counts+`
			WHERE last_us >= `+q.int(within.FromUS)+` AND first_us < `+q.int(within.ToUS)+inScope+`)
		GROUP BY region`, func(row driver.Rows) error {
		var region string
		var count store.Refusals
		err := row.Scan(&region, &count.Requests, &count.Refused)
		regions[region] = count
		return err
	})
	return regions, err
}
