package api

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
)

func TestAHotTenantIsWarnedOfOnlyWhereItMatters(t *testing.T) {
	shed := func(tenant string) *Shedding { return &Shedding{Tenants: []ShedTenant{{tenant, 9}}} }
	for _, c := range []struct {
		name          string
		requests      uint64
		hasAllocators bool
		shedding      *Shedding
		warnings      int
	}{
		{"too small to burden anything", 5999, true, shed("fabrikam"), 0},
		{"on one machine", 6000, false, nil, 0},
		{"shed itself", 6000, false, shed("contoso"), 0},
		{"while another is shed", 6000, false, shed("fabrikam"), 1},
		{"on one allocator", 6000, true, nil, 1},
	} {
		if got := hotFindings([]books.TenantShare{{Tenant: "contoso", Requests: c.requests, Share: 0.9}}, c.hasAllocators, c.shedding); len(got) != c.warnings {
			t.Errorf("%s: %+v", c.name, got)
		}
	}
}

func TestManyFindingsOfOneCauseHideNoOther(t *testing.T) {
	findings := []Finding{{Health: Amber, Cause: "shedding"}}
	for range 1000 {
		findings = append(findings, Finding{Health: Red, Cause: "node_gone"})
	}
	health := judge(append(findings, Finding{Health: Red, Cause: "spool"}))
	if got := health.Findings; health.Verdict != Red || len(got) != 7 || !strings.Contains(got[4].Detail, "995 more") || got[5].Cause != "spool" || got[6].Health != Amber {
		t.Errorf("%+v", health)
	}
}
