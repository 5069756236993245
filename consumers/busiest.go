package consumers

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// TenantShare is one tenant's part of the requests in a range.
type TenantShare struct {
	Tenant   string  `json:"tenant"`
	Requests uint64  `json:"requests"`
	Share    float64 `json:"share"`
}

// Busiest returns the tenants with over a share of the requests in r, busiest first.
// It is for warnings, and so spares itself the removal of redelivered copies.
func (b *Books) Busiest(ctx context.Context, r Range, over float64) ([]TenantShare, error) {
	var q bindings
	busiest := []TenantShare{}
	err := b.ask(ctx, &q, `
		SELECT tenant, count() AS requests, requests / sum(requests) OVER () FROM records
		WHERE `+q.between(r)+` AND tenant != ''
		GROUP BY tenant ORDER BY requests DESC, tenant LIMIT `+q.int(int64(1/over)), func(row driver.Rows) error {
		var t TenantShare
		err := row.Scan(&t.Tenant, &t.Requests, &t.Share)
		if t.Share > over {
			busiest = append(busiest, t)
		}
		return err
	})
	return busiest, err
}
