package gateway_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/internal/testengines/echorpc"
	"github.com/tollbook/tollbook/schemas"
)

// callStall also bounds each write to the client, so it must outlast a pause of a busy machine.
const callStall = time.Second

// calls is a gateway in front of a gRPC service, and a client of it.
type calls struct {
	*rig
	testpb.TestServiceClient
	service *echorpc.Service
	ctx     context.Context // has the key
	seen    int             // records
}

func (c *calls) connect(security credentials.TransportCredentials) *calls {
	conn := must(grpc.NewClient("passthrough:///"+c.server.Listener.Addr().String(), grpc.WithTransportCredentials(security)))
	c.Cleanup(func() { _ = conn.Close() })
	ctx, cancel := context.WithTimeout(c.Context(), patience)
	c.Cleanup(cancel)
	c.TestServiceClient, c.ctx = testpb.NewTestServiceClient(conn), metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer secret")
	return c
}

func proxiedCalls(t *testing.T, config string) *calls {
	c := &calls{rig: newRig(t, config), service: echorpc.New(t)}
	c.proxyTo(gateway.ProxyOptions{Upstream: "http://" + c.service.Listen(t), StallTimeout: callStall})
	return c.connect(insecure.NewCredentials())
}

// inEachWay runs a test through the proxy, with and without TLS on both sides, and through the middleware.
func inEachWay(t *testing.T, config string, test func(*calls)) {
	t.Run("proxy", func(t *testing.T) { test(proxiedCalls(t, config)) })
	t.Run("proxy with TLS", func(t *testing.T) {
		c := &calls{rig: newRig(t, config), service: echorpc.New(t)}
		behind := httptest.NewUnstartedServer(c.service.Server)
		behind.EnableHTTP2 = true
		behind.StartTLS()
		t.Cleanup(behind.Close)
		roots := behind.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
		front := c.unstarted(must(c.gateway.Proxy(gateway.ProxyOptions{Upstream: behind.URL, StallTimeout: callStall})))
		gateway.TrustUpstreams(c.gateway, roots)
		front.EnableHTTP2 = true
		front.StartTLS()
		test(c.connect(credentials.NewTLS(&tls.Config{RootCAs: roots})))
	})
	t.Run("middleware", func(t *testing.T) {
		c := &calls{rig: newRig(t, config), service: echorpc.New(t)}
		c.wrap(c.service.Server.ServeHTTP)
		test(c.connect(insecure.NewCredentials()))
	})
}

// wantCall checks how the latest call ended for its client, and its record.
func (c *calls) wantCall(err error, code codes.Code, recorded uint64, billable bool) schemas.Record {
	c.Helper()
	if errors.Is(err, io.EOF) {
		err = nil
	}
	if status.Code(err) != code {
		c.Errorf("the call ended with %v, want %v", err, code)
	}
	records := c.awaitRecords(c.seen + 1)[c.seen:]
	if c.seen++; len(records) != 1 || records[0].Status != recorded || records[0].Billable() != billable {
		c.Errorf("after %v the records are %+v, want the status %d and billable %v", code, records, recorded, billable)
	}
	return records[0]
}

func TestACallIsBilledByItsGRPCStatus(t *testing.T) {
	inEachWay(t, keyed(""), func(c *calls) {
		for code, recorded := range []uint64{200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401, 500} {
			billable := recorded < 500 && !slices.Contains([]uint64{401, 403, 429}, recorded)
			ending := &testpb.EchoStatus{Code: int32(code), Message: "as asked"}
			_, err := c.UnaryCall(c.ctx, &testpb.SimpleRequest{ResponseStatus: ending})
			c.wantCall(err, codes.Code(code), recorded, billable)

			stream := must(c.StreamingOutputCall(c.ctx, &testpb.StreamingOutputCallRequest{ResponseStatus: ending}))
			must(stream.Recv())
			must(stream.Recv())
			_, err = stream.Recv()
			c.wantCall(err, codes.Code(code), recorded, billable)
		}
	})
}

