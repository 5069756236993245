package cli

import (
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/price"
)

func contractCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "contract ID (--file FILE | --remove)", Short: "Set or remove a tenant's contract, and leave the rest of it as it is", Args: namesOnly(1),
		Long: `Set or remove a tenant's contract, and leave the rest of it as it is.

The file is YAML or JSON, and holds what a config file has under the tenant's "contract": one contract, or a list.`,
		Example: `  tollbook tenants contract contoso --file contoso-2027.yaml --reason "Order form 118"
  tollbook tenants contract contoso --remove`,
	}
	path, remove := cmd.Flags().String("file", "", "the contract's `file`"), cmd.Flags().Bool("remove", false, "put the tenant back on its plan's prices")
	q := reasonFlag(cmd)
	q.boolFlag(cmd, "force", forceUsage)
	change := api.ContractChange{Contracts: []price.Contract{}}
	dryRunFlag(cmd, &change.DryRun)
	beforeRun(cmd, func([]string) error {
		if *remove == (*path != "") {
			return usageError("give either --file or --remove")
		}
		if *remove {
			return nil
		}
		content, err := readStart(*path, config.MaxBytes+1)
		if err != nil {
			return usageError("%w", err)
		}
		change.Contracts, err = config.ParseContracts(*path, content)
		return err
	})
	return apiCommand(conn, cmd, send[api.TermsReceipt](http.MethodPut, "/tenants/%s/contracts", q, &change), termsReceiptView)
}

func planCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "plan ID --plan PLAN [--from DATE]", Short: "Put a tenant on a plan from a date, and leave the rest of it as it is", Args: namesOnly(1),
		Long: `Put a tenant on a plan from a date, and leave the rest of it as it is.

Its changes of plan on other dates stay. To call one off, give its date and the plan before it.`,
		Example: `  tollbook tenants plan contoso --plan pro --from 2027-02-01 --dry-run`,
	}
	var change api.PlanChange
	cmd.Flags().StringVar(&change.Plan, "plan", "", "the plan's `name`")
	cmd.Flags().Func("from", "the first `date` on it (default today, in the tenant's time zone)", func(date string) error {
		return change.From.UnmarshalText([]byte(date))
	})
	required(cmd, "plan")
	dryRunFlag(cmd, &change.DryRun)
	return apiCommand(conn, cmd, send[api.TermsReceipt](http.MethodPost, "/tenants/%s/plan", reasonFlag(cmd), &change), termsReceiptView)
}

func termsReceiptView(r api.TermsReceipt) view {
	if r.Effect != nil {
		return effectView(r.Effect, labelled("note", r.Notices)...)
	}
	v := view{before: labelled("note", r.Notices), rows: newTable("tenant", "plan", "contracts", "snapshot").
		add(text(r.Tenant), text(plansText(r.Plans)), number(len(r.Contracts)), text(r.Snapshot))}
	if r.Already {
		v.after = []string{"This was so already, so nothing has changed."}
	}
	return v
}

func plansText(plans []rules.DatedPlan) string {
	texts := make([]string, len(plans))
	for i, dated := range plans {
		if texts[i] = dated.Plan; !dated.From.IsZero() {
			texts[i] += " from " + dated.From.String()
		}
	}
	return strings.Join(texts, ", ")
}

func termsCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use: "terms ID", Short: "Show what a tenant pays, beside its plan's own prices", Args: namesOnly(1),
		Example: `  tollbook tenants terms contoso --on 2027-02-01`,
	}
	q := query{}
	q.flag(cmd, "on", "the `date` (default today, in the tenant's time zone)")
	return apiCommand(conn, cmd, get[api.Terms]("/tenants/%s/terms", q), func(terms api.Terms) view {
		t := newTable("item", "price", "plan_price")
		for _, item := range terms.Items() {
			t.add(text(item.Name), text(item.Price), text(item.ListPrice))
		}
		return view{rows: t, text: func(p page) {
			p.line("On %s tenant %s is on plan %s.", terms.On, text(terms.Tenant), text(terms.Plan))
			p.listing(t.only(t.filled(t.columns...)), "It is not charged.")
		}}
	})
}
