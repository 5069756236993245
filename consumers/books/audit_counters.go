package books

import (
	"context"
	"encoding/binary"
	"math"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// decidedUS selects the time at which a record's request was decided.
	decidedUS = `time_us - toInt64(duration_us)`
	// A sort that spills holds one block and one buffer of each spilled run, so blocks are small.
	sortBlockRows = 4096
)

// Counters reads the counter reports of one range, and the records to compare them with.
type Counters struct {
	// Rows is how many counts there are, copies included.
	Rows uint64
	// HasOwn says that there are counters of single tenants, and HasShared of several.
	HasOwn, HasShared bool

	audit   *Audit
	span    Range
	tenant  string
	sinceUS int64 // the start of the range, or of the earliest ceiling period that reaches into it
	lastUS  int64 // no request that was decided in the range ended after it
	metered bool  // some counter is of a meter other than units
}

// Counters finds how much must be read for a range, of one tenant or, if that is empty, of all.
func (a *Audit) Counters(ctx context.Context, r Range, tenant string) (*Counters, error) {
	c, q := &Counters{audit: a, span: r, tenant: tenant}, a.newQuery(sortBlockRows)
	from, to := q.int(r.FromUS), q.int(r.ToUS)
	// Duplicates cannot change a report through these figures, so this does without FINAL.
	return c, q.one(ctx, `
		SELECT count(), toBool(max(tenant != '')), toBool(max(tenant = '')), toBool(max(meter != '')),
			least(`+from+`, ifNull(minOrNullIf(period_from_us, period_to_us != 0), `+from+`)),
			greatest(`+to+` - 1, ifNull((
				SELECT max(time_us) FROM records WHERE quarter >= `+q.time(r.ToUS)+` AND kind != 'event' AND `+decidedUS+` < `+to+`), 0))
		FROM counts WHERE `+q.during(r)+q.equal("tenant", tenant),
		&c.Rows, &c.HasOwn, &c.HasShared, &c.metered, &c.sinceUS, &c.lastUS)
}

// Reach returns a range that holds every record and report that is read, with a day to spare for wrong clocks.
func (c *Counters) Reach() Range { return Range{c.sinceUS - DayUS, c.lastUS + DayUS} }

// decidedSince is the condition that a record is of the tenant, and was decided from fromUS up to the range's end.
func (c *Counters) decidedSince(q *query, fromUS int64) string {
	return `quarter >= ` + q.time(fromUS) + ` AND quarter <= ` + q.time(c.lastUS) +
		` AND ` + decidedUS + ` >= ` + q.int(fromUS) + ` AND ` + decidedUS + ` < ` + q.int(c.span.ToUS) + q.equal("tenant", c.tenant)
}

// Reports calls each on the reports whose parts have all arrived, in the order of stream and number.
func (c *Counters) Reports(ctx context.Context, each func(stream string, number uint64, covers Range)) error {
	q := c.audit.newQuery(sortBlockRows)
	// Reading a minute to either side keeps the range's own ends from looking like breaks in the reports.
	return q.each(ctx, `
		SELECT stream, report, min(from_us), max(to_us) FROM counter_reports FINAL
		WHERE to_us >= `+q.int(c.sinceUS)+` - 60000000 AND from_us <= `+q.int(c.span.ToUS)+` + 60000000
		GROUP BY stream, report HAVING count() = max(parts) ORDER BY stream, report`, func(row driver.Rows) error {
		var stream string
		var number uint64
		var covers Range
		err := row.Scan(&stream, &number, &covers.FromUS, &covers.ToUS)
		if err == nil {
			each(stream, number, covers)
		}
		return err
	})
}

// Overflow is a quarter hour in which a stream's anonymous callers had to share a counter.
type Overflow struct {
	Stream    string
	QuarterUS int64
}

// Overflows finds them by their refusals, since overflow counters are not reported.
func (c *Counters) Overflows(ctx context.Context) ([]Overflow, error) {
	q := c.audit.newQuery(sortBlockRows)
	return collect(ctx, q, `
		SELECT DISTINCT toString(stream), intDiv(`+decidedUS+`, 900000000) * 900000000 FROM records
		WHERE quarter >= `+q.time(c.sinceUS)+` AND quarter <= `+q.time(c.lastUS)+` AND startsWith(policy, `+q.text(rules.OverflowPrefix)+`)`,
		func(o *Overflow) []any { return []any{&o.Stream, &o.QuarterUS} })
}

