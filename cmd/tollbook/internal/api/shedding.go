package api

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/schemas"
)

const (
	shedWindow      = 5 * time.Minute
	maxShedTenants  = 20
	namedInAFinding = 3
)

// Shedding is what was shed in the last 5 minutes.
type Shedding struct {
	Requests uint64            `json:"requests"`
	InOutage uint64            `json:"in_outage" doc:"Those of the requests that got 503 because a limit could not be checked."`
	Services []ServiceShedding `json:"services" doc:"Every service that had requests."`
	Tenants  []ShedTenant      `json:"tenants" doc:"The 20 that lost most, the most first."`
	// MoreTenants says that Tenants leaves some out.
	MoreTenants bool `json:"more_tenants"`
}

// ServiceShedding is what an overload did to each tier of a service's requests.
type ServiceShedding struct {
	Service string       `json:"service"`
	Level   schemas.Tier `json:"level" doc:"The highest tier that has lost requests, if any has."`
	Tiers   []TierShed   `json:"tiers" doc:"In the order in which they are shed."`
}

// TierShed is how many of a tier's requests were shed.
type TierShed struct {
	Tier     schemas.Tier `json:"tier"`
	Requests uint64       `json:"requests"`
	Shed     uint64       `json:"shed"`
}

// ShedTenant is a tenant whose requests were shed.
type ShedTenant struct {
	Tenant string `json:"tenant"`
	Shed   uint64 `json:"shed"`
}

var shedOrder = []schemas.Tier{schemas.Free, schemas.Paid, schemas.Enterprise}

func readShedding(ctx context.Context, warehouse *books.Warehouse, now time.Time) (*Shedding, error) {
	recent := books.Filter{Range: books.Range{FromUS: now.Add(-shedWindow).UnixMicro(), ToUS: books.AllTime().ToUS}}
	rows, err := warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: recent, By: []string{"service", "tier", "scope"}})
	if err != nil {
		return nil, err
	}
	s := &Shedding{Services: []ServiceShedding{}, Tenants: []ShedTenant{}}
	for _, row := range rows {
		s.add(row)
	}
	if s.Requests == 0 {
		return s, nil
	}
	recent.Verdict = string(schemas.Shed)
	if rows, err = warehouse.Usage.Totals(ctx, books.UsageQuery{Filter: recent, By: []string{"tenant"}, MostRefused: true, Limit: maxShedTenants + 1}); err != nil {
		return nil, err
	}
	s.MoreTenants = len(rows) > maxShedTenants
	for _, row := range rows[:min(len(rows), maxShedTenants)] {
		s.Tenants = append(s.Tenants, ShedTenant{row.Get("tenant"), row.Shed})
	}
	return s, nil
}

// add takes rows in the order of their services.
func (s *Shedding) add(row books.UsageRow) {
	rank := slices.Index(shedOrder, schemas.Tier(row.Get("tier")))
	if rank < 0 {
		return // events, and requests with no valid credential, have no tier
	}
	if s.Requests += row.Shed; schemas.Scope(row.Get("scope")) == schemas.ScopeOutage {
		s.InOutage += row.Shed
		return // it says nothing of the service's load
	}
	if name := row.Get("service"); len(s.Services) == 0 || s.Services[len(s.Services)-1].Service != name {
		s.Services = append(s.Services, ServiceShedding{Service: name, Tiers: []TierShed{{Tier: shedOrder[0]}, {Tier: shedOrder[1]}, {Tier: shedOrder[2]}}})
	}
	service := &s.Services[len(s.Services)-1]
	service.Tiers[rank].Requests += row.Allow + row.Deny + row.Shed
	service.Tiers[rank].Shed += row.Shed
	if row.Shed > 0 && rank > slices.Index(shedOrder, service.Level) {
		service.Level = shedOrder[rank]
	}
}

// findings are only warnings: shedding is what an overloaded service is meant to do, and a node that still answers 503 says so itself.
func (s *Shedding) findings() (findings []Finding) {
	if s == nil || s.Requests == 0 {
		return nil
	}
	var names []string
	for _, t := range s.Tenants[:min(len(s.Tenants), namedInAFinding)] {
		names = append(names, fmt.Sprintf("%q", t.Tenant))
	}
	whose := strings.Join(names, ", ")
	if len(s.Tenants) > namedInAFinding {
		whose += " and others"
	}
	f := Finding{Amber, "shedding", fmt.Sprintf("In the last 5 minutes the gateways shed %s of %s.", human.Count(s.Requests, "request"), whose),
		"If the service can take more, raise its `capacity`. Shed requests are not billed."}
	if s.InOutage > 0 {
		f.Detail += fmt.Sprintf(" %s of them got 503, because a limit could not be checked.", human.Number(s.InOutage))
		f.Advice = "Check that the gateways reach their allocators. Shed requests are not billed."
	}
	return []Finding{f}
}
