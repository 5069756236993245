package reconcile_test

import (
	"database/sql"
	"encoding/json"
	"log/slog"
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

var ten = time.Date(2015, 5, 17, 10, 0, 0, 0, time.UTC)

// at is a time after ten o'clock.
func at(d time.Duration) time.Time { return ten.Add(d) }

func between(from, to time.Duration) books.Range {
	return books.Range{FromUS: at(from).UnixMicro(), ToUS: at(to).UnixMicro()}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func asJSON[T any](t testing.TB, value T) string {
	t.Helper()
	text, err := json.Marshal(value)
	check(t, err)
	return string(text)
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if g, w := asJSON(t, got), asJSON(t, want); g != w {
		t.Errorf("%s:\n got %s\nwant %s", what, g, w)
	}
}

// rig is the whole pipeline on embedded engines.
type rig struct {
	t      testing.TB
	set    testengines.Set
	books  *consumerstest.Books
	region string // of the next node
}

func newRig(t testing.TB) *rig { return rigOn(t, testengines.SQLite(t)) }

func rigOn(t testing.TB, control *sql.DB) *rig {
	t.Helper()
	r := &rig{t: t, set: testengines.Embedded(t)}
	r.set.Control = control
	r.books = consumerstest.Open(t, r.set.ClickHouse, control, nil)
	r.books.Start(t, r.set.Kafka)
	return r
}

func (r *rig) exec(query string) {
	r.t.Helper()
	check(r.t, r.books.Conn.Exec(r.t.Context(), query))
}

func (r *rig) run(span books.Range, opts reconcile.Options) reconcile.Report {
	r.t.Helper()
	opts.Wait = time.Minute
	report, err := reconcile.Run(r.t.Context(), r.books.Warehouse, r.books.Keeper, span, opts)
	check(r.t, err)
	return report
}

func (r *rig) all() reconcile.Report {
	r.t.Helper()
	return r.run(books.AllTime(), reconcile.Options{})
}

// clean fails unless the books tie out with neither drift nor overshoot.
func clean(t testing.TB, r reconcile.Report) {
	t.Helper()
	if !r.TiesOut() || r.Drift == nil || *r.Drift != 0 || r.Overshoot.Max != 0 || r.Overshoot.Windows == 0 {
		t.Errorf("want a clean report, got %s", asJSON(t, r))
	}
}

// verdict writes a report's verdict and the kinds of its exceptions.
func verdict(r reconcile.Report) string {
	text := string(r.Verdict) + ":"
	for _, e := range r.Exceptions {
		text += " " + string(e.Kind)
	}
	return text
}

// anonymous is a configuration that gives every caller these limits.
func anonymous(limits string) string {
	return "anonymous: {plan: free}\nplans: {free: {tier: free, limits: {" + limits + "}}}\n"
}

func compile(t testing.TB, number uint64, yaml string) *rules.Snapshot {
	t.Helper()
	cfg, _, err := config.Parse("test.yaml", []byte(yaml))
	check(t, err)
	snapshot, err := rules.Compile(number, cfg)
	check(t, err)
	return snapshot
}

// node is an enforcer and the stream that it writes, on a clock that the test gives.
type node struct {
	*rig
	*enforcer.Enforcer
	out        *producer.Backfill
	reportedUS int64
	endUS      int64
	status     int
	edit       func(*schemas.Record)
	tamper     func([]schemas.Count) []schemas.Count
}

func (r *rig) producerOptions() producer.Options {
	return producer.Options{Dir: r.t.TempDir(), Node: "gw", Kafka: r.set.Kafka, Registry: r.books.Streams, MaxBytes: 16 << 20, Logger: slog.New(slog.DiscardHandler)}
}

func (r *rig) node(kind schemas.StreamKind, yaml string, opts enforcer.Options) *node {
	r.t.Helper()
	stream := schemas.Stream{ID: schemas.NewStreamID(), Kind: kind, Node: "gw", Region: r.region, FromUS: ten.UnixMicro(), ToUS: ten.AddDate(0, 0, 401).UnixMicro()}
	out, err := producer.OpenBackfill(r.producerOptions(), stream, schemas.Verified{})
	check(r.t, err)
	r.t.Cleanup(out.Abandon)
	return &node{rig: r, Enforcer: enforcer.New(compile(r.t, 1, yaml), opts), out: out, reportedUS: stream.FromUS, endUS: stream.ToUS, status: 200}
}

func (r *rig) replay(yaml string) *node { return r.node(schemas.Replay, yaml, enforcer.Options{}) }

// send makes n requests at one moment.
func (n *node) send(client string, when time.Duration, requests int) {
	n.t.Helper()
	var d enforcer.Decision
	for range requests {
		n.Decide(&enforcer.Request{Client: client, Method: "GET", Path: "/"}, at(when), &d)
		record := schemas.Record{TimeUS: at(when).UnixMicro()}
		d.Fill(&record, n.status)
		if n.edit != nil {
			n.edit(&record)
		}
		d.Finish(&record)
		check(n.t, n.out.Append(n.t.Context(), &record))
	}
}

func (n *node) report(when time.Time) {
	n.t.Helper()
	counts := n.Report(when)
	if n.tamper != nil {
		counts = n.tamper(counts)
	}
	check(n.t, n.out.Report(n.reportedUS, when.UnixMicro(), counts))
	n.reportedUS = when.UnixMicro()
}

// stop reports, and waits until the warehouse holds the stream.
func (n *node) stop() {
	n.t.Helper()
	n.report(time.UnixMicro(n.endUS))
	check(n.t, n.out.Finish(n.t.Context()))
}
