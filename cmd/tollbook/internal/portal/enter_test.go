package portal_test

import (
	"fmt"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

// enterDoesNothing types in a field and presses Enter, which must not submit the field's form.
func (b tab) enterDoesNothing(field, value string) {
	b.Helper()
	run(b, chromedp.Evaluate[string](fmt.Sprintf(`{
		window.sentTo = "";
		navigation.onnavigate = e => { e.preventDefault(); window.sentTo = e.destination.url };
		const field = document.querySelector("input[name=%s]"); field.focus(); field.value = %q }`, field, value)))
	run(b, chromedp.KeyEvent(kb.Enter))
	if address := run(b, chromedp.Evaluate[string](`navigation.onnavigate = null; window.sentTo`)); address != "" {
		b.Errorf("Enter in the field %s sent its form to %s", field, address)
	}
}
