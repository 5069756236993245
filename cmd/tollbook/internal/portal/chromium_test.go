package portal_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/internal/testengines/chromium"
)

var screenshots = flag.String("screenshots", "", "a directory for a wide and a narrow picture of each page that is checked")

// browser is the one Chromium of all the tests. It starts when a test first needs it, and TestMain stops it.
// It has one tab, so of the tests that use it only TestPortal may be parallel.
var (
	stopChromium = func() {}
	browser      = sync.OnceValues(func() (ctx context.Context, err error) {
		ctx, stopChromium, err = chromium.Launch()
		return ctx, err
	})
)

// tab is a browser's tab. Each sign-in replaces the one before.
type tab struct {
	*testing.T
	ctx context.Context
}

// newTab fails the test if the browser blocks anything that a page asks for.
func newTab(t *testing.T) tab {
	testengines.Need(t, "chromium")
	ctx, stop := context.WithTimeout(must(browser()), 10*time.Minute)
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range messages {
			if err == nil && strings.Contains(message.Text, "Content Security Policy") {
				t.Error(message.Text)
			}
		}
	}()
	t.Cleanup(func() {
		stop()
		<-done
	})
	b := tab{t, ctx}
	run(b, chromedp.EmulateViewport(1200, 640))
	return b
}

func run[T any](b tab, action chromedp.Action[T]) T {
	b.Helper()
	result, err := chromedp.Run(b.ctx, action)
	if err != nil {
		b.Fatal(err)
	}
	return result
}

// load does something that leads to a page, and waits for that.
func (b tab) load(steps ...chromedp.Action[chromedp.Void]) {
	b.Helper()
	if _, err := chromedp.RunResponse(b.ctx, steps...); err != nil {
		b.Fatal(err)
	}
}

func (b tab) open(url string) {
	b.Helper()
	run(b, chromedp.Navigate(url))
}

// press activates the first link or button with this text, by the keyboard.
func (b tab) press(text string) {
	b.Helper()
	if !run(b, chromedp.Evaluate[bool](fmt.Sprintf(`{
		const found = [...document.querySelectorAll("a, button")].find(e => e.tabIndex >= 0 && e.checkVisibility() && e.innerText.trim() === %q);
		found?.focus(); document.activeElement === found }`, text))) {
		b.Fatalf("the keyboard reaches no %q in:\n%s", text, b.text())
	}
	b.load(chromedp.KeyEvent(kb.Enter))
}

// enter types in a field, and submits its form.
func (b tab) enter(field, value string) {
	b.Helper()
	run(b, chromedp.Evaluate[string](fmt.Sprintf(`{ const field = document.querySelector("input[name=%s]"); field.focus(); field.value = %q }`, field, value)))
	b.load(chromedp.KeyEvent(kb.Enter))
}

// fill sets fields of the form that has this button, opening whatever hides it. pairs is their names and values, in turn.
// A box is ticked by its value, which is "on" unless it has another.
func (b tab) fill(button string, pairs ...string) {
	b.Helper()
	if problem := run(b, chromedp.Evaluate[string](fmt.Sprintf(`((button, pairs) => {
		const form = [...document.querySelectorAll("form button")].find(e => e.textContent.trim() === button)?.form;
		if (!form) return "no form has this button";
		for (let e = form; e = e.parentElement.closest("details");) e.open = true;
		for (let i = 0; i < pairs?.length; i += 2) {
			const fields = [...form.elements].filter(e => e.name === pairs[i] && e.type !== "hidden");
			if (!fields.length) return "it has no field " + pairs[i];
			if (["checkbox", "radio"].includes(fields[0].type)) fields.forEach(e => e.checked = e.value === pairs[i+1]);
			else if (fields[0].value = pairs[i+1], fields[0].value !== pairs[i+1]) return pairs[i] + " does not take " + pairs[i+1];
		}
		return "" })(%s, %s)`, must(json.Marshal(button)), must(json.Marshal(pairs))))); problem != "" {
		b.Fatalf("%q: %s, in:\n%s", button, problem, b.text())
	}
}

// submit fills in a form, and presses its button.
func (b tab) submit(button string, pairs ...string) {
	b.Helper()
	b.fill(button, pairs...)
	b.press(button)
}

// submitTwice is a double click: the form is sent twice at once, and the browser shows the second answer.
func (b tab) submitTwice(button string, pairs ...string) {
	b.Helper()
	b.fill(button, pairs...)
	form := decoded[[2]string](run(b, chromedp.Evaluate[string](fmt.Sprintf(`{
		const button = [...document.querySelectorAll("form button")].find(e => e.textContent.trim() === %q);
		JSON.stringify([new URL(button.getAttribute("formaction") ?? button.form.getAttribute("action"), location), String(new URLSearchParams(new FormData(button.form, button)))]) }`, button))))
	cookies, sent := b.cookies(), make(chan struct{})
	go func() {
		defer close(sent)
		fetch(http.DefaultClient, http.MethodPost, form[0], form[1], cookies, "Content-Type: application/x-www-form-urlencoded")
	}()
	defer func() { <-sent }()
	b.press(button)
}

