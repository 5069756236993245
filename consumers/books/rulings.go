package books

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

// Rulings overrule what records say of themselves about being billable. Billing's queries take them
// beside their pin, so no record or rollup ever changes. The zero value leaves each record as it is.
type Rulings struct {
	Exclusions []Exclusion
	Statuses   StatusRulings
}

func (r *Rulings) none() bool { return len(r.Exclusions) == 0 && r.Statuses.none() }

// Exclusion picks some of one tenant's records, which are then not billed. An empty field matches all.
type Exclusion struct {
	// Seq tells it from the others.
	Seq int64
	Range
	Tenant, Application, Credential string
	Service, API, Event             string
	// OnlyRequests leaves events in.
	OnlyRequests bool
	Dimensions   map[string]string
	// Record is one record's stream and seq, as stream/seq. Range must then be that record's microsecond.
	Record string
}

// StatusRulings says which statuses are billed, for the tenants whose plans have changed that.
type StatusRulings struct {
	// Schedules are shared by the tenants that have the same. Each is in order.
	Schedules [][]StatusSpan
	// Tenants gives a tenant's schedule as its index plus 1, or 0 for none. Anonymous and Named are for those that it leaves out.
	Tenants          map[string]uint32
	Anonymous, Named uint32
}

func (s *StatusRulings) none() bool { return len(s.Schedules) == 0 }

// StatusSpan is whole quarter hours in which a request is billed only if it has one of Statuses.
type StatusSpan struct {
	Range
	Statuses []uint16
}

// rowTerms is the SQL for what rulings ask of a row, beyond the columns that records and rollups share.
type rowTerms struct {
	billable string // as it was recorded
	timeUS   string
	record   string // see [Exclusion.Record]
}

var (
	ofRecord = rowTerms{`billable`, `time_us`, `concat(toString(stream), '/', toString(seq))`}
	// ofRollup dates a row by its quarter hour. That is exact, because rows that an exclusion splits are read from their records.
	ofRollup = rowTerms{`billable`, quarterUS, `''`}
	// ofRuled is for rows that have the columns of [rowTerms.columns].
	ofRuled = rowTerms{`was_billable`, `at_us`, `record`}
)

func (t rowTerms) columns() string {
	return t.billable + ` AS was_billable, ` + t.timeUS + ` AS at_us, ` + t.record + ` AS record`
}

// billed is the condition that a row is billable under the rulings.
func (q *query) billed(r *Rulings, row rowTerms) string {
	sql := q.billableByStatus(&r.Statuses, row)
	if len(r.Exclusions) > 0 {
		sql += ` AND empty(` + q.excludedBy(r.Exclusions, row) + `)`
	}
	return `toBool(` + sql + `)`
}

// billableByStatus is the condition that a row is billable, exclusions aside. A record that
// was not billable becomes so only if its gateway noted that its status was the sole reason.
func (q *query) billableByStatus(s *StatusRulings, row rowTerms) string {
	if s.none() {
		return row.billable
	}
	// A schedule's number and a time in seconds make one key, so one search finds a row's span.
	spans, addSpan := q.table("id UInt64", "list UInt32")
	lists, addStatus := q.table("list UInt32", "code UInt16")
	listAt, numbers := map[uint64]uint32{0: 0}, map[string]uint32{}
	for i, schedule := range s.Schedules {
		key := func(us int64) uint64 { return uint64(i+1)<<32 | uint64(us/1e6) }
		for _, span := range schedule {
			list := fmt.Sprint(span.Statuses)
			if numbers[list] == 0 {
				numbers[list] = uint32(len(numbers) + 1)
				for _, status := range span.Statuses {
					addStatus(uint32(len(numbers)), status)
				}
			}
			listAt[key(span.FromUS)], listAt[key(span.ToUS)] = numbers[list], 0
		}
	}
	for key, list := range listAt {
		addSpan(key, list)
	}
	tenants, addTenant := q.table("id String", "schedule UInt64")
	addTenant("", uint64(0)) // transform takes no empty list
	for tenant, schedule := range s.Tenants {
		addTenant(tenant, uint64(schedule))
	}
	unlisted := `if(startsWith(tenant, ` + q.text(schemas.AnonymousPrefix) + `), ` + q.uint(uint64(s.Anonymous)) + `, ` + q.uint(uint64(s.Named)) + `)`
	schedule := `transform(tenant, ` + arrayOf(tenants, "id") + `, ` + arrayOf(tenants, "schedule") + `, ` + unlisted + `)`
	list := `transform(roundDown(` + schedule + ` * 4294967296 + toUInt32(quarter), ` + arrayOf(spans, "id") + `), ` +
		arrayOf(spans, "id") + `, ` + arrayOf(spans, "list") + `, toUInt32(0))`
	return `if(kind = 'event' OR ` + list + ` = 0, ` + row.billable + `,
		(` + row.billable + ` OR has(meter_names, '` + schemas.MeterUnbilledStatus + `')) AND (` + list + `, status) IN ` + lists + `)`
}

