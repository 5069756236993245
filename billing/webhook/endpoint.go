package webhook

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

const attemptTimeout = 15 * time.Second

// Endpoint is where events go, and the keys that sign them. It is only ever in
// memory, and no error or result quotes its URL, which may hold a token too.
type Endpoint struct {
	url     string
	signers []*standard.Webhook
	client  *http.Client
}

// NewEndpoint takes secrets apart by white space. Each signs every request, so
// that one can replace another with no request refused.
func NewEndpoint(address, secrets string) (*Endpoint, error) {
	if u, err := url.Parse(address); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New("the webhook's address must be a URL such as https://example.com/hooks")
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost, transport.MaxResponseHeaderBytes = senders, 64<<10
	e := &Endpoint{url: address, client: &http.Client{
		Transport: transport, Timeout: attemptTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	const how = `make one with: echo "whsec_$(openssl rand -base64 32)"`
	for secret := range strings.FieldsSeq(secrets) {
		key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(secret, "whsec_"))
		if err != nil || len(key) < 24 || len(key) > 64 {
			return nil, errors.New("a webhook secret must be whsec_ and then 24 to 64 bytes in base64; " + how)
		}
		signer, err := standard.NewWebhookRaw(key)
		if err != nil {
			return nil, err
		}
		e.signers = append(e.signers, signer)
	}
	if len(e.signers) == 0 {
		return nil, errors.New("webhooks need a secret, in TOLLBOOK_WEBHOOK_SECRET or --webhook-secret-file; " + how)
	}
	return e, nil
}

// answer is how one attempt ended. Its status is 0 if there was no response.
type answer struct {
	status     int
	result     string
	retryAfter time.Duration
}

func (e *Endpoint) post(ctx context.Context, d Delivery, now time.Time) answer {
	response, err := e.do(ctx, d, now)
	if err != nil {
		if quoting, ok := errors.AsType[*url.Error](err); ok {
			err = quoting.Err
		}
		// The error may repeat what the endpoint sent, and PostgreSQL takes only text.
		return answer{result: fmt.Sprintf("%.200s", strings.ReplaceAll(strings.ToValidUTF8(err.Error(), "?"), "\x00", "?"))}
	}
	defer func() { _ = response.Body.Close() }()
	_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // so that the connection can be used again
	a := answer{status: response.StatusCode, result: strings.TrimSpace(fmt.Sprint(response.StatusCode, " ", http.StatusText(response.StatusCode)))}
	wait := response.Header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(wait, 10, 32); err == nil {
		a.retryAfter = time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(wait); err == nil {
		a.retryAfter = date.Sub(now)
	}
	return a
}

func (e *Endpoint) do(ctx context.Context, d Delivery, now time.Time) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, e.url, bytes.NewReader(d.Body))
	if err != nil {
		return nil, err
	}
	signatures := make([]string, len(e.signers))
	for i, signer := range e.signers {
		if signatures[i], err = signer.Sign(d.ID, now, d.Body); err != nil {
			return nil, err
		}
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "tollbook")
	request.Header.Set(standard.HeaderWebhookID, d.ID)
	request.Header.Set(standard.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	request.Header.Set(standard.HeaderWebhookSignature, strings.Join(signatures, " "))
	return e.client.Do(request)
}
