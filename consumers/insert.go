package consumers

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/ClickHouse/ch-go/proto"
	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/lib/column"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
)

// blockRows is how many of an insert's rows are sent at a time. So few stay in the
// processor's cache while each column is read from them, and the driver's buffers
// are used again. ClickHouse still makes one part of them all.
const blockRows = 2048

// field fills one column of a block from its rows. It keeps buffers, and so serves one insert at a time.
type field[Row any] struct {
	name string
	fill func(into column.Interface, rows []Row) error
}

func scalar[Row, Value any](name string, value func(*Row) Value) field[Row] {
	var values []Value
	return field[Row]{name, func(into column.Interface, rows []Row) error {
		values = slices.Grow(values[:0], len(rows))[:len(rows)]
		for i := range rows {
			values[i] = value(&rows[i])
		}
		_, err := into.Append(values)
		return err
	}}
}

// array appends a row at a time, since the driver walks a slice of slices by reflection.
func array[Row, Item any](name string, items func(*Row) []Item) field[Row] {
	return field[Row]{name, func(into column.Interface, rows []Row) (err error) {
		for i := 0; i < len(rows) && err == nil; i++ {
			err = into.AppendRow(items(&rows[i]))
		}
		return err
	}}
}

// label fills a LowCardinality(String). The driver would build its dictionary by
// reflection, a value at a time, so the column is encoded here for it to read whole.
func label[Row any](name string, value func(*Row) string) field[Row] {
	var (
		words   proto.ColStr
		encoded proto.Buffer
		source  bytes.Reader
		reader  *proto.Reader
		keys    = map[string]uint16{} // a block has too few rows to run out
		labels  = proto.ColLowCardinalityRaw{Index: &words, Key: proto.KeyUInt16}
	)
	return field[Row]{name, func(into column.Interface, rows []Row) error {
		labels.Reset()
		clear(keys)
		var last string
		var key uint16
		for i := range rows {
			if word := value(&rows[i]); i == 0 || word != last {
				var known bool
				if key, known = keys[word]; !known {
					key = uint16(words.Rows())
					keys[word] = key
					words.Append(word)
				}
				last = word
			}
			labels.Keys16.Append(key)
		}
		encoded.Reset()
		labels.EncodeColumn(&encoded)
		if source.Reset(encoded.Buf); reader == nil {
			reader = proto.NewReader(&source)
		}
		return into.Decode(reader, len(rows))
	}}
}

// insert returns nil only once ClickHouse has acknowledged the rows, which come
// at most blockRows at a time. After an error it may still be reading them.
func insert[Row any](ctx context.Context, warehouse driver.Conn, table string, blocks iter.Seq[[]Row], fields ...field[Row]) (err error) {
	// The driver's Flush does not heed ctx. One that a stalled server holds up is
	// left behind, and gives up its insert when the server or the connection moves.
	done := make(chan error, 1)
	go func() { done <- sendBlocks(ctx, warehouse, table, blocks, fields) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("inserting into %s: %w", table, err)
	}
	return nil
}

var insertSettings = clickhouse.Settings{
	// Folding copies within a block would take a third of the insert, and every read folds them anyway.
	"optimize_on_insert": 0,
	// An import's lines may be of any days, and the default refuses over 100.
	"max_partitions_per_insert_block": 0,
	// The server would answer each block, and the driver reads nothing until the end.
	"send_profile_events": 0,
	// At 0 the server would ask for plain strings where label sends a dictionary.
	"low_cardinality_allow_in_native_format": 1,
}

func sendBlocks[Row any](ctx context.Context, warehouse driver.Conn, table string, blocks iter.Seq[[]Row], fields []field[Row]) (err error) {
	names := make([]string, len(fields))
	for i, f := range fields {
		names[i] = f.name
	}
	var batch driver.Batch
	defer func() {
		if batch != nil {
			_ = batch.Abort() // Close would store what was flushed
		}
	}()
	for rows := range blocks {
		if batch == nil {
			batch, err = warehouse.PrepareBatch(clickhouse.Context(ctx, clickhouse.WithSettings(insertSettings)),
				"INSERT INTO "+table+" ("+strings.Join(names, ", ")+")")
			if err != nil {
				return err
			}
		}
		for i, into := range batch.Columns() {
			if err := fields[i].fill(into, rows); err != nil {
				return fmt.Errorf("column %s: %w", names[i], err)
			}
		}
		if err := cmp.Or(batch.Flush(), ctx.Err()); err != nil {
			return err
		}
	}
	if batch == nil {
		return nil
	}
	return batch.Send()
}
