package portal

// A refused form is shown again on its own page, with what was typed and why it was refused.
// The page is made as usual and then filled in, so no handler or template has to know about that.

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/html"

	"github.com/tollbook/tollbook/internal/client"
)

// stateFields are the hidden fields that say how things stood. Every other one says which of a page's forms this is.
var stateFields = []string{"version", "preview"}

// showFormAgain shows the posted form's page, filled in. why is nil if the visitor asked to go back to the form.
func (p *page) showFormAgain(why error) error {
	document := p.fetchPage(p.formPage())
	form := find(document, func(n *html.Node) bool { return n.Data == "form" && p.cameFrom(n) })
	if form == nil && why == nil {
		why = pageError{http.StatusConflict, "That form is no longer offered, so nothing was done."}
	}
	if form == nil {
		return why // the error page lists what was typed
	}
	return p.sendRefilled(document, form, p.r.PostForm, why)
}

// showFilterAgain does the same for a form that only asks for a page, such as a filter. It reports whether the request came from one.
func (p *page) showFilterAgain(why error) bool {
	if status := statusOf(why); p.r.Method != http.MethodGet || status != http.StatusBadRequest && status != http.StatusUnprocessableEntity {
		return false
	}
	from := p.previousPage()
	document := p.fetchPage(from)
	notSent := func(n *html.Node) bool {
		return isField(n) && attribute(n, "type") != "checkbox" && !p.query.Has(attribute(n, "name"))
	}
	form := find(document, func(n *html.Node) bool {
		to, _, _ := strings.Cut(cmp.Or(attribute(n, "action"), from), "?")
		return n.Data == "form" && attribute(n, "method") != "post" && to == p.path && find(n, isField) != nil && find(n, notSent) == nil
	})
	return form != nil && p.sendRefilled(document, form, p.query, why) == nil
}

// fetchPage returns another page as this visitor would get it, or nil if that fails.
func (p *page) fetchPage(address string) *html.Node {
	to, err := url.ParseRequestURI(address)
	if err != nil {
		return nil
	}
	p.release() // the other page takes its own place in the throttle
	p.release = func() {}
	request, recorder := p.r.Clone(p.r.Context()), httptest.NewRecorder()
	request.Method, request.URL, request.Body, request.Form, request.PostForm = http.MethodGet, to, http.NoBody, nil, nil
	request.Header.Del("Referer")
	if p.site.pages.ServeHTTP(recorder, request); recorder.Code != http.StatusOK || recorder.Header().Get("Content-Type") != htmlType {
		return nil
	}
	document, _ := html.Parse(recorder.Body) // nil on an error
	return document
}

// cameFrom reports whether a form is the one that was posted: it is sent to the same URL, about the same thing.
func (p *page) cameFrom(form *html.Node) bool {
	sentHere := func(address string) bool {
		to, err := url.Parse(address)
		return err == nil && to.Path == p.r.URL.Path && to.Query().Encode() == p.r.URL.Query().Encode()
	}
	aboutAnother := func(n *html.Node) bool {
		name := attribute(n, "name")
		return attribute(n, "type") == "hidden" && !isOwnField(name) && !slices.Contains(stateFields, name) && !slices.Contains(p.r.PostForm[name], attribute(n, "value"))
	}
	return attribute(form, "method") == "post" && find(form, aboutAnother) == nil &&
		(sentHere(attribute(form, "action")) || find(form, func(n *html.Node) bool { return sentHere(attribute(n, "formaction")) }) != nil)
}

func (p *page) sendRefilled(document, form *html.Node, values url.Values, why error) error {
	refill(form, maps.Clone(values))
	for n := range document.Descendants() {
		setFlag(n, "autofocus", false)
	}
	for n := range form.Ancestors() {
		if n.Data == "details" {
			setFlag(n, "open", true)
		}
	}
	focus := find(form, isField)
	if why != nil {
		alert := &html.Node{Type: html.ElementNode, Data: "p", Attr: []html.Attribute{
			{Key: "id", Val: "refused"}, {Key: "class", Val: "notice bad"}, {Key: "role", Val: "alert"}, {Key: "tabindex", Val: "-1"},
		}}
		alert.AppendChild(&html.Node{Type: html.TextNode, Data: explain(p, why).Detail})
		form.InsertBefore(alert, form.FirstChild)
		focus = alert
		if field := find(form, func(n *html.Node) bool { return isField(n) && attribute(n, "name") == blamedField(why) }); field != nil {
			setAttribute(field, "aria-invalid", "true")
			setAttribute(field, "aria-describedby", "refused")
			focus = field
		}
	}
	if focus != nil {
		setFlag(focus, "autofocus", true)
	}
	var body bytes.Buffer
	if err := html.Render(&body, document); err != nil {
		return err
	}
	return p.send(statusOf(why), htmlType, body.Bytes())
}

