package gateway_test

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines/leaks"
	"github.com/tollbook/tollbook/schemas"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) { leaks.Main(m, (*testing.M).Run) }

// keyed has one caller, whose key is "secret", on a plan with the given limits.
func keyed(limits string) string {
	return fmt.Sprintf(`
plans: {team: {tier: paid, limits: {%s}}}
tenants: {contoso: {plan: team, applications: {web: {credentials: {web-1: {key_sha256: %x}}}}}}
`, limits, sha256.Sum256([]byte("secret")))
}

var roomy = keyed("credential: {rate: 100, per: 1s}")

// book is a Recorder that keeps its records in memory.
type book struct {
	full, failing atomic.Bool
	unknown       atomic.Int64

	mu      sync.Mutex
	records []schemas.Record
}

func (b *book) Admit() bool   { return !b.full.Load() }
func (b *book) CountUnknown() { b.unknown.Add(1) }

func (b *book) Append(r *schemas.Record, _ time.Time) error {
	if b.failing.Load() {
		return errors.New("the disk is gone")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	kept := *r
	kept.Shadow, kept.Meters = slices.Clone(r.Shadow), maps.Clone(r.Meters)
	b.records = append(b.records, kept)
	return nil
}

func (b *book) all() []schemas.Record {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.records)
}

// rig is a gateway on a loopback server, with a clock that moves only when told.
type rig struct {
	*testing.T
	*book
	enforcer *enforcer.Enforcer
	gateway  *gateway.Gateway
	server   *httptest.Server
	elapsed  atomic.Int64
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newEnforcer(text string) *enforcer.Enforcer {
	cfg, _, err := config.Parse("test", []byte(text))
	return enforcer.New(must(rules.Compile(0, must(cfg, err))), enforcer.Options{})
}

func newRig(t *testing.T, text string) *rig { return newRigWaiting(t, text, 0) }

func newRigWaiting(t *testing.T, text string, meterWait time.Duration) *rig {
	r := &rig{T: t, book: new(book), enforcer: newEnforcer(text)}
	start := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	r.gateway = gateway.New(r.enforcer, r.book, gateway.Options{
		Now:              func() time.Time { return start.Add(time.Duration(r.elapsed.Load())) },
		Log:              slog.New(slog.DiscardHandler),
		UnknownPerSecond: 3,
		MeterWait:        meterWait,
	})
	return r
}

func (r *rig) advance(d time.Duration) { r.elapsed.Add(int64(d)) }

func (r *rig) unstarted(handler http.Handler) *httptest.Server {
	r.server = httptest.NewUnstartedServer(nil)
	r.server.Config = r.gateway.NewServer(handler)
	r.Cleanup(r.server.Close)
	return r.server
}

func (r *rig) wrap(handler http.HandlerFunc) *rig {
	r.unstarted(r.gateway.Wrap(handler)).Start()
	return r
}

func (r *rig) proxy(handler http.HandlerFunc) *rig {
	return r.proxyTo(gateway.ProxyOptions{Upstream: upstream(r.T, handler)})
}

func (r *rig) proxyTo(opts gateway.ProxyOptions) *rig {
	r.unstarted(must(r.gateway.Proxy(opts))).Start()
	return r
}

func upstream(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func hello(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }

func (r *rig) request(method, path string, body io.Reader) *http.Request {
	req := must(http.NewRequestWithContext(r.Context(), method, r.server.URL+path, body))
	req.Header.Set("Authorization", "Bearer secret")
	return req
}

type answer struct {
	*http.Response
	body string
}

func readAnswer(res *http.Response, err error) (answer, error) {
	if err != nil {
		return answer{}, err
	}
	body, err := io.ReadAll(res.Body)
	return answer{res, string(body)}, errors.Join(err, res.Body.Close())
}

func (r *rig) try(req *http.Request) (answer, error) { return readAnswer(r.server.Client().Do(req)) }

func (r *rig) get(path string) answer { return must(r.try(r.request("GET", path, nil))) }

// dial sends text as it is, with CRLF for each newline.
func (r *rig) dial(text string) net.Conn {
	conn := must(net.Dial("tcp", r.server.Listener.Addr().String()))
	r.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	must(io.WriteString(conn, strings.ReplaceAll(text, "\n", "\r\n")))
	return conn
}

func bodyFrom(conn net.Conn) io.Reader {
	return must(http.ReadResponse(bufio.NewReader(conn), nil)).Body //nolint:bodyclose // it goes with the connection
}

func (r *rig) raw(method, target string, headers ...string) answer {
	conn := r.dial(fmt.Sprintf("%s %s HTTP/1.1\n%s\n\n", method, target, strings.Join(append(headers, "Host: api.test"), "\n")))
	return must(readAnswer(http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: method})))
}

func (r *rig) want(a answer, status int, headers ...string) {
	r.Helper()
	if a.StatusCode != status {
		r.Errorf("status %d, want %d: %s", a.StatusCode, status, a.body)
	}
	for _, header := range headers {
		name, want, _ := strings.Cut(header, ": ")
		if got := strings.Join(a.Header.Values(name), " | "); got != want {
			r.Errorf("%s is %s, want %s", name, got, want)
		}
	}
}

type problem struct {
	Type, Title, Detail, Scope         string
	Status                             int
	Violated                           []string `json:"violated-policies"`
	RetryAfterMS                       int      `json:"retry_after_ms"`
	RequestID                          string   `json:"request_id"`
	Needed, Remaining, Currency, Meter string
}

func (r *rig) wantProblem(a answer, status int, headers ...string) (p problem) {
	r.Helper()
	r.want(a, status, append(headers, "Content-Type: application/problem+json")...)
	err := json.Unmarshal([]byte(a.body), &p)
	if err != nil || p.Status != status || p.Title == "" || p.Detail == "" || p.RequestID == "" || p.RequestID != a.Header.Get("X-Request-Id") {
		r.Errorf("the problem is %s (%v)", a.body, err)
	}
	return p
}

// onlyRecord lets every request end, and checks that there was one, with this status.
func (r *rig) onlyRecord(status uint64) schemas.Record {
	r.Helper()
	if err := r.gateway.Shutdown(r.Context(), r.server.Config); err != nil {
		r.Fatal(err)
	}
	records := r.all()
	if len(records) != 1 || records[0].Status != status {
		r.Fatalf("want one record with status %d, got %+v", status, records)
	}
	return records[0]
}
