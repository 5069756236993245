package e2e

import (
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/consumers/topology"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

var (
	closeTenants = flag.Int("tenants", 1000, "how many tenants BenchmarkClose invoices")
	closeRecords = flag.Int("records", 1_000_000, "how many records their month has")
	closeDays    = flag.Int("billing-days", 1, "over how many billing days those tenants are spread")
	closeBooks   = flag.String("books", "", "a directory that keeps BenchmarkClose's generated month between runs")
)

// BenchmarkClose times `bill close` from its start to its exit, engines and proof
// included, on a month that is rolled up as a running server would have it. Its
// memory is the sum of both processes' peaks. The peer is the released version's close of the same month.
func BenchmarkClose(b *testing.B) {
	testengines.Need(b, "pgrep")
	dir := *closeBooks
	if dir == "" {
		dir = b.TempDir()
	}
	dir = filepath.Join(dir, fmt.Sprintf("%d-%d", *closeTenants, *closeRecords))
	if *closeDays > 1 {
		dir += fmt.Sprint("-", *closeDays)
	}
	generated := dir + ".generated"
	if _, err := os.Stat(generated); err != nil {
		generateMonth(b, dir, "")
		check(b, os.WriteFile(generated, nil, 0o600))
	}
	b.Run("current", func(b *testing.B) { benchmarkClose(b, "tollbook", dir, confirmNoNumbers) })
	b.Run("released", func(b *testing.B) { benchmarkClose(b, releasedProgram(b), dir, forgetLaterMigrations) })
}

// benchmarkClose has a program close copies of a data directory, each of which is first prepared for it.
func benchmarkClose(b *testing.B, program, dir string, prepare func(b *testing.B, dir string)) {
	var own, clickhouse float64
	for b.Loop() {
		b.StopTimer()
		copied := copyOfBooks(b, dir, prepare)
		b.StartTimer()
		p := newProcess(b, "bill", "close", "--period", "2015-05", "--data", copied).launchProgram(program)
		own, clickhouse = p.awaitPeaksMB()
		if !strings.Contains(p.output(), "2015-05 closed: "+human.Count(*closeTenants, "tenant")) {
			b.Fatal("not every tenant was closed")
		}
	}
	b.ReportMetric(b.Elapsed().Seconds()/float64(b.N), "s/close")
	b.ReportMetric(own+clickhouse, "peak-MB")
	b.ReportMetric(clickhouse, "clickhouse-MB")
}

// copyOfBooks copies a data directory in which nothing has been issued. Both stores are copied, since each remembers a close.
func copyOfBooks(b *testing.B, dir string, prepare func(b *testing.B, dir string)) string {
	copied := filepath.Join(b.TempDir(), "books")
	check(b, exec.CommandContext(b.Context(), "cp", "-a", dir, copied).Run())
	prepare(b, copied)
	syscall.Sync() // or the close's own syncs would wait for the copy
	return copied
}

func confirmNoNumbers(b *testing.B, dir string) {
	if _, code := tollbook(b, "bill", "confirm", "--last-invoice", "none", "--last-credit-note", "none", "--data", dir); code != 0 {
		b.Fatal("the copy's numbers were not confirmed")
	}
}

// forgetLaterMigrations lets the released version start on a data directory. Migrations only
// add, so it can use the tables as they are, but it refuses versions that it does not know.
func forgetLaterMigrations(b *testing.B, dir string) {
	control, err := engines.OpenSQLite(filepath.Join(dir, embedded.ControlFile))
	check(b, err)
	defer func() { check(b, control.Close()) }()
	for name, released := range map[string]int{"rules": 4, "consumers": 1, "billing": 1} {
		_, err := control.ExecContext(b.Context(), `DELETE FROM `+name+`_migrations WHERE version_id > $1`, released)
		check(b, err)
	}
	// It inserts pins without naming their columns, for which SQLite wants a value for each.
	_, err = control.ExecContext(b.Context(), `ALTER TABLE billing_pins DROP COLUMN checked_version`)
	check(b, err)
	engine, err := embedded.StartClickHouse(b.Context(), embedded.Options{Dir: dir})
	check(b, err)
	defer func() { check(b, engine.Close()) }()
	shards, err := topology.Open(engine.DSN(), control, slog.Default())
	check(b, err)
	defer func() { check(b, shards.Close()) }()
	check(b, shards.Conn().Exec(b.Context(), `ALTER TABLE schema_versions DELETE WHERE version > 1 SETTINGS mutations_sync = 1`))
}

// benchConfig has tenants in four time zones. One in ten changes plan in the middle of May.
func benchConfig(t testing.TB, tenants int) string {
	var text strings.Builder
	text.WriteString(`
anonymous: {plan: free}
plans:
  free: {}
  starter: {price: {currency: EUR, minimum: "10", charges: [{name: API calls, unit: "0.002", included: 100}]}}
  team:
    price:
      currency: USD
      base: "49.00"
      charges:
        - {name: API calls, model: graduated, tiers: [{up_to: 500, unit: "0"}, {up_to: 100000, unit: "0.004"}, {unit: "0.001"}]}
        - {name: Exports, meter: requests, api: POST /v1/exports, unit: "0.25", included: 2}
        - {name: Egress, meter: bytes, model: package, size: 1000000, amount: "0.09"}
tenants:
`)
	for i := range tenants {
		plan := "team"
		if i%10 == 0 {
			plan = "[{plan: starter}, {plan: team, from: 2015-05-15}]"
		}
		if *closeDays > 1 {
			plan += fmt.Sprint(", billing_day: ", 1+i%*closeDays)
		}
		fmt.Fprintf(&text, " t%d: {plan: %s, timezone: %s}\n", i, plan, []string{"UTC", "Europe/Oslo", "Asia/Tokyo", "America/Lima"}[i%4])
	}
	path := filepath.Join(t.TempDir(), "tollbook.yaml")
	check(t, os.WriteFile(path, []byte(text.String()), 0o600))
	return path
}

// generateMonth spreads records evenly over tenants, four routes and May 2015,
// which is the worst case: few of them share a row of the rollups. Each day is
// a stream, made inside ClickHouse and then sealed, proven and rolled up.
// edits, if given, is a REPLACE clause that changes the records.
func generateMonth(b *testing.B, dir, edits string) {
	check(b, os.RemoveAll(dir))
	if _, code := tollbook(b, "apply", benchConfig(b, *closeTenants), "--data", dir); code != 0 {
		b.Fatal("the config was refused")
	}
	engine, err := embedded.StartClickHouse(b.Context(), embedded.Options{Dir: dir})
	check(b, err)
	defer func() { check(b, engine.Close()) }()
	control, err := engines.OpenSQLite(filepath.Join(dir, embedded.ControlFile))
	check(b, err)
	defer func() { check(b, control.Close()) }()
	stores := consumerstest.Open(b, engine.DSN(), control, nil)
	warehouse := stores.Conn

	var total uint64
	for day := range 31 {
		from := time.Date(2015, 5, day+1, 0, 0, 0, 0, time.UTC)
		s := schemas.Stream{ID: fmt.Sprint("day", day), Kind: schemas.Import, FromUS: from.UnixMicro(), ToUS: from.AddDate(0, 0, 1).UnixMicro()}
		check(b, stores.Streams.Register(b.Context(), s))
		note := schemas.Note{V: 1, Stream: s.ID, Seal: generateDay(b, warehouse, s, (*closeRecords+day)/31, edits)}
		check(b, stores.Store.Put(b.Context(), []*kgo.Record{{Topic: schemas.NotesTopic, Value: note.AppendJSON(nil)}}))
		proof, err := stores.Prover.Prove(b.Context(), books.Range{FromUS: s.FromUS, ToUS: s.ToUS}, 0)
		if check(b, err); !proof.Complete {
			b.Fatalf("%s: %+v", from, proof.Gaps)
		}
		total += proof.Records
	}
	if total != uint64(*closeRecords) {
		b.Fatalf("%d records were proven", total)
	}
}

// generateDay writes one part, so that no merge follows, and returns its seal.
func generateDay(b *testing.B, warehouse driver.Conn, s schemas.Stream, records int, edits string) *schemas.Seal {
	exec := func(statement string, args ...any) {
		check(b, warehouse.Exec(b.Context(), fmt.Sprintf(statement, args...)))
	}
	exec(`CREATE TABLE staged AS records ENGINE = Memory`)
	defer exec(`DROP TABLE staged`)
	exec(`
		INSERT INTO staged (time_us, quarter, stream, seq, tenant, application, credential, plan, tier, service, api, verdict, units, status, bytes)
		SELECT %[2]d + intDiv(number * 86400000000, %[3]d) AS t, toDateTime(intDiv(t, 900000000) * 900, 'UTC'), '%[1]s', number + 1,
			concat('t', toString(cityHash64(t) %% %[4]d)), 'web', 'key', 'team', 'paid', 'orders',
			['GET /v1/orders', 'POST /v1/orders', 'GET /v1/search', 'POST /v1/exports'][1 + cityHash64(t, 1) %% 4], 'allow', 1,
			if(cityHash64(t, 2) %% 100 = 0, 500, 200), cityHash64(t, 3) %% 50000
		FROM numbers(%[3]d)`, s.ID, s.FromUS, records, *closeTenants)
	if edits != "" {
		exec(`CREATE TABLE edited AS staged`)
		exec(`INSERT INTO edited SELECT * %s FROM staged`, edits)
		exec(`DROP TABLE staged`)
		exec(`RENAME TABLE edited TO staged`)
	}
	// A row's fingerprint comes from its hash, which the query of the view counted_records computes.
	var hashed string
	check(b, warehouse.QueryRow(b.Context(), `SELECT replaceOne(as_select, 'distinct_records', 'staged') FROM system.tables WHERE name = 'counted_records'`).Scan(&hashed))
	exec(`INSERT INTO records SELECT * EXCEPT (hash) REPLACE (toUInt32(hash) AS fingerprint) FROM (%s)
		SETTINGS min_insert_block_size_rows = %d, min_insert_block_size_bytes = 0, optimize_on_insert = 0`, hashed, records)
	rows, err := warehouse.Query(b.Context(), `
		SELECT toInt64(quarter) * 1000000, min(seq), max(seq), count(), sum(units), sum(bytes), sum(hash)
		FROM (`+hashed+`) GROUP BY quarter ORDER BY quarter`)
	check(b, err)
	defer func() { _ = rows.Close() }()
	seal := &schemas.Seal{Number: 1, SeqRange: schemas.SeqRange{FromSeq: 1, ToSeq: uint64(records)}, Final: true}
	for rows.Next() {
		var q schemas.SealedQuarter
		check(b, rows.Scan(&q.QuarterUS, &q.FromSeq, &q.ToSeq, &q.Count, &q.Units, &q.Bytes, &q.Hash))
		seal.Quarters = append(seal.Quarters, q)
	}
	check(b, rows.Err())
	return seal
}
