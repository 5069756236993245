package portal

// The form that creates or edits a rule.

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// The kinds of limit, as the form names them.
const (
	rateKind        = "rate"
	ceilingKind     = "ceiling"
	spendKind       = "spend"
	concurrencyKind = "concurrency"
)

// ruleForm is what the form starts with.
type ruleForm struct {
	*page
	rules.Rule
	// ID and Version are of the rule that is edited. A new rule has neither.
	ID      string
	Version uint64
	// Replaces is the rule of which a new one is a copy.
	Replaces string

	Kind, Amount             string
	Services, Routes, Meters []string
}

func ruleFormPage(p *page) error {
	form := ruleForm{page: p, Rule: rules.Rule{Scope: rules.RuleScope{Tenant: rules.Each}}}
	title := "New rule"
	if id := cmp.Or(p.Param("id"), p.Param("copy")); id != "" {
		current, err := readRule(p, id)
		if err != nil {
			return err
		}
		form.Rule = current.Rule
		if version, _ := strconv.ParseUint(p.Param("from"), 10, 62); version != 0 {
			earlier, err := readVersion(p, id, version)
			if err != nil {
				return err
			}
			form.Rule = *cmp.Or(earlier, &current.Rule)
		}
		switch {
		case p.Param("id") == "":
			form.Replaces, form.Mode, form.Priority = id, rules.Shadow, max(form.Priority, current.Priority)+1
		case current.Effect.Deleted:
			return pageError{http.StatusConflict, "This rule has been deleted. Its page can bring it back."}
		default:
			form.ID, form.Version, title = id, current.Version, "Edit "+id
		}
	}
	switch l := form.Limit; {
	case l.Concurrency > 0:
		form.Kind, form.Amount = concurrencyKind, fmt.Sprint(l.Concurrency)
	case l.Spend != "":
		form.Kind, form.Amount = spendKind, string(l.Spend)
	case l.Ceiling > 0:
		form.Kind, form.Amount = ceilingKind, fmt.Sprint(l.Ceiling)
	case l.Rate > 0:
		form.Kind, form.Amount = rateKind, fmt.Sprint(l.Rate)
	default:
		form.Kind, form.Limit.Per = rateKind, "1s"
	}
	services, err := ownServices(p)
	if err != nil {
		return err
	}
	form.suggest(services)
	return render(p, "rule-form", title, form)
}

// suggest fills in the lists to choose from.
func (f *ruleForm) suggest(services map[string]rules.Service) {
	const mostRoutes = 1000
	if _, listed := services[f.Scope.Service]; !listed && rules.NamesOne(f.Scope.Service) {
		services[f.Scope.Service] = rules.Service{}
	}
	f.Services = slices.Sorted(maps.Keys(services))
	routes, meters := map[string]bool{}, map[string]bool{schemas.MeterUnits: true, schemas.MeterRequests: true, schemas.MeterBytes: true}
	for _, service := range services {
		for _, route := range service.Routes {
			routes[route.API] = true
			for meter := range route.Meters {
				meters[meter] = true
			}
		}
	}
	f.Routes, f.Meters = slices.Sorted(maps.Keys(routes))[:min(len(routes), mostRoutes)], slices.Sorted(maps.Keys(meters))
}

// groupedNumber is a number with commas between its thousands. Any other comma could be a decimal mark.
var groupedNumber = regexp.MustCompile(`^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$`)

func (p *page) numberText(name string) string {
	if text := p.field(name); groupedNumber.MatchString(text) {
		return strings.ReplaceAll(text, ",", "")
	}
	return p.field(name)
}

// wholeField reads a whole number, which is 0 if the field is empty.
func (p *page) wholeField(name, label string) (int64, error) {
	n, err := strconv.ParseInt(cmp.Or(p.numberText(name), "0"), 10, 64)
	if err != nil {
		return 0, badField(name, label+" must be a whole number, such as 1000.")
	}
	return n, nil
}

// typedRule reads the form. What the form does not ask for is kept from was, where it still fits. The API checks the rest.
func typedRule(p *page, was rules.Rule) (r rules.Rule, err error) {
	r.Scope = rules.RuleScope{
		Service: p.form("service"), API: p.field("api"), Plan: p.field("plan"),
		Tenant: p.field("tenant"), Application: p.field("application"), Credential: p.field("credential"),
	}
	if r.Limit, err = typedLimit(p); err != nil {
		return r, err
	}
	if r.Priority, err = p.wholeField("priority", "The priority"); err != nil {
		return r, err
	}
	if r.Mode, r.FailMode = rules.Mode(cmp.Or(p.form("mode"), string(rules.Shadow))), rules.FailMode(p.form("failMode")); r.FailMode == rules.FailOpen && was.FailMode == "" {
		r.FailMode = "" // the default
	}
	if (r.Limit.Rate > 0) == (was.Limit.Rate > 0) && r.Limit.Concurrency == 0 {
		r.Algorithm = was.Algorithm
	}
	return r, nil
}

var plainAmount = regexp.MustCompile(`^\d+(\.\d+)?$`)

func typedLimit(p *page) (l rules.Limit, err error) {
	if p.form("kind") == spendKind {
		if !plainAmount.MatchString(p.numberText("amount")) {
			return l, badField("amount", "Write the amount in digits, with a point and no currency, such as 500.00.")
		}
		return rules.Limit{Spend: price.Decimal(p.numberText("amount")), Per: rules.Per(p.form("period"))}, nil
	}
	amount, err := p.wholeField("amount", "The limit")
	if err != nil {
		return l, err
	} else if amount < 1 {
		return l, badField("amount", "The limit must be at least 1.")
	}
	switch p.form("kind") {
	case rateKind:
		l = rules.Limit{Rate: amount, Per: rules.Per(strings.ReplaceAll(p.field("per"), " ", "")), Meter: p.field("meter")}
		l.Burst, err = p.wholeField("burst", "The burst")
	case ceilingKind:
		l = rules.Limit{Ceiling: amount, Per: rules.Per(p.form("period")), Meter: p.field("meter")}
	case concurrencyKind:
		l.Concurrency = amount
	default:
		err = badField("kind", "Choose a kind of limit.")
	}
	return l, err
}
