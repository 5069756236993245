package report

import (
	"cmp"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/xuri/excelize/v2"

	"github.com/tollbook/tollbook/reconcile"
)

// WriteXLSX writes a workbook: a summary, and a sheet for each further table
// that has rows. Numbers are numbers, and no cell is a formula.
func (d *Document) WriteXLSX(w io.Writer) error {
	b := &workbook{file: excelize.NewFile(), styles: map[cellStyle]int{}}
	b.check(b.file.SetSheetName("Sheet1", "Summary"))
	b.check(b.file.SetDocProps(&excelize.DocProperties{Title: d.Title, Creator: "tollbook"}))
	b.summary(d)
	for _, t := range d.Tables {
		if len(t.Rows) > 0 && !slices.Contains([]string{"exceptions", "checks", "money"}, t.Name) {
			b.details(t)
		}
	}
	for _, sheet := range b.file.GetSheetList() { // last, because a filter resets it
		b.check(b.file.SetSheetProps(sheet, &excelize.SheetPropsOptions{FitToPage: new(true)}))
	}
	if b.err == nil {
		b.err = b.file.Write(w)
	}
	return errors.Join(b.err, b.file.Close())
}

// workbook writes sheets from the top down, and keeps its first error.
type workbook struct {
	file   *excelize.File
	styles map[cellStyle]int
	sheet  string
	widths []float64
	row    int // the last that was written
	err    error
}

type cellStyle struct {
	format, color, fill string
	size                float64
	bold, right, ruled  bool
}

const grey, red = "586474", "AD1F1F"

var verdictStyles = map[reconcile.Verdict]cellStyle{
	reconcile.Clean: {color: "14653A", fill: "E4F5EA"}, reconcile.Review: {color: "7D5200", fill: "FDF2D5"},
	reconcile.Open: {color: "1D4F91", fill: "E6EFFB"}, reconcile.Failed: {color: red, fill: "FDE8E7"},
}

var outcomeStyles = map[Outcome]cellStyle{
	Pass: verdictStyles[reconcile.Clean], Look: verdictStyles[reconcile.Review], Fail: verdictStyles[reconcile.Failed], Untested: {color: grey, fill: "ECEFF3"},
}

func (b *workbook) check(err error) { b.err = cmp.Or(b.err, err) }

func (b *workbook) style(l cellStyle) int {
	if id, known := b.styles[l]; known {
		return id
	}
	style := &excelize.Style{
		Font:      &excelize.Font{Family: "Arial", Size: cmp.Or(l.size, 10), Bold: l.bold, Color: cmp.Or(l.color, "1C2430")},
		Alignment: &excelize.Alignment{Horizontal: "left", Vertical: "center", WrapText: true, Indent: 1},
	}
	if l.right {
		style.Alignment.Horizontal, style.Alignment.Indent = "right", 0
	}
	if l.format != "" {
		style.CustomNumFmt = &l.format
	}
	if l.fill != "" {
		style.Fill = excelize.Fill{Type: "pattern", Pattern: 1, Color: []string{l.fill}}
	}
	if l.ruled {
		style.Border = []excelize.Border{{Type: "bottom", Color: "D5DAE1", Style: 1}}
	}
	id, err := b.file.NewStyle(style)
	b.check(err)
	b.styles[l] = id
	return id
}

func (b *workbook) at(column int) string {
	name, err := excelize.CoordinatesToCellName(column+1, b.row)
	b.check(err)
	return name
}

func (b *workbook) begin(sheet string, widths []float64) {
	b.sheet, b.widths, b.row = sheet, widths, 0
	_, err := b.file.NewSheet(sheet)
	b.check(err)
	for i, width := range widths {
		name, err := excelize.ColumnNumberToName(i + 1)
		b.check(cmp.Or(err, b.file.SetColWidth(sheet, name, name, width)))
	}
	b.check(b.file.SetSheetView(sheet, 0, &excelize.ViewOptions{ShowGridLines: new(false)}))
	b.check(b.file.SetPageLayout(sheet, &excelize.PageLayoutOptions{Orientation: new("landscape"), FitToWidth: new(1), FitToHeight: new(0)}))
}

// styledCell is a cell of a row, and how many columns it takes.
type styledCell struct {
	Cell
	cellStyle
	span int
}

// addRow writes the next row. Spreadsheets do not fit a merged cell's height to its text, so it is estimated.
func (b *workbook) addRow(cells ...styledCell) {
	b.row++
	column, height := 0, 0.0
	for _, p := range cells {
		first, last := column, min(column+max(p.span, 1), len(b.widths))-1
		if p.Bad {
			p.color, p.bold = red, true
		}
		if n, err := strconv.ParseFloat(p.Exact, 64); p.Numeric() {
			p.format, p.right = numberFormat(p.Cell), true
			b.check(cmp.Or(err, b.file.SetCellFloat(b.sheet, b.at(first), n, -1, 64)))
		} else if p.Shown != "" {
			if strings.ContainsAny(p.Shown[:1], "=+-@") {
				p.format = "@" // so that it stays text even if someone edits the cell
			}
			b.check(b.file.SetCellStr(b.sheet, b.at(first), escapeLike.ReplaceAllStringFunc(p.Shown, escapeUnderscores)))
		}
		b.check(b.file.SetCellStyle(b.sheet, b.at(first), b.at(last), b.style(p.cellStyle)))
		if last > first {
			b.check(b.file.MergeCell(b.sheet, b.at(first), b.at(last)))
		}
		room, size := -2.0, cmp.Or(p.size, 10)
		for _, width := range b.widths[first : last+1] {
			room += width
		}
		lines := 1 + int(float64(utf8.RuneCountInString(p.Shown))*size/10/room)
		column, height = last+1, max(height, float64(lines)*size*1.3+5)
	}
	b.check(b.file.SetRowHeight(b.sheet, b.row, min(height, excelize.MaxRowHeight)))
}

