package books_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

// mixedBooks is the same traffic on any number of shards: six streams over an hour, with redelivered copies, a conflict
// in each stream, counted refusals and counter reports. Three quarter hours are rolled up, and the last is stale.
type mixedBooks struct {
	*consumerstest.Rig
	pin *books.Pin
}

var (
	mixedStreams = []string{"a", "b", "c", "d", "e", "f"}
	mixedHour    = between(may17, may17.Add(time.Hour))
)

func newMixedBooks(t *testing.T, dsn string) mixedBooks {
	r, random := consumerstest.NewRig(t, dsn, testengines.SQLite(t)), rand.New(rand.NewPCG(1, 2))
	pick := func(names ...string) string { return names[random.IntN(len(names))] }
	r.NowUS.Store(may17.Add(50 * time.Minute).UnixMicro()) // so that the last records are sampled
	var first, again, late []*kgo.Record
	for i, stream := range mixedStreams {
		_, err := r.Topology.Place(r.Ctx, stream)
		check(t, err)
		w := r.Stream(stream)
		add := func(minute int) {
			w.Add(may17.Add(time.Duration(minute)*time.Minute+time.Duration(i)*time.Second), func(rec *schemas.Record) {
				rec.Tenant, rec.Application, rec.Credential, rec.Plan = pick("contoso", "contoso", "o'hobby"), "web", pick("k1", "k2"), "team"
				rec.API, rec.Region, rec.RequestID = pick("GET /a", "GET /b"), pick("north", "south"), fmt.Sprint(stream, "-", minute)
				rec.Units, rec.DurationUS, rec.Shadow = 1+random.Uint64N(9), 2_000_000, []string{pick("trial", "other")}
				switch random.IntN(6) {
				case 0:
					rec.Verdict, rec.Status, rec.Scope, rec.Policy = schemas.Deny, 429, schemas.ScopeTenant, pick("daily", rules.OverflowPrefix+"x")
					rec.RetryAfterMS = uint64(mixedHour.ToUS-rec.TimeUS)/1000 + 2000
				case 1:
					rec.Status = 500
				case 2, 3:
					rec.Meters = map[string]schemas.Quantity{"tokens": schemas.Whole(random.Uint64N(99)), pick("images", "seats"): schemas.Whole(1)}
					rec.Dimensions = map[string]string{"model": pick("large", "small")}
				case 4:
					rec.AwaitsOutcome, rec.Unbilled = true, true
				}
			})
		}
		for minute := range 60 {
			add(minute)
		}
		w.Seal(func(s *schemas.Seal) {
			key := schemas.RefusalKey{Tenant: "contoso", Verdict: schemas.Deny, Scope: schemas.ScopeTenant, Policy: "daily", Status: 429}
			s.Refusals = []schemas.RefusalCount{{RefusalKey: key, Requests: 1000, FirstUS: may17.UnixMicro() + 1, LastUS: may17.UnixMicro() + 2}}
		})
		w.Seal(final)
		report := schemas.Note{V: 1, Stream: stream, Report: &schemas.CounterReport{FromUS: mixedHour.FromUS, ToUS: mixedHour.FromUS + int64(i+1)*400e6, Number: 1, Part: 1, Parts: 1,
			Counts: []schemas.Count{{QuarterUS: mixedHour.FromUS, Scope: schemas.ScopeTenant, Policy: "daily", Selector: schemas.Selector{Tenant: "contoso"},
				Limit: schemas.Limit{Meter: "tokens", Rate: 5, PerUS: 1e6, Burst: 5}, Admitted: uint64(i + 1)}},
		}}
		other := w.Records[i]
		other.Units += 100
		messages := append(slices.Clone(w.Messages), &kgo.Record{Topic: schemas.NotesTopic, Key: []byte(stream), Value: report.AppendJSON(nil)},
			&kgo.Record{Topic: schemas.AccessTopic, Key: []byte(stream), Value: []byte("not a batch of " + stream)})
		first, again = append(first, messages...), slices.Concat(again, messages[30:], []*kgo.Record{consumerstest.Message(other)})
		add(59)
		late = append(late, w.Messages[len(w.Messages)-1])
	}
	r.Deliver(first...)
	r.Deliver(again...)
	r.NowUS.Store(may17.AddDate(0, 2, 0).UnixMicro())
	for _, stream := range mixedStreams {
		_, err := r.Conflicts.SetAside(r.Ctx, stream, schemas.SeqRange{FromSeq: 1, ToSeq: 60})
		check(t, err)
	}
	proven, err := r.Prover.Prove(r.Ctx, mixedHour, 0)
	if check(t, err); proven.Records != 360 {
		t.Fatalf("the proof is %+v", proven)
	}
	r.Deliver(late...)
	return mixedBooks{r, proof.PinOf(proven)}
}

