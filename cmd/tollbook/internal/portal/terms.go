package portal

// What a tenant pays, now and after each change that is planned, and the form that changes its plan.

import (
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/price"
)

// shownChanges bounds the planned changes whose prices the page lists.
const shownChanges = 12

type termsData struct {
	*page
	Today api.Terms
	// Later has the terms from each date on which they change. More says that there are further ones.
	Later []api.Terms
	More  bool
	// Committed has the running period's estimates that count toward a commitment.
	Committed []billing.Invoice
	PlanNames []string
}

func getTerms(p *page, on civil.Date) (api.Terms, error) {
	query := params{}
	if !on.IsZero() {
		query["on"] = on.String()
	}
	return get[api.Terms](p, p.tenantPath("terms"), query)
}

func termsPage(p *page) (err error) {
	data := termsData{page: p}
	if data.Today, err = getTerms(p, civil.Date{}); err != nil {
		return err
	}
	dates := laterDates(&data.Today)
	data.More = len(dates) > shownChanges
	for _, date := range dates[:min(len(dates), shownChanges)] {
		later, err := getTerms(p, date)
		if err != nil {
			return err
		}
		data.Later = append(data.Later, later)
	}
	if len(data.Commitments()) > 0 {
		current, _ := p.periods()
		estimates, err := getEstimate(p, current)
		if err != nil && statusOf(err) < http.StatusInternalServerError { // the terms need no usage, so they are shown without it
			return err
		}
		data.Committed = slices.DeleteFunc(estimates, func(inv billing.Invoice) bool { return inv.Commitment == nil })
	}
	if p.Staff() {
		if data.PlanNames, err = getPlanNames(p); err != nil {
			return err
		}
	}
	return render(p, "terms", "Plan", data)
}

func getPlanNames(p *page) (names []string, err error) {
	for after := ""; ; {
		plans, err := get[api.Page[api.PlanView]](p, "/plans", params{"limit": "1000", "after": after})
		for _, plan := range plans.Items {
			names = append(names, plan.ID)
		}
		if after = plans.Next; err != nil || after == "" {
			return names, err
		}
	}
}

// laterDates lists, in order, the days to come on which a plan, a contract or a discount begins or ends.
func laterDates(t *api.Terms) (dates []civil.Date) {
	for _, plan := range t.Plans {
		dates = append(dates, plan.From)
	}
	for i, c := range t.Contracts {
		dates = append(dates, c.From)
		for _, d := range c.Discounts {
			for _, date := range []civil.Date{d.From, d.Until} {
				if contractOn(t.Contracts, date) == i {
					dates = append(dates, date)
				}
			}
		}
	}
	dates = slices.DeleteFunc(dates, func(date civil.Date) bool { return !t.On.Before(date) })
	slices.SortFunc(dates, func(a, b civil.Date) int { return b.DaysUntil(a) })
	return slices.Compact(dates)
}

// contractOn returns the index of the contract that holds on a day, or -1.
func contractOn(contracts []price.Contract, day civil.Date) int {
	if i := slices.IndexFunc(contracts, func(c price.Contract) bool { return day.Before(c.From) }); i >= 0 {
		return i - 1
	}
	return len(contracts) - 1
}

// Date writes a date that is the tenant's already, such as a due date.
func (c calendar) Date(date civil.Date) string { return c.Day(date.Midnight(c.zone)) }

// Commitments lists those that have not run out, each as last amended.
func (d termsData) Commitments() (all []*price.Commitment) {
	for _, c := range d.Today.Contracts {
		if c.Commit != nil && d.Today.On.Before(c.Commit.Until()) {
			all = append(slices.DeleteFunc(all, func(earlier *price.Commitment) bool { return earlier.From == c.Commit.From }), c.Commit)
		}
	}
	return all
}

// Upcoming is [termsData.Commitments] without those whose progress is shown.
func (d termsData) Upcoming() []*price.Commitment {
	return slices.DeleteFunc(d.Commitments(), func(c *price.Commitment) bool {
		return slices.ContainsFunc(d.Committed, func(inv billing.Invoice) bool { return inv.Commitment.From == c.From })
	})
}

// Met is how much of a commitment has been spent.
func (termsData) Met(inv billing.Invoice) meter {
	spent, _ := price.Parse(inv.Commitment.Spent, inv.Currency) // the API wrote both
	amount, _ := price.Parse(inv.Commitment.Amount, inv.Currency)
	m := meterOf(min(spent, amount), amount)
	m.Level = "" // unlike a limit, it is good to reach
	return m
}

// StartsContract reports whether a contract begins on a day.
func (d termsData) StartsContract(day civil.Date) bool {
	return slices.ContainsFunc(d.Today.Contracts, func(c price.Contract) bool { return c.From == day })
}

