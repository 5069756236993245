package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/spill"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/reconcile/report"
)

// reportWriters has a writer for each file extension that --out takes.
var reportWriters = map[string]func(*report.Document, io.Writer) error{
	".html": (*report.Document).WriteHTML, ".xlsx": (*report.Document).WriteXLSX,
}

func reconcileCommand(conn *connector, out *printer) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reconcile",
		Short: "Set the records beside the invoices, the counters and the limits",
		Example: `  tollbook reconcile --period 2026-11 --out november.html --out november.xlsx
  tollbook reconcile --period 2026-11 --format csv --section tenants --rows 10000`,
		Args: cobra.NoArgs,
	}
	files := cmd.Flags().StringArray("out", nil, "also write the report to this .html or .xlsx `file`; may be repeated")
	section := &choice{allowed: report.Sections}
	cmd.Flags().Var(section, "section", "as a table or CSV, only the section of this `name`: "+strings.Join(report.Sections, ", "))
	beforeRun(cmd, func([]string) error {
		for _, file := range *files {
			if reportWriters[strings.ToLower(filepath.Ext(file))] == nil {
				return usageError("--out %s must end in .html or .xlsx; for JSON or CSV, use --format", file)
			}
			if err := checkOut(file); err != nil {
				return err
			}
		}
		return nil
	})
	q := proofFlags(cmd)
	cmd.Flag("period").Usage = "a `month` such as 2026-11, with its invoices, in place of --from and --to"
	q.flag(cmd, "tenant", "only the tenant of this `name`")
	rows := cmd.Flags().Int("rows", reconcile.DefaultRows, "the most `rows` to print of each list; a file has them all")
	beforeRun(cmd, func([]string) error {
		if *rows < 1 || *rows > reconcile.MaxRows {
			return usageError("--rows must be from 1 to %s", human.Number(reconcile.MaxRows))
		}
		return nil
	})
	return conn.onBooks(cmd, func(ctx context.Context, c *client.Client, _ []string) error {
		asked := *rows
		if len(*files) > 0 {
			asked = reconcile.MaxRows
		}
		r, err := client.Get[reconcile.Report](ctx, c, "/reconcile", q.values("rows", strconv.Itoa(asked)))
		if err != nil {
			return err
		}
		whole := report.New(&r)
		for _, file := range *files {
			if err := writeReport(whole, file); err != nil {
				return err
			}
		}
		r.Shorten(*rows)
		if err := show(out, r, reportView(report.New(&r), section.value, len(*files) == 0)); err != nil {
			return err
		}
		for _, file := range *files {
			out.say("Wrote %s.", file)
		}
		return tieOutFailure(&r)
	})
}

// reportView lays out one section of the report or, if section is empty, all of it.
func reportView(d *report.Document, section string, withLists bool) view {
	if section == "" {
		return view{rows: everyFigure(d), text: func(p page) { printReport(p, d, withLists) }}
	}
	t := d.Table(section)
	return view{rows: fromReport(t), text: func(p page) { printReportTable(p, t) }}
}

func writeReport(d *report.Document, file string) error {
	var content spill.Buffer
	defer content.Close()
	if err := reportWriters[strings.ToLower(filepath.Ext(file))](d, &content); err != nil {
		return fmt.Errorf("making %s: %w", file, err)
	}
	made, err := content.Reader()
	if err != nil {
		return fmt.Errorf("making %s: %w", file, err)
	}
	return writeOut(file, made)
}

// tieOutFailure says why the books do not tie out, or returns nil.
func tieOutFailure(r *reconcile.Report) error {
	if r.TiesOut() {
		return nil
	}
	if !r.Complete {
		return errIncomplete
	}
	return exitError{exitIncomplete, errors.New("the books do not tie out. " + printable(r.Exceptions[0].Detail))}
}

