package report

import (
	_ "embed"
	"html/template"
	"io"
	"strings"
)

//go:embed page.html
var pageTemplate string

// A list on the page has up to pageRows rows with findings, and is filled up to
// quietRows with others. The workbook has them all.
const pageRows, quietRows = 200, 25

// WriteHTML writes one page that has no script and loads nothing.
func (d *Document) WriteHTML(w io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{
		"table": func(section string) *Table {
			t := d.Table(section).ForPeople()
			t.Of, t.Rows = max(t.Of, uint64(len(t.Rows))), t.Rows[:min(len(t.Rows), pageRows, max(t.notable, quietRows))]
			return t
		},
		"outcome":    outcomeOf,
		"word":       func(o Outcome) string { return outcomeWords[o] },
		"quotes":     func(s string) []string { return strings.Split(s, "`") },
		"odd":        func(i int) bool { return i%2 == 1 },
		"long":       func(s string) bool { return len(s) > 32 },
		"waterfall":  func() *barChart { return waterfall(d.Table("control")) },
		"overshoots": func() *barChart { return overshoots(&d.Overshoot) },
		"shedShares": func() *barChart { return shedShares(d.Report) },
		"dayColumns": func() *columnChart { return dayColumns(d.Report) },
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	return page.Execute(w, d)
}