// Coverage counts the requests that were decided in the range: all, those within the
// times that reports cover of their stream, and those of the imports' streams.
func (c *Counters) Coverage(ctx context.Context, covered map[string][]Range, imports []string) (all, reported, imported uint64, err error) {
	q := c.audit.newQuery(sortBlockRows)
	spans, add := q.table("id String", "from_us Int64", "to_us Int64", "imported Bool")
	for _, stream := range imports {
		add(stream, int64(0), int64(math.MaxInt64), true)
	}
	for stream, ranges := range covered {
		for _, r := range ranges {
			add(stream, r.FromUS, r.ToUS, false)
		}
	}
	err = q.one(ctx, `
		SELECT count(), countIf(decided_us < to_us AND NOT imported), countIf(imported)
		FROM `+onShards(`SELECT decided_us, to_us, imported
			FROM (SELECT toString(stream) AS name, `+decidedUS+` AS decided_us FROM distinct_records WHERE `+c.decidedSince(q, c.span.FromUS)+` AND kind = '') AS r
			ASOF LEFT JOIN `+spans+` AS s ON r.name = s.id AND r.decided_us >= s.from_us`), &all, &reported, &imported)
	return all, reported, imported, err
}

// Scan asks for counts and allowed records in one order: by group, then by time, with each
// quarter hour's counts before its records. The values passed are valid only during a call.
type Scan struct {
	// Shared picks the counters that tenants share, and puts all records in one group.
	// Otherwise a group is a tenant's hash, which sorts much faster than its name.
	// Two tenants that collide are only read together.
	Shared bool
	// If Turns is over 1, the tenants are dealt into that many lots, and only the lot Turn is read.
	Turn, Turns uint64

	Count     func(group uint64, c *ReportedCount)
	Admission func(group uint64, a *Admission)
}

// Scan packs each row into one string, because both the sort and the driver are slower for each further column.
func (c *Counters) Scan(ctx context.Context, s Scan) error {
	q := c.audit.newQuery(sortBlockRows)
	group, counters, tenant := `sipHash64(tenant)`, `tenant != ''`, `tenant`
	if s.Shared {
		group, counters, tenant = `toUInt64(0)`, `tenant = ''`, `''`
	}
	inTurn := ""
	if s.Turns > 1 {
		inTurn = ` AND sipHash64(tenant) % ` + q.uint(s.Turns) + ` = ` + q.uint(s.Turn)
	}
	meters := `''`
	if c.metered {
		meters = `arrayStringConcat(arrayMap((name, n) -> concat(name, '\xFF', reinterpretAsFixedString(n)),
			arrayPushBack(meter_names, 'bytes'), arrayPushBack(` + recordWholes + `, bytes)))`
	}
	// These are reused, so that a row allocates only its string.
	var (
		hash, moment uint64 // moment is twice the time, plus 1 for a record
		packed       string
		into         = []any{&hash, &moment, &packed}
		count        ReportedCount
		admission    Admission
	)
	return q.each(ctx, `
		SELECT grp, moment, packed FROM `+onShards(`
			SELECT `+group+` AS grp, toUInt64(quarter) * 2000000 AS moment, concat(`+
		packNumbers("report", "admitted", "refused", "rate", "per_us", "burst", "ceiling")+packTexts("stream")+
		packNumbers("period_to_us", "period_from_us")+
		packTexts("scope", "policy", "meter", "tenant", "application", "credential", "plan", "service", "api")+`'') AS packed
			FROM counts FINAL
			WHERE `+q.during(Range{c.sinceUS, c.span.ToUS})+` AND (quarter >= `+q.time(c.span.FromUS)+` OR period_to_us > `+q.int(c.span.FromUS)+`)
				AND `+counters+q.equal("tenant", c.tenant)+inTurn+`
			UNION ALL
			SELECT `+group+`, toUInt64(`+decidedUS+`) * 2 + 1, concat(`+packNumbers("units", "snapshot")+
		packTexts(`if(degraded, '1', '')`, `if(status >= 500, '1', '')`, "kind", "stream", tenant, "application", "credential", "plan", "service", "api")+meters+`)
			FROM distinct_records WHERE `+c.decidedSince(q, c.sinceUS)+` AND (verdict = 'allow' OR kind = 'amendment')`+inTurn)+`
		ORDER BY grp, moment`, func(row driver.Rows) error {
		if err := row.Scan(into...); err != nil {
			return err
		}
		if timeUS := int64(moment / 2); moment%2 == 0 {
			count = unpackCount(packing(packed), timeUS)
			s.Count(hash, &count)
		} else {
			admission = unpackAdmission(packing(packed), timeUS)
			s.Admission(hash, &admission)
		}
		return nil
	})
}

