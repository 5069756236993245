package rules

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func ExampleConfig_Validate() {
	cfg := Config{Tenants: map[string]Tenant{"contoso": {Plan: PlanList{{Plan: "team"}}}}}
	fmt.Println(cfg.Validate())
	// Output: tenants.contoso.plan: there is no plan "team"; name one from plans
}

func TestApplyChecksTheResultAndLeavesItsSourceAlone(t *testing.T) {
	put := func(kind Kind, id, body string) Object { return Object{kind, id, []byte(body)} }
	s, err := new(Snapshot).Apply(1, []Object{
		put(KindCredential, "t/a/c", `{"cidr":"10.0.0.0/8"}`), put(KindApplication, "t/a", `{}`),
		put(KindTenant, "t", `{"plan":"p"}`), put(KindPlan, "p", `{}`),
	})
	if err != nil {
		t.Fatal(err)
	}
	for want, o := range map[string]Object{
		"plans.p: 1 other":  {Kind: KindPlan, ID: "p"},
		"applications.a: 1": {Kind: KindApplication, ID: "t/a"},
		"same cidr":         put(KindCredential, "t/a/d", `{"cidr":"10.0.0.0/8"}`),
		"anonymous callers": put(KindTenant, "ip:1", `{"plan":"p"}`),
		"conflicts with":    put(KindService, "s", `{"routes":[{"api":"/a/{x}"},{"api":"/{y}/b"}]}`),
		"no route":          put(KindRule, "r", `{"scope":{"api":"/x"},"limit":{"rate":1,"per":"1s"}}`),
		"10 years":          put(KindRule, "r", `{"limit":{"rate":1,"per":"1h","burst":999999999999}}`),
	} {
		if _, err := s.Apply(2, []Object{o}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	moved, err := s.Apply(2, []Object{put(KindCredential, "t/a/b", `{"cidr":"10.0.0.0/8"}`), {Kind: KindCredential, ID: "t/a/c"}})
	if err != nil {
		t.Fatal(err)
	}
	for want, s := range map[string]*Snapshot{"c": s, "b": moved} {
		if p, _ := s.Identify("", netip.MustParseAddr("10.1.1.1")); p == nil || p.Credential != want {
			t.Errorf("got %+v, want credential %s", p, want)
		}
	}
}
