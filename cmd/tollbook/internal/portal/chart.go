package portal

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/schemas"
)

// counts is the number of requests with each verdict, and of those that are billable.
type counts struct{ Allow, Deny, Shed, Billable uint64 }

func countsOf(r books.UsageRow) counts {
	return counts{r.Allow, r.Deny, r.Shed, r.Billable.Requests}
}

func (c *counts) add(r books.UsageRow) {
	c.Allow, c.Deny, c.Shed, c.Billable = c.Allow+r.Allow, c.Deny+r.Deny, c.Shed+r.Shed, c.Billable+r.Billable.Requests
}

func (c counts) Requests() uint64 { return c.Allow + c.Deny + c.Shed }

// bucket is an hour or a day of a chart.
type bucket struct {
	counts
	Tick, Label, Address string
}

// chart is stacked columns. Horizontal measures are percentages, so that it fits
// any screen while its text keeps its size. Vertical measures are pixels.
type chart struct {
	Columns []column
	Lines   []gridLine
}

type column struct {
	bucket
	X, Width, Middle string
	Ticked           bool
	Parts            []columnPart
}

type columnPart struct {
	Verdict   schemas.Verdict
	Y, Height float64
}

type gridLine struct {
	Y     int
	Label string
}

const (
	plotHeight = 160
	gridSteps  = 4
	maxTicks   = 6
	// minPart keeps a few refusals visible beside a million allowed requests.
	minPart = 2
)

func chartOf(buckets []bucket) (c chart) {
	var most uint64
	for _, b := range buckets {
		most = max(most, b.Requests())
	}
	step := roundStep((most + gridSteps - 1) / gridSteps)
	for i := range gridSteps + 1 {
		value, prefix := humanize.ComputeSI(float64(step) * float64(i))
		c.Lines = append(c.Lines, gridLine{plotHeight - i*plotHeight/gridSteps, humanize.FtoaWithDigits(value+1e-9, 1) + prefix})
	}
	width, tickEvery := 100/float64(len(buckets)), (len(buckets)+maxTicks-1)/maxTicks
	across := func(columns float64) string { return fmt.Sprintf("%.3f%%", columns*width) }
	for i, b := range buckets {
		col := column{bucket: b, X: across(float64(i) + 0.14), Width: across(0.72), Middle: across(float64(i) + 0.5), Ticked: i%tickEvery == 0}
		top := float64(plotHeight)
		for j, n := range []uint64{b.Allow, b.Deny, b.Shed} {
			if n > 0 {
				height := max(float64(n)/float64(step*gridSteps)*plotHeight, minPart)
				top -= height
				col.Parts = append(col.Parts, columnPart{[]schemas.Verdict{schemas.Allow, schemas.Deny, schemas.Shed}[j], top, height})
			}
		}
		c.Columns = append(c.Columns, col)
	}
	return c
}

// roundStep returns the first round number that is at least n.
func roundStep(n uint64) uint64 {
	for power := uint64(1); ; power *= 10 {
		for _, tenths := range []uint64{10, 15, 20, 25, 30, 40, 50, 60, 80} {
			if step := power * tenths / 10; step >= n {
				return step
			}
		}
	}
}

// meter is a bar that shows how much of something is taken.
type meter struct{ Width, Level string }

func meterOf(part, whole int64) meter {
	share, level := min(float64(part)/float64(max(whole, 1)), 1), "low"
	if share >= 1 {
		level = "full"
	} else if share >= 0.8 {
		level = "high"
	}
	return meter{human.Percent(share), level}
}
