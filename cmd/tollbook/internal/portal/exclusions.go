package portal

import (
	"cmp"
	"net/http"
	"slices"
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

func excludeUsage(p *page) error {
	account, err := get[api.Account](p, client.Path("/tenants/%s/account", p.field("of")), nil)
	if statusOf(err) == http.StatusNotFound { // a deleted tenant's usage is still billed
		account = api.Account{Tenant: p.field("of")}
	} else if err != nil {
		return err
	}
	if p.zone, err = time.LoadLocation(account.Timezone); err != nil {
		return err
	}
	p.Account, p.tenant = account, account.Tenant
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

func exclusionPreview(p *page, tried *billing.ExclusionResult) preview {
	filters := tried.Filters()
	slices.Sort(filters)
	v := preview{
		Title: "Exclude " + human.Count(tried.Records, "billable record") + " of " + p.tenantName() + "?", Button: "Exclude the usage",
		Facts: facts{
			p.tenantFact(), {"From", p.Second(tried.From.UnixMicro())}, {"Up to", p.Second(tried.To.UnixMicro())}, {"Time zone", p.Zone()},
			{"Which usage", cmp.Or(strings.Join(filters, ", "), "All")}, {"Reason", tried.Reason},
		},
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
	if p.form("sure") == "" {
		return pageError{http.StatusBadRequest, "Tick the box to withdraw the exclusion."}
	}
	_, err := post[billing.ExclusionResult](p, client.Request{Path: client.Path("/exclusions/%s/withdraw", p.form("id")), Query: params{"reason": p.form("reason")}})
	if err != nil {
		return err
	}
	return p.redirect(p.To("exclusions", "done", "withdraw"))
}
