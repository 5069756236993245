package export

import (
	"bufio"
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

//go:embed invoice.html
var pageSource string

var pages = template.Must(template.New("").Funcs(template.FuncMap{
	"number": human.Quantity, "money": human.Money, "price": human.Price,
	"month": billing.Period.Title,
}).Parse(pageSource))

// statementView is a statement as the template reads it.
type statementView struct {
	*Statement
	Issuer rules.Party
	zone   *time.Location
}

// detail is a small row under a line.
type detail struct{ Label, Quantity, UnitPrice, Amount string }

func writeHTML(w io.Writer, b Batch) error {
	out, zones := bufio.NewWriter(w), map[string]*time.Location{}
	writeStatement := func(s *Statement) (err error) {
		if zones[s.Timezone] == nil {
			if zones[s.Timezone], err = time.LoadLocation(s.Timezone); err != nil {
				return fmt.Errorf("%s: %w", s.Number, err)
			}
		}
		return pages.ExecuteTemplate(out, "statement", statementView{s, b.seller(s), zones[s.Timezone]})
	}
	// The title of a page with one statement names it, so the first waits until it is known whether there is a second.
	var first *Statement
	count := 0
	begin := func(only *Statement) error {
		if err := pages.ExecuteTemplate(out, "head", only); err != nil || first == nil {
			return err
		}
		return writeStatement(first)
	}
	err := b.Statements(func(s *Statement) error {
		switch count++; count {
		case 1:
			first = new(*s)
			return nil
		case 2:
			if err := begin(nil); err != nil {
				return err
			}
		}
		return writeStatement(s)
	})
	if err == nil && count < 2 {
		err = begin(first)
	}
	if err != nil {
		return err
	}
	return cmp.Or(pages.ExecuteTemplate(out, "foot", count), out.Flush())
}

// Day is the tenant's date at a time.
func (s statementView) Day(t time.Time) string { return t.In(s.zone).Format("2 January 2006") }

// Due is the due date, or empty if the invoice has none.
func (s statementView) Due() string {
	if s.DueDate.IsZero() {
		return ""
	}
	return s.DueDate.Midnight(time.UTC).Format("2 January 2006")
}

// Days is the tenant's first and last days in a range that excludes its end.
func (s statementView) Days(from, to time.Time) string {
	first, last := from.In(s.zone), to.Add(-time.Second).In(s.zone)
	switch {
	case s.Day(first) == s.Day(last):
		return s.Day(last)
	case first.Month() == last.Month():
		return fmt.Sprintf("%d–%s", first.Day(), s.Day(last))
	}
	return s.Day(first) + " – " + s.Day(last)
}

// Heading names the plan and the days of the lines from the ith on, if they differ from those before.
func (s statementView) Heading(i int) string {
	heading := func(l billing.Line) string {
		if l.Corrects == s.Period {
			return "Already on later invoices"
		}
		switch l.Kind {
		case price.Correction:
			return "Corrections to earlier periods"
		case price.Commit:
			return "Commitment"
		case price.Prepaid:
			return "Prepaid balance"
		}
		return "Plan " + l.Plan + ", " + s.Days(l.From, l.To)
	}
	if i > 0 && heading(s.Lines[i]) == heading(s.Lines[i-1]) {
		return ""
	}
	return heading(s.Lines[i])
}

// Details explains a line that is more than one quantity at one price.
func (s statementView) Details(l billing.Line) (details []detail, err error) {
	for _, c := range l.Changes {
		d := detail{Label: fmt.Sprintf("%s: now %s, was %s", c.Name, human.Money(c.Amount), human.Money(c.WasAmount)), Amount: human.Money(price.Format(c.AmountMinor-c.WasAmountMinor, l.Currency))}
		if c.Kind == price.Usage {
			d.Label = fmt.Sprintf("%s: now %s for %s %s, was %s for %s", c.Name, human.Money(c.Amount), human.Quantity(c.Quantity), c.Meter, human.Money(c.WasAmount), human.Quantity(c.WasQuantity))
		}
		details = append(details, d)
	}
	for _, d := range l.Draws {
		details = append(details, detail{Label: d.Label(), Amount: human.Price(d.Amount, s.Currency)})
	}
	if working := l.Working(); working != "" {
		details = append(details, detail{Label: working})
	}
	if l.Kind != price.Usage {
		return details, nil
	}
	portions, err := portionsOf(l.Line, l.Currency)
	for _, p := range portions {
		if p.label != "" {
			details = append(details, detail{p.label, human.Quantity(p.quantity), human.Price(p.unitPrice, s.Currency), human.Price(p.cost, s.Currency)})
		}
	}
	return details, err
}
