package e2e

import (
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/tollbook/tollbook/internal/testengines"
)

// crashVariable names how a tollbook that a test starts will crash on SIGUSR1.
const crashVariable = "TEST_CRASH"

func init() {
	crash := map[string]func(){
		"panic":       func() { panic("as the test asked") },
		"fatal error": new(sync.Mutex).Unlock,
	}[os.Getenv(crashVariable)]
	if crash != nil {
		asked := make(chan os.Signal, 1)
		signal.Notify(asked, syscall.SIGUSR1)
		go func() { <-asked; crash() }()
	}
}

// systemdRestarts applies the unit's settings to a process's end, as systemd.service(5) describes them.
func systemdRestarts(t *testing.T, ended *os.ProcessState) bool {
	setting := map[string]string{}
	for _, line := range matches(`(?m)^(Restart\w*)=(.*)$`, readText(t, deployDir+"systemd/tollbook.service")) {
		setting[line[1]] = line[2]
	}
	return setting["Restart"] == "always" && !slices.Contains(strings.Fields(setting["RestartPreventExitStatus"]), strconv.Itoa(ended.ExitCode()))
}

func TestACrashedGatewayIsRestartedAndAWrongFlagIsNot(t *testing.T) {
	for _, how := range []string{"panic", "fatal error"} {
		t.Run(how, func(t *testing.T) {
			t.Setenv(crashVariable, how)
			t.Setenv("GOTRACEBACK", "")
			p := newServer(t, "--roles", "gateway", "--data", t.TempDir(), "--listen", testengines.FreeAddr(t),
				"--kafka", testengines.FreeAddr(t), "--control", "http://"+testengines.FreeAddr(t)).launch()
			testengines.Eventually(t, "the gateway runs", func() bool { return strings.Contains(p.output(), "waits for one") })
			check(t, p.cmd.Process.Signal(syscall.SIGUSR1))
			<-p.exited
			status := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
			if status.Signal() != syscall.SIGABRT || status.CoreDump() || !strings.Contains(p.output(), how+": ") {
				t.Errorf("it ended with %s, want SIGABRT, no core dump, and the cause in its log", p.cmd.ProcessState)
			}
			if !systemdRestarts(t, p.cmd.ProcessState) {
				t.Errorf("systemd leaves it down after %s", p.cmd.ProcessState)
			}
		})
	}
	wrong := command("serve", "--spool-size", "much")
	if err := wrong.Run(); wrong.ProcessState.ExitCode() != exitUsage || systemdRestarts(t, wrong.ProcessState) {
		t.Errorf("a wrong flag gave %v, want exit code 2 and no restart", err)
	}
}
