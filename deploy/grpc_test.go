//go:build linux

package deploy_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tollbook/tollbook/internal/testengines/echorpc"
)

func TestEnvoyRefusesAndBillsCallsInGRPCsTerms(t *testing.T) {
	service := echorpc.New(t)
	_, port, _ := strings.Cut(service.Listen(t), ":")
	r := startEnvoy(t, edited(func(text string) string {
		others, cluster, _ := strings.Cut(text, "cluster_name: api_grpc")
		return others + "cluster_name: api_grpc" + strings.Replace(cluster, "9000", port, 1)
	}))
	conn := must(grpc.NewClient("passthrough:///"+r.front, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithAuthority("api.test")))
	defer func() { check(t, conn.Close()) }()
	client := testpb.NewTestServiceClient(conn)
	as := func(tenant string) context.Context {
		return metadata.AppendToOutgoingContext(t.Context(), "x-api-key", "secret-"+tenant)
	}
	wantBilled := func(err error, code codes.Code, recorded uint64, billable bool) {
		t.Helper()
		if got := r.amendment(t, r.records(t, 1)[0]); status.Code(err) != code || got.Status != recorded || got.Billable() != billable {
			t.Errorf("the call ended with %v, want %v; its amendment is %+v", err, code, got)
		}
	}
	failing := &testpb.EchoStatus{Code: int32(codes.Internal)}

	_, err := client.UnaryCall(as("nobody"), new(testpb.SimpleRequest))
	if r.records(t, 1); status.Code(err) != codes.Unauthenticated {
		t.Errorf("an unknown key got %v", err)
	}
	_, err = client.UnaryCall(as("tight"), new(testpb.SimpleRequest))
	wantBilled(err, codes.OK, 200, true)
	_, err = client.UnaryCall(as("tight"), &testpb.SimpleRequest{ResponseStatus: failing})
	wantBilled(err, codes.Internal, 500, false)

	var trailer metadata.MD
	_, err = client.UnaryCall(as("tight"), new(testpb.SimpleRequest), grpc.Trailer(&trailer))
	refusal := status.Convert(err)
	if r.records(t, 1); refusal.Code() != codes.ResourceExhausted || !strings.HasPrefix(refusal.Message(), "The credential limit") || len(refusal.Details()) != 2 ||
		refusal.Details()[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration() != 30*time.Second ||
		strings.Join(append(trailer["grpc-retry-pushback-ms"], trailer["x-ratelimit-remaining"]...), " ") != "30000 0" {
		t.Errorf("the refusal is %v, with %v and %v", refusal, refusal.Details(), trailer)
	}

	echoed := func(ctx context.Context) testpb.TestService_FullDuplexCallClient {
		stream := must(client.FullDuplexCall(ctx))
		check(t, stream.Send(new(testpb.StreamingOutputCallRequest)))
		must(stream.Recv())
		return stream
	}
	stream := echoed(as("roomy"))
	check(t, stream.Send(&testpb.StreamingOutputCallRequest{ResponseStatus: failing}))
	_, err = stream.Recv()
	wantBilled(err, codes.Internal, 500, false)

	ctx, cancel := context.WithCancel(as("roomy"))
	stream = echoed(ctx)
	cancel()
	_, err = stream.Recv()
	wantBilled(err, codes.Canceled, 200, true)

	stream = echoed(as("roomy"))
	service.Server.Stop()
	if _, err = stream.Recv(); status.Code(err) == codes.OK || r.amendment(t, r.records(t, 1)[0]).Status != 502 {
		t.Errorf("a stream that broke off ended with %v, and the amendments are %+v", err, r.amendments)
	}
	_, err = client.UnaryCall(as("roomy"), new(testpb.SimpleRequest))
	wantBilled(err, codes.Unavailable, 503, false)
}
