package e2e

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/testengines"
)

const adminToken, nodeToken = "admin-secret", "node-secret"

// process is a tollbook that a test can stop and start again.
type process struct {
	t      testing.TB
	args   []string
	admin  string // empty unless it serves
	log    string
	cmd    *exec.Cmd
	exited chan struct{}
}

func newProcess(t testing.TB, args ...string) *process {
	p := &process{t: t, args: args, log: filepath.Join(t.TempDir(), "log")}
	t.Cleanup(func() {
		if p.cmd != nil {
			p.kill()
		}
		if log := p.output(); t.Failed() {
			t.Logf("the last output of tollbook %s:\n%s", strings.Join(args[:min(3, len(args))], " "), log[max(0, len(log)-6000):])
		}
	})
	return p
}

// newServer is a `serve` that keeps its admin address from one start to the next.
func newServer(t testing.TB, args ...string) *process {
	admin := testengines.FreeAddr(t)
	p := newProcess(t, slices.Concat([]string{"serve"}, args, []string{"--admin", admin})...)
	p.admin = "http://" + admin
	return p
}

func command(args ...string) *exec.Cmd { return commandOf("tollbook", args...) }

func commandOf(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), "TOLLBOOK_ADMIN_TOKEN="+adminToken, "TOLLBOOK_NODE_TOKEN="+nodeToken, "TOLLBOOK_DRAIN_DELAY=0s")
	return cmd
}

func (p *process) launch() *process { return p.launchProgram("tollbook") }

func (p *process) launchProgram(program string) *process {
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	check(p.t, err)
	cmd, exited := commandOf(program, p.args...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	check(p.t, cmd.Start())
	check(p.t, log.Close())
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // ProcessState has the outcome
		close(exited)
	}()
	return p
}

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) awaitReady() *process {
	p.t.Helper()
	testengines.Eventually(p.t, "tollbook is ready", func() bool {
		if !p.running() {
			p.t.Fatalf("tollbook ended by itself: %s", p.cmd.ProcessState)
		}
		response, err := (&http.Client{Timeout: time.Second}).Get(p.admin + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	return p
}

func (p *process) start() *process { return p.launch().awaitReady() }

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended
	<-p.exited
}

func (p *process) stop() {
	p.t.Helper()
	check(p.t, p.cmd.Process.Signal(syscall.SIGTERM))
	if <-p.exited; !p.cmd.ProcessState.Success() {
		p.t.Fatalf("after SIGTERM: %s", p.cmd.ProcessState)
	}
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// children returns the processes that p started, which is its ClickHouse if it has one.
func (p *process) children() (pids []int) {
	listed, _ := exec.Command("pgrep", "-P", strconv.Itoa(p.cmd.Process.Pid)).Output() // it exits 1 for none
	for field := range strings.FieldsSeq(string(listed)) {
		pid, err := strconv.Atoi(field)
		check(p.t, err)
		pids = append(pids, pid)
	}
	return pids
}

// tollbook runs a command to its end.
func tollbook(t testing.TB, args ...string) (stdout string, code int) {
	t.Helper()
	var out, log bytes.Buffer
	cmd := command(args...)
	cmd.Stdout, cmd.Stderr = &out, &log
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	if code = cmd.ProcessState.ExitCode(); code != 0 {
		t.Logf("tollbook %s: %s", args[0], &log)
	}
	return out.String(), code
}

// runJSON runs a command that must succeed, and decodes its JSON.
func runJSON[T any](t testing.TB, args ...string) (result T) {
	t.Helper()
	out, code := tollbook(t, append(args, "--format", "json")...)
	if code != 0 {
		t.Fatalf("tollbook %s exited %d:\n%.4000s", args[0], code, out)
	}
	check(t, json.Unmarshal([]byte(out), &result))
	return result
}

func upstream(t testing.TB) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/chat/completions" {
			completeChat(w, r)
			return
		}
		// Longer than the server's buffers, so that the client can have it all before the handler returns.
		size := 5
		if r.URL.Path == "/large" {
			size = 20_000
		}
		w.Header().Set("Content-Length", strconv.Itoa(size))
		_, _ = w.Write(make([]byte, size))
	}))
	t.Cleanup(server.Close)
	return server.URL
}

