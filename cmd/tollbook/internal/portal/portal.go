// Package portal is the pages that tenants, owners, finance and operators use.
//
// It is a client of the API, called within the process as whoever has signed
// in, so a page can show or do nothing that the API would refuse that token.
// Pages work without their script, and load nothing from elsewhere.
package portal

import (
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

const root = "/portal/"

// site is the portal on one listener.
type site struct {
	*api.Backend
	client *client.Client
	api    http.Handler // what client calls
	pages  *http.ServeMux
	// throttle is nil except on the public listener, which admits only tenants.
	throttle *throttle
}

// Mount adds every role's pages to a mux that has the API.
func Mount(mux *http.ServeMux, b *api.Backend) {
	s := &site{Backend: b, client: client.Through(inProcess{mux}), api: mux}
	s.mount(mux)
}

// Public returns the tenants' pages and API routes alone, behind a rate limit.
// Its pages call the whole API, which is on admin.
func Public(admin http.Handler, b *api.Backend) http.Handler {
	s := &site{Backend: b, client: client.Through(inProcess{admin}), api: admin, throttle: newThrottle()}
	mux, routes := http.NewServeMux(), http.NewServeMux()
	api.MountPublic(routes, b)
	mux.Handle(client.Prefix+"/", s.throttleAPI(routes))
	mux.Handle("GET /openapi.json", routes)
	s.mount(mux)
	return withDeadlines(mux)
}

// section is an entry of the menu, and the roles that have it besides admins.
type section struct {
	Page, Label string
	roles       []tokens.Role
}

var (
	staffSections = []section{
		{"fleet", "Fleet", nil},
		{"overview", "Overview", []tokens.Role{tokens.RoleFinance}},
		{"periods", "Periods", []tokens.Role{tokens.RoleFinance}},
		{"tenants", "Tenants", []tokens.Role{tokens.RoleFinance}},
		{"balances", "Balances", []tokens.Role{tokens.RoleFinance}},
		{"exclusions", "Exclusions", []tokens.Role{tokens.RoleFinance}},
		{"rules", "Rules", []tokens.Role{tokens.RoleOwner}},
		{"rollouts", "Rollouts", []tokens.Role{tokens.RoleOwner}},
		{"audit", "Audit", []tokens.Role{tokens.RoleOwner}},
	}
	tenantSections = []section{
		{Page: "usage", Label: "Usage"}, {Page: "spend", Label: "Spend"}, {Page: "limits", Label: "Limits"}, {Page: "refusals", Label: "Refusals"},
		{Page: "requests", Label: "Requests"}, {Page: "balance", Label: "Balance"}, {Page: "invoices", Label: "Invoices"},
		{Page: "terms", Label: "Plan"}, {Page: "keys", Label: "Keys"},
	}
)

func menuOf(role tokens.Role) []section {
	if role == tokens.RoleTenant {
		return tenantSections
	}
	return slices.DeleteFunc(slices.Clone(staffSections), func(s section) bool { return role != tokens.RoleAdmin && !slices.Contains(s.roles, role) })
}

func (s *site) mount(mux *http.ServeMux) {
	pages := http.NewServeMux()
	s.pages = pages
	route := func(method, path, section string, serve handler) {
		pages.Handle(method+" "+root+path, s.serve(section, serve))
	}
	get := func(path, section string, serve handler) { route(http.MethodGet, path, section, signedIn(serve)) }
	post := func(path, section string, serve handler) {
		route(http.MethodPost, path, section, signedIn(submitted(serve)))
	}

	pages.HandleFunc("GET "+root+"style.css", serveAsset("text/css; charset=utf-8", styleSheet))
	pages.HandleFunc("GET "+root+"portal.js", serveAsset("text/javascript; charset=utf-8", script))
	pages.HandleFunc("GET "+root+"icon.svg", serveAsset("image/svg+xml", icon))
	route(http.MethodGet, "sign-in", "", signInPage)
	route(http.MethodPost, "sign-in", "", signIn)
	route(http.MethodGet, "enter", "", followLink)
	route(http.MethodPost, "sign-out", "", signedIn(signOut))
	get("{$}", "", func(p *page) error { return p.redirect(p.To(p.Menu()[0].Page)) })
	get("", "", func(*page) error { return pageError{http.StatusNotFound, "There is no page at this address."} })

	get("usage", "usage", aboutTenant(usagePage))
	get("spend", "spend", aboutTenant(spendPage))
	get("keys", "keys", aboutTenant(keysPage))
	post("key", "keys", aboutTenant(createKey))
	post("rotate", "keys", aboutTenant(rotateKey))
	post("revoke-key", "keys", aboutTenant(revokeKey))
	get("limits", "limits", aboutTenant(limitsPage))
	post("cap", "limits", aboutTenant(changeCap))
	get("refusals", "refusals", aboutTenant(refusalsPage))
	get("requests", "requests", aboutTenant(requestsPage))
	get("request", "requests", aboutTenant(requestPage))
	get("balance", "balance", aboutTenant(balancePage))
	get("terms", "terms", aboutTenant(termsPage))
	get("invoices", "invoices", aboutTenant(invoicesPage))
	get("invoice", "invoices", aboutTenant(invoicePage))
	get("document", "invoices", aboutTenant(invoiceDocument))
	get("line", "invoices", aboutTenant(linePage))
	if s.throttle == nil {
		get("rules", "rules", rulesPage)
		get("rule", "rules", rulePage)
		get("rule-form", "rules", ruleFormPage)
		post("save-rule", "rules", saveRule)
		post("promote", "rules", promoteRule)
		post("undo-rule", "rules", undoRule)
		post("delete-rule", "rules", deleteRule)
		get("rollouts", "rollouts", rolloutsPage)
		post("steer", "rollouts", changeRollout)
		get("audit", "audit", auditPage)
		get("tenants", "tenants", tenantsPage)
		get("account", "account", aboutTenant(accountPage))
		post("suspension", "account", aboutTenant(changeSuspension))
		post("delete-tenant", "account", aboutTenant(deleteTenant))
		get("sign-up", "tenants", signUpPage)
		post("sign-up", "tenants", signUp)
		post("plan", "terms", aboutTenant(changePlan))
		get("contract", "terms", aboutTenant(contractPage))
		post("contract", "terms", aboutTenant(editContract))
		post("end-contract", "terms", aboutTenant(endContract))
		post("credit", "invoices", aboutTenant(creditInvoice))
		post("void", "invoices", aboutTenant(voidInvoice))
		get("balances", "balances", balancesPage)
		post("grant", "balance", aboutTenant(addGrant))
		post("revoke", "balance", aboutTenant(revokeGrant))
		get("exclusions", "exclusions", exclusionsPage)
		post("exclude", "exclusions", excludeUsage)
		post("withdraw", "exclusions", withdrawExclusion)
		get("overview", "overview", overviewPage)
		get("periods", "periods", periodsPage)
		get("period", "periods", periodPage)
		get("compare", "periods", comparisonPage)
		post("compare", "periods", comparisonPage)
		post("close", "periods", closePeriod)
		get("stripe", "periods", stripePage)
		post("push", "periods", pushPeriod)
		get("lost", "periods", lostPage)
		get("numbering", "periods", numberingPage)
		post("confirm", "periods", confirmNumbers)
		get("report", "periods", reportDocument)
		get("export", "periods", periodExport)
		route(http.MethodGet, "fleet", "fleet", evenInOutage(signedIn(fleetPage)))
		post("release", "fleet", releaseRight)
	}

	// The sign-in form has no session, and so no CSRF token. The origin that the browser reports protects it.
	crossOrigin := http.NewCrossOriginProtection()
	crossOrigin.SetDenyHandler(s.serve("", func(*page) error { return errForged }))
	mux.Handle(root, crossOrigin.Handler(pages))
	mux.Handle("GET /{$}", http.RedirectHandler(root, http.StatusSeeOther))
}
