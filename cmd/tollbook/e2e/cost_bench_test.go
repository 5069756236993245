package e2e

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sourcegraph/conc"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/tollbook/tollbook/internal/testengines"
)

// BenchmarkCostOfARequest gives the figures that docs/operating/sizing.md sizes a fleet by. The consumers
// are held back during the load, so that the spool keeps everything and they then take full batches.
func BenchmarkCostOfARequest(b *testing.B) {
	const tenants, clients, requests = 10_000, 16, 200_000
	var config strings.Builder
	config.WriteString("plans: {team: {tier: paid, limits: {credential: {rate: 10000, per: 1s}, tenant: {rate: 20000, per: 1s}}}}\n")
	config.WriteString("services: {orders: {routes: [{api: /v1/orders}, {api: /v1/search}]}}\ntenants:\n")
	for i := range tenants {
		fmt.Fprintf(&config, " tenant-%d: {plan: team, applications: {web: {credentials: {key-%[1]d: {key_sha256: %x}}}}}\n", i, sha256.Sum256(fmt.Append(nil, "k", i)))
	}
	path := filepath.Join(b.TempDir(), "tollbook.yaml")
	check(b, os.WriteFile(path, []byte(config.String()), 0o600))
	s := newSharingFleet(b, path, 1, 1)
	for _, consumer := range s.consumers {
		consumer.stop()
	}
	read := func(p *process, name string) float64 {
		value, _ := p.metric(name)
		return value
	}
	cpuOf := func(role string, p *process) (report func()) {
		before := p.cpuSeconds()
		return func() { b.ReportMetric(1e6*(p.cpuSeconds()-before)/requests, role+"-cpu-µs") }
	}

	gatewayCPU, allocatorCPU := cpuOf("gateway", s.gateway), cpuOf("allocator", s.allocators[0])
	c := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}}
	var sending conc.WaitGroup
	for client := range uint64(clients) {
		sending.Go(func() {
			random := rand.New(rand.NewPCG(client, 1))
			popularity := rand.NewZipf(random, 1.1, 10, tenants-1)
			for range requests / clients {
				route := []string{"/v1/orders", "/v1/search"}[random.IntN(2)]
				if got, err := call(c, s.url+route, fmt.Sprint("k", popularity.Uint64())); err != nil || got.status != http.StatusOK {
					b.Errorf("%v, %v", got, err)
					return
				}
			}
		})
	}
	sending.Wait()
	gatewayCPU()
	allocatorCPU()
	b.ReportMetric(100*read(s.gateway, "tollbook_lease_waits_total")/requests, "waited-%")
	b.ReportMetric(read(s.gateway, "tollbook_spool_used_bytes")/requests, "spool-B")
	b.ReportMetric(read(s.gateway, "process_resident_memory_bytes")/1e6, "gateway-MB")

	clickHouseCPU := cpuOf("clickhouse", &process{t: b, cmd: &exec.Cmd{Process: &os.Process{Pid: s.clickhouse.PID()}}})
	consumerCPU := cpuOf("consumer", s.consumers[0].start())
	testengines.Eventually(b, "every record is verified", func() bool { return read(s.gateway, "tollbook_records_verified_total") == requests })
	consumerCPU()
	clickHouseCPU()
	b.ReportMetric(read(s.consumers[0], "process_resident_memory_bytes")/1e6, "consumer-MB")

	var stored uint64
	check(b, s.warehouse.QueryRow(b.Context(), `SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = currentDatabase()`).Scan(&stored))
	b.ReportMetric(float64(stored)/requests, "clickhouse-B")
	logs, err := kadm.NewClient(s.kafkaClient()).DescribeAllLogDirs(b.Context(), nil)
	check(b, err)
	var kept int64
	logs.Each(func(dir kadm.DescribedLogDir) { kept += dir.Size() })
	b.ReportMetric(float64(kept)/requests, "kafka-B")
	b.ReportMetric(0, "ns/op")
}