// cookies is the header that the browser sends to the page that it shows.
func (b tab) cookies() string {
	b.Helper()
	var pairs []string
	for _, cookie := range run(b, func(ctx context.Context, target *chromedp.Target) ([]*network.Cookie, error) {
		got, err := cdp.Call(ctx, target, network.GetCookies, network.GetCookiesParams{})
		return got.Cookies, err
	}) {
		pairs = append(pairs, cookie.Name+"="+cookie.Value)
	}
	return "Cookie: " + strings.Join(pairs, "; ")
}

// download fetches what the link with this text leads to.
func (b tab) download(text string) answer {
	b.Helper()
	address := run(b, chromedp.Evaluate[string](fmt.Sprintf(`[...document.links].find(e => e.textContent.trim() === %q)?.href ?? ""`, text)))
	if address == "" {
		b.Fatalf("there is no link %q in:\n%s", text, b.text())
	}
	return fetch(http.DefaultClient, http.MethodGet, address, "", b.cookies())
}

// value is what the first visible field of this name holds.
func (b tab) value(field string) string {
	b.Helper()
	return run(b, chromedp.Evaluate[string](fmt.Sprintf(`[...document.getElementsByName(%q)].find(e => e.checkVisibility())?.value ?? "no such field"`, field)))
}

func (b tab) wantNo(phrases ...string) {
	b.Helper()
	text := b.text()
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			b.Fatalf("%s says %q:\n%s", run(b, chromedp.Location()), phrase, text)
		}
	}
}

func (b tab) signIn(origin, token string) {
	b.Helper()
	b.open(origin + "/portal/sign-in")
	b.enter("token", token)
}

// text is what a reader sees, with single spaces and no marks of direction.
func (b tab) text() string {
	b.Helper()
	text := run(b, chromedp.Evaluate[string](`document.body.innerText`))
	return strings.NewReplacer("\u2068", "", "\u2069", "").Replace(strings.Join(strings.Fields(text), " "))
}

func (b tab) want(phrases ...string) {
	b.Helper()
	text := b.text()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			b.Fatalf("%s does not say %q:\n%s", run(b, chromedp.Location()), phrase, text)
		}
	}
}

// faults lists what no page may have, at any width.
const faults = `[
	document.documentElement.scrollWidth > document.documentElement.clientWidth && "it scrolls sideways",
	document.querySelector("body script, main img, main b") && "a name has become markup",
	!document.querySelector("h1") && "it has no heading",
	document.styleSheets.length === 0 && "it has no style",
	[...document.querySelectorAll("input:not([type=hidden]), select, textarea")].some(e => !e.labels.length) && "a field has no label",
	[...document.querySelectorAll("a, button, summary")].some(e => !e.textContent.trim() && !e.ariaLabel && !e.hidden) && "a link or a button has no name",
	document.querySelector("main a:not([href]), [tabindex]:not([tabindex='-1'], [tabindex='0']), :is(button, input, select)[tabindex='-1']") && "the keyboard cannot reach everything in order",
	[...document.querySelectorAll("main form[method=post]")].some(f => !f.querySelector("[name=_id], [name=next]")) && "a form lacks the shared fields",
	[...document.forms].some(f => !f.querySelector("button:not([hidden])")) && "a form has no button",
	new Set([...document.querySelectorAll("[id]")].map(e => e.getAttribute("id"))).size < document.querySelectorAll("[id]").length && "two elements share an id",
	performance.getEntriesByType("resource").some(r => !r.name.startsWith(location.origin)) && "it loads from elsewhere",
].filter(Boolean)`

// withAllOpen evaluates faults with every fold of the page open, and then closes those that were closed.
const withAllOpen = `{
	const closed = document.querySelectorAll("details:not([open])");
	closed.forEach(e => e.open = true);
	const found = ` + faults + `;
	closed.forEach(e => e.open = false);
	found }`

// checked has the path of each page that has been checked, so that the walk need not show it again.
var checked = map[string]bool{}

// check holds the page to its phrases, and to what every page must be on a phone and on a desk.
func (b tab) check(name string, phrases ...string) {
	b.Helper()
	checked[must(url.Parse(run(b, chromedp.Location()))).Path] = true
	for _, width := range []int64{360, 1200} {
		run(b, chromedp.EmulateViewport(width, 640))
		for _, fault := range run(b, chromedp.Evaluate[[]string](withAllOpen)) {
			b.Errorf("%s, %d pixels wide: %s", name, width, fault)
		}
		b.picture(fmt.Sprint(name, "-", width))
	}
	b.want(phrases...)
}

func (b tab) picture(name string) {
	if *screenshots != "" {
		must(0, os.WriteFile(filepath.Join(*screenshots, name+".png"), run(b, chromedp.FullScreenshot(100)), 0o600))
	}
}
