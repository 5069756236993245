package reconcile

import (
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Lost is the streams that were lost in the range, and waived.
type Lost struct {
	// Rows has the highest bounds first, and at most [MaxRows]. Streams counts them all.
	Rows     []LostRow `json:"rows"`
	Streams  uint64    `json:"streams"`
	ByPolicy uint64    `json:"by_policy"`
	// MaxRecords and Worth add up those that have not come back.
	MaxRecords uint64   `json:"max_records"`
	Worth      []Amount `json:"worth,omitempty"`
}

// LostRow is one lost stream's waiver.
type LostRow struct {
	proof.Waiver
	// Worth prices its bound at the period's average usage charge for a record of its kind, rounded up. Nobody
	// knows whose the records were. Only the report of a period, for all tenants, has it.
	Worth []Amount `json:"worth,omitempty"`
}

// WorthText writes Worth as "1.20 USD and 5 JPY".
func (l *Lost) WorthText() string {
	var amounts []string
	for _, a := range l.Worth {
		amounts = append(amounts, human.Money(a.Amount)+" "+a.Currency)
	}
	return strings.Join(amounts, " and ")
}

// usageCharges is what usage costs in one currency, in minor units, by the kind of its records.
type usageCharges struct{ requests, events float64 }

// add takes a line of a tenant that has these totals. A meter that both kinds may carry is split by their numbers.
func (c *usageCharges) add(l *billing.Line, of Totals) {
	if all := c.requests + c.events; l.Discount != nil && all > 0 { // it comes after the tenant's usage lines
		left := 1 + float64(l.Discount.UsageMinor)/all
		c.requests, c.events = c.requests*left, c.events*left
	}
	if l.Kind != price.Usage {
		return
	}
	var share float64
	if len(l.Events) > 0 {
		share = 1
	} else if len(l.APIs) == 0 && !schemas.IsBuiltIn(l.Meter) {
		share = float64(of.Events) / float64(max(of.Billable, 1))
	}
	c.requests, c.events = c.requests+(1-share)*float64(l.AmountMinor), c.events+share*float64(l.AmountMinor)
}

// listLost fills in Lost from the proof's waivers, all but its worth.
func (r *Report) listLost() {
	var waivers []proof.Waiver
	for _, w := range r.Proof.Waivers {
		if w.Lost != nil && w.Lost.Overlaps(r.Proof.Range) {
			waivers = append(waivers, w)
		}
	}
	slices.SortStableFunc(waivers, func(a, b proof.Waiver) int { return proof.HighestFirst(a.Lost, b.Lost) })
	r.Lost = Lost{Rows: []LostRow{}, Streams: uint64(len(waivers)), MaxRecords: proof.MaxWaived(waivers)}
	for _, w := range waivers {
		if r.Lost.Rows = append(r.Lost.Rows, LostRow{Waiver: w}); w.ByPolicy {
			r.Lost.ByPolicy++
		}
	}
}

// priceLost gives the lost streams their worth, from all tenants' sums by currency.
func (r *Report) priceLost(money map[string]*sums) {
	events := r.Totals.Events + r.Totals.Copies
	for _, currency := range slices.Sorted(maps.Keys(money)) {
		var total int64
		for i := range r.Lost.Rows {
			row := &r.Lost.Rows[i]
			charged, records := money[currency].usage.requests, r.Totals.Records-events
			if row.Lost.Kind == schemas.Events {
				charged, records = money[currency].usage.events, events
			}
			if !row.CameBack && charged > 0 {
				minor := int64(math.Ceil(charged * float64(row.Lost.MaxRecords) / float64(max(records, 1))))
				row.Worth, total = append(row.Worth, Amount{currency, price.Format(minor, currency)}), total+minor
			}
		}
		if r.Lost.Streams > 0 {
			r.Lost.Worth = append(r.Lost.Worth, Amount{currency, price.Format(total, currency)})
		}
	}
}

// waivedText says what the proof's waivers have accepted.
func (r *Report) waivedText() string {
	var sentences []string
	l := &r.Lost
	if others := uint64(len(r.Proof.Waivers)) - l.Streams; others > 0 {
		sentences = append(sentences, "The loss of records was accepted in "+human.Count(others, "waiver")+".")
	}
	if l.Streams > 0 {
		text := "Lost and waived: " + human.Count(l.Streams, "stream") + ", " + human.Number(l.ByPolicy) + " by the policy, lacking at most " + human.Count(l.MaxRecords, "record")
		if len(l.Worth) > 0 {
			text += " worth about " + l.WorthText()
		}
		sentences = append(sentences, text+"."+proof.EstimatesNote(r.Proof.Waivers))
	}
	return strings.Join(sentences, " ")
}
