package consumers

import (
	"context"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// Caller is a tenant that has records in some quarter hours.
type Caller struct {
	Tenant     string
	QuartersUS []int64
}

// Lockout is refusals by a plan's limit that told a caller to wait for the start
// of a quarter hour, as a ceiling does when nothing is left of it.
type Lockout struct {
	Tenant, Application, Credential, Plan string
	Scope                                 schemas.Scope
	Policy                                string
	UntilUS                               int64
	Snapshot                              uint64 // the latest that refused
}

// Callers reads the quarter hours of r that have changed since a time, and no
// others. It leaves out the tenants whose names start with except.
func (b *Books) Callers(ctx context.Context, r Range, changedSinceUS int64, except string) (callers []Caller, lockouts []Lockout, err error) {
	changed, err := loadQuarters(ctx, b.control, `quarter_us >= $1 AND quarter_us < $2 AND changed_us >= $3`, r.FromUS, r.ToUS, changedSinceUS)
	if err != nil || len(changed) == 0 {
		return nil, nil, err
	}
	// A redelivered copy changes neither answer, so these spare themselves its removal.
	from := func(q *bindings) string {
		return ` FROM records WHERE ` + q.inQuarters(starts(changed)) + ` AND scope != 'auth' AND NOT startsWith(tenant, ` + q.text(except) + `)`
	}
	var q, refusals bindings
	err = b.ask(ctx, &q, `SELECT tenant, groupUniqArray(`+quarterUS+`)`+from(&q)+` GROUP BY tenant`, func(row driver.Rows) error {
		var c Caller
		err := row.Scan(&c.Tenant, &c.QuartersUS)
		callers = append(callers, c)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	// A node that cannot reach its allocator refuses too, but advises only a second.
	err = b.ask(ctx, &refusals, `
		SELECT tenant, application, credential, plan, scope, policy,
			intDiv(time_us - toInt64(duration_us) + toInt64(retry_after_ms) * 1000 + 500000, 1000000) * 1000000 AS until_us, max(snapshot)`+
		from(&refusals)+` AND verdict = 'deny' AND scope IN ('credential', 'application', 'tenant')
			AND retry_after_ms > 1000 AND until_us % `+refusals.int(schemas.QuarterUS)+` = 0
		GROUP BY tenant, application, credential, plan, scope, policy, until_us`, func(row driver.Rows) error {
		var l Lockout
		err := row.Scan(&l.Tenant, &l.Application, &l.Credential, &l.Plan, (*string)(&l.Scope), &l.Policy, &l.UntilUS, &l.Snapshot)
		lockouts = append(lockouts, l)
		return err
	})
	return callers, lockouts, err
}

// Allowed is the totals of one credential's allowed requests, billable or not.
type Allowed struct {
	Tenant, Application, Credential string
	Totals                          Billable
}

// Allowed totals a range for each credential of some tenants, in one query and in no order.
func (b *Books) Allowed(ctx context.Context, r Range, tenants []string, each func(Allowed)) error {
	var q bindings
	source, err := b.usageSource(ctx, &q, Filter{Range: r, Verdict: string(schemas.Allow)})
	if err != nil {
		return err
	}
	return b.ask(ctx, &q, `
		SELECT tenant, application, credential, sum(requests), sum(units), sum(bytes),
			sumMap(meter_names, meter_values).1, sumMap(meter_names, meter_values).2
		FROM (`+source+`) WHERE tenant IN `+q.names(tenants)+` GROUP BY tenant, application, credential`, func(row driver.Rows) error {
		var a Allowed
		var names []string
		var values []uint64
		err := row.Scan(&a.Tenant, &a.Application, &a.Credential, &a.Totals.Requests, &a.Totals.Units, &a.Totals.Bytes, &names, &values)
		if a.Totals.Meters = meterMap(names, values); err == nil {
			each(a)
		}
		return err
	})
}
