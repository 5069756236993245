package portal

import (
	"cmp"
	"slices"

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
	data.Streams, data.Waived.Waivers = data.Streams[:min(data.Unwaived, shownLost)], data.Waived.Waivers[:min(data.TotalWaived, shownLost)]
	return render(p, "lost", "Lost streams", data)
}
