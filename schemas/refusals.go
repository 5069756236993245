package schemas

import "fmt"

// RefusalKey is what a count of refusals keeps of their records. A stream that has too many counts
// leaves the application, credential and route empty. If that is not enough, it keeps only the tier and the cause.
type RefusalKey struct {
	Tenant      string  `json:"tenant,omitempty"`
	Application string  `json:"application,omitempty"`
	Credential  string  `json:"credential,omitempty"`
	Plan        string  `json:"plan,omitempty"`
	Tier        Tier    `json:"tier,omitempty"`
	Service     string  `json:"service,omitempty"`
	API         string  `json:"api,omitempty"`
	Verdict     Verdict `json:"verdict"`
	Scope       Scope   `json:"scope,omitempty"`
	Policy      string  `json:"policy,omitempty"`
	Status      uint16  `json:"status,omitempty"`
}

// RefusalCount stands in for the records of a flood of refusals. It belongs to the quarter hour of FirstUS.
type RefusalCount struct {
	RefusalKey
	Requests uint64 `json:"requests"`
	FirstUS  int64  `json:"first_us"`
	LastUS   int64  `json:"last_us"`
}

func (c *RefusalCount) check() error {
	if c.Verdict != Deny && c.Verdict != Shed || c.Requests > MaxQuantity || c.FirstUS <= 0 || c.LastUS < c.FirstUS || c.LastUS >= MaxTimeUS {
		return fmt.Errorf("a count of %d with verdict %.40q, from %d to %d, is not of refusals between 1970 and 2100", c.Requests, c.Verdict, c.FirstUS, c.LastUS)
	}
	return nil
}
