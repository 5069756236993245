package reconcile

import (
	"context"
	"encoding/hex"
	"fmt"
	"strconv"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/ClickHouse/clickhouse-go/v2/ext"
	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/warehouserows"
	"github.com/tollbook/tollbook/schemas"
)

// source reads the counts and records of one report from the warehouse.
type source struct {
	warehouse driver.Conn
	consumers.Range
	tenant string

	// What survey found:

	sinceUS           int64 // the start of the range, or of the earliest ceiling period that reaches into it
	lastUS            int64 // no request that was decided in the range ended after it
	hasOwn, hasShared bool  // counters of one tenant, and of several
	metered           bool
	counts            uint64
}

// countsPerSort bounds a sort, whose memory grows with the runs that it has
// spilled. Beyond it, tenants are read in several turns. Only tests change it.
var countsPerSort uint64 = 7_000_000

// Pieces of SQL. The parameters are bound by ask.
const (
	decidedUS = `time_us - toInt64(duration_us)`
	from      = `toDateTime(intDiv({from:Int64}, 1000000), 'UTC')`
	to        = `toDateTime(intDiv({to:Int64}, 1000000), 'UTC')`
	since     = `toDateTime(intDiv({since:Int64}, 1000000), 'UTC')`
	last      = `toDateTime(intDiv({last:Int64}, 1000000), 'UTC')`
)

func (s *source) ofTenant() string {
	if s.tenant == "" {
		return ""
	}
	return ` AND tenant = unhex({tenant:String})`
}

// ask runs a query and calls each on every row.
func (s *source) ask(ctx context.Context, query string, each func(driver.Rows) error, tables ...*ext.Table) error {
	// A sort that spills holds one block and one buffer of each spilled run, so both are small.
	return s.askInBlocks(ctx, 4096, query, each, tables...)
}

func (s *source) askInBlocks(ctx context.Context, block int, query string, each func(driver.Rows) error, tables ...*ext.Table) error {
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	return warehouserows.Each(clickhouse.Context(ctx,
		clickhouse.WithExternalTable(tables...),
		clickhouse.WithParameters(clickhouse.Parameters{
			"from": number(s.FromUS), "to": number(s.ToUS), "since": number(s.sinceUS), "last": number(s.lastUS),
			// Text travels as hexadecimal, because the driver does not escape parameters.
			"tenant": hex.EncodeToString([]byte(s.tenant)), "overflow": hex.EncodeToString([]byte(rules.OverflowPrefix)),
		}),
		clickhouse.WithSettings(clickhouse.Settings{
			"max_bytes_before_external_sort": 96 << 20, "max_bytes_before_external_group_by": 256 << 20,
			"max_block_size": block, "temporary_files_buffer_size": 128 << 10, "join_use_nulls": 0,
			"max_threads": 2, "do_not_merge_across_partitions_select_final": 1,
		})), s.warehouse, query, each)
}

// survey finds how much must be read. Duplicates cannot change the report, so it does without FINAL.
func (s *source) survey(ctx context.Context) error {
	return s.ask(ctx, `
		SELECT count(), toBool(max(tenant != '')), toBool(max(tenant = '')), toBool(max(meter != '')),
			least({from:Int64}, ifNull(minOrNullIf(period_from_us, period_to_us != 0), {from:Int64})),
			greatest({to:Int64} - 1, ifNull((
				SELECT max(time_us) FROM records WHERE quarter >= `+to+` AND `+decidedUS+` < {to:Int64}), 0))
		FROM counts WHERE quarter >= `+from+` AND quarter < `+to+s.ofTenant(),
		func(row driver.Rows) error {
			return row.Scan(&s.counts, &s.hasOwn, &s.hasShared, &s.metered, &s.sinceUS, &s.lastUS)
		})
}

// read gives w the counts and the allowed records in one order: by tenant, then
// by time, with each quarter hour's counts before its records. Rules that
// tenants share need all records in time order, and so a reading of their own.
//
// Tenants are told apart by a hash, which sorts much faster than a name. Two
// that collide are only walked together. Each row is packed into one string,
// because both the sort and the driver pay by the column.
func (s *source) read(ctx context.Context, w *walk, shared bool, turn, turns uint64) error {
	group, counters, tenant := `sipHash64(tenant)`, `tenant != ''`, `tenant`
	if shared {
		group, counters, tenant = `toUInt64(0)`, `tenant = ''`, `''`
	}
	among := s.ofTenant()
	if turns > 1 {
		among += fmt.Sprintf(` AND sipHash64(tenant) %% %d = %d`, turns, turn)
	}
	meters := `''`
	if s.metered {
		meters = `arrayStringConcat(arrayMap((name, n) -> concat(name, '\xFF', reinterpretAsFixedString(n)),
			arrayPushBack(meter_names, 'bytes'), arrayPushBack(meter_values, bytes)))`
	}
	var (
		at     struct{ group, moment uint64 }
		packed string
		into   = []any{&at.group, &at.moment, &packed}
	)
	err := s.ask(ctx, `
		SELECT grp, moment, packed FROM (
			SELECT `+group+` AS grp, toUInt64(quarter) * 2000000 AS moment, concat(`+
		packNumbers("report", "admitted", "refused", "rate", "per_us", "burst", "ceiling")+packTexts("stream")+
		packNumbers("period_from_us", "period_to_us")+
		packTexts("scope", "policy", "meter", "tenant", "application", "credential", "plan", "service", "api")+`'') AS packed
			FROM counts FINAL
			WHERE quarter >= `+since+` AND quarter < `+to+` AND (quarter >= `+from+` OR period_to_us > {from:Int64})
				AND `+counters+among+`
			UNION ALL
			SELECT `+group+`, toUInt64(`+decidedUS+`) * 2 + 1, concat(`+packNumbers("units", "snapshot")+
		packTexts(`if(degraded, '1', '')`, "stream", tenant, "application", "credential", "plan", "service", "api")+meters+`)
			FROM counted_records
			WHERE quarter >= `+since+` AND quarter <= `+last+` AND `+decidedUS+` >= {since:Int64} AND `+decidedUS+` < {to:Int64}
				AND verdict = 'allow'`+among+`)
		ORDER BY grp, moment`, func(row driver.Rows) error {
		if err := row.Scan(into...); err != nil {
			return err
		}
		timeUS := int64(at.moment / 2)
		w.moveTo(at.group, schemas.QuarterOf(timeUS))
		if at.moment%2 == 0 {
			c := unpackCount(packing(packed))
			w.count(&c)
		} else {
			a := unpackAdmission(packing(packed), timeUS)
			w.admit(&a)
		}
		return nil
	})
	w.endGroup()
	return err
}
