package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
)

const dryRunUsage = "only show the tenant's money before and after, and store nothing"

// dryRunFlag adds --dry-run. The flags in unlessDry are required without it.
func dryRunFlag(cmd *cobra.Command, dryRun *bool, unlessDry ...string) {
	cmd.Flags().BoolVar(dryRun, "dry-run", false, dryRunUsage)
	requiredUnlessDry(cmd, dryRun, unlessDry...)
}

func requiredUnlessDry(cmd *cobra.Command, dryRun *bool, unlessDry ...string) {
	beforeRun(cmd, func([]string) error {
		if i := slices.IndexFunc(unlessDry, func(name string) bool { return !cmd.Flags().Changed(name) }); i >= 0 && !*dryRun {
			return usageError("give --%s, or --dry-run", unlessDry[i])
		}
		return nil
	})
}

// effectView is the answer to a dry run.
func effectView(e *billing.Effect, remarks ...string) view {
	figures := newTable("figure", "period", "invoice", "before", "after", "difference", "currency")
	lines := newTable("period", "line", "from", "before", "after", "currency")
	for _, f := range e.Figures {
		figures.add(text(f.Kind), text(f.Period), text(f.Invoice), decimal(f.Before), decimal(f.After), decimal(f.Difference), text(f.Currency))
		for _, l := range f.Lines {
			lines.add(text(f.Period), text(l.Name), timestamp(l.From), decimal(l.WasAmount), decimal(l.Amount), text(f.Currency))
		}
	}
	for _, p := range e.Closed {
		remarks = append(remarks, fmt.Sprintf("%s is closed, and keeps its prices. To change them, void its invoice with --reissue afterwards.", p))
	}
	if e.Moving {
		remarks = append(remarks, "Usage kept arriving, so a difference may include a little of it.")
	}
	if e.Unknown != "" {
		remarks = append(remarks, "Estimates, corrections and the balance could not be worked out: "+printable(e.Unknown))
	}
	none := "No amount would change."
	if e.Repeated {
		none = "This is so already, so nothing would change."
	}
	return view{rows: figures, after: append(remarks, "This was a dry run, so nothing has changed."), text: func(p page) {
		if len(e.Figures) == 0 {
			p.line("%s", none)
			return
		}
		p.table(figures.only(figures.filled(figures.columns...)))
		p.section("Lines that would change:", lines)
	}}
}