func TestStreamsFlowBothWaysAndMayBeQuiet(t *testing.T) {
	t.Parallel()
	inEachWay(t, roomy, func(c *calls) {
		piece := &testpb.Payload{Body: make([]byte, 300_000)}
		upload, duplex := must(c.StreamingInputCall(c.ctx)), must(c.FullDuplexCall(c.ctx))
		time.Sleep(callStall * 6 / 5)
		for range 3 {
			_ = upload.Send(&testpb.StreamingInputCallRequest{Payload: piece}) // its end gives the error
			_ = duplex.Send(&testpb.StreamingOutputCallRequest{Payload: piece})
			if got := must(duplex.Recv()); len(got.GetPayload().GetBody()) != len(piece.Body) {
				c.Errorf("%d bytes came back", len(got.GetPayload().GetBody()))
			}
		}
		total, err := upload.CloseAndRecv()
		if c.wantCall(err, codes.OK, 200, true); total.GetAggregatedPayloadSize() != 900_000 {
			c.Errorf("the service got %v", total)
		}
		if header := must(duplex.Header()); len(header["ratelimit"]) != 1 || len(header["x-request-id"]) != 1 {
			c.Errorf("the metadata is %v", header)
		}

		// The service ends the stream while the client's side is still open.
		_ = duplex.Send(&testpb.StreamingOutputCallRequest{ResponseStatus: &testpb.EchoStatus{Code: int32(codes.Internal)}})
		_, err = duplex.Recv()
		c.wantCall(err, codes.Internal, 500, false)
	})
}

func TestARefusedCallSaysWhyAndWhenToRetry(t *testing.T) {
	inEachWay(t, keyed("credential: {name: '100% used', rate: 1, per: 2500ms}"), func(c *calls) {
		_, err := c.UnaryCall(c.Context(), new(testpb.SimpleRequest))
		c.wantCall(err, codes.Unauthenticated, 401, false)
		_, err = c.UnaryCall(c.ctx, new(testpb.SimpleRequest))
		c.wantCall(err, codes.OK, 200, true)

		stream := must(c.FullDuplexCall(c.ctx))
		_, err = stream.Recv()
		record, refusal, trailer := c.wantCall(err, codes.ResourceExhausted, 429, false), status.Convert(err), stream.Trailer()
		details := refusal.Details()
		if len(details) != 2 || details[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration() != 2500*time.Millisecond ||
			details[1].(*errdetails.ErrorInfo).GetReason() != "CREDENTIAL" || !strings.Contains(refusal.Message(), "limit '100% used' has no room") {
			c.Errorf("the refusal is %v, with %v", refusal, details)
		}
		for name, want := range map[string]string{"grpc-retry-pushback-ms": "2500", "x-ratelimit-remaining": "0", "x-request-id": record.RequestID} {
			if !slices.Equal(trailer[name], []string{want}) {
				c.Errorf("%s is %q, want %s", name, trailer[name], want)
			}
		}
	})
}

func TestAClientCannotMakeACallFreeByEndingIt(t *testing.T) {
	t.Parallel()
	inEachWay(t, roomy, func(c *calls) {
		ctx, cancel := context.WithCancel(c.ctx)
		go func() { <-c.service.Waiting; cancel() }()
		_, err := c.EmptyCall(ctx, new(testpb.Empty))
		c.wantCall(err, codes.Canceled, 499, true)
		<-c.service.Ended

		ctx, cancel = context.WithCancel(c.ctx)
		stream := must(c.FullDuplexCall(ctx))
		_ = stream.Send(new(testpb.StreamingOutputCallRequest))
		must(stream.Recv())
		cancel()
		_, err = stream.Recv()
		c.wantCall(err, codes.Canceled, 200, true)

		// This client names a deadline, and leaves it to the service to end the call.
		_, _ = c.callRaw("/grpc.testing.TestService/EmptyCall", "Grpc-Timeout: 100m")
		c.wantCall(nil, codes.OK, 499, true)
	})
}

// callRaw sends an empty message over HTTP/2, with none of a gRPC client's own behavior.
func (r *rig) callRaw(path string, headers ...string) (answer, error) {
	transport := r.server.Client().Transport.(*http.Transport).Clone()
	defer transport.CloseIdleConnections()
	transport.Protocols, transport.TLSNextProto = new(http.Protocols), nil
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	req := r.request("POST", path, strings.NewReader("\x00\x00\x00\x00\x00"))
	for _, header := range append(headers, "Content-Type: application/grpc", "Te: trailers") {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Set(name, value)
	}
	return readAnswer(transport.RoundTrip(req))
}

func TestACallsMetersComeFromItsTrailers(t *testing.T) {
	inEachWay(t, unlimited("routes: [{api: /grpc.testing.TestService/, meters: {tokens: {header: X-Usage-Output}}}]"), func(c *calls) {
		var trailer metadata.MD
		_, err := c.UnaryCall(c.ctx, &testpb.SimpleRequest{ResponseSize: 7}, grpc.Trailer(&trailer))
		if record := c.wantCall(err, codes.OK, 200, true); record.Meters["tokens"] != schemas.Whole(7) || trailer["x-usage-output"][0] != "7" {
			c.Errorf("the record is %+v, and the trailer %v", record, trailer)
		}
		stream := must(c.FullDuplexCall(c.ctx))
		_ = stream.Send(&testpb.StreamingOutputCallRequest{ResponseStatus: &testpb.EchoStatus{Code: int32(codes.Internal)}})
		_, err = stream.Recv()
		if record := c.wantCall(err, codes.Internal, 500, false); record.UnreadMeters != nil {
			c.Errorf("the record is %+v", record)
		}
	})
}

func TestAnUpstreamThatFailsACallIsUnavailableAndFree(t *testing.T) {
	c := proxiedCalls(t, roomy)
	started, quiet := must(c.FullDuplexCall(c.ctx)), must(c.StreamingInputCall(c.ctx))
	_ = quiet.Send(new(testpb.StreamingInputCallRequest))
	<-c.service.Waiting
	_ = started.Send(new(testpb.StreamingOutputCallRequest))
	must(started.Recv())
	c.service.Server.Stop()
	_, startedErr := started.Recv()
	quietErr := quiet.RecvMsg(new(testpb.StreamingInputCallResponse))
	_, laterErr := c.UnaryCall(c.ctx, new(testpb.SimpleRequest))
	records := c.all()
	for i, err := range []error{startedErr, quietErr, laterErr} {
		if status.Code(err) != codes.Unavailable || records[i].Status != 502 {
			t.Errorf("a call ended with %v, and a record is %+v", err, records[i])
		}
	}
}

func TestACallSkipsADeadUpstreamAndMeetsItsTimeout(t *testing.T) {
	c := &calls{service: echorpc.New(t)}
	c.rig = newRig(t, unlimited("upstream: [%s, 'http://%s'], routes: [{api: /grpc.testing.TestService/EmptyCall, timeout: 50ms}]", refusing(t), c.service.Listen(t)))
	c.proxyTo(gateway.ProxyOptions{})
	c.connect(insecure.NewCredentials())
	got, err := c.UnaryCall(c.ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: []byte("hello")}})
	if c.wantCall(err, codes.OK, 200, true); string(got.GetPayload().GetBody()) != "hello" {
		t.Errorf("the answer is %v", got)
	}
	_, err = c.EmptyCall(c.ctx, new(testpb.Empty))
	c.wantCall(err, codes.DeadlineExceeded, 504, false)
}

