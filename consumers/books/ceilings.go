package books

import (
	"context"
	"math"
	"slices"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Ceilings reads how much callers have used of their calendar ceilings. Every allowed request counts, billable
// or not, unless the service failed it with a status of 500 or more.
type Ceilings struct {
	db database
	// RawLimit is the most raw records that Calls and Allowed read of a quarter hour that has no current rollup.
	RawLimit uint64
}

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

// Calls is who has called in some quarter hours, and who was locked out.
type Calls struct {
	Callers  []Caller
	Lockouts []Lockout
	// UnreadSinceUS is the earliest last change to a quarter hour that is too large to read
	// until it is rolled up. Ask again from that time. It is math.MaxInt64 if there is none.
	UnreadSinceUS int64
}

// Calls reads the quarter hours of r that have changed since a time, and no
// others. It leaves out the tenants whose names start with except.
func (c *Ceilings) Calls(ctx context.Context, r Range, changedSinceUS int64, except string) (Calls, error) {
	calls := Calls{UnreadSinceUS: math.MaxInt64}
	quarters, err := c.db.catalog.Quarters(ctx, r)
	if err != nil {
		return calls, err
	}
	changed := slices.DeleteFunc(quarters, func(q Quarter) bool { return q.ChangedUS < changedSinceUS })
	unread, err := c.db.largeAndStale(ctx, changed, c.RawLimit)
	for _, quarter := range unread {
		calls.UnreadSinceUS = min(calls.UnreadSinceUS, quarter.ChangedUS)
	}
	if changed = slices.DeleteFunc(changed, func(q Quarter) bool { return slices.Contains(unread, q) }); err != nil || len(changed) == 0 {
		return calls, err
	}
	q := c.db.newQuery()
	// A redelivered copy changes neither answer, so these skip the deduplication of distinct_records.
	from := ` FROM records WHERE ` + q.inQuarters(starts(changed)) + ` AND scope != 'auth' AND NOT startsWith(tenant, ` + q.text(except) + `)`
	calls.Callers, err = collect(ctx, q, `SELECT tenant, groupUniqArray(`+quarterUS+`)`+from+` GROUP BY tenant`,
		func(c *Caller) []any { return []any{&c.Tenant, &c.QuartersUS} })
	if err != nil {
		return calls, err
	}
	// A node that cannot reach its allocator refuses too, but advises a wait of only a second.
	calls.Lockouts, err = collect(ctx, q, `
		SELECT tenant, application, credential, plan, scope, policy,
			intDiv(time_us - toInt64(duration_us) + toInt64(retry_after_ms) * 1000 + 500000, 1000000) * 1000000 AS until_us, max(snapshot)`+
		from+` AND verdict = 'deny' AND scope IN ('credential', 'application', 'tenant')
			AND retry_after_ms > 1000 AND until_us % `+q.int(schemas.QuarterUS)+` = 0
		GROUP BY tenant, application, credential, plan, scope, policy, until_us`, func(l *Lockout) []any {
		return []any{&l.Tenant, &l.Application, &l.Credential, &l.Plan, (*string)(&l.Scope), &l.Policy, &l.UntilUS, &l.Snapshot}
	})
	return calls, err
}

// Allowed is the totals of one credential's allowed requests, billable or not.
type Allowed struct {
	Tenant, Application, Credential string
	Totals                          Billable
}

// Allowed totals a range for each credential of some tenants, in one query and in no order.
// A quarter hour with over RawLimit records counts as it was when it was last rolled up.
func (c *Ceilings) Allowed(ctx context.Context, r Range, tenants []string, each func(Allowed)) error {
	quarters, err := c.db.catalog.Quarters(ctx, r.Quarters())
	if err != nil {
		return err
	}
	large, err := c.db.largeAndStale(ctx, quarters, c.RawLimit)
	if err != nil {
		return err
	}
	for i, quarter := range quarters {
		if slices.Contains(large, quarter) {
			quarters[i].Changes = quarter.RolledChanges
		}
	}
	q := c.db.newQuery()
	source, err := q.allowed(ctx, quarters, r, ` AND tenant IN `+q.names(tenants))
	if err != nil {
		return err
	}
	return q.each(ctx, `SELECT tenant, application, credential, `+allowedSums+` FROM `+source+` GROUP BY tenant, application, credential`, func(row driver.Rows) (err error) {
		var a Allowed
		if a.Totals, err = scanAllowed(row, &a.Tenant, &a.Application, &a.Credential); err == nil {
			each(a)
		}
		return err
	})
}

const (
	allowedKeys = `quarter, tenant, application, credential, plan, service, api`
	// countedCredential is [rules.CountedAs] of a row's credential.
	countedCredential = `if(position(credential, '` + rules.SharesMark + `') > 1, substring(credential, 1, position(credential, '` + rules.SharesMark + `') - 1), credential)`
	// allowedSums totals the rows of [query.allowed].
	allowedSums = `toUInt64(greatest(sum(net_requests), 0)), toUInt64(greatest(sum(net_units), 0)), sum(served_bytes), (sumMap(names, counts) AS meter_sums).1, meter_sums.2`
	// failedOutcome is the condition that a row is of amendments that give back what their requests took.
	failedOutcome = `kind = 'amendment' AND status >= 500`
)

// scanAllowed reads a row that has some keys, and then [allowedSums].
func scanAllowed(row driver.Rows, keys ...any) (totals Billable, err error) {
	var meters []string
	var counts []uint64
	err = row.Scan(append(keys, &totals.Requests, &totals.Units, &totals.Bytes, &meters, &counts)...)
	totals.setMeters(zip(meters, func(i int) schemas.Quantity {
		if schemas.IsMoneyMeter(meters[i]) {
			return price.OfTicks(counts[i])
		}
		return schemas.Whole(counts[i])
	}))
	return totals, err
}

// allowedColumns selects what rows take of ceilings. sign is 1 where their units are taken, and -1 where they are given back.
func allowedColumns(requests, sign, counts string) string {
	return allowedKeys + `, toInt64(` + requests + `) * ` + sign + ` AS net_requests, toInt64(units) * ` + sign + ` AS net_units,
		if(status < 500, bytes, 0) AS served_bytes, if(status < 500, meter_names, []) AS names, if(status < 500, ` + counts + `, []) AS counts`
}

// signOfUnits is for [allowedColumns]. An amendment's units were taken when its request was decided.
const signOfUnits = `multiIf(` + failedOutcome + `, -1, kind = '' AND status < 500, 1, 0)`

// allowed is a subquery for the allowed requests in r and their amendments, in [allowedColumns].
func (q *query) allowed(ctx context.Context, quarters []Quarter, r Range, conditions string) (string, error) {
	rolled, raw, err := q.rolledAndRaw(ctx, quarters, r)
	conditions += q.matching(Filter{Verdict: string(schemas.Allow)})
	source := `SELECT ` + allowedColumns("requests", signOfUnits, limitCounts("meter_values", "meter_amounts")) + ` FROM ` + q.rollupsOf(r.Quarters(), rolled) + conditions
	if len(rolled) > 0 && rolled[0].StartUS == r.FromUS {
		// Rollups do not say which failures were of the last period's requests, and those give nothing to this one.
		first := WholeQuarter(r.FromUS)
		source += ` UNION ALL SELECT ` + allowedColumns("1", "1", "meter_values") + ` FROM distinct_records
			WHERE ` + q.during(first) + ` AND ` + q.failedBefore(r) + conditions + `
				AND tenant IN (SELECT tenant FROM ` + q.rollupsOf(first, rolled[:1]) + ` AND ` + failedOutcome + conditions + `)`
	}
	if len(raw) > 0 {
		source += ` UNION ALL ` + q.allowedRaw(raw, r, conditions)
	}
	return onShards(source), err
}

// failedBefore is the condition that a record tells of the failure of a request that was decided before r.
func (q *query) failedBefore(r Range) string {
	return `(` + failedOutcome + ` AND ` + decidedUS + ` < ` + q.int(r.FromUS) + `)`
}

// allowedRaw selects [allowedColumns] from the raw records of some quarter hours.
func (q *query) allowedRaw(quartersUS []int64, r Range, conditions string) string {
	return `SELECT ` + allowedColumns("1", signOfUnits, limitCounts(recordWholes, recordAmounts)) + ` FROM distinct_records WHERE ` +
		q.inQuarters(quartersUS) + ` AND ` + q.endedIn(r) + ` AND NOT ` + q.failedBefore(r) + conditions
}

// taken sums what the rows of [query.allowed] take of a limit on a meter.
func (q *query) taken(meter string) string {
	switch meter {
	case schemas.MeterRequests, schemas.MeterUnits:
		return `toUInt64(greatest(sum(net_` + meter + `), 0))`
	case schemas.MeterBytes:
		return `sum(served_bytes)`
	}
	// A meter that the row lacks has the index 0, at which ClickHouse gives an array's zero value.
	return `sum(counts[indexOf(names, ` + q.text(meter) + `)])`
}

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
	Used                    uint64 // money is in ticks
}

