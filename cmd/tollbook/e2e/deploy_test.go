package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/cli"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/doctor"
	"github.com/tollbook/tollbook/internal/testengines"
)

const (
	deployDir    = "../../../deploy/"
	operatingDir = "../../../docs/operating/"
	metricsPage  = operatingDir + "monitoring.md"
	runbookPage  = operatingDir + "runbook.md"
)

func readText(t testing.TB, path string) string {
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}

// operationsFiles returns the text of each file that deploys or watches tollbook, and of their pages.
func operationsFiles(t testing.TB) map[string]string {
	files := map[string]string{}
	for _, page := range []string{metricsPage, runbookPage, operatingDir + "deploying.md", operatingDir + "upgrading.md", operatingDir + "sizing.md"} {
		files[page] = readText(t, page)
	}
	for _, root := range []string{"Dockerfile", "compose/compose.yaml", "helm", "systemd", "prometheus", "grafana"} {
		check(t, filepath.WalkDir(deployDir+root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				files[path] = readText(t, path)
			}
			return err
		}))
	}
	return files
}

func matches(pattern, text string) [][]string {
	return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
}

// tool runs a program that must succeed.
func tool(t testing.TB, input string, args ...string) string {
	t.Helper()
	testengines.Need(t, args[0])
	var log bytes.Buffer
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &log
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(args, " "), err, out, &log)
	}
	return string(out)
}

// checkNamedMetrics is part of [TestAServerWithTLSIsMonitoredDiagnosedAndStopped], whose server has every series.
func checkNamedMetrics(t *testing.T, metrics scraped) {
	files := operationsFiles(t)
	for path, text := range files {
		for _, named := range matches(`\b((?:tollbook|process)_\w+)(\{[^}]*\})?`, strings.ReplaceAll(text, `\"`, `"`)) {
			var series string
			for _, line := range matches(`(?m)^`+named[1]+`[ {].*`, string(metrics)) {
				series += line[0]
			}
			if series == "" {
				t.Errorf("%s names %s, which /metrics lacks", path, named[1])
			}
			for _, label := range matches(`(\w+)!?=("[^"]*")`, named[2]) {
				if !strings.Contains(series, label[1]+"="+label[2]) && !strings.HasSuffix(path, "_test.yml") {
					t.Errorf("%s names %s, which /metrics lacks", path, named[0])
				}
			}
		}
	}
	for _, kind := range matches(`# TYPE (tollbook_\w+)`, string(metrics)) {
		if !strings.Contains(files[metricsPage], "`"+kind[1]+"`") && !strings.Contains(files[metricsPage], "`"+kind[1]+"{") {
			t.Errorf("the manual lacks %s", kind[1])
		}
	}
	tool(t, string(metrics), "promtool", "check", "metrics")
}

func TestDeployNamesRealCommandsFlagsAndVariables(t *testing.T) {
	serve, _, err := cli.Commands().Find([]string{"serve"})
	check(t, err)
	calls := 0
	for path, text := range operationsFiles(t) {
		for _, variable := range matches(`TOLLBOOK_([A-Z_]+)`, text) {
			flag := strings.ToLower(strings.ReplaceAll(variable[1], "_", "-"))
			if serve.Flag(flag) == nil && !slices.Contains([]string{"TOLLBOOK_WEBHOOK_SECRET", "TOLLBOOK_STRIPE_KEY", "TOLLBOOK_LIBCHDB"}, variable[0]) {
				t.Errorf("%s sets %s, and serve has no --%s", path, variable[0], flag)
			}
		}
		for _, flag := range matches("`--([a-z-]+)", text) {
			if serve.Flag(flag[1]) == nil {
				t.Errorf("%s names --%s, which serve lacks", path, flag[1])
			}
		}
		// A command starts a code span, or follows what runs it somewhere.
		for _, call := range matches("(?:[^[]`|-- |exec control |-u tollbook |/bin/)(tollbook [^`\n]*)", text) {
			calls += wantUnderstood(t, path, call[1])
		}
	}
	if calls < 20 {
		t.Errorf("only %d commands were found", calls)
	}
}

func TestDeployAlerts(t *testing.T) {
	var alerts, entries []string
	for _, alert := range matches(`(?s)alert: (\w+).*?runbook: (\S+)`, readText(t, deployDir+"prometheus/alerts.yml")) {
		if alerts = append(alerts, alert[1]); alert[2] != "docs/operating/runbook.md#"+strings.ToLower(alert[1]) {
			t.Errorf("%s links to %s", alert[1], alert[2])
		}
		if !strings.Contains(readText(t, deployDir+"prometheus/alerts_test.yml"), `"`+alert[1]+`"`) {
			t.Errorf("no test makes %s fire", alert[1])
		}
	}
	for _, entry := range matches(`(?m)^## (Tollbook\w+)$`, readText(t, runbookPage)) {
		entries = append(entries, entry[1])
	}
	if len(alerts) == 0 || !slices.Equal(alerts, entries) {
		t.Errorf("the alerts are %v, and the runbook has %v", alerts, entries)
	}
	tool(t, "", "promtool", "check", "config", deployDir+"prometheus/prometheus.yml")
	tool(t, "", "promtool", "test", "rules", deployDir+"prometheus/alerts_test.yml")
}

