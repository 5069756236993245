package control_test

import (
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestOnlyLiveNodesOfTheServiceHoldUpPropagation(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		old := f.pulled(&replica{}, f.Feed).version
		f.apply(base, ada)
		latest := f.pulled(&replica{}, f.Feed).version
		note := func(r nodewire.Report) { must(0, f.Nodes.Report(f.Context(), r, noon)) }
		want := func(service string, after time.Duration, want bool, states string) {
			f.Helper()
			_, nodes, err := f.Nodes.List(f.Context(), noon.Add(after))
			var got []string
			for _, n := range must(nodes, err) {
				got = append(got, n.Stream+":"+string(n.State))
			}
			if done := must(f.Nodes.PropagatedTo(f.Context(), service, latest.Number, noon.Add(after))); done != want || strings.Join(got, " ") != states {
				f.Fatalf("for %q after %v: propagated is %v with %q, want %v with %q", service, after, done, got, want, states)
			}
		}
		want("", 0, true, "")
		note(nodewire.Report{Stream: "all", Version: latest})
		note(nodewire.Report{Stream: "mail", Services: []string{"mail"}, Version: old, Problem: "a\x00b"})
		want("files", 0, true, "all:live mail:behind")
		for _, service := range []string{"mail", "", rules.Each} {
			want(service, 19*time.Second, false, "all:live mail:behind")
		}
		want("mail", 20*time.Second, true, "all:gone mail:gone")
		want("mail", 25*time.Hour, true, "")

		note(nodewire.Report{Stream: "mail", Version: old, Stopped: true})
		note(nodewire.Report{Stream: "mail", Version: old}) // overtaken
		want("mail", 0, true, "all:live mail:stopped")
		note(nodewire.Report{Stream: "all", Version: nodewire.Version{Number: latest.Number, Mark: "of another store"}})
		want("files", 0, false, "all:behind mail:stopped")
	})
}

func TestTheTableOfNodesIsBounded(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		s := must(control.Open(t.Context(), db))
		must(db.Exec(`
			WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
			INSERT INTO nodes (stream, name, region, services, snapshot, rejected, problem, spool_used_bytes, spool_max_bytes, stopped, seen_us, rejected_rules) SELECT 'n' || i, '', '', '[]', 0, 0, '', 0, 0, FALSE, CAST($1 AS BIGINT), '' FROM n`, noon.UnixMicro()))
		if err := s.Nodes.Report(t.Context(), nodewire.Report{Stream: "late"}, noon); !errors.Is(err, nodes.ErrTooMany) {
			t.Fatalf("with 10,000 live nodes: %v", err)
		}
		for _, c := range []struct {
			stream string
			after  time.Duration
			rows   int
		}{{"n1", 0, 10_000}, {"late", time.Minute, 10_000}, {"next-day", 25 * time.Hour, 1}} {
			var rows int
			err := s.Nodes.Report(t.Context(), nodewire.Report{Stream: c.stream}, noon.Add(c.after))
			if err = errors.Join(err, db.QueryRow(`SELECT count(*) FROM nodes`).Scan(&rows)); err != nil || rows != c.rows {
				t.Errorf("after %s the table has %d rows, want %d: %v", c.stream, rows, c.rows, err)
			}
		}
	})
}