// arrayOf is a constant array of one column of a table from [query.table], in the order of its column id.
func arrayOf(table, column string) string {
	return `(SELECT groupArray(` + column + `) FROM (SELECT * FROM ` + table + ` ORDER BY id))`
}

// excludedBy is an array of the Seq of each exclusion that picks a row. The exclusions travel in tables,
// one for each set of columns that some of them name, so there may be any number.
func (q *query) excludedBy(exclusions []Exclusion, row rowTerms) string {
	const separator = "\xff" // no UTF-8 text has it
	dimensions := map[string]string{}
	byColumns := map[string]map[string][]*Exclusion{}
	for i := range exclusions {
		e := &exclusions[i]
		columns, values := []string{"tenant"}, []string{e.Tenant}
		for _, f := range [][2]string{
			{"application", e.Application}, {"credential", e.Credential}, {"toString(service)", e.Service},
			{"toString(api)", e.API}, {"event_type", e.Event}, {row.record, e.Record},
		} {
			if f[1] != "" {
				columns, values = append(columns, f[0]), append(values, f[1])
			}
		}
		if e.OnlyRequests {
			columns, values = append(columns, "toString(toUInt8(kind = 'event'))"), append(values, "0")
		}
		for _, name := range schemas.SortedNames(nil, e.Dimensions) {
			if dimensions[name] == "" {
				dimensions[name] = q.dimension(name)
			}
			columns, values = append(columns, dimensions[name]), append(values, e.Dimensions[name])
		}
		shape, key := strings.Join(columns, ", "), strings.Join(values, separator)
		if byColumns[shape] == nil {
			byColumns[shape] = map[string][]*Exclusion{}
		}
		byColumns[shape][key] = append(byColumns[shape][key], e)
	}
	found := []string{`emptyArrayInt64()`}
	for _, columns := range slices.Sorted(maps.Keys(byColumns)) {
		list, add := q.table("id String", "position UInt32", "seqs Array(Int64)", "starts Array(Int64)", "ends Array(Int64)")
		for i, key := range slices.Sorted(maps.Keys(byColumns[columns])) {
			var seqs, startsUS, endsUS []int64
			for _, e := range byColumns[columns][key] {
				seqs, startsUS, endsUS = append(seqs, e.Seq), append(startsUS, e.FromUS), append(endsUS, e.ToUS)
			}
			add(key, uint32(i+1), seqs, startsUS, endsUS)
		}
		// An array's element 0 is empty.
		at := `[transform(concatWithSeparator(char(255), ` + columns + `), ` + arrayOf(list, "id") + `, ` + arrayOf(list, "position") + `, toUInt32(0))]`
		found = append(found, `arrayFilter((n, a, b) -> a <= `+row.timeUS+` AND `+row.timeUS+` < b, `+
			arrayOf(list, "seqs")+at+`, `+arrayOf(list, "starts")+at+`, `+arrayOf(list, "ends")+at+`)`)
	}
	return `arrayConcat(` + strings.Join(found, ", ") + `)`
}

// splits has, by the start of a quarter hour, the tenants for whom something begins or ends within it. Rollups cannot answer for those.
type splits map[int64][]string

// add notes that something of a tenant's begins or ends at a time.
func (s splits) add(tenant string, timeUS int64) {
	if startUS := schemas.QuarterOf(timeUS); startUS != timeUS {
		s[startUS] = append(s[startUS], tenant)
	}
}

func splitsOf(exclusions []Exclusion) splits {
	s := splits{}
	for _, e := range exclusions {
		s.add(e.Tenant, e.FromUS)
		s.add(e.Tenant, e.ToUS)
	}
	return s
}

// within keeps those of some quarter hours.
func (s splits) within(quarters []Quarter) splits {
	kept := splits{}
	for _, quarter := range quarters {
		if tenants := s[quarter.StartUS]; tenants != nil {
			kept[quarter.StartUS] = tenants
		}
	}
	return kept
}

// inSplits is the condition that a row is of one of the tenants and quarter hours.
func (q *query) inSplits(s splits) string {
	list, add := q.table("start UInt32", "name String")
	for startUS, tenants := range s {
		for _, tenant := range tenants {
			add(uint32(startUS/1e6), tenant)
		}
	}
	return `(` + q.inQuarters(slices.Collect(maps.Keys(s))) + ` AND (quarter, tenant) IN (SELECT toDateTime(start, 'UTC'), name FROM ` + list + `))`
}

// byDimension is " AND " and the condition that a row's tenant has an exclusion that names a dimension.
func (q *query) byDimension(exclusions []Exclusion) string {
	var tenants []string
	for _, e := range exclusions {
		if len(e.Dimensions) > 0 {
			tenants = append(tenants, e.Tenant)
		}
	}
	return ` AND tenant IN ` + q.names(tenants)
}
