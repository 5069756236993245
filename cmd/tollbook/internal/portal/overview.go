package portal

// Finance's first page.

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
)

const (
	overviewMonths = "13" // a year, and the month under way
	// namedPlans have a colour in the chart. The others share one.
	namedPlans = 4
	// shownAttention is how many of a list show before it is unfolded.
	shownAttention = 8
)

type overviewData struct {
	*page
	Periods   overview.PeriodList
	Attention overview.Attention
	Revenue   []revenue
	// Chosen is the period whose largest tenants are shown.
	Chosen *overview.Summary
}

// revenue is one currency's.
type revenue struct {
	Currency string
	// Plans has the largest first, and Rows the newest.
	Plans []string
	Rows  []revenueRow
}

type revenueRow struct {
	*overview.Summary
	overview.Money
	// ByPlan goes with the revenue's Plans.
	ByPlan []string
}

func overviewPage(p *page) error {
	data := overviewData{page: p}
	var periodsErr, attentionErr error
	var reading conc.WaitGroup
	reading.Go(func() {
		data.Periods, periodsErr = get[overview.PeriodList](p, "/periods", params{"limit": overviewMonths, "quick": "true"})
	})
	reading.Go(func() {
		data.Attention, attentionErr = get[overview.Attention](p, "/attention", params{"quick": "true"})
	})
	reading.Wait()
	if err := cmp.Or(periodsErr, attentionErr); err != nil {
		return err
	}
	data.Revenue = revenueOf(data.Periods.Periods)
	for i, s := range data.Periods.Periods {
		if string(s.Period) == p.Param("period") || data.Chosen == nil && len(s.Money) > 0 && s.Period <= periodOf(p.today()) {
			data.Chosen = &data.Periods.Periods[i]
		}
	}
	return render(p, "overview", "Overview", data)
}

// Unclosed lists the periods that have invoices to issue and need a person: they can close, or more than time holds them up.
func (d overviewData) Unclosed() []overview.Summary {
	return slices.DeleteFunc(slices.Clone(d.Periods.Periods), func(s overview.Summary) bool {
		return s.NotIssued == 0 || s.Ready == 0 && !slices.ContainsFunc(s.Obstacles, func(o overview.Obstacle) bool { return o.Until.IsZero() })
	})
}

// Shown is how many rows of a list of tenants the page has.
func (d overviewData) Shown() int {
	if d.Param("all") != "" {
		return max(len(d.Attention.Limits.Tenants), len(d.Attention.Balances.Tenants))
	}
	return shownAttention
}

// drawnSize is an amount for a chart, which is never shown as a figure.
func drawnSize(amount string) float64 {
	size, _ := strconv.ParseFloat(amount, 64) // an empty amount is 0
	return max(size, 0)
}

func revenueOf(periods []overview.Summary) (all []revenue) {
	rows := map[string][]revenueRow{}
	for i := range periods {
		for _, m := range periods[i].Money {
			rows[m.Currency] = append(rows[m.Currency], revenueRow{Summary: &periods[i], Money: m})
		}
	}
	for _, currency := range slices.Sorted(maps.Keys(rows)) {
		r, sizes := revenue{Currency: currency, Rows: rows[currency]}, map[string]float64{}
		for _, row := range r.Rows {
			for _, p := range row.Plans {
				sizes[p.Plan] += drawnSize(p.Revenue)
			}
		}
		r.Plans = slices.SortedFunc(maps.Keys(sizes), func(a, b string) int { return cmp.Or(cmp.Compare(sizes[b], sizes[a]), cmp.Compare(a, b)) })
		for i := range r.Rows {
			row := &r.Rows[i]
			row.ByPlan = make([]string, len(r.Plans))
			for _, p := range row.Plans {
				row.ByPlan[slices.Index(r.Plans, p.Plan)] = p.Revenue
			}
		}
		all = append(all, r)
	}
	return all
}

// Colour is the class of the plan at an index of Plans.
func (revenue) Colour(plan int) string { return "plan-" + strconv.Itoa(min(plan, namedPlans)) }

// revenueChart is stacked columns, measured like a [chart].
type revenueChart struct {
	Lines   []gridLine
	Columns []revenueColumn
}

type revenueColumn struct {
	revenueRow
	X, Width, Middle string
	Parts            []revenuePart
}

type revenuePart struct {
	Colour    string
	Y, Height float64
}

// Tick is the column's label.
func (c revenueColumn) Tick() string {
	if c.Period.IsSecond() {
		return c.Period.Start().Format("2 Jan")
	}
	return c.Period.Start().Format("Jan ’06")
}

// Chart has the oldest period on the left.
func (r revenue) Chart() (c revenueChart) {
	var most float64
	for _, row := range r.Rows {
		var height float64
		for _, amount := range row.ByPlan {
			height += drawnSize(amount)
		}
		most = max(most, height)
	}
	step := float64(roundStep(uint64(most/gridSteps) + 1))
	for i := range gridSteps + 1 {
		value, prefix := humanize.ComputeSI(step * float64(i))
		c.Lines = append(c.Lines, gridLine{plotHeight - i*plotHeight/gridSteps, humanize.FtoaWithDigits(value+1e-9, 1) + prefix})
	}
	const fewestColumns = 6 // so that one month is no wall
	across := func(columns float64) string {
		return fmt.Sprintf("%.3f%%", 100*columns/float64(max(len(r.Rows), fewestColumns)))
	}
	for i, row := range slices.Backward(r.Rows) {
		at, top := float64(len(r.Rows)-1-i), float64(plotHeight)
		column := revenueColumn{revenueRow: row, X: across(at + 0.18), Width: across(0.64), Middle: across(at + 0.5)}
		for plan, amount := range row.ByPlan {
			if height := drawnSize(amount) / (step * gridSteps) * plotHeight; height > 0 {
				top -= height
				column.Parts = append(column.Parts, revenuePart{r.Colour(plan), top, height})
			}
		}
		c.Columns = append(c.Columns, column)
	}
	return c
}

// IsChosen reports whether a period is the one whose largest tenants are shown.
func (d overviewData) IsChosen(p billing.Period) bool { return d.Chosen != nil && d.Chosen.Period == p }
