package consumers

import (
	"context"
	"database/sql"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/ext"
	"github.com/ClickHouse/clickhouse-go/v2/lib/column"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/warehouserows"
)

// bindings collects the values of one warehouse query. Each method returns the
// SQL that stands for its value, so no value is ever part of the query's text.
type bindings struct {
	params clickhouse.Parameters
	tables []*ext.Table
	err    error
}

func (q *bindings) param(kind, value string) string {
	if q.params == nil {
		q.params = clickhouse.Parameters{}
	}
	name := "p" + strconv.Itoa(len(q.params))
	q.params[name] = value
	return "{" + name + ":" + kind + "}"
}

// text travels as hexadecimal, because the driver does not escape parameters.
func (q *bindings) text(s string) string {
	return "unhex(" + q.param("String", hex.EncodeToString([]byte(s))) + ")"
}

func (q *bindings) int(n int64) string { return q.param("Int64", strconv.FormatInt(n, 10)) }

func (q *bindings) uint(n uint64) string { return q.param("UInt64", strconv.FormatUint(n, 10)) }

// during is the condition that a row's quarter hour starts within r.
func (q *bindings) during(r Range) string {
	return "quarter >= toDateTime(" + q.int(r.FromUS/1e6) + ", 'UTC') AND quarter < toDateTime(" + q.int(r.ToUS/1e6) + ", 'UTC')"
}

// between is the condition that a record ended within r.
func (q *bindings) between(r Range) string {
	return q.during(r.Quarters()) + ` AND time_us >= ` + q.int(r.FromUS) + ` AND time_us < ` + q.int(r.ToUS)
}

// table sends rows beside the query, where no limit on a query's size applies.
// Each column is "name Type".
func (q *bindings) table(rows int, row func(i int) []any, columns ...string) string {
	var defs []func(*ext.Table) error
	for _, c := range columns {
		name, kind, _ := strings.Cut(c, " ")
		defs = append(defs, ext.Column(name, column.Type(kind)))
	}
	name := "list" + strconv.Itoa(len(q.tables))
	t, err := ext.NewTable(name, defs...)
	for i := 0; i < rows && err == nil; i++ {
		err = t.Append(row(i)...)
	}
	if err != nil {
		q.err = err
	}
	q.tables = append(q.tables, t)
	return name
}

// names is a set of strings, to follow IN.
func (q *bindings) names(names []string) string {
	return q.table(len(names), func(i int) []any { return []any{names[i]} }, "name String")
}

// ofStream is the seq that a record's stream has in a map.
func (q *bindings) ofStream(seqs map[string]uint64, otherwise uint64) string {
	ids := slices.Collect(maps.Keys(seqs))
	list := q.table(len(ids), func(i int) []any { return []any{ids[i], seqs[ids[i]]} }, "name String", "value UInt64")
	column := func(name string) string {
		return "(SELECT groupArray(" + name + ") FROM (SELECT * FROM " + list + " ORDER BY name))"
	}
	return "transform(stream, " + column("name") + ", " + column("value") + ", " + q.uint(otherwise) + ")"
}

// quantity is a rollup's amount of a meter. One that the row lacks has the index 0, where an array has its type's zero.
func (q *bindings) quantity(meter string) string {
	if builtIn(meter) {
		return meter
	}
	return "meter_values[indexOf(meter_names, " + q.text(meter) + ")]"
}

func builtIn(meter string) bool { return meter == "requests" || meter == "units" || meter == "bytes" }

// inQuarters is the condition that a row's quarter hour is one of these.
func (q *bindings) inQuarters(quartersUS []int64) string {
	list := q.table(len(quartersUS), func(i int) []any { return []any{uint32(quartersUS[i] / 1e6)} }, "start UInt32")
	return "quarter IN (SELECT toDateTime(start, 'UTC') FROM " + list + ")"
}

// inGenerations is the condition that a rollup row is of these quarters' current generations.
func (q *bindings) inGenerations(quarters []quarter) string {
	list := q.table(len(quarters), func(i int) []any {
		return []any{uint32(quarters[i].startUS / 1e6), quarters[i].generation}
	}, "start UInt32", "number UInt64")
	return "(quarter, generation) IN (SELECT toDateTime(start, 'UTC'), number FROM " + list + ")"
}

func (q *bindings) attach(ctx context.Context) context.Context {
	return clickhouse.Context(ctx, clickhouse.WithParameters(q.params), clickhouse.WithExternalTable(q.tables...),
		// A user's profile may have joins fill in NULL, where these queries expect zero.
		clickhouse.WithSettings(clickhouse.Settings{"join_use_nulls": 0}))
}

// quarterUS selects the quarter column in the unit that Go code uses.
const quarterUS = "toInt64(quarter) * 1000000"

// ask runs a warehouse query and calls each on every row.
func (b *Books) ask(ctx context.Context, q *bindings, query string, each func(driver.Rows) error) error {
	if q.err != nil {
		return q.err
	}
	return warehouserows.Each(q.attach(ctx), b.warehouse, query, each)
}

// tell runs a warehouse statement that returns no rows.
func (b *Books) tell(ctx context.Context, q *bindings, statement string) error {
	if q.err != nil {
		return q.err
	}
	return b.warehouse.Exec(q.attach(ctx), statement)
}

// oneMoment makes a transaction's reads agree with each other.
var oneMoment = &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}

// bits scans a BIGINT that stores the bits of a uint64.
type bits struct{ into *uint64 }

func (s bits) Scan(value any) error {
	n, ok := value.(int64)
	if !ok {
		return fmt.Errorf("%T is not a BIGINT", value)
	}
	*s.into = uint64(n)
	return nil
}
