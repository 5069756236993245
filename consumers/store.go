package consumers

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/schemas"
)

// batch is decoded messages. Storing it twice is the same as storing it once.
type batch struct {
	records []schemas.Record
	sources []*kgo.Record // of records
	seals   []schemas.Note
	reports []schemas.Note
	dead    []deadLetter
}

func decode(messages []*kgo.Record) *batch {
	b := &batch{records: make([]schemas.Record, 0, len(messages)), sources: make([]*kgo.Record, 0, len(messages))}
	for _, m := range messages {
		var err error
		if m.Topic == schemas.NotesTopic {
			err = b.addNote(m)
		} else {
			err = b.addRecord(m)
		}
		if err != nil {
			b.dead = append(b.dead, deadLetter{message: m, cause: err.Error()})
		}
	}
	return b
}

func (b *batch) addRecord(m *kgo.Record) error {
	n := len(b.records)
	if err := b.records[:n+1][n].Decode(m.Value); err != nil {
		return err
	}
	b.records, b.sources = b.records[:n+1], append(b.sources, m)
	return nil
}

func (b *batch) addNote(m *kgo.Record) error {
	var n schemas.Note
	if err := n.Decode(m.Value); err != nil {
		return err
	}
	if n.Seal != nil {
		b.seals = append(b.seals, n)
	} else {
		b.reports = append(b.reports, n)
	}
	return nil
}

// Store takes in messages as [Books.Consume] does, for a caller that has them in hand.
func (b *Books) Store(ctx context.Context, messages []*kgo.Record) error {
	b.paused.RLock()
	defer b.paused.RUnlock()
	_, err := b.store(ctx, decode(messages))
	return err
}

// store writes to the warehouse first and to the control store after, so that
// the control store never speaks of something that the warehouse lacks. It
// returns the messages that it had to set aside.
func (b *Books) store(ctx context.Context, in *batch) ([]deadLetter, error) {
	if err := b.insertRecords(ctx, in.records); err != nil {
		return nil, err
	}
	if err := b.insertReports(ctx, in.reports); err != nil {
		return nil, err
	}
	touched := map[int64]bool{}
	for i := range in.records {
		touched[schemas.QuarterOf(in.records[i].TimeUS)] = true
	}
	var late []deadLetter
	err := b.transact(ctx, nil, func(tx *sql.Tx) error {
		// Seals before days, as accept locks them, or PostgreSQL finds a deadlock.
		if err := storeSeals(ctx, tx, in.seals); err != nil {
			return err
		}
		frozen, err := b.markChanged(ctx, tx, slices.Collect(maps.Keys(touched)))
		if err != nil {
			return err
		}
		late, err = lateRecords(ctx, tx, in, frozen)
		return err
	})
	if err != nil {
		return nil, err
	}
	if len(in.dead)+len(late) > 0 {
		b.log.Warn("messages were set aside; see `tollbook deadletters list`", "undecodable", len(in.dead), "for_frozen_days", len(late))
	}
	dead := slices.Concat(in.dead, late)
	return dead, b.insertDeadLetters(ctx, dead)
}

// lateRecords returns the records that came for frozen days, other than
// redeliveries of what those days' rollups already hold.
func lateRecords(ctx context.Context, tx *sql.Tx, in *batch, frozen map[int64]bool) (late []deadLetter, err error) {
	sealed := map[int64]map[cellKey]cell{}
	for i := range in.records {
		r := &in.records[i]
		day, start := dayOf(r.TimeUS), schemas.QuarterOf(r.TimeUS)
		if !frozen[day] {
			continue
		}
		if sealed[day] == nil {
			if sealed[day], err = loadCells(ctx, tx, `quarter_us >= $1 AND quarter_us < $2`, day, day+dayUS); err != nil {
				return nil, err
			}
		}
		if c := sealed[day][cellKey{start, r.Stream}]; r.Seq < c.FromSeq || r.Seq > c.ToSeq {
			at := time.UnixMicro(start).UTC()
			late = append(late, deadLetter{message: in.sources[i], quarantined: &at, cause: "quarantined: " + at.Format(time.DateOnly) + " is frozen"})
		}
	}
	return late, nil
}

// blockRows is how many of an insert's rows are sent at a time. So few stay in the
// processor's cache while each column is read from them, and the driver's buffers
// are used again. ClickHouse still makes one part of them all. It answers each
// block, and the driver reads nothing until the end, so blocks must be few.
func blockRows(rows int) int { return min(rows, max(2048, rows/24)) }

