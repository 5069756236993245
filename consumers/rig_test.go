package consumers

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/internal/testengines/leaks"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) {
	embedded.RunChild()
	leaks.Main(m, testengines.Run)
}

var (
	may17 = time.Date(2015, 5, 17, 10, 0, 0, 0, time.UTC)
	may   = between(may17.AddDate(0, 0, -16), may17.AddDate(0, 0, 15))
)

func between(from, to time.Time) Range { return Range{from.UnixMicro(), to.UnixMicro()} }

// rig is books on real engines, with a clock that starts after May 2015.
type rig struct {
	*Books
	t     *testing.T
	ctx   context.Context
	nowUS atomic.Int64
}

func newRig(t *testing.T, dsn string, control *sql.DB) *rig {
	t.Helper()
	warehouse, err := engines.OpenClickHouse(dsn)
	check(t, err)
	t.Cleanup(func() { _ = warehouse.Close() })
	r := &rig{t: t, ctx: t.Context()}
	r.nowUS.Store(may17.AddDate(0, 2, 0).UnixMicro())
	r.Books, err = Open(r.ctx, warehouse, control, Options{
		Now:    func() time.Time { return time.UnixMicro(r.nowUS.Add(1000)) },
		Logger: slog.New(slog.NewTextHandler(t.Output(), nil)),
	})
	check(t, err)
	return r
}

// onBothStores runs a test with SQLite and with PostgreSQL as the control store.
func onBothStores(t *testing.T, test func(*testing.T, *rig)) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) { test(t, newRig(t, testengines.ClickHouse(t), db)) })
}

func onSQLite(t *testing.T) *rig { return newRig(t, testengines.ClickHouse(t), testengines.SQLite(t)) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writer makes a stream's messages, so that a test can lose or spoil any of them.
type writer struct {
	id       string
	records  []schemas.Record
	sealed   schemas.Verified
	messages []*kgo.Record
}

func (r *rig) stream(id string) *writer {
	r.t.Helper()
	check(r.t, r.Register(r.ctx, schemas.Stream{ID: id, Kind: schemas.Live, Node: "gw-" + id, FromUS: may17.UnixMicro()}))
	return &writer{id: id}
}

func recordMessage(r schemas.Record) *kgo.Record {
	return &kgo.Record{Topic: schemas.AccessTopic, Key: []byte(r.Stream), Value: r.AppendJSON(nil)}
}

func (w *writer) add(at time.Time, edits ...func(*schemas.Record)) {
	r := schemas.Record{
		V: 1, Stream: w.id, Seq: uint64(len(w.records) + 1), TimeUS: at.UnixMicro(), Tenant: "contoso", API: "GET /v1/users",
		Verdict: schemas.Allow, Units: 2, Status: 200, Bytes: 100,
	}
	for _, edit := range edits {
		edit(&r)
	}
	w.records, w.messages = append(w.records, r), append(w.messages, recordMessage(r))
}

// addMinutes adds n records a minute apart, going on from the last.
func (w *writer) addMinutes(n int) {
	for range n {
		w.add(may17.Add(time.Duration(len(w.records)) * time.Minute))
	}
}

func final(s *schemas.Seal) { s.Final = true }

func (w *writer) seal(edits ...func(*schemas.Seal)) {
	seal := schemas.Seal{Number: w.sealed.Seal + 1, SeqRange: schemas.SeqRange{FromSeq: w.sealed.Seq + 1, ToSeq: uint64(len(w.records))}}
	cells := map[int64]cell{}
	for _, r := range w.records[w.sealed.Seq:] {
		start := schemas.QuarterOf(r.TimeUS)
		cells[start] = cells[start].plus(cell{schemas.SeqRange{FromSeq: r.Seq, ToSeq: r.Seq}, r.Totals()})
		seal.WatermarkUS = r.TimeUS
	}
	for start, c := range cells {
		seal.Quarters = append(seal.Quarters, schemas.SealedQuarter{QuarterUS: start, SeqRange: c.SeqRange, Totals: c.Totals})
	}
	for _, edit := range edits {
		edit(&seal)
	}
	w.sealed = schemas.Verified{Seal: seal.Number, Seq: seal.ToSeq}
	note := schemas.Note{V: 1, Stream: w.id, Seal: &seal}
	w.messages = append(w.messages, &kgo.Record{Topic: schemas.NotesTopic, Key: []byte(w.id), Value: note.AppendJSON(nil)})
}

// hour is a whole stream: 60 records over four quarter hours, sealed after every 20.
func (r *rig) hour(id string) *writer {
	w := r.stream(id)
	for range 3 {
		w.addMinutes(20)
		w.seal()
	}
	w.seal(final)
	return w
}

func (r *rig) deliver(messages ...*kgo.Record) {
	r.t.Helper()
	check(r.t, r.Store(r.ctx, messages))
}

func without(messages []*kgo.Record, from, to int) []*kgo.Record {
	return slices.Delete(slices.Clone(messages), from, to)
}

func (r *rig) sql(statement string) {
	r.t.Helper()
	check(r.t, r.warehouse.Exec(r.ctx, statement))
}

// wantGaps proves a range, and compares its gaps, written as "stream cause from-to".
func (r *rig) wantGaps(in Range, want ...string) Proof {
	r.t.Helper()
	p, err := r.Prove(r.ctx, in, 0)
	check(r.t, err)
	var got []string
	for _, g := range p.Gaps {
		got = append(got, fmt.Sprintf("%s %s %d-%d", g.Stream, g.Cause, g.FromSeq, g.ToSeq))
	}
	if !slices.Equal(got, want) || p.Complete != (len(want) == 0) {
		r.t.Fatalf("complete=%v with gaps %+v, want %q", p.Complete, p.Gaps, want)
	}
	return p
}

func (r *rig) total(in Range) UsageRow {
	r.t.Helper()
	rows, err := r.Usage(r.ctx, UsageQuery{Filter: Filter{Range: in}})
	check(r.t, err)
	return rows[0]
}

func (r *rig) wantRequests(n uint64) {
	r.t.Helper()
	if got := r.total(AllTime()); got.Allow != n || got.Billable.Units != 2*n {
		r.t.Fatalf("usage is %+v, want %d requests of 2 units", got, n)
	}
}

func (r *rig) wantVerified(stream string, seq uint64) {
	r.t.Helper()
	if v, err := r.Verified(r.ctx, stream); err != nil || v.Seq != seq {
		r.t.Fatalf("verified %+v (%v), want seq %d", v, err, seq)
	}
}

func (r *rig) waive(stream string) {
	r.t.Helper()
	_, err := r.Waive(r.ctx, stream, "ops", "disk lost", func(*sql.Tx, Waiver) error { return nil })
	check(r.t, err)
}
