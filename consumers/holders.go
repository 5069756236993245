package consumers

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// HoldersQuery asks how much of a ceiling a tenant's allowed requests took, billable or not.
type HoldersQuery struct {
	Range
	Tenant string
	// Each is the ceiling's scope: credential, application or tenant.
	Each  schemas.Scope
	Meter string
	Limit int
}

// Holder is what one holder of a ceiling has used. The names that its scope does not have are empty.
type Holder struct {
	Application, Credential string
	Used                    uint64
}

// Holders lists the holders that have any records, those that used most first.
func (b *Books) Holders(ctx context.Context, s HoldersQuery) (holders []Holder, err error) {
	var q bindings
	source, err := b.usageSource(ctx, &q, Filter{Range: s.Range, Tenant: s.Tenant, Verdict: string(schemas.Allow)})
	if err != nil {
		return nil, err
	}
	application, credential := "application", "''"
	switch s.Each {
	case schemas.ScopeCredential:
		credential = "credential"
	case schemas.ScopeTenant:
		application = "''"
	}
	err = b.ask(ctx, &q, `SELECT `+application+` AS a, `+credential+` AS c, sum(`+q.quantity(s.Meter)+`) AS used FROM (`+source+`)
		GROUP BY a, c ORDER BY used DESC, a, c LIMIT `+q.int(int64(s.Limit)), func(row driver.Rows) error {
		var one Holder
		err := row.Scan(&one.Application, &one.Credential, &one.Used)
		holders = append(holders, one)
		return err
	})
	return holders, err
}
