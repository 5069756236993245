package control_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/control/feed"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

var verbatim = store.Options{Actor: "ada", Now: noon, Prune: true, AsWritten: true}

// replica is what a node makes of a feed.
type replica struct {
	services []string
	region   string
	version  nodewire.Version
	objects  map[string]string
	snapshot *rules.Snapshot
	wholes   int
	received int // objects, in the last update
}

// pull calls during, if it is not nil, after the first object.
func (r *replica) pull(ctx context.Context, feed *feed.Feed, wait time.Duration, during func()) error {
	return feed.Next(ctx, nodewire.Ask{Since: r.version, Seen: r.version, Services: r.services, Region: r.region, Wait: wait}, r.take(during))
}

func (r *replica) take(during func()) func(nodewire.Update) error {
	return func(u nodewire.Update) (err error) {
		if u.Whole {
			r.objects, r.snapshot = map[string]string{}, nil
			r.wholes++
		}
		var objects []rules.Object
		for o, err := range u.Objects {
			if err != nil {
				return err
			}
			if objects = append(objects, o); len(objects) == 1 && during != nil {
				during()
			}
			key := string(o.Kind) + " " + o.ID
			if r.objects[key] = string(o.Body); o.Body == nil {
				delete(r.objects, key)
			}
		}
		r.version, r.received = u.Version, len(objects)
		r.snapshot, err = r.snapshot.Apply(u.Number, objects)
		return err
	}
}

func (f fixture) pulled(r *replica, feed *feed.Feed) *replica {
	f.Helper()
	if err := r.pull(f.Context(), feed, 0, nil); err != nil {
		f.Fatalf("the cluster %q: %v", r.services, err)
	}
	return r
}

// randomServices has services that come and go and trade routes, and rules that move among them.
func randomServices(random *rand.Rand) *rules.Config {
	cfg := parse(base)
	cfg.Services, cfg.Rules = map[string]rules.Service{}, map[string]rules.Rule{}
	scopes := []rules.RuleScope{{}, {Service: rules.Each}, {API: "/"}}
	for _, name := range []string{"a", "b", "c"} {
		if random.IntN(5) == 0 {
			continue
		}
		api := fmt.Sprint("GET /", random.IntN(3))
		cfg.Services[name] = rules.Service{Hosts: []string{name + ".example"}, Routes: []rules.Route{{API: api}}}
		scopes = append(scopes, rules.RuleScope{Service: name}, rules.RuleScope{Service: name, API: api})
		cfg.Rules["on-"+api[5:]] = rules.Rule{Scope: rules.RuleScope{API: api}, Limit: rules.Limit{Rate: 1, Per: "1s"}}
	}
	for range 3 {
		cfg.Rules[fmt.Sprint("r", random.IntN(5))] = rules.Rule{Scope: scopes[random.IntN(len(scopes))], Limit: rules.Limit{Rate: 1, Per: "1s"}}
	}
	return cfg
}

func TestDeltasAddUpToExactlyTheClustersSnapshot(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		random, feed := rand.New(rand.NewPCG(4, 4)), f.Feed
		replicas := []*replica{{}, {services: []string{"a"}}, {services: []string{"b", "c"}}}
		for range 60 {
			cfg := randomServices(random)
			must(f.Rules.Apply(f.Context(), cfg, verbatim))
			for _, r := range replicas {
				if random.IntN(3) == 0 {
					continue
				}
				want := bodies(slices.DeleteFunc(cfg.Objects(), func(o rules.Object) bool { return !inCluster(cfg, o, r.services) }))
				for how, got := range map[string]*replica{"deltas": r, "a whole snapshot": {services: r.services}} {
					if !maps.Equal(f.pulled(got, feed).objects, want) {
						f.Fatalf("from %s the cluster %q has\n%v\nwant\n%v", how, r.services, got.objects, want)
					}
				}
				if r.wholes != 1 {
					f.Fatalf("the cluster %q was sent %d whole snapshots", r.services, r.wholes)
				}
			}
		}
	})
}