// completeChat answers as OpenAI does, with 1,200 tokens of input, 200 of them cached, and 300 of output.
func completeChat(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Model   string
		Stream  bool
		Options struct {
			Usage bool `json:"include_usage"`
		} `json:"stream_options"`
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	const usage = `"usage":{"prompt_tokens":1200,"prompt_tokens_details":{"cached_tokens":200},"completion_tokens":300}`
	answer := `{"model":%[1]q,"choices":[{"message":{"content":"Hello"}}],` + usage + "}\n"
	if request.Stream {
		w.Header().Set("Content-Type", "text/event-stream")
		if answer = `data: {"model":%[1]q,"choices":[{"delta":{"content":"Hello"}}]}` + "\n\n"; request.Options.Usage {
			answer += `data: {"model":%[1]q,"choices":[],` + usage + "}\n\n"
		}
		answer += "data: [DONE]\n\n"
	}
	_, _ = fmt.Fprintf(w, answer, request.Model)
}

// configFile has one tenant, contoso, with these limits and with keys named k0, k1 and so on.
func configFile(t testing.TB, limits string, keys int) string {
	text := fmt.Sprintf("plans: {team: {tier: paid, limits: {%s}}}\ntenants:\n contoso:\n  plan: team\n  applications:\n   web:\n    credentials:\n", limits)
	for i := range keys {
		text += fmt.Sprintf("     k%d: {key_sha256: %x}\n", i, sha256.Sum256(fmt.Append(nil, "k", i)))
	}
	path := filepath.Join(t.TempDir(), "tollbook.yaml")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// answer is a response that a client received whole.
type answer struct {
	status    int
	requestID string
}

// call uses POST, which a client never sends twice by itself.
func call(c *http.Client, url, key string) (answer, error) {
	request, err := http.NewRequest(http.MethodPost, url, nil)
	if err != nil {
		return answer{}, err
	}
	request.Header.Set("X-Api-Key", key)
	response, err := c.Do(request)
	if err != nil {
		return answer{}, err
	}
	defer func() { _ = response.Body.Close() }()
	_, err = io.Copy(io.Discard, response.Body)
	return answer{response.StatusCode, response.Header.Get("X-Request-Id")}, err
}

// site is a running installation.
type site struct {
	t       testing.TB
	url     string   // the gateway's
	books   []string // the flags that point a command at it
	gateway *process
	// otherURLs are those of any more gateways, which share a load with the first.
	otherURLs []string
}

func (s *site) args(args ...string) []string { return slices.Concat(args, s.books) }

// want sends requests one at a time, and checks their statuses.
func (s *site) want(statuses ...int) (answers []answer) {
	s.t.Helper()
	c := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	for i, status := range statuses {
		got, err := call(c, s.url, "k0")
		if err != nil || got.status != status {
			s.t.Fatalf("request %d got %d (%v), want %d", i+1, got.status, err, status)
		}
		answers = append(answers, got)
	}
	return answers
}

// wantHistory waits until the books show exactly these answers.
func (s *site) wantHistory(want []answer) {
	s.t.Helper()
	var got []answer
	testengines.Eventually(s.t, "the history has every request", func() bool {
		got = nil
		for _, r := range slices.Backward(runJSON[books.HistoryPage](s.t, s.args("history")...).Records) {
			got = append(got, answer{int(r.Status), r.RequestID})
		}
		return len(got) >= len(want)
	})
	if !slices.Equal(got, want) {
		s.t.Fatalf("history has %v, want %v", got, want)
	}
}

func (s *site) wantComplete() proof.Proof {
	s.t.Helper()
	return runJSON[proof.Proof](s.t, s.args("verify", "--wait", "3m")...)
}

// oneMachine is `serve` on embedded engines.
func oneMachine(t testing.TB, flags ...string) *site {
	listen, books := testengines.FreeAddr(t), []string{"--data", filepath.Join(t.TempDir(), "data")}
	gateway := newServer(t, slices.Concat(books, []string{"--listen", listen, "--upstream", upstream(t)}, flags)...)
	return &site{t: t, url: "http://" + listen, books: books, gateway: gateway.start()}
}

// fleet is each role in a process of its own, on Apache Kafka, PostgreSQL and
// ClickHouse. Every connection between them can be cut.
type fleet struct {
	site
	control   *process
	consumers []*process
	stores    []string // the flags that name the engines

	kafka      *testengines.KafkaProcess
	clickhouse *embedded.ClickHouse
	warehouse  driver.Conn

	toClickHouse, toPostgres, toControl *testengines.Proxy
}

func throughProxy(t testing.TB, dsn string) (string, *testengines.Proxy) {
	u, err := url.Parse(dsn)
	check(t, err)
	proxy := testengines.NewProxy(t, u.Host)
	u.Host = proxy.Addr()
	return u.String(), proxy
}

func newFleet(t testing.TB, config string, gatewayFlags ...string) *fleet {
	kafka := testengines.LocalKafka(t)
	clickhouse, err := embedded.StartClickHouse(t.Context(), embedded.Options{Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { _ = clickhouse.Close() })
	f := newFleetOn(t, kafka.Proxy.Addr(), clickhouse.DSN(), config, gatewayFlags...)
	f.kafka, f.clickhouse = kafka, clickhouse
	f.warehouse, err = engines.OpenClickHouse(clickhouse.DSN())
	check(t, err)
	t.Cleanup(func() { _ = f.warehouse.Close() })
	return f
}

// newFleetOn starts a fleet on the caller's Kafka and ClickHouse, given as values for
// their flags. It leaves the fields kafka, clickhouse and warehouse nil.
func newFleetOn(t testing.TB, brokers, clickhouse, config string, gatewayFlags ...string) *fleet {
	f := &fleet{}
	var postgres string
	clickhouse, f.toClickHouse = throughProxy(t, clickhouse)
	postgres, f.toPostgres = throughProxy(t, testengines.Postgres(t))
	f.stores = []string{"--kafka", brokers, "--clickhouse", clickhouse, "--postgres", postgres}

	// All three start at once, on empty stores, and race to migrate them.
	f.control = newServer(t, append([]string{"--roles", "control", "--data", t.TempDir()}, f.stores...)...).launch()
	for range 2 {
		f.consumers = append(f.consumers, newServer(t, append([]string{"--roles", "consumer"}, f.stores...)...).launch())
	}
	for _, p := range append([]*process{f.control}, f.consumers...) {
		p.awaitReady()
	}
	f.site = site{t: t, books: []string{"--server", f.control.admin}}
	if _, code := tollbook(t, f.args("apply", config)...); code != 0 {
		t.Fatal("the config was refused")
	}
	_, f.toControl = throughProxy(t, f.control.admin)
	f.gateway, f.url = f.newGateway("gw-1", gatewayFlags...)
	f.gateway.start()
	return f
}

// newGateway returns a gateway that has not been started, and where it will listen.
func (f *fleet) newGateway(node string, flags ...string) (_ *process, url string) {
	listen := testengines.FreeAddr(f.t)
	return newServer(f.t, append([]string{"--roles", "gateway", "--data", f.t.TempDir(), "--node", node, "--listen", listen,
		"--upstream", upstream(f.t), "--kafka", f.stores[1], "--control", "http://" + f.toControl.Addr()}, flags...)...), "http://" + listen
}

// onBothSizes is the contract suite: the same test on one machine and on a fleet.
func onBothSizes(t *testing.T, config string, test func(*testing.T, *site)) {
	t.Run("embedded", func(t *testing.T) { test(t, oneMachine(t, "--config", config)) })
	t.Run("external", func(t *testing.T) { test(t, &newFleet(t, config).site) })
}
