package system

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/producer"
)

var scopes = [...]string{"credential", "application", "tenant", "route"}

// caller puts one request, from the key at this place in shuffledKeys, to four limits.
type caller func(place int) error

// withCallers times one caller, which gives a request's delay, and then 32, which
// gives the cost of one when the machine is full.
func withCallers(b *testing.B, newCaller func(*testing.B) caller) {
	warm := newCaller(b)
	for place := range *keyCount {
		check(b, warm(place))
	}
	for _, n := range []int{1, 32} {
		b.Run(fmt.Sprint("callers=", n), func(b *testing.B) {
			callers := make([]caller, n)
			for i := range callers {
				callers[i] = newCaller(b)
			}
			b.ResetTimer()
			var calling sync.WaitGroup
			for first, call := range callers {
				calling.Go(func() {
					for i := first; i < b.N; i += n {
						if err := call(i % *keyCount); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			calling.Wait()
		})
	}
}

type noClient struct {
	header http.Header
	status int
}

func (c *noClient) Header() http.Header       { return c.header }
func (*noClient) Write(p []byte) (int, error) { return len(p), nil }
func (c *noClient) WriteHeader(status int)    { c.status = status }

// BenchmarkMiddleware decides, sets the headers and writes the record, while the
// spool is synced and shipped to the embedded broker. Nothing consumes.
func BenchmarkMiddleware(b *testing.B) {
	var snapshot *rules.Snapshot
	for keys := range slices.Chunk(everyKey(), 10_000) { // a file may have only 8 MiB
		cfg, _, err := config.Parse("tollbook.yaml", fourLimits(keys))
		check(b, err)
		snapshot, err = snapshot.Apply(1, cfg.Objects())
		check(b, err)
	}
	spool, err := producer.Open(producer.Options{
		Dir: b.TempDir(), Node: "gw-1", Kafka: testengines.Broker(b).ClientOptions(), Registry: newWarehouse(b).books.Streams,
		MaxBytes: 64 << 30, ResendAfter: never, Logger: slog.New(slog.DiscardHandler),
	})
	check(b, err)
	defer func() {
		now, cancel := context.WithCancel(b.Context())
		cancel()
		check(b, spool.Close(now))
	}()
	handler := gateway.New(enforcer.New(snapshot, enforcer.Options{}), spool, gateway.Options{}).
		Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	keys := shuffledKeys()
	withCallers(b, func(*testing.B) caller {
		w, req := &noClient{header: http.Header{}}, httptest.NewRequest(http.MethodGet, "/v1/users", nil)
		return func(place int) error {
			clear(w.header)
			req.Header["X-Api-Key"] = keys[place : place+1]
			if handler.ServeHTTP(w, req); w.status != http.StatusOK || len(w.header) != 6 {
				return fmt.Errorf("status %d with %v", w.status, w.header)
			}
			return nil
		}
	})
}

func startRedis(b *testing.B) (address string) {
	testengines.Need(b, "redis-server")
	address = testengines.FreeAddr(b)
	host, port, _ := net.SplitHostPort(address)
	start(b, address, exec.Command("redis-server", "--bind", host, "--port", port, "--dir", b.TempDir(), "--save", "", "--appendonly", "no"))
	return address
}

// BenchmarkRedis is four pipelined INCRBY, the least that counting there takes: no
// expiry, no script, no persistence, and a client that only writes prepared bytes.
func BenchmarkRedis(b *testing.B) {
	address := startRedis(b)
	commands := make([][]byte, *keyCount)
	for place, key := range shuffledKeys() {
		for _, scope := range scopes {
			commands[place] = fmt.Appendf(commands[place], "*3\r\n$6\r\nINCRBY\r\n$%d\r\n%s%s\r\n$1\r\n1\r\n", len(scope)+len(key), scope, key)
		}
	}
	withCallers(b, func(b *testing.B) caller {
		conn, err := net.Dial("tcp", address)
		check(b, err)
		b.Cleanup(func() { _ = conn.Close() })
		replies := bufio.NewReader(conn)
		return func(place int) error {
			if _, err := conn.Write(commands[place]); err != nil {
				return err
			}
			for range scopes {
				if reply, err := replies.ReadSlice('\n'); err != nil || reply[0] != ':' {
					return errors.Join(fmt.Errorf("the reply is %q", reply), err)
				}
			}
			return nil
		}
	})
}

// BenchmarkGubernator is four token buckets in one gRPC call, to a lone node that
// owns every key and so forwards nothing. The requests are encoded beforehand.
func BenchmarkGubernator(b *testing.B) {
	testengines.Need(b, "gubernator")
	address, members, server := testengines.FreeAddr(b), testengines.FreeAddr(b), exec.Command("gubernator")
	server.Env = []string{
		"GUBER_GRPC_ADDRESS=" + address, "GUBER_HTTP_ADDRESS=" + testengines.FreeAddr(b),
		"GUBER_MEMBERLIST_ADDRESS=" + members, "GUBER_MEMBERLIST_BIND_ADDRESS=" + members, "GUBER_MEMBERLIST_KNOWN_NODES=" + members,
		fmt.Sprint("GUBER_CACHE_SIZE=", 4*len(scopes)**keyCount), "GOGC=400",
		"OTEL_TRACES_EXPORTER=none", "OTEL_TRACES_SAMPLER=always_off",
	}
	start(b, address, server)
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(encoded{}), grpc.WaitForReady(true)),
		// Fixed windows spare each call a ping that estimates the link.
		grpc.WithInitialWindowSize(1<<20), grpc.WithInitialConnWindowSize(1<<20))
	check(b, err)
	defer func() { _ = conn.Close() }()
	requests := make([][]byte, *keyCount)
	for place, key := range shuffledKeys() {
		requests[place] = getRateLimits(key)
	}
	withCallers(b, func(b *testing.B) caller {
		var reply []byte
		return func(place int) error {
			err := conn.Invoke(b.Context(), "/pb.gubernator.V1/GetRateLimits", &requests[place], &reply)
			if err == nil && underLimit(reply) != len(scopes) {
				err = fmt.Errorf("the reply is %q", reply)
			}
			return err
		}
	})
}

// getRateLimits encodes a GetRateLimitsReq. Gubernator's own types would bring in Kubernetes and etcd.
func getRateLimits(key string) (request []byte) {
	field := func(to []byte, number protowire.Number, value string) []byte {
		return protowire.AppendString(protowire.AppendTag(to, number, protowire.BytesType), value)
	}
	for _, scope := range scopes {
		limit := field(field(nil, 1, scope), 2, key)
		for i, n := range []uint64{1, 1_000_000, 60_000} { // hits, limit, duration in ms
			limit = protowire.AppendVarint(protowire.AppendTag(limit, protowire.Number(3+i), protowire.VarintType), n)
		}
		request = field(request, 1, string(limit))
	}
	return request
}

// underLimit counts the responses that start with their limit, field 2. A refusal
// starts with its status, and an error has no limit.
func underLimit(reply []byte) (n int) {
	for len(reply) > 1 {
		response, size := protowire.ConsumeBytes(reply[1:])
		if first, _, _ := protowire.ConsumeTag(response); first != 2 {
			break
		}
		reply, n = reply[1+size:], n+1
	}
	return n
}

// encoded is a gRPC codec for messages that are a *[]byte.
type encoded struct{}

func (encoded) Name() string                  { return "proto" }
func (encoded) Marshal(v any) ([]byte, error) { return *v.(*[]byte), nil }

func (encoded) Unmarshal(data []byte, v any) error {
	into := v.(*[]byte)
	*into = append((*into)[:0], data...)
	return nil
}
