package rules

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/strictjson"
)

// BillableList is the statuses that a plan bills over time, oldest first. One entry with no date may be written as its statuses.
type BillableList []DatedStatuses

// DatedStatuses is the statuses that are billed from a date, in each tenant's time zone.
type DatedStatuses struct {
	From     civil.Date              `json:"from,omitzero"`
	Statuses strictjson.List[string] `json:"statuses,omitempty"`
}

// isPlain reports whether the list can be written as its statuses.
func (l BillableList) isPlain() bool {
	return len(l) == 1 && l[0].From.IsZero() && len(l[0].Statuses) > 0
}

// MarshalJSON implements [json.Marshaler].
func (l BillableList) MarshalJSON() ([]byte, error) {
	if l.isPlain() {
		return json.Marshal(l[0].Statuses)
	}
	return json.Marshal([]DatedStatuses(l))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (l *BillableList) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(bytes.TrimLeft(data, "[ \t\r\n"), []byte(`"`)) {
		*l = make(BillableList, 1)
		return json.Unmarshal(data, &(*l)[0].Statuses)
	}
	return (*strictjson.List[DatedStatuses])(l).UnmarshalJSON(data)
}

func (l BillableList) check(p place) {
	for i, entry := range l {
		at := p
		if !l.isPlain() {
			at = p.index(i).at("statuses")
		}
		for j, status := range entry.Statuses {
			if !statusText.MatchString(status) {
				at.index(j).failf("%.40q is not allowed; use 1xx, 2xx, 3xx, 4xx or a status below 500", status)
			}
		}
		if i > 0 && !l[i-1].From.Before(entry.From) {
			p.index(i).at("from").failf("each entry after the first needs a from date later than the one before")
		}
	}
}

// billsByStatus reports whether the plan has a list of its own at any date.
func (t *Terms) billsByStatus() bool {
	return slices.ContainsFunc(t.billable, func(entry DatedStatuses) bool { return len(entry.Statuses) > 0 })
}

// Bills reports whether a tenant's plan charges for a response with this status. A status of 500 or
// more is never billable, whatever the answer.
func (s *Snapshot) Bills(st *Standing, status int) bool {
	return st.Billable().Has(status) || s.firstRelease && st.billable == nil
}

// Billable returns the statuses that the plan bills at the time, which the caller must not change.
func (st *Standing) Billable() BillableStatuses {
	if st.billable == nil {
		return nil
	}
	return BillableStatuses(st.billable.Statuses)
}

// BillableStatuses is a list of entries such as 2xx and 404.
type BillableStatuses []string

// Has reports whether the list takes the status. An empty list takes all but the
// upstream's own refusals. Every list takes 0, a response that was never seen.
func (list BillableStatuses) Has(status int) bool {
	if len(list) == 0 || status == 0 {
		return status != http.StatusUnauthorized && status != http.StatusForbidden && status != http.StatusTooManyRequests
	}
	return slices.ContainsFunc(list, func(b string) bool {
		return int(b[0]-'0') == status/100 && (b[1] > '9' || int(b[1]-'0')*10+int(b[2]-'0') == status%100)
	})
}
