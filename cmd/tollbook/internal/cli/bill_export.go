package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

func exportCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export --period MONTH | --number NUMBER",
		Short: "Write invoices and credit notes as JSON, CSV, FOCUS, HTML or Stripe items",
		Example: `  tollbook bill export --period 2026-11 --format focus --out november.csv
  tollbook bill export --period 2026-11 --tenant contoso --format html --out contoso.html
  tollbook bill export --number CN-000003 --format stripe`,
		Args: cobra.NoArgs,
	}
	q := query{}
	period, _ := periodFlags(cmd, q)
	q["period"] = func() string { return *period }
	document := q.flag(cmd, "number", "the `number` of an invoice, with its credit notes, or of one credit note")
	q.flag(cmd, "issuer", "the seller's `name`, and on further lines its address (default the server's)")
	path := cmd.Flags().String("out", "", "a `file` to write, whole or not at all, in place of standard output")
	// This flag hides the global --format, so it must take that flag's values too.
	format := &choice{"json", []string{"json", "csv", "focus", "html", "stripe", "table"}}
	cmd.Flags().Var(format, "format", "what to write")
	beforeRun(cmd, func([]string) error {
		switch {
		case (*period == "") == (*document == ""):
			return usageError("give either --period, such as --period 2026-11, or --number, such as --number INV-000012")
		case *path == "":
			return nil
		case format.value == "table":
			return usageError("--out takes a --format other than table")
		}
		return checkOut(*path)
	})
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, _ []string) error {
		if format.value == "table" {
			documents, err := getRecords[export.Documents](ctx, c, "exports", q.values())
			if err != nil {
				return err
			}
			return showInvoices(out, onePage(documents.Invoices, documents.CreditNotes), true)
		}
		file, err := fetchExport(ctx, c, q.values("format", format.value))
		if err == nil {
			err = writeExport(out, *path, file)
		}
		if err != nil || format.value != "stripe" {
			return err
		}
		return saySkipped(out, file)
	})
}

// fetchExport falls back to the tenant's own route, as [getRecords] does.
func fetchExport(ctx context.Context, c *client.Client, query map[string]string) ([]byte, error) {
	response, err := c.Do(ctx, client.Request{Method: http.MethodGet, Path: "/exports", Query: query})
	if tenant := query["tenant"]; tenant != "" && hasStatus(err, http.StatusForbidden, http.StatusNotFound) {
		query["tenant"], query["issuer"] = "", ""
		response, err = c.Do(ctx, client.Request{Method: http.MethodGet, Path: client.Path("/tenants/%s/exports", tenant), Query: query})
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	return io.ReadAll(response.Body)
}

func writeExport(out *printer, path string, file []byte) error {
	if path == "" {
		return out.write(file)
	}
	if err := writeOut(path, file); err != nil {
		return err
	}
	out.say("Wrote %s to %s.", human.Count(len(file), "byte"), path)
	return nil
}

// saySkipped fails a Stripe export that leaves money out, so that no script takes the file for complete.
func saySkipped(out *printer, file []byte) error {
	var stripe export.StripeFile
	if err := json.Unmarshal(file, &stripe); err != nil || len(stripe.Skipped) == 0 {
		return err
	}
	for _, s := range stripe.Skipped[:min(len(stripe.Skipped), 10)] {
		out.say("%s (%s): %s", s.Invoice, printable(s.Tenant), s.Reason)
	}
	return exitError{exitIncomplete, fmt.Errorf(`the file leaves out %s, listed in its "skipped"; its items are good to send`, human.Count(len(stripe.Skipped), "invoice"))}
}
