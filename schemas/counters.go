package schemas

import "fmt"

// MaxReportCounts keeps a counter report within one Kafka message even when
// every name is 256 bytes long. More counts go in several parts.
const MaxReportCounts = 400

// CounterReport is what a node's counters admitted between two moments of its
// clock. Each report has only what is new since the one before, so reports can be summed.
type CounterReport struct {
	FromUS int64 `json:"from_us"`
	ToUS   int64 `json:"to_us"` // exclusive; the next report's FromUS
	// Number counts a stream's reports from 1. The parts of one report share
	// it, and the interval is known only once all of them have arrived.
	Number uint64  `json:"number"`
	Part   uint32  `json:"part"` // from 1
	Parts  uint32  `json:"parts"`
	Counts []Count `json:"counts,omitempty"`
}

// Count is what one counter of an enforced limit admitted in one quarter hour,
// by the time of the decision, and the limit then in force.
type Count struct {
	QuarterUS int64  `json:"quarter_us"`
	Scope     Scope  `json:"scope"`
	Policy    string `json:"policy"`
	Selector
	Limit
	Admitted uint64 `json:"admitted"` // units, or the limit's meter
	Refused  uint64 `json:"refused"`  // requests that this counter refused
}

// Selector names the records that a counter counts. An empty field matches all.
type Selector struct {
	Tenant      string `json:"tenant,omitempty"`
	Application string `json:"application,omitempty"`
	Credential  string `json:"credential,omitempty"`
	Plan        string `json:"plan,omitempty"`
	Service     string `json:"service,omitempty"`
	API         string `json:"api,omitempty"`
}

// Limit is a token bucket (PerUS is set) or a calendar ceiling (PeriodToUS is
// set). If the limit changed during the count, this is its most generous version.
type Limit struct {
	Meter string `json:"meter,omitempty"` // empty for units

	Rate  uint64 `json:"rate,omitempty"`
	PerUS int64  `json:"per_us,omitempty"`
	Burst uint64 `json:"burst,omitempty"`

	Ceiling      uint64 `json:"ceiling,omitempty"`
	PeriodFromUS int64  `json:"period_from_us,omitempty"`
	PeriodToUS   int64  `json:"period_to_us,omitempty"`
}

func (r *CounterReport) check() error {
	if r.Number == 0 || r.Part == 0 || r.Part > r.Parts || r.ToUS < r.FromUS {
		return fmt.Errorf("report %d, part %d of %d, covers %d to %d", r.Number, r.Part, r.Parts, r.FromUS, r.ToUS)
	}
	for i := range r.Counts {
		if q := r.Counts[i].QuarterUS; !validQuarter(q) {
			return fmt.Errorf("report %d: quarter_us %d is no quarter hour", r.Number, q)
		}
	}
	return nil
}
