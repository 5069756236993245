package cli

import (
	"context"
	"errors"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

// incompleteIfRestored gives a refusal to issue after a restore the exit code of incomplete books.
func incompleteIfRestored(err error) error {
	if client.HasType(err, api.ProblemRestored) {
		return exitError{exitIncomplete, err}
	}
	return err
}

func (a *app) numbersCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "numbers",
		Short:   "Show the last numbers of invoices and credit notes, and any restores",
		Example: `  tollbook bill numbers`,
		Args:    cobra.NoArgs,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			return a.showNumbering(client.Get[billing.Numbering](ctx, c, "/numbering", nil))
		}),
	}
}

func (a *app) confirmCommand() *cobra.Command {
	var last billing.LastNumbers
	cmd := &cobra.Command{
		Use:   "confirm --last-invoice NUMBER --last-credit-note NUMBER",
		Short: "After a restore, confirm the last numbers that were issued",
		Long: `After a restore, confirm the last numbers that were issued.

A backup knows nothing of what was issued after it, so take the numbers from the system that
received the invoices. Numbering goes on after them, and cannot be moved back.`,
		Example: `  tollbook bill confirm --last-invoice INV-000412 --last-credit-note none`,
		Args:    cobra.NoArgs,
		RunE: a.onBooks(func(ctx context.Context, c *client.Client, _ []string) error {
			return a.showNumbering(client.Call[billing.Numbering](ctx, c, client.Request{Method: http.MethodPost, Path: "/numbering/confirm", Body: client.JSON(last)}))
		}),
	}
	cmd.Flags().StringVar(&last.Invoice, "last-invoice", "", "the `number` of the last invoice that was ever issued, or none")
	cmd.Flags().StringVar(&last.CreditNote, "last-credit-note", "", "the `number` of the last credit note that was ever issued, or none")
	required(cmd, "last-invoice", "last-credit-note")
	return cmd
}

func (a *app) showNumbering(n billing.Numbering, err error) error {
	if err != nil {
		return err
	}
	series := newTable("series", "last", "witnessed")
	series.add(text("invoices"), text(n.Last.Invoice), text(n.Witnessed.Invoice))
	series.add(text("credit notes"), text(n.Last.CreditNote), text(n.Witnessed.CreditNote))
	restores := newTable("time", "confirmed_by", "issued_and_lost", "cause")
	for _, r := range n.Restores {
		restores.add(instant(r.Time), text(r.ConfirmedBy), text(r.LostNumbers()), text(r.Cause))
	}
	err = show(a, n, series, func(p page) {
		p.table(series)
		p.section("Restores:", restores)
	})
	if err != nil || n.Confirmed {
		return err
	}
	return exitError{exitIncomplete, errors.New("nothing is issued until the last numbers are confirmed; see `tollbook bill confirm --help`")}
}
