package consumers

import (
	"cmp"
	"context"
	"math"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// ImpactQuery asks whom a shadow rule marked, among the records in its scope.
type ImpactQuery struct {
	Filter
	Plan string
	Rule string
	// FromSnapshot and ToSnapshot bound the snapshots that decided. The second is exclusive, and 0 is no bound.
	FromSnapshot, ToSnapshot uint64
	Limit                    int
}

// Impact is what a shadow rule would have refused.
type Impact struct {
	Requests      uint64 `json:"requests" doc:"The requests in the rule's scope."`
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
func (b *Books) Impact(ctx context.Context, i ImpactQuery) (Impact, error) {
	var q bindings
	impact := Impact{Rows: []ImpactRow{}}
	err := b.ask(ctx, &q, `
		WITH has(shadow, `+q.text(i.Rule)+`) AS marked
		SELECT tenant, application, credential, count() AS requests, countIf(marked) AS throttled, minIf(time_us, marked), maxIf(time_us, marked),
			sum(requests) OVER (), sum(throttled) OVER (), countIf(throttled > 0) OVER ()
		FROM counted_records
		WHERE `+q.between(i.Range)+`
			AND snapshot >= `+q.uint(i.FromSnapshot)+` AND snapshot < `+q.uint(cmp.Or(i.ToSnapshot, math.MaxInt64))+` AND scope != 'auth'`+i.conditions(&q)+equalities(&q, [][2]string{{"plan", i.Plan}})+`
		GROUP BY tenant, application, credential
		ORDER BY throttled DESC, tenant, application, credential LIMIT `+q.int(int64(i.Limit)), func(row driver.Rows) error {
		var r ImpactRow
		err := row.Scan(&r.Tenant, &r.Application, &r.Credential, &r.Requests, &r.WouldThrottle, &r.FirstUS, &r.LastUS,
			&impact.Requests, &impact.WouldThrottle, &impact.Callers)
		if r.WouldThrottle > 0 {
			impact.Rows = append(impact.Rows, r)
		}
		return err
	})
	return impact, err
}