// printReport prints the conclusion and the exceptions, and then the figures. withLists adds the long lists, which otherwise go to a file.
func printReport(p page, d *report.Document, withLists bool) {
	p.line("%s. %s\n\n%s. %s", d.Title, printable(d.Scope), d.Headline, d.Summary)
	for _, e := range d.Exceptions {
		tag := "REVIEW"
		if e.Fails {
			tag = "FAIL"
		}
		p.line("  %-6s  %s\n          %s", tag, printable(e.Detail), e.Action)
	}
	p.line("")
	printReconciliation(p, d.Report)

	faulty := d.Table("tenants").WithFindings()
	faulty.Title = "Tenants with faults"
	var tables []*report.Table
	if d.Billing != nil {
		tables = append(tables, d.Table("money"), d.Table("control"), d.Table("roll_forward"), faulty, d.Table("not_pushed"))
	}
	if d.Totals.Shed > 0 {
		tables = append(tables, d.Table("sheds"))
	}
	if withLists {
		tables = append(tables, d.Table("cut_off"), d.Table("credits"), d.Table("balances"), d.Table("limits"))
	}
	for _, t := range tables {
		if len(t.Rows) > 0 {
			p.line("\n%s:", t.Title)
			printReportTable(p, t)
		}
	}
}

func printReportTable(p page, t *report.Table) {
	p.listing(fromReport(t.ForPeople()), t.IfEmpty)
	if cut := t.Cut(); cut != "" {
		p.line("%s Raise --rows to see more.", cut)
	}
	if t.Name == "lost" && len(t.Rows) > 0 {
		p.line("%s", t.Note)
	}
}

func printReconciliation(p page, r *reconcile.Report) {
	printProof(p, r.Proof)
	t := r.Totals
	p.line("Records:   %s = %s billable + %s not billable + %s denied + %s shed; %s unexplained",
		number(t.Records), number(t.Billable), number(t.NotBillable), number(t.Denied), number(t.Shed), number(r.Unexplained))
	if t.CountedDenied+t.CountedShed > 0 {
		p.line("Floods:    %s more denied and %s more shed, counted with no record", number(t.CountedDenied), number(t.CountedShed))
	}
	drift := "unknown, since no counter reported on these records"
	if r.Drift != nil {
		drift = fmt.Sprintf("%s between counters and records, over %s", human.Count(*r.Drift, "unit"), human.Count(r.Coverage.Reported, "request"))
		if r.Coverage.Unknown > 0 {
			drift += fmt.Sprintf("; unknown for %s more", number(r.Coverage.Unknown))
		}
	}
	p.line("Drift:     %s", drift)
	if o := r.Overshoot; o.Windows == 0 {
		p.line("Overshoot: none, since no limit counted these records")
	} else {
		p.line("Overshoot: %s at p99 and %s at worst, over %s", percent(o.P99), percent(o.Max), human.Count(o.Windows, "window"))
	}
}

func fromReport(t *report.Table) *table {
	out := newTable()
	numeric := make([]bool, len(t.Columns))
	for i, c := range t.Columns {
		out.columns, numeric[i] = append(out.columns, c.Name), t.Numeric(i)
	}
	for _, row := range t.Rows {
		cells := make([]cell, len(row.Cells))
		for i, c := range row.Cells {
			cells[i] = cell{shown: printable(c.Shown), exact: c.Exact, numeric: numeric[i]}
			if !c.Numeric() {
				cells[i].exact = text(c.Exact).exact
			}
		}
		out.add(cells...)
	}
	return out
}

// everyFigure is the whole report in one table, with a row for each value.
func everyFigure(d *report.Document) *table {
	all := newTable("section", "item", "field", "value")
	all.add(text("report"), text(d.Title), text("verdict"), text(d.Verdict))
	for _, t := range d.Tables {
		for i, cells := range fromReport(t).rows {
			var keys []string
			for _, key := range t.Rows[i].Cells[:t.Keys] {
				keys = append(keys, key.Exact)
			}
			for j, c := range cells {
				if c.exact != "" {
					all.add(text(t.Name), text(strings.Join(keys, " / ")), text(t.Columns[j].Name), c)
				}
			}
		}
		if t.Cut() != "" {
			all.add(text(t.Name), cell{}, text("total_rows"), number(t.Of))
		}
	}
	return all
}
