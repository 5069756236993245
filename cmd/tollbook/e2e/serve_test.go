package e2e

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/reconcile"
)

// gone also holds for a process that has ended and that nobody has reaped.
func gone(pid int) bool {
	state, _ := exec.Command("ps", "-o", "stat=", "-p", strconv.Itoa(pid)).Output() // it exits 1 for none
	return len(state) == 0 || state[0] == 'Z'
}

func TestServeWithNoConfig(t *testing.T) {
	inParallel(t)
	testengines.Need(t, "pgrep", "ps")
	s := oneMachine(t)
	s.wantHistory(s.want(200, 200))
	if rows := runJSON[api.UsagePage](t, s.args("usage")...).Rows; len(rows) != 1 || !strings.HasPrefix(rows[0].Get("tenant"), "ip:127.0.0.") || rows[0].Billable.Bytes != 10 {
		t.Errorf("usage is %+v", rows)
	}
	if _, code := tollbook(t, s.args("serve", "--listen", testengines.FreeAddr(t), "--admin", testengines.FreeAddr(t))...); code != exitFailed {
		t.Errorf("a second server on the directory exited %d", code)
	}
	if got, err := call(http.DefaultClient, s.gateway.admin+"/v1/backups", ""); err != nil || got.status != http.StatusUnauthorized {
		t.Errorf("the API without a token: %v, %v", got, err)
	}

	for _, end := range []func(){s.gateway.stop, s.gateway.kill} {
		children := s.gateway.children()
		if len(children) != 1 {
			t.Fatalf("its children are %v, want ClickHouse alone", children)
		}
		end()
		testengines.Eventually(t, "ClickHouse is gone", func() bool { return gone(children[0]) })
		s.gateway.start()
	}
}

func TestRequestsAndCeilingsOutliveRestarts(t *testing.T) {
	t.Parallel()
	// The tenant's month would end during the test once in about a hundred thousand runs.
	onBothSizes(t, configFile(t, "tenant: {ceiling: 5, per: month}", 1), func(t *testing.T, s *site) {
		answers := s.want(200, 200)
		s.gateway.kill()
		s.gateway.start()
		// In a fleet, a token that was in doubt at the kill stays spent until its recount. A lone node has none in doubt.
		served, early := 2, uint64(0)
		testengines.Eventually(t, "the whole ceiling has been served", func() bool {
			for ; served < 5; served++ {
				got, err := call(&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, s.url, "k0")
				if check(t, err); got.status != http.StatusOK && (got.status != http.StatusTooManyRequests || s.books[0] == "--data") {
					t.Fatalf("request %d got %d", served+1, got.status)
				}
				if answers = append(answers, got); got.status != http.StatusOK {
					early++
					time.Sleep(time.Second) // the history that is compared holds only a page
					return false
				}
			}
			return true
		})
		answers = append(answers, s.want(429, 429)...)
		s.wantHistory(answers)

		s.gateway.stop()
		s.wantHistory(answers)
		s.gateway.start()
		answers = append(answers, s.want(429)...)
		s.gateway.kill()
		s.gateway.start()
		s.wantHistory(append(answers, s.want(429)...))

		if rows := runJSON[api.UsagePage](t, s.args("usage")...).Rows; len(rows) != 1 || rows[0].Allow != 5 || rows[0].Deny != 4+early || rows[0].Billable.Units != 5 {
			t.Errorf("usage is %+v", rows)
		}
		if proof := s.wantComplete(); proof.Records != 9+early || len(proof.Unclean) != 2 {
			t.Errorf("the proof is %+v", proof)
		}
		if r := runJSON[reconcile.Report](t, s.args("reconcile")...); r.Drift == nil || *r.Drift != 0 || r.Overshoot.Max != 0 || r.Overshoot.Rows[0].Admitted != 5 {
			t.Errorf("the reconciliation is %+v", r)
		}
	})
}

