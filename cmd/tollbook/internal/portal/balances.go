package portal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/price"
)

// historyDays is how many days of a balance its page lists.
const historyDays = 62

type balanceData struct {
	*page
	Balance billing.BalanceSummary
	// Grants and History have the latest first. Earlier says that History leaves some days out.
	Grants  []billing.GrantSummary
	History []billing.BalanceDay
	Earlier bool
}

// Exists reports whether the tenant has a balance to show.
func (d balanceData) Exists() bool {
	return d.Balance.Prepaid || len(d.Grants) > 0 || !isZero(d.Balance.Spent)
}

// Live lists the grants that have something to take back.
func (d balanceData) Live() []billing.GrantSummary {
	return slices.DeleteFunc(slices.Clone(d.Grants), func(g billing.GrantSummary) bool { return isZero(g.Available) })
}

// Changed returns the grant that a form has just added or taken back, or nil.
func (d balanceData) Changed() *billing.GrantSummary {
	if i := slices.IndexFunc(d.Grants, func(g billing.GrantSummary) bool { return g.ID == d.Param("grant") }); i >= 0 && d.Param("done") != "" {
		return &d.Grants[i]
	}
	return nil
}

func (d balanceData) Tomorrow() string { return isoDate(d.today().AddDate(0, 0, 1)) }

func isZero(amount string) bool     { return strings.Trim(amount, "0.") == "" }
func isNegative(amount string) bool { return strings.HasPrefix(amount, "-") }

// causesText says why a balance is below 0, to follow "because of".
func causesText(causes []billing.Cause) string {
	texts := make([]string, len(causes))
	for i, cause := range causes {
		texts[i] = map[billing.Cause]string{
			billing.CauseEvents:     "usage that was reported as events",
			billing.CauseImports:    "requests that were recorded afterwards",
			billing.CauseOverrun:    "requests that used more than they had reserved",
			billing.CausePrice:      "a change of price",
			billing.CauseUnenforced: "requests served while the balance was not enforced",
		}[cause]
	}
	return strings.Join(texts, ", and ")
}

func balancePage(p *page) error {
	query := params{"currency": p.Param("currency")}
	history, err := get[billing.BalanceHistory](p, p.tenantPath("balance/history"), query)
	if p.wantsCSV() && err == nil {
		rows := [][]string{{"day", "currency", "granted", "spent", "expired", "revoked", "closing"}}
		for _, d := range history.Days {
			rows = append(rows, []string{d.Day, history.Currency, d.Granted, d.Spent, d.Expired, d.Revoked, d.Closing})
		}
		return p.sendFigures("balance", rows)
	}
	data := balanceData{page: p}
	if err == nil {
		data.Balance, err = get[billing.BalanceSummary](p, p.tenantPath("balance"), query)
	}
	if err != nil && statusOf(err) != http.StatusNotFound { // a tenant that the configuration does not list has no balance
		return err
	}
	slices.Reverse(history.Days)
	slices.Reverse(data.Balance.Grants)
	data.Grants, data.History, data.Earlier = data.Balance.Grants, history.Days[:min(len(history.Days), historyDays)], len(history.Days) > historyDays
	return render(p, "balance", "Balance", data)
}

func balancesPage(p *page) error {
	found, err := get[overview.BalanceList](p, "/balances", params{"search": p.Param("q"), "sort": p.Param("sort"), "after": p.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(p, "balances", "Balances", struct {
		*page
		overview.BalanceList
	}{p, found})
}

func addGrant(p *page) error {
	grant := api.NewGrant{
		ID: cmp.Or(p.field("id"), p.formID()), Amount: p.field("amount"), Currency: strings.ToUpper(p.field("currency")), Expires: p.field("expires"),
		Reason: p.field("reason"), DryRun: true,
	}
	if _, known := price.MinorUnits(grant.Currency); !known {
		return badField("currency", "Write the currency as its code, such as USD.")
	} else if _, err := billing.ReadAmount(grant.Amount, grant.Currency); err != nil {
		return badField("amount", err.Error())
	}
	send := func() (api.GrantReceipt, error) {
		return post[api.GrantReceipt](p, client.Request{Path: p.tenantPath("grants"), Body: client.JSON(grant)})
	}
	tried, err := send()
	if err != nil {
		return err
	} else if tried.Effect.Repeated {
		return badField("id", "This grant was added on "+p.Minute(tried.AddedAt)+", so it is not added again. Another grant needs another id.")
	}
	expires := "Never"
	if !tried.ExpiresAt.IsZero() {
		expires = p.Minute(tried.ExpiresAt)
	}
	// As a fact, this asks again if a colleague or another tab has added the same payment since the preview.
	var previous string
	if g := tried.Previous; g != nil {
		previous = amountIn(g.Amount, g.Currency) + " on " + p.Minute(g.AddedAt) + " (" + g.ID + ")"
	}
	err = p.confirmedEffect(preview{
		Title: "Add " + amountIn(tried.Amount, tried.Currency) + " to the balance of " + p.tenantName() + "?", Button: "Add the grant",
		Facts: given(facts{p.tenantFact(), {"Id", p.field("id")}, {"Expires", expires}, {"Reason", grant.Reason}, {"The grant before it", previous}}),
	}, tried.Effect)
	if err != nil {
		return err
	}
	grant.DryRun = false
	if _, err := send(); err != nil {
		return err
	}
	return p.redirect(p.To("balance", "currency", grant.Currency, "grant", grant.ID, "done", "add"))
}

func revokeGrant(p *page) error {
	send := func(dryRun bool) (billing.Revocation, error) {
		query := params{"reason": p.field("reason"), "dry_run": strconv.FormatBool(dryRun)}
		return post[billing.Revocation](p, client.Request{Path: p.tenantPath(client.Path("grants/%s/revoke", p.form("id"))), Query: query})
	}
	tried, err := send(true)
	g := tried.Grant
	if err != nil {
		return err
	} else if tried.Effect.Repeated {
		return pageError{http.StatusConflict, "Nothing was done, since this grant was taken back on " + p.Minute(g.RevokedAt) + "."}
	}
	left := "what is left"
	if g.Revoked != "" {
		left = amountIn(g.Revoked, g.Currency)
	}
	err = p.confirmedEffect(preview{
		Title: "Take back " + left + " from " + p.tenantName() + "?", Button: "Take it back", Danger: true,
		Facts:    facts{p.tenantFact(), {"Grant", g.ID}, {"Granted", amountIn(g.Amount, g.Currency) + " on " + p.Day(g.AddedAt)}, {"Reason", p.field("reason")}},
		Warnings: []string{"The grant ends for good. Until then, usage goes on drawing on it."},
	}, tried.Effect)
	if err != nil {
		return err
	}
	done, err := send(false)
	if err != nil {
		return err
	}
	return p.redirect(p.To("balance", "currency", done.Grant.Currency, "grant", done.Grant.ID, "done", "revoke"))
}
