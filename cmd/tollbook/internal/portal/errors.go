package portal

import (
	"errors"
	"net/http"

	"github.com/tollbook/tollbook/internal/client"
)

// pageError is an error whose text is written for the visitor.
type pageError struct {
	status int
	text   string
}

func (e pageError) Error() string { return e.text }

func statusOf(err error) int {
	if problem, ok := errors.AsType[*client.Problem](err); ok {
		return problem.Status
	}
	if own, ok := errors.AsType[pageError](err); ok {
		return own.status
	}
	if err != nil {
		return http.StatusInternalServerError
	}
	return http.StatusOK
}

// renderError shows what went wrong, and what the visitor can do about it.
func renderError(p *page, err error) {
	status := statusOf(err)
	data := struct {
		*page
		Detail, Advice string
	}{p, sentence(err.Error()), ""}
	switch status {
	case http.StatusNotFound:
		p.Title, data.Advice = "Not found", "Check the address, or start again from the menu."
	case http.StatusForbidden:
		p.Title, data.Advice = "Not allowed", "Choose a page from the menu, or sign in with another token."
		if errors.Is(err, errForged) {
			data.Advice = "Go back, reload the page and try again."
		}
	case http.StatusBadRequest, http.StatusUnprocessableEntity:
		p.Title, data.Advice = "That cannot be done as asked", "Go back, change it and try again."
	case http.StatusConflict, http.StatusPreconditionFailed:
		p.Title, data.Advice = "Nothing was changed", "Go back and reload the page to see how things stand now."
	case http.StatusTooManyRequests:
		p.Title, data.Advice = "Too many pages at once", "Wait a few seconds, then reload. This does not count against your API limits."
	default:
		if _, fromAPI := errors.AsType[*client.Problem](err); !fromAPI && p.r.Context().Err() == nil { // the API logs its own failures
			p.site.Logger.Error("a portal page failed", "page", p.r.URL.Path, "error", err)
		}
		p.Title, data.Advice = "This page could not be made", "Reload in a moment. If it goes on, the server's log has the cause."
		if !p.Staff() {
			data.Detail, data.Advice = "The records did not answer in time.", "Reload in a moment, or choose a shorter range of dates."
		}
	}
	if err := renderStatus(p, status, "error", data); err != nil {
		http.Error(p.w, p.Title, status)
	}
}
