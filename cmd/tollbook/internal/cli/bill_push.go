package cli

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/stripe"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

// stripeFlags adds the flags that describe a Stripe account. The function that it returns gives nil if there is no key.
func stripeFlags(cmd *cobra.Command) func() (*stripe.Account, error) {
	flags := cmd.Flags()
	// The key itself has no flag, since other users can read a command line.
	keyFile := flags.String("stripe-key-file", "", "a `file` with Stripe's secret key, in place of TOLLBOOK_STRIPE_KEY")
	url := flags.String("stripe-url", "", "the base `URL` of Stripe's API (default https://api.stripe.com)")
	tax := flags.Bool("stripe-tax", false, "have Stripe Tax add tax to the invoices that are pushed")
	automatic := flags.Bool("stripe-auto-push", false, "push each new invoice to Stripe, with its credit notes and its void")
	return func() (*stripe.Account, error) {
		key := os.Getenv("TOLLBOOK_STRIPE_KEY")
		switch {
		case *keyFile != "":
			content, err := readStart(*keyFile, 4096)
			if err != nil {
				// The message leaves the path out, in case the user gave the key in its place.
				return nil, usageError("--stripe-key-file does not name a file that can be read")
			}
			key = string(content)
		case key == "" && *automatic:
			return nil, usageError("--stripe-auto-push needs TOLLBOOK_STRIPE_KEY or --stripe-key-file")
		case key == "":
			return nil, nil
		}
		account, err := stripe.NewAccount(key, *url)
		if err != nil {
			return nil, usageError("%w", err)
		}
		account.Tax, account.Automatic = *tax, *automatic
		return account, nil
	}
}

// withStripe gives a command the Stripe flags, for the server that it starts if none is running.
func (conn *connector) withStripe(cmd *cobra.Command) *cobra.Command {
	account := stripeFlags(cmd)
	beforeRun(cmd, func([]string) (err error) {
		if conn.server == "" {
			conn.stripe, err = account()
		}
		return err
	})
	return cmd
}

// issuing is [connector.withStripe] for a command that issues documents. With
// --stripe-auto-push and no running server, it pushes them before it ends.
func (conn *connector) issuing(cmd *cobra.Command) *cobra.Command {
	beforeRun(conn.withStripe(cmd), func([]string) error {
		dryRun, _ := cmd.Flags().GetBool("dry-run") // false for a command with no such flag
		if conn.stripe == nil || !conn.stripe.Automatic || dryRun {
			conn.stripe = nil
			return nil
		}
		conn.beforeOwnServerStops = func(ctx context.Context, c *client.Client) error {
			summary, err := post[billing.PushSummary]("/periods/%s/push", nil)(ctx, c, []string{api.Due})
			if err != nil {
				return err
			}
			return pushFailure(summary)
		}
		return nil
	})
	return cmd
}

// pushResult is the output of bill push.
type pushResult struct {
	Complete  bool           `json:"complete"`
	Documents []billing.Push `json:"documents"`
}

func pushCommand(conn *connector) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "push --period MONTH",
		Short: "Send a period's invoices, credit notes and voids to Stripe, each once",
		Long: `Send a period's invoices, credit notes and voids to Stripe, each once.

Stripe finalises each invoice, and then collects it. It is safe to retry, to kill, and to run twice at once.
It exits 3 while a document is left waiting, as for a tenant with no customer.
A running server pushes with its own key and settings. The --stripe flags are for when there is none.`,
		Example: `  tollbook bill push --period 2026-11 --dry-run
  tollbook bill push --period 2026-11`,
		Args: cobra.NoArgs,
	}
	q := query{}
	period, tenant := periodFlags(cmd, q)
	dryRun := cmd.Flags().Bool("dry-run", false, "send nothing, and show each document's state and Stripe id")
	required(cmd, "period")
	return conn.onBooks(conn.withStripe(cmd), func(ctx context.Context, c *client.Client, _ []string) (err error) {
		var summary billing.PushSummary
		if !*dryRun {
			summary, err = client.Call[billing.PushSummary](ctx, c, client.Request{Method: http.MethodPost, Path: client.Path("/periods/%s/push", *period), Query: q.values()})
			if err != nil {
				return err
			}
		}
		result, err := listPushes(ctx, c, *period, *tenant)
		if err != nil {
			return err
		}
		t := newTable("number", "kind", "tenant", "amount", "currency", "state", "stripe_id", "detail")
		for _, p := range result.Documents {
			t.add(text(p.Number), text(p.Kind), text(p.Tenant), decimal(p.Amount), text(p.Currency), text(p.State), text(p.StripeID), text(p.Detail))
		}
		return show(conn.out, result, view{rows: t, ifEmpty: "No invoices.", failure: pushFailure(summary)})
	})
}

func listPushes(ctx context.Context, c *client.Client, period, tenant string) (pushResult, error) {
	result := pushResult{Complete: true, Documents: []billing.Push{}}
	for after := ""; ; {
		page, err := client.Get[billing.PushPage](ctx, c, "/pushes", map[string]string{"period": period, "tenant": tenant, "limit": strconv.Itoa(api.MaxInvoices), "after": after})
		for _, p := range page.Documents {
			result.Documents, result.Complete = append(result.Documents, p), result.Complete && p.Done()
		}
		if after = page.Next; err != nil || after == "" {
			return result, err
		}
	}
}

// pushFailure names the first document that is left waiting, or returns nil.
func pushFailure(s billing.PushSummary) error {
	if len(s.FirstWaiting) == 0 {
		return nil
	}
	first := s.FirstWaiting[0]
	return exitError{exitIncomplete, fmt.Errorf("%s not pushed to Stripe, such as %s of %s: %s", human.Count(s.Waiting, "document"), first.Name(), printable(first.Tenant), printable(first.Detail))}
}
