package stripe

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/loop"
)

// Account is a Stripe account, and how invoices are made in it.
type Account struct {
	// Tax has Stripe Tax add tax to each invoice.
	Tax bool
	// Automatic sends each new document unasked.
	Automatic bool

	client    *sdk.Client
	transport *retrying
	live      bool
}

// secretKey matches a secret or restricted key, also as Stripe's messages abbreviate one.
var secretKey = regexp.MustCompile(`\b[sr]k_[\w*]+`)

// NewAccount takes a secret or restricted key, and the API's base URL or "" for Stripe's own. Its errors repeat neither.
func NewAccount(key, baseURL string) (*Account, error) {
	key = strings.TrimSpace(strings.TrimPrefix(key, "\ufeff"))
	if key == "" || secretKey.FindString(key) != key {
		return nil, errors.New("the Stripe key must be a secret or restricted key alone, which starts with sk_ or rk_")
	}
	a := &Account{live: strings.HasPrefix(key[2:], "_live_"), transport: &retrying{firstWait: 250 * time.Millisecond}}
	u, err := url.Parse(cmp.Or(baseURL, sdk.APIURL))
	switch {
	case err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || u.User != nil || u.RawQuery+u.Fragment != "" ||
		strings.Trim(u.Path, "/") != "" && strings.Trim(u.Path, "/") != "v1":
		return nil, errors.New("the URL of Stripe's API must have a scheme and a host alone, as in " + sdk.APIURL)
	case a.live && u.Scheme != "https":
		return nil, errors.New("a live Stripe key is only sent to an https URL")
	}
	a.client = sdk.NewClient(key, sdk.WithBackends(sdk.NewBackendsWithConfig(&sdk.BackendConfig{
		URL: new(u.Scheme + "://" + u.Host), EnableTelemetry: new(false), MaxNetworkRetries: new(int64(0)), LeveledLogger: &sdk.LeveledLogger{Level: sdk.LevelNull},
		HTTPClient: &http.Client{
			Transport: a.transport, Timeout: 3 * time.Minute,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	})))
	return a, nil
}

// retrying repeats a request, with its idempotency key, while the failure may pass. The
// library's own retries leave out rate limits, and do not stop when their context ends.
type retrying struct{ firstWait time.Duration }

const (
	busyTries   = 9 // at a rate limit, or while an earlier try is still running
	brokenTries = 4 // with no answer, or a server's error
	longestWait = 20 * time.Second
)

func (t *retrying) RoundTrip(r *http.Request) (*http.Response, error) {
	for try := 1; ; try++ {
		response, err := http.DefaultTransport.RoundTrip(r)
		if try >= triesFor(response) {
			return response, err
		}
		wait := t.firstWait << (try - 1)
		if response != nil {
			seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
			wait = max(wait, time.Duration(seconds)*time.Second)
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
		}
		if !loop.Pause(r.Context(), min(wait+rand.N(wait/2), longestWait), nil) {
			return nil, r.Context().Err()
		}
		if r = r.Clone(r.Context()); r.GetBody != nil {
			if r.Body, err = r.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

// triesFor says how often in all to send a request that gets this response, which is nil if there was none.
func triesFor(response *http.Response) int {
	switch {
	case response == nil:
		return brokenTries
	case response.StatusCode == http.StatusTooManyRequests, response.StatusCode == http.StatusConflict:
		return busyTries
	case response.StatusCode >= http.StatusInternalServerError && response.Header.Get("Stripe-Should-Retry") != "false":
		return brokenTries
	}
	return 1
}

// obstacle is why one document cannot be sent, which says nothing about the others.
type obstacle string

func (o obstacle) Error() string { return string(o) }

func obstaclef(format string, args ...any) error { return obstacle(fmt.Sprintf(format, args...)) }

// statusOf returns the status of an answer of Stripe's that is an error, or else 0.
func statusOf(err error) int {
	if e, ok := errors.AsType[*sdk.Error](err); ok {
		return e.HTTPStatusCode
	}
	return 0
}

// isRefusal reports whether Stripe has turned down this one request, and so is known not to have carried it out.
func isRefusal(err error) bool {
	status := statusOf(err)
	return status == http.StatusBadRequest || status == http.StatusPaymentRequired || status == http.StatusNotFound
}

// describe words an error for people, with no part of a key in it.
func describe(err error) string {
	text := err.Error()
	if e, ok := errors.AsType[*sdk.Error](err); ok {
		text = fmt.Sprintf("Stripe answered %d: %s", e.HTTPStatusCode, e.Msg)
	}
	return human.Shorten(secretKey.ReplaceAllString(text, "(the key)"), 500)
}
