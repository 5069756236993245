package billing

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// at reads a UTC date or an RFC 3339 time.
func at(text string) time.Time {
	if len(text) == len(time.DateOnly) {
		text += "T00:00:00Z"
	}
	t, err := time.Parse(time.RFC3339Nano, text)
	if err != nil {
		panic(err)
	}
	return t
}

// rig is a ledger on real engines, with a clock that stands still in 2016 until a test sets it.
type rig struct {
	*Ledger
	t       testing.TB
	ctx     context.Context
	dsn     string
	books   *consumerstest.Books
	nowUS   atomic.Int64
	streams int
}

func newRig(t testing.TB, db *sql.DB) *rig {
	t.Helper()
	r := &rig{t: t, ctx: t.Context(), dsn: testengines.ClickHouse(t)}
	r.set("2016-01-15")
	r.Ledger, r.books = r.open(r.dsn, db)
	return r
}

// open returns another process's ledger on the same stores.
func (r *rig) open(dsn string, db *sql.DB) (*Ledger, *consumerstest.Books) {
	now := func() time.Time { return time.UnixMicro(r.nowUS.Load()) }
	b := consumerstest.Open(r.t, dsn, db, now)
	plane, err := control.Open(r.ctx, db)
	check(r.t, err)
	l, err := Open(r.ctx, db, b.Warehouse, b.Keeper, plane.Rules, Options{Now: now})
	check(r.t, err)
	return l, b
}

func onSQLite(t *testing.T) *rig {
	t.Parallel()
	return newRig(t, testengines.SQLite(t))
}

// onPostgres is for a test that spends its time in ClickHouse, and whose statements other tests run on SQLite.
func onPostgres(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	test(t, newRig(t, testengines.PostgresDB(t)))
}

func onBothStores(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) { test(t, newRig(t, db)) })
}

func (r *rig) set(now string) { r.nowUS.Store(at(now).UnixMicro()) }

// apply stores a configuration at the rig's time, and deletes what it lacks.
func (r *rig) apply(yaml string) {
	r.t.Helper()
	cfg, _, err := config.Parse("test.yaml", []byte(yaml))
	check(r.t, err)
	_, err = r.rules.Apply(r.ctx, cfg, store.Options{Actor: "test", Now: r.opts.Now(), Prune: true})
	check(r.t, err)
}

// call is an allowed request of some units.
func call(tenant, when string, units uint64, edits ...func(*schemas.Record)) schemas.Record {
	r := schemas.Record{
		V: 1, TimeUS: at(when).UnixMicro(), Tenant: tenant, Application: "web", Credential: "key", API: "GET /v1/users",
		Verdict: schemas.Allow, Units: units, Status: 200, Bytes: 100,
	}
	for _, edit := range edits {
		edit(&r)
	}
	return r
}

// stream registers a stream of these records, and returns a message for each and then its final seal.
func (r *rig) stream(records ...schemas.Record) (messages []*kgo.Record) {
	r.t.Helper()
	r.streams++
	s := schemas.Stream{ID: fmt.Sprint("s", r.streams), Kind: schemas.Import, FromUS: schemas.MaxTimeUS}
	seal := schemas.Seal{Number: 1, SeqRange: schemas.SeqRange{FromSeq: 1, ToSeq: uint64(len(records))}, Final: true}
	for i, record := range records {
		record.Stream, record.Seq = s.ID, uint64(i+1)
		s.FromUS, s.ToUS = min(s.FromUS, record.TimeUS), max(s.ToUS, record.TimeUS+1)
		start := schemas.QuarterOf(record.TimeUS)
		j := slices.IndexFunc(seal.Quarters, func(q schemas.SealedQuarter) bool { return q.QuarterUS == start })
		if j < 0 {
			j, seal.Quarters = len(seal.Quarters), append(seal.Quarters, schemas.SealedQuarter{QuarterUS: start, SeqRange: schemas.SeqRange{FromSeq: record.Seq}})
		}
		seal.Quarters[j].ToSeq, seal.Quarters[j].Totals = record.Seq, seal.Quarters[j].Plus(record.Totals())
		messages = append(messages, consumerstest.Message(record))
	}
	check(r.t, r.books.Streams.Register(r.ctx, s))
	note := schemas.Note{V: 1, Stream: s.ID, Seal: &seal}
	return append(messages, &kgo.Record{Topic: schemas.NotesTopic, Value: note.AppendJSON(nil)})
}

func (r *rig) deliver(messages ...*kgo.Record) {
	r.t.Helper()
	check(r.t, r.books.Store.Put(r.ctx, messages))
}

func (r *rig) record(records ...schemas.Record) {
	r.t.Helper()
	r.deliver(r.stream(records...)...)
}

func (r *rig) close(p Period) Result {
	r.t.Helper()
	result, err := r.Close(r.ctx, CloseRequest{Period: p, Actor: "finance"})
	check(r.t, err)
	return result
}

// want compares invoices, each written as "tenant total currency" and then its corrections.
func (r *rig) want(invoices []Invoice, want ...string) {
	r.t.Helper()
	var got []string
	for _, inv := range invoices {
		text, sum := fmt.Sprintf("%s %s %s", inv.Tenant, inv.Total, inv.Currency), int64(0)
		for _, l := range inv.Lines {
			if sum += l.AmountMinor; l.Corrects != "" {
				text += fmt.Sprintf(" (%s for %s)", l.Amount, l.Corrects)
			}
		}
		if sum != inv.TotalMinor || inv.Altered {
			r.t.Errorf("%s: its lines sum to %d, and altered is %v", text, sum, inv.Altered)
		}
		got = append(got, text)
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("invoices:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// wantStatuses compares a result's tenants, written as "tenant=status".
func (r *rig) wantStatuses(result Result, want string) {
	r.t.Helper()
	var got []string
	for _, o := range result.Tenants {
		got = append(got, fmt.Sprintf("%s=%s", o.Tenant, o.Status))
	}
	if strings.Join(got, " ") != want {
		r.t.Fatalf("statuses are %s, want %s; gaps: %+v", got, want, result.Gaps)
	}
}

func (r *rig) explain(id string) Explanation {
	r.t.Helper()
	e, err := r.Explain(r.ctx, ExplainQuery{ID: id, Limit: 100})
	check(r.t, err)
	return e
}
