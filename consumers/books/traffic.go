package books

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Traffic reads recent requests, to warn of hot tenants and to show what a rule does.
type Traffic struct {
	db database
	// RawLimit is about the most raw records that Refusing and Refusals take. Of a window with more, they take the latest to arrive.
	RawLimit uint64
}

// ImpactQuery asks whom a shadow rule marked, among the records in its scope.
type ImpactQuery struct {
	Filter
	Plan string
	Rule string
	// FromSnapshot and ToSnapshot bound the snapshots that decided. The second is exclusive, and 0 is no bound.
	FromSnapshot, ToSnapshot uint64
	// Reach tells the requests that the rule judged from those of regions that did not have it yet.
	Reach rollouts.Reach
	Limit int
}

// Impact is what a shadow rule would have refused.
type Impact struct {
	Requests      uint64 `json:"requests" doc:"The requests in the rule's scope, in the regions that had it."`
	Unreached     uint64 `json:"unreached,omitempty" doc:"The others in its scope, which its rollout had not reached. Nothing is known of those."`
	WouldThrottle uint64 `json:"would_throttle"`
	// Callers counts those with a marked request. Rows may list fewer.
	Callers uint64      `json:"callers" doc:"How many credentials it would have throttled."`
	Rows    []ImpactRow `json:"rows" doc:"The most throttled first."`
}

// ImpactRow is one credential's share of an [Impact].
type ImpactRow struct {
	Tenant        string `json:"tenant"`
	Application   string `json:"application"`
	Credential    string `json:"credential"`
	Requests      uint64 `json:"requests"`
	WouldThrottle uint64 `json:"would_throttle"`
	FirstUS       int64  `json:"first_us"`
	LastUS        int64  `json:"last_us"`
}

// Impact reads raw records, since rollups do not keep the marks. Frozen days have none.
func (t *Traffic) Impact(ctx context.Context, i ImpactQuery) (Impact, error) {
	q := t.db.newQuery()
	impact := Impact{Rows: []ImpactRow{}}
	reachedAt := q.uint(i.Reach.Others)
	if len(i.Reach.Regions) > 0 {
		cases := ""
		for _, region := range slices.Sorted(maps.Keys(i.Reach.Regions)) {
			cases += `region = ` + q.text(region) + `, ` + q.uint(i.Reach.Regions[region]) + `, `
		}
		reachedAt = `multiIf(` + cases + reachedAt + `)`
	}
	err := q.each(ctx, `
		WITH snapshot >= `+reachedAt+` AS reached, reached AND has(shadow, `+q.text(i.Rule)+`) AS marked
		SELECT tenant, application, credential, countIf(reached) AS requests, countIf(marked) AS throttled, minIf(time_us, marked), maxIf(time_us, marked),
			sum(requests) OVER (), sum(countIf(NOT reached)) OVER (), sum(throttled) OVER (), countIf(throttled > 0) OVER ()
		FROM distinct_records
		WHERE `+q.between(i.Range)+`
			AND snapshot >= `+q.uint(i.FromSnapshot)+` AND snapshot < `+q.uint(cmp.Or(i.ToSnapshot, math.MaxInt64))+` AND kind = '' AND scope != 'auth'`+q.matching(i.Filter)+q.equal("plan", i.Plan)+`
		GROUP BY tenant, application, credential
		ORDER BY throttled DESC, tenant, application, credential LIMIT `+q.int(int64(i.Limit)), func(row driver.Rows) error {
		var r ImpactRow
		err := row.Scan(&r.Tenant, &r.Application, &r.Credential, &r.Requests, &r.WouldThrottle, &r.FirstUS, &r.LastUS,
			&impact.Requests, &impact.Unreached, &impact.WouldThrottle, &impact.Callers)
		if r.WouldThrottle > 0 {
			impact.Rows = append(impact.Rows, r)
		}
		return err
	})
	return impact, err
}

// Refused is the requests that an enforced rule has refused.
type Refused struct {
	Requests uint64       `json:"refused"`
	Callers  uint64       `json:"callers" doc:"How many credentials it refused. Rows may list fewer."`
	Rows     []RefusedRow `json:"rows" doc:"The most refused first."`
}

// RefusedRow is one credential's share of a [Refused].
type RefusedRow struct {
	Tenant      string `json:"tenant"`
	Application string `json:"application"`
	Credential  string `json:"credential"`
	Requests    uint64 `json:"refused"`
	FirstUS     int64  `json:"first_us"`
	LastUS      int64  `json:"last_us"`
}

