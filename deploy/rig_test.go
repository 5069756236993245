//go:build linux

// These tests run each proxy on the files in this folder, changing only their
// addresses and paths. They need Linux, where all of 127.0.0.0/8 is loopback.
package deploy_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/sourcegraph/conc"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/envoy"
	"github.com/tollbook/tollbook/enforcer/gateway/proxylog"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

const (
	patience = 30 * time.Second
	clientIP = "127.0.0.2" // proxies connect from 127.0.0.1, and only that is trusted
	trusting = "trusted_proxies: [127.0.0.1/32]\n"
)

// plansAndRoutes has a tenant on each plan, of the same name, whose key is "secret-" and that name.
var plansAndRoutes = `
plans:
  roomy: {limits: {credential: {rate: 1000, per: 1s}}}
  tight: {limits: {credential: {rate: 2, per: 1m}, tenant: {ceiling: 5000000000, per: month}}}
  odd:
    limits:
      tenant:
        - {name: 'say "hi", \n; r=9', rate: 1, per: 1h}
        - {name: '$host {env.HOME} %REQ(x)% <b>', rate: 1, per: 100ms}
  slotted: {limits: {tenant: {concurrency: 1}}}
  metered: {billable: 2xx, limits: {tenant: {meter: tokens, ceiling: 100, per: month}}}
  prepaid: {prepaid: true, price: {currency: USD, charges: [{name: Calls, unit: "0.40"}]}}
  wordy: {limits: {credential: ` + longLimits("c") + `, application: ` + longLimits("a") + `, tenant: ` + longLimits("t") + `}}
services:
  other: {hosts: [other.test], routes: [{api: /, exempt: true}]}
  directory:
    hosts: [api.test]
    routes:
      - {api: GET /v1/users}
      - {api: POST /v1/exports, cost: 10}
      - {api: GET /healthz, exempt: true}
      - {api: /v1/render, meters: {tokens: {header: X-Usage-Output}}}
      - {api: /v1/paint, meters: {seconds: {header: X-Seconds}}, dimensions: {quality: {header: X-Quality}}}
      - {api: /v1/chat, usage: openai}
      - {api: /}
tenants:
` + tenant("roomy") + tenant("tight") + tenant("odd") + tenant("slotted") + tenant("metered") + tenant("prepaid") + tenant("wordy")

// longLimits is the most that one scope can put in the headers.
func longLimits(prefix string) string {
	var limits []string
	for i := range 16 {
		limits = append(limits, fmt.Sprintf("{name: '%s%x%s', rate: 1, per: %dh}", prefix, i, strings.Repeat(`"`, 254), i+1))
	}
	return "[" + strings.Join(limits, ", ") + "]"
}

func tenant(name string) string {
	return fmt.Sprintf("  %s: {plan: %[1]s, applications: {web: {credentials: {web-1: {key_sha256: %x}}}}}\n", name, sha256.Sum256([]byte("secret-"+name)))
}

func bearer(tenant string) string { return "Authorization: Bearer secret-" + tenant }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func noon() time.Time { return time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC) }

// node is a gateway whose clock stands still, with a small spool that is never freed.
type node struct {
	enforcer *enforcer.Enforcer
	producer *producer.Producer
	gateway  *gateway.Gateway
	topic    *kgo.Client
	read     uint64 // the last seq that has been fetched from the topic
	// requests have been fetched, and not yet returned by records. amendments are all so far, by request id.
	requests   []schemas.Record
	amendments map[string][]schemas.Record
}

// nothingVerified is the registry of a fleet whose warehouse is down.
type nothingVerified struct{}

func (nothingVerified) Register(context.Context, schemas.Stream) error { return nil }
func (nothingVerified) Verified(context.Context, string) (schemas.Verified, error) {
	return schemas.Verified{}, nil
}

func compile(settings string) *rules.Snapshot {
	cfg, _, err := config.Parse("test", []byte(settings+plansAndRoutes))
	return must(rules.Compile(1, must(cfg, err)))
}

func newNode(t *testing.T, log *slog.Logger) *node { return newNodeWith(t, log, alone) }

func alone() enforcer.Options { return enforcer.Options{} }

