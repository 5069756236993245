package portal

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

// handler answers a request for a page. An error that it returns is shown as an error page.
type handler func(*page) error

// page is one request for a page, and who made it. Each template's data embeds
// it, so templates call its methods and those of its location and calendar.
type page struct {
	response
	location
	calendar

	site    *site
	r       *http.Request
	ctx     context.Context
	release func() // frees the request's slots in the throttle

	// Who is empty until a session has been found. CSRF is the token that the session's forms must send back.
	Who  tokens.Grant
	CSRF string
	// Account is the tenant that the page is about, if any.
	Account api.Account

	Section, Title string
}

// serve returns the HTTP handler of a page, which is listed in the menu under section.
func (s *site) serve(section string, answer handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
		p := &page{
			response: response{w: w}, location: location{path: r.URL.Path, query: r.URL.Query()}, calendar: calendar{s.Now(), time.UTC},
			site: s, r: r, ctx: r.Context(), release: func() {}, Section: section,
		}
		defer func() { p.release() }()
		setSecurityHeaders(w.Header(), ownAssets)
		if err := answer(p); err != nil {
			renderError(p, err)
		}
	}
}

// aboutTenant serves a page about the tenant that the URL names, or else the tenant who has signed in.
func aboutTenant(answer handler) handler {
	return func(p *page) error {
		tenant := cmp.Or(p.Param("tenant"), p.Who.Tenant)
		if tenant == "" {
			return p.redirect(root + "tenants")
		}
		account, err := get[api.Account](p, client.Path("/tenants/%s/account", tenant), nil)
		if statusOf(err) == http.StatusNotFound && p.Section == "invoices" && (p.Staff() || tenant == p.Who.Tenant) {
			account, err = api.Account{Tenant: tenant}, nil // invoices outlast their tenant
		}
		if err != nil {
			return err
		}
		zone, err := time.LoadLocation(account.Timezone)
		if err != nil {
			return err
		}
		p.Account, p.zone, p.tenant, p.whose = account, zone, account.Tenant, account.Tenant
		return answer(p)
	}
}

// params is the query of an API call. Empty values are left out.
type params = map[string]string

// get calls the API as whoever has signed in.
func get[T any](p *page, path string, query params) (T, error) {
	return client.Get[T](p.ctx, p.site.client, path, query)
}

// post asks the API for a change, as whoever has signed in.
func post[T any](p *page, r client.Request) (T, error) {
	r.Method = http.MethodPost
	return client.Call[T](p.ctx, p.site.client, r)
}

func (p *page) redirect(to string) error {
	http.Redirect(p.w, p.r, to, http.StatusSeeOther)
	return nil
}

// tenantPath is the path of an API route of the tenant that the page is about.
func (p *page) tenantPath(route string) string {
	return client.Path("/tenants/%s/", p.Account.Tenant) + route
}

// NowUS is when the page was asked for.
func (p *page) NowUS() int64 { return p.now.UnixMicro() }

// Staff reports whether the visitor has signed in, and is not a tenant.
func (p *page) Staff() bool { return p.Who.Role != "" && p.Who.Role != tokens.RoleTenant }

// Public reports whether this is the listener at which only tenants can sign in.
func (p *page) Public() bool { return p.site.throttle != nil }

func (p *page) Menu() []section { return menuOf(p.Who.Role) }

// MenuEntry is the entry of the main menu under which this page is.
func (p *page) MenuEntry() string {
	if p.Staff() && p.Account.Tenant != "" {
		return "tenants"
	}
	return p.Section
}

// Group is the heading that an entry has in an admin's menu.
func (s section) Group() string {
	switch {
	case slices.Contains(s.roles, tokens.RoleFinance):
		return "Billing"
	case slices.Contains(s.roles, tokens.RoleOwner):
		return "Enforcement"
	}
	return "Operations"
}

// TenantMenu is the pages that staff have about one tenant.
func (p *page) TenantMenu() []section {
	if p.Account.Plan == "" { // it has been deleted, and only its invoices are left
		return []section{{Page: "invoices", Label: "Invoices"}}
	}
	return append(slices.Clip(tenantSections), section{Page: "account", Label: "Account"})
}