func TestClaimingGRPCMakesNoPlainWorkFree(t *testing.T) {
	for name, c := range map[string]struct {
		contentType, code, body string
		recorded                uint64
	}{
		"a plain answer":                {"text/plain", "13", "hello", 200},
		"the client's type repeated":    {"application/grpc", "", "hello", 200},
		"the client's headers repeated": {"application/grpc", "13", "hello", 200},
		"messages and no status":        {"application/grpc", "", "\x00\x00\x00\x00\x00", 502},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, roomy).wrap(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Type", c.contentType)
				w.Header().Set("Grpc-Status", c.code)
				_, _ = io.WriteString(w, c.body)
			})
			must(r.callRaw("/", "Grpc-Status: 13"))
			if records := r.all(); len(records) != 1 || records[0].Status != c.recorded {
				t.Errorf("the records are %+v", records)
			}
		})
	}
}

func TestCallsDoNotGetAnHTTPUpstreamSkipped(t *testing.T) {
	plain := func(w http.ResponseWriter, req *http.Request) {
		if req.Method != "PRI" { // net/http's HTTP/1 server takes HTTP/2's greeting for a request
			hello(w, req)
		}
	}
	r := balancing(t, upstream(t, plain))
	for range 4 {
		r.want(must(r.callRaw("/")), 200, "Grpc-Status: "+strconv.Itoa(int(codes.Unavailable)))
	}
	r.want(r.get("/"), 200)
	if states := r.gateway.Upstreams(); len(states) != 2 || states[0].Failures != 0 || !states[1].Dead {
		t.Errorf("the states are %+v", states)
	}
	if problem := r.gateway.UpstreamProblem(); problem != nil {
		t.Errorf("a client made the gateway report: %v", problem)
	}
}

func TestASilentConnectionIsClosedOnTime(t *testing.T) {
	r := newRig(t, roomy)
	server := r.unstarted(r.gateway.Wrap(http.HandlerFunc(hello)))
	server.Config.ReadHeaderTimeout = time.Second
	server.Start()
	t.Parallel()
	conn := r.dial("")
	time.Sleep(1300 * time.Millisecond)
	_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: api.test\r\nX-Api-Key: secret\r\n\r\n") // the connection may be closed
	if got, err := io.ReadAll(io.LimitReader(conn, 12)); len(got) > 0 && string(got) != "HTTP/1.1 200" || errors.Is(err, net.ErrClosed) {
		t.Errorf("a late request got %q (%v)", got, err)
	}
}
