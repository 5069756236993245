package portal

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/proof"
)

const shownLost = 50

type lostData struct {
	*page
	api.LostList
	// Unwaived counts the streams before the list was cut, and MaxUnwaived adds up their bounds.
	Unwaived    int
	MaxUnwaived uint64

	Period billing.Period
	Waived api.WaiverList
	// TotalWaived counts the period's waivers before the list was cut.
	TotalWaived int
	// Next is set if either list goes on.
	Next string
}

// offsetParam is how many rows come before this page of a list that the portal pages by itself.
func offsetParam(p *page) int {
	rows, _ := strconv.ParseUint(p.r.FormValue("after"), 10, 30) // anything else is the first page, or past the last
	return int(rows)
}

func rowsFrom[Row any](rows []Row, first, most int) []Row {
	return rows[min(first, len(rows)):min(first+most, len(rows))]
}

// lostPage shows the lost streams that hold up a close, and those of one month that were waived.
func lostPage(p *page) (err error) {
	data := lostData{page: p, Period: cmp.Or(billing.Period(p.Param("period")).Month(), periodOf(p.today()))}
	if data.LostList, err = get[api.LostList](p, "/streams/lost", nil); err != nil {
		return err
	}
	if data.Waived, err = get[api.WaiverList](p, "/waivers", params{"period": string(data.Period)}); err != nil {
		return err
	}
	for _, s := range data.Streams {
		data.MaxUnwaived += s.MaxRecords
	}
	slices.SortStableFunc(data.Streams, func(a, b proof.Unwaived) int { return proof.HighestFirst(&a.LostStream, &b.LostStream) })
	slices.SortStableFunc(data.Waived.Waivers, func(a, b proof.Waiver) int { return proof.HighestFirst(a.Lost, b.Lost) })
	data.Unwaived, data.TotalWaived = len(data.Streams), len(data.Waived.Waivers)
	first := offsetParam(p)
	data.Streams, data.Waived.Waivers = rowsFrom(data.Streams, first, shownLost), rowsFrom(data.Waived.Waivers, first, shownLost)
	if first+shownLost < max(data.Unwaived, data.TotalWaived) {
		data.Next = strconv.Itoa(first + shownLost)
	}
	return render(p, "lost", "Lost streams", data)
}
