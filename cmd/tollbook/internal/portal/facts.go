package portal

// How a form notices that things have changed since it was shown, and how a change is previewed and then confirmed.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"strings"
)

// fact is something that a visitor relies on when they send a form, in the words in which they read it.
type fact struct{ Label, Value string }

// facts have different labels.
type facts []fact

// Encoded is the facts as the value of a hidden field.
func (f facts) Encoded() string {
	encoded, _ := json.Marshal(f) // strings cannot fail
	return string(encoded)
}

// changesSince says in sentences how the facts differ from some that were encoded earlier.
func (f facts) changesSince(encoded string) (changes []string) {
	var before, now facts
	_ = json.Unmarshal([]byte(encoded), &before) // if they cannot be read, every fact is new
	_ = json.Unmarshal([]byte(f.Encoded()), &now)
	valueIn := func(list facts, label string) string {
		if i := slices.IndexFunc(list, func(f fact) bool { return f.Label == label }); i >= 0 {
			return list[i].Value
		}
		return ""
	}
	for _, each := range slices.Concat(now, before) {
		was, is := valueIn(before, each.Label), valueIn(now, each.Label)
		if change := fmt.Sprintf("%s: was %s, is now %s.", each.Label, cmp.Or(was, "none"), cmp.Or(is, "none")); was != is && !slices.Contains(changes, change) {
			changes = append(changes, change)
		}
	}
	return changes
}

// unchanged refuses the form unless the facts that its template "seen" was given are still these.
func (p *page) unchanged(now facts) error {
	if changes := now.changesSince(p.form(seenField)); len(changes) > 0 {
		return pageError{http.StatusConflict, "Nothing was done, since this changed after you opened the page. " + strings.Join(changes, " ") + " Check the form, and send it again if it still applies."}
	}
	return nil
}

// preview is what a form would do. As an error, it means that the visitor has yet to confirm that.
type preview struct {
	// Title asks the question, and Button answers it: "Credit 5.00 USD to Contoso?" and "Give the credit".
	Title, Button string
	// Danger marks a change that cannot be undone.
	Danger bool
	// Facts is what the visitor agrees to. If one differs when they confirm, they are asked again.
	Facts facts
	// Warnings and Detail are shown but not compared, so figures that move with traffic go here. See [part].
	Warnings []string
	Detail   template.HTML
}

func (*preview) Error() string { return "the change has not been confirmed" }

// confirmed returns nil once the visitor has confirmed exactly these facts. Until then it returns an error
// that shows them, which the handler must return. Confirming sends the same form to the same handler again.
func (p *page) confirmed(v preview) error {
	if agreed := p.form(previewedField); agreed != "" && len(v.Facts.changesSince(agreed)) == 0 {
		return nil
	}
	return &v
}

func (v *preview) show(p *page) error {
	data := struct {
		*page
		Preview *preview
		Changes []string
	}{page: p, Preview: v}
	p.Title = v.Title
	if agreed := p.form(previewedField); agreed != "" {
		data.Changes = v.Facts.changesSince(agreed)
		return renderStatus(p, http.StatusConflict, "preview", data)
	}
	return renderStatus(p, http.StatusOK, "preview", data)
}

// part renders a template that is defined in one of the files of templates/, for a preview's Detail.
func part[T any](file, name string, data T) (template.HTML, error) {
	var html strings.Builder
	err := templates()[file].ExecuteTemplate(&html, name, data)
	return template.HTML(html.String()), err //nolint:gosec // a template has escaped it
}