// blamedField is the name of the field that an error is about, or "".
func blamedField(err error) string {
	if bad, ok := errors.AsType[fieldError](err); ok {
		return bad.name
	}
	if problem, ok := errors.AsType[*client.Problem](err); ok && len(problem.Errors) > 0 {
		location := problem.Errors[0].Location
		return location[strings.LastIndexByte(location, '.')+1:]
	}
	return ""
}

// refill puts values into a form's fields. Fields that share a name take its values in turn.
func refill(form *html.Node, values url.Values) {
	next := func(name string) (value string) {
		value, values[name] = values[name][0], values[name][1:]
		return value
	}
	for _, n := range slices.Collect(form.Descendants()) {
		name, kind := attribute(n, "name"), attribute(n, "type")
		switch {
		case !isField(n) && name != idField, kind == "password":
		case kind == "checkbox" || kind == "radio":
			setFlag(n, "checked", slices.Contains(values[name], valueOf(n, "on")))
		case len(values[name]) == 0:
		case n.Data == "input":
			setAttribute(n, "value", next(name))
		case n.Data == "textarea":
			n.FirstChild, n.LastChild = nil, nil
			n.AppendChild(&html.Node{Type: html.TextNode, Data: next(name)})
		case n.Data == "select":
			chosen := next(name)
			for option := range n.Descendants() {
				if option.Data == "option" && option.FirstChild != nil {
					setFlag(option, "selected", valueOf(option, option.FirstChild.Data) == chosen)
				}
			}
		}
	}
}

func isField(n *html.Node) bool {
	return n.Type == html.ElementNode && (n.Data == "input" && attribute(n, "type") != "hidden" || n.Data == "select" || n.Data == "textarea")
}

// find returns the first element within another that matches, or nil.
func find(within *html.Node, matches func(*html.Node) bool) *html.Node {
	if within == nil {
		return nil
	}
	for n := range within.Descendants() {
		if n.Type == html.ElementNode && matches(n) {
			return n
		}
	}
	return nil
}

func named(key string) func(html.Attribute) bool {
	return func(a html.Attribute) bool { return a.Key == key }
}

func attribute(n *html.Node, key string) string {
	if i := slices.IndexFunc(n.Attr, named(key)); i >= 0 {
		return n.Attr[i].Val
	}
	return ""
}

// valueOf is what a browser sends for a box or an option, which is otherwise if it has no value of its own.
func valueOf(n *html.Node, otherwise string) string {
	if slices.ContainsFunc(n.Attr, named("value")) {
		return attribute(n, "value")
	}
	return otherwise
}

func setAttribute(n *html.Node, key, value string) {
	n.Attr = append(slices.DeleteFunc(n.Attr, named(key)), html.Attribute{Key: key, Val: value})
}

func setFlag(n *html.Node, key string, on bool) {
	if n.Attr = slices.DeleteFunc(n.Attr, named(key)); on {
		setAttribute(n, key, "")
	}
}

// Posted is the fields of the posted form, for a page that carries them on in a form of its own.
func (p *page) Posted() url.Values {
	values := maps.Clone(p.r.PostForm)
	for _, name := range []string{previewedField, editField, tokenField, nextField} {
		delete(values, name)
	}
	return values
}

// Typed is what the visitor had put in the posted form, for a page that cannot show the form itself.
func (p *page) Typed() (typed facts) {
	values := p.Posted()
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if value := strings.Join(values[name], ", "); strings.Trim(value, ", ") != "" && !isOwnField(name) && !slices.Contains(stateFields, name) && name != "sure" {
			typed = append(typed, fact{strings.TrimSuffix(sentence(strings.ReplaceAll(name, "_", " ")), "."), value})
		}
	}
	return typed
}

// Action is the URL to which the form was posted.
func (p *page) Action() string { return p.r.URL.RequestURI() }
