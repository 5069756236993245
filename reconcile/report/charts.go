package report

import (
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

// Charts give lengths across in percent and heights in pixels, so that they
// fill any width while their text keeps its size.

// percent is a length as a fraction of the chart's width.
type percent float64

func (p percent) String() string { return human.Percent(float64(p)) }

// bar is one row of a chart of horizontal bars. Inner, if set, is drawn over it.
type bar struct {
	Label, Value, Class string
	Y                   int
	From, Width, Inner  percent
}

type barChart struct {
	Title  string
	Bars   []bar
	Height int
	// Mark is where a line crosses every bar, or 0.
	Mark percent
}

func (c *barChart) add(b bar) {
	const pitch = 38
	if b.Width > 0 {
		b.Width = max(b.Width, 0.004) // so that a little is not taken for nothing
		b.From = min(b.From, 1-b.Width)
	}
	b.Y, b.Label = c.Height, human.Shorten(b.Label, 34)
	c.Bars, c.Height = append(c.Bars, b), c.Height+pitch
}

// waterfall takes each line of the control totals away from all records.
func waterfall(t *Table) *barChart {
	c := &barChart{Title: "Where the records went"}
	value := func(cell Cell) float64 {
		n, _ := strconv.ParseFloat(cell.Exact, 64) // it is a count
		return n
	}
	all, left := value(t.Rows[0].Cells[1]), 1.0
	for i, line := range t.Columns {
		cell := t.Rows[0].Cells[i]
		if shortLabels[line.Name] == "" || cell.Zero() || all == 0 {
			continue
		}
		share := min(math.Abs(value(cell))/all, 1)
		left = max(left-share, 0)
		c.add(bar{Label: shortLabels[line.Name], Value: human.Percent(share), Class: line.Name, From: percent(left), Width: percent(share)})
	}
	return c
}

var shortLabels = map[string]string{
	"other_periods": "Another period", "denied": "Denied", "shed": "Shed", "not_billable": "Not billable", "awaited": "Awaited", "copies": "Copies", "billable": "Billable", "open": "Not closed",
	"excluded": "Excluded", "late": "After the close", "unpriced": "No price", "included": "Included", "billed": "Billed", "unexplained": "Unexplained",
}

// overshoots draws the worst limits against the target.
func overshoots(o *reconcile.Overshoot) *barChart {
	c := &barChart{Title: "Overshoot of the worst limits, against the target"}
	scale := max(o.Max, 2*o.Target)
	for _, row := range o.Rows[:min(len(o.Rows), 8)] {
		if row.Max == 0 {
			break
		}
		b := bar{
			Label: human.Shorten(tenant(row.Tenant).Shown, 16) + " · " + human.Shorten(row.Policy, 12), Value: human.Percent(row.P99) + " / " + human.Percent(row.Max),
			Class: "worst", Width: percent(row.Max / scale), Inner: percent(row.P99 / scale),
		}
		c.add(b)
	}
	c.Mark = percent(o.Target / scale)
	return c
}

func shedShares(r *reconcile.Report) *barChart {
	c := &barChart{Title: "The share of each tier's requests that was shed"}
	share := reconcile.TierTotals.ShedShare
	var most float64
	for _, t := range r.Tiers {
		most = max(most, share(t))
	}
	for _, t := range r.Tiers[:min(len(r.Tiers), 8)] {
		if most > 0 && t.Tier != "" {
			c.add(bar{Label: t.Tier, Value: human.Percent(share(t)), Class: "shed", Width: percent(share(t) / most)})
		}
	}
	return c
}

// columnChart stacks the records of each day, or of each run of days.
type columnChart struct {
	Blocks      []block
	Grid        []gridLine
	First, Last string
	DaysEach    int
}

type block struct {
	X, Width     percent
	Y, Height    string
	Class, Title string
}

type gridLine struct {
	Y     int
	Label string
}

func dayColumns(r *reconcile.Report) *columnChart {
	if len(r.Days) == 0 {
		return nil
	}
	const mostColumns, floor, height = 92, 190, 180
	parse := func(day string) time.Time {
		t, _ := time.Parse(time.DateOnly, day) // the warehouse wrote it
		return t
	}
	first, last := parse(r.Days[0].Day), parse(r.Days[len(r.Days)-1].Day)
	if r.Billing != nil {
		first, last = time.UnixMicro(r.FromUS).UTC(), time.UnixMicro(r.ToUS).UTC().AddDate(0, 0, -1)
	}
	index := func(t time.Time) int { return int(t.Sub(first) / (24 * time.Hour)) }
	c := &columnChart{First: first.Format(time.DateOnly), Last: last.Format(time.DateOnly), DaysEach: index(last)/mostColumns + 1}
	stacks := make([][4]uint64, index(last)/c.DaysEach+1)
	var tallest uint64
	for _, d := range r.Days {
		s := &stacks[index(parse(d.Day))/c.DaysEach]
		*s = [4]uint64{s[0] + d.Billable, s[1] + d.NotBillable + d.Awaited + d.Copies, s[2] + d.Denied, s[3] + d.Shed}
		tallest = max(tallest, s[0]+s[1]+s[2]+s[3])
	}
	step := roundUp(float64(tallest) / 4)
	lines := max(int(math.Ceil(float64(tallest)/step)), 1)
	for i := range lines + 1 {
		size, prefix := humanize.ComputeSI(step * float64(i))
		c.Grid = append(c.Grid, gridLine{floor - height*i/lines, humanize.Ftoa(size) + prefix})
	}
	pixels := func(n float64) string { return strconv.FormatFloat(n, 'f', 1, 64) }
	width := 1 / float64(len(stacks))
	for i, stack := range stacks {
		y := float64(floor)
		for j, class := range []string{"billable", "not_billable", "denied", "shed"} {
			if tall := float64(stack[j]) / step / float64(lines) * height; tall > 0 {
				y -= tall
				c.Blocks = append(c.Blocks, block{
					percent((float64(i) + 0.12) * width), percent(0.76 * width), pixels(y), pixels(tall), class,
					fmt.Sprintf("%s: %s, %s", first.AddDate(0, 0, i*c.DaysEach).Format(time.DateOnly), shortLabels[class], human.Number(stack[j])),
				})
			}
		}
	}
	return c
}

// roundUp returns the least of 1, 2, 5, 10, 20 and so on that is at least n.
func roundUp(n float64) float64 {
	for power := 1.0; ; power *= 10 {
		for _, digit := range []float64{1, 2, 5} {
			if digit*power >= n {
				return digit * power
			}
		}
	}
}