// Holders lists the holders that have any records, those that used most first.
func (c *Ceilings) Holders(ctx context.Context, s HoldersQuery) ([]Holder, error) {
	quarters, err := c.db.catalog.Quarters(ctx, s.Quarters())
	if err != nil {
		return nil, err
	}
	q := c.db.newQuery()
	source, err := q.allowed(ctx, quarters, s.Range, q.equal("tenant", s.Tenant))
	if err != nil {
		return nil, err
	}
	application, credential := "application", "''"
	switch s.Each {
	case schemas.ScopeCredential:
		credential = countedCredential
	case schemas.ScopeTenant:
		application = "''"
	}
	return collect(ctx, q, `SELECT `+application+` AS a, `+credential+` AS c, `+q.taken(s.Meter)+` AS used FROM `+source+`
		GROUP BY a, c ORDER BY used DESC, a, c LIMIT `+q.int(int64(s.Limit)), func(h *Holder) []any { return []any{&h.Application, &h.Credential, &h.Used} })
}

// SpendingQuery picks allowed requests, billable or not, and their amendments. Its empty fields match all.
type SpendingQuery struct {
	Range
	Of               schemas.Selector
	Tenants, Streams []string
	// ByQuarter keeps the quarter hours apart.
	ByQuarter bool
}

