package consumers

import (
	"context"
	"iter"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

func (b *Books) insertRecords(ctx context.Context, blocks iter.Seq[[]schemas.Record]) error {
	type rec = *schemas.Record
	earliness := uint64(schemas.MaxTimeUS/1000 - b.now().UnixMilli())
	return insert(ctx, b.warehouse, "records", blocks,
		scalar("quarter", func(r rec) int64 { return schemas.QuarterOf(r.TimeUS) / 1e6 }),
		label("stream", func(r rec) string { return r.Stream }),
		scalar("seq", func(r rec) uint64 { return r.Seq }),
		scalar("fingerprint", func(r rec) uint32 { return uint32(r.Hash()) }),
		scalar("time_us", func(r rec) int64 { return r.TimeUS }),
		scalar("duration_us", func(r rec) uint64 { return r.DurationUS }),
		scalar("tenant", func(r rec) string { return r.Tenant }),
		scalar("application", func(r rec) string { return r.Application }),
		scalar("credential", func(r rec) string { return r.Credential }),
		label("plan", func(r rec) string { return r.Plan }),
		label("tier", func(r rec) string { return string(r.Tier) }),
		label("service", func(r rec) string { return r.Service }),
		label("api", func(r rec) string { return r.API }),
		label("verdict", func(r rec) string { return string(r.Verdict) }),
		label("scope", func(r rec) string { return string(r.Scope) }),
		label("policy", func(r rec) string { return r.Policy }),
		array("shadow", func(r rec) []string { return r.Shadow }),
		scalar("degraded", func(r rec) bool { return r.Degraded }),
		scalar("units", func(r rec) uint64 { return r.Units }),
		array("meter_names", func(r rec) []string { return r.MeterNames(nil) }),
		array("meter_values", meterValues),
		scalar("status", func(r rec) uint16 { return uint16(r.Status) }),
		scalar("bytes", func(r rec) uint64 { return r.Bytes }),
		scalar("retry_after_ms", func(r rec) uint64 { return r.RetryAfterMS }),
		scalar("unbilled", func(r rec) bool { return r.Unbilled }),
		label("node", func(r rec) string { return r.Node }),
		label("region", func(r rec) string { return r.Region }),
		scalar("snapshot", func(r rec) uint64 { return r.Snapshot }),
		scalar("request_id", func(r rec) string { return r.RequestID }),
		scalar("earliness_ms", func(rec) uint64 { return earliness }))
}

func meterValues(r *schemas.Record) (values []uint64) {
	for _, name := range r.MeterNames(nil) {
		values = append(values, r.Meters[name])
	}
	return values
}

// insertReports stores the counts first, since a row of counter_reports says that they are there.
func (b *Books) insertReports(ctx context.Context, notes []schemas.Note) error {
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
	err := insert(ctx, b.warehouse, "counts", slices.Chunk(counts, blockRows),
		scalar("quarter", func(c *count) int64 { return c.QuarterUS / 1e6 }),
		label("stream", func(c *count) string { return c.note.Stream }),
		scalar("report", func(c *count) uint64 { return c.note.Report.Number }),
		scalar("part", func(c *count) uint32 { return c.note.Report.Part }),
		scalar("position", func(c *count) uint32 { return c.position }),
		label("scope", func(c *count) string { return string(c.Scope) }),
		label("policy", func(c *count) string { return c.Policy }),
		scalar("tenant", func(c *count) string { return c.Tenant }),
		scalar("application", func(c *count) string { return c.Application }),
		scalar("credential", func(c *count) string { return c.Credential }),
		label("plan", func(c *count) string { return c.Plan }),
		label("service", func(c *count) string { return c.Service }),
		label("api", func(c *count) string { return c.API }),
		label("meter", func(c *count) string { return c.Meter }),
		scalar("rate", func(c *count) uint64 { return c.Rate }),
		scalar("per_us", func(c *count) int64 { return c.PerUS }),
		scalar("burst", func(c *count) uint64 { return c.Burst }),
		scalar("ceiling", func(c *count) uint64 { return c.Ceiling }),
		scalar("period_from_us", func(c *count) int64 { return c.PeriodFromUS }),
		scalar("period_to_us", func(c *count) int64 { return c.PeriodToUS }),
		scalar("admitted", func(c *count) uint64 { return c.Admitted }),
		scalar("refused", func(c *count) uint64 { return c.Refused }))
	if err != nil {
		return err
	}
	return insert(ctx, b.warehouse, "counter_reports", slices.Chunk(notes, blockRows),
		scalar("stream", func(n *schemas.Note) string { return n.Stream }),
		scalar("report", func(n *schemas.Note) uint64 { return n.Report.Number }),
		scalar("part", func(n *schemas.Note) uint32 { return n.Report.Part }),
		scalar("parts", func(n *schemas.Note) uint32 { return n.Report.Parts }),
		scalar("from_us", func(n *schemas.Note) int64 { return n.Report.FromUS }),
		scalar("to_us", func(n *schemas.Note) int64 { return n.Report.ToUS }))
}
