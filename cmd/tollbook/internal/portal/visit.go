package portal

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/client"
)

// page answers a visit. An error that it returns becomes a page of its own.
type page func(*visit) error

// visit is one request for a page. Each page's data embeds it, so templates call its methods.
type visit struct {
	site  *site
	w     http.ResponseWriter
	r     *http.Request
	ctx   context.Context
	query url.Values
	now   time.Time
	leave func() // gives up the visit's place at the gate

	// Who is empty until a session has been found. CSRF is what its forms must send back.
	Who  store.Grant
	CSRF string
	// Account is the tenant that the page is about, if any. Times are in zone, which is the tenant's or UTC.
	Account api.Account
	zone    *time.Location

	Section, Title string
}

const maxFormBytes = 16 << 10

func (s *site) serve(section string, answer page) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
		v := &visit{site: s, w: w, r: r, ctx: r.Context(), query: r.URL.Query(), now: s.Now(), leave: func() {}, zone: time.UTC, Section: section}
		defer func() { v.leave() }()
		protect(w.Header(), ownStyle)
		if err := answer(v); err != nil {
			v.fail(err)
		}
	}
}

// ofTenant serves a page about the tenant that the address names, or the one who has signed in.
func ofTenant(answer page) page {
	return func(v *visit) error {
		tenant := cmp.Or(v.query.Get("tenant"), v.Who.Tenant)
		if tenant == "" {
			return v.redirect(root + "tenants")
		}
		account, err := get[api.Account](v, client.Path("/tenants/%s/account", tenant), nil)
		if statusOf(err) == http.StatusNotFound && v.Section == "invoices" && (v.Staff() || tenant == v.Who.Tenant) {
			account, err = api.Account{Tenant: tenant}, nil // invoices outlast their tenant
		}
		if err != nil {
			return err
		}
		zone, err := time.LoadLocation(account.Timezone)
		if err != nil {
			return err
		}
		v.Account, v.zone = account, zone
		return answer(v)
	}
}

// params is the query of an API call. Empty values are left out.
type params = map[string]string

func get[T any](v *visit, path string, query params) (T, error) {
	return client.Get[T](v.ctx, v.site.calls, path, query)
}

// own is the path of one of the tenant's API routes.
func (v *visit) own(route string) string {
	return client.Path("/tenants/%s/", v.Account.Tenant) + route
}

func (v *visit) redirect(to string) error {
	http.Redirect(v.w, v.r, to, http.StatusSeeOther)
	return nil
}

// Staff reports whether the visitor works for the operator, and is no tenant.
func (v *visit) Staff() bool { return v.Who.Role != "" && v.Who.Role != api.Tenant }

// Public reports whether only tenants can sign in here.
func (v *visit) Public() bool { return v.site.gate != nil }

func (v *visit) Menu() []section       { return menuOf(v.Who.Role) }
func (v *visit) TenantMenu() []section { return tenantSections }

// Param is a parameter of the page's own address.
func (v *visit) Param(name string) string { return v.query.Get(name) }

// To is the address of a page about the same tenant, given names and values in turn.
func (v *visit) To(page string, pairs ...string) string {
	query := url.Values{}
	if v.Staff() && v.Account.Tenant != "" {
		query.Set("tenant", v.Account.Tenant)
	}
	return address(root+page, query, pairs)
}

// With is the first page of this same list, with some parameters changed.
func (v *visit) With(pairs ...string) string {
	query := v.r.URL.Query()
	query.Del("after")
	query.Del("done")
	return address(v.r.URL.Path, query, pairs)
}

func address(path string, query url.Values, pairs []string) string {
	for i := 0; i+1 < len(pairs); i += 2 {
		query.Set(pairs[i], pairs[i+1])
		if pairs[i+1] == "" {
			query.Del(pairs[i])
		}
	}
	return (&url.URL{Path: path, RawQuery: query.Encode()}).String()
}