func TestDeployDashboardQueriesParse(t *testing.T) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal([]byte(readText(t, deployDir+"grafana/tollbook.json")), &dashboard))
	rules := "groups:\n- name: panels\n  rules:\n"
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules += "  - record: panel\n    expr: " + strings.ReplaceAll(target.Expr, "$__rate_interval", "1m") + "\n"
		}
	}
	path := filepath.Join(t.TempDir(), "rules.yml")
	check(t, os.WriteFile(path, []byte(rules), 0o600))
	if out := tool(t, "", "promtool", "check", "rules", "--lint=none", path); !regexp.MustCompile(`\d\d rules found`).MatchString(out) {
		t.Error(out)
	}
}

func TestDeploySystemdUnit(t *testing.T) {
	binary, err := exec.LookPath("tollbook")
	check(t, err)
	unit := filepath.Join(t.TempDir(), "tollbook.service")
	check(t, os.WriteFile(unit, []byte(strings.ReplaceAll(readText(t, deployDir+"systemd/tollbook.service"), "/usr/local/bin/tollbook", binary)), 0o644))
	testengines.Need(t, "systemd-analyze")
	// It exits 0 for a key that it does not know.
	if out, err := exec.Command("systemd-analyze", "verify", unit).CombinedOutput(); err != nil || strings.Contains(string(out), "tollbook.service") {
		t.Errorf("%v: %s", err, out)
	}
}

