package leaseserver

import (
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestOnlyTheLatestSaveOfTheLatestOwnerLands(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		s, at, other := open(t, db, Options{Name: "a"}).saver, place{"", 16}, place{"", 17}
		acquire := func(at place, was, fence uint64) (acquired, error) {
			return s.acquire(t.Context(), at, "a", was, fence, position{}, "", 50)
		}
		key := allocator.Key{ID: rules.ID{Hi: 1 << 63, Lo: 1<<64 - 1}, Period: 20260101}
		state := func(amount int64) allocator.State {
			return allocator.State{
				Entries:    []allocator.Saved{{Key: key, Amount: amount, AtUS: 6, ExpiresUS: 100, Size: 7, UpTo: 8, Withdrawal: 9}},
				Rights:     []allocator.Right{{ID: 1<<59 + 1, Node: "n", Fraction: 1, RenewedUS: 2, SinceUS: 3, ShelvedUS: 5, SettledUS: 4}},
				Unrecorded: []allocator.Unrecorded{{Key: key, Least: 1, Most: amount, ExpiresUS: 100}},
				History:    &allocator.History{DeathUS: amount, Losses: map[string]allocator.Loss{"n": {Lost: true}}},
			}
		}
		save := func(at place, fence uint64, number int64, change allocator.State) *shardSave {
			return &shardSave{place: at, position: position{fence, number}, State: change, stats: allocator.Stats{Top: "nul\x00\xff"}, done: make(chan error, 1)}
		}
		_, err := acquire(at, 0, 5)
		check(t, err)
		_, err = acquire(other, 0, 5)
		check(t, err)
		first := state(20)
		first.Entries = append(first.Entries, allocator.Saved{ExpiresUS: 50}) // it has expired by the time that it is read
		first.Rights = append(first.Rights, allocator.Right{ID: 8})
		first.Unrecorded = append(first.Unrecorded, allocator.Unrecorded{Most: 1, ExpiresUS: 100})
		check(t, s.save(save(at, 5, 1, first)))
		second := save(at, 5, 3, allocator.State{Rights: []allocator.Right{{ID: 8, Ended: true}}, Unrecorded: []allocator.Unrecorded{{}}})
		second.expiredUS = 50
		check(t, s.save(second))

		_, rival := acquire(at, 0, 7)
		overtaken, neighbour := save(at, 5, 2, state(10)), save(other, 5, 1, allocator.State{})
		s.commit([]*shardSave{overtaken, neighbour})
		check(t, <-neighbour.done)
		saved, err := acquire(at, 5, 6)
		check(t, err)
		for _, err := range []error{rival, <-overtaken.done, s.save(save(at, 5, 4, state(30)))} {
			if !errors.Is(err, errFenced) {
				t.Errorf("a write that came too late: %v", err)
			}
		}
		if !reflect.DeepEqual(saved, acquired{State: state(20)}) {
			t.Errorf("the next owner got %+v", saved)
		}
		if amounts, err := Unrecorded(t.Context(), db, []allocator.Key{key}); err != nil || amounts[key] != 1 {
			t.Errorf("unrecorded are %v (%v)", amounts, err)
		}
	})
}

func TestARenewalTakesBackTheReleaseOfARight(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		s := open(t, db, Options{Name: "a"}).saver
		save := func(number, renewedUS int64) {
			rights := []allocator.Right{{ID: 1, Node: "n", Fraction: allocator.WholeShare, RenewedUS: renewedUS, SinceUS: number}}
			check(t, s.save(&shardSave{place: place{"", 16}, position: position{0, number}, State: allocator.State{Rights: rights}}))
		}
		save(1, 10)
		check(t, sqlrows.Transact(t.Context(), db, nil, func(tx *sql.Tx) error { return Release(t.Context(), tx, "n") }))
		for i, want := range []Right{{"n", 0.45, 10, true}, {"n", 0.45, 20, false}} {
			save(int64(2+i), want.RenewedUS)
			released, err := s.released(t.Context())
			check(t, err)
			rights, err := Rights(t.Context(), db)
			if check(t, err); !slices.Equal(rights, []Right{want}) || slices.Contains(released, "n") != want.Released {
				t.Errorf("the rights are %+v, of which %q are released", rights, released)
			}
		}
	})
}