// Spending is what one caller's requests on one route took of the limits that count them.
type Spending struct {
	schemas.Selector
	QuarterUS int64 // 0 unless asked for
	Totals    Billable
}

// Spending calls each in no order. It reads every record that has arrived, however many have no rollup yet.
func (c *Ceilings) Spending(ctx context.Context, s SpendingQuery, each func(Spending)) error {
	quarters, err := c.db.catalog.Quarters(ctx, s.Quarters())
	if err != nil {
		return err
	}
	q := c.db.newQuery()
	conditions := q.equal("tenant", s.Of.Tenant, "application", s.Of.Application, countedCredential, s.Of.Credential,
		"plan", s.Of.Plan, "service", s.Of.Service, "api", s.Of.API)
	if len(s.Tenants) > 0 {
		conditions += ` AND tenant IN ` + q.names(s.Tenants)
	}
	var source string
	if len(s.Streams) > 0 { // rollups have no stream
		conditions += ` AND stream IN ` + q.names(s.Streams) + q.matching(Filter{Verdict: string(schemas.Allow)})
		source = onShards(q.allowedRaw(starts(quarters), s.Range, conditions))
	} else if source, err = q.allowed(ctx, quarters, s.Range, conditions); err != nil {
		return err
	}
	start := `toInt64(0)`
	if s.ByQuarter {
		start = quarterUS
	}
	return q.each(ctx, `SELECT tenant, application, credential, plan, service, api, `+start+` AS start_us, `+allowedSums+`
		FROM `+source+` GROUP BY tenant, application, credential, plan, service, api, start_us`, func(row driver.Rows) (err error) {
		var u Spending
		if u.Totals, err = scanAllowed(row, &u.Tenant, &u.Application, &u.Credential, &u.Plan, &u.Service, &u.API, &u.QuarterUS); err == nil {
			each(u)
		}
		return err
	})
}
