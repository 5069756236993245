// Package chromium starts a browser for tests. It is apart from testengines so that only they link chromedp.
package chromium

import (
	"context"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/tollbook/tollbook/internal/testengines"
)

// Start returns the context of a headless Chromium that reaches only this machine, and runs until the test ends.
func Start(t *testing.T) context.Context {
	testengines.Need(t, "chromium")
	ctx, stop, err := Launch()
	t.Cleanup(stop)
	if err != nil {
		t.Fatal(err)
	}
	return ctx
}

// Launch is [Start] for a browser that several tests share. Call the function that stops it even after an error.
func Launch() (context.Context, func(), error) {
	ctx, stop := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath("chromium"), chromedp.NoSandbox, chromedp.DisableGPU, chromedp.StartTimeout(2*time.Minute), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"))...)
	ctx, closeBrowser := chromedp.NewContext(ctx)
	return ctx, func() {
		closeBrowser()
		stop()
	}, chromedp.Do(ctx)
}