// RefusedBy counts, among the requests that f picks, those whose refusal names a rule.
// A flood that was only counted is taken whole if it overlaps f's range.
func (t *Traffic) RefusedBy(ctx context.Context, rule string, f Filter, limit int) (Refused, error) {
	q := t.db.newQuery()
	refused := Refused{Rows: []RefusedRow{}}
	counts, err := q.counted(ctx, Filter{Range: f.Quarters()})
	if err != nil {
		return refused, err
	}
	byRule := ` AND kind = '' AND verdict = 'deny' AND scope = 'route' AND policy IN ` + q.names([]string{rule, rules.OverflowPrefix + rule}) + q.matching(f)
	err = q.each(ctx, `
		SELECT tenant, application, credential, sum(requests) AS refused, min(first_us), max(last_us), sum(refused) OVER (), count() OVER ()
		FROM `+onShards(`
			SELECT tenant, application, credential, toUInt64(1) AS requests, time_us AS first_us, time_us AS last_us
			FROM distinct_records WHERE `+q.between(f.Range)+byRule+`
			UNION ALL SELECT tenant, application, credential, requests, first_us, last_us
			FROM `+counts+` WHERE last_us >= `+q.int(f.FromUS)+` AND first_us < `+q.int(f.ToUS)+byRule)+`
		GROUP BY tenant, application, credential
		ORDER BY refused DESC, tenant, application, credential LIMIT `+q.int(int64(limit)), func(row driver.Rows) error {
		var r RefusedRow
		err := row.Scan(&r.Tenant, &r.Application, &r.Credential, &r.Requests, &r.FirstUS, &r.LastUS, &refused.Requests, &refused.Callers)
		refused.Rows = append(refused.Rows, r)
		return err
	})
	return refused, err
}

// Refusing returns the names of the limits that have refused any request within a window's times.
// Unless tenants is nil, it reads only their records.
func (t *Traffic) Refusing(ctx context.Context, tenants []string, within rollouts.Window) (map[string]bool, error) {
	q := t.db.newQuery()
	span, ofTenants := Range{within.FromUS, within.ToUS}, ""
	if tenants != nil {
		ofTenants = ` AND tenant IN ` + q.names(tenants)
	}
	arrivals, err := q.latestArrivals(ctx, span, ofTenants, within.AtUS, t.RawLimit)
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	// A redelivery adds no name, so this skips the deduplication of distinct_records.
	err = q.each(ctx, `SELECT DISTINCT policy FROM records WHERE `+q.between(span)+ofTenants+q.receivedIn(arrivals)+` AND verdict = 'deny'`, func(row driver.Rows) error {
		var name string
		err := row.Scan(&name)
		names[name] = true
		return err
	})
	return names, err
}

// Refusals counts by region the requests in a rule's scope, and those that it refused.
func (t *Traffic) Refusals(ctx context.Context, rule string, scope rules.RuleScope, within rollouts.Window) (map[string]rollouts.Refusals, error) {
	q := t.db.newQuery()
	named := func(name string) string {
		if name == rules.Each {
			return ""
		}
		return name
	}
	span, ofTenant := Range{within.FromUS, within.ToUS}, q.equal("tenant", named(scope.Tenant))
	inScope := ` AND kind = '' AND scope != 'auth'` + ofTenant + q.equal("service", named(scope.Service), "api", named(scope.API),
		"plan", named(scope.Plan), "application", named(scope.Application), countedCredential, named(scope.Credential))
	arrivals, err := q.latestArrivals(ctx, span, ofTenant, within.AtUS, t.RawLimit)
	if err != nil {
		return nil, err
	}
	conditions := q.between(span) + ` AND snapshot >= ` + q.uint(within.FromSnapshot) + ` AND snapshot < ` + q.uint(within.ToSnapshot) + inScope
	records := `SELECT region, verdict, policy, toUInt64(1) AS requests FROM distinct_records WHERE ` + conditions
	if arrivals != (Range{}) {
		// distinct_records would merge the whole quarter hour. This leaves copies out too, and counts to within 1%.
		span, records = arrivals, `SELECT region, verdict, policy, uniqCombined64(stream, seq) AS requests
			FROM records WHERE `+conditions+q.receivedIn(arrivals)+` GROUP BY region, verdict, policy`
	}
	// A count has no snapshot, so it is taken if it overlaps the time that is read.
	counts, err := q.counted(ctx, Filter{Range: span.Quarters()})
	if err != nil {
		return nil, err
	}
	regions := map[string]rollouts.Refusals{}
	err = q.each(ctx, `
		SELECT region, sum(requests), sumIf(requests, verdict = 'deny' AND policy = `+q.text(rule)+`) FROM `+onShards(records+`
			UNION ALL SELECT region, verdict, policy, requests FROM `+counts+`
			WHERE last_us >= `+q.int(span.FromUS)+` AND first_us < `+q.int(span.ToUS)+inScope)+`
		GROUP BY region`, func(row driver.Rows) error {
		var region string
		var count rollouts.Refusals
		err := row.Scan(&region, &count.Requests, &count.Refused)
		regions[region] = count
		return err
	})
	return regions, err
}