func TestAKillChargesNoRequestToLimitsThatItNeverMet(t *testing.T) {
	inParallel(t)
	s := oneMachine(t)
	apply := func(limits string) {
		config := configFile(t, limits, 1)
		text, err := os.ReadFile(config)
		check(t, err)
		check(t, os.WriteFile(config, append(text, "shadow_for: 0s\n"...), 0o600))
		if out, code := tollbook(t, s.args("apply", config)...); code != 0 {
			t.Fatalf("apply exited %d:\n%s", code, out)
		}
		testengines.Eventually(t, "the node has the change", func() bool {
			list := runJSON[api.NodeList](t, s.args("nodes")...)
			return len(list.Nodes) == 1 && list.Nodes[0].Snapshot == list.Snapshot
		})
	}
	apply("tenant: {ceiling: 3, per: month}")
	s.want(200, 200)
	apply("")
	s.want(200, 200, 200)
	apply("credential: {rate: 2, per: 30d}")
	s.want(200)
	s.gateway.kill()
	s.gateway.start()
	s.want(200, 429)
	apply("tenant: {ceiling: 3, per: month}")
	s.want(200, 429)
}

func TestCommandDeliversWhatAKilledServerLeft(t *testing.T) {
	inParallel(t)
	s := oneMachine(t)
	answers := s.want(200, 200, 200)
	s.gateway.kill()
	if proof := runJSON[proof.Proof](t, s.args("verify")...); proof.Records != 3 || len(proof.Unclean) != 1 {
		t.Errorf("the proof is %+v", proof)
	}
	s.wantHistory(answers)
}

func TestBackupUnderLoadRestoresToCompleteBooks(t *testing.T) {
	inParallel(t)
	s := oneMachine(t, "--config", configFile(t, "", callers))
	l := s.startLoad()
	testengines.Eventually(t, "some records are verified and some not", func() bool {
		streams := runJSON[api.StreamList](t, s.args("streams", "list")...).Streams
		return streams[0].Verified.Seq > 0
	})
	before := l.served.Load()
	file, restored := filepath.Join(t.TempDir(), "backup"), filepath.Join(t.TempDir(), "restored")
	runJSON[struct{ File string }](t, s.args("backup", file)...)
	l.tieOut()

	runJSON[struct{ File string }](t, "restore", file, "--data", restored)
	if proof := runJSON[proof.Proof](t, "verify", "--data", restored); proof.Records < uint64(before) {
		t.Errorf("%d records were restored, of %d before the backup began", proof.Records, before)
	}
}

func TestFullSpoolServesOnAndNamesTheGap(t *testing.T) {
	t.Parallel()
	f := newFleet(t, configFile(t, "", callers), "--spool-size", "128KiB", "--spool-full", "serve")
	f.kafka.Proxy.Refuse()
	l := f.startLoad()
	l.flatOut.Store(true)
	testengines.Eventually(t, "more is served than the spool holds", func() bool { return l.served.Load() > 2000 })
	l.stop()
	f.kafka.Proxy.Resume()

	var stream proof.StreamState
	testengines.Eventually(t, "every request is recorded or counted", func() bool {
		stream = runJSON[api.StreamList](t, f.args("streams", "list")...).Streams[0]
		return stream.Verified.Seq+stream.Unrecorded == uint64(l.served.Load())
	})
	if out, code := tollbook(t, f.args("verify")...); code != exitIncomplete || !strings.Contains(out, "unrecorded: stream "+stream.ID) || l.turnedAway.Load() > 0 {
		t.Errorf("verify exited %d after %d refusals:\n%s", code, l.turnedAway.Load(), out)
	}
	if !strings.Contains(f.gateway.output(), "spool") {
		t.Error("the gateway gave no warning")
	}

	// The spool is the fleet's. Delivered to embedded engines, it would be lost to it.
	f.gateway.stop()
	dir := f.gateway.args[4]
	if _, code := tollbook(t, "usage", "--data", dir); code != exitUsage {
		t.Errorf("a command on a fleet gateway's directory exited %d", code)
	}
	if _, err := os.Stat(filepath.Join(dir, "control.db")); err == nil {
		t.Error("it made a control store there")
	}
}
