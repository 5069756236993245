package rules

import (
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// NeedsResponse says why a gateway that never sees the response cannot serve a
// request by a known tenant, or returns nil.
func (s *Snapshot) NeedsResponse(p *Principal, st *Standing, e *Endpoint) error {
	var why string
	var room [16]Counter
	for _, c := range s.AppendCounters(room[:0], p, st, e) {
		// A shadow rule must not take a service down. It sees nothing, and marks nothing.
		if q := c.Quota; q.Counts >= Slots && !q.Shadow {
			why = fmt.Sprintf("limit %q counts requests in flight or a response meter", q.Name)
		}
	}
	switch t := st.Terms; {
	case e.slots != nil || len(e.Meters) > 0:
		why = fmt.Sprintf("route %q has concurrency slots or response meters", e.API)
	case e.Capacity != nil && (e.Capacity.Concurrency > 0 || e.Capacity.QueueDelay > 0):
		why = "its capacity is a concurrency or a queue_delay"
	case len(t.billable) > 0:
		why = fmt.Sprintf("plan %q bills by status (billable)", t.Plan)
	case slices.Contains(t.byteCharges, "") || slices.Contains(t.byteCharges, e.API):
		why = fmt.Sprintf("plan %q charges for bytes", t.Plan)
	case why == "":
		return nil
	}
	return fmt.Errorf("service %q cannot be reached through a gateway that never sees the response: %s; remove that, or use the reverse proxy or the middleware", e.Service, why)
}

func (pl *Plan) byteCharges() (apis []string) {
	for _, price := range pl.Price {
		for _, c := range price.Charges {
			if c.Meter == schemas.MeterBytes && len(c.API) == 0 {
				apis = append(apis, "")
			} else if c.Meter == schemas.MeterBytes {
				apis = append(apis, c.API...)
			}
		}
	}
	return apis
}
