package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

type comparisonData struct {
	*page
	Period billing.Period
	// Prices and On are the form's fields, and Problem is why they were refused.
	Prices, On, Problem string
	Result              *billing.Comparison
	// Search and Order are the form's fields that pick the rows.
	Search, Order string
	// Shown has the first of the Changed tenants that match.
	Shown   []billing.ComparedTenant
	Changed int
}

// comparisonPage shows a form for other prices and, once that is posted, what a period would cost at them.
func comparisonPage(p *page) (err error) {
	// The empty form calls no route that would refuse other roles.
	if p.Who.Role != tokens.RoleAdmin && p.Who.Role != tokens.RoleFinance {
		return pageError{http.StatusForbidden, "This needs a token with the role admin or finance."}
	}
	data := comparisonData{page: p, Prices: p.form("prices"), On: p.form("on"), Search: p.field("q"), Order: p.form("order")}
	if data.Period, err = periodParam(p); err != nil {
		return err
	}
	if p.r.Method == http.MethodPost {
		if err := data.compare(); statusOf(err) == http.StatusUnprocessableEntity || statusOf(err) == http.StatusBadRequest {
			data.Problem = err.Error()
		} else if err != nil {
			return err
		}
	}
	return render(p, "comparison", "Other prices for "+month(data.Period), data)
}

func (d *comparisonData) compare() error {
	result, err := post[billing.Comparison](d.page, client.Request{
		Path: client.Path("/periods/%s/preview", string(d.Period)), Query: params{"on": d.On, "name": "prices", "wait_ms": proofWaitMS},
		Body: strings.NewReader(d.Prices + "\n"), Header: map[string]string{"Content-Type": "application/yaml"},
	})
	if err != nil {
		return err
	}
	matches := overview.Matcher(d.Search)
	changed := slices.DeleteFunc(result.Tenants, func(t billing.ComparedTenant) bool { return t.DifferenceMinor == 0 || !matches(t.Name, t.Tenant) })
	slices.SortStableFunc(changed, func(a, b billing.ComparedTenant) int {
		return cmp.Or(cmp.Compare(a.Currency, b.Currency), cmp.Compare(d.weight(&b), d.weight(&a)))
	})
	d.Result, d.Shown, d.Changed = &result, changed[:min(len(changed), shownCompared)], len(changed)
	return nil
}

const shownCompared = 100

// weight is larger for a tenant that the chosen order puts earlier.
func (d *comparisonData) weight(t *billing.ComparedTenant) int64 {
	switch d.Order {
	case "rise":
		return t.DifferenceMinor
	case "fall":
		return -t.DifferenceMinor
	}
	return max(t.DifferenceMinor, -t.DifferenceMinor)
}
