package overview

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
)

// Obstacle is why a period cannot close, for whom, and until when.
type Obstacle struct {
	Cause   string        `json:"cause" enum:"not_ended,unproven,restored,before_the_books"`
	Why     string        `json:"why"`
	When    string        `json:"when"`
	Tenants int           `json:"tenants" doc:"How many listed tenants it holds back."`
	Some    []NamedTenant `json:"some" doc:"Up to 5 of them, unless it holds back all. * stands for the tenants that the configuration does not list."`
	// First and Until are set where only time has to pass.
	First time.Time `json:"first,omitzero" doc:"When the first of them can close."`
	Until time.Time `json:"until,omitzero" doc:"When all of them can."`
}

// NamedTenant is a tenant's id and its present name.
type NamedTenant struct {
	Tenant string `json:"tenant"`
	Name   string `json:"name,omitempty"`
}

func someOf(tenants []string) []NamedTenant {
	some := []NamedTenant{}
	for _, tenant := range tenants[:min(len(tenants), billing.NamedTenants)] {
		some = append(some, NamedTenant{Tenant: tenant})
	}
	return some
}

func obstaclesOf(p *parts, index *billing.PeriodIndex, now time.Time) (found []Obstacle) {
	state := &p.state.value
	if index.Restored {
		found = append(found, Obstacle{
			Cause: "restored", Why: "The books were restored, and may lack invoices that were sent.",
			When: "It can close once the last invoice numbers are confirmed.", Tenants: state.Open, Some: someOf(nil),
		})
	}
	if f := p.forecast.value; f != nil && f.Refusal != "" {
		why, when, _ := strings.Cut(f.Refusal, "; ")
		found = append(found, Obstacle{Cause: "before_the_books", Why: sentence(why), When: sentence(when), Tenants: state.Open, Some: someOf(nil)})
	} else if f != nil && len(f.Unproven) > 0 {
		found = append(found, unproven(&f.Forecast))
	}
	if i := slices.IndexFunc(state.Endings, func(e billing.Ending) bool { return e.At.After(now) }); i >= 0 {
		o := notEnded(state.Endings[i:])
		if i == 0 && !state.Begun && o.Tenants > billing.NamedTenants {
			o.Some = someOf(nil)
		}
		found = append(found, o)
	}
	for _, o := range found {
		for i := range o.Some {
			o.Some[i].Name = index.Name(o.Some[i].Tenant)
		}
	}
	return found
}

func sentence(clause string) string { return strings.ToUpper(clause[:1]) + clause[1:] + "." }

func unproven(f *billing.Forecast) Obstacle {
	listed := slices.DeleteFunc(slices.Clone(f.Unproven), func(tenant string) bool { return tenant == billing.Others })
	o := Obstacle{
		Cause: "unproven", Why: "Records are missing or in doubt.", Tenants: len(listed), Some: someOf(listed),
		When: "It can close once they have arrived, or an operator has waived them.",
	}
	if len(listed) == 0 {
		o.Some = someOf(f.Unproven)
	}
	var nodes []string
	for _, gap := range f.Proof.Gaps {
		if gap.Node != "" && len(nodes) <= billing.NamedTenants && !slices.Contains(nodes, gap.Node) {
			nodes = append(nodes, gap.Node)
		}
	}
	if len(nodes) > billing.NamedTenants {
		nodes[billing.NamedTenants] = "and more"
	}
	if nodes != nil {
		o.Why = fmt.Sprintf("Records from %s are missing or in doubt.", strings.Join(nodes, ", "))
	}
	return o
}

// notEnded names first the tenants that are waited for longest.
func notEnded(endings []billing.Ending) Obstacle {
	o := Obstacle{Cause: "not_ended", Why: "The period has not ended.", First: endings[0].At, Until: endings[len(endings)-1].At}
	var some []string
	for _, e := range slices.Backward(endings) {
		if o.Tenants += e.Tenants; e.Tenants > 0 {
			some = append(some, e.Some...)
		}
	}
	if some == nil {
		some = []string{billing.Others}
	}
	const layout = "2 January 2006, 15:04 UTC"
	if o.Some, o.When = someOf(some), "It can close from "+o.Until.Format(layout)+"."; o.First.Before(o.Until) {
		o.When = fmt.Sprintf("The first can close from %s, and all from %s.", o.First.Format(layout), o.Until.Format(layout))
	}
	return o
}

// Whom says in words whom an obstacle holds back.
func (o Obstacle) Whom() string {
	switch {
	case len(o.Some) == 0:
		return "any tenant"
	case o.Tenants == 0:
		return "the tenants that the configuration does not list"
	}
	var names []string
	for _, t := range o.Some {
		if t.Name == "" || t.Name == t.Tenant {
			names = append(names, t.Tenant)
		} else {
			names = append(names, fmt.Sprintf("%s (%s)", t.Name, t.Tenant))
		}
	}
	if more := o.Tenants - len(o.Some); more > 0 {
		return strings.Join(names, ", ") + " and " + human.Number(more) + " more"
	}
	return strings.Join(names, ", ")
}
