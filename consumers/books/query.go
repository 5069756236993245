package books

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/ext"
	"github.com/ClickHouse/clickhouse-go/v2/lib/column"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/schemas"
)

// ErrBadQuery marks a question that cannot be answered as it was asked.
var ErrBadQuery = errors.New("bad query")

// quarterUS selects the quarter column in the unit that Go code uses.
const quarterUS = "toInt64(quarter) * 1000000"

// query collects the values of one statement, and then runs it. A method that takes
// a value returns the SQL that stands for it, so no value is part of the statement's text.
type query struct {
	database
	params   clickhouse.Parameters
	settings clickhouse.Settings
	tables   []*ext.Table
	err      error // the first failure to fill a table
}

func (db database) newQuery() *query {
	// A user's profile may have joins fill in NULL, where these queries expect zero.
	return &query{database: db, params: clickhouse.Parameters{oneShardParam: "0"}, settings: clickhouse.Settings{"join_use_nulls": 0}}
}

func (q *query) attach(ctx context.Context) context.Context {
	return clickhouse.Context(ctx, clickhouse.WithParameters(q.params), clickhouse.WithExternalTable(q.tables...), clickhouse.WithSettings(q.settings))
}

// exec runs a statement that returns no rows.
func (q *query) exec(ctx context.Context, sql string) error {
	if q.err != nil {
		return q.err
	}
	return q.conn.Exec(q.attach(ctx), sql)
}

// each runs a query on all the shards, and calls scan on every row. A query can
// fail after its first rows, so they are an answer only if each returns nil.
func (q *query) each(ctx context.Context, sql string, scan func(driver.Rows) error) error {
	if q.err != nil {
		return q.err
	}
	layout, err := q.layout(ctx)
	if err != nil {
		return err
	} else if layout.Cluster != "" {
		return q.eachOnCluster(ctx, layout, sql, scan)
	}
	// The driver's Close reads a query to its end, unless it is cancelled first.
	ctx, cancel := context.WithCancel(q.attach(ctx))
	defer cancel()
	rows, err := q.conn.Query(ctx, sql)
	if err != nil {
		return fmt.Errorf("warehouse: %w", err)
	}
	for rows.Next() {
		if err := scan(rows); err != nil {
			cancel()
			_ = rows.Close() // it reports the cancellation
			return err
		}
	}
	if err := rows.Close(); err != nil {
		return fmt.Errorf("warehouse: %w", err)
	}
	return nil
}

// one runs a query that returns one row, and scans it.
func (q *query) one(ctx context.Context, sql string, into ...any) error {
	return q.each(ctx, sql, func(row driver.Rows) error { return row.Scan(into...) })
}

// collect scans each row of a query into the fields that into lists for a new T.
func collect[T any](ctx context.Context, q *query, sql string, into func(*T) []any) ([]T, error) {
	all := []T{}
	err := q.each(ctx, sql, func(row driver.Rows) error {
		all = append(all, *new(T))
		return row.Scan(into(&all[len(all)-1])...)
	})
	return all, err
}

func (q *query) param(kind, value string) string {
	name := "p" + strconv.Itoa(len(q.params))
	q.params[name] = value
	return "{" + name + ":" + kind + "}"
}

// text travels as hexadecimal, because the driver does not escape parameters.
func (q *query) text(s string) string {
	return "unhex(" + q.param("String", hex.EncodeToString([]byte(s))) + ")"
}

// textArray is an array of expressions that give texts.
func textArray(items []string) string {
	return `CAST([` + strings.Join(items, ", ") + `], 'Array(String)')`
}

// texts is an array of a few texts.
func (q *query) texts(values []string) string {
	items := make([]string, len(values))
	for i, value := range values {
		items[i] = q.text(value)
	}
	return textArray(items)
}

func (q *query) int(n int64) string { return q.param("Int64", strconv.FormatInt(n, 10)) }

func (q *query) uint(n uint64) string { return q.param("UInt64", strconv.FormatUint(n, 10)) }

