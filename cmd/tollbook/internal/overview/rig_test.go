package overview

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a reader on real engines, with a clock that stands at 17 July 2015.
type rig struct {
	*Reader
	books   *consumerstest.Rig
	t       *testing.T
	streams int
}

func newRig(t *testing.T, dsn string, db *sql.DB) *rig {
	books := consumerstest.NewRig(t, dsn, db)
	now := func() time.Time { return time.UnixMicro(books.NowUS.Load()) }
	plane := must(control.Open(t.Context(), db))
	ledger := must(billing.Open(t.Context(), db, books.Warehouse, books.Keeper, plane.Rules, billing.Options{Now: now}))
	r := &rig{Reader: New(ledger, plane.Rules, books.Ceilings, now), books: books, t: t}
	t.Cleanup(func() { must(0, r.Close()) })
	return r
}

func onSQLite(t *testing.T) *rig {
	t.Parallel()
	return newRig(t, testengines.ClickHouse(t), testengines.SQLite(t))
}

func (r *rig) apply(yaml string) {
	cfg, _, err := config.Parse("test.yaml", []byte(yaml))
	must(r.config.Apply(r.t.Context(), must(cfg, err), store.Options{Actor: "test", Now: r.now(), Prune: true}))
}

// call records one request of some units, at noon on a date from 18 May 2015 on.
func (r *rig) call(tenant, date string, units uint64) {
	r.streams++
	w := r.books.Stream(fmt.Sprint("s", r.streams))
	w.Add(must(time.Parse(time.DateOnly, date)).Add(12*time.Hour), func(record *schemas.Record) { record.Tenant, record.Units = tenant, units })
	w.Seal(consumerstest.Final)
	r.books.Deliver(w.Messages...)
}

func (r *rig) close(p billing.Period, tenant string) {
	must(r.ledger.Close(r.t.Context(), billing.CloseRequest{Period: p, Tenant: tenant, Actor: "test"}))
}

func (r *rig) period(p billing.Period, q InvoiceQuery) Period {
	q.Limit = max(q.Limit, 1)
	return must(r.Period(r.t.Context(), p, q, false))
}

func (r *rig) want(what, got string, want ...string) {
	r.t.Helper()
	if all := strings.Join(want, "\n"); got != all {
		r.t.Errorf("%s:\n%s\nwant:\n%s", what, got, all)
	}
}

func lines[T any](rows []T, line func(T) string) string {
	var all []string
	for _, row := range rows {
		all = append(all, line(row))
	}
	return strings.Join(all, "\n")
}

// wantPeriods compares the list: each period's state, its issued invoices of all, what is due, and its obstacles.
func (r *rig) wantPeriods(want ...string) {
	r.t.Helper()
	list := must(r.Periods(r.t.Context(), "", 100, false))
	if len(list.Missing) > 0 {
		r.t.Fatalf("%+v", list.Missing)
	}
	r.want("the periods", lines(list.Periods, func(s Summary) string {
		text := fmt.Sprintf("%s %s %d/%d", s.Period, s.State, s.Issued, s.AllInvoices())
		for _, m := range s.Money {
			text += " due " + m.Due
		}
		for _, o := range s.Obstacles {
			text += fmt.Sprintf("; %s for %s", o.Cause, o.Whom())
		}
		return text
	}), want...)
}