func (d termsData) HasContract() bool { return contractOn(d.Today.Contracts, d.Today.On) >= 0 }

// Facts is what the form for the plan was made from.
func (d termsData) Facts() facts { return facts{{"Plan", d.plansText(d.Today.Plans, d.Today.On)}} }

// plansText lists the plan that holds on a day, and those after it.
func (c calendar) plansText(plans []rules.DatedPlan, day civil.Date) string {
	var texts []string
	for _, dated := range plans {
		if day.Before(dated.From) {
			texts = append(texts, dated.Plan+" from "+c.Date(dated.From))
		} else {
			texts = []string{dated.Plan}
		}
	}
	return strings.Join(texts, ", then ")
}

// dateField reads a date from the form. An empty field gives otherwise.
func (p *page) dateField(name string, otherwise civil.Date) (date civil.Date, err error) {
	if p.field(name) == "" {
		return otherwise, nil
	} else if err := date.UnmarshalText([]byte(p.field(name))); err != nil {
		return date, badField(name, err.Error())
	} else if date.Year < 1970 || date.Year > 2099 {
		return date, badField(name, "Give a date from 1970 to 2099.")
	}
	return date, nil
}

// changeTerms previews a change of plan or contract, and makes it once that is confirmed.
func changeTerms[Change any](p *page, method, route string, change func(api.TermsEdit) Change, revision string, describe func(*api.TermsReceipt) preview) error {
	send := func(dryRun bool) (api.TermsReceipt, error) {
		return client.Call[api.TermsReceipt](p.ctx, p.site.client, client.Request{
			Method: method, Path: p.tenantPath(route), Query: params{"reason": p.field("reason")}, Body: client.JSON(change(api.TermsEdit{Revision: revision, DryRun: dryRun})),
		})
	}
	tried, err := send(true)
	if err != nil {
		return withoutConfigPaths(err, p.Account.Tenant)
	} else if tried.Already {
		return errSameTerms
	}
	v := describe(&tried)
	v.Facts = append(append(facts{p.tenantFact()}, v.Facts...), fact{"Reason", p.field("reason")})
	for _, notice := range tried.Notices {
		v.Warnings = append(v.Warnings, sentence(notice))
	}
	if err := p.confirmedEffect(v, tried.Effect); err != nil {
		return err
	}
	if _, err := send(false); err != nil {
		return err
	}
	return p.redirect(p.To("terms", "done", route))
}

var errSameTerms = pageError{http.StatusBadRequest, "These are the tenant's terms already, so there is nothing to change."}

// withoutConfigPaths takes off each line of a refusal its place in a config file, which means nothing on a form.
func withoutConfigPaths(err error, tenant string) error {
	if statusOf(err) != http.StatusUnprocessableEntity {
		return err
	}
	lines := strings.Split(err.Error(), "\n")
	for i, line := range lines {
		if place, found := strings.CutPrefix(line, "tenants."+tenant+"."); found {
			_, line, _ = strings.Cut(place, ": ")
			if strings.HasPrefix(place, "contract") {
				line = "in the contract, " + line
			}
		}
		lines[i] = sentence(line)
	}
	return pageError{http.StatusUnprocessableEntity, strings.Join(lines, "\n")}
}

func changePlan(p *page) error {
	today, err := getTerms(p, civil.Date{})
	if err == nil {
		err = p.unchanged(termsData{page: p, Today: today}.Facts())
	}
	if err != nil {
		return err
	}
	from, err := p.dateField("from", today.On)
	if err != nil {
		return err
	}
	plan, since := p.form("plan"), today.On.Plus(-1)
	if from.Before(today.On) {
		since = from.Plus(-1)
	}
	var warnings []string
	if to, err := get[api.PlanView](p, client.Path("/plans/%s", plan), nil); err == nil && to.Prepaid { // the dry run refuses a plan that is not there
		warnings = []string{"This plan is prepaid, so it refuses requests that the balance cannot cover."}
	}
	change := func(edit api.TermsEdit) api.PlanChange {
		return api.PlanChange{Plan: plan, From: from, TermsEdit: edit}
	}
	return changeTerms(p, http.MethodPost, "plan", change, today.Revision, func(tried *api.TermsReceipt) preview {
		return preview{
			Title: "Put " + p.tenantName() + " on " + plan + " from " + p.Date(from) + "?", Button: "Change the plan",
			Facts:    facts{{"Plan before", p.plansText(today.Plans, since)}, {"Plan after", p.plansText(tried.Plans, since)}},
			Warnings: warnings,
		}
	})
}