// listed is an answer that comes by calls, in no set order.
type listed []string

func (l *listed) add(parts ...any) {
	*l = append(*l, fmt.Sprintf("%+v", parts))
	slices.Sort(*l)
}

// questions has at least one call of each query that reads all the shards, by its name.
func (m mixedBooks) questions() map[string]func() (any, error) {
	ctx, all := m.Ctx, books.Filter{Range: mixedHour}
	contoso := books.Filter{Range: mixedHour, Tenant: "contoso"}
	ragged := books.Filter{Range: between(may17.Add(7*time.Minute), may17.Add(50*time.Minute)), Tenant: "contoso"}
	var quartersUS []int64
	var quarters []books.Quarter
	generations := map[books.GenerationID][2]uint32{}
	for _, g := range m.pin.Generations {
		quartersUS, quarters = append(quartersUS, g.QuarterUS), append(quarters, books.Quarter{StartUS: g.QuarterUS, Generation: g.Number})
		generations[books.GenerationID{QuarterUS: g.QuarterUS, Number: g.Number}] = [2]uint32{1, 2}
	}
	cuts := map[string][]int64{"contoso": quartersUS[1:3]}
	basis := books.Basis{Range: mixedHour, Tenant: "contoso", Line: price.Line{APIs: []string{"GET /a"}, Meter: "tokens"}, Pin: m.pin}
	rulings := books.Rulings{
		Exclusions: []books.Exclusion{
			{Seq: 1, Range: ragged.Range, Tenant: "contoso", Credential: "k1"},
			{Seq: 2, Range: mixedHour, Tenant: "contoso", Dimensions: map[string]string{"model": "large"}},
		},
		Statuses: books.StatusRulings{Schedules: [][]books.StatusSpan{{{Range: books.WholeQuarter(quartersUS[1]), Statuses: []uint16{404}}}}, Named: 1},
	}
	usage := func(u books.UsageQuery) func() (any, error) {
		return func() (any, error) { return m.Usage.Totals(ctx, u) }
	}
	metered := func(q books.MeteredQuery) func() (any, error) {
		return func() (any, error) {
			var got listed
			err := m.Usage.Metered(ctx, q, func(rows []books.Metered) error {
				for _, row := range rows {
					got.add(row)
				}
				return nil
			})
			return got, err
		}
	}
	details := func(read func(books.DetailQuery, func(*books.Detail)) error) func() (any, error) {
		return func() (any, error) {
			var got listed
			err := read(books.DetailQuery{MeteredQuery: books.MeteredQuery{Pin: m.pin, Cuts: cuts}, Dimensions: []string{"model"}, Meters: []string{"tokens"}, Max: true, Latest: true}, func(d *books.Detail) {
				got.add(d.Tenant, d.FromUS, d.API, d.Values, d.Meter, d.Sum, d.Max, d.Latest.Quantity())
			})
			return got, err
		}
	}
	counters := func(ask func(*books.Counters, *listed) error) func() (any, error) {
		return func() (any, error) {
			c, err := m.Audit.Counters(ctx, between(may17, may17.Add(30*time.Minute)), "")
			if err != nil {
				return nil, err
			}
			var got listed
			err = ask(c, &got)
			return got, err
		}
	}
	return map[string]func() (any, error){
		"Usage.Totals":                usage(books.UsageQuery{Filter: all}),
		"Usage.Totals of one tenant":  usage(books.UsageQuery{Filter: contoso, By: []string{"tenant", "hour"}, Zone: "Asia/Kathmandu"}),
		"Usage.Totals of a part":      usage(books.UsageQuery{Filter: ragged, By: []string{"api", "status"}}),
		"Usage.Totals a page of them": usage(books.UsageQuery{Filter: all, By: []string{"tenant", "credential"}, MostRefused: true, Limit: 2, Offset: 1}),
		"Usage.Episodes": func() (any, error) {
			episodes, more, err := m.Usage.Episodes(ctx, books.EpisodeQuery{Filter: contoso, Limit: 5})
			return []any{episodes, more}, err
		},
		"Usage.Metered":               metered(books.MeteredQuery{Range: mixedHour, OtherCuts: quartersUS[2:3]}),
		"Usage.Metered by pin":        metered(books.MeteredQuery{Pin: m.pin, Cuts: cuts}),
		"Usage.Metered under rulings": metered(books.MeteredQuery{Pin: m.pin, Cuts: cuts, Rulings: rulings}),
		"Usage.Stretches": func() (any, error) {
			var got listed
			q := books.MeteredQuery{Range: mixedHour, Rulings: rulings, Cuts: map[string][]int64{"contoso": {mixedHour.FromUS + 400e6, mixedHour.FromUS + 3000e6}}}
			err := m.Usage.Stretches(ctx, q, []string{"model"}, func(u *books.StretchUsage) { got.add(*u) })
			return got, err
		},
		"Usage.BreakDown": func() (any, error) {
			since := basis
			since.Since, since.Rulings = &books.Pin{Generations: m.pin.Generations[:1]}, rulings
			return m.Usage.BreakDown(ctx, since, "UTC")
		},
		"Usage.Shares": func() (any, error) {
			live := basis
			live.Pin = nil
			return m.Usage.Shares(ctx, live, "UTC", books.ByCredential, "dimension.model")
		},
		"History.Page": func() (any, error) {
			page, err := m.History.Page(ctx, books.HistoryQuery{Filter: contoso, Limit: 90})
			if err != nil {
				return nil, err
			}
			next, err := m.History.Page(ctx, books.HistoryQuery{Filter: contoso, Limit: 200, After: page.Next})
			return append(page.Records, next.Records...), err
		},
		"History.Page of an id": func() (any, error) {
			return m.History.Page(ctx, books.HistoryQuery{Filter: all, RequestID: "e-4", Limit: 2})
		},
		"History.Behind a peak": func() (any, error) {
			peak := basis
			peak.Line.Meter, peak.Line.Aggregate = "tokens", "max"
			return m.History.Behind(ctx, peak, 100, "")
		},
		"History.Behind":  func() (any, error) { return m.History.Behind(ctx, basis, 100, "") },
		"Traffic.Busiest": func() (any, error) { return m.Traffic.Busiest(ctx, mixedHour, 0.03) },
		"Traffic.Impact": func() (any, error) {
			return m.Traffic.Impact(ctx, books.ImpactQuery{Filter: all, Rule: "trial", Limit: 3})
		},
		"Traffic.RefusedBy": func() (any, error) { return m.Traffic.RefusedBy(ctx, "daily", all, 3) },
		"Traffic.Refusing": func() (any, error) {
			return m.Traffic.Refusing(ctx, []string{"contoso"}, rollouts.Window{FromUS: mixedHour.FromUS, ToUS: mixedHour.ToUS})
		},
		"Traffic.Refusals": func() (any, error) {
			return m.Traffic.Refusals(ctx, "daily", rules.RuleScope{Tenant: "contoso"}, rollouts.Window{FromUS: mixedHour.FromUS, ToUS: mixedHour.ToUS, ToSnapshot: 9})
		},
		"Ceilings.Calls": func() (any, error) {
			calls, err := m.Ceilings.Calls(ctx, mixedHour, 0, schemas.AnonymousPrefix)
			var got listed
			for _, c := range calls.Callers {
				got.add(c.Tenant, slices.Sorted(slices.Values(c.QuartersUS)))
			}
			for _, l := range calls.Lockouts {
				got.add(l)
			}
			return got, err
		},
		"Ceilings.Arrivals": func() (any, error) {
			var got listed
			// A digest takes in redelivered copies, so it depends on what has been merged.
			err := m.Ceilings.Arrivals(ctx, []int64{mixedHour.FromUS}, 0, func(a books.Arrival) { got.add(a.Tenant, a.Scope, a.Policy, a.LastUS, a.Snapshot) })
			return got, err
		},
		"Ceilings.Allowed": func() (any, error) {
			// The names make a statement far longer than ClickHouse takes by default.
			tenants := []string{"contoso"}
			for i := range 30_000 {
				tenants = append(tenants, fmt.Sprint("tenant-", i))
			}
			var got listed
			err := m.Ceilings.Allowed(ctx, mixedHour, tenants, func(a books.Allowed) { got.add(a) })
			return got, err
		},
		"Ceilings.Holders": func() (any, error) {
			return m.Ceilings.Holders(ctx, books.HoldersQuery{Range: mixedHour, Tenant: "contoso", Each: schemas.ScopeCredential, Meter: "tokens", Limit: 1})
		},
		"Ceilings.Spending": func() (any, error) {
			var got listed
			err := m.Ceilings.Spending(ctx, books.SpendingQuery{Range: mixedHour, Tenants: []string{"contoso"}}, func(s books.Spending) { got.add(s) })
			return got, err
		},
		"Ceilings.Spending of streams": func() (any, error) {
			var got listed
			err := m.Ceilings.Spending(ctx, books.SpendingQuery{Range: mixedHour, Streams: []string{"a", "b"}, ByQuarter: true}, func(s books.Spending) { got.add(s) })
			return got, err
		},
		"Usage.Totals by a dimension": usage(books.UsageQuery{Filter: all, By: []string{"event", "dimension.model"}}),
		"Usage.Details":               details(func(q books.DetailQuery, each func(*books.Detail)) error { return m.Usage.Details(ctx, q, each) }),
		"Audit.Details": details(func(q books.DetailQuery, each func(*books.Detail)) error {
			return m.Audit.Details(ctx, q, []string{"c"}, may17, each)
		}),
		"Audit.MissingOutcomes": func() (any, error) { return m.Audit.MissingOutcomes(ctx, mixedHour, "") },
		"Audit.Readings": func() (any, error) {
			var got listed
			err := m.Audit.Readings(ctx, &books.ReadingsQuery{
				Range: mixedHour, PinnedMS: []int64{1}, Generations: generations, Cuts: cuts, Waived: []string{"c"}, Rulings: rulings,
				Reach: map[string][]books.Reach{"a": {{Seq: 60, Moment: 1}}, "b": {{Seq: 20, Moment: 1}}, "c": {{Seq: 20, Moment: 1}}},
			}, func(r books.Reading) error { got.add(r); return nil })
			return got, err
		},
		"Audit.Counters": counters(func(c *books.Counters, got *listed) error { got.add(c.Rows, c.HasOwn, c.HasShared); return nil }),
		"Counters.Reports": counters(func(c *books.Counters, got *listed) error {
			return c.Reports(ctx, func(stream string, number uint64, covers books.Range) { got.add(stream, number, covers) })
		}),
		"Counters.Overflows": counters(func(c *books.Counters, got *listed) error {
			overflows, err := c.Overflows(ctx)
			for _, o := range overflows {
				got.add(o)
			}
			return err
		}),
		"Counters.Coverage": counters(func(c *books.Counters, got *listed) error {
			all, reported, imported, err := c.Coverage(ctx, map[string][]books.Range{"b": {ragged.Range}, "c": {mixedHour}}, []string{"f"})
			got.add(all, reported, imported)
			return err
		}),
		"Counters.Scan": counters(func(c *books.Counters, got *listed) error {
			return c.Scan(ctx, books.Scan{
				Count: func(group uint64, c *books.ReportedCount) { got.add(group, *c) },
				// Its place among the calls is a part of the answer.
				Admission: func(group uint64, a *books.Admission) { got.add(len(*got), group, *a) },
			})
		}),
		"Records.Totals":         func() (any, error) { return m.Records.Totals(ctx, quartersUS, m.pin.Streams) },
		"Rollups.Totals":         func() (any, error) { return m.Rollups.Totals(ctx, quarters) },
		"Records.TotalsByStream": func() (any, error) { return unordered(m.Records.TotalsByStream(ctx, quartersUS, m.pin.Streams)) },
		"Conflicts.In":           func() (any, error) { return unordered(m.Conflicts.In(ctx, mixedHour, 5)) },
		"DeadLetters.Count": func() (any, error) {
			undecodable, _, err := m.DeadLetters.Count(ctx, mixedHour)
			return undecodable, err
		},
		"DeadLetters.List": func() (any, error) {
			letters, err := m.DeadLetters.List(ctx, "", 4)
			for i := range letters {
				letters[i].TimeUS = 0
			}
			return letters, err
		},
	}
}

