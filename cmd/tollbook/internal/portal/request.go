package portal

// The page about one request or event, found by its id.

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

const (
	recentDays = 2
	// statusClientLeft is recorded for a request whose client hung up before its answer began.
	statusClientLeft = 499
)

type requestData struct {
	*page
	// Span is the time that was asked for, and Searched the part of it in which the records were found.
	Span, Searched span
	ID             string
	books.HistoryPage
}

// requestPage shows every record with an id, since ids need not be unique.
func requestPage(p *page) (err error) {
	data := requestData{page: p, ID: strings.TrimSpace(p.Param("id"))}
	if data.Span, err = spanOf(p); err != nil {
		return err
	}
	if data.ID == "" {
		return p.redirect(p.Over(data.Span, "requests"))
	}
	fields, spans := []string{"request_id", "event_id"}, []span{data.Span}
	if p.Param("kind") == string(schemas.KindEvent) {
		fields = fields[1:]
	}
	// Ids have no index, and most that are looked up are recent. So unless dates were chosen, the last days are searched first.
	if last := data.Span.Last; p.Param("from") == "" && !data.Span.Exact {
		spans = []span{p.days(last.AddDate(0, 0, 1-recentDays), last), data.Span}
	}
	for _, data.Searched = range spans {
		for _, field := range fields {
			if data.HistoryPage, err = get[books.HistoryPage](p, p.tenantPath("history"), data.Searched.addTo(params{field: data.ID, "limit": "20"})); err != nil {
				return err
			} else if len(data.Records) > 0 {
				return render(p, "request", data.Kind(), data)
			}
		}
	}
	return render(p, "request", data.Kind(), data)
}

// Kind is the page's heading.
func (d requestData) Kind() string {
	if len(d.Records) > 0 && d.Records[0].Kind == schemas.KindEvent {
		return "Event"
	}
	return "Request"
}

// Story says what happened to a request or an event, and whether its record is billable. An exclusion may have overruled that.
func (requestData) Story(r schemas.Record) string {
	billing := " Not billed."
	if r.Billable() {
		billing = " It was recorded as billable."
	}
	switch {
	case r.Copy == schemas.DifferingCopy:
		return "An earlier event has this source and id, with other data. Only that one counts."
	case r.Copy != schemas.NoCopy:
		return "An earlier event has this source and id. It counts once."
	case r.Kind == schemas.KindEvent:
		return "It was reported by the service." + billing
	case r.AwaitsOutcome:
		return "It was let through to another proxy. Its outcome is a record of its own, and decides what is billed."
	case r.Kind == schemas.KindRequest && r.Verdict != schemas.Allow:
		return sentence(refusalReason(books.Reason{Verdict: r.Verdict, Scope: r.Scope, Policy: r.Policy, Service: r.Service, Tier: r.Tier})) + billing
	case r.Status == 0:
		return "It was let through to another proxy, which did not say how it ended." + billing
	case r.Status == statusClientLeft && r.Billable():
		return "The client hung up before it had an answer. It was recorded as billable, since the service may have done the work."
	case r.Status == statusClientLeft:
		return "The client hung up before it had an answer." + billing
	case r.Status >= http.StatusInternalServerError:
		return fmt.Sprintf("It was let through, but failed on our side with the status %d.%s", r.Status, billing)
	case r.Status >= http.StatusBadRequest:
		return fmt.Sprintf("It was within the limits, but was answered with the error %d.%s", r.Status, billing)
	case !r.Billable():
		return "It was served, with a status that the plan does not bill."
	}
	return "It was served, and recorded as billable."
}
