// Command container runs one engine for the tests through testcontainers-go,
// until it gets SIGTERM:
//
//	container kafka|postgres|clickhouse 127.0.0.1:PORT PASSWORD
//
// The caller waits for the engine to be ready.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/testcontainers/testcontainers-go"
)

type engine struct {
	image, port string
	env         map[string]string
}

func describe(name, addr, password string) (engine, bool) {
	e, ok := map[string]engine{
		"postgres": {"postgres:17-alpine", "5432/tcp", map[string]string{
			"POSTGRES_USER": "tollbook", "POSTGRES_PASSWORD": password,
		}},
		"clickhouse": {"clickhouse/clickhouse-server:26.7", "9000/tcp", map[string]string{
			"CLICKHOUSE_USER": "tollbook", "CLICKHOUSE_PASSWORD": password,
		}},
		"kafka": {"apache/kafka:4.4.0", "9092/tcp", map[string]string{
			"KAFKA_NODE_ID":                          "1",
			"KAFKA_PROCESS_ROLES":                    "broker,controller",
			"KAFKA_LISTENERS":                        "CLIENT://:9092,CONTROLLER://:9093,BROKER://:9094",
			"KAFKA_ADVERTISED_LISTENERS":             "CLIENT://" + addr + ",BROKER://localhost:9094",
			"KAFKA_LISTENER_SECURITY_PROTOCOL_MAP":   "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT,BROKER:PLAINTEXT",
			"KAFKA_INTER_BROKER_LISTENER_NAME":       "BROKER",
			"KAFKA_CONTROLLER_LISTENER_NAMES":        "CONTROLLER",
			"KAFKA_CONTROLLER_QUORUM_VOTERS":         "1@localhost:9093",
			"KAFKA_AUTO_CREATE_TOPICS_ENABLE":        "false",
			"KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS":     "1",
			"KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR": "1",
			"KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS": "0",
			"KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS":     "100",
		}},
	}[name]
	return e, ok
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) != 3 {
		return errors.New("usage: container ENGINE ADDRESS PASSWORD")
	}
	e, ok := describe(args[0], args[1], args[2])
	if !ok {
		return fmt.Errorf("no engine is named %q", args[0])
	}
	addr, err := netip.ParseAddrPort(args[1])
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	running, err := testcontainers.Run(ctx, e.image,
		testcontainers.WithEnv(e.env),
		testcontainers.WithExposedPorts(e.port),
		// The caller chooses the port, because Kafka must advertise it.
		testcontainers.WithHostConfigModifier(func(config *container.HostConfig) {
			config.PortBindings = network.PortMap{
				network.MustParsePort(e.port): {{HostIP: addr.Addr(), HostPort: strconv.Itoa(int(addr.Port()))}},
			}
		}))
	if err == nil {
		<-ctx.Done()
	}
	return errors.Join(err, testcontainers.TerminateContainer(running, testcontainers.StopTimeout(time.Second)))
}
