package overview

import (
	"database/sql"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestASearchIgnoresCaseAccentsAndSpacesOnBothStores(t *testing.T) {
	t.Parallel()
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) {
		r := newRig(t, testengines.ClickHouse(t), db)
		const staying = `
plans: {flat: {price: {currency: USD, base: "100"}}, free: {}}
tenants:
  muller: {plan: flat, starts: 2015-05-01, name: Müller & Söhne GmbH, external_id: cus_Nq7}
  orsted: {plan: free, name: Ørsted Straße}
  moscow: {plan: free, name: ООО Ромашка}
  mull: {plan: free, name: Zeta 100%, suspended: true}
`
		r.apply(staying + "  gone: {plan: flat, starts: 2015-05-01, name: Gone Ltd}\n  never: {plan: free}\n  renamed: {plan: free, name: Before}")
		r.close("2015-05", "")
		must(r.ledger.Credit(t.Context(), billing.CreditRequest{ID: "1", Invoice: "INV-000002", Amount: "5", Reason: "An outage", Actor: "test"}))
		must(r.Search(t.Context(), "gone")) // so that the change must displace what was read
		r.apply(staying + "  renamed: {plan: free, name: After}")

		const muller = "muller CN-000001 INV-000002"
		for text, want := range map[string]string{
			"MÜLLER": muller, "  sohne   muller ": muller, "Mu\u0308ller&Söhne": muller, "CUS_NQ7\u00a0": muller, "ｍｕｌｌｅｒ": muller,
			"ORSTED STRASSE": "orsted", "ромашка": "moscow", "mull": "mull " + muller, "%": "mull", "m_ller": "", "'; --": "", " ": "", "\x00\xff": "",
			"gone ltd": "gone INV-000001", "never": "", "before": "renamed",
			"inv-000002": "INV-000002", "INV 2": "INV-000002", "inv‑000 002.": "INV-000002", "cn1": "CN-000001", "#000001": "CN-000001 INV-000001",
			"INV-000003": "", "INV-99999999999999999999999": "",
		} {
			found := must(r.Search(t.Context(), text))
			number := func(d Document) string { return d.Number }
			got := []string{lines(found.Numbered, number), lines(found.Tenants, func(e TenantEntry) string { return e.Tenant }), lines(found.Documents, number)}
			if !slices.Equal(strings.Fields(strings.Join(got, " ")), strings.Fields(want)) {
				t.Errorf("%q found %q, want %q", text, got, want)
			}
		}

		list := func(q TenantQuery) string {
			return lines(must(r.Tenants(t.Context(), q)).Tenants, func(e TenantEntry) string { return e.Tenant + " " + string(e.Status) })
		}
		r.want("by name", list(TenantQuery{Listing: Listing{Offset: 1, Limit: 4}}), "gone deleted", "muller active", "orsted active", "mull suspended")
		r.want("a plan, by id", list(TenantQuery{Plan: "free", Status: Active, Listing: Listing{Sort: "-id", Limit: 2}}), "renamed active", "orsted active")
	})
}