// ints is an array whose items have the ClickHouse type kind.
func (q *query) ints(kind string, numbers []int64) string {
	texts := make([]string, len(numbers))
	for i, n := range numbers {
		texts[i] = strconv.FormatInt(n, 10)
	}
	return q.param("Array("+kind+")", "["+strings.Join(texts, ",")+"]")
}

// time is a DateTime, which has whole seconds, to compare the quarter column with.
func (q *query) time(us int64) string { return "toDateTime(" + q.int(us/1e6) + ", 'UTC')" }

// table makes a table that is sent beside the query, where no limit on a query's
// size applies. Each column is "name Type". add appends a row.
func (q *query) table(columns ...string) (name string, add func(row ...any)) {
	var defs []func(*ext.Table) error
	for _, c := range columns {
		name, kind, _ := strings.Cut(c, " ")
		defs = append(defs, ext.Column(name, column.Type(kind)))
	}
	name = "list" + strconv.Itoa(len(q.tables))
	t, err := ext.NewTable(name, defs...)
	q.tables, q.err = append(q.tables, t), cmp.Or(q.err, err)
	return name, func(row ...any) {
		if q.err == nil {
			q.err = t.Append(row...)
		}
	}
}

// names is a set of strings, to follow IN.
func (q *query) names(names []string) string {
	list, add := q.table("name String")
	for _, name := range names {
		add(name)
	}
	return list
}

// idArray is a constant array of one or more ids, none of which has a comma.
func (q *query) idArray(ids []string) string {
	return `splitByChar(',', ` + q.text(strings.Join(ids, ",")) + `)`
}

// seqTable is a table of a seq for each stream, in the columns id and last_seq.
func (q *query) seqTable(seqs map[string]uint64) string {
	list, add := q.table("id String", "last_seq UInt64")
	for stream, seq := range seqs {
		add(stream, seq)
	}
	return list
}

// seqOfStream is the seq that a record's stream has in seqs.
func (q *query) seqOfStream(seqs map[string]uint64, otherwise uint64) string {
	sorted := "FROM (SELECT * FROM " + q.seqTable(seqs) + " ORDER BY id)"
	return "transform(stream, (SELECT groupArray(id) " + sorted + "), (SELECT groupArray(last_seq) " + sorted + "), " + q.uint(otherwise) + ")"
}

// during is the condition that a row's quarter hour starts within r.
func (q *query) during(r Range) string {
	return "quarter >= " + q.time(r.FromUS) + " AND quarter < " + q.time(r.ToUS)
}

// endedIn is the condition that a record's time is within r. It does not narrow the quarter hours to read.
func (q *query) endedIn(r Range) string {
	return "time_us >= " + q.int(r.FromUS) + " AND time_us < " + q.int(r.ToUS)
}

// between is endedIn, and reads only the quarter hours that r touches.
func (q *query) between(r Range) string { return q.during(r.Quarters()) + " AND " + q.endedIn(r) }

// inQuarters is the condition that a row's quarter hour is one of these.
func (q *query) inQuarters(quartersUS []int64) string {
	return "quarter IN " + q.quarterList(quartersUS)
}

// quarterList is a set of the starts of quarter hours, to follow IN.
func (q *query) quarterList(quartersUS []int64) string {
	list, add := q.table("start UInt32")
	for _, startUS := range quartersUS {
		add(uint32(startUS / 1e6))
	}
	return "(SELECT toDateTime(start, 'UTC') FROM " + list + ")"
}

// inSeqs is the condition that a record is of one stream, and within a range of its seqs.
func (q *query) inSeqs(stream string, seqs schemas.SeqRange) string {
	return "stream = " + q.text(stream) + " AND seq BETWEEN " + q.uint(seqs.FromSeq) + " AND " + q.uint(seqs.ToSeq)
}

// equal takes a column and its value in turn, and gives " AND column = value" for each value that is not empty.
func (q *query) equal(columnsAndValues ...string) (sql string) {
	for i := 0; i < len(columnsAndValues); i += 2 {
		if value := columnsAndValues[i+1]; value != "" {
			sql += " AND " + columnsAndValues[i] + " = " + q.text(value)
		}
	}
	return sql
}
