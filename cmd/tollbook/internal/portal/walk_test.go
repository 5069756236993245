package portal_test

// This follows the portal's own links, so it covers a new page or form without being told of it.

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sourcegraph/conc/iter"
	"golang.org/x/net/html"
)

// visitsPerPage bounds how many of a page's addresses are followed. They all differ in which parameters they have.
const visitsPerPage = 2

// walk is what the roles have met so far.
type walk struct {
	*site
	pages map[string]bool // by path
	forms []walkedForm    // one for each action that a tenant has, and each that staff have
}

type walkedForm struct {
	visitor
	action, on string
	kind       string // the same for forms that share a handler, and are both for tenants or both for staff
	values     url.Values
	typed      []string // the fields that take any text
}

// walkEveryPage comes last, since it sends every form.
func (s *site) walkEveryPage(t *testing.T) {
	w := &walk{site: s, pages: map[string]bool{}}
	for _, role := range []struct{ name, token string }{
		{"tenant", s.token(t, `{"role":"tenant","tenant":"contoso"}`)}, {"owner", s.token(t, `{"role":"owner","services":["orders"]}`)},
		{"finance", s.token(t, `{"role":"finance"}`)}, {"admin", s.Token},
	} {
		w.follow(t, role.name, role.token)
	}
	if len(w.pages) < 20 || len(w.forms) < 10 {
		t.Fatalf("the walk found only %d forms, and the pages %v", len(w.forms), w.pages)
	}
	iter.Iterator[walkedForm]{MaxGoroutines: 4}.ForEach(w.forms, func(form *walkedForm) { form.wantKept(t) })
	for _, form := range w.forms {
		form.wantDoneOnce(t, form.values)
	}
}

func attribute(n *html.Node, key string) (value string, has bool) {
	for _, a := range n.Attr {
		if a.Key == key {
			return a.Val, true
		}
	}
	return "", false
}

func valueOf(n *html.Node, key string) string {
	value, _ := attribute(n, key)
	return value
}

func elements(within *html.Node, names ...string) []*html.Node {
	return slices.DeleteFunc(slices.Collect(within.Descendants()), func(n *html.Node) bool { return n.Type != html.ElementNode || !slices.Contains(names, n.Data) })
}

func parsed(body string) *html.Node { return must(html.Parse(strings.NewReader(body))) }

// follow opens what a role can reach from its first page. No link that it is shown may fail.
func (w *walk) follow(t *testing.T, role, token string) {
	v, b := withToken(t, w.Address.Admin, token), sync.OnceValue(func() tab {
		b := newTab(t)
		b.signIn(w.Address.Admin, token)
		return b
	})
	type link struct {
		to, from string
		got      chan answer
	}
	// Some pages wait for a proof, so several are fetched at once.
	turns := make(chan struct{}, 4)
	open := func(to, from string) link {
		got := make(chan answer, 1)
		go func() {
			turns <- struct{}{}
			got <- fetch(v.via, http.MethodGet, v.origin+to, "")
			<-turns
		}()
		return link{to, from, got}
	}
	queue, shapes := []link{open("/portal/", "the sign-in")}, map[string][]string{}
	for ; len(queue) > 0; queue = queue[1:] {
		at := queue[0]
		got := <-at.got
		if got.status != http.StatusOK {
			t.Errorf("%s: %s links to %s, which answers %d", role, at.from, at.to, got.status)
			continue
		}
		if !strings.Contains(got.body, `class="signed-in"`) {
			continue // a download or a document
		}
		if w.pages[got.path] = true; !checked[got.path] {
			b().open(v.origin + at.to)
			b().check("walk-" + strings.TrimPrefix(got.path, "/portal/"))
		}
		document := parsed(got.body)
		for _, a := range elements(document, "a") {
			to := must(url.Parse(valueOf(a, "href")))
			if !strings.HasPrefix(to.Path, "/portal/") {
				continue
			}
			if role == "tenant" && to.Query().Get("tenant") != "contoso" {
				t.Errorf("%s has the link %s, which does not say whose it is", at.to, to)
			}
			if shape := fmt.Sprint(slices.Sorted(maps.Keys(to.Query()))); len(shapes[to.Path]) < visitsPerPage && !slices.Contains(shapes[to.Path], shape) {
				shapes[to.Path], queue = append(shapes[to.Path], shape), append(queue, open(to.RequestURI(), at.to))
			}
		}
		for _, element := range elements(document, "form") {
			form := filledIn(v, element, at.to)
			action := must(url.Parse(form.action))
			if action.Path == "/portal/sign-out" {
				continue
			}
			if role == "tenant" && action.Query().Get("tenant") != "contoso" && form.values.Get("tenant") != "contoso" {
				t.Errorf("%s has a form for %q that does not say whose it is", at.to, form.action)
			}
			form.kind = fmt.Sprint(role == "tenant", action.Path)
			met := func(other walkedForm) bool { return other.kind == form.kind }
			if valueOf(element, "method") == "post" && !slices.ContainsFunc(w.forms, met) {
				w.forms = append(w.forms, form)
			}
		}
	}
}

