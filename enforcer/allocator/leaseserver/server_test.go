package leaseserver

import (
	"context"
	"database/sql"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestMain(m *testing.M) { testengines.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB, db *sql.DB, opts Options) *Server {
	port := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(port.Close)
	opts.URL, opts.Logger = port.URL, slog.New(slog.DiscardHandler)
	opts.Authorize = func(_ context.Context, token string) (bool, error) { return token == "node-token", nil }
	s, err := Open(t.Context(), db, opts)
	check(t, err)
	return s
}

func start(t testing.TB, db *sql.DB, opts Options) (s *Server, stop func()) {
	s = open(t, db, opts)
	return s, run(t, s)
}

func run(t testing.TB, s *Server) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running conc.WaitGroup
	running.Go(func() { s.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

// await waits until a server serves so many shards of one region, and so many global ones.
func await(t *testing.T, s *Server, regional, global int) {
	t.Helper()
	testengines.Eventually(t, s.opts.Name+" has its shards", func() bool {
		shards := s.Stats()
		all := len(shards)
		return len(slices.DeleteFunc(shards, func(s ShardState) bool { return s.Shard.Global() })) == regional && all == regional+global
	})
}

func TestShardsFollowTheAllocatorsOfTheirRegion(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		control, _ := start(t, db, Options{Name: "control", StandIn: true})
		check(t, control.addRegion(t.Context(), "eu"))
		await(t, control, 16, 16)

		us, _ := start(t, db, Options{Name: "us", Region: "us"})
		await(t, us, 16, 16)
		await(t, control, 16, 0)

		eu1, stop1 := start(t, db, Options{Name: "eu-1", Region: "eu"})
		eu2, stop2 := start(t, db, Options{Name: "eu-2", Region: "eu"})
		await(t, control, 0, 0)
		await(t, eu1, 8, 5)
		await(t, eu2, 8, 6)
		await(t, us, 16, 5)

		// As if us had failed to release it.
		_, err := db.Exec(`UPDATE allocator_shards SET owner = $1, fence = fence + 1 WHERE region = 'eu' AND shard = 1`, us.self.ID)
		check(t, err)
		stop1()
		await(t, eu2, 16, 8)
		stop2()
		await(t, control, 16, 0)
	})
}

func TestTheControlRoleStandsInOnceNoAllocatorLives(t *testing.T) {
	db := testengines.SQLite(t)
	control, _ := start(t, db, Options{Name: "control", StandIn: true})
	check(t, control.addRegion(t.Context(), ""))
	killed := open(t, db, Options{Name: "killed"})
	check(t, killed.store.beat(t.Context(), &killed.self))
	_, err := killed.store.markDead(t.Context(), &killed.self)
	check(t, err)
	other, stop := start(t, db, Options{Name: "other"})
	await(t, other, 16, 16)
	check(t, killed.store.beat(t.Context(), &killed.self)) // the other's start deleted its row
	_, err = killed.store.markDead(t.Context(), &killed.self)
	check(t, err)
	stop()
	await(t, control, 16, 16)
}

func TestAPausedBeatIsADeathOnlyOnceThePortHasClosed(t *testing.T) {
	port, began := httptest.NewServer(http.NotFoundHandler()), time.Now()
	defer port.Close()
	m, near, far := &Member{URL: port.URL, beat: 1}, new(pulse), new(pulse)
	want := func(what string, p *pulse, after time.Duration, dead bool) {
		t.Helper()
		if p.stopped(t.Context(), m, began.Add(after)) != dead {
			t.Errorf("%s: want dead to be %v", what, dead)
		}
	}
	want("at first sight", near, 0, false)
	want("a busy process", near, 2*time.Second, false)
	want("a frozen one", near, deadAfter, true)
	port.Close()
	want("a port out of reach, at first sight", far, 0, false)
	want("a pause, at a port that was never reached", far, 2*time.Second, false)
	m.beat++
	want("a closed port, while the beat goes on", near, deadAfter, false)
	want("a killed process", near, deadAfter+probeAfter, true)
}

func TestAConnectionNeedsATokenAndTheProtocol(t *testing.T) {
	db := testengines.SQLite(t)
	s, _ := start(t, db, Options{Name: "a"})
	other, _ := start(t, db, Options{Name: "b"})
	await(t, other, 8, 8)
	web := httptest.NewServer(s)
	defer web.Close()
	for _, c := range []struct {
		token, protocol, query string
		status                 int
	}{
		{"node-token", leasewire.Protocol, "node=n", 101},
		{other.Token(), "h2c, " + leasewire.Protocol, "node=n&region=eu", 101},
		{"", leasewire.Protocol, "node=n", 401},
		{digest(other.Token()), leasewire.Protocol, "node=n", 401},
		{"node-token", "tollbook-leases/2", "node=n", 426},
		{"node-token", leasewire.Protocol, "node=", 400},
		{"node-token", leasewire.Protocol, "node=n&region=%00", 400},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, web.URL+"?"+c.query, nil)
		check(t, err)
		request.Header = http.Header{"Authorization": {"Bearer " + c.token}, "Connection": {"Upgrade"}, "Upgrade": {c.protocol}}
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		if check(t, response.Body.Close()); response.StatusCode != c.status {
			t.Errorf("%+v got %s", c, response.Status)
		}
	}
}
