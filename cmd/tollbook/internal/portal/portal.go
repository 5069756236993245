// Package portal is the pages that tenants, owners, finance and operators use.
//
// It is a client of the API, called within the process as whoever has signed
// in, so a page can show or do nothing that the API would refuse that token.
// Pages have no script, and load nothing from elsewhere.
package portal

import (
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/client"
)

const root = "/portal/"

// site is the portal on one listener.
type site struct {
	*api.Backend
	calls *client.Client
	// gate is nil except on the public listener, which admits only tenants.
	gate *gate
}

// Mount adds every role's pages to a mux that has the API.
func Mount(mux *http.ServeMux, b *api.Backend) {
	s := &site{Backend: b, calls: client.Through(within{mux})}
	s.mount(mux)
}

// Public returns the tenants' pages and API routes alone, behind a rate limit.
// Its pages call the whole API, which is on admin.
func Public(admin http.Handler, b *api.Backend) http.Handler {
	s := &site{Backend: b, calls: client.Through(within{admin}), gate: newGate()}
	mux, routes := http.NewServeMux(), http.NewServeMux()
	api.MountPublic(routes, b)
	mux.Handle(client.Prefix+"/", s.guardAPI(routes))
	mux.Handle("GET /openapi.json", routes)
	s.mount(mux)
	return impatient(mux)
}

// section is an entry of the menu, and the roles that have it besides admins.
type section struct {
	Page, Label string
	roles       []store.Role
}

var (
	staffSections = []section{
		{"fleet", "Fleet", nil},
		{"periods", "Periods", []store.Role{api.Finance}},
		{"tenants", "Tenants", []store.Role{api.Finance}},
		{"rules", "Rules", []store.Role{api.Owner}},
		{"rollouts", "Rollouts", []store.Role{api.Owner}},
		{"audit", "Audit", []store.Role{api.Owner}},
	}
	tenantSections = []section{
		{Page: "usage", Label: "Usage"}, {Page: "limits", Label: "Limits"}, {Page: "refusals", Label: "Refusals"},
		{Page: "requests", Label: "Requests"}, {Page: "invoices", Label: "Invoices"},
	}
)

func menuOf(role store.Role) []section {
	if role == api.Tenant {
		return tenantSections
	}
	return slices.DeleteFunc(slices.Clone(staffSections), func(s section) bool { return role != api.Admin && !slices.Contains(s.roles, role) })
}

func (s *site) mount(mux *http.ServeMux) {
	pages := http.NewServeMux()
	route := func(method, path, section string, serve page) {
		pages.Handle(method+" "+root+path, s.serve(section, serve))
	}
	get := func(path, section string, serve page) { route(http.MethodGet, path, section, s.signedIn(serve)) }
	post := func(path, section string, serve page) { route(http.MethodPost, path, section, s.signedIn(serve)) }

	pages.HandleFunc("GET "+root+"style.css", serveAsset("text/css; charset=utf-8", styleSheet))
	pages.HandleFunc("GET "+root+"icon.svg", serveAsset("image/svg+xml", icon))
	route(http.MethodGet, "sign-in", "", signInPage)
	route(http.MethodPost, "sign-in", "", s.signIn)
	route(http.MethodGet, "enter", "", s.enter)
	post("sign-out", "", s.signOut)
	get("{$}", "", func(v *visit) error { return v.redirect(root + v.Menu()[0].Page) })
	get("", "", func(*visit) error { return trouble{http.StatusNotFound, "There is no page at this address."} })

	get("usage", "usage", ofTenant(usagePage))
	get("limits", "limits", ofTenant(limitsPage))
	get("refusals", "refusals", ofTenant(refusalsPage))
	get("requests", "requests", ofTenant(requestsPage))
	get("request", "requests", ofTenant(requestPage))
	get("invoices", "invoices", ofTenant(invoicesPage))
	get("invoice", "invoices", ofTenant(invoicePage))
	get("document", "invoices", ofTenant(invoiceDocument))
	get("line", "invoices", ofTenant(linePage))
	if s.gate == nil {
		get("rules", "rules", rulesPage)
		get("rule", "rules", rulePage)
		post("promote", "rules", promote)
		get("rollouts", "rollouts", rolloutsPage)
		post("steer", "rollouts", steer)
		get("audit", "audit", auditPage)
		get("tenants", "tenants", tenantsPage)
		get("periods", "periods", periodsPage)
		get("period", "periods", periodPage)
		post("close", "periods", closePeriod)
		get("numbering", "periods", numberingPage)
		post("confirm", "periods", confirmNumbers)
		get("report", "periods", reportDocument)
		get("export", "periods", periodExport)
		get("fleet", "fleet", fleetPage)
	}

	// A browser's own word on a request's origin protects the sign-in form, which has no session yet.
	crossOrigin := http.NewCrossOriginProtection()
	crossOrigin.SetDenyHandler(s.serve("", func(*visit) error { return errForged }))
	mux.Handle(root, crossOrigin.Handler(pages))
	mux.Handle("GET /{$}", http.RedirectHandler(root, http.StatusSeeOther))
}