// wantSoundOptions has doctor judge a container's variables, with its engines and files replaced by the test's.
func wantSoundOptions(t *testing.T, env map[string]string) {
	t.Helper()
	closed, certificate := testengines.NewProxy(t, ""), testengines.NewCertificate(t)
	closed.Refuse()
	own := map[string]string{
		"TOLLBOOK_KAFKA": closed.Addr(), "TOLLBOOK_CLICKHOUSE": closed.Addr(), "TOLLBOOK_POSTGRES": "postgres://" + closed.Addr(),
		"TOLLBOOK_CONTROL": "http://" + closed.Addr(), "TOLLBOOK_WEBHOOK_SECRET": "whsec_" + strings.Repeat("abcd", 8), "TOLLBOOK_STRIPE_KEY": "sk_test_abcd",
		"TOLLBOOK_TLS_CERT": certificate.CertFile, "TOLLBOOK_TLS_KEY": certificate.KeyFile, "TOLLBOOK_TLS_CA": certificate.CertFile,
	}
	cmd := exec.Command("tollbook", "doctor", "--format", "json", "--data", t.TempDir())
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	for name, value := range env {
		if replaced, ok := own[name]; ok {
			value = replaced
		}
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	var log bytes.Buffer
	cmd.Stderr = &log
	out, _ := cmd.Output() // the engines fail
	var d diagnosis
	if json.Unmarshal(out, &d) != nil || d.Findings[0].Check != "options" || d.Findings[0].Status != doctor.OK {
		t.Errorf("the role %s: %s%s", env["TOLLBOOK_ROLES"], out, &log)
	}
	if env["TOLLBOOK_ROLES"] == "gateway" && env["TOLLBOOK_ADMIN_TOKEN"]+env["TOLLBOOK_POSTGRES"]+env["TOLLBOOK_CLICKHOUSE"] != "" {
		t.Error("a gateway has secrets that it does not need")
	}
}

var everyRole = []string{"allocator", "consumer", "control", "gateway"}

func TestDeployCompose(t *testing.T) {
	secrets := filepath.Join(t.TempDir(), "env")
	check(t, os.WriteFile(secrets, []byte("TOLLBOOK_ADMIN_TOKEN=a\nTOLLBOOK_NODE_TOKEN=b\nDB_PASSWORD=c\n"), 0o600))
	var project struct {
		Services map[string]struct {
			Restart     string
			Environment map[string]string
			Volumes     []struct{ Type, Source, Target string }
		}
	}
	check(t, json.Unmarshal([]byte(tool(t, "", "docker-compose", "-f", deployDir+"compose/compose.yaml", "--env-file", secrets,
		"--profile", "monitoring", "config", "--format", "json")), &project))
	roles, spools := map[string]bool{}, map[string]bool{}
	for name, service := range project.Services {
		for _, volume := range service.Volumes {
			if _, err := os.Stat(volume.Source); volume.Type == "bind" && err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
		if service.Restart != "unless-stopped" {
			t.Errorf("%s has the restart policy %q, and would stay down after some crashes", name, service.Restart)
		}
		role := service.Environment["TOLLBOOK_ROLES"]
		if role == "" {
			continue
		}
		roles[role] = true
		if wantSoundOptions(t, service.Environment); role == "gateway" || role == "control" {
			if v := service.Volumes; len(v) == 0 || v[0].Type != "volume" || spools[v[0].Source] || !holdsData(t, v[0].Target) {
				t.Fatalf("%s has no volume of its own for its spool: %v", name, v)
			}
			spools[service.Volumes[0].Source] = true
			if role == "gateway" && !strings.Contains(readText(t, deployDir+"prometheus/prometheus.yml"), `"`+name+`:8081"`) {
				t.Errorf("%s is no static target of Prometheus", name)
			}
		}
	}
	if got := slices.Sorted(maps.Keys(roles)); !slices.Equal(got, everyRole) {
		t.Errorf("the roles are %v", got)
	}
}

// holdsData reports whether the image keeps its data directory under a mount.
func holdsData(t *testing.T, mount string) bool {
	return strings.Contains(readText(t, deployDir+"Dockerfile"), "TOLLBOOK_DATA="+mount+"/")
}

// workload is as much of a Deployment or a StatefulSet as the tests read.
type workload struct {
	Kind string
	Spec struct {
		Claims   []struct{ Metadata struct{ Name string } } `yaml:"volumeClaimTemplates"`
		Template struct {
			Spec struct {
				Account    string `yaml:"serviceAccountName"`
				Volumes    []struct{ Name string }
				Containers []struct {
					Mounts []struct {
						Name string
						Path string `yaml:"mountPath"`
					} `yaml:"volumeMounts"`
					Env []struct {
						Name, Value string
					}
				}
			}
		}
	}
}

// env gives a secret its own name for a value.
func (w *workload) env() map[string]string {
	env := map[string]string{}
	for _, v := range w.Spec.Template.Spec.Containers[0].Env {
		if env[v.Name] = v.Value; v.Value == "" {
			env[v.Name] = v.Name
		}
	}
	return env
}

func helmWorkloads(t *testing.T, values string) map[string]*workload {
	const chart = deployDir + "helm/tollbook"
	tool(t, values, "helm", "lint", "--strict", "--kube-version", "1.30.0", chart, "--values", "-")
	workloads := map[string]*workload{}
	for documents := yaml.NewDecoder(strings.NewReader(tool(t, values, "helm", "template", "t", "--kube-version", "1.30.0", chart, "--values", "-"))); ; {
		var w workload
		if err := documents.Decode(&w); errors.Is(err, io.EOF) {
			return workloads
		} else if check(t, err); len(w.Spec.Template.Spec.Containers) > 0 {
			workloads[w.env()["TOLLBOOK_ROLES"]] = &w
		}
	}
}

const everyHelmOption = `
region: eu
serviceAccountName: books
tls: {secretName: certificate}
podMonitor: {enabled: true}
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
gateway: {upstream: "http://api", forwardAuthPort: 8083, envoyPort: 8084, serviceType: LoadBalancer, env: {GOGC: 50}, nodeSelector: {pool: edge}, spool: {storageClass: fast}}
control: {webhookURL: "https://hooks.test/tollbook", portalURL: "https://usage.test", eventsTopic: usage, stripe: {enabled: true, autoPush: true, tax: true}}
`

func TestDeployHelm(t *testing.T) {
	for _, values := range []string{"{}", everyHelmOption} {
		workloads := helmWorkloads(t, values)
		if got := slices.Sorted(maps.Keys(workloads)); !slices.Equal(got, everyRole) {
			t.Fatalf("the roles are %v", got)
		}
		for role, w := range workloads {
			wantSoundOptions(t, w.env())
			pod := w.Spec.Template.Spec
			if (pod.Account == "books") != (values == everyHelmOption) {
				t.Errorf("the %s's service account is %q", role, pod.Account)
			}
			for _, mount := range pod.Containers[0].Mounts {
				claimed := len(w.Spec.Claims) == 1 && w.Spec.Claims[0].Metadata.Name == mount.Name
				if claimed == slices.Contains(pod.Volumes, struct{ Name string }{mount.Name}) || claimed != ((role == "gateway" || role == "control") && holdsData(t, mount.Path)) {
					t.Errorf("the %s's mount %v: claimed is %v, and the volumes are %v", role, mount, claimed, pod.Volumes)
				}
			}
		}
		if gateway := workloads["gateway"]; gateway.Kind != "StatefulSet" || len(gateway.Spec.Claims) != 1 {
			t.Errorf("the gateway is a %s with the claims %v", gateway.Kind, gateway.Spec.Claims)
		}
	}
}
