package report

import (
	"bytes"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/xuri/excelize/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/schemas"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// failing is a report in which each of these names stands wherever a user's text can.
func failing(names ...string) *reconcile.Report {
	money := reconcile.Money{Currency: "KWD", Invoiced: "1234567.125", Recomputed: "1234568.125", Difference: "-1.000", Unexplained: "-1.000"}
	totals := reconcile.Totals{Records: 10, Billable: 7, Shed: 3}
	r := &reconcile.Report{
		Range: books.Range{FromUS: 1430438400e6, ToUS: 1433116800e6}, Tenant: names[0], Complete: true, Verdict: reconcile.Failed,
		Exceptions: []reconcile.Exception{{Kind: reconcile.Misstated, Fails: true, Detail: names[0]}},
		Totals:     totals, Days: []reconcile.DayTotals{{Day: "2015-05-31", Totals: totals}}, Tiers: []reconcile.TierTotals{{Tier: names[0], Totals: totals}},
		Overshoot: reconcile.Overshoot{Max: 0.25, Target: 0.02, Windows: 1}, Money: []reconcile.Money{money},
		Billing: &reconcile.Billing{Closed: true, Control: reconcile.Control{Records: 10, Billed: 7, Shed: 3}},
	}
	for _, name := range names {
		row := reconcile.AccountRow{Tenant: name, Money: money, LateRecords: 2, Faults: []reconcile.Kind{reconcile.Misstated}}
		r.Billing.Rows, r.Billing.CutOff.Rows = append(r.Billing.Rows, row), append(r.Billing.CutOff.Rows, row)
		r.Billing.CreditNotes = append(r.Billing.CreditNotes, billing.CreditNote{Tenant: name, Reason: name, Actor: name, Amount: "1.000"})
		r.Proof.Waivers = append(r.Proof.Waivers, proof.Waiver{Actor: name, Reason: name})
		r.Lost.Rows, r.Lost.Streams = append(r.Lost.Rows, reconcile.LostRow{Waiver: proof.Waiver{Actor: name, Reason: name, Lost: &proof.LostStream{Node: name}}}), r.Lost.Streams+1
		r.Overshoot.Rows = append(r.Overshoot.Rows, reconcile.OvershootRow{
			Subject: reconcile.Subject{Tenant: name, Policy: name}, Limit: schemas.Limit{Rate: 2, PerUS: 1e6, Burst: 2},
			Admitted: 5, Max: 0.25, Excess: 1, Worst: &reconcile.Window{LengthUS: 1e6, Admitted: 5, Allowed: 4},
		})
	}
	return r
}

// written renders twice, since one report must always give the same bytes.
func written(t *testing.T, r *reconcile.Report, write func(*Document, io.Writer) error) *bytes.Buffer {
	t.Helper()
	var first, second bytes.Buffer
	check(t, write(New(r), &first))
	check(t, write(New(r), &second))
	if !bytes.Equal(first.Bytes(), second.Bytes()) {
		t.Error("two renderings differ")
	}
	return &first
}

var hostile = []string{`<script>alert(1)</script>`, "=1+1", "@SUM(A1)", "-2", "007", `"><img src=x>`, `'; DROP`, "_x0041_x0042_", "a\tb", "{{.}}"}

func TestNamesStayTextOnThePage(t *testing.T) {
	page := written(t, failing(hostile...), (*Document).WriteHTML).String()
	if active := regexp.MustCompile(`<(script|img|link|iframe)|url\(|@import|href="[^#]|ZgotmplZ|NaN`).FindString(page); active != "" {
		t.Errorf("the page has %q", active)
	}
	var at int
	for _, want := range []string{"Do not sign", "Exceptions", "&lt;script&gt;alert(1)", "Checks", "1,234,567.125", `<b class="bad">-1.000</b>`, "<svg"} {
		i := strings.Index(page[at:], want)
		if at += i; i < 0 {
			t.Fatalf("%q is missing, or out of order", want)
		}
	}
}

func TestNamesStayTextAndNumbersAreNumbersInTheWorkbook(t *testing.T) {
	file, err := excelize.OpenReader(written(t, failing(hostile...), (*Document).WriteXLSX))
	check(t, err)
	defer func() { check(t, file.Close()) }()
	want := func(sheet, cell string, text bool, raw, shown string) {
		t.Helper()
		kind, err1 := file.GetCellType(sheet, cell)
		formula, err2 := file.GetCellFormula(sheet, cell)
		gotRaw, err3 := file.GetCellValue(sheet, cell, excelize.Options{RawCellValue: true})
		gotShown, err4 := file.GetCellValue(sheet, cell)
		if runs, _ := file.GetCellRichText(sheet, cell); len(runs) > 1 { // a spreadsheet reads escapes run by run, and excelize across them
			gotRaw = ""
			for _, run := range runs {
				gotRaw += regexp.MustCompile(`_x[[:xdigit:]]{4}_`).ReplaceAllString(run.Text, "?")
			}
			gotShown = gotRaw
		}
		if (kind == excelize.CellTypeInlineString) != text || formula != "" || gotRaw != raw || gotShown != shown {
			t.Errorf("%s!%s is %q, shown as %q, of type %d, with formula %q; errors: %v %v %v %v", sheet, cell, gotRaw, gotShown, kind, formula, err1, err2, err3, err4)
		}
	}
	for i, name := range hostile {
		want("Tenants", fmt.Sprint("A", 4+i), true, name, name)
		want("Credit notes", fmt.Sprint("H", 4+i), true, name, name)
	}
	want("Summary", "A3", true, "Do not sign: the books do not tie out", "Do not sign: the books do not tie out")
	want("Summary", "C19", false, "1234567.125", "1,234,567.125")
	want("Tenants", "H4", false, "-1", "-1.000")
	want("Control totals", "B4", false, "10", "10")
	want("Drift and overshoot", "I4", false, "0.25", "25.00%")
}

func TestThePageAndTheWorkbookHaveEveryRow(t *testing.T) {
	names := make([]string, 1053)
	for i := range names {
		names[i] = fmt.Sprint("tenant-", i)
	}
	r := failing(names...)
	var page, workbook bytes.Buffer
	check(t, New(r).WriteHTML(&page))
	_, tenants, _ := strings.Cut(page.String(), `id="tenants"`)
	tenants, _, _ = strings.Cut(tenants, "</section>")
	open, _, _ := strings.Cut(tenants, "<details>")
	if all, first := strings.Count(tenants, "<td>tenant-"), strings.Count(open, "<td>tenant-"); all != len(names) || first != pageRows {
		t.Errorf("the page has %d tenants, and opens with %d", all, first)
	}
	if !strings.Contains(tenants, "Rows 201 to 1,000 of 1,053") || !strings.Contains(tenants, "Rows 1,001 to 1,053 of 1,053") {
		t.Error("the folds do not say which rows they have")
	}

	check(t, New(r).WriteXLSX(&workbook))
	file, err := excelize.OpenReader(&workbook)
	check(t, err)
	defer func() { check(t, file.Close()) }()
	rows, err := file.GetRows("Tenants", excelize.Options{RawCellValue: true})
	if check(t, err); len(rows) != headingRow+len(names) || rows[len(rows)-1][0] != "tenant-1052" {
		t.Errorf("the sheet has %d rows", len(rows))
	}
}

func TestReportWithNothingInIt(t *testing.T) {
	r := &reconcile.Report{Range: books.AllTime(), Complete: true, Verdict: reconcile.Clean}
	written(t, r, (*Document).WriteXLSX)
	if page := written(t, r, (*Document).WriteHTML).String(); strings.Contains(page, "Ready to sign") || !strings.Contains(page, "No invoice was checked") {
		t.Error("a report of no period must not ask for a signature")
	}
	if d := New(r); !slices.EqualFunc(d.Tables, Sections, func(t *Table, name string) bool { return t.Name == name }) {
		t.Error("the tables are not those of Sections")
	}
}
