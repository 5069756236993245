package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

type exclusionsData struct {
	*page
	overview.ExclusionList
}

// exclusionField is a filter that narrows an exclusion.
type exclusionField struct{ Name, Label, Example string }

func (exclusionsData) Fields() []exclusionField {
	return []exclusionField{
		{"application", "Application", ""}, {"credential", "Credential", ""}, {"service", "Service", ""}, {"api", "Route", "GET /v1/orders"},
		{"dimension", "Dimension", "model=large"}, {"event", "Type of event", ""}, {"event_id", "One event's id", ""}, {"event_source", "That event's source", ""},
	}
}

// InForce lists those on the page that can be withdrawn.
func (d exclusionsData) InForce() []billing.Exclusion {
	return slices.DeleteFunc(slices.Clone(d.Exclusions), func(e billing.Exclusion) bool { return e.Withdrawal != nil })
}

func exclusionsPage(p *page) (err error) {
	data := exclusionsData{page: p}
	if data.ExclusionList, err = get[overview.ExclusionList](p, "/exclusions", params{"tenant": p.Param("of"), "after": p.Param("after"), "limit": pageRows}); err != nil {
		return err
	}
	return render(p, "exclusions", "Exclusions", data)
}

// typedTime gives a time with no offset that of the page's zone. The API reads all else, and says what is wrong with it.
func (p *page) typedTime(name string) string {
	for _, layout := range []string{"2006-01-02 15:04", time.DateTime} {
		if t, err := time.ParseInLocation(layout, strings.Replace(p.field(name), "T", " ", 1), p.zone); err == nil {
			return t.Format(time.RFC3339)
		}
	}
	return p.field(name)
}

// speakOf makes the page one about a tenant that its form names, and in that tenant's time zone.
func (p *page) speakOf(tenant string) error {
	account, err := get[api.Account](p, client.Path("/tenants/%s/account", tenant), nil)
	if statusOf(err) == http.StatusNotFound { // a deleted tenant's usage is still billed
		account = api.Account{Tenant: tenant}
	} else if err != nil {
		return err
	}
	if p.zone, err = time.LoadLocation(account.Timezone); err != nil {
		return err
	}
	p.Account, p.tenant = account, account.Tenant
	return nil
}

func excludeUsage(p *page) error {
	if err := p.speakOf(p.field("of")); err != nil {
		return err
	}
	account := p.Account
	asked := api.NewExclusion{
		ID: p.formID(), Reason: p.field("reason"), DryRun: true, Tenant: account.Tenant, From: p.typedTime("from"), To: p.typedTime("to"), Zone: account.Timezone,
		Application: p.field("application"), Credential: p.field("credential"), Service: p.field("service"), API: p.field("api"),
		Dimension: p.field("dimension"), Event: p.field("event"), EventID: p.field("event_id"), EventSource: p.field("event_source"),
	}
	send := func() (billing.ExclusionResult, error) {
		return post[billing.ExclusionResult](p, client.Request{Path: "/exclusions", Body: client.JSON(asked)})
	}
	tried, err := send()
	if err == nil && !tried.Repeated {
		if asked.DryRun, err = false, p.confirmedEffect(exclusionPreview(p, &tried), tried.Effect); err == nil {
			_, err = send()
		}
	}
	if err != nil {
		return err
	}
	return p.redirect(p.To("exclusions", "tenant", "", "of", account.Tenant, "done", "exclude"))
}

func exclusionFacts(p *page, e *billing.Exclusion) facts {
	filters := e.Filters()
	slices.Sort(filters)
	return facts{
		p.tenantFact(), {"From", p.Second(e.From.UnixMicro())}, {"Up to", p.Second(e.To.UnixMicro())}, {"Time zone", p.Zone()},
		{"Which usage", cmp.Or(strings.Join(filters, ", "), "All")},
	}
}

func exclusionPreview(p *page, tried *billing.ExclusionResult) preview {
	v := preview{
		Title: "Exclude " + human.Count(tried.Records, "billable record") + " of " + p.tenantName() + "?", Button: "Exclude the usage",
		Facts: append(exclusionFacts(p, &tried.Exclusion), fact{"Reason", tried.Reason}),
	}
	if tried.Records == 0 {
		v.Warnings = append(v.Warnings, "No billable record matches so far, beyond those that other exclusions take. Check the times and the filters.")
	}
	if tried.To.After(p.now) {
		v.Warnings = append(v.Warnings, "It ends in the future, so matching usage is free until then.")
	}
	return v
}

func withdrawExclusion(p *page) error {
	send := func(dryRun bool) (billing.ExclusionResult, error) {
		query := params{"reason": p.field("reason"), "dry_run": strconv.FormatBool(dryRun)}
		return post[billing.ExclusionResult](p, client.Request{Path: client.Path("/exclusions/%s/withdraw", p.form("id")), Query: query})
	}
	tried, err := send(true)
	if err != nil {
		return err
	} else if tried.Repeated {
		return pageError{http.StatusConflict, "Nothing was done, since this exclusion was withdrawn on " + p.Minute(tried.Withdrawal.Time) + "."}
	} else if err := p.speakOf(tried.Tenant); err != nil {
		return err
	}
	err = p.confirmedEffect(preview{
		Title: "Bill " + p.tenantName() + " for " + human.Count(tried.Records, "excluded record") + " after all?", Button: "Withdraw the exclusion", Danger: true,
		Facts: append(exclusionFacts(p, &tried.Exclusion), fact{"Why it was excluded", tried.Reason}, fact{"Reason", p.field("reason")}),
	}, tried.Effect)
	if err == nil {
		_, err = send(false)
	}
	if err != nil {
		return err
	}
	return p.redirect(p.To("exclusions", "tenant", "", "of", tried.Tenant, "done", "withdraw"))
}
