package portal

// What every form that changes something goes through: it is done once, and if it is refused, its page is shown again.

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"time"
)

// The portal's own fields, which the template "form" and a preview add. All but csrf start with an underscore.
const (
	csrfField      = "csrf"
	idField        = "_id"        // differs each time that the form is shown
	pageField      = "_page"      // the URL of the page that has the form
	ownerField     = "_as"        // who was signed in when it was shown
	seenField      = "_seen"      // the facts that it was made from
	previewedField = "_previewed" // the facts that its preview showed
	editField      = "_edit"      // set by the button that leads back from a preview
)

const (
	maxFormBytes = 256 << 10
	// formTimeout bounds a form's work, which goes on if the browser stops waiting. Closing a large period takes minutes.
	formTimeout = 30 * time.Minute
	// replayFor is how long a repeat gets the page that the first sending got, which may show a new key.
	replayFor = 5 * time.Minute
)

// form returns a field of the posted form.
func (p *page) form(name string) string { return p.r.PostFormValue(name) }

// field is [page.form] without the spaces around it.
func (p *page) field(name string) string { return strings.TrimSpace(p.form(name)) }

func isOwnField(name string) bool { return name == csrfField || strings.HasPrefix(name, "_") }

// typed is the posted form without the portal's own fields.
func (p *page) typed() url.Values {
	values := maps.Clone(p.r.PostForm)
	maps.DeleteFunc(values, func(name string, _ []string) bool { return isOwnField(name) })
	return values
}

// formID is an id for a change that the API makes once for each id. It is the same in a form's preview,
// in its confirmation and in any repeat, and differs once the form is shown anew or filled in otherwise.
func (p *page) formID() string {
	return fmt.Sprintf("portal-%.8x", sha256.Sum256([]byte(p.form(idField)+"\n"+p.r.URL.RequestURI()+"\n"+p.typed().Encode())))
}

// NewFormID is the value of a form's idField.
func (*page) NewFormID() string { return rand.Text() }

// Here is the URL that shows this page again. A page that answers a form stands for the page that had the form.
func (p *page) Here() string {
	if p.r.Method == http.MethodPost {
		return p.formPage()
	}
	return p.With("after", p.Param("after"))
}

// formPage is the URL of the page that the posted form came from, or "".
func (p *page) formPage() string {
	if from := p.form(pageField); portalPage.MatchString(from) {
		return from
	}
	return ""
}

// submitted serves a form's handler. The handler redirects or renders when it has made its change, and otherwise returns an error.
func submitted(answer handler) handler {
	return func(p *page) error {
		if p.form(editField) != "" {
			return p.showFormAgain(nil)
		}
		err := p.once(answer)
		if asked, ok := errors.AsType[*preview](err); ok {
			return asked.show(p)
		} else if err != nil {
			return p.showFormAgain(err)
		}
		return nil
	}
}

// firstAnswer is what a form got when it was first sent.
type firstAnswer struct {
	At     time.Time
	Status int
	Header http.Header
	Body   []byte
}

// once runs a form's handler unless this session has sent the same form before, and sends the first answer.
func (p *page) once(answer handler) error {
	if p.form(idField) == "" { // a program made the request, so there is no form to tell it by
		return answer(p)
	}
	waiting, stop := context.WithTimeout(p.ctx, time.Minute)
	defer stop()
	stored, err := p.site.SignIn.Once(waiting, sessionSecret(p), p.formID(), p.now, func() ([]byte, error) {
		// A double click makes the browser drop its first request, which must not stop half way.
		working, stop := context.WithTimeout(context.WithoutCancel(p.ctx), formTimeout)
		recorder, w, ctx := httptest.NewRecorder(), p.w, p.ctx
		p.w, p.ctx = recorder, working
		defer func() {
			stop()
			p.w, p.ctx = w, ctx
		}()
		if err := answer(p); err != nil {
			return nil, err
		}
		return json.Marshal(firstAnswer{p.site.Now(), recorder.Code, recorder.Header(), recorder.Body.Bytes()})
	})
	if err != nil && errors.Is(err, waiting.Err()) {
		return pageError{http.StatusConflict, "This form was sent before, and has had no answer yet. Look at how things stand before you fill it in again."}
	} else if err != nil {
		return err
	}
	var first firstAnswer
	if err := json.Unmarshal(stored, &first); err != nil {
		return err
	}
	if first.Status != http.StatusSeeOther && p.now.Sub(first.At) > replayFor {
		return pageError{http.StatusConflict, "This form was sent before and has been carried out, so nothing was done again."}
	}
	maps.Copy(p.w.Header(), first.Header)
	return p.send(first.Status, htmlType, first.Body)
}

// fieldError is a refusal that one field of a form caused.
type fieldError struct {
	name string
	pageError
}

func (e fieldError) Unwrap() error { return e.pageError }

// badField refuses a form because of one field, which is marked and gets the focus.
func badField(name, why string) error { return fieldError{name, pageError{http.StatusBadRequest, why}} }
