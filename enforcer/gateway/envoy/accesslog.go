package envoy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"strings"

	logdata "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	als "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/proxylog"
	"github.com/tollbook/tollbook/enforcer/gateway/rpcstatus"
)

// The dynamic metadata of a request. Envoy keeps what the rate limit service returns under
// answerMetadata, and the snippet's script copies the headers that it names to headerMetadata.
const (
	answerMetadata  = "envoy.filters.http.ratelimit"
	tokenKey        = "outcome"
	meterHeadersKey = "meter_headers"
	headerMetadata  = "tollbook.headers"
)

// outcomeMetadata tells Envoy what to log of an awaited request.
func outcomeMetadata(a gateway.Answer) *structpb.Struct {
	fields := map[string]*structpb.Value{tokenKey: structpb.NewStringValue(a.OutcomeToken)}
	if len(a.MeterHeaders) > 0 {
		fields[meterHeadersKey] = structpb.NewStringValue(strings.ToLower(strings.Join(a.MeterHeaders, ",")))
	}
	return &structpb.Struct{Fields: fields}
}

// accessLog is the access log service.
type accessLog struct {
	als.UnimplementedAccessLogServiceServer
	gateway *gateway.Gateway
	relayer *proxylog.Relayer
}

// StreamAccessLogs takes outcomes until Envoy ends the stream or the gateway has stopped.
// Envoy keeps a stream open for good, so it would otherwise hold up a graceful stop.
func (a *accessLog) StreamAccessLogs(stream als.AccessLogService_StreamAccessLogsServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	messages, ended := make(chan *als.StreamAccessLogsMessage), make(chan error, 1)
	go func() {
		for {
			message, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			select {
			case messages <- message:
			case <-ctx.Done():
				ended <- ctx.Err()
				return
			}
		}
	}()
	sender, _ := peer.FromContext(ctx) // a served stream always has one
	from := addressOf(sender.Addr).Addr()
	for {
		select {
		case message := <-messages:
			if !a.gateway.Trusts(from) {
				return status.Error(codes.PermissionDenied, "outcomes are taken only from trusted_proxies; add this proxy's address there")
			}
			a.take(message, from)
		case err := <-ended:
			if errors.Is(err, io.EOF) {
				return stream.SendAndClose(new(als.StreamAccessLogsResponse))
			}
			return err
		case <-a.gateway.Stopped():
			return status.Error(codes.Unavailable, "the gateway is stopping")
		}
	}
}

func (a *accessLog) take(message *als.StreamAccessLogsMessage, from netip.Addr) {
	for _, entry := range message.GetHttpLogs().GetLogEntry() {
		// Envoy can be set to log a request at its start, and while it lasts, too.
		if kind := entry.GetCommonProperties().GetAccessLogType(); kind != logdata.AccessLogType_DownstreamEnd && kind != logdata.AccessLogType_NotSet {
			continue
		}
		// A stream goes to one gateway of the cluster, whichever decided the requests.
		if o := outcomeOf(entry); !a.gateway.Amend(o) {
			a.relayer.Relay(o, from)
		}
	}
}

func outcomeOf(entry *logdata.HTTPAccessLogEntry) gateway.LoggedOutcome {
	common, response := entry.GetCommonProperties(), entry.GetResponse()
	metadata := common.GetMetadata().GetFilterMetadata()
	o := gateway.LoggedOutcome{
		Token:  metadata[answerMetadata].GetFields()[tokenKey].GetStringValue(),
		Status: int(response.GetResponseCode().GetValue()), Bytes: response.GetResponseBodyBytes(),
		Header: http.Header{}, Undelivered: common.GetTimeToFirstUpstreamTxByte() == nil,
	}
	for name, value := range metadata[headerMetadata].GetFields() {
		o.Header.Set(name, value.GetStringValue())
	}
	// An upstream that broke off during the body has failed, whatever status it began with. A WebSocket always ends so.
	flags := common.GetResponseFlags()
	brokeOff := flags.GetUpstreamConnectionTermination() || flags.GetUpstreamRemoteReset() || flags.GetUpstreamProtocolError()
	switch {
	case o.Status == http.StatusOK && rpcstatus.IsGRPC(entry.GetRequest().GetRequestHeaders()["content-type"]) && rpcstatus.IsGRPC(response.GetResponseHeaders()["content-type"]):
		o.Status = callStatus(entry, brokeOff)
	case brokeOff && o.Status != http.StatusSwitchingProtocols && o.Status < http.StatusInternalServerError:
		o.Status = http.StatusBadGateway
	}
	return o
}

// callStatus returns the status to record for a gRPC call, by the headers and trailers that the snippet logs.
func callStatus(entry *logdata.HTTPAccessLogEntry, brokeOff bool) int {
	response := entry.GetResponse()
	ending := rpcstatus.Ending{
		Code: response.GetResponseTrailers()["grpc-status"], Messages: response.GetResponseBodyBytes() > 0,
		Timeout: entry.GetRequest().GetRequestHeaders()["grpc-timeout"], Elapsed: entry.GetCommonProperties().GetDuration().AsDuration(),
	}
	if ending.Code == "" && !ending.Messages {
		ending.Code = response.GetResponseHeaders()["grpc-status"]
	}
	ending.Canceled = ending.Code == "" && !brokeOff
	return ending.Status()
}