// escapeLike finds text that a spreadsheet would read as its own escapes: _x0041_ as A.
var escapeLike = regexp.MustCompile(`(_x[[:xdigit:]]{4})+_`)

func escapeUnderscores(s string) string { return strings.ReplaceAll(s, "_x", "_x005F_x") }

func numberFormat(c Cell) string {
	if c.Kind == Fraction {
		return "0.00%"
	}
	if _, decimals, has := strings.Cut(c.Exact, "."); has {
		return "#,##0." + strings.Repeat("0", len(decimals))
	}
	return "#,##0"
}

// line writes text across the sheet.
func (b *workbook) line(s string, l cellStyle) { b.addRow(styledCell{text(s), l, len(b.widths)}) }

// table gives its first column span columns of the sheet.
func (b *workbook) table(t *Table, span int) {
	cells := make([]styledCell, len(t.Columns))
	for i, c := range t.Columns {
		cells[i] = styledCell{Cell: text(c.Heading), cellStyle: cellStyle{bold: true, color: "FFFFFF", fill: "33475F", right: t.Numeric(i)}}
	}
	cells[0].span = span
	b.addRow(cells...)
	for _, row := range t.Rows {
		l := cellStyle{ruled: true}
		if row.Total {
			l.bold, l.fill = true, "F1F3F6"
		}
		for i, c := range row.Cells {
			cells[i].Cell, cells[i].cellStyle = c, l
		}
		b.addRow(cells...)
	}
}

func (b *workbook) summary(d *Document) {
	widths := []float64{13, 32}
	for range max(len(d.Money), 4) {
		widths = append(widths, 20)
	}
	b.begin("Summary", widths)
	b.line(d.Title, cellStyle{size: 14, bold: true})
	b.line(d.Scope, cellStyle{color: grey})
	verdict := verdictStyles[d.Verdict]
	b.line(d.Headline, cellStyle{size: 16, bold: true, color: verdict.color, fill: verdict.fill})
	b.line(d.Summary, cellStyle{fill: verdict.fill})
	heading := func(title string) {
		b.addRow(styledCell{cellStyle: cellStyle{size: 2}})
		b.line(title, cellStyle{size: 12, bold: true})
	}
	tag := func(o Outcome) styledCell {
		l := outcomeStyles[o]
		l.bold, l.ruled = true, true
		return styledCell{Cell: text(outcomeWords[o]), cellStyle: l}
	}
	if len(d.Exceptions) > 0 {
		heading("Exceptions")
	}
	for _, e := range d.Exceptions {
		b.addRow(tag(outcomeOf(e)), styledCell{text(e.Detail + " " + strings.ReplaceAll(e.Action, "`", "")), cellStyle{ruled: true}, len(widths)})
	}
	heading("Checks")
	for _, c := range d.Checks {
		b.addRow(tag(c.Outcome), styledCell{Cell: text(c.Name), cellStyle: cellStyle{bold: true, ruled: true}}, styledCell{text(c.Answer), cellStyle{ruled: true}, len(widths)})
	}
	if len(d.Money) > 0 {
		heading("Money")
		b.table(d.Table("money").ForPeople(), 2)
	}
}

// details gives a table a sheet. A list keeps all its columns, so that a formula written for one month fits the next.
func (b *workbook) details(t *Table) {
	list := !t.transposed
	if !list {
		t = t.ForPeople()
	}
	widths := make([]float64, len(t.Columns))
	for i, c := range t.Columns {
		most := utf8.RuneCountInString(c.Heading) + 3 // room for the filter's button
		for _, row := range t.Rows {
			most = max(most, utf8.RuneCountInString(row.Cells[i].Shown))
		}
		widths[i] = float64(min(max(most, 8), 64) + 4)
	}
	b.begin(cmp.Or(map[string]string{"streams": "Gaps and waivers"}[t.Name], t.Title), widths)
	b.line(t.Title, cellStyle{size: 14, bold: true})
	b.line(strings.TrimSpace(t.Note+" "+t.Cut()), cellStyle{color: grey})
	b.table(t, 1)
	if list {
		b.check(b.file.AutoFilter(b.sheet, "A3:"+b.at(len(widths)-1), nil))
		b.check(b.file.SetPanes(b.sheet, &excelize.Panes{Freeze: true, YSplit: 3, TopLeftCell: "A4", ActivePane: "bottomLeft"}))
	}
}
