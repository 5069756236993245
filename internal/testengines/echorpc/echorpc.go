// Package echorpc is a gRPC service for tests, which ends each call as its request asks.
package echorpc

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Service is grpc-go's own test service.
type Service struct {
	testpb.UnimplementedTestServiceServer
	Server *grpc.Server
	// Waiting gets a value when a call starts to wait for its client, and Ended when an EmptyCall ends. Each holds one.
	Waiting, Ended chan struct{}
}

// New returns a service that stops with the test.
func New(t *testing.T) *Service {
	s := &Service{Server: grpc.NewServer(), Waiting: make(chan struct{}, 1), Ended: make(chan struct{}, 1)}
	testpb.RegisterTestServiceServer(s.Server, s)
	t.Cleanup(s.Server.Stop)
	return s
}

// Listen serves on loopback without TLS, and returns the address.
func (s *Service) Listen(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = s.Server.Serve(listener) }() // until the server stops
	return listener.Addr().String()
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func errorOf(s *testpb.EchoStatus) error {
	return status.Error(codes.Code(s.GetCode()), s.GetMessage())
}

// EmptyCall waits until it is canceled or its deadline has passed.
func (s *Service) EmptyCall(ctx context.Context, _ *testpb.Empty) (*testpb.Empty, error) {
	signal(s.Waiting)
	<-ctx.Done()
	signal(s.Ended)
	return nil, ctx.Err()
}

// UnaryCall returns the payload, with the request's ResponseSize in the trailer X-Usage-Output.
func (*Service) UnaryCall(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	if err := grpc.SetTrailer(ctx, metadata.Pairs("x-usage-output", strconv.Itoa(int(req.GetResponseSize())))); err != nil {
		return nil, err
	}
	return &testpb.SimpleResponse{Payload: req.GetPayload()}, errorOf(req.GetResponseStatus())
}

// StreamingOutputCall sends two messages, and then the status.
func (*Service) StreamingOutputCall(req *testpb.StreamingOutputCallRequest, stream testpb.TestService_StreamingOutputCallServer) error {
	for range 2 {
		if err := stream.Send(new(testpb.StreamingOutputCallResponse)); err != nil {
			return err
		}
	}
	return errorOf(req.GetResponseStatus())
}

// StreamingInputCall adds up the sizes of the payloads.
func (s *Service) StreamingInputCall(stream testpb.TestService_StreamingInputCallServer) error {
	signal(s.Waiting)
	for total := new(testpb.StreamingInputCallResponse); ; {
		req, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return stream.SendAndClose(total)
		} else if err != nil {
			return err
		}
		total.AggregatedPayloadSize += int32(len(req.GetPayload().GetBody()))
	}
}

// FullDuplexCall returns each payload, until a request has a status.
func (*Service) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		req, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case req.GetResponseStatus() != nil:
			return errorOf(req.GetResponseStatus())
		}
		if err := stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
}
