package rules_test

import (
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

func ExampleCompile() {
	office := rules.Credential{CIDR: rules.CIDR{Prefix: netip.MustParsePrefix("198.18.7.0/24")}}
	snapshot, err := rules.Compile(1, &rules.Config{
		Plans: map[string]rules.Plan{"team": {Limits: rules.Limits{Tenant: []rules.Limit{{Name: "monthly", Ceiling: 1000, Per: rules.Month}}}}},
		Tenants: map[string]rules.Tenant{"contoso": {
			Plan:         rules.PlanList{{Plan: "team"}},
			Applications: map[string]rules.Application{"web": {Credentials: map[string]rules.Credential{"office": office}}},
		}},
		Services: map[string]rules.Service{"directory": {Routes: []rules.Route{{API: "POST /v1/exports", Cost: new(int64(10))}}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	caller, _ := snapshot.Identify("", netip.MustParseAddr("198.18.7.9"))
	route := snapshot.Route("", "POST", "/v1/exports")
	standing := snapshot.Standing(caller, time.Now().UnixMicro())
	for _, counter := range snapshot.AppendCounters(nil, caller, &standing, route) {
		fmt.Printf("%s spends %d of %d under %s\n", caller.Tenant, route.Cost, counter.Quota.Size, counter.Quota.Name)
	}
	// Output: contoso spends 10 of 1000 under monthly
}