func inCluster(cfg *rules.Config, o rules.Object, services []string) bool {
	switch scope := cfg.Rules[o.ID].Scope; {
	case len(services) == 0:
	case o.Kind == rules.KindService:
		return slices.Contains(services, o.ID)
	case o.Kind != rules.KindRule:
	case len(scope.Service) == 1 && scope.Service != rules.Each:
		return slices.Contains(services, scope.Service)
	case strings.HasPrefix(scope.API, "GET"):
		return slices.ContainsFunc(services, func(name string) bool {
			return len(cfg.Services[name].Routes) > 0 && cfg.Services[name].Routes[0].API == scope.API
		})
	}
	return true
}

func TestRecallLeadsFromAnySnapshotToAnyOther(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		random, feed := rand.New(rand.NewPCG(5, 5)), f.Feed
		for _, r := range []*replica{{}, {services: []string{"b", "c"}}} {
			var had []replica
			for range 15 {
				must(f.Rules.Apply(f.Context(), randomServices(random), verbatim))
				had = append(had, replica{version: f.pulled(r, feed).version, objects: maps.Clone(r.objects)})
			}
			for range 40 {
				want := had[random.IntN(len(had))]
				err := feed.Recall(f.Context(), nodewire.Ask{Since: r.version, Services: r.services}, want.version.Number, r.take(nil))
				if err != nil || r.version != want.version || !maps.Equal(r.objects, want.objects) || r.wholes != 1 {
					f.Fatalf("snapshot %v came as %+v: %v", want, r, err)
				}
			}
		}
	})
}

func TestAWholeSnapshotIgnoresChangesMadeWhileItIsRead(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		before, feed := parse(withRule(1, "SHADOW")), f.Feed
		for i := range 2100 { // more than a page
			before.Tenants[fmt.Sprint("t", i)] = rules.Tenant{Plan: rules.PlanList{{Plan: "team"}}}
		}
		must(f.Rules.Apply(f.Context(), before, verbatim))
		after := parse(withRule(2, "SHADOW"))
		after.Tenants = maps.Clone(before.Tenants)
		after.Tenants["new"] = after.Tenants["t999"]
		delete(after.Tenants, "t999")

		var r replica
		err := r.pull(f.Context(), feed, 0, func() { must(f.Rules.Apply(f.Context(), after, verbatim)) })
		if err != nil || r.version.Number != 2 || !maps.Equal(r.objects, bodies(before.Objects())) {
			f.Fatalf("got snapshot %d with %d objects: %v", r.version.Number, len(r.objects), err)
		}
		if !maps.Equal(f.pulled(&r, feed).objects, bodies(after.Objects())) || r.wholes != 1 {
			f.Fatal("the next delta does not bring the change")
		}
	})
}

func TestWaitingNodesSeeAnotherProcessCommit(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		feed := f.Feed
		first := f.pulled(&replica{}, feed)
		// The one that watches for all may leave at any time.
		leaving, leave := context.WithCancel(f.Context())
		var waiting conc.WaitGroup
		waiting.Go(func() {
			r := replica{version: first.version}
			if err := r.pull(leaving, feed, time.Minute, nil); !errors.Is(err, context.Canceled) {
				f.Errorf("a wait that was cancelled gave %v", err)
			}
		})
		if err := first.pull(f.Context(), feed, time.Millisecond, nil); err != nil || first.version.Number != 1 {
			f.Fatalf("a wait with no change gave snapshot %d, %v", first.version.Number, err)
		}
		var others conc.WaitGroup
		for range 500 {
			others.Go(func() {
				r := replica{version: first.version, snapshot: first.snapshot, objects: map[string]string{}}
				if err := r.pull(f.Context(), feed, time.Minute, nil); err != nil || r.version.Number != 2 || r.wholes > 0 {
					f.Errorf("got snapshot %d and %d whole ones: %v", r.version.Number, r.wholes, err)
				}
			})
		}
		leave()
		waiting.Wait()
		f.reopened().apply(base, ada)
		others.Wait()
	})
}

func TestAFeedThatLagsTakesNoNodeBack(t *testing.T) {
	onBothEngines(t, func(f fixture) {
		lagging := f.Feed
		r := f.pulled(&replica{}, lagging)
		f.apply(base, ada)
		f.pulled(r, f.reopened().Feed)
		if err := r.pull(f.Context(), lagging, time.Millisecond, nil); err != nil || r.version.Number != 2 || r.wholes != 1 {
			f.Fatalf("the node has snapshot %d after %d whole ones: %v", r.version.Number, r.wholes, err)
		}
	})
}
