package report

import (
	"archive/zip"
	"bytes"
	"cmp"
	"errors"
	"io"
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
	if b.err == nil {
		b.err = writeInOrder(b.file, w)
	}
	return errors.Join(b.err, b.file.Close())
}

// writeInOrder sorts the archive's files. excelize writes streamed sheets in a random order, and one report must always give the same bytes.
func writeInOrder(file *excelize.File, w io.Writer) error {
	packed, err := file.WriteToBuffer()
	if err != nil {
		return err
	}
	archive, err := zip.NewReader(bytes.NewReader(packed.Bytes()), int64(packed.Len()))
	if err != nil {
		return err
	}
	slices.SortFunc(archive.File, func(a, b *zip.File) int { return strings.Compare(a.Name, b.Name) })
	sorted := zip.NewWriter(w)
	for _, f := range archive.File {
		if err := sorted.Copy(f); err != nil {
			return err
		}
	}
	return sorted.Close()
}

// workbook writes sheets from the top down, and keeps its first error. A long sheet waits in a temporary file.
type workbook struct {
	file   *excelize.File
	styles map[cellStyle]int
	sheet  *excelize.StreamWriter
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

func (b *workbook) at(column, row int) string {
	name, err := excelize.CoordinatesToCellName(column+1, row)
	b.check(err)
	return name
}

// headingRow is the row of a sheet that has a table's headings, under its title and its note.
const headingRow = 3

// addSheet has fill write a sheet's rows. If it is a list of listRows rows, its headings get a filter and stay in view.
func (b *workbook) addSheet(name string, widths []float64, listRows int, fill func()) {
	_, err := b.file.NewSheet(name)
	b.check(err)
	b.check(b.file.SetSheetView(name, 0, &excelize.ViewOptions{ShowGridLines: new(false)}))
	b.check(b.file.SetPageLayout(name, &excelize.PageLayoutOptions{Orientation: new("landscape"), FitToWidth: new(1), FitToHeight: new(0)}))
	if listRows > 0 {
		b.check(b.file.AutoFilter(name, b.at(0, headingRow)+":"+b.at(len(widths)-1, headingRow+listRows), nil))
		b.check(b.file.SetPanes(name, &excelize.Panes{Freeze: true, YSplit: headingRow, TopLeftCell: b.at(0, headingRow+1), ActivePane: "bottomLeft"}))
	}
	b.check(b.file.SetSheetProps(name, &excelize.SheetPropsOptions{FitToPage: new(true)})) // after the filter, which resets it
	b.sheet, err = b.file.NewStreamWriter(name)
	if b.check(err); err != nil {
		return
	}
	b.widths, b.row = widths, 0
	for i, width := range widths {
		b.check(b.sheet.SetColWidth(i+1, i+1, width))
	}
	fill()
	b.check(b.sheet.Flush())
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
	values, height := make([]any, 0, len(b.widths)), 0.0
	for _, p := range cells {
		first, last := len(values), min(len(values)+max(p.span, 1), len(b.widths))-1
		if p.Bad {
			p.color, p.bold = red, true
		}
		var cell excelize.Cell
		if p.Numeric() {
			n, err := strconv.ParseFloat(p.Exact, 64)
			p.format, p.right, cell.Value = numberFormat(p.Cell), true, n
			b.check(err)
		} else if p.Shown != "" {
			if strings.ContainsAny(p.Shown[:1], "=+-@") {
				p.format = "@" // so that it stays text even if someone edits the cell
			}
			cell.Value = plainText(p.Shown)
		}
		cell.StyleID = b.style(p.cellStyle)
		for values = append(values, cell); len(values) <= last; {
			values = append(values, excelize.Cell{StyleID: cell.StyleID})
		}
		if last > first {
			b.check(b.sheet.MergeCell(b.at(first, b.row), b.at(last, b.row)))
		}
		room, size := -2.0, cmp.Or(p.size, 10)
		for _, width := range b.widths[first : last+1] {
			room += width
		}
		lines := 1 + int(float64(utf8.RuneCountInString(p.Shown))*size/10/room)
		height = max(height, float64(lines)*size*1.3+5)
	}
	b.check(b.sheet.SetRow(b.at(0, b.row), values, excelize.RowOpts{Height: min(height, excelize.MaxRowHeight)}))
}

// plainText returns a cell's value for text. A spreadsheet reads _x0041_ as A, and excelize misses such
// an escape where two share an underscore. So the text is cut into runs, none of which holds a whole one.
func plainText(s string) any {
	if !strings.Contains(s, "_x") {
		return s
	}
	var runs []excelize.RichTextRun
	for piece := range strings.SplitAfterSeq(s, "_") {
		runs = append(runs, excelize.RichTextRun{Text: piece})
	}
	return runs
}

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
	b.addSheet("Summary", widths, 0, func() { b.summaryRows(d) })
}

func (b *workbook) summaryRows(d *Document) {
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
		b.addRow(tag(outcomeOf(e)), styledCell{text(e.Detail + " " + strings.ReplaceAll(e.Action, "`", "")), cellStyle{ruled: true}, len(b.widths)})
	}
	heading("Checks")
	for _, c := range d.Checks {
		b.addRow(tag(c.Outcome), styledCell{Cell: text(c.Name), cellStyle: cellStyle{bold: true, ruled: true}}, styledCell{text(c.Answer), cellStyle{ruled: true}, len(b.widths)})
	}
	if len(d.Money) > 0 {
		heading("Money")
		b.table(d.Table("money").ForPeople(), 2)
	}
}

// details gives a table a sheet. A list keeps all its columns, so that a formula written for one month fits the next.
func (b *workbook) details(t *Table) {
	listRows := len(t.Rows)
	if t.transposed {
		t, listRows = t.ForPeople(), 0
	}
	widths := make([]float64, len(t.Columns))
	for i, c := range t.Columns {
		most := utf8.RuneCountInString(c.Heading) + 3 // room for the filter's button
		for _, row := range t.Rows {
			most = max(most, utf8.RuneCountInString(row.Cells[i].Shown))
		}
		widths[i] = float64(min(max(most, 8), 64) + 4)
	}
	b.addSheet(cmp.Or(map[string]string{"streams": "Gaps and waivers"}[t.Name], t.Title), widths, listRows, func() {
		b.line(t.Title, cellStyle{size: 14, bold: true})
		b.line(strings.TrimSpace(t.Note+" "+t.Cut()), cellStyle{color: grey})
		b.table(t, 1)
	})
}