// namedColumn is one column of an insert.
type namedColumn struct {
	name string
	rows int
	// block returns a slice of the values from a row on, which the next call overwrites.
	block func(from int) any
}

func columnOf[Row, Value any](name string, rows []Row, value func(Row) Value) namedColumn {
	values := make([]Value, blockRows(len(rows)))
	return namedColumn{name, len(rows), func(from int) any {
		block := values[:min(len(values), len(rows)-from)]
		for i := range block {
			block[i] = value(rows[from+i])
		}
		return block
	}}
}

// insert returns nil only once ClickHouse has acknowledged the rows.
func (b *Books) insert(ctx context.Context, table string, columns ...namedColumn) error {
	// The driver's Flush does not heed ctx. One that a stalled server holds up is
	// left behind, and gives up its insert when the server or the connection moves.
	done := make(chan error, 1)
	go func() { done <- b.sendBlocks(ctx, table, columns) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("inserting into %s: %w", table, ctx.Err())
	}
}

func (b *Books) sendBlocks(ctx context.Context, table string, columns []namedColumn) error {
	names := make([]string, len(columns))
	for i, c := range columns {
		names[i] = c.name
	}
	ctx = clickhouse.Context(ctx, clickhouse.WithSettings(clickhouse.Settings{
		// The driver builds a LowCardinality column by reflection, a value at a
		// time. This has it send plain strings, which the server converts far faster.
		"low_cardinality_allow_in_native_format": 0,
		// Folding copies within a block would take a third of the insert, and every read folds them anyway.
		"optimize_on_insert": 0,
	}))
	block, err := b.warehouse.PrepareBatch(ctx, "INSERT INTO "+table+" ("+strings.Join(names, ", ")+")")
	if err != nil {
		return fmt.Errorf("inserting into %s: %w", table, err)
	}
	defer func() { _ = block.Abort() }() // Close would store what was flushed
	for from := 0; from < columns[0].rows; from += blockRows(columns[0].rows) {
		for i, c := range columns {
			if err := block.Column(i).Append(c.block(from)); err != nil {
				return fmt.Errorf("inserting into %s.%s: %w", table, c.name, err)
			}
		}
		if err := cmp.Or(block.Flush(), ctx.Err()); err != nil {
			return fmt.Errorf("inserting into %s: %w", table, err)
		}
	}
	if err := block.Send(); err != nil {
		return fmt.Errorf("inserting into %s: %w", table, err)
	}
	return nil
}

func (b *Books) insertRecords(ctx context.Context, records []schemas.Record) error {
	type rec = *schemas.Record
	sorted := make([]rec, len(records))
	for i := range records {
		sorted[i] = &records[i]
	}
	slices.SortFunc(sorted, func(a, b rec) int { return cmp.Compare(dayOf(a.TimeUS), dayOf(b.TimeUS)) })
	earliness := uint64(schemas.MaxTimeUS/1000 - b.now().UnixMilli())
	for _, rows := range byDays(sorted, func(r rec) int64 { return r.TimeUS }) {
		err := b.insert(ctx, "records",
			columnOf("quarter", rows, func(r rec) int64 { return schemas.QuarterOf(r.TimeUS) / 1e6 }),
			columnOf("stream", rows, func(r rec) string { return r.Stream }),
			columnOf("seq", rows, func(r rec) uint64 { return r.Seq }),
			columnOf("fingerprint", rows, func(r rec) uint32 { return uint32(r.Hash()) }),
			columnOf("time_us", rows, func(r rec) int64 { return r.TimeUS }),
			columnOf("duration_us", rows, func(r rec) uint64 { return r.DurationUS }),
			columnOf("tenant", rows, func(r rec) string { return r.Tenant }),
			columnOf("application", rows, func(r rec) string { return r.Application }),
			columnOf("credential", rows, func(r rec) string { return r.Credential }),
			columnOf("plan", rows, func(r rec) string { return r.Plan }),
			columnOf("tier", rows, func(r rec) string { return string(r.Tier) }),
			columnOf("service", rows, func(r rec) string { return r.Service }),
			columnOf("api", rows, func(r rec) string { return r.API }),
			columnOf("verdict", rows, func(r rec) string { return string(r.Verdict) }),
			columnOf("scope", rows, func(r rec) string { return string(r.Scope) }),
			columnOf("policy", rows, func(r rec) string { return r.Policy }),
			columnOf("shadow", rows, func(r rec) []string { return r.Shadow }),
			columnOf("degraded", rows, func(r rec) bool { return r.Degraded }),
			columnOf("units", rows, func(r rec) uint64 { return r.Units }),
			columnOf("meter_names", rows, func(r rec) []string { return r.MeterNames(nil) }),
			columnOf("meter_values", rows, meterValues),
			columnOf("status", rows, func(r rec) uint16 { return uint16(r.Status) }),
			columnOf("bytes", rows, func(r rec) uint64 { return r.Bytes }),
			columnOf("retry_after_ms", rows, func(r rec) uint64 { return r.RetryAfterMS }),
			columnOf("unbilled", rows, func(r rec) bool { return r.Unbilled }),
			columnOf("node", rows, func(r rec) string { return r.Node }),
			columnOf("region", rows, func(r rec) string { return r.Region }),
			columnOf("snapshot", rows, func(r rec) uint64 { return r.Snapshot }),
			columnOf("request_id", rows, func(r rec) string { return r.RequestID }),
			columnOf("earliness_ms", rows, func(rec) uint64 { return earliness }))
		if err != nil {
			return err
		}
	}
	return nil
}

