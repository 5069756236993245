package rules

import (
	"fmt"
	"slices"
)

// NeedsResponse says why a gateway that never sees the response cannot serve a
// request by a known tenant, or returns nil.
func (s *Snapshot) NeedsResponse(p *Principal, st *Standing, e *Endpoint) error {
	why := e.needsEnd
	switch t := st.Terms; {
	case len(t.billable) > 0:
		why = fmt.Sprintf("plan %q bills by status (billable)", t.Plan)
	case slices.Contains(t.byteCharges, "") || slices.Contains(t.byteCharges, e.API):
		why = fmt.Sprintf("plan %q charges for bytes", t.Plan)
	}
	for _, quotas := range [][]*Quota{st.Terms.quotas, st.tenant.override} {
		for _, q := range quotas {
			if !q.counted {
				why = fmt.Sprintf("limit %q counts requests in flight or a response meter", q.Name)
			}
		}
	}
	if why == "" {
		return nil
	}
	return fmt.Errorf("service %q cannot be reached through a gateway that never sees the response: %s; remove that, or use the reverse proxy or the middleware", e.Service, why)
}

func (pl *Plan) byteCharges() (apis []string) {
	for _, price := range pl.Price {
		for _, c := range price.Charges {
			if c.Meter == "bytes" && len(c.API) == 0 {
				apis = append(apis, "")
			} else if c.Meter == "bytes" {
				apis = append(apis, c.API...)
			}
		}
	}
	return apis
}
