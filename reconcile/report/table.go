package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/internal/human"
)

// Kind is what a cell holds.
type Kind int

// The kinds. The zero Cell is blank.
const (
	Blank Kind = iota
	Text
	Count
	Amount
	Fraction
)

// Cell is one value: Exact for a script, and Shown for a person.
type Cell struct {
	Kind         Kind
	Exact, Shown string
	// Bad marks a figure that is not what it should be.
	Bad bool
}

// Numeric reports whether the cell is a number.
func (c Cell) Numeric() bool { return c.Kind >= Count }

// Zero reports whether the cell is blank or 0.
func (c Cell) Zero() bool { return c.Shown == "" || c.Numeric() && strings.Trim(c.Exact, "0.") == "" }

func (c Cell) badIf(bad bool) Cell {
	c.Bad = bad
	return c
}

// mustBeZero marks any other figure.
func (c Cell) mustBeZero() Cell { return c.badIf(!c.Zero()) }

func text[S ~string](s S) Cell { return Cell{Kind: Text, Exact: string(s), Shown: string(s)} }

func list[S ~string](items []S) Cell {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = string(item)
	}
	return text(strings.Join(texts, ", "))
}

func count[N human.Integer](n N) Cell {
	exact := fmt.Sprint(n)
	return Cell{Kind: Count, Exact: exact, Shown: human.Grouped(exact)}
}

func amount(decimal string) Cell {
	if decimal == "" {
		return Cell{}
	}
	return Cell{Kind: Amount, Exact: decimal, Shown: human.Grouped(decimal)}
}

func fraction(f float64) Cell {
	return Cell{Kind: Fraction, Exact: strconv.FormatFloat(f, 'f', -1, 64), Shown: human.Percent(f)}
}

// Column has a Name for scripts, and a Heading for people.
type Column struct {
	Name, Heading string
	// optional columns are not shown to people if all their cells are zero.
	optional bool
	// total marks a line of a transposed table that sums those before it.
	total bool
}

func column(name, heading string) Column { return Column{Name: name, Heading: heading} }
func optional(name, heading string) Column {
	return Column{Name: name, Heading: heading, optional: true}
}
func total(name, heading string) Column { return Column{Name: name, Heading: heading, total: true} }

// Row is a table's row.
type Row struct {
	Cells []Cell
	Total bool
}

// Table is one section of the report.
type Table struct {
	Name, Title, Note string
	// IfEmpty is said in place of no rows.
	IfEmpty string
	Columns []Column
	// Keys is how many of the first columns name a row.
	Keys int
	Rows []Row
	// Of is how many rows there were before the list was cut, if it was.
	Of uint64
	// notable is how many of the first rows have a finding.
	notable int
	// transposed tables are shown to people with each column as a line, like a financial statement.
	transposed bool
}

func (t *Table) add(cells ...Cell) { t.Rows = append(t.Rows, Row{Cells: cells}) }

// Cut says that rows were left out, or is empty.
func (t *Table) Cut() string {
	if t.Of <= uint64(len(t.Rows)) {
		return ""
	}
	return fmt.Sprintf("These are the first %s of %s.", human.Number(len(t.Rows)), human.Count(t.Of, "row"))
}

// WithFindings returns the table with only the rows that have a finding.
func (t *Table) WithFindings() *Table {
	out := *t
	out.Rows, out.Of = t.Rows[:t.notable], 0
	return &out
}

// Numeric reports whether a column holds numbers.
func (t *Table) Numeric(column int) bool {
	return slices.ContainsFunc(t.Rows, func(r Row) bool { return r.Cells[column].Numeric() })
}

// ForPeople returns the table without the optional columns that are all blank or 0, and with rows and columns swapped if it is transposed.
func (t *Table) ForPeople() *Table {
	out := *t
	out.Columns, out.Rows = nil, make([]Row, len(t.Rows))
	for i, c := range t.Columns {
		if c.optional && !slices.ContainsFunc(t.Rows, func(r Row) bool { return !r.Cells[i].Zero() }) {
			continue
		}
		out.Columns = append(out.Columns, c)
		for j, row := range t.Rows {
			out.Rows[j].Cells = append(out.Rows[j].Cells, row.Cells[i])
		}
	}
	if !t.transposed || len(t.Rows) == 0 {
		return &out
	}
	turned := out
	turned.Columns, turned.Rows, turned.Keys = []Column{{}}, nil, 1
	for _, row := range out.Rows {
		turned.Columns = append(turned.Columns, column(row.Cells[0].Exact, row.Cells[0].Shown))
	}
	for i, c := range out.Columns[1:] {
		line := Row{Cells: []Cell{text(c.Heading)}, Total: c.total}
		for _, row := range out.Rows {
			line.Cells = append(line.Cells, row.Cells[i+1])
		}
		turned.Rows = append(turned.Rows, line)
	}
	return &turned
}
