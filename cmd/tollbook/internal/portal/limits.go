package portal

import (
	"net/http"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// ceiling is a limit with a calendar period, which may be on money.
type ceiling struct {
	api.TenantLimit
	currency string
}

func (c ceiling) Title() string {
	if c.Spend == "" {
		return limitText(c.Limit)
	}
	return c.Figure(c.Spend.Quantity()) + " each " + string(c.Per)
}

// Figure writes a part of the ceiling.
func (c ceiling) Figure(n schemas.Quantity) string {
	if c.Spend == "" {
		return human.Grouped(n.String())
	}
	return human.Price(n.String(), c.currency) + " " + c.currency
}

// Bar shows how much of the ceiling is used.
func (c ceiling) Bar(used schemas.Quantity) meter {
	if c.Spend == "" {
		return meterOf(int64(min(used.Whole, schemas.MaxQuantity)), c.Ceiling)
	}
	return meterOf(int64(price.Ticks(used)), c.CeilingSize())
}

func limitsPage(p *page) error {
	limits, err := get[api.TenantLimits](p, p.tenantPath("limits"), nil)
	if err != nil {
		return err
	}
	data := struct {
		*page
		api.Caps
		Ceilings []ceiling
		Rates    []api.TenantLimit
	}{page: p, Caps: limits.Caps}
	for _, l := range limits.Limits {
		if l.CeilingSize() > 0 {
			data.Ceilings = append(data.Ceilings, ceiling{l, limits.Currency})
		} else {
			data.Rates = append(data.Rates, l)
		}
	}
	return render(p, "limits", "Limits", data)
}

// changeCap sets the tenant's own cap, or removes it.
func changeCap(p *page) error {
	r := client.Request{Method: http.MethodPut, Path: p.tenantPath("cap"), Body: client.JSON(api.CapRequest{Spend: p.form("spend")})}
	if p.form("verb") == "remove" {
		r.Method, r.Body = http.MethodDelete, nil
	}
	if _, err := client.Call[api.CapReceipt](p.ctx, p.site.client, r); err != nil {
		return err
	}
	return p.redirect(p.To("limits", "done", "cap"))
}