func meterValues(r *schemas.Record) (values []uint64) {
	for _, name := range r.MeterNames(nil) {
		values = append(values, r.Meters[name])
	}
	return values
}

func (b *Books) insertReports(ctx context.Context, notes []schemas.Note) error {
	if len(notes) == 0 {
		return nil
	}
	type count struct {
		*schemas.Count
		note     *schemas.Note
		position uint32
	}
	var counts []count
	for i := range notes {
		for j := range notes[i].Report.Counts {
			counts = append(counts, count{&notes[i].Report.Counts[j], &notes[i], uint32(j)})
		}
	}
	slices.SortFunc(counts, func(a, b count) int { return cmp.Compare(a.QuarterUS, b.QuarterUS) })
	for _, rows := range byDays(counts, func(c count) int64 { return c.QuarterUS }) {
		err := b.insert(ctx, "counts",
			columnOf("quarter", rows, func(c count) int64 { return c.QuarterUS / 1e6 }),
			columnOf("stream", rows, func(c count) string { return c.note.Stream }),
			columnOf("report", rows, func(c count) uint64 { return c.note.Report.Number }),
			columnOf("part", rows, func(c count) uint32 { return c.note.Report.Part }),
			columnOf("position", rows, func(c count) uint32 { return c.position }),
			columnOf("scope", rows, func(c count) string { return string(c.Scope) }),
			columnOf("policy", rows, func(c count) string { return c.Policy }),
			columnOf("tenant", rows, func(c count) string { return c.Tenant }),
			columnOf("application", rows, func(c count) string { return c.Application }),
			columnOf("credential", rows, func(c count) string { return c.Credential }),
			columnOf("plan", rows, func(c count) string { return c.Plan }),
			columnOf("service", rows, func(c count) string { return c.Service }),
			columnOf("api", rows, func(c count) string { return c.API }),
			columnOf("meter", rows, func(c count) string { return c.Meter }),
			columnOf("rate", rows, func(c count) uint64 { return c.Rate }),
			columnOf("per_us", rows, func(c count) int64 { return c.PerUS }),
			columnOf("burst", rows, func(c count) uint64 { return c.Burst }),
			columnOf("ceiling", rows, func(c count) uint64 { return c.Ceiling }),
			columnOf("period_from_us", rows, func(c count) int64 { return c.PeriodFromUS }),
			columnOf("period_to_us", rows, func(c count) int64 { return c.PeriodToUS }),
			columnOf("admitted", rows, func(c count) uint64 { return c.Admitted }),
			columnOf("refused", rows, func(c count) uint64 { return c.Refused }))
		if err != nil {
			return err
		}
	}
	return b.insert(ctx, "counter_reports",
		columnOf("stream", notes, func(n schemas.Note) string { return n.Stream }),
		columnOf("report", notes, func(n schemas.Note) uint64 { return n.Report.Number }),
		columnOf("part", notes, func(n schemas.Note) uint32 { return n.Report.Part }),
		columnOf("parts", notes, func(n schemas.Note) uint32 { return n.Report.Parts }),
		columnOf("from_us", notes, func(n schemas.Note) int64 { return n.Report.FromUS }),
		columnOf("to_us", notes, func(n schemas.Note) int64 { return n.Report.ToUS }))
}
