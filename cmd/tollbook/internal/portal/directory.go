package portal

// The list of tenants, which is also where a search of tenants and invoices is answered.

import (
	"cmp"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// listParams is the API's query for a page of a list that has a search box. names is its other filters, which the page names as the API does.
func listParams(p *page, names ...string) params {
	query := params{"search": p.Param("q"), "sort": p.Param("sort"), "after": p.Param("after"), "limit": pageRows}
	for _, name := range names {
		query[name] = p.Param(name)
	}
	return query
}

type tenantsData struct {
	*page
	overview.TenantList
	Search string
	Found  overview.Found
}

func (d tenantsData) Admin() bool { return d.Who.Role == tokens.RoleAdmin }

func (tenantsData) Statuses() []overview.TenantStatus {
	return []overview.TenantStatus{overview.Active, overview.Suspended, overview.Inactive, overview.Deleted, overview.Unlisted}
}

// Filtered reports whether the list leaves any tenant out.
func (d tenantsData) Filtered() bool { return d.Search+d.Param("plan")+d.Param("status") != "" }

// Open is the URL of a tenant's first page. Of one that is gone, only its invoices remain.
func (d tenantsData) Open(e overview.TenantEntry) string {
	if e.Plan == "" {
		return d.To("invoices", "tenant", e.Tenant)
	}
	return d.To("usage", "tenant", e.Tenant)
}

func tenantsPage(p *page) (err error) {
	data := tenantsData{page: p, Search: strings.TrimSpace(cmp.Or(p.Param("q"), p.Param("external_id")))}
	query := listParams(p, "plan", "status")
	query["search"] = data.Search
	if data.TenantList, err = get[overview.TenantList](p, "/directory", query); err != nil {
		return err
	}
	if data.Search != "" && p.Param("after")+p.Param("plan")+p.Param("status") == "" {
		if data.Found, err = get[overview.Found](p, "/search", params{"text": data.Search}); err != nil {
			return err
		}
	}
	return render(p, "tenants", "Tenants", data)
}