func newNodeWith(t *testing.T, log *slog.Logger, counting func() enforcer.Options) *node {
	kafka := testengines.Broker(t).ClientOptions()
	n := &node{enforcer: enforcer.New(compile(trusting), counting()), amendments: map[string][]schemas.Record{}}
	n.producer = must(producer.Open(producer.Options{
		Dir: t.TempDir(), Kafka: kafka, Registry: nothingVerified{}, MaxBytes: 256 << 10, ResendAfter: time.Hour, Now: noon, Logger: log,
	}))
	n.gateway = gateway.New(n.enforcer, n.producer, gateway.Options{Now: noon, Log: log})
	n.topic = must(kgo.NewClient(append(kafka, kgo.ConsumeTopics(schemas.AccessTopic), kgo.FetchMaxWait(50*time.Millisecond))...))
	t.Cleanup(func() {
		n.topic.Close()
		check(t, n.producer.Close(t.Context()))
	})
	return n
}

// fetch reads from the broker all that the spool has gained.
func (n *node) fetch(t *testing.T) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for to := n.producer.Status().Written.Seq; n.read < to; {
		fetches := n.topic.PollFetches(ctx)
		check(t, fetches.Err())
		for _, message := range fetches.Records() {
			for _, r := range must(schemas.DecodeMessage(nil, message.Topic, message.Value)) {
				switch {
				case r.Seq <= n.read:
					continue
				case r.Kind == schemas.KindAmendment:
					n.amendments[r.RequestID] = append(n.amendments[r.RequestID], r)
				default:
					n.requests = append(n.requests, r)
				}
				n.read = r.Seq
			}
		}
	}
}

// records checks that the spool has gained the records of exactly want requests already, and returns them.
func (n *node) records(t *testing.T, want int) (records []schemas.Record) {
	t.Helper()
	n.fetch(t)
	if records, n.requests = n.requests, nil; len(records) != want {
		t.Fatalf("%d records, want %d: %+v", len(records), want, records)
	}
	return records
}

// amendment waits for the outcome of a request, and checks that it is the only one and names the request.
func (n *node) amendment(t *testing.T, request schemas.Record) schemas.Record {
	t.Helper()
	testengines.Eventually(t, "the outcome of "+request.API+" has come", func() bool {
		n.fetch(t)
		return len(n.amendments[request.RequestID]) > 0
	})
	all := n.amendments[request.RequestID]
	if a := all[0]; len(all) != 1 || !request.AwaitsOutcome || request.Billable() || a.AmendsStream != request.Stream || a.AmendsSeq != request.Seq ||
		a.Tenant != request.Tenant || a.API != request.API || a.Units != request.Units {
		t.Fatalf("the request %+v has the amendments %+v", request, all)
	}
	return all[0]
}

// listen serves the node to proxies until stop, as tollbook serve does, and returns its two addresses.
// While frozen is locked, it reads nothing from Envoy.
func (n *node) listen(t *testing.T, log *slog.Logger, frozen *sync.RWMutex) (forwardAuth, rateLimit *net.TCPAddr, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var serving conc.WaitGroup
	listen := func() net.Listener {
		for {
			listener := must(net.Listen("tcp", "127.0.0.1:0"))
			conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(listener.Addr().(*net.TCPAddr).AddrPort()))
			if err != nil { // the port is free only for TCP
				check(t, listener.Close())
				continue
			}
			serving.Go(func() {
				if err := errors.Join(proxylog.ServeSyslog(ctx, n.gateway, conn, log), conn.Close()); err != nil {
					t.Error(err)
				}
			})
			return listener
		}
	}
	n.gateway.OpenChannel(gateway.Syslog, func() error { return nil })
	httpServer, grpcServer := n.gateway.NewServer(n.gateway.ForwardAuth()), envoy.NewServer(n.gateway)
	forHTTP, forGRPC := listen(), listen()
	serving.Go(func() { _ = httpServer.Serve(forHTTP) })
	serving.Go(func() { _ = grpcServer.Serve(freezable{forGRPC, frozen}) })
	stop = func() {
		_ = httpServer.Close()
		grpcServer.Stop()
		cancel()
		serving.Wait()
	}
	t.Cleanup(stop)
	return forHTTP.Addr().(*net.TCPAddr), forGRPC.Addr().(*net.TCPAddr), stop
}

