package e2e

import (
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	descriptors "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	ratelimit "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/twmb/franz-go/pkg/kfake"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/internal/testengines"
)

func TestAGatewayWaitsForItsFirstSnapshotAndThenOutlastsControl(t *testing.T) {
	inParallel(t)
	broker, err := kfake.NewCluster(kfake.NumBrokers(1))
	check(t, err)
	t.Cleanup(broker.Close)
	kafka, listen := broker.ListenAddrs()[0], testengines.FreeAddr(t)
	control := newServer(t, "--roles", "consumer,control", "--data", t.TempDir(), "--kafka", kafka, "--config", configFile(t, "", 1))
	flags := []string{"--roles", "gateway", "--kafka", kafka, "--control", control.admin, "--upstream", upstream(t)}
	gateway := newServer(t, append(flags, "--data", t.TempDir(), "--listen", listen, "--node", "gw-1", "--services", "default")...)
	awaitWaiting := func() {
		testengines.Eventually(t, "the gateway says why it is not ready", func() bool {
			response, err := http.Get(gateway.admin + "/readyz")
			if err != nil {
				return false
			}
			defer func() { _ = response.Body.Close() }()
			why, _ := io.ReadAll(response.Body)
			return response.StatusCode == http.StatusServiceUnavailable && strings.Contains(string(why), "first snapshot: calling "+control.admin)
		})
	}
	gateway.launch()
	awaitWaiting()
	gateway.stop()
	gateway.launch()
	awaitWaiting()
	control.start()
	gateway.awaitReady()

	if out, _ := tollbook(t, "nodes", "--server", control.admin); !strings.Contains(out, "Snapshot 2: 1 live, 0 behind") || !strings.Contains(out, "gw-1") {
		t.Errorf("tollbook nodes printed:\n%s", out)
	}
	stranger := slices.Concat([]string{"serve"}, flags, []string{"--data", t.TempDir(), "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--node-token", "wrong"})
	if _, code := tollbook(t, stranger...); code != exitFailed {
		t.Errorf("with a refused token the gateway exited %d", code)
	}

	control.stop() // with the gateway's poll open
	gateway.kill()
	gateway.start()
	if got, err := call(http.DefaultClient, "http://"+listen, "k0"); err != nil || got.status != http.StatusOK {
		t.Fatalf("from its cache the gateway answered %d, %v", got.status, err)
	}
}

func TestEveryDoorSpendsTheSameLimitAndNoNodeLingers(t *testing.T) {
	inParallel(t)
	config := configFile(t, "tenant: {rate: 3, per: 1h}", 1)
	text, err := os.ReadFile(config)
	check(t, err)
	check(t, os.WriteFile(config, append(text, "trusted_proxies: [127.0.0.0/8]\n"...), 0o600))
	s := oneMachine(t, "--config", config, "--forward-auth", "127.0.0.1:0", "--envoy", "127.0.0.1:0")
	var at server.Address
	testengines.Eventually(t, "the addresses are announced", func() bool { at, err = server.FindAddress(s.books[1]); return err == nil })

	question, err := http.NewRequest(http.MethodGet, at.ForwardAuth, nil)
	check(t, err)
	question.Header = http.Header{"X-Api-Key": {"k0"}, "X-Forwarded-Method": {"GET"}, "X-Forwarded-Uri": {"/"}, "X-Forwarded-For": {"198.18.0.1"}}
	response, err := http.DefaultClient.Do(question)
	check(t, err)
	if check(t, response.Body.Close()); response.StatusCode != http.StatusOK {
		t.Fatalf("forward-auth answered %s", response.Status)
	}
	conn, err := grpc.NewClient(at.Envoy, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	defer func() { _ = conn.Close() }()
	verdict, err := ratelimit.NewRateLimitServiceClient(conn).ShouldRateLimit(t.Context(), &ratelimit.RateLimitRequest{
		Descriptors: []*descriptors.RateLimitDescriptor{{Entries: []*descriptors.RateLimitDescriptor_Entry{
			{Key: "method", Value: "GET"}, {Key: "path", Value: "/"}, {Key: "key", Value: "k0"},
		}}},
	})
	if err != nil || verdict.OverallCode != ratelimit.RateLimitResponse_OK {
		t.Fatalf("the rate limit service answered %v, %v", verdict, err)
	}
	s.want(http.StatusOK, http.StatusTooManyRequests)

	s.gateway.stop()
	s.gateway.start()
	s.gateway.kill() // which leaves a spool for the next command to deliver
	if proof := s.wantComplete(); proof.Records != 4 {
		t.Errorf("the books hold %d records, want 4", proof.Records)
	}
	if list := runJSON[api.NodeList](t, s.args("nodes")...); len(list.Nodes) != 1 || list.Nodes[0].State == nodes.Stopped {
		t.Errorf("the nodes are %+v, want only the one that was killed", list.Nodes)
	}
}
