package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// shownHolders is how many of a limit's counts are shown before the rest are asked for.
const shownHolders = 8

// limitCard is one limit, in words.
type limitCard struct {
	api.TenantLimit
	currency string
}

func (c limitCard) Title() string {
	switch {
	case c.Origin == rules.FromBalance:
		return "Prepaid balance"
	case c.Spend != "":
		return c.Figure(c.Spend.Quantity()) + " each " + string(c.Per)
	}
	return limitText(c.Limit)
}

// Whose says whose requests the limit counts together.
func (c limitCard) Whose() string {
	switch {
	case c.Shared:
		return "Shared with other accounts"
	case c.Scope == schemas.ScopeTenant:
		return "The whole account"
	case c.Origin == rules.FromRule:
		return "By " + string(c.Scope)
	}
	return "Each " + string(c.Scope)
}

// Source says what sets the limit.
func (c limitCard) Source() string {
	return map[rules.Origin]string{
		rules.FromPlan: "set by the plan", rules.FromOverride: "set for this account", rules.FromOwnCap: "your own cap",
		rules.FromRoute: "set by the route", rules.FromRule: "a rule of the service", rules.FromBalance: "what requests may still spend",
	}[c.Origin]
}

// Figure writes a part of the limit.
func (c limitCard) Figure(n schemas.Quantity) string {
	if !c.IsMoney() {
		return human.Grouped(n.String())
	}
	return human.Price(n.String(), c.currency) + " " + c.currency
}

// Bar shows how much of the limit is used.
func (c limitCard) Bar(used schemas.Quantity) meter {
	if c.IsMoney() {
		return meterOf(int64(price.Ticks(used)), c.CeilingSize())
	}
	return meterOf(int64(min(used.Whole, schemas.MaxQuantity)), cmp.Or(c.Ceiling, c.Burst, c.Concurrency))
}

// Label names one of the limit's counts by what tells it from the others.
func (c limitCard) Label(h api.Holder) string {
	names := []string{h.Application, h.Credential}
	if c.Service == "" {
		names = append(names, h.Service)
	}
	if c.API == "" {
		names = append(names, h.API)
	}
	return strings.Join(slices.DeleteFunc(names, func(name string) bool { return name == "" }), " / ")
}

// emptyFor says whose counts are used up, of a limit that has several.
func (c limitCard) emptyFor() string {
	empty := slices.DeleteFunc(slices.Clone(c.Holders), func(h api.Holder) bool { return !h.Remaining.IsZero() })
	switch len(empty) {
	case 0:
		return ""
	case 1:
		return ", for " + c.Label(empty[0])
	}
	return ", for " + c.Label(empty[0]) + " and " + human.Count(len(empty)-1, "other")
}

type limitsData struct {
	*page
	api.TenantLimits
	Cards []limitCard
	// UsedUp names the limits that now refuse requests.
	UsedUp []string
}

// Facts is what the form of the cap is made from.
func (d limitsData) Facts() facts {
	return facts{{"Your cap", string(d.OwnCap)}, {"The currency", d.Currency}}
}

// Shown returns the holders that the page lists.
func (d limitsData) Shown(holders []api.Holder) []api.Holder {
	if d.Param("all") != "" {
		return holders
	}
	return holders[:min(len(holders), shownHolders)]
}

func readLimits(p *page) (data limitsData, err error) {
	data.page = p
	data.TenantLimits, err = get[api.TenantLimits](p, p.tenantPath("limits"), nil)
	for _, l := range data.Limits {
		card := limitCard{l, data.Currency}
		if data.Cards = append(data.Cards, card); l.Exhausted && data.Enforcing {
			data.UsedUp = append(data.UsedUp, card.Title()+card.emptyFor())
		}
	}
	// Rates and requests in flight come last, since they mend themselves in moments.
	brief := func(c limitCard) int64 { return min(c.Rate+c.Concurrency, 1) }
	slices.SortStableFunc(data.Cards, func(a, b limitCard) int { return cmp.Compare(brief(a), brief(b)) })
	return data, err
}

func limitsPage(p *page) error {
	data, err := readLimits(p)
	if err != nil {
		return err
	}
	return render(p, "limits", "Limits", data)
}

// changeCap sets the tenant's own cap, or removes it.
func changeCap(p *page) error {
	now, err := readLimits(p)
	if err == nil && p.form(seenField) != "" {
		err = p.unchanged(now.Facts())
	}
	if err != nil {
		return err
	}
	r := client.Request{Method: http.MethodDelete, Path: p.tenantPath("cap")}
	if p.form("verb") != "remove" {
		amount, err := billing.ReadAmount(p.field("spend"), now.Currency)
		if err != nil {
			return badField("spend", err.Error())
		}
		r.Method, r.Body = http.MethodPut, client.JSON(api.CapRequest{Spend: string(amount)})
	}
	if _, err := client.Call[api.CapReceipt](p.ctx, p.site.client, r); err != nil {
		return err
	}
	return p.redirect(p.To("limits", "done", "cap"))
}