// rig is an upstream behind two proxies: the one under test, and tollbook's own to compare it with.
type rig struct {
	*node
	twin       *node  // behind own
	front, own string // their addresses
	behind     string // the upstream's URL
	dir        string
	addresses  *strings.Replacer
	frozen     sync.RWMutex // while it is locked, tollbook reads nothing from Envoy
	stop       func()       // takes tollbook down

	held    chan http.Header // the upstream sends a request's header here when it starts to hold it
	release chan struct{}
}

// upstream echoes the body and the request id, and has limit headers of its own at /v1/users.
// The query can ask for a status, meters, and a wait for release before the header or the body's end.
func (r *rig) upstream(w http.ResponseWriter, req *http.Request) {
	if req.URL.Path == "/socket" {
		socket := must(websocket.Accept(w, req, nil))
		_ = socket.Write(req.Context(), websocket.MessageText, []byte("hello")) // the test reads it
		<-socket.CloseRead(context.Background()).Done()
		return
	}
	body, _ := io.ReadAll(req.Body) // a short one fails the test that sent it
	h, query := w.Header(), req.URL.Query()
	hold := func(when string) {
		if query.Get("hold") == when {
			r.held <- req.Header
			select {
			case <-r.release:
			case <-req.Context().Done():
			}
		}
	}
	hold("header")
	h.Set("Upstream-Saw-Caller", callerIn(req))
	h.Set("Upstream-Saw", strings.Join(req.Header.Values("X-Request-Id"), " | "))
	h.Set("Upstream-Saw-Limit", strings.Join(req.Header.Values("RateLimit"), " | "))
	for _, name := range []string{"X-Usage-Output", "X-Seconds", "X-Quality", "Access-Control-Allow-Origin"} {
		h[name] = query[name]
	}
	if req.Method == http.MethodOptions {
		h["Access-Control-Allow-Origin"], h["Access-Control-Allow-Methods"] = req.Header["Origin"], req.Header["Access-Control-Request-Method"]
		h["Access-Control-Allow-Headers"] = req.Header["Access-Control-Request-Headers"]
	}
	if query.Has("trailer") {
		h.Set("Trailer", "X-Usage-Output")
		defer h.Set("X-Usage-Output", query.Get("trailer"))
	}
	switch {
	case req.URL.Path == "/v1/users":
		h.Set("RateLimit", `"upstream";r=7`)
		h.Set("X-Request-Id", "upstream")
	case req.URL.Path == "/broken":
		w.WriteHeader(http.StatusBadGateway)
	case query.Has("status"):
		w.WriteHeader(must(strconv.Atoi(query.Get("status"))))
	}
	if _, _ = w.Write(body); query.Has("flush") {
		w.(http.Flusher).Flush()
	}
	if hold("body"); query.Has("abort") {
		panic(http.ErrAbortHandler)
	}
}

func newRig(t *testing.T) *rig { return newRigWith(t, alone) }

func newRigWith(t *testing.T, counting func() enforcer.Options) *rig {
	r := &rig{dir: t.TempDir(), front: testengines.FreeAddr(t), held: make(chan http.Header, 1), release: make(chan struct{})}
	logFile := must(os.Create(filepath.Join(r.dir, "gateway.log")))
	t.Cleanup(func() { check(t, logFile.Close()) })
	log := slog.New(slog.NewTextHandler(logFile, &slog.HandlerOptions{Level: slog.LevelDebug}))
	r.node, r.twin = newNodeWith(t, log, counting), newNodeWith(t, slog.New(slog.DiscardHandler), counting)

	serve := func(h http.Handler) *httptest.Server {
		server := httptest.NewServer(h)
		t.Cleanup(server.Close)
		return server
	}
	behind := serve(http.HandlerFunc(r.upstream))
	r.behind = behind.URL
	r.own = serve(must(r.twin.gateway.Proxy(gateway.ProxyOptions{Upstream: behind.URL}))).Listener.Addr().String()

	forwardAuth, rateLimit, stop := r.listen(t, log, &r.frozen)
	r.stop = stop
	follower := proxylog.Follow(r.gateway, filepath.Join(r.dir, "tollbook.log"), log)
	r.gateway.OpenChannel(gateway.LogFile, follower.Fault)
	t.Cleanup(loop.Start(follower.Run))

	_, port, _ := strings.Cut(r.front, ":")
	r.addresses = strings.NewReplacer(
		"127.0.0.1:8082", forwardAuth.String(),
		"127.0.0.1:9000", behind.Listener.Addr().String(),
		"listen 8000", "listen "+r.front,
		`":8000"`, r.front,
		":8000", ":"+port,
		"0.0.0.0, port_value: 8000", "127.0.0.1, port_value: "+port,
		"port_value: 8083", fmt.Sprint("port_value: ", rateLimit.Port),
		"port_value: 9000", fmt.Sprint("port_value: ", behind.Listener.Addr().(*net.TCPAddr).Port),
		"/etc/nginx", r.dir, "/etc/traefik", r.dir, "/var/log/caddy", r.dir, "/var/log/traefik", r.dir,
	)
	return r
}

