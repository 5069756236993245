package portal_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/tollbook/tollbook/internal/testengines"
)

var screenshots = flag.String("screenshots", "", "a directory for a wide and a narrow picture of each page that is checked")

func startChromium(t *testing.T) context.Context {
	testengines.Need(t, "chromium")
	ctx, stop := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath("chromium"), chromedp.NoSandbox, chromedp.DisableGPU, chromedp.StartTimeout(2*time.Minute), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"))...)
	t.Cleanup(stop)
	ctx, stop = chromedp.NewContext(ctx)
	t.Cleanup(stop)
	if err := chromedp.Do(ctx); err != nil {
		t.Fatal(err)
	}
	return ctx
}

// tab is a browser's tab. Each sign-in replaces the one before.
type tab struct {
	*testing.T
	ctx context.Context
}

// newTab fails the test if the browser blocks anything that a page asks for.
func newTab(chromium context.Context, t *testing.T) tab {
	ctx, stop := context.WithTimeout(chromium, 2*time.Minute)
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
	return tab{t, ctx}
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
		const found = [...document.querySelectorAll("a, button")].find(e => e.tabIndex >= 0 && e.innerText.trim() === %q);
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
	document.querySelector("script, main img, main b") && "a name has become markup",
	!document.querySelector("h1") && "it has no heading",
	document.styleSheets.length === 0 && "it has no style",
	[...document.querySelectorAll("input:not([type=hidden]), select")].some(e => !e.labels.length) && "a field has no label",
	performance.getEntriesByType("resource").some(r => !r.name.startsWith(location.origin)) && "it loads from elsewhere",
].filter(Boolean)`

// check holds the page to its phrases, and to what every page must be on a phone and on a desk.
func (b tab) check(name string, phrases ...string) {
	b.Helper()
	for _, width := range []int64{360, 1200} {
		run(b, chromedp.EmulateViewport(width, 640))
		for _, fault := range run(b, chromedp.Evaluate[[]string](faults)) {
			b.Errorf("%s, %d pixels wide: %s", name, width, fault)
		}
		if *screenshots != "" {
			must(0, os.WriteFile(filepath.Join(*screenshots, fmt.Sprintf("%s-%d.png", name, width)), run(b, chromedp.FullScreenshot(100)), 0o600))
		}
	}
	b.want(phrases...)
}