// filledIn is what a browser sends for a form's first button, once its required fields are filled in.
func filledIn(v visitor, element *html.Node, on string) walkedForm {
	form, pressed := walkedForm{visitor: v, action: valueOf(element, "action"), on: on, values: url.Values{}}, false
	for _, n := range elements(element, "input", "select", "textarea", "button") {
		name, value, kind := valueOf(n, "name"), valueOf(n, "value"), valueOf(n, "type")
		_, required := attribute(n, "required")
		_, checked := attribute(n, "checked")
		_, hidden := attribute(n, "hidden")
		switch {
		case n.Data == "button":
			if hidden || pressed {
				continue
			}
			pressed = true
		case kind == "checkbox" || kind == "radio":
			if value = cmp.Or(value, "on"); !checked && !required {
				continue
			}
		case n.Data == "select":
			for _, option := range elements(n, "option") {
				if _, selected := attribute(option, "selected"); selected || value == "" && required {
					value = valueOf(option, "value")
				}
			}
		case kind == "" || kind == "text":
			if form.typed = append(form.typed, name); required && value == "" {
				value = "1"
			}
		}
		if name != "" {
			form.values.Add(name, value)
		}
	}
	return form
}

func (f walkedForm) send(values url.Values) answer {
	return fetch(f.via, http.MethodPost, f.origin+f.action, values.Encode(), "Content-Type: application/x-www-form-urlencoded")
}

// wantKept sends the form as if from an earlier session, which refuses any form. It must come back with its text and the reason.
func (f walkedForm) wantKept(t *testing.T) {
	values := maps.Clone(f.values)
	values.Set("csrf", "earlier")
	for _, name := range f.typed {
		values.Set(name, hostile)
	}
	got := f.send(values)
	for _, element := range elements(parsed(got.body), "form") {
		if !slices.ContainsFunc(elements(element, "p"), func(p *html.Node) bool { return valueOf(p, "role") == "alert" }) {
			continue
		}
		kept := map[string]bool{}
		for _, n := range elements(element, "input", "textarea") {
			if valueOf(n, "value") == hostile || n.FirstChild != nil && n.FirstChild.Data == hostile {
				kept[valueOf(n, "name")] = true
			}
		}
		if got.status == http.StatusConflict && !slices.ContainsFunc(f.typed, func(name string) bool { return !kept[name] }) {
			return
		}
	}
	t.Errorf("the form for %s on %s does not come back with %q when it is refused; the status is %d", f.action, f.on, f.typed, got.status)
}

// wantDoneOnce sends the form twice at once, and then its preview's. If both were carried out, the second would be refused or differ.
func (f walkedForm) wantDoneOnce(t *testing.T, values url.Values) {
	f.via = &http.Client{Jar: f.via.Jar, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	var first, second answer
	var sending sync.WaitGroup
	sending.Go(func() { first = f.send(values) })
	second = f.send(values)
	sending.Wait()
	previewed := strings.Contains(first.body, `name="_previewed"`)
	if first.status >= 500 || first.status != second.status || first.header.Get("Location") != second.header.Get("Location") ||
		first.status == http.StatusOK && !previewed && first.body != second.body {
		t.Errorf("a double click on the form for %s gets %d %s and %d %s", f.action, first.status, first.header.Get("Location"), second.status, second.header.Get("Location"))
	}
	t.Logf("%s: %d, previewed: %v", f.action, first.status, previewed)
	if forms := elements(parsed(first.body), "form"); previewed && !values.Has("_previewed") {
		f.wantDoneOnce(t, filledIn(f.visitor, forms[len(forms)-1], f.on).values)
	}
}
