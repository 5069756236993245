package api_test

import (
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

func haveTermsThatFinanceEditsAndApplyKeeps(admin user) {
	const file = "tenants: {adatum: {plan: free, name: Adatum, override: {tenant: {rate: 5, per: 1s}}}}"
	admin.want(200, "POST /v1/apply?name=adatum", file)
	finance := admin.granting(`{"role":"finance","name":"books"}`)
	was := get[api.Terms](finance, "/v1/tenants/adatum/terms")
	if tried := decoded[api.TermsReceipt](finance.want(200, "POST /v1/tenants/adatum/plan", `{"plan":"team","dry_run":true}`)); len(tried.Effect.Figures) == 0 {
		admin.Errorf("a dry run gives %+v", tried.Effect)
	}
	finance.want(422, "POST /v1/tenants/adatum/plan", `{"plan":"team","dryrun":true}`)
	finance.want(422, "POST /v1/tenants/adatum/plan", `{"plan":"team","override":{}}`)
	finance.want(422, "POST /v1/tenants/adatum/plan", `{"plan":"none"}`)
	finance.want(404, "PUT /v1/tenants/nobody/contracts", `{"contracts":[]}`)
	finance.want(403, "PUT /v1/tenants/adatum/contracts?force=true&reason=r", `{"contracts":[]}`)
	for _, retry := range []bool{false, true} {
		done := finance.want(200, "POST /v1/tenants/adatum/plan?reason=Upgrade", `{"plan":"team","from":"2090-01-01","revision":"`+was.Revision+`"}`)
		if decoded[api.TermsReceipt](done).Already != retry {
			admin.Errorf("as a retry (%v) it gives %s", retry, done.body)
		}
	}
	finance.want(409, "PUT /v1/tenants/adatum/contracts", `{"contracts":[{"from":"2090-01-01","base":"5"}],"revision":"`+was.Revision+`"}`)
	finance.want(200, "PUT /v1/tenants/adatum/contracts?reason=Deal", `{"contracts":[{"from":"2090-01-01","base":"5"}]}`)
	if entries := get[api.AuditPage](admin, "/v1/audit?actor=books&id=adatum").Entries; len(entries) != 2 || entries[0].Reason != "Deal" {
		admin.Errorf("the audit trail has %+v", entries)
	}

	if applied := admin.want(200, "POST /v1/apply?name=adatum&prune=true", strings.Replace(file, "Adatum", "A. Datum", 1)); !strings.Contains(applied.body, "left so") {
		admin.Errorf("apply says nothing of the plan: %s", applied.body)
	}
	admin.want(409, "POST /v1/apply?name=adatum", strings.Replace(file, "free", "team", 1))
	admin.want(409, "POST /v1/apply?name=adatum", strings.Replace(file, "free", "free, contract: {discounts: {percent: 5}}", 1))
	tenant := get[api.TenantView](admin, "/v1/tenants/adatum")
	if len(tenant.Plan) != 2 || len(tenant.Contract) != 1 || tenant.Name != "A. Datum" || len(tenant.Override.Tenant) != 1 {
		admin.Errorf("the tenant is %+v", tenant)
	}

	finance.want(200, "PUT /v1/tenants/adatum/contracts", `{"contracts":[]}`)
	if off := decoded[api.TermsReceipt](finance.want(200, "POST /v1/tenants/adatum/plan", `{"plan":"free","from":"2090-01-01"}`)); len(off.Plans) != 1 {
		admin.Errorf("calling the change off leaves %+v", off.Plans)
	}
}
