package report

import (
	"bufio"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"strings"

	"github.com/tollbook/tollbook/internal/human"
)

//go:embed page.html
var pageTemplate string

// A list on the page opens with up to pageRows rows with findings, and is filled up to quietRows with
// others. The rest are folded away, foldRows at a time, since a browser lays out only the folds that are open.
const pageRows, quietRows, foldRows = 200, 25, 1000

// shownTable is a table's first rows, and the others in folds.
type shownTable struct {
	*Table
	Folds []fold
	// Cut is that of the whole table.
	Cut string
}

type fold struct {
	*Table
	Label string
}

func folded(whole *Table) shownTable {
	part := func(from, to int) *Table {
		t := *whole
		t.Rows = whole.Rows[from:to]
		return &t
	}
	all := len(whole.Rows)
	first := min(all, pageRows, max(whole.notable, quietRows))
	shown := shownTable{Table: part(0, first), Cut: whole.Cut()}
	for from := first; from < all; {
		to := min(from-from%foldRows+foldRows, all)
		shown.Folds = append(shown.Folds, fold{part(from, to), fmt.Sprintf("Rows %s to %s of %s", human.Number(from+1), human.Number(to), human.Number(all))})
		from = to
	}
	return shown
}

// WriteHTML writes one page that has every row and no script, and loads nothing.
func (d *Document) WriteHTML(w io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{
		"table":      func(section string) shownTable { return folded(d.Table(section).ForPeople()) },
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
	buffered := bufio.NewWriter(w)
	if err := page.Execute(buffered, d); err != nil {
		return err
	}
	return buffered.Flush()
}
