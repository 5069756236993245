package portal

import (
	"errors"
	"net/http"
	"net/url"
	"regexp"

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

// explanation is what went wrong, and what the visitor can do about it.
type explanation struct {
	Heading, Detail, Advice string
	// Passing is set if the same request may work later.
	Passing bool
}

// errorKind matches the words with which the ledger classes an error. They tell a visitor nothing.
var errorKind = regexp.MustCompile(`^(voiding \S+: )?(?:bad request|conflict): `)

// explain words an error for this visitor, and logs one that is the portal's own fault.
func explain(p *page, err error) explanation {
	e := explanation{Detail: sentence(errorKind.ReplaceAllString(err.Error(), "$1"))}
	switch statusOf(err) {
	case http.StatusNotFound:
		e.Heading, e.Advice = "Not found", "Check the address, or start again from the menu."
		if errors.Is(err, errOtherAccount) {
			e.Heading, e.Advice = "Another account's page", "A browser is signed in to one account at a time. Sign in to the other one again, or use a private window for it."
		}
	case http.StatusForbidden:
		e.Heading, e.Advice = "Not allowed", "Choose a page from the menu, or sign in with another token."
		if errors.Is(err, errForged) {
			e.Advice = "Go back, reload the page and try again."
		}
	case http.StatusBadRequest, http.StatusUnprocessableEntity, http.StatusRequestEntityTooLarge:
		e.Heading, e.Advice = "That cannot be done as asked", "Go back, change it and try again."
	case http.StatusConflict, http.StatusPreconditionFailed:
		e.Heading, e.Advice = "Nothing was changed", "Go back to see how things stand now."
	case http.StatusTooManyRequests:
		e.Heading, e.Advice, e.Passing = "Too many pages at once", "Wait a few seconds, then try again. This does not count against your API limits.", true
	default:
		if errors.Is(err, errSessionUnknown) {
			e.Heading, e.Advice, e.Passing = "The portal is not available", "Try again in a moment.", true
			break
		}
		if _, fromAPI := errors.AsType[*client.Problem](err); !fromAPI && p.r.Context().Err() == nil { // the API logs its own failures
			p.site.Logger.Error("a portal page failed", "page", p.r.URL.Path, "error", err)
		}
		e.Heading, e.Advice, e.Passing = "This page could not be made", "Try again in a moment. If it goes on, the server's log has the cause.", true
		if !p.Staff() {
			e.Detail, e.Advice = "The records did not answer in time.", "Try again in a moment, or choose a shorter range of dates."
		}
		if p.r.Method == http.MethodPost {
			e.Heading, e.Advice = "The form got no answer", "Go back to see whether it was carried out."
			if !p.Staff() {
				e.Detail = "A fault on our side interrupted this. Try again in a moment."
			}
		}
	}
	return e
}

func renderError(p *page, err error) {
	if p.showFilterAgain(err) {
		return
	}
	e := explain(p, err)
	p.Title = e.Heading
	data := struct {
		*page
		explanation
		Back  string
		Retry bool
	}{p, e, p.previousPage(), e.Passing && p.r.Method == http.MethodGet}
	if renderStatus(p, statusOf(err), "error", data) != nil {
		http.Error(p.w, p.Title, statusOf(err))
	}
}

// previousPage is the URL of the portal's page that led here, or "".
func (p *page) previousPage() string {
	if from := p.formPage(); from != "" {
		return from
	}
	from, err := url.Parse(p.r.Referer())
	if err != nil || !portalPage.MatchString(from.RequestURI()) || from.RequestURI() == p.Action() {
		return ""
	}
	// The page that answered a form has the form's URL, which cannot be opened.
	if _, pattern := p.site.pages.Handler(&http.Request{Method: http.MethodGet, URL: from}); pattern == http.MethodGet+" "+root {
		return ""
	}
	return from.RequestURI()
}
