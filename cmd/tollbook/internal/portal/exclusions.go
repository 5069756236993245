package portal

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

type exclusionsData struct {
	*page
	billing.ExclusionPage
	// Preview is what the filters in the address would exclude, or nil. Problem says why they cannot be used.
	Preview *billing.ExclusionResult
	Problem string
	// NewID goes into the form, so that sending it twice makes one exclusion.
	NewID string
}

// exclusionField is a filter in the form.
type exclusionField struct{ Name, Label, Example string }

func (exclusionsData) Fields() []exclusionField {
	return []exclusionField{
		{"of", "Tenant", ""}, {"from", "From, in UTC", "2026-11-03T09:12:00Z"}, {"to", "Up to", "2026-11-04"},
		{"application", "Application", ""}, {"credential", "Credential", ""}, {"service", "Service", ""}, {"api", "Route", "GET /v1/orders"},
		{"dimension", "Dimension", "model=large"}, {"event", "Type of event", ""}, {"event_id", "One event's id", ""}, {"event_source", "That event's source", ""},
	}
}

// InForce lists those on the page that can be withdrawn.
func (d exclusionsData) InForce() []billing.Exclusion {
	return slices.DeleteFunc(slices.Clone(d.Exclusions), func(e billing.Exclusion) bool { return e.Withdrawal != nil })
}

// exclusionIn reads the fields of [exclusionsData.Fields], from an address or a form.
func exclusionIn(value func(name string) string) api.NewExclusion {
	field := func(name string) string { return strings.TrimSpace(value(name)) }
	return api.NewExclusion{
		ID: field("id"), Reason: field("reason"), Tenant: field("of"), From: field("from"), To: field("to"),
		Application: field("application"), Credential: field("credential"), Service: field("service"), API: field("api"),
		Dimension: field("dimension"), Event: field("event"), EventID: field("event_id"), EventSource: field("event_source"),
	}
}

func exclusionsPage(p *page) (err error) {
	data := exclusionsData{page: p, NewID: "exclusion-" + strings.ToLower(rand.Text()[:16])}
	if data.ExclusionPage, err = get[billing.ExclusionPage](p, "/exclusions", params{"after": p.Param("after"), "limit": pageRows}); err != nil {
		return err
	}
	if asked := exclusionIn(p.Param); asked.Tenant != "" {
		asked.DryRun = true
		switch preview, err := post[billing.ExclusionResult](p, client.Request{Path: "/exclusions", Body: client.JSON(asked)}); {
		case err == nil:
			data.Preview = &preview
		case statusOf(err) == http.StatusBadRequest || statusOf(err) == http.StatusNotFound:
			data.Problem = err.Error()
		default:
			return err
		}
	}
	return render(p, "exclusions", "Exclusions", data)
}

func excludeUsage(p *page) error {
	if _, err := post[billing.ExclusionResult](p, client.Request{Path: "/exclusions", Body: client.JSON(exclusionIn(p.form))}); err != nil {
		return err
	}
	return p.redirect(p.To("exclusions", "done", "exclude"))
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
