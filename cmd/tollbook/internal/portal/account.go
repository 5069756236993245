package portal

// The staff's page about one tenant: its suspension and its deletion.

import (
	"net/http"
	"strconv"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

type accountData struct {
	*page
	// Listed is nil for a tenant that the configuration does not list.
	Listed *api.TenantView
}

// Admin reports whether the visitor may delete the tenant.
func (d accountData) Admin() bool { return d.Who.Role == tokens.RoleAdmin }

func accountPage(p *page) error {
	tenant, err := get[api.TenantView](p, client.Path("/tenants/%s", p.Account.Tenant), nil)
	if statusOf(err) == http.StatusNotFound {
		return render(p, "account", "Account", accountData{page: p})
	} else if err != nil {
		return err
	}
	return render(p, "account", "Account", accountData{p, &tenant})
}

func changeSuspension(p *page) error {
	verb := "suspend"
	if p.form("verb") == "resume" {
		verb = "resume"
	}
	if _, err := post[api.Suspension](p, client.Request{Path: p.tenantPath(verb), Query: params{"reason": p.form("reason")}}); err != nil {
		return err
	}
	return p.redirect(p.To("account", "done", verb))
}

func deleteTenant(p *page) error {
	if p.form("sure") == "" {
		return pageError{http.StatusBadRequest, "Tick the box to delete the tenant."}
	}
	version, _ := strconv.ParseUint(p.form("version"), 10, 64) // no tenant is at version 0
	_, err := client.Call[api.Receipt](p.ctx, p.site.client, client.Request{
		Method: http.MethodDelete, Path: client.Path("/tenants/%s", p.Account.Tenant), Query: params{"reason": p.form("reason")},
		Header: map[string]string{"If-Match": api.ETag(version)},
	})
	if err != nil {
		return err
	}
	return p.redirect(root + "tenants?done=delete")
}