func packNumbers(columns ...string) string {
	return "reinterpretAsFixedString(" + strings.Join(columns, "), reinterpretAsFixedString(") + "), "
}

// packTexts ends each text with 0xFF, which UTF-8 never contains.
func packTexts(columns ...string) string {
	return "toString(" + strings.Join(columns, `), '\xFF', toString(`) + `), '\xFF', `
}

// packing is the unread rest of a packed row.
type packing string

func (p *packing) number() uint64 {
	s := *p
	if len(s) < 8 {
		return 0
	}
	*p = s[8:]
	return binary.LittleEndian.Uint64([]byte(s[:8]))
}

func (p *packing) text() string {
	text, rest, _ := strings.Cut(string(*p), "\xff")
	*p = packing(rest)
	return text
}

func (p *packing) selector() schemas.Selector {
	return schemas.Selector{Tenant: p.text(), Application: p.text(), Credential: p.text(), Plan: p.text(), Service: p.text(), API: p.text()}
}

// ReportedCount is one row of a counter report.
type ReportedCount struct {
	schemas.Count
	Stream string
	Report uint64
	// Identity is the same for all counts of one counter. A ceiling is a new counter in each period.
	Identity string
}

func unpackCount(p packing, quarterUS int64) (c ReportedCount) {
	c.QuarterUS = quarterUS
	c.Report, c.Admitted, c.Refused = p.number(), p.number(), p.number()
	c.Rate, c.PerUS, c.Burst, c.Ceiling = p.number(), int64(p.number()), p.number(), p.number()
	c.Stream = p.text()
	c.PeriodToUS = int64(p.number()) // a change of billing day moves it, and the count goes on
	c.Identity = string(p)
	c.PeriodFromUS = int64(p.number())
	c.Scope, c.Policy, c.Meter = schemas.Scope(p.text()), p.text(), p.text()
	c.Selector = p.selector()
	return c
}

// Admission is the record of an allowed request, or its amendment.
type Admission struct {
	schemas.Selector
	Stream          string
	DecidedUS       int64
	units, Snapshot uint64
	Degraded        bool
	failed, amends  bool
	meters          packing
}

func unpackAdmission(p packing, decidedUS int64) Admission {
	a := Admission{
		DecidedUS: decidedUS, units: p.number(), Snapshot: p.number(),
		Degraded: p.text() != "", failed: p.text() != "", amends: p.text() != "", Stream: p.text(), Selector: p.selector(),
	}
	a.Credential, a.meters = rules.CountedAs(a.Credential), p
	return a
}

// Amount is what the request was admitted with under a limit on this meter.
func (a *Admission) Amount(meter string) uint64 {
	if a.amends && spentAtDecision(meter) {
		return 0
	}
	return a.quantity(meter)
}

// GivenBack is what a ceiling on this meter got back because the service failed the request.
func (a *Admission) GivenBack(meter string) uint64 {
	if !a.failed {
		return 0
	}
	return a.quantity(meter)
}

func spentAtDecision(meter string) bool {
	return meter == "" || meter == schemas.MeterUnits || meter == schemas.MeterRequests
}

func (a *Admission) quantity(meter string) uint64 {
	switch {
	case meter == schemas.MeterRequests:
		return 1
	case spentAtDecision(meter):
		return a.units
	}
	for p := a.meters; p != ""; {
		if name, n := p.text(), p.number(); name == meter {
			return n
		}
	}
	return 0
}
