package rules

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestOutranksAgreesWithTheCountersOfEveryRequest(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(values ...string) string { return values[random.IntN(len(values))] }
	seen := map[[2]bool]int{}
	for range 1500 {
		byTenant, byRoute := random.IntN(4) > 0, random.IntN(2) > 0
		draw := func() Rule {
			r := Rule{
				Scope: RuleScope{Service: "chat"}, Limit: Limit{Rate: 1, Per: "1s", Meter: pick("", "requests", "bytes", "tokens")},
				Mode: Mode(pick("ENFORCE", "ENFORCE", "SHADOW")), Priority: random.Int64N(3) - 1,
			}
			if byTenant != (random.IntN(10) == 0) {
				r.Scope.Tenant = pick(Each, "a", "b")
			}
			if byRoute {
				r.Scope.API = pick(Each, "/ask", "/list")
			}
			return r
		}
		upper, lower := draw(), draw()
		compile := func(rules map[string]Rule) *Snapshot {
			s, err := Compile(1, &Config{
				Plans: map[string]Plan{"p": {}}, Tenants: map[string]Tenant{"a": {Plan: PlanList{{Plan: "p"}}}, "b": {Plan: PlanList{{Plan: "p"}}}}, Rules: rules,
				Services: map[string]Service{"chat": {Routes: []Route{{API: "/ask", Meters: map[string]Meter{"tokens": {}}}, {API: "/list"}}}},
			})
			if err != nil {
				t.Fatal(err)
			}
			return s
		}
		meetLower := func(s *Snapshot) (requests int) {
			for request := range strings.FieldsSeq("a/ask a/list b/ask b/list") {
				p := newPrincipal(request[:1], "web", "key")
				st := s.Standing(&p, 0)
				if slices.ContainsFunc(s.AppendCounters(nil, &p, &st, s.Route("", "GET", request[1:])), func(c Counter) bool { return c.Quota.Name == "lower" }) {
					requests++
				}
			}
			return requests
		}
		both := compile(map[string]Rule{"upper": upper, "lower": lower})
		alone, left := meetLower(compile(map[string]Rule{"lower": lower})), meetLower(both)
		o, outranks := both.Outranks(upper, lower)
		if seen[[2]bool{outranks, o.Wholly}]++; outranks != (left < alone) || o.Wholly && left > 0 {
			t.Fatalf("%+v over %+v leaves %d of %d requests, but got %v, %+v", upper, lower, left, alone, outranks, o)
		}
	}
	if len(seen) != 3 {
		t.Errorf("the cases were only %v", seen)
	}
}