type freezable struct {
	net.Listener
	frozen *sync.RWMutex
}

func (l freezable) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return freezableConn{conn.(*net.TCPConn), l.frozen}, nil
}

type freezableConn struct {
	*net.TCPConn
	frozen *sync.RWMutex
}

func (c freezableConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	c.frozen.RLock()
	defer c.frozen.RUnlock()
	return n, err
}

// configure gives both nodes these settings until the test ends.
func (r *rig) configure(t *testing.T, settings string) {
	set := func(s *rules.Snapshot) { r.enforcer.SetSnapshot(s); r.twin.enforcer.SetSnapshot(s) }
	set(compile(settings))
	t.Cleanup(func() { set(compile(trusting)) })
}

// write puts a file in the proxy's directory, with the rig's addresses, and returns its path.
func (r *rig) write(t *testing.T, name, text string) string {
	path := filepath.Join(r.dir, name)
	check(t, os.WriteFile(path, []byte(r.addresses.Replace(text)), 0o600))
	return path
}

// start runs a proxy until the test ends, and waits until it serves the exempt route.
func (r *rig) start(t *testing.T, program string, args ...string) {
	output := must(os.Create(filepath.Join(r.dir, "proxy.log")))
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.dir, output, output
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + r.dir}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(t, cmd.Start())
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // its output says more than the status
		close(exited)
	}()
	t.Cleanup(func() {
		<-exited
		check(t, output.Close())
		if t.Failed() {
			t.Logf("%s said:\n%s", program, r.log("proxy.log"))
		}
	})
	testengines.Eventually(t, program+" serves", func() bool {
		select {
		case <-exited:
			t.Fatalf("%s exited", program)
		default:
		}
		a, err := exchange(r.front, "GET /healthz", "")
		return err == nil && a.StatusCode == http.StatusOK
	})
}

func (r *rig) log(name string) string { return string(must(os.ReadFile(filepath.Join(r.dir, name)))) }

type answer struct {
	*http.Response
	body string
}

func (a answer) header(name string) string { return strings.Join(a.Header.Values(name), " | ") }

// begin sends a request exactly as it is written, from clientIP.
func begin(addr, line, body string, headers ...string) (net.Conn, error) {
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(clientIP)}}).Dial("tcp", addr)
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	if !slices.ContainsFunc(headers, func(h string) bool { return strings.HasPrefix(h, "Host:") }) {
		headers = append([]string{"Host: api.test"}, headers...)
	}
	var request bytes.Buffer
	for _, l := range append([]string{line + " HTTP/1.1", fmt.Sprint("Content-Length: ", len(body))}, headers...) {
		request.WriteString(l + "\r\n")
	}
	request.WriteString("\r\n" + body)
	if _, err := request.WriteTo(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// exchange is begin, and then reads the response.
func exchange(addr, line, body string, headers ...string) (answer, error) {
	conn, err := begin(addr, line, body, headers...)
	if err != nil {
		return answer{}, err
	}
	return finish(conn, line)
}

func finish(conn net.Conn, line string) (answer, error) {
	defer func() { _ = conn.Close() }()
	method, _, _ := strings.Cut(line, " ")
	res, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: method}) //nolint:bodyclose // it goes with the connection
	if err != nil {
		return answer{}, err
	}
	got, err := io.ReadAll(res.Body)
	return answer{res, string(got)}, err
}

// send makes a request of the proxy under test, and checks its status.
func (r *rig) send(t *testing.T, status int, line, body string, headers ...string) answer {
	t.Helper()
	a, err := exchange(r.front, line, body, headers...)
	check(t, err)
	if a.StatusCode != status {
		t.Errorf("%s: status %d, want %d: %.500s", line, a.StatusCode, status, a.body)
	}
	return a
}
