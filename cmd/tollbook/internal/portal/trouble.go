package portal

import (
	"errors"
	"net/http"

	"github.com/tollbook/tollbook/internal/client"
)

// trouble is an error in words meant for the visitor.
type trouble struct {
	status int
	text   string
}

func (t trouble) Error() string { return t.text }

func statusOf(err error) int {
	if p, ok := errors.AsType[*client.Problem](err); ok {
		return p.Status
	}
	if t, ok := errors.AsType[trouble](err); ok {
		return t.status
	}
	if err != nil {
		return http.StatusInternalServerError
	}
	return http.StatusOK
}

func (v *visit) fail(err error) {
	status := statusOf(err)
	data := struct {
		*visit
		Detail, Advice string
	}{v, sentence(err.Error()), ""}
	switch status {
	case http.StatusNotFound:
		v.Title, data.Advice = "Not found", "Check the address, or start again from the menu."
	case http.StatusForbidden:
		v.Title, data.Advice = "Not allowed", "Choose a page from the menu, or sign in with another token."
		if errors.Is(err, errForged) {
			data.Advice = "Go back, reload the page and try again."
		}
	case http.StatusBadRequest, http.StatusUnprocessableEntity:
		v.Title, data.Advice = "That cannot be done as asked", "Go back, change it and try again."
	case http.StatusConflict, http.StatusPreconditionFailed:
		v.Title, data.Advice = "Nothing was changed", "Go back and reload the page to see how things stand now."
	case http.StatusTooManyRequests:
		v.Title, data.Advice = "Too many pages at once", "Wait a few seconds, then reload. This does not count against your API limits."
	default:
		if _, fromAPI := errors.AsType[*client.Problem](err); !fromAPI && v.r.Context().Err() == nil { // the API logs its own failures
			v.site.Logger.Error("a portal page failed", "page", v.r.URL.Path, "error", err)
		}
		v.Title, data.Advice = "This page could not be made", "Reload in a moment. If it goes on, the server's log has the cause."
		if !v.Staff() {
			data.Detail, data.Advice = "The records did not answer in time.", "Reload in a moment, or choose a shorter range of dates."
		}
	}
	if err := renderStatus(v, status, "trouble", data); err != nil {
		http.Error(v.w, v.Title, status)
	}
}