func TestAStoreThatHasGoneBackIsNoticed(t *testing.T) {
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		s, at := open(t, db, Options{Name: "a"}).saver, place{"", 16}
		wantRebuild := func(what string, fence uint64, reached position, identity string, fromUS int64) {
			t.Helper()
			if got, err := s.acquire(t.Context(), at, "a", fence-1, fence, reached, identity, 0); err != nil || got.rebuildFromUS != fromUS {
				t.Errorf("%s is to be rebuilt from %d (%v)", what, got.rebuildFromUS, err)
			}
		}
		save := func(fence uint64, number int64) error {
			return s.save(&shardSave{place: at, position: position{fence, number}, after: number - 1, identity: "first", atUS: 100 * int64(fence)})
		}
		wantRebuild("a new store", 1, position{}, "first", 0)
		check(t, save(1, 1))
		wantRebuild("the same store", 2, position{1, 1}, "first", 0)
		check(t, save(2, 1))
		wantRebuild("a copy", 3, position{}, "second", 200)
		check(t, save(3, 1))
		if err := save(3, 3); !errors.Is(err, errFenced) {
			t.Errorf("a save after one that the store lacks: %v", err)
		}
		wantRebuild("a store that lacks a save", 4, position{3, 2}, "first", 300)
		wantRebuild("that store, if its owner died before the rebuild", 5, position{}, "first", 300)
	})
}

// connectNode returns a node that keeps no standby, so that each new ceiling must wait for its debit.
func connectNode(t testing.TB, s *Server) *allocator.Node {
	n, now := allocator.NewNode("node", allocator.DefaultWaitBudget), func() int64 { return time.Now().UnixMicro() }
	stream, err := s.Connect(t.Context(), "node", "")
	check(t, err)
	conn := leasewire.NewConn(stream)
	var running conc.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		_ = conn.Run(t.Context(), leasewire.Handlers{
			Reply: func(r *allocator.Reply) { n.Hear(r, now()) },
			Notice: func(notice *allocator.Notice) {
				for shard, fence := range notice.Fences {
					if fence != 0 {
						n.SetOwner(allocator.ShardID(shard), fence, 1, now())
					}
				}
			},
		})
	})
	running.Go(func() {
		for t.Context().Err() == nil {
			select {
			case <-n.Kicks():
			case <-time.After(time.Duration(min(n.Step(now(), conn.Call)-now(), 100_000)) * time.Microsecond):
			}
		}
	})
	testengines.Eventually(t, "the node has every shard", func() bool { return n.Status(now()).ShardsDown == 0 })
	return n
}

// askNewCeiling reports whether a request is admitted under a ceiling that nobody has met.
func askNewCeiling(n *allocator.Node) bool {
	key, nowUS := allocator.Key{ID: rules.ID{Hi: rand.Uint64(), Lo: rand.Uint64()}, Period: 1}, time.Now().UnixMicro()
	ticket := allocator.Ticket{Claims: []allocator.Claim{{
		Lease: allocator.NewLease(key, allocator.Subject{Policy: "month"}), Limit: allocator.CeilingLimit(100_000, nowUS, nowUS+time.Hour.Microseconds()), Need: 1,
	}}}
	for n.Judge(&ticket, nowUS); ticket.Pending(); n.Judge(&ticket, time.Now().UnixMicro()) {
		select {
		case <-ticket.Woken:
		case <-time.After(time.Until(time.UnixMicro(ticket.DeadlineUS))):
		}
	}
	ticket.Claims[0].Take = !ticket.Claims[0].Refused
	n.Commit(&ticket, time.Now().UnixMicro())
	return ticket.Claims[0].Take
}

// BenchmarkNewCeilings sends an even stream of requests for 4 s, each under a ceiling of its own. Run it with -benchtime 1x.
func BenchmarkNewCeilings(b *testing.B) {
	for _, store := range []struct {
		name string
		open func(testing.TB) *sql.DB
	}{{"sqlite", testengines.SQLite}, {"postgres", testengines.PostgresDB}} {
		for _, perSecond := range []int{2000, 10_000} {
			b.Run(fmt.Sprintf("%s/per-second=%d", store.name, perSecond), func(b *testing.B) {
				s, _ := start(b, store.open(b), Options{Name: "a"})
				n := connectNode(b, s)
				for b.Loop() {
					var refused atomic.Int64
					var asking sync.WaitGroup
					waits, began := make([]time.Duration, 4*perSecond), time.Now()
					for i := range waits {
						due := began.Add(time.Second * time.Duration(i) / time.Duration(perSecond))
						time.Sleep(time.Until(due))
						asking.Go(func() {
							if !askNewCeiling(n) {
								refused.Add(1)
							}
							waits[i] = time.Since(due)
						})
					}
					asking.Wait()
					slices.Sort(waits)
					b.ReportMetric(float64(refused.Load()), "refused")
					b.ReportMetric(float64(len(waits)), "requests")
					b.ReportMetric(waits[len(waits)/2].Seconds()*1000, "p50-ms")
					b.ReportMetric(waits[len(waits)*99/100].Seconds()*1000, "p99-ms")
				}
			})
		}
	}
}