func unordered[T any](rows []T, err error) (got listed, _ error) {
	for _, row := range rows {
		got.add(row)
	}
	return got, err
}

func TestThreeShardsAnswerAsOneDoes(t *testing.T) {
	t.Parallel()
	one, three := newMixedBooks(t, testengines.ClickHouse(t)), newMixedBooks(t, testengines.Shards(t))
	for shard := 1; shard <= 3; shard++ {
		var records, conflicts uint64
		check(t, three.Shard(shard).Conn.QueryRow(t.Context(), `SELECT count(), assumeNotNull((SELECT count() FROM conflicts)) FROM counted_records`).Scan(&records, &conflicts))
		if records != 122 || conflicts != 2 {
			t.Fatalf("shard %d has %d records and %d conflicts, which is not a third", shard, records, conflicts)
		}
	}
	questions := three.questions()
	for _, group := range []any{one.Usage, one.History, one.Traffic, one.Ceilings, one.Audit} {
		for method := range reflect.TypeOf(group).Methods() {
			name := reflect.TypeOf(group).Elem().Name() + "." + method.Name
			if _, asked := questions[name]; !asked {
				t.Errorf("%s has no question in this test", name)
			}
		}
	}
	for name, ask := range one.questions() {
		want, err := ask()
		if check(t, err); reflect.ValueOf(want).IsZero() || strings.HasSuffix(fmt.Sprint(want), "[]") {
			t.Errorf("%s has the empty answer %v, which would show nothing", name, want)
		}
		if got, err := questions[name](); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %v\nthree shards: %+v\n   one shard: %+v", name, err, got, want)
		}
	}

	// This is what the manual tells users to query.
	var records uint64
	check(t, three.Conn.QueryRow(t.Context(), `SELECT count() FROM cluster('books', currentDatabase(), counted_records)`).Scan(&records))
	if records != 366 {
		t.Errorf("the cluster's counted_records has %d records", records)
	}
}

