package gateway_test

import (
	"bytes"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// showingAuth answers with all that it could take for X-Auth.
func showingAuth(w http.ResponseWriter, req *http.Request) {
	w.Header()["Saw"] = slices.Concat(req.Header["X-Auth"], req.Header["X_auth"])
}

func TestAnUpstreamHeaderReplacesTheClients(t *testing.T) {
	t.Setenv("PROVIDER_AUTH", "sk-provider\n")
	r := newRig(t, unlimited("upstream_headers: {x-auth: {env: PROVIDER_AUTH, prefix: Bearer}}")).proxy(showingAuth)
	r.want(r.raw("GET", "/", "X-Api-Key: secret", "X-Auth: mine", "X_Auth: mine"), 200, "Saw: Bearer sk-provider")
	r.want(r.raw("GET", "/", "X-Api-Key: secret", "Connection: X-Auth"), 200, "Saw: Bearer sk-provider")
	for _, method := range []string{"TRACE", "trace", "TRACK"} {
		r.wantProblem(r.raw(method, "/", "X-Api-Key: secret"), 405, "Saw: ")
	}
}

func TestARedirectTakesNoSecretElsewhere(t *testing.T) {
	t.Setenv("PROVIDER_AUTH", "sk-provider")
	elsewhere := upstream(t, func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") })
	r := newRig(t, unlimited("upstream_headers: {X-Auth: {env: PROVIDER_AUTH}}")).proxy(http.RedirectHandler(elsewhere, http.StatusTemporaryRedirect).ServeHTTP)
	r.want(r.raw("GET", "/", "X-Api-Key: secret"), 307, "Location: "+elsewhere)
}

func TestASecretsFileIsReadAsItWasSavedAndAgainWhenItChanges(t *testing.T) {
	path := filepath.Join(t.TempDir(), "auth")
	r := newRig(t, unlimited("upstream_headers: {X-Auth: {file: %q}}", path))
	r.proxyTo(gateway.ProxyOptions{Upstream: upstream(t, showingAuth), Secrets: []string{filepath.Dir(path) + "/*"}})
	r.wantProblem(r.get("/"), 502)
	for text, want := range map[string]string{
		"one": "one", "two\n": "two", "\ufeffthree\r\n": "three", "\xff\xfe4\x00\r\x00\n\x00": "4",
		"": "", "five\nsix\n": "", strings.Repeat("x", 17<<10): "",
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if r.advance(time.Second); want == "" {
			r.wantProblem(r.get("/"), 502)
		} else {
			r.want(r.get("/"), 200, "Saw: "+want)
		}
	}
}

func TestASecretThatIsMissingOrNotSetAsideGoesNowhere(t *testing.T) {
	const value = "postgres://tollbook:hunter2@db"
	file := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(file, []byte(value), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("DATABASE_URL", value)
	t.Setenv("PROVIDER_LINES", value+"\nmore")
	address := upstream(t, func(http.ResponseWriter, *http.Request) { t.Error("the upstream was called") })
	forAnother := gateway.SecretsOf(map[string]rules.Service{"api": {UpstreamHeaders: map[string]rules.Secret{"X-Auth": {Env: "DATABASE_URL"}}}}, "http://127.0.0.1:1")
	for _, c := range []struct {
		source  string
		secrets []string
		logged  string
	}{
		{"env: PROVIDER_UNSET", nil, "the variable PROVIDER_UNSET is not set"},
		{"env: PROVIDER_LINES", nil, "the variable PROVIDER_LINES must be one line"},
		{"env: DATABASE_URL", nil, "may not send DATABASE_URL"},
		{"file: " + file, nil, "may not send " + file},
		{"env: DATABASE_URL", forAnother, "may not send DATABASE_URL"},
	} {
		var log bytes.Buffer
		r := newRig(t, unlimited("upstream_headers: {X-Auth: {%s}}", c.source))
		r.gateway = gateway.New(r.enforcer, r.book, gateway.Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
		a := r.proxyTo(gateway.ProxyOptions{Upstream: address, Secrets: c.secrets}).get("/")
		r.wantProblem(a, 502)
		if record := r.onlyRecord(502); record.Billable() || r.gateway.UpstreamHeadersRead()["api"] || r.gateway.UpstreamProblem() == nil ||
			!strings.Contains(log.String(), c.logged) || strings.Contains(log.String()+a.body, "hunter2") {
			t.Errorf("with {%s} the answer is %s, and the log\n%s", c.source, a.body, &log)
		}
	}
}