// The cluster is this test's own, since it counts all that a server sends, and then takes shards away.
func TestShardsSendTotalsAndNoneIsLeftOut(t *testing.T) {
	t.Parallel()
	cluster := testengines.NewCluster(t, 3)
	// The options stand for a user's profile.
	m := newMixedBooks(t, cluster.DSN()+"&skip_unavailable_shards=1&distributed_group_by_no_merge=1&prefer_global_in_and_join=1")
	questions, whole := m.questions(), m.Total(mixedHour)
	if whole.Allow+whole.Deny != 366+6000 {
		t.Fatalf("usage is %+v", whole)
	}
	wantWhole := func(t *testing.T) {
		t.Helper()
		// The first try may take a connection to an engine that has since restarted.
		testengines.Eventually(t, "usage is answered", func() bool {
			rows, err := m.Usage.Totals(m.Ctx, books.UsageQuery{Filter: books.Filter{Range: mixedHour}})
			if err == nil && !reflect.DeepEqual(rows, []books.UsageRow{whole}) {
				t.Fatalf("usage is %+v, want %+v", rows, whole)
			}
			return err == nil
		})
	}
	wantRefused := func(t *testing.T, cause string, names ...string) {
		t.Helper()
		for _, name := range names {
			if got, err := questions[name](); !errors.Is(err, books.ErrShardMissing) || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s gave %v and the error %v, want %q", name, got, err, cause)
			}
		}
	}
	first, second, third := cluster.Engines[0], cluster.Engines[1], cluster.Engines[2]
	list := func(engines ...*testengines.Engine) {
		cluster.Engines = engines
		first.Stop()
		first.Start(t) // queries start there, so only its remote_servers matters
	}

	t.Run("in another order", func(t *testing.T) {
		list(third, first, second)
		wantWhole(t)
	})
	t.Run("beside a server that is not a shard yet", func(t *testing.T) {
		cluster.Add(t)
		cluster.Engines = slices.Concat(cluster.Engines[3:], cluster.Engines[:3])
		list(cluster.Engines...)
		wantWhole(t)
		cluster.Engines[0].Stop()
		wantWhole(t)
	})
	t.Run("not listed", func(t *testing.T) {
		list(first, second)
		names := slices.Collect(maps.Keys(questions))
		wantRefused(t, "shard 3 is down, is not in the cluster books", names...)
	})
	t.Run("listed twice", func(t *testing.T) {
		list(first, second, third, second)
		wantRefused(t, "shard 2 is in the cluster books twice", "Usage.Totals")
	})
	t.Run("down", func(t *testing.T) {
		list(first, second, third)
		second.Stop()
		wantRefused(t, "shard 2 is down", "Usage.Totals", "History.Page")
	})
	second.Start(t)
	wantWhole(t)

	t.Run("raw records stay on their shard", func(t *testing.T) {
		shard := m.Shard(2).Conn
		check(t, shard.Exec(m.Ctx, `
			INSERT INTO records (quarter, stream, seq, time_us, tenant, api, verdict, policy, units, status)
			SELECT toDateTime(intDiv(time_us, 900000000) * 900), 'b', 1000 + number, toInt64(?) + number * 36000 AS time_us,
				'contoso', 'GET /a', if(number % 2, 'allow', 'deny'), 'daily', number, 200
			FROM numbers(100000)`, mixedHour.FromUS))
		sent := func() (bytes uint64) {
			check(t, shard.QueryRow(m.Ctx, `SELECT sum(value) FROM system.events WHERE event = 'NetworkSendBytes'`).Scan(&bytes))
			return bytes
		}
		for name, ask := range questions {
			before := sent()
			_, err := ask()
			// A scan's answer is the records themselves.
			if check(t, err); name != "Counters.Scan" && sent()-before > 200_000 {
				t.Errorf("for %s the shard sent %d bytes", name, sent()-before)
			}
		}
	})
	t.Run("replaced by an empty server", func(t *testing.T) {
		third.Wipe(m.T)
		wantRefused(t, "shard 3 is down, is not in the cluster books, or has been replaced", "Usage.Totals")
	})
	t.Run("replaced by another warehouse's server", func(t *testing.T) {
		consumerstest.NewRig(t, third.DSN(), testengines.SQLite(t))
		wantRefused(t, "shard 3 is down, is not in the cluster books, or has been replaced", "Usage.Totals")
	})
}
